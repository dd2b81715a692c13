"""An existing dataset as the source of another: its records as entries, and as a root."""

import contextlib
from collections.abc import Generator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from convert import formats, text
from convert.columns import ClassColumn, Indices, VectorColumn
from convert.dataset.checks import check_store
from convert.dataset.find import find
from convert.dataset.listing import check_count, list_names, list_records
from convert.dataset.records import RELEASE_EVERY, RecordError, Records
from convert.entries import NO_VALUE, Entries, Row
from convert.errors import BadImageError, ConvertError, UsageError, log
from convert.fields import Text
from convert.formats import manifest
from convert.labels.classes import Classes
from convert.labels.groups import titled_as_groups
from convert.labels.roles import (
    COLUMN_OPTIONS,
    find_title,
    named_titles,
    only_kept,
    plain_title,
    with_classes,
    with_roles,
)
from convert.labels.rules import Rules
from convert.metrics import Metrics
from convert.paths import PathLike, is_url
from convert.picture import Content
from convert.storage.pinned import pin
from convert.storage.root import Found, Root, SequentialRoot, Sweep, content_or_reason

_PROBES, _ROWS_AT_ONCE = 200, 1024


def own_classes(path: PathLike) -> Classes | None:
    """The classes of a dataset's unedited labels.txt, taken from its manifest, since the line
    `0 cat` could be misread as class 0, `cat`."""
    file = Path(path)
    if is_url(path) or file.name != manifest.LABELS or not manifest.is_ours(file.parent):
        return None
    located = manifest.locate(file.parent)
    names = located[1].classes if located else ()
    if names and file.is_file() and file.read_bytes() == manifest.labels_file(names):
        return Classes(names, text.show(path))
    return None


class DatasetSource:
    """With `is_sampled`, only some of its records are wanted, and little else is read."""

    def __init__(self, path: PathLike, rules: Rules, is_sampled: bool = False) -> None:
        info, self._rules = find(path), rules
        self._image_column = next(iter(rules.titles("--image-column")), None)
        if not info.manifest:
            stores = [store._replace(image_column=self._image_column) for store in info.stores]
            info = replace(info, stores=stores)
        self._records = Records(info, skims=is_sampled)
        check_count(self._records)
        self._records.prepare()

    def names(self) -> Entries | None:
        """To choose a subset from, where that is possible."""
        return None if "--label-column" in self._rules.columns else list_names(self._records)

    def entries(self, among: Indices | None = None) -> Entries:
        records, rules, origin = self._records, self._rules, text.show(self._records.info.path)
        rules.refuse_columns(origin, "a dataset", but=COLUMN_OPTIONS)
        first = records.reader(0)
        if self._image_column and plain_title(self._image_column) != plain_title(
            first.image_column
        ):
            raise UsageError(
                f"--image-column: {origin} has no images in {text.show(self._image_column)}."
                + (
                    f" It has some in {text.show(first.image_column)}."
                    if first.image_column
                    else ""
                )
            )
        named, is_open = named_titles(rules), "--keep" not in rules.columns
        wants_all = rules.keep_word() == "all" or (
            is_open and (rules.finds_fields or bool(records.info.manifest))
        )
        entries, unread = list_records(
            records,
            lambda title: wants_all or plain_title(title) in named or _may_group(title, rules),
            among,
            rules.titles("--keep"),
        )
        _check_unread(entries, unread, rules)
        if (label := entries.label) and "--label-column" not in rules.columns:
            label = with_classes(label, rules.classes, origin) if rules.classes else label
            if rules.multi_label and isinstance(label, ClassColumn):
                label = VectorColumn.of(label.labels[:, None])
        if entries.folds and entries.folds.missing.any() and not rules.join_splits:
            shard = records.store_at(entries.lines.item(entries.folds.missing.argmax()) - 1)
            raise ConvertError(
                f"{text.show(shard.path)} belongs to no split, though other shards do. Rename it, "
                "or add --join-splits."
            )
        entries = with_roles(replace(entries, label=label), rules, label_title=first.label_column)
        if not (wants_all or "--keep" in rules.columns):  # The format has no place for columns.
            columns = {t: own for t, own in entries.columns.items() if plain_title(t) in named}
            entries = replace(entries, columns=columns)
        return only_kept(entries, rules)

    def root(self, entries: Entries) -> Root:
        """Checks the files that hold these entries against the manifest."""
        records, kind = self._records, self._records.info.format
        # For a few records, a shard is not read whole if each has a checksum, or if it is far away.
        is_spared = records.skims and (kind.checks_records or is_url(records.info.folder))
        if records.info.manifest and not kind.holds_pixels and not is_spared:
            for store in records.stores_of(entries.lines - 1):
                check_store(kind, store, read_all=True)
        records.close()  # A file that is cut while it is mapped would crash this process.
        return (_SequentialDatasetRoot if records.info.in_order else _DatasetRoot)(records)


