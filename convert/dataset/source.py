"""An existing dataset as the source of another: its records as entries, and as a root."""

import contextlib
import shlex
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from convert import formats, text
from convert.columns import ClassColumn, Indices, LabelColumn, VectorColumn
from convert.dataset.checks import check_store
from convert.dataset.classes import UNLABELLED
from convert.dataset.find import find
from convert.dataset.listing import Listing, check_count, list_names, list_records
from convert.dataset.records import RELEASE_EVERY, RecordError, Records
from convert.entries import Entries, Row
from convert.errors import BadImageError, ConvertError, UsageError, log
from convert.fields import Text, Vector
from convert.formats import cells, manifest
from convert.labels.classes import Classes, class_name
from convert.labels.errors import LineError
from convert.labels.groups import with_groups
from convert.labels.rules import Rules
from convert.metrics import Metrics
from convert.options import ColumnName
from convert.paths import PathLike, is_url
from convert.picture import Content
from convert.storage.root import Found, Root, SequentialRoot, Sweep, content_or_reason

_PROBES = 200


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

    def __init__(self, path: PathLike, is_sampled: bool = False) -> None:
        self._records = Records(find(path), skims=is_sampled)
        check_count(self._records)
        self._records.prepare()

    def names(self) -> Entries | None:
        """To choose a subset from, where that is possible."""
        return list_names(self._records)

    def entries(self, rules: Rules, among: Indices | None = None) -> Entries:
        records, info = self._records, self._records.info
        origin = text.show(info.path)
        rules.refuse_columns(
            origin, "a dataset", but=["--keep", "--image-column", "--group-column"]
        )
        keep = list(map(str, rules.columns.get("--keep", ())))
        listing = list_records(records, keep or list(records.scalars), among)
        _check_fields(records, listing, next(iter(rules.columns.get("--image-column", ())), None))
        entries, label = listing.entries, listing.entries.label
        if rules.classes and label:
            label = _with_classes(label, rules.classes, origin)
        if rules.multi_label and isinstance(label, ClassColumn):
            label = VectorColumn.of(label.labels[:, None])
        if len(records.splits) > 1:
            example = info.path / next(iter(records.splits))
            log.warning(
                f"the splits of {origin} ({', '.join(records.splits)}) are joined. To keep them "
                f"apart, convert each by its own path, such as {text.show(example)}."
            )
        return with_groups(replace(entries, label=label), entries.columns, rules)

    def root(self, entries: Entries) -> Root:
        """Checks the files that hold these entries against the manifest."""
        records, kind = self._records, self._records.info.format
        checked_as_read = records.skims and kind.checks_records
        if records.info.manifest and not kind.holds_pixels and not checked_as_read:
            for store in records.stores_of(entries.lines - 1):
                check_store(kind, store, read_all=True)
        records.close()  # A file that is cut while it is mapped would crash this process.
        return (_SequentialDatasetRoot if records.info.in_order else _DatasetRoot)(records)


def _check_fields(records: Records, listing: Listing, image_column: ColumnName | None) -> None:
    """No field is left out in silence, and no image unless the user has chosen another."""
    origin, kept, found = listing.entries.origin, listing.entries.columns, listing.examples
    if absent := [title for title in kept if title not in found]:
        has = f"It has {', '.join(map(text.show, found))}." if found else "It has none to keep."
        raise ConvertError(f"--keep: {origin} has no column {text.show(absent[0])}. {has}")
    first, unused = records.reader(0).image_column, [title for title in found if title not in kept]
    if image_column not in (None, first):
        how = f"from {text.show(first)}, and no other field" if first else "without it"
        raise UsageError(f"--image-column: the images of {origin} are read {how}.")
    images = [title for title in unused if cells.is_image(found[title])]
    if images and image_column is None:
        raise ConvertError(
            f"{origin} has more images in {', '.join(map(text.show, images))}, and a record holds "
            f"one. To convert only those in {text.show(first)}, add --image-column "
            f"{shlex.quote(text.show(first))}."
        )
    unused = [title for title in unused if title not in images]
    if "label" in unused and (listing.entries.faults or not listing.entries.label):
        raise ConvertError(
            f"{origin} has labels that are neither whole numbers nor names. To store them as a "
            f"column, add --keep label and --to {formats.that_hold(Text())}."
        )
    if binary := [text.show(title) for title in unused if cells.is_binary(found[title])]:
        log.warning(
            f"{origin} also holds binary data in {', '.join(binary)}, or text that is not UTF-8. "
            "That cannot be stored."
        )
    if plain := [text.show(title) for title in unused if not cells.is_binary(found[title])]:
        log.warning(f"{origin} also holds {', '.join(plain)}. To store those, add --keep.")


def _with_classes(label: LabelColumn, classes: Classes, origin: str) -> LabelColumn:
    """Labels that have names take their numbers from `classes`, and plain numbers their names."""
    if isinstance(label.field, Vector):
        return label.named(classes.names)
    names, used = label.field.classes, sorted(label.class_sizes().keys() - {UNLABELLED})
    try:
        if names:
            wanted = (names[n] if names[n] in classes else class_name(names[n]) for n in used)
            new = list(map(classes.named, wanted))
        else:
            new = list(map(classes.numbered, used))
    except LineError as error:
        raise error.at(origin, " its labels") from None
    table = np.full(len(names or classes.names) + 1, -1, np.int32)
    table[used] = new
    return label.renumbered(table, classes.names)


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
            return self._content(row.line - 1)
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
        lines = sweep.entries.lines[sweep.order[places]]
        for at in np.argsort(lines).data:
            content = content_or_reason(partial(self._file, int(lines[at])))
            metrics.counts.bytes_read += len(content)
            yield [int(places[at])], content

    def sweep_sample(
        self, entries: Entries, readers: int | None, metrics: Metrics
    ) -> Generator[tuple[bytes, float]]:
        for number, line in enumerate(np.sort(entries.lines).data, 1):
            with contextlib.suppress(BadImageError):
                yield self._file(line), number / len(entries)

    def version(self) -> str:
        return str([file.stat().st_mtime_ns for file in self._records.info.files()])

    def _file(self, line: int) -> bytes:
        return bytes(self.read(Row(0, b"", line)))
