"""What all formats' merges share: the inputs, their splits, and publishing."""

import os
import shlex
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from convert import catalog, formats, text
from convert.catalog import FORMATS, check_ending
from convert.commands.merge import shards, stores
from convert.dataset.find import DatasetInfo, find_each
from convert.entries import MAX_IMAGES
from convert.errors import ConvertError, UsageError, collected, explained
from convert.output.local_folder import LocalFolder
from convert.output.workspace import Workspace
from convert.paths import PathLike, local_path
from convert.report.progress import Progress
from convert.report.result import Result, make_result
from convert.system import disk, resources


@explained()
def merge(
    inputs: Sequence[PathLike],
    out: PathLike,
    *,
    to: str | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Result:
    """Join datasets split by split, and their classes by name. No image is decoded."""
    started = time.monotonic()
    resources.fill_standard_descriptors()
    if to is not None and to not in (known := [n for n, row in FORMATS.items() if row.has_shards]):
        raise UsageError(f"--to is {to!r}. Choose from {', '.join(known)}.")
    if isinstance(inputs, str | os.PathLike) or not (paths := list(inputs)):
        raise UsageError("merge needs a list of one or more inputs.")
    out = local_path("OUT", out)
    datasets = list(find_each(local_path("IN", path) for path in paths))
    check_ending(out, to := _format_for(datasets, to))
    joins = stores.Merge if FORMATS[to].store_files else shards.Merge
    work = joins(formats.get(to), _by_split(datasets))
    if not 0 < work.records <= MAX_IMAGES:
        raise ConvertError(
            f"the inputs hold {work.records:,} records, and not 1 to {MAX_IMAGES:,}."
        )
    with collected() as warnings, Workspace(LocalFolder(out)) as workspace:
        if workspace.is_unfinished() and not overwrite:
            raise ConvertError(f"a run left {workspace.shown} unfinished. --overwrite discards it.")
        sources = [
            path for info in datasets for path in (info.path, *(s.path for s in info.stores))
        ]
        workspace.publisher.check(overwrite, sources)
        workspace.begin(None)
        size = sum(file.stat().st_blocks * 512 for info in datasets for file in info.files())
        if lack := disk.lack_of_room(workspace.folder.parent, "the output needs", size, doubt=1.1):
            raise ConvertError(lack)
        with Progress(work.records, 0, progress) as shown, disk.writing(workspace.draft):
            content, files = work.write(workspace, shown)
            content.merged_from = [text.show(Path(os.path.abspath(path)).name) for path in paths]
            workspace.publisher.commit(content, files)
    figures = {"bytes_read": content.record_bytes}
    return make_result(out, content, time.monotonic() - started, warnings, figures)


def _format_for(datasets: list[DatasetInfo], to: str | None) -> str:
    """Caffe's two kinds of store can become each other. Any other format stays."""
    first = datasets[0].format
    kind = FORMATS[to or (catalog.DEFAULT if first.store_files else first.name)]
    for info in datasets:
        shown, own = text.show(info.path), info.format
        if not own.has_shards:
            raise ConvertError(
                f"{shown} has the format {own.name}, whose files keep no names. Convert all the "
                "images in one run."
            )
        if own != kind and not (own.store_files and kind.store_files):
            cause = f"has the format {own.name}, and not {kind.name}"
        elif not (info.manifest or own.store_files):
            cause = "comes from another program"
        else:
            continue
        raise ConvertError(
            f"{shown} {cause}. Convert it first: convert imageset --to {kind.name} "
            f"{shlex.quote(shown)} NEW"
        )
    return kind.name


def _by_split(datasets: list[DatasetInfo]) -> dict[str | None, list[DatasetInfo]]:
    """Each input's part of each split. A Caffe store is known by its path, so where the user has
    named single splits, those make one store."""
    is_caffe = bool(datasets[0].format.store_files)
    if not any(info.splits[is_caffe:] for info in datasets):
        return {None: datasets}
    parts: dict[str | None, list[DatasetInfo]] = {}
    for info in datasets:
        if not info.splits:
            split = next(own for own in datasets if own.splits)
            raise ConvertError(
                f"{text.show(info.path)} has no splits, and {text.show(split.path)} has "
                f"{', '.join(split.splits)}. Name one of those, or convert the first with --split "
                f"{split.splits[0]}=1."
            )
        for name, own in groupby(info.stores, lambda store: store.split):
            parts.setdefault(name, []).append(replace(info, stores=list(own)))
    return parts
