"""From a job's ROOT and LIST to its entries, and a reader for their bytes."""

import contextlib
import os
import textwrap
from collections.abc import Container, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from convert import formats, text
from convert.columns import BoxColumn, TagColumn, VectorColumn
from convert.dataset.find import find, is_dataset
from convert.dataset.foreign import refuse_shards
from convert.dataset.source import DatasetSource, own_classes
from convert.entries import NO_LABEL, Entries
from convert.errors import ConvertError, UsageError, log, silenced
from convert.fields import Text
from convert.formats import manifest
from convert.job import Job, is_table, report_paths, sources_of, values_of
from convert.labels.attach import with_fields
from convert.labels.boxes import objects
from convert.labels.boxes.yolo_description import is_description
from convert.labels.classes import Classes, read_classes
from convert.labels.files import partners
from convert.labels.files.documents import may_be_folder
from convert.labels.folders import check_siblings, with_own_split
from convert.labels.known import cifar
from convert.labels.load import read_list, read_table
from convert.labels.rules import Rules
from convert.labels.textfile import raw
from convert.labels.unlisted import read_folders
from convert.options import COLUMNS, as_flags, flag
from convert.output import layout
from convert.paths import is_url
from convert.plan import listed_splits
from convert.run import selection
from convert.storage.locations import open_input, open_root
from convert.storage.retry import retrying_for
from convert.storage.root import FileRoot, Root
from convert.upgrade.sources import older_entries, older_rules

_COLUMN_OPTIONS = (
    "image_column",
    "label_column",
    "box_columns",
    "keep",
    "group_column",
    "split_column",
)
_MAX_FLAGS_SHOWN = 300


def load(job: Job, is_older: bool = False) -> tuple[Entries, Root]:
    """The entries that the job takes. It `is_older` if a release with other defaults began it."""
    with retrying_for(job.retry_seconds):
        return _load(job, is_older)


def _load(job: Job, is_older: bool) -> tuple[Entries, Root]:
    rules = older_rules(_rules(job), job.to) if is_older else _rules(job)
    if job.list_file is None and is_dataset(job.root):
        return _load_dataset(job, rules, is_older)
    entries, root = _read(job, rules)
    if job.list_file is None and isinstance(root, FileRoot):
        location, has_boxes = os.fsdecode(job.root), isinstance(entries.label, BoxColumn)
        is_sorted = entries.classes and not (job.classes or has_boxes)
        if is_sorted and check_siblings(entries.classes, location, root):
            entries = replace(entries, classes_inferred=False)
        entries = with_own_split(entries, location)
    return _selected(job, _whole(job, entries, root, rules, is_older)), root


def _whole(job: Job, entries: Entries, root: Root | None, rules: Rules, is_older: bool) -> Entries:
    """With the fields that the job asks for, and without what it declines."""
    if not entries.label and rules.box_format != "none" and (title := objects.find(entries)):
        entries = objects.as_label(entries, title, rules)
    files = root if isinstance(root, FileRoot) else None
    entries = with_fields(entries, files, os.fsdecode(job.root), rules)
    if not rules.has_label:
        entries = replace(
            entries, label=None, faults=entries.faults and entries.faults.without(NO_LABEL)
        )
    if job.join_splits or (is_older and not entries.declares_splits):
        entries = replace(entries, folds=None)
    if is_older:
        return older_entries(entries)
    if isinstance(boxes := entries.label, BoxColumn) and not formats.get(job.to).keeps_box_members:
        entries = replace(entries, label=(bare := boxes.bare()))
        if crowds := len(boxes.labels) - len(bare.labels):
            log.warning(
                f"{entries.origin}: left out {text.count(crowds, 'crowd region')} (iscrowd), since "
                "this format cannot mark them. A detector would learn each as one object."
            )
    return entries


def class_names(job: Job) -> tuple[str, ...]:
    """As the source has them by itself, whatever lies beside it."""
    with retrying_for(job.retry_seconds):
        return _read(job, _rules(job))[0].classes


def inputs(job: Job) -> list[str]:
    """The paths and URLs that the job names. A dataset's files may be links to anywhere."""
    paths = job.root, None if is_table(job.list_file) else job.list_file, job.classes, job.exclude
    named = [os.fspath(path) for path in paths if path]
    for own in sources_of(job).values():
        is_file = os.path.isfile(own)
        named += [own] if is_file else partners.locations(own, os.fsdecode(job.root))
    with contextlib.suppress(ConvertError, OSError):  # Reading it will say what is wrong.
        if job.list_file is None and not is_url(job.root) and is_dataset(job.root):
            named += map(os.fspath, find(job.root).files())
    return named


