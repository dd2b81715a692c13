"""From a job's ROOT and LIST to its entries, and a reader for their bytes."""

import os
import re
from collections.abc import Container, Iterator
from pathlib import Path

from convert import text
from convert.dataset.source import is_dataset, load_dataset, own_classes
from convert.entries import Entries
from convert.formats import manifest
from convert.job import Job, report_paths
from convert.labels import cifar
from convert.labels.classes import read_classes
from convert.labels.folders import class_folders
from convert.labels.load import checked, read_list
from convert.labels.rules import Rules
from convert.output import workspace
from convert.storage.locations import open_input, open_root
from convert.storage.root import Root


def load(job: Job) -> tuple[Entries, Root]:
    rules = _rules(job)
    if job.list_file is None and is_dataset(job.root):
        return load_dataset(job, rules.classes)
    if job.list_file is None and cifar.is_cifar(job):
        return cifar.load_cifar(job, rules)
    root = open_root(job.root, job.retry_seconds)
    if job.list_file is not None:
        return read_list(job.list_file, root, rules, job.to, job.retry_seconds), root
    names = _without_outputs(root.names(_is_our_output), job)
    entries = class_folders(names, text.show(job.root), rules, root.is_packed)
    cifar.refuse_download(entries)
    return checked(entries), root


def _rules(job: Job) -> Rules:
    if job.classes is None:
        return Rules(None, job.multi_label)
    if own := own_classes(job.classes):
        return Rules(own, job.multi_label)
    with open_input(job.classes) as file:
        return Rules(read_classes(file, text.show(job.classes)), job.multi_label)


def _without_outputs(names: Iterator[bytes], job: Job) -> Iterator[bytes]:
    """In `convert imageset . out`, what the job writes is no image."""
    root = os.path.realpath(job.root)
    out, *files = (
        os.fsencode(os.path.relpath(os.path.realpath(path), root))
        for path in (job.out, *report_paths(job), job.mean or job.out)
    )
    return (name for name in names if not name.startswith(out + b"/") and name not in files)


def _is_our_output(folder: Path, names: Container[bytes]) -> bool:
    """A dataset, unfinished work, or scratch files."""
    if workspace.LOCK.encode() in names or re.fullmatch("convert-[0-9a-f]{16}", folder.name):
        return True
    return manifest.NAME.encode() in names and manifest.is_ours(folder)
