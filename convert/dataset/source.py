"""An existing dataset as the source of another: its labels as entries, and its images as files."""

import contextlib
import os
from array import array
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from convert import catalog, text
from convert.catalog import FORMATS
from convert.column import ColumnBuilder
from convert.dataset.checks import check_store
from convert.dataset.find import format_of
from convert.dataset.foreign import find_shards
from convert.dataset.records import RELEASE_EVERY, RecordError, Records, open_records
from convert.entries import MAX_IMAGES, MAX_NAME_BYTES, Boxes, Entries, Row, first_labels
from convert.errors import BadImageError, ConvertError, UsageError, log
from convert.formats import manifest
from convert.formats.image_files import unique_names
from convert.formats.record import Image, Labels
from convert.job import Job, PathLike, column_names, is_url, stores_encoded
from convert.labels.classes import Classes, class_name
from convert.labels.lines import LineError
from convert.stats import Metrics
from convert.storage.root import Found, Root, Sweep, content_or_reason

_PROBES, _TYPES_SAMPLED, _MAX_CLASSES = 200, 15, 1_000_000


def is_dataset(path: PathLike) -> bool:
    if is_url(path):
        return False
    place = Path(os.fsdecode(path))
    try:
        if format_of(place) or format_of(place / "shard-00000") or manifest.locate(place):
            return True
    except (ConvertError, OSError):  # Ours will say why. A folder of images may have another's.
        return manifest.is_ours(place.parent if place.is_file() else place)
    with contextlib.suppress(OSError):
        return bool(find_shards(place))
    return False


def own_classes(path: PathLike) -> Classes | None:
    """The classes of a dataset's unedited labels.txt, taken from its manifest, since the line
    `0 cat` could be misread as class 0, `cat`."""
    file = Path(path)
    if is_url(path) or file.name != manifest.LABELS or not manifest.is_ours(file.parent):
        return None
    located = manifest.locate(file.parent)
    names = tuple(located[1].classes or ()) if located else ()
    if names and file.is_file() and file.read_bytes() == manifest.labels_file(names):
        return Classes(names, text.show(path))
    return None


def load_dataset(job: Job, classes: Classes | None) -> tuple[Entries, Root]:
    records = open_records(job.root).prepare()
    info = records.info
    if info.manifest and info.format.shard_is == "file":  # A tar has no checksums of its own.
        for store in info.stores:
            check_store(info.format, store, read_all=True)
    entries = list_entries(records, _columns_to_keep(job, records))
    if classes and entries.labelled:
        entries = _with_classes(entries, classes)
    if job.multi_label and entries.values is None and entries.labelled and not entries.boxes:
        entries = replace(entries, values=entries.labels[:, None].astype(float), classes=None)
    if entries.values is not None and not job.multi_label:
        raise UsageError(f"{entries.origin} has several labels, or fractions. Add --multi-label.")
    if len(records.splits) > 1:
        example = info.path / next(iter(records.splits))
        log.warning(
            f"the splits of {entries.origin} ({', '.join(records.splits)}) are joined. To keep "
            f"them apart, convert each by its own path, such as {text.show(example)}."
        )
    # An encoded record keeps the file that it is given, unless something must change.
    kept = stores_encoded(job) and job.resize is None and job.quality is None
    compressed = kept and job.encode_type[:1] in ("", ".")
    return entries, (_SequentialDatasetRoot if info.format.in_order else _DatasetRoot)(
        records, compressed
    )


def _columns_to_keep(job: Job, records: Records) -> list[str]:
    """The --keep columns, or else the dataset's kept columns, if the output can store any."""
    origin, content, found = text.show(records.info.path), records.info.manifest, []
    with contextlib.suppress(RecordError):
        found = list(records.labels(0).cells) if len(records) else []
    wanted = list(map(str, column_names(job, "keep")))
    if absent := [title for title in wanted if title not in found]:
        has = f"It has {', '.join(map(text.show, found))}." if found else "It has none to keep."
        raise ConvertError(f"--keep: {origin} has no column {text.show(absent[0])}. {has}")
    if not wanted and content and FORMATS[job.to].columns:
        wanted = list(content.columns or ())
    if unused := [text.show(title) for title in found if title not in wanted]:
        advice = "--keep" if FORMATS[job.to].columns else f"--keep and --to {catalog.FOR_COLUMNS}"
        log.warning(f"{origin} also holds {', '.join(unused)}. To store those, add {advice}.")
    return wanted


