"""WebDataset as a format: its samples, and the side files of its loaders."""

import json
import math
import re
import zlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from convert.entries import Entries, Row
from convert.formats import card
from convert.formats.base import Allocate, Reader, Serializer
from convert.formats.image_files import (
    DEFAULT_SPLIT,
    Fields,
    by_split,
    extension,
    nonempty_splits,
    pillow_mode,
    utf8,
)
from convert.formats.indexed import INDEX_FOLDER, IndexedFormat
from convert.formats.manifest import Manifest, ShardEntry, Store
from convert.formats.webdataset import reader
from convert.job import Job
from convert.options import SPLIT_NAME
from convert.paths import is_url
from convert.picture import Picture
from convert.plan import Shard

_BLOCK, _NAME_BYTES = 512, 100
_SIZE = slice(124, 135)
_TIMM_INFO, _OPEN_CLIP_SIZES = "_info.json", "sizes.json"
_CAPTION_TITLES = ("caption", "text")
_MOST_CLASSES_IN_CARD = 30_000  # ImageNet-21k fits. The Hub refuses a card with 50,000.


class WebDataset(IndexedFormat):
    """A sample's key is its number, since a name may have dots, repeat, or be too long."""

    ending = bytes(2 * _BLOCK)
    has_one_type = True
    own_names = "|".join(
        [
            rf"{SPLIT_NAME}-\d{{6}}\.tar",
            rf"{INDEX_FOLDER}(/{SPLIT_NAME}-\d{{6}}\.idx)?",
            rf"wids-{SPLIT_NAME}\.json",
            *map(re.escape, (_TIMM_INFO, _OPEN_CLIP_SIZES, card.NAME)),
        ]
    )
    own_columns = reader.OWN_KEYS

    def file_name(self, shard: Shard) -> str:
        return f"{shard.split or DEFAULT_SPLIT}-{shard.number:06d}.tar"

    def path_of(self, split: str) -> str:
        return f"{split}-*.tar"

    def serializer(self, job: Job, entries: Entries) -> Serializer:
        fields = Fields.of(entries)
        return partial(_serialize, extension(job).encode(), fields, caption_title(fields.columns))

    def index_head(self, records: int) -> bytes:
        return b"v1.2 %d\n" % records

    def index_line(self, record: memoryview, offset: int) -> bytes:
        at, members = 0, []
        while at < len(record):
            head = bytes(record[at : at + _SIZE.stop])
            name, size = head[: head.index(0)], int(head[_SIZE], 8)
            members.append(reader.Member(name, offset + at + _BLOCK, size))
            at += _BLOCK + size + -size % _BLOCK
        return reader.index_line(members)

    def scan(self, path: Path) -> bytes:
        return b"".join(map(reader.index_line, reader.samples(path)))

    def side_files(
        self, job: Job, entries: Entries, manifest: Manifest, out: Path
    ) -> dict[str, bytes]:
        self.add_index_checksums(manifest)
        sizes = {shard.file: shard.written for shard in manifest.shards}
        documents: dict[str, Any] = {_TIMM_INFO: {"splits": {}}, _OPEN_CLIP_SIZES: sizes}
        for name, shards in nonempty_splits(manifest).items():
            documents[_TIMM_INFO]["splits"][name] = {
                "name": name,
                "num_samples": sum(shard.written for shard in shards),
                "filenames": [shard.file for shard in shards],
                "shard_lengths": [shard.written for shard in shards],
            }
            listed = [{"url": _wids_url(job, shard), "nsamples": shard.written} for shard in shards]
            documents[f"wids-{name}.json"] = {"wids_version": 1, "name": name, "shardlist": listed}
        files = {name: json.dumps(each, indent=1).encode() for name, each in documents.items()}
        return files | {card.NAME: card.make(manifest, _features(job, Fields.of(entries)))}

    def load_with(self, out: str, manifest: Manifest) -> str:
        split, shards = next(iter(by_split(manifest).items()))
        urls = f"{out.rstrip('/')}/{split}-{{000000..{len(shards) - 1:06d}}}.tar"
        urls = f"pipe:aws s3 cp {urls} -" if is_url(out) else urls
        return (
            f"import webdataset; dataset = webdataset.WebDataset({urls!r}, "
            f"shardshuffle={len(shards)}).shuffle(1000).decode('pil')"
        )

    def open_reader(self, store: Store, manifest: Manifest | None) -> Reader:
        lines = self.stored_lines(store)
        samples = reader.samples(store.path) if lines is None else reader.parse_index(lines)
        return reader.WebDatasetReader(store.path, samples, manifest.classes if manifest else None)


