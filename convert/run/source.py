"""From a job's ROOT and LIST to its entries, and a reader for their bytes."""

import os
import re
from collections.abc import Container, Iterator
from pathlib import Path

import numpy as np

from convert import text
from convert.dataset.source import is_dataset, load_dataset, own_classes
from convert.entries import Entries
from convert.errors import log
from convert.formats import manifest
from convert.job import Job, report_paths
from convert.labels import cifar
from convert.labels.classes import Classes, read_classes
from convert.labels.folders import class_folders
from convert.labels.load import checked, read_list
from convert.labels.rules import Rules
from convert.output import workspace
from convert.storage.locations import open_input, open_root
from convert.storage.root import Root


def load(job: Job) -> tuple[Entries, Root]:
    entries, root = _read(job, Rules.of(job, _classes(job)))
    log.info(_reading(entries))
    return entries, root


def _read(job: Job, rules: Rules) -> tuple[Entries, Root]:
    origin = text.show(job.root)
    if job.list_file is None and is_dataset(job.root):
        rules.refuse_columns(origin, "a dataset", but="--keep")
        return load_dataset(job, rules.classes)
    if job.list_file is None and cifar.is_cifar(job):
        rules.refuse_columns(origin, "CIFAR-100")
        return cifar.load_cifar(job, rules)
    root = open_root(job.root, job.retry_seconds)
    if job.list_file is not None:
        return read_list(job.list_file, root, rules, job.to, job.retry_seconds), root
    rules.refuse_columns(origin, "a folder of images")
    names = _without_outputs(root.names(_is_our_output), job)
    entries = class_folders(names, origin, rules, root.is_packed)
    cifar.refuse_download(entries)
    return checked(entries), root


def _reading(entries: Entries) -> str:
    """The one line that says what was understood."""
    parts = [text.count(len(entries), "image")]
    if entries.values is not None:
        parts.append(f"{text.count(entries.label_values, 'label')} each")
    elif entries.labelled:
        classes = len(np.unique(entries.labels) if entries.classes is None else entries.classes)
        parts.append(f"{classes:,} {'class' if classes == 1 else 'classes'}")
    else:
        parts.append("no labels")
    if entries.boxes:
        boxes = len(entries.boxes.labels)
        parts.append(f"{boxes:,} {'box' if boxes == 1 else 'boxes'}")
    return f"{entries.origin}: {', '.join(parts)}. {entries.reading}".strip()


def _classes(job: Job) -> Classes | None:
    if job.classes is None:
        return None
    if own := own_classes(job.classes):
        return own
    with open_input(job.classes) as file:
        return read_classes(file, text.show(job.classes))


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
