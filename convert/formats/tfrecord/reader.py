"""Reading a TFRecord shard by position: ours, or any in ImageNet's or TFDS's style."""

import contextlib
import os
import zlib
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

from convert import text
from convert.errors import DamageError
from convert.formats.base import Reader
from convert.formats.manifest import Manifest, Store
from convert.formats.record import Image, Labels
from convert.formats.tfrecord import codecs, example, foreign
from convert.formats.tfrecord.codecs import CODECS, IMAGE, Features
from convert.storage.pinned import first_bytes, pin

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def is_shard(path: Path) -> bool:
    """It may be compressed, in either of TensorFlow's ways."""
    head = first_bytes(path, 4096)
    with contextlib.suppress(zlib.error):
        if example.framed_size(head) is None:
            head = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(head, example.HEAD.size)
    return example.framed_size(head) is not None


def ends(path: Path) -> Iterator[int]:
    """Where each record ends. Raises ValueError."""
    with pin(path).open(0) as file:
        at, size = 0, file.seek(0, os.SEEK_END)
        while at < size:
            file.seek(at)
            length = example.framed_size(file.read(example.HEAD.size))
            if length is None or at + length > size:
                raise ValueError(f"it is truncated or damaged, in the record at byte {at:,}")
            yield (at := at + length)


def label_offset(manifest: Manifest | None) -> int:
    return int(((manifest and manifest.settings) or {}).get("label_offset", 0))


class TFRecordReader(Reader):
    """One shard's records."""

    has_bare_items = True

    def __init__(self, store: Store, record_ends: Iterable[int], manifest: Manifest | None) -> None:
        self._file, self._starts = pin(store.path), array("q", [0, *record_ends])
        self._wanted, self.image_column = store.image_column, IMAGE
        self.classes = manifest.classes if manifest else None
        self._offset, self._schema = label_offset(manifest), manifest and manifest.schema
        self.label_column = codecs.LABEL
        with contextlib.suppress(DamageError):  # Reading that record will report it.
            first = self._features(0) if len(self) else {}
            self.image_column = foreign.image_feature(first, self._wanted) or IMAGE

    def __len__(self) -> int:
        return len(self._starts) - 1

    def labels(self, index: int) -> Labels:
        features = self._features(index, self.skims)
        name = codecs.file_name(features)
        if not self._schema:
            return foreign.guess_labels(name, features, self._wanted)
        return Labels.of(
            name, self._schema, lambda t, f: CODECS[type(f)].read(f, t, features, self._offset)
        )

    def image(self, index: int) -> Image:
        return foreign.image_of(self._features(index), self._wanted)

    def attachment(self, index: int, title: str) -> bytes | None:
        return next(map(bytes, codecs.strings_in(self._features(index), title)), None)

    def _features(self, index: int, skim: bool = False) -> Features:
        start, end = self._starts[index : index + 2]
        try:
            if not skim:
                return example.parse(example.unframed(self._file.read(start, end - start)))
            view = self._file.view(end, in_order=False)  # Parsing steps over the image's pages.
            return example.parse(view[start + example.HEAD.size : end - example.TAIL.size])
        except ValueError as error:
            where = f"{text.show(self._file.path)} is damaged: record {index:,}"
            raise DamageError(f"{where}: {error}.") from None
