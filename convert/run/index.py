"""hashes.bin: what --append and --overwrite must know of a dataset, without reading its shards.

It is a line of JSON, a row for each record in order, a row for each image that was left out, and
a checksum of all that. The line names the shards, so the index of other records is never taken.
"""

import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from convert import text
from convert.columns import BoxColumn, Indices, LabelColumn, TagColumn, VectorColumn
from convert.dataset.find import find
from convert.dataset.records import Records
from convert.entries import Entries
from convert.errors import log
from convert.fields import Boxes, Label, Vector
from convert.formats import manifest
from convert.formats.manifest import Manifest
from convert.formats.record import Labels
from convert.names import plain_names
from convert.output.publisher import Publisher
from convert.run.tally import Finished

VERSION = 1
ROW = np.dtype([("keys", "<u8", 3), ("label", "<i8"), ("file", "<u8"), ("split", "<u2")])
"""`keys` are from `name_keys`. `label` is a class, or a hash of any other label. `file` is a hash
of the source's file, or 0 if that is not known. `split` is its place among the dataset's."""
Rows = NDArray[np.void]
Hashes = NDArray[np.uint64]
_AT_ONCE = 1 << 14
_CHECKSUM_BYTES = 8


def encode(content: Manifest, parts: Iterable[Rows]) -> Iterator[bytes]:
    digest = xxhash.xxh3_64()
    for piece in chain([_head(content)], (rows.tobytes() for rows in parts)):
        digest.update(piece)
        yield piece
    yield digest.digest()


def saved(out: Publisher) -> Rows | None:
    """Of the dataset at OUT. None unless it has an index that is sound, and is its own."""
    if manifest.INDEX not in out.published.side_files:
        return None
    with contextlib.suppress(OSError):
        content, head = (
            (out.dataset / manifest.INDEX).read_bytes(),
            _head(out.published),
        )
        body = memoryview(content)[:-_CHECKSUM_BYTES]
        if content.startswith(head) and content.endswith(xxhash.xxh3_64_digest(body)):
            return np.frombuffer(body[len(head) :], ROW)
    log.warning(
        f"{out.shown}/{manifest.INDEX} is missing, damaged or of other records, so the "
        "records themselves are read."
    )
    return None


def of_records(out: Publisher) -> Rows:
    """The same from the dataset's shards, which do not tell the files' hashes."""
    content = out.published
    rows, done = np.zeros(content.written, ROW), 0
    with contextlib.closing(Records(find(out.dataset))) as records:
        found = records.all_labels()
        while some := list(islice(found, _AT_ONCE)):
            own, done = rows[done : done + len(some)], done + len(some)
            own["keys"] = name_keys([[labels.name for labels in some]])
            own["label"] = _stored_labels(content.schema.label, some)
    names: list[str | None] = [*(content.splits or [None])]
    numbers = [names.index(shard.split) for shard in content.shards]
    rows["split"] = np.repeat(numbers, [shard.written for shard in content.shards])
    return rows


def of_shards(shards: Sequence[Finished], splits: Sequence[str | None]) -> Iterator[Rows]:
    """Of their records, and then of the images that they left out."""
    for is_stored in (True, False):
        for done in shards:
            shard, hashes = done.shard, done.file_hashes()
            places = np.flatnonzero((hashes != 0) == is_stored)
            for start in range(0, len(places), _AT_ONCE):
                some = places[start : start + _AT_ONCE]
                rows = of_entries(shard.entries, shard.order[some])
                rows["file"], rows["split"] = hashes[some], splits.index(shard.split)
                yield rows


def of_entries(entries: Entries, indices: Indices) -> Rows:
    """With their keys and labels."""
    rows = np.zeros(len(indices), ROW)
    rows["keys"] = keys_of(replace(entries, label=None, columns={}, attached={}).take(indices))
    rows["label"] = labels_of(entries, indices)
    return rows


def splits_of_files(rows: Rows, hashes: Hashes) -> dict[int, int]:
    """For those of these files that the dataset holds, the last split that has each."""
    found = rows[np.isin(rows["file"], hashes[hashes != 0])]
    return dict(zip(found["file"].tolist(), found["split"].tolist(), strict=True))


def keys_of(entries: Entries) -> Hashes:
    return name_keys(names for _, names in entries.name_batches())


def name_keys(batches: Iterable[list[bytes]]) -> Hashes:
    """Three hashes for each name: of all of it, without its top folder, and without any folder."""
    parts = [np.empty((0, 3), np.uint64)]
    for batch in batches:  # Most formats store a name in UTF-8.
        names = plain_names([n if n.isascii() else text.utf8(n).encode() for n in batch])
        below = [name[name.find(b"/") + 1 :] for name in names]
        alone = [name[name.rfind(b"/") + 1 :] for name in names]
        hashes = (map(xxhash.xxh3_64_intdigest, own) for own in (names, below, alone))
        parts.append(np.array([np.fromiter(own, np.uint64) for own in hashes]).T)
    return np.concatenate(parts)


def labels_of(entries: Entries, indices: Indices) -> NDArray[np.int64]:
    if not isinstance(label := entries.label, VectorColumn | TagColumn | BoxColumn):
        return entries.main_classes[indices].astype(np.int64)
    starts = range(0, len(indices) or 1, _AT_ONCE)
    return np.concatenate([_hashes(label.take(indices[at : at + _AT_ONCE])) for at in starts])


def _stored_labels(field: Label | None, found: list[Labels]) -> Sequence[int] | NDArray[np.int64]:
    if isinstance(field, Boxes):
        number = field.number_of
        pairs = [(at, number[r.label]) for at, f in enumerate(found) for r in f.rects or ()]
        owners, classes = np.array(pairs, np.int64).reshape(-1, 2).T
        return _sums(len(found), owners, classes)
    if isinstance(field, Vector):
        return _hashes(VectorColumn(np.array([own.values for own in found]), field))
    return [own.label or 0 for own in found]


def _hashes(label: LabelColumn) -> NDArray[np.int64]:
    """Tags hash as their rows of 0 and 1 do, and boxes by their classes alone."""
    if isinstance(label, TagColumn | BoxColumn):
        return _sums(len(label.offsets) - 1, label.owners(), label.labels)
    assert isinstance(label, VectorColumn)
    rows = label.rows.astype(np.float32)
    if label.firsts is not None:
        rows[:, 0] = label.firsts
    owners, places = rows.nonzero()
    return _sums(len(rows), owners, places, rows[owners, places])


def _sums(
    count: int, owners: NDArray[Any], places: NDArray[Any], values: NDArray[Any] | float = 1
) -> NDArray[np.int64]:
    """For each owner, the sum of a hash of each of its places with the value there."""
    mixed = places.astype(np.uint64) << 32 | np.asarray(values, np.float32).view(np.uint32)
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):  # MurmurHash3's last steps.
        mixed = (mixed ^ mixed >> 33) * np.uint64(factor)
    sums = np.zeros(count, np.uint64)
    np.add.at(sums, owners, mixed ^ mixed >> 33)
    return sums.view(np.int64)


def _head(content: Manifest) -> bytes:
    shards = [(s.split, s.written, s.checksum, s.labels_checksum) for s in content.shards]
    own = xxhash.xxh3_64_hexdigest(json.dumps([list(content.splits or ()), shards]).encode())
    return json.dumps({"format_version": VERSION, "shards": own}).encode() + b"\n"
