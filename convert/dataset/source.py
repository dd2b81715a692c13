"""An existing dataset as the source of another: its labels as entries, and its images as files."""

import contextlib
import os
import shlex
from collections.abc import Generator
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from convert import catalog, text
from convert.catalog import FORMATS
from convert.dataset.checks import check_store
from convert.dataset.classes import UNLABELLED
from convert.dataset.find import format_of, shard_folders
from convert.dataset.foreign import find_shards
from convert.dataset.listing import Listing, check_count, list_records
from convert.dataset.records import RELEASE_EVERY, RecordError, Records, open_records
from convert.entries import Entries, Row
from convert.errors import BadImageError, ConvertError, UsageError, log
from convert.formats import cells, manifest
from convert.formats.record import Image
from convert.job import Job, column_names, stores_encoded
from convert.labels.classes import Classes, class_name
from convert.labels.lines import LineError
from convert.paths import PathLike, is_url
from convert.stats import Metrics
from convert.storage.root import Found, Root, Sweep, content_or_reason

_PROBES = 200


@dataclass(frozen=True)
class DatasetEntries(Entries):
    """The entries of a dataset, which also tells how its images were stored."""

    gray: bool = False


def is_dataset(path: PathLike) -> bool:
    if is_url(path):
        return False
    place = Path(os.fsdecode(path))
    try:
        if format_of(place) or manifest.locate(place) or any(map(format_of, shard_folders(place))):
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
    records = open_records(job.root)
    check_count(records)
    info = records.prepare().info
    if info.manifest and info.format.shard_is == "file":  # A tar has no checksums of its own.
        for store in info.stores:
            check_store(info.format, store, read_all=True)
    listing = list_records(records, _columns_to_keep(job, records))
    _check_fields(job, records, listing)
    gray = job.gray is None and records.is_gray()
    records.close()  # A file that is cut while it is mapped would crash this process.
    listed = {field.name: getattr(listing.entries, field.name) for field in fields(Entries)}
    entries: Entries = DatasetEntries(**listed, gray=gray)
    if classes and entries.labelled:
        entries = _with_classes(entries, classes)
    if job.multi_label and entries.values is None and entries.labelled and not entries.boxes:
        entries = replace(entries, values=entries.labels[:, None].astype(float), classes=None)
    if entries.values is not None and job.multi_label is False:
        raise UsageError(
            f"{entries.origin} has several labels, or fractions. Drop --nomulti-label."
        )
    if len(records.splits) > 1:
        example = info.path / next(iter(records.splits))
        log.warning(
            f"the splits of {entries.origin} ({', '.join(records.splits)}) are joined. To keep "
            f"them apart, convert each by its own path, such as {text.show(example)}."
        )
    # An encoded record keeps the file that it is given, unless something must change.
    kept = stores_encoded(job) and job.resize is None and job.quality is None
    compressed = kept and job.encode_type[:1] in ("", ".")
    root = _SequentialDatasetRoot if info.format.in_order else _DatasetRoot
    return entries, root(records, compressed)


def _columns_to_keep(job: Job, records: Records) -> list[str]:
    """The --keep columns, or else the dataset's kept columns, if the output can store any."""
    content, wanted = records.info.manifest, list(map(str, column_names(job, "keep")))
    if not wanted and content and FORMATS[job.to].columns:
        return list(content.columns or ())
    return wanted


def _check_fields(job: Job, records: Records, listing: Listing) -> None:
    """No field is left out in silence, and no image unless the user has chosen another."""
    origin, kept, found = listing.entries.origin, listing.entries.columns, listing.examples
    if absent := [title for title in kept if title not in found]:
        has = f"It has {', '.join(map(text.show, found))}." if found else "It has none to keep."
        raise ConvertError(f"--keep: {origin} has no column {text.show(absent[0])}. {has}")
    first, unused = records.image_column, [title for title in found if title not in kept]
    if job.image_column not in (None, first):
        how = f"from {text.show(first)}, and no other field" if first else "without it"
        raise UsageError(f"--image-column: the images of {origin} are read {how}.")
    images = [title for title in unused if cells.is_image(found[title])]
    if images and job.image_column is None:
        raise ConvertError(
            f"{origin} has more images in {', '.join(map(text.show, images))}, and a record holds "
            f"one. To convert only those in {text.show(first)}, add --image-column "
            f"{shlex.quote(text.show(first))}."
        )
    unused = [title for title in unused if title not in images]
    if "label" in unused and (listing.entries.faults or not listing.entries.labelled):
        to = "" if FORMATS[job.to].columns else f" and --to {catalog.FOR_COLUMNS}"
        raise ConvertError(
            f"{origin} has labels that are neither whole numbers nor names. To store them as a "
            f"column, add --keep label{to}."
        )
    if binary := [text.show(title) for title in unused if cells.is_binary(found[title])]:
        log.warning(
            f"{origin} also holds binary data in {', '.join(binary)}, or text that is not UTF-8. "
            "That cannot be stored."
        )
    if plain := [text.show(title) for title in unused if not cells.is_binary(found[title])]:
        advice = "--keep" if FORMATS[job.to].columns else f"--keep and --to {catalog.FOR_COLUMNS}"
        log.warning(f"{origin} also holds {', '.join(plain)}. To store those, add {advice}.")


def _with_classes(entries: Entries, classes: Classes) -> Entries:
    """Labels that have names take their numbers from `classes`, and plain numbers their names."""
    boxes, labels, names = entries.boxes, entries.labels, entries.classes
    if entries.values is None:
        used = np.setdiff1d(boxes.labels if boxes else labels, [UNLABELLED]).tolist()
        try:
            if names:
                wanted = (names[n] if names[n] in classes else class_name(names[n]) for n in used)
                new = list(map(classes.named, wanted))
            else:
                new = list(map(classes.numbered, used))
        except LineError as error:
            raise error.at(entries.origin, " its labels") from None
        table = np.full(len(names or classes.names) + 1, -1, np.int32)  # -1 stays.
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