def _with_classes(entries: Entries, classes: Classes) -> Entries:
    """Labels that have names take their numbers from `classes`, and plain numbers their names."""
    boxes, labels, names = entries.boxes, entries.labels, entries.classes
    if entries.values is None:
        used = np.unique(boxes.labels if boxes else labels).tolist()
        try:
            new = [
                classes.named(names[n] if names[n] in classes else class_name(names[n]))
                if names
                else classes.numbered(n)
                for n in used
            ]
        except LineError as error:
            raise error.at(entries.origin, " its labels") from None
        table = np.full(len(names or classes.names) + 1, -1, np.int32)  # -1, for no box, stays.
        table[used] = new
        labels, boxes = table[labels], boxes and replace(boxes, labels=table[boxes.labels])
    return replace(entries, labels=labels, boxes=boxes, classes=classes.names)


class _DatasetRoot(Root):
    """Names may repeat in a dataset, so a row's image is found by its position."""

    def __init__(self, records: Records, compressed: bool) -> None:
        self._records, self._compressed = records, compressed
        self._reads = 0

    def check(self, entries: Entries) -> None:
        failure = None
        for index in entries.spread(_PROBES).tolist():
            try:
                self._file(int(entries.lines[index]) - 1)
                return
            except RecordError as error:
                failure = failure or error
        raise ConvertError(f"{failure} None of the records that were tried is an image.")

    def read(self, row: Row) -> bytes:
        self._reads += 1
        if self._reads % RELEASE_EVERY == 0:
            self._records.release()
        try:
            return self._file(row.line - 1)
        except RecordError as error:
            raise BadImageError(error.cause) from None

    def _file(self, index: int) -> bytes:
        self._records.labels(index)  # Raises if they are damaged, as its entry's are then made up.
        return self._records.read(
            index, lambda reader, at: as_file(reader.image(at), self._compressed)
        )


class _SequentialDatasetRoot(_DatasetRoot):
    """For a format whose records can only be read a large group at a time."""

    orders = ("archive",)

    def check(self, entries: Entries) -> None:
        super().check(entries.take(np.arange(min(len(entries), _PROBES), dtype=np.uint32)))

    def sweep(self, sweep: Sweep, metrics: Metrics) -> Found:
        places = np.flatnonzero(sweep.wanted & ~sweep.have)
        lines = sweep.entries.lines[sweep.order[places]]
        for at in np.argsort(lines).data:
            content = content_or_reason(partial(self.read, Row(0, b"", 0, int(lines[at]))))
            metrics.counts["bytes_read"] += len(content)
            yield [int(places[at])], content

    def sweep_sample(
        self, entries: Entries, readers: int | None, metrics: Metrics
    ) -> Generator[tuple[bytes, float]]:
        for number, line in enumerate(np.sort(entries.lines).data, 1):
            with contextlib.suppress(BadImageError):
                yield self.read(Row(0, b"", 0, line)), number / len(entries)

    def version(self) -> str:
        return str([file.stat().st_mtime_ns for file in self._records.info.files()])


