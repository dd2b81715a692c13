"""From a job's ROOT and LIST to its entries, and a reader for their bytes."""

import os
from collections.abc import Container, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from convert import text
from convert.dataset.layouts import refuse_shards
from convert.dataset.source import is_dataset, load_dataset, own_classes
from convert.entries import Entries
from convert.errors import UsageError, log
from convert.formats import manifest
from convert.job import Job, report_paths
from convert.labels import cifar
from convert.labels.boxes.yolo import is_description
from convert.labels.classes import Classes, read_classes
from convert.labels.folders import is_junk
from convert.labels.load import read_folders, read_list
from convert.labels.rules import Rules
from convert.output import workspace
from convert.storage.locations import open_input, open_root
from convert.storage.root import Root


def load(job: Job) -> tuple[Entries, Root]:
    entries, root = _read(job, Rules.of(job, _classes(job)))
    log.info(_summary(entries, job))
    return entries, root


def _read(job: Job, rules: Rules) -> tuple[Entries, Root]:
    origin = text.show(job.root)
    if job.list_file is None and is_dataset(job.root):
        rules.refuse_columns(origin, "a dataset", but=["--keep", "--image-column"])
        entries, stored = load_dataset(job, rules.classes)
        return replace(entries, unit="record"), stored
    if job.list_file is None and cifar.is_cifar(job):
        rules.refuse_columns(origin, "CIFAR-100")
        return cifar.load_cifar(job, rules)
    if job.list_file is None and is_description(os.fsdecode(job.root)):
        raise UsageError(f"{origin} describes a YOLO set. Give its folder as ROOT, and it as LIST.")
    root = open_root(job.root, job.retry_seconds)
    if job.list_file is not None:
        return read_list(job, os.fsdecode(job.list_file), root, rules), root
    names = _without_outputs(root.names(_is_our_output), job)
    entries = read_folders(job, refuse_shards(names, job.root), root, rules)
    cifar.refuse_download(entries)
    if entries.labelled and not (entries.boxes or rules.classes) and os.path.isdir(job.root):
        _warn_of_empty_folders(job)
    return entries, root


def _summary(entries: Entries, job: Job) -> str:
    """The one line that says what was understood."""
    parts = [text.count(len(entries), "image")]
    if job.tags:
        parts.append(text.count(entries.label_values, "tag"))
    elif entries.values is not None:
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


def _warn_of_empty_folders(job: Job) -> None:
    ours = {os.path.realpath(path) for path in (job.out, job.scratch or job.out)}
    with os.scandir(os.fsencode(job.root)) as listing:
        folders = [entry for entry in listing if entry.is_dir() and not is_junk(entry.name + b"/")]
    for folder in sorted(folders, key=lambda entry: entry.name):
        with os.scandir(folder.path) as inside:
            empty = all(is_junk(entry.name) for entry in inside)
        path = Path(os.fsdecode(folder.path))
        if empty and os.path.realpath(path) not in ours and not _is_our_output(path, ()):
            log.warning(
                f"{text.show(folder.path)} is empty, so it is no class and takes no number. For "
                "the numbers of another set, give that set's labels.txt as --classes."
            )
            return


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
    if workspace.LOCK.encode() in names or workspace.is_scratch_name(folder.name):
        return True
    return manifest.NAME.encode() in names and manifest.is_ours(folder)
