"""A dataset's names and labels as the entries of a list, to convert or to export."""

import logging
from array import array
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.dataset.find import CAFFE
from convert.dataset.records import RecordError, Records
from convert.entries import MAX_IMAGES, MAX_NAME_BYTES, Boxes, Entries, first_labels
from convert.errors import ConvertError
from convert.formats.base import Labels

log = logging.getLogger("convert")
_RELEASE_EVERY = 4096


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
        wide = _rarest(boxes)
    elif values is not None:
        # A Datum has a label of its own, which the 32-bit floats may have rounded.
        wide = wide if records.info.format in CAFFE else first_labels(values)
    elif numbers and (missing := wide < 0).any():
        log.warning(f"{origin}: {missing.sum():,} records have no label, so they get 'unlabelled'.")
        wide[missing] = numbers.setdefault("unlabelled", len(numbers))
    if (outside := (wide < -(2**31)) | (wide >= 2**31)).any():
        raise records.fault(int(outside.argmax()), "its label does not fit in 32 bits")
    lines = np.arange(1, count + 1, dtype=np.uint32)
    entries = Entries.pack(origin, names, wide.astype(np.int32), lines, labelled or annotated)
    return replace(entries, classes=tuple(numbers) or None, values=values, boxes=boxes)


def _rarest(boxes: Boxes) -> NDArray[np.int64]:
    """Each entry's rarest class, or -1 if it has no box."""
    rarest = np.full(len(boxes.frames), -1)
    owners = np.repeat(np.arange(len(rarest)), np.diff(boxes.offsets))
    order = np.lexsort((boxes.labels, np.bincount(boxes.labels)[boxes.labels], owners))
    filled = np.diff(boxes.offsets) > 0
    rarest[filled] = boxes.labels[order[boxes.offsets[:-1][filled]]]
    return rarest
