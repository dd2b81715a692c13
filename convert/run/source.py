"""From a job's ROOT and LIST to its entries, and a reader for their bytes."""

import os
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

import numpy as np

from convert import text
from convert.dataset.layouts import refuse_shards
from convert.dataset.source import is_dataset, load_dataset, own_classes
from convert.entries import Entries
from convert.errors import ConvertError, UsageError, log, silenced
from convert.formats import manifest
from convert.job import Job, report_paths
from convert.labels import cifar
from convert.labels.boxes.yolo import is_description
from convert.labels.classes import Classes, read_classes
from convert.labels.documents import may_be_folder
from convert.labels.groups import with_groups
from convert.labels.load import read_folders, read_list
from convert.labels.rules import Rules
from convert.labels.siblings import check_siblings
from convert.output import workspace
from convert.storage.locations import open_input, open_root
from convert.storage.root import FileRoot, Root


def load(job: Job) -> tuple[Entries, Root]:
    entries, root = _read(job, Rules.of(job, _classes(job)))
    if job.list_file is None and entries.classes and isinstance(root, FileRoot):
        is_sorted = not (job.classes or entries.boxes)
        if is_sorted and check_siblings(entries.classes, os.fsdecode(job.root), root):
            entries = replace(entries, classes_inferred=False)
    log.info(_summary(entries, job))
    return entries, root


def class_names(job: Job) -> tuple[str, ...] | None:
    """As the source has them by itself, whatever lies beside it."""
    return _read(job, Rules.of(job, _classes(job)))[0].classes


def _read(job: Job, rules: Rules) -> tuple[Entries, Root]:
    origin = text.show(job.root)
    if job.list_file is None and is_dataset(job.root):
        rules.refuse_columns(
            origin, "a dataset", but=["--keep", "--image-column", "--group-column"]
        )
        entries, stored = load_dataset(job, rules.classes)
        return with_groups(replace(entries, unit="record"), entries.columns, rules), stored
    if job.list_file is None and cifar.is_cifar(job):
        rules.refuse_columns(origin, "CIFAR-100")
        return cifar.load_cifar(job, rules)
    if job.list_file is None and is_description(os.fsdecode(job.root)):
        raise UsageError(f"{origin} describes a YOLO set. Give its folder as ROOT, and it as LIST.")
    root = open_root(job.root, job.retry_seconds)
    if job.list_file is not None:
        return read_list(job, os.fsdecode(job.list_file), root, rules), root
    if os.path.isfile(job.root) and not root.is_archive:
        raise UsageError(
            f"{origin} is a file, and ROOT must be a folder, a tar or a zip. If it is the LIST, "
            "give the folder of its images before it."
        )
    outputs = _outputs(job)
    inside_out = outputs[0] + b"/"
    names = (
        n for n in root.names(_is_our_output) if not n.startswith(inside_out) and n not in outputs
    )
    entries = read_folders(job, refuse_shards(names, job.root), root, rules, outputs)
    cifar.refuse_download(entries)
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
    if may_be_folder(location := os.fsdecode(job.classes), job.retry_seconds):
        return _classes_of_folders(job, location)
    with open_input(job.classes) as file:
        return read_classes(file, text.show(job.classes))


def _classes_of_folders(job: Job, location: str) -> Classes:
    """The classes that another ROOT would get."""
    with silenced():
        other = replace(job, root=location, list_file=None)
        names = _read(other, Rules(may_skip=True))[0].classes
    if not names:
        raise ConvertError(f"--classes: {text.show(location)} has no class folders.")
    return Classes(names, text.show(location))


def _outputs(job: Job) -> list[bytes]:
    """From ROOT on, and OUT first. In `convert imageset . out`, they are no images or classes."""
    root = os.path.realpath(job.root)
    paths = job.out, *report_paths(job), job.mean, job.scratch
    return [os.fsencode(os.path.relpath(os.path.realpath(path), root)) for path in paths if path]


def _is_our_output(folder: Path, names: Container[bytes]) -> bool:
    """A dataset, unfinished work, or scratch files."""
    if workspace.LOCK.encode() in names or workspace.is_scratch_name(folder.name):
        return True
    return manifest.NAME.encode() in names and manifest.is_ours(folder)
