"""WebDataset as a format: its samples, and the side files of its loaders."""

import json
import re
import struct
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from convert import text
from convert.entries import Entries, Row
from convert.errors import UsageError, log
from convert.fields import Bytes, Image, Schema
from convert.formats import card
from convert.formats.base import Allocate, Reader, Sample, join
from convert.formats.image_files import DEFAULT_SPLIT, by_split, nonempty_splits
from convert.formats.indexed import INDEX_FOLDER, IndexedFormat
from convert.formats.manifest import Manifest, ShardEntry, Store
from convert.formats.webdataset import reader
from convert.formats.webdataset.codecs import CODECS, OWN_KEYS, Parts, caption_title, ending, named
from convert.options import SPLIT_NAME
from convert.paths import is_url
from convert.plan import Shard
from convert.text import utf8

_BLOCK, _NAME_BYTES = 512, 100
_HEADER, _NAME_AND_SIZE = struct.Struct("100s24s12s12s8s101s255s"), struct.Struct("100s24x11s")
_MODE_AND_OWNER, _TIME, _MAGIC = b"%07o\0%07o\0%07o" % (0o644, 0, 0), b"0" * 11, b"ustar\x0000"
_SUM_OF_THE_REST = sum(_MODE_AND_OWNER + _TIME + b" " * 8 + b"0" + _MAGIC)
_KEY = re.compile(rb"(?!__)([^\0-\x20/.][^\0-\x20/]*/)*[^\0-\x20/.]+")
_PARSED = re.compile(
    r"(?i)(^|\.)(np[yz]|jso?n|cbor|msgpack|mp|ten|tb|pth|te?xt|transcript|cls2?|index|inx|id)$"
)
_TIMM_INFO, _OPEN_CLIP_SIZES = "_info.json", "sizes.json"


