"""An existing dataset as the source of another."""

import logging
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from convert import text
from convert.dataset.files import as_file
from convert.dataset.find import format_of
from convert.dataset.listing import list_entries
from convert.dataset.records import RecordError, Records, open_records
from convert.entries import Entries, Row
from convert.errors import BadImageError, ConvertError, UsageError
from convert.formats import manifest
from convert.formats.labels import file_content
from convert.job import Job, PathLike, is_url, stores_encoded
from convert.labels.classes import Classes, class_name
from convert.labels.lines import LineError
from convert.storage.root import Root

log = logging.getLogger("convert")
_PROBES, _RELEASE_EVERY = 200, 512


def is_dataset(path: PathLike) -> bool:
    if is_url(path):
        return False
    place = Path(os.fsdecode(path))
    try:
        return bool(format_of(place) or format_of(place / "shard-00000") or manifest.locate(place))
    except (ConvertError, OSError):  # Ours will say why. A folder of images may have another's.
        return manifest.is_ours(place.parent if place.suffix == ".dat" else place)


def own_classes(path: PathLike) -> Classes | None:
    """Those of a dataset's unedited labels.txt. From its text, `0 cat` could be class 0, `cat`."""
    file = Path(path)
    if is_url(path) or file.name != manifest.LABELS or not manifest.is_ours(file.parent):
        return None
    located = manifest.locate(file.parent)
    names = tuple(located[1].get("classes", ())) if located else ()
    if names and file.is_file() and file.read_bytes() == file_content(names):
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
        suffix = ".dat" if records.info.format == "nntrainer" else ""
        example = records.info.path / (next(iter(records.splits)) + suffix)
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


class _Stored:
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
        return self._records.read(index, partial(as_file, compressed=self._compressed))
