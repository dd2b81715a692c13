"""An existing dataset as the source of another: its labels as entries, and its images as files."""

import os
from array import array
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.dataset.find import format_of
from convert.dataset.records import RecordError, Records, open_records
from convert.entries import MAX_IMAGES, MAX_NAME_BYTES, Boxes, Entries, Row, first_labels
from convert.errors import BadImageError, ConvertError, UsageError, log
from convert.formats import manifest
from convert.formats.record import Image, Labels
from convert.job import Job, PathLike, is_url, stores_encoded
from convert.labels.classes import Classes, class_name
from convert.labels.lines import LineError
from convert.storage.root import Root

_PROBES, _RELEASE_EVERY = 200, 512


def is_dataset(path: PathLike) -> bool:
    if is_url(path):
        return False
    place = Path(os.fsdecode(path))
    try:
        return bool(format_of(place) or format_of(place / "shard-00000") or manifest.locate(place))
    except (ConvertError, OSError):  # Ours will say why. A folder of images may have another's.
        return manifest.is_ours(place.parent if place.is_file() else place)


def own_classes(path: PathLike) -> Classes | None:
    """Those of a dataset's unedited labels.txt. From its text, `0 cat` could be class 0, `cat`."""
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
    entries = list_entries(records)
    if classes and entries.labelled:
        entries = _with_classes(entries, classes)
    if job.multi_label and entries.values is None and entries.labelled and not entries.boxes:
        entries = replace(entries, values=entries.labels[:, None].astype(float), classes=None)
    if entries.values is not None and not job.multi_label:
        raise UsageError(f"{entries.origin} has several labels, or fractions. Add --multi-label.")
    if len(records.splits) > 1:
        example = records.info.path / (next(iter(records.splits)) + records.info.format.suffix)
        log.warning(
            f"the splits of {entries.origin} ({', '.join(records.splits)}) are joined. To keep "
            f"them apart, convert each by its own path, such as {text.show(example)}."
        )
    # An encoded record keeps the file that it is given, unless something must change.
    kept = stores_encoded(job) and job.resize is None and job.quality is None
    return entries, _Stored(records, compressed=kept and job.encode_type[:1] in ("", "."))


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


class _Stored(Root):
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
        if self._reads % _RELEASE_EVERY == 0:
            self._records.release()
        try:
            return self._file(row.line - 1)
        except RecordError as error:
            raise BadImageError(error.cause) from None

    def _file(self, index: int) -> bytes:
        self._records.labels(index)  # If these are damaged, its entry has none that is true.
        return self._records.read(
            index, lambda reader, at: as_file(reader.image(at), self._compressed)
        )


def list_entries(records: Records) -> Entries:
    """An entry's line is its position plus 1. One that cannot be read fails when its image is."""
    origin, count = text.show(records.info.path), len(records)
    if not 0 < count <= MAX_IMAGES:
        raise ConvertError(f"{origin} holds {count:,} records, and not 1 to {MAX_IMAGES:,}.")
    numbers = {name: number for number, name in enumerate(records.classes or ())}
    names, labels, labelled, annotated = bytearray(), array("q"), False, False
    values: NDArray[np.float64] | None = None
    ends, edges, box_labels = array("q", [0]), array("d"), array("i")
    for index in range(count):
        try:
            found = records.labels(index)
        except RecordError:
            found = Labels(b"")
        names += found.name.replace(b"\0", b"_")[-MAX_NAME_BYTES:] or b"%08d.png" % index
        names.append(0)
        labels.append(found.label or 0)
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
        if index % _RELEASE_EVERY == 0:
            records.release()
    records.release()

    wide, boxes = np.array(labels), None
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
    return replace(entries, classes=tuple(numbers) or None, values=values, boxes=boxes)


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
