"""Joining datasets whose shards are files. Each input's shard becomes one of the output."""

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import cast

import numpy as np

from convert import text
from convert.columns import BoxColumn, ClassColumn, count_each
from convert.dataset.checks import check_store
from convert.dataset.classes import join
from convert.dataset.find import DatasetInfo
from convert.dataset.listing import list_records
from convert.dataset.records import Records
from convert.entries import Entries
from convert.errors import ConvertError
from convert.fields import Image, Label, Mask, Schema
from convert.formats.base import Format
from convert.formats.manifest import Manifest
from convert.output.checkpoint import STORE, Checkpoint
from convert.output.rewrite import copy_records
from convert.output.workspace import Workspace
from convert.plan import Shard
from convert.report.dataset_warnings import box_counts
from convert.report.progress import Progress
from convert.run.finish import consumers_files
from convert.run.tally import Finished, Tally, with_nulls
from convert.settings import ImagePolicy

_TYPES = {b"\x89P": "png", b"RI": "webp"}


class Merge:
    """The inputs must have the same fields."""

    def __init__(self, kind: Format, splits: Mapping[str | None, list[DatasetInfo]]) -> None:
        self._splits = {
            name: [info.of_store(store) for info in own for store in info.stores if store.written]
            for name, own in splits.items()
        }
        parts = list(chain(*self._splits.values()))
        self.records = sum(part.stores[0].written or 0 for part in parts)
        if not parts:
            return
        datasets = list({part.folder: part for part in parts}.values())
        self._schema = _joined_schema(kind, datasets)
        settings = _manifest(datasets[0]).settings or {}
        own = {field.name for field in dataclasses.fields(kind)} & settings.keys()
        self._kind = replace(kind, **{name: settings[name] for name in own})
        self._settings = {name: settings[name] for name in (*own, "encoded") if name in settings}

    def write(
        self, workspace: Workspace, progress: Progress
    ) -> tuple[Manifest, dict[str, list[bytes]]]:
        tally, kind, nulls = Tally(), self._kind, set[str]()
        for split, parts in self._splits.items():
            keeps_keys = _have_own_keys(parts)
            for number, part in enumerate(parts):
                check_store(part.format, part.stores[0], read_all=True)
                with contextlib.closing(Records(part)) as records:
                    entries = self._listed(records, keeps_keys)
                    path, order = (
                        kind.info.folder_of(split, number),
                        np.arange(len(entries), dtype=np.uint32),
                    )
                    index, first = len(tally.shards), tally.stats[split].written
                    shard = Shard(index, path, first, entries, order, split, number, len(parts))
                    folder = workspace.shards / str(index)
                    stats, state = copy_records(
                        kind, self._schema, shard, records, folder / STORE, False
                    )
                workspace.publisher.add(
                    kind, *(done := Finished(shard, Checkpoint(stats, finished=state), folder))
                )
                tally.shards.append(done.entry)
                tally.stats[split].add(stats)
                if isinstance(entries.label, ClassColumn):
                    tally.labels[split] += count_each(entries.label.labels)
                nulls |= {*with_nulls(entries), *(_manifest(part).with_nulls or ())}
                progress.update((total := tally.total()).written, 0, total.record_bytes)
        content = tally.as_manifest(kind.info.name, self._schema, nulls)
        content.settings = self._settings
        content.boxes = box_counts(total) if isinstance(entries.label, BoxColumn) else None
        return content, consumers_files(kind, entries, content, workspace.publisher)

    def _listed(self, records: Records, keeps_keys: bool) -> Entries:
        """With the output's numbers for its classes."""
        entries, field = list_records(records).entries, self._schema.label
        label = entries.label
        if label and field and field.classes != entries.classes:
            label = label.numbered_as(field.classes)
        return replace(entries, label=label, keys=entries.keys if keeps_keys else None)


def _manifest(info: DatasetInfo) -> Manifest:
    assert info.manifest
    return info.manifest


def _have_own_keys(parts: list[DatasetInfo]) -> bool:
    """Whether a WebDataset's keys are all different, so that the samples can keep them."""
    hashes = list[int]()
    for part in parts:
        with contextlib.closing(Records(part)) as records:
            if not (reader := records.reader(0)).has_keys:
                return False
            hashes += (hash(reader.key(at)) for at in range(len(reader)))
    return len(set(hashes)) == len(hashes)


def _joined_schema(kind: Format, datasets: list[DatasetInfo]) -> Schema:
    first, *others = (_with_policies(kind, info) for info in datasets)
    for info, schema in zip(datasets[1:], others, strict=True):
        if difference := first.difference(schema) or _other_files(first, schema):
            what, theirs, ours = difference
            raise ConvertError(
                f"{what} is {theirs} in {text.show(datasets[0].path)}, and {ours} in "
                f"{text.show(info.path)}. Convert them with the same options."
            )
    joined = Schema(first)
    is_gray = all(_manifest(info).shape["channels"][1] == 1 for info in datasets)
    for title, field in first.items():
        if isinstance(field, Label):
            classes = join([info.classes or () for info in datasets])
            joined[title] = replace(field, classes=classes)
        elif isinstance(field, Image):
            is_alike = all(schema[title] == field for schema in others)
            policy = field.policy._replace(gray=is_gray)
            joined[title] = replace(field, policy=policy) if is_alike else Mask(policy)
    return joined


def _with_policies(kind: Format, info: DatasetInfo) -> Schema:
    """A manifest does not say which type of file each image is, so its first record must."""
    schema = Schema(_manifest(info).schema)
    with contextlib.closing(Records(info)) as records:
        files = [records.image(0).file, *(records.attachment(0, t) for t in schema.images[1:])]
        starts = [bytes((file or b"")[:2]) for file in files]
    for title, start in zip(schema.images, starts, strict=True):
        own = _TYPES.get(start, "jpg") if kind.needs_one_type else ""
        field = schema[title]
        assert isinstance(field, Image)
        schema[title] = replace(field, policy=ImagePolicy(encoded=bool(start), encode_type=own))
    return schema


def _other_files(first: Schema, second: Schema) -> tuple[str, str, str] | None:
    for title in first.images:
        policies = (cast(Image, schema[title]).policy for schema in (first, second))
        ours, theirs = (
            own.encode_type or ("encoded" if own.encoded else "raw") for own in policies
        )
        if ours != theirs:
            return f"the field {title!r}", ours, theirs
    return None
