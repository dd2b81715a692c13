"""Reading a TFRecord shard by position: ours, or any in ImageNet's or TFDS's style."""

import contextlib
import math
import os
import zlib
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from convert import text
from convert.entries import Rect
from convert.errors import DamageError
from convert.formats import cells
from convert.formats.base import Reader
from convert.formats.manifest import Manifest
from convert.formats.record import Image, Labels
from convert.formats.tfrecord import example
from convert.system.disk import PinnedFile

IMAGE, NAME = "image/encoded", "image/filename"
LABEL, TEXT, LABELS = "image/class/label", "image/class/text", "image/class/labels"
BOX_LABEL, BOX_TEXT = "image/object/class/label", "image/object/class/text"
BOX_EDGES = tuple(f"image/object/bbox/{edge}" for edge in ("xmin", "ymin", "xmax", "ymax"))
_DESCRIPTIVE = ("format", "colorspace", "height", "width", "channels", "source_id", "class/synset")
OWN_FEATURES = (
    *(IMAGE, NAME, LABEL, TEXT, LABELS, BOX_LABEL, BOX_TEXT, *BOX_EDGES),
    *(f"image/{name}" for name in _DESCRIPTIVE),
)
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
    """Another program's labels keep their numbers, as nothing says where those start."""

    def __init__(self, path: Path, record_ends: Iterable[int], manifest: Manifest | None) -> None:
        self._file, self._starts = PinnedFile(path), array("q", [0, *record_ends])
        self.classes = manifest.classes if manifest else None
        self._offset, self._kinds = label_offset(manifest), (manifest and manifest.columns) or {}
        with contextlib.suppress(DamageError):  # Reading that record will report it.
            self.image_column = (len(self) and _image_feature(self._features(0))) or IMAGE

    def __len__(self) -> int:
        return len(self._starts) - 1

    def labels(self, index: int) -> Labels:
        features = self._features(index)
        own = _image_feature(features)
        fields = {
            title: self._cell(title, values)
            for title, values in features.items()
            if title != own and title not in _READ
        }
        if own and (more := features[own][1:]):
            fields[f"{own}[1:]"] = self._cell(own, more)
        name = _strings(features, NAME) or _strings(features, "file_name") or [b""]
        labels = Labels(bytes(name[0]), cells=fields)
        if values := _numbers(features, LABELS):
            fields.pop(LABEL, None)
            return labels._replace(values=tuple(values))
        # ImageNet's records also have boxes, for some images, but are for classification.
        if BOX_EDGES[0] in features and LABEL not in features:
            for title in _BOXES:
                fields.pop(title, None)
            return labels._replace(rects=self._rects(features))
        title = LABEL if LABEL in features or "label" in self._kinds else "label"
        if type(number := fields.get(title)) is int or number is None:
            fields.pop(title, None)
        elif title == LABEL and isinstance(number, list):
            raise ValueError(f"it has {len(number):,} values in {LABEL!r}, and not one")
        titles = _strings(features, "image/class/synset") or _strings(features, TEXT) or [b""]
        if type(number) is not int:
            return labels._replace(class_name=_text(titles[0]) or None)
        if number < 0:
            return labels._replace(label=number)
        return labels._replace(label=number - self._offset, class_name=_text(titles[0]) or None)

    def image(self, index: int) -> Image:
        return _image(self._features(index))

    def _features(self, index: int) -> dict[str, list[Any]]:
        start, end = self._starts[index : index + 2]
        with self._file.open(0) as file:
            record = os.pread(file.fileno(), end - start, start)
        try:
            return example.parse(example.unframed(record))
        except ValueError as error:
            where = f"{text.show(self._file.path)} is damaged: record {index:,}"
            raise DamageError(f"{where}: {error}.") from None

    def _cell(self, title: str, values: list[Any]) -> Any:
        as_text = _text if title in self._kinds else cells.text_or_bytes
        values = [as_text(value) if isinstance(value, memoryview) else value for value in values]
        if len(values) != 1:
            return values or None
        return bool(values[0]) if self._kinds.get(title) == "bool" else values[0]

    def _rects(self, features: dict[str, list[Any]]) -> tuple[Rect, ...]:
        _, height, width = _image(features).shape()
        names = list(map(_text, _strings(features, BOX_TEXT)))
        if self.classes or not names:
            numbers = [number - self._offset for number in _numbers(features, BOX_LABEL)]
            names = [self.classes[n] if self.classes else str(n) for n in numbers]
        boxes = zip(names, *(_numbers(features, edge) for edge in BOX_EDGES), strict=True)
        return tuple(
            Rect(name, x * width, y * height, (right - x) * width, (bottom - y) * height)
            for name, x, y, right, bottom in boxes
        )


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


def _strings(features: dict[str, list[Any]], name: str) -> list[Any]:
    if (values := features.get(name, [])) and not isinstance(values[0], memoryview):
        raise ValueError(f"its feature {name!r} holds numbers, not strings")
    return values


def _numbers(features: dict[str, list[Any]], name: str) -> list[Any]:
    if (values := features.get(name, [])) and isinstance(values[0], memoryview):
        raise ValueError(f"its feature {name!r} holds strings, not numbers")
    return values


def _text(value: bytes | memoryview) -> str:
    return str(value, "utf-8", "backslashreplace")