def _wids_url(job: Job, shard: ShardEntry) -> str:
    """wids copies each shard to a cache whose key is this URL, and never looks at it again.

    For a file it ignores the fragment. `aws s3 cp` would take that for part of the name.
    """
    return str(shard.file) if is_url(job.out) else f"{shard.file}#{shard.checksum}"


def caption_title(columns: Mapping[str, str]) -> str | None:
    """The column that is also each sample's .txt, without which open_clip drops the sample."""
    texts = [title for title, kind in columns.items() if kind == "str"]
    exact = (title for title in _CAPTION_TITLES if title in texts)
    in_any_case = (title for title in texts if title.lower() in _CAPTION_TITLES)
    return next(exact, None) or next(in_any_case, None)


def _serialize(
    image_type: bytes,
    fields: Fields,
    caption: str | None,
    row: Row,
    picture: Picture,
    allocate: Allocate,
) -> None:
    assert picture.file is not None
    files, described = {image_type: picture.file}, _describe(fields, row, picture)
    if fields.labels == "one":
        files[b"cls"] = b"%d" % row.label
    if caption:
        files[b"txt"] = (described[caption] or "").encode()
    files[b"json"] = json.dumps(described).encode()
    pieces: list[bytes] = []
    for ending, content in files.items():
        head = _header(b"%08d.%b" % (row.number, ending), len(content))
        pieces += head, content, bytes(-len(content) % _BLOCK)
    record, at = allocate(sum(map(len, pieces))), 0
    for piece in pieces:
        record[at : at + len(piece)] = piece
        at += len(piece)


def _describe(fields: Fields, row: Row, picture: Picture) -> dict[str, Any]:
    described: dict[str, Any] = {"file_name": utf8(row.name)}
    if fields.labels == "one" and fields.classes:
        described["class_name"] = fields.classes[row.label] if row.label >= 0 else None
    elif fields.labels == "several":
        described["labels"] = row.values
    elif fields.labels == "boxes":
        described["objects"] = {
            "bbox": [rect[1:] for rect in picture.rects],
            "category": [fields.number_of[rect.label] for rect in picture.rects],
        }
    for title, cell in zip(fields.columns, row.cells, strict=True):
        # JSON has no NaN and no infinity.
        described[title] = None if isinstance(cell, float) and not math.isfinite(cell) else cell
    return described


def _header(name: bytes, size: int) -> bytes:
    """Plain ustar, with no owner and no time. The checksum counts its own field as spaces."""
    numbers = b"%07o\0%07o\0%07o\0%011o\0%011o\0" % (0o644, 0, 0, size, 0)
    start = name.ljust(_NAME_BYTES, b"\0") + numbers
    end = b"0" + bytes(_NAME_BYTES) + b"ustar\x0000"
    # The low half of Adler-32 is 1 + the sum of the bytes, and far faster than sum().
    total = (zlib.adler32(start + b" " * 8 + end) & 0xFFFF) - 1
    return (start + b"%06o\0 " % total + end).ljust(_BLOCK, b"\0")


def _features(job: Job, fields: Fields) -> list[dict[str, Any]]:
    """For the card. Without them `datasets` guesses from five samples, and lacks the classes."""
    label: Any = "int64"
    if 0 < len(fields.classes) <= _MOST_CLASSES_IN_CARD:
        label = {"class_label": {"names": {str(n): name for n, name in enumerate(fields.classes)}}}
    described: dict[str, Any] = {"file_name": {"dtype": "string"}}
    features: dict[str, Any] = {
        extension(job): {"dtype": {"image": {"mode": pillow_mode(bool(job.gray))}}}
    }
    if fields.labels == "one":
        features["cls"] = {"dtype": label}
        described |= {"class_name": {"dtype": "string"}} if fields.classes else {}
    elif fields.labels == "several":
        described["labels"] = {"sequence": "float64"}
    elif fields.labels == "boxes":
        parts = {"bbox": {"sequence": {"sequence": "float64"}}, "category": {"sequence": label}}
        described["objects"] = {"struct": _named(parts)}
    described |= {title: {"dtype": card.DTYPES[kind]} for title, kind in fields.columns.items()}
    texts = ["__key__", "__url__", *(["txt"] if caption_title(fields.columns) else [])]
    features["json"] = {"struct": _named(described)}
    return _named(features | {name: {"dtype": "string"} for name in texts})


def _named(features: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"name": name, **feature} for name, feature in features.items()]