def _may_group(title: str, rules: Rules) -> bool:
    return rules.draws_splits and bool(titled_as_groups([title]))


def _check_unread(entries: Entries, unread: Mapping[str, str], rules: Rules) -> None:
    """No field is left out in silence, and no image unless --keep says so."""
    origin, kept = entries.origin, rules.titles("--keep")
    for title, reason in unread.items():
        if reason and (title in kept or kept in ([], ["all"])):
            raise ConvertError(
                f"{origin} has {reason}, in {text.show(title)}, and those are not read. To go "
                "without them, name the other fields with --keep, or add --keep none."
            )
    if not rules.keep_word() and (absent := [n for n in kept if not find_title(entries, n)]):
        has = ", ".join(map(text.show, [*entries.others, *unread])) or "none to keep"
        raise ConvertError(f"--keep: {origin} has no column {text.show(absent[0])}. It has {has}.")
    if "label" in unread and not kept and (entries.faults or not entries.label):
        raise ConvertError(
            f"{origin} has labels that are neither whole numbers nor names. For several labels or "
            "fractions, add --label-column label --multi-label. To store them as a column, use "
            f"--to {formats.that_hold(Text())}."
        )
    if unread and rules.keep_word() != "none":
        titles = ", ".join(map(text.show, unread))
        way = "name them in --keep too" if kept else f"add --to {formats.that_hold(Text())}"
        log.warning(f"{origin} also holds {titles}. To store those, {way}.")


class _DatasetRoot(Root):
    """Names may repeat in a dataset, so a row's image is found by its position."""

    keeps_order = True

    def __init__(self, records: Records) -> None:
        self._records, self._reads = records, 0

    def is_gray(self) -> bool:
        with contextlib.closing(self._records):
            return self._records.is_gray()

    def check(self, entries: Entries) -> None:
        failure = None
        for index in entries.spread(_PROBES).tolist():
            try:
                self._content(int(entries.lines[index]) - 1)
                return
            except RecordError as error:
                failure = failure or error
        raise ConvertError(f"{failure} None of the records that were tried is an image.")

    def read(self, row: Row) -> Content:
        self._reads += 1
        if self._reads % RELEASE_EVERY == 0:
            self._records.release()
        try:
            if not row.span or row.span[0] < 0:
                return self._content(row.line - 1)
            title = row.name.rpartition(b".")[0].decode()
            if (content := self._records.attachment(row.line - 1, title)) is None:
                raise BadImageError(NO_VALUE)
            return content
        except RecordError as error:
            raise BadImageError(error.cause) from None

    def _content(self, index: int) -> Content:
        self._records.labels(index)  # Raises for damage, where its entry has a stand-in label.
        return self._records.read(index, lambda reader, at: reader.image(at).content())


class _SequentialDatasetRoot(SequentialRoot, _DatasetRoot):
    """For a format whose records can only be read a large group at a time."""

    def check(self, entries: Entries) -> None:
        super().check(entries.take(np.arange(min(len(entries), _PROBES), dtype=np.uint32)))

    def sweep(self, sweep: Sweep, metrics: Metrics) -> Found:
        places = np.flatnonzero(sweep.wanted & ~sweep.have)
        places = places[np.argsort(sweep.entries.lines[sweep.order[places]], kind="stable")]
        for start in range(0, len(places), _ROWS_AT_ONCE):
            some = places[start : start + _ROWS_AT_ONCE]
            files = replace(sweep.entries, label=None, columns={}, attached={})
            for place, row in zip(some.tolist(), files.rows(sweep.order[some], 0), strict=True):
                content = content_or_reason(partial(self._file, row))
                metrics.counts.bytes_read += len(content)
                yield [place], content

    def sweep_sample(
        self, entries: Entries, readers: int | None, metrics: Metrics
    ) -> Generator[tuple[bytes, float]]:
        for number, line in enumerate(np.sort(entries.lines).data, 1):
            with contextlib.suppress(BadImageError):
                yield self._file(Row(0, b"", line)), number / len(entries)

    def version(self) -> str:
        return f"[{', '.join(pin(file).version for file in self._records.info.files())}]"

    def _file(self, row: Row) -> bytes:
        return bytes(self.read(row))