def _rules(job: Job) -> Rules:
    values = values_of(job)
    given = {name: values[name] for name in _COLUMN_OPTIONS if values[name]}
    columns = {flag(name): COLUMNS.plain(names) for name, names in given.items()}
    return Rules(
        classes=_classes(job),
        multi_label=job.multi_label or bool(job.tags) or len(given.get("label_column", ())) > 1,
        tags=raw(job.tags) if job.tags else None,
        columns=columns,
        box_format="none" if job.label is False else job.box_format,
        sources=sources_of(job),
        has_label=job.label is not False,
        join_splits=bool(job.join_splits),
        finds_fields=formats.get(job.to).holds(Text()) and given.get("keep") != ("none",),
        finds_captions=values["captions"] != "none",
        draws_splits=bool(job.split) and "group_column" not in given,
        may_skip=job.max_skipped is not None,
    )


def _selected(job: Job, entries: Entries) -> Entries:
    log.info(_summary(entries))
    chosen = selection.select(job, entries)
    return entries if chosen is None else entries.take(chosen)


def _load_dataset(job: Job, rules: Rules, is_older: bool) -> tuple[Entries, Root]:
    """A subset goes by the names, so the other records need not be read."""
    dataset = DatasetSource(job.root, rules, is_sampled=bool(job.limit or job.max_per_class))
    if job.limit and not job.max_per_class and (names := dataset.names()):
        entries = _whole(job, dataset.entries(selection.select(job, names)), None, rules, is_older)
        log.info(_summary(entries))
    else:
        entries = _selected(job, _whole(job, dataset.entries(), None, rules, is_older))
    return entries, dataset.root(entries)


def _read(job: Job, rules: Rules) -> tuple[Entries, Root]:
    origin, location = text.show(job.root), os.fsdecode(job.root)
    if job.list_file is not None:
        root = open_root(job.root)
        if is_table(job.list_file):
            return read_table(location, job.list_file, root, rules), root
        return read_list(location, os.fsdecode(job.list_file), root, rules), root
    if is_dataset(job.root):
        entries = (dataset := DatasetSource(job.root, rules)).entries()
        return entries, dataset.root(entries)
    if cifar.is_cifar(job.root):
        rules.refuse_columns(origin, "CIFAR-100")
        return cifar.load_cifar(job.root, rules, job.scratch, on_cluster=job.cluster is not None)
    if is_description(location):
        raise UsageError(f"{origin} describes a YOLO set. Give its folder as ROOT, and it as LIST.")
    root = open_root(job.root)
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
    entries = read_folders(location, refuse_shards(names, job.root), root, rules, outputs)
    cifar.refuse_download(entries)
    return entries, root


def _summary(entries: Entries) -> str:
    """The one line that says what was understood."""
    parts, label = [text.count(len(entries), "image")], entries.label
    if not label:
        parts.append("no labels")
    elif isinstance(label, TagColumn):
        parts.append(text.count(label.field.length, "tag"))
    elif isinstance(label, VectorColumn):
        parts.append(f"{text.count(label.field.length, 'label')} each")
    else:
        parts.append(text.count(len(entries.classes or label.class_sizes()), "class"))
    if isinstance(label, BoxColumn):
        parts.append(text.count(len(label.labels), "box"))
    if entries.others:
        parts.append(f"with {_shown(entries.others)}")
    splits = ""
    if entries.folds:
        names, assigned = listed_splits(entries, entries.folds)
        sizes = (
            f"{name} {size:,}" for name, size in zip(names, np.bincount(assigned), strict=True)
        )
        splits = f"Splits: {_shown(sizes)}."
    flags = as_flags(entries.guessed)
    if len(flags) > _MAX_FLAGS_SHOWN:  # A table may have thousands of columns of labels.
        flags = flags[:_MAX_FLAGS_SHOWN] + ".."
    said = f"{entries.origin}: {', '.join(parts)}.", splits, flags and f"Guessed: {flags}."
    return " ".join(filter(None, (*said, entries.reading)))


def _shown(names: Iterable[str]) -> str:
    return textwrap.shorten(", ".join(map(text.show, names)), _MAX_FLAGS_SHOWN, placeholder="...")


def _classes(job: Job) -> Classes | None:
    if job.classes is None:
        return None
    if own := own_classes(job.classes):
        return own
    origin, location = text.show(job.classes), os.fsdecode(job.classes)
    if not may_be_folder(location):
        with open_input(location) as file:
            return read_classes(file, origin)
    with silenced():  # The classes that this folder would get as ROOT.
        other = replace(job, root=location, list_file=None)
        names = _read(other, Rules(may_skip=True, finds_fields=False))[0].classes
    if not names:
        raise ConvertError(f"--classes: {origin} has no class folders.")
    return Classes(names, origin)


def _outputs(job: Job) -> list[bytes]:
    """From ROOT on, and OUT first. In `convert imageset . out`, they are no images or classes."""
    root = os.path.realpath(job.root)
    paths = job.out, *report_paths(job), job.mean, job.scratch
    return [os.fsencode(os.path.relpath(os.path.realpath(path), root)) for path in paths if path]


def _is_our_output(folder: Path, names: Container[bytes]) -> bool:
    """A dataset, unfinished work, or scratch files."""
    if layout.LOCK.encode() in names or layout.is_scratch_name(folder.name):
        return True
    return manifest.NAME.encode() in names and manifest.is_ours(folder)