class WebDataset(IndexedFormat):
    """A sample keeps the key that it has. Otherwise that is its number, since a name may have
    dots, repeat, or be too long."""

    ending = bytes(2 * _BLOCK)
    codecs, needs_one_type = CODECS, True
    own_names = "|".join(
        [
            rf"{SPLIT_NAME}-\d{{6}}\.tar",
            rf"{INDEX_FOLDER}(/{SPLIT_NAME}-\d{{6}}\.idx)?",
            rf"wids-{SPLIT_NAME}\.json",
            *map(re.escape, (_TIMM_INFO, _OPEN_CLIP_SIZES, card.NAME)),
        ]
    )
    own_columns = OWN_KEYS

    def file_name(self, shard: Shard) -> str:
        return f"{shard.split or DEFAULT_SPLIT}-{shard.number:06d}.tar"

    def path_of(self, split: str) -> str:
        return f"{split}-*.tar"

    def check(self, entries: Entries, schema: Schema, splits: Collection[str]) -> None:
        taken = {b"", b"jpg", b"png", b"webp", b"cls", b"txt", b"json"}
        for title, field in schema.others.items():
            if isinstance(field, Image | Bytes):
                if (own := ending(field, title)) in taken:
                    raise UsageError(
                        f"the field {title!r} cannot have a file of its own in a sample, since "
                        f".{own.decode()} is taken. Rename it, or name the others with --keep."
                    )
                taken.add(own)
        super().check(entries, schema, splits)

    def takes_keys(self, entries: Entries) -> bool:
        keys, folds = entries.keys, entries.folds
        assert keys
        endings = (len(ending(own.field, title)) for title, own in entries.attached.items())
        room, seen = _NAME_BYTES - 2 - max([len("json"), *endings]), np.empty(len(keys), np.int64)
        for index in range(len(keys)):
            if len(key := keys.text(index)) > room or not _KEY.fullmatch(key):
                log.info(f"The samples get numbers for keys, since {text.show(key)} cannot be one.")
                return False
            seen[index] = hash((key, folds and folds.text(index)))
        if not (are_distinct := bool(np.diff(np.sort(seen)).all())):
            log.info("The samples get numbers for keys, since some of their own are alike.")
        return are_distinct

    def serialize(self, schema: Schema, row: Row, sample: Sample, allocate: Allocate) -> None:
        files, described = dict[bytes, Any](), {"file_name": utf8(row.name)}
        for name, field in schema.items():
            for key, part in CODECS[type(field)].write(field, name, sample[name]).items():
                if isinstance(key, bytes):
                    files[key] = part
                else:
                    described[key] = part
        if schema.scalars and (caption := caption_title(schema.scalars)):
            files[b"txt"] = (described[caption] or "").encode()
        files[b"json"] = json.dumps(described).encode()
        start, pieces = row.key + b"." if row.key else b"%08d." % row.number, list[bytes]()
        for end, content in files.items():
            size = len(content)
            pieces += _header(start + end, size), content, bytes(-size % _BLOCK)
        join([b"".join(pieces)], allocate)

    def index_head(self, records: int) -> bytes:
        return b"v1.2 %d\n" % records

    def index_line(self, record: memoryview, offset: int) -> bytes:
        """As `reader.index_line` makes it, but sooner: the main process does this for all."""
        at, words = 0, []
        while at < len(record):
            padded, digits = _NAME_AND_SIZE.unpack_from(record, at)
            name, size = padded.rstrip(b"\0"), int(digits, 8)
            at += _BLOCK
            words.append(
                b"%b %d %d %b"
                % (name.rpartition(b"/")[2].partition(b".")[2], offset + at, size, name)
            )
            at += size + -size % _BLOCK
        return b" ".join(words) + b"\n"

    def scan(self, path: Path) -> bytes:
        return b"".join(map(reader.index_line, reader.samples(path)))

    def side_files(self, entries: Entries, manifest: Manifest, out: Path) -> dict[str, bytes]:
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
            listed = [{"url": _wids_url(out, shard), "nsamples": shard.written} for shard in shards]
            documents[f"wids-{name}.json"] = {"wids_version": 1, "name": name, "shardlist": listed}
        files = {name: json.dumps(each, indent=1).encode() for name, each in documents.items()}
        return files | {card.NAME: card.make(manifest, _features(manifest.schema))}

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
        schema = manifest.schema if manifest else None
        return reader.WebDatasetReader(store.path, samples, schema, store.image_column)


def _wids_url(out: Path, shard: ShardEntry) -> str:
    """wids copies each shard to a cache whose key is this URL, and never looks at it again.

    For a file it ignores the fragment. `aws s3 cp` would take that for part of the name.
    """
    return f"{shard.file}#{shard.checksum}" if out.is_absolute() else str(shard.file)


def _header(name: bytes, size: int) -> bytes:
    """Plain ustar, with no owner and no time. The checksum counts its own field as spaces."""
    digits = b"%011o" % size
    # The low half of Adler-32 adds up the bytes, and is far faster than sum().
    total = zlib.adler32(name + digits, _SUM_OF_THE_REST) & 0xFFFF
    return _HEADER.pack(name, _MODE_AND_OWNER, digits, _TIME, b"%06o\0 " % total, b"0", _MAGIC)


def _features(schema: Schema) -> list[dict[str, Any]] | None:
    """For the card. Without them `datasets` guesses from five samples, and lacks the classes.

    But it parses some binary files, such as .npy, and only their content tells what that gives.
    """
    if any(isinstance(field, Bytes) and _PARSED.search(t) for t, field in schema.items()):
        return None
    parts: Parts = {"file_name": {"dtype": "string"}}
    for name, field in schema.items():
        parts |= CODECS[type(field)].declare(field, name)
    files = {key: part for key, part in parts.items() if isinstance(key, bytes)}
    described = {key: part for key, part in parts.items() if isinstance(key, str)}
    texts = [b"__key__", b"__url__", *([b"txt"] if caption_title(schema.scalars) else [])]
    files[b"json"] = {"struct": named(described)}
    return named(files | {name: {"dtype": "string"} for name in texts})
