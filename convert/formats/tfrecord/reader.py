"""Reading a TFRecord shard by position: ours, or any in ImageNet's or TFDS's style."""

import contextlib
import math
import mmap
import os
import zlib
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from convert import text
from convert.errors import DamageError
from convert.formats import cells
from convert.formats.base import Reader
from convert.formats.manifest import Manifest
from convert.formats.record import Image, Labels
from convert.formats.tfrecord import example
from convert.formats.tfrecord.codecs import (
    BOX_EDGES,
    BOX_LABEL,
    BOX_TEXT,
    CODECS,
    IMAGE,
    LABEL,
    LABELS,
    NAME,
    OWN_FEATURES,
    SYNSET,
    TEXT,
    Features,
    as_text,
    numbers_in,
    rects,
    strings_in,
)
from convert.system.pinned_file import PinnedFile

_IMAGES = (IMAGE, "image", "image_raw", "img")
_GZIP = 16 + zlib.MAX_WBITS
_BOXES = (BOX_LABEL, BOX_TEXT, *BOX_EDGES)
_READ = frozenset(OWN_FEATURES) - {LABEL, *_BOXES}
"""The features that never count as columns. A label or boxes do, if they cannot be used."""


def is_shard(path: Path) -> bool:
    """A compressed one counts too, so that opening it can say so."""
    with open(path, "rb") as file:
        head = file.read(4096)
    with contextlib.suppress(zlib.error):
        if example.framed_size(head) is None:
            head = zlib.decompressobj(_GZIP).decompress(head, example.HEAD.size)
    return example.framed_size(head) is not None


def ends(path: Path) -> Iterator[int]:
    """Where each record ends. Raises ValueError."""
    with open(path, "rb", buffering=0) as file:
        at, size = 0, file.seek(0, os.SEEK_END)
        while at < size:
            head = os.pread(file.fileno(), example.HEAD.size, at)
            if (length := example.framed_size(head)) is None and len(head) == example.HEAD.size:
                is_gzip = not at and head.startswith(b"\x1f\x8b")
                cause = (
                    "compressed. Unpack it with gunzip" if is_gzip else f"damaged at byte {at:,}"
                )
                raise ValueError(f"it is {cause}")
            if length is None or at + length > size:
                raise ValueError(f"it is truncated, in the record at byte {at:,}")
            yield (at := at + length)


def label_offset(manifest: Manifest | None) -> int:
    return int(((manifest and manifest.settings) or {}).get("label_offset", 0))


class TFRecordReader(Reader):
    """One shard's records."""

    def __init__(self, path: Path, record_ends: Iterable[int], manifest: Manifest | None) -> None:
        self._file, self._starts = PinnedFile(path), array("q", [0, *record_ends])
        self.classes = manifest.classes if manifest else None
        self._offset, self._schema = label_offset(manifest), manifest and manifest.schema
        with contextlib.suppress(DamageError):  # Reading that record will report it.
            self.image_column = (len(self) and _image_feature(self._features(0))) or IMAGE

    def __len__(self) -> int:
        return len(self._starts) - 1

    def labels(self, index: int) -> Labels:
        features = self._features(index, self.skims)
        name = bytes((strings_in(features, NAME) or strings_in(features, "file_name") or [b""])[0])
        if not self._schema:
            return _guessed(name, features)
        try:
            return Labels.of(
                name, self._schema, lambda t, f: CODECS[type(f)].read(f, t, features, self._offset)
            )
        except (LookupError, TypeError):
            raise ValueError("its features are not those of its manifest") from None

    def image(self, index: int) -> Image:
        return _image(self._features(index))

    def _features(self, index: int, skim: bool = False) -> Features:
        start, end = self._starts[index : index + 2]
        try:
            with self._file.open(0) as file:
                if not skim:
                    record = os.pread(file.fileno(), end - start, start)
                    return example.parse(example.unframed(record))
                mapped = mmap.mmap(file.fileno(), end, prot=mmap.PROT_READ)
            mapped.madvise(mmap.MADV_RANDOM)  # Parsing steps over the image's pages.
            return example.parse(memoryview(mapped)[start + example.HEAD.size : -example.TAIL.size])
        except ValueError as error:
            where = f"{text.show(self._file.path)} is damaged: record {index:,}"
            raise DamageError(f"{where}: {error}.") from None


def _guessed(name: bytes, features: Features) -> Labels:
    """Another program's labels keep their numbers, as nothing says where those start."""
    own = _image_feature(features)
    fields = {
        title: _cell(values)
        for title, values in features.items()
        if title != own and title not in _READ
    }
    if own and (more := features[own][1:]):
        fields[f"{own}[1:]"] = _cell(more)
    labels = Labels(name, cells=fields)
    if values := numbers_in(features, LABELS):
        fields.pop(LABEL, None)
        return labels._replace(values=tuple(values))
    # ImageNet's records also have boxes, for some images, but are for classification.
    if BOX_EDGES[0] in features and LABEL not in features:
        for title in _BOXES:
            fields.pop(title, None)
        names = list(map(as_text, strings_in(features, BOX_TEXT)))
        names = names or list(map(str, numbers_in(features, BOX_LABEL)))
        return labels._replace(rects=tuple(rects(features, names, _image(features))))
    title = LABEL if LABEL in features else "label"
    if type(number := fields.get(title)) is int or number is None:
        fields.pop(title, None)
    elif title == LABEL and isinstance(number, list):
        raise ValueError(f"it has {len(number):,} values in {LABEL!r}, and not one")
    titles = strings_in(features, SYNSET) or strings_in(features, TEXT) or [b""]
    if type(number) is not int:
        return labels._replace(class_name=as_text(titles[0]) or None)
    if number < 0:
        return labels._replace(label=number)
    return labels._replace(label=number, class_name=as_text(titles[0]) or None)


def _cell(values: list[Any]) -> Any:
    values = [cells.text_or_bytes(v) if isinstance(v, memoryview) else v for v in values]
    return values[0] if len(values) == 1 else values or None


def _image_feature(features: dict[str, list[Any]]) -> str | None:
    filled = (name for name in _IMAGES if features.get(name))
    return next((name for name in filled if isinstance(features[name][0], memoryview)), None)


def _image(features: dict[str, list[Any]]) -> Image:
    name = _image_feature(features)
    if name is None and not (
        name := next((n for n in _IMAGES if len(features.get(n, ())) > 1), "")
    ):
        raise ValueError(f"none of its features is an image: {', '.join(map(repr, features))}")
    if _is_raw(name, features):
        raise ValueError(
            f"its feature {name!r} holds raw pixels, and not an image file. Store each as a PNG "
            "or a JPEG"
        )
    return Image(features[name][0])


def _is_raw(name: str, features: dict[str, list[Any]]) -> bool:
    """Nothing says in which order, type and shape such pixels lie, so they are not read."""
    if not isinstance(content := features[name][0], memoryview):
        return True
    if cells.is_image(content):
        return False
    sides = [features.get(side) or features.get(f"image/{side}") for side in ("height", "width")]
    area = math.prod(side[0] if side and type(side[0]) is int else 0 for side in sides)
    return name == "image_raw" or (0 < area <= len(content) and len(content) % area == 0)