def list_entries(records: Records, keep: Sequence[str] = ()) -> Entries:
    """An entry's line is its position plus 1. One that cannot be read fails when its image is."""
    origin, count = text.show(records.info.path), len(records)
    if not 0 < count <= MAX_IMAGES:
        raise ConvertError(f"{origin} holds {count:,} records, and not 1 to {MAX_IMAGES:,}.")
    numbers = {name: number for number, name in enumerate(records.classes or ())}
    names, labels, labelled, annotated = bytearray(), array("q"), False, False
    unlabelled = bytearray()
    image_type = _image_type(records)
    ending = ((records.info.format.shard_is == "file" and image_type) or "png").encode()
    values: NDArray[np.float64] | None = None
    ends, edges, box_labels = array("q", [0]), array("d"), array("i")
    columns = {title: ColumnBuilder() for title in keep}
    titles: dict[int, str] = {}
    """The name of each label that the records themselves give."""
    unnumbered: dict[str, int] = {}
    for index in range(count):
        try:
            found = records.labels(index)
        except RecordError:
            found = Labels(b"")
        names += found.name.replace(b"\0", b"_")[-MAX_NAME_BYTES:] or b"%08d.%b" % (index, ending)
        names.append(0)
        if found.label is None and found.class_name is not None:
            found = found._replace(label=unnumbered.setdefault(found.class_name, len(unnumbered)))
        labels.append(found.label or 0)
        if found.label is not None and found.class_name is not None:
            titles.setdefault(found.label, found.class_name)
        for title, column in columns.items():
            column.add(found.cells.get(title))
        unlabelled.append(found.label is None)
        labelled |= found.label is not None or bool(found.values)
        if found.values:
            values = np.zeros((count, len(found.values))) if values is None else values
            if len(found.values) != values.shape[1] or not np.isfinite(found.values).all():
                raise records.fault(index, f"it lacks some of its {values.shape[1]} labels")
            values[index] = found.values
        if found.rects is not None:
            annotated = True
            for rect in found.rects:
                box_labels.append(numbers.setdefault(rect.label, len(numbers)))
                edges.extend(rect[1:])
        ends.append(len(box_labels))
        if index % RELEASE_EVERY == 0:
            records.release()
    records.release()

    wide, boxes = np.array(labels), None
    if unnumbered:
        numbers = {name: number for number, name in enumerate(sorted(unnumbered))}
        wide = np.array([numbers[name] for name in unnumbered])[wide]
    elif titles and not numbers and 0 <= min(titles) <= max(titles) <= _MAX_CLASSES:
        named = unique_names([titles.get(n, str(n)) for n in range(int(wide.max()) + 1)])
        numbers = {name: number for number, name in enumerate(named)}
    if labelled and not records.info.manifest:
        wide[np.frombuffer(unlabelled, np.bool_)] = -1
    if annotated:
        offsets, kinds = np.array(ends), np.array(box_labels, np.int32)
        frames = np.zeros((count, 2), np.int32)
        boxes = Boxes(offsets, np.array(edges).reshape(-1, 4), kinds, frames)
        wide = boxes.rarest_classes()
    elif values is not None:
        # A Datum has a label of its own, which the 32-bit floats may have rounded.
        wide = wide if records.info.stores[0].labels else first_labels(values)
    elif numbers and (missing := wide < 0).any():
        log.warning(f"{origin}: {missing.sum():,} records have no label, so they get 'unlabelled'.")
        wide[missing] = numbers.setdefault("unlabelled", len(numbers))
    if (outside := (wide < -(2**31)) | (wide >= 2**31)).any():
        raise records.fault(int(outside.argmax()), "its label does not fit in 32 bits")
    lines = np.arange(1, count + 1, dtype=np.uint32)
    entries = Entries.pack(origin, names, wide.astype(np.int32), lines, labelled or annotated)
    kept = {title: column.build() for title, column in columns.items()}
    return replace(
        entries,
        classes=tuple(numbers) or None,
        values=values,
        boxes=boxes,
        columns=kept,
        image_type=image_type,
    )


def _image_type(records: Records) -> str:
    """That of most of its first files, or nothing for raw pixels."""
    is_jpeg = []
    for index in range(min(len(records), _TYPES_SAMPLED)):
        with contextlib.suppress(RecordError):
            if (file := records.image(index).file) is not None:
                is_jpeg.append(file[:2] == b"\xff\xd8")
    return "" if not is_jpeg else "jpg" if 2 * sum(is_jpeg) >= len(is_jpeg) else "png"


def as_file(image: Image, compressed: bool) -> bytes:
    """An encoded record's own file. Raw pixels become a PNG, or the far quicker PPM or PGM."""
    if image.pixels is None:
        return bytes(image.file or b"")
    height, width, channels = image.pixels.shape
    if image.pixels.dtype != np.uint8:
        raise ValueError("it holds floats, which no image file can")
    if channels not in (1, 3):
        raise ValueError(f"it has {channels} channels, and an image has 1 or 3")
    if not compressed:
        head = b"P%d\n%d %d\n255\n" % (5 if channels == 1 else 6, width, height)
        return head + image.rgb().data
    bgr = image._replace(pixels=image.pixels[:, :, ::-1]).rgb()
    encoded, file = cv2.imencode(".png", bgr)
    if not encoded:
        raise ValueError(f"its {width}x{height} pixels cannot be encoded as PNG")
    return file.tobytes()
