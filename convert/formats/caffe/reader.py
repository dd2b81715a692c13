"""The records of an LMDB or a LevelDB of Datums."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convert.formats.base import Reader
from convert.formats.caffe import datum
from convert.formats.caffe.leveldb import LevelDbReader
from convert.formats.caffe.lmdb_tree import Tree
from convert.formats.record import Image, Labels
from convert.picture import Shape

_MAX_TAILS = 1 << 16


class CaffeReader(Reader):
    """A store of images, and for a multi-label dataset a second one of their labels."""

    def __init__(self, stores: list[Tree | LevelDbReader], classes: Sequence[str] | None) -> None:
        self.classes, self._stores = classes, stores
        self._store, self._values = stores[0], stores[1] if stores[1:] else None
        for store in stores:
            store.index()  # Now, so that forked processes inherit it.
        if self._values is not None and len(self._values) != len(self):
            raise ValueError(f"it has {len(self):,} images but {len(self._values):,} labels")
        self._layout: tuple[bytes, Shape, int, dict[bytes, int]] = (b"", (0, 0, 0), 0, {})
        """The last raw record's head, its shape and where its pixels end, and the label that each
        tail seen so far means. A plain tuple, which unpacks faster than a named one."""

    def __len__(self) -> int:
        return len(self._store)

    def labels(self, index: int) -> Labels:
        key, value = self._store.item(index)
        label = self._parse(value)[1]
        values = () if self._values is None else tuple(self._floats(index).tolist())
        title = self.classes[label] if self.classes and 0 <= label < len(self.classes) else None
        return Labels(datum.key_name(key), label, title, values)

    def name(self, index: int) -> bytes:
        return datum.key_name(self._store.key(index))

    def number(self, index: int) -> int | None:
        return int(start) if (start := self._store.key(index)[:8]).isdigit() else None

    def image(self, index: int) -> Image:
        return self._parse(self._store.item(index)[1])[0]

    def sample(self, index: int) -> tuple[Image, Any]:
        image, label = self._parse(self._store.item(index)[1])
        return image, label if self._values is None else self._floats(index).copy()

    def release(self, close: bool = False) -> None:
        for store in self._stores:
            # LevelDB bounds its own maps, and opening it again would replay its log.
            if close or isinstance(store, Tree):
                store.close()

    def _floats(self, index: int) -> NDArray[np.float32]:
        assert self._values is not None
        if (floats := datum.parse(self._values.item(index)[1]).floats) is None:
            raise ValueError("its labels are not floats")
        return floats

    def _parse(self, value: memoryview) -> tuple[Image, int]:
        """Most records differ from one already parsed in their pixels alone."""
        head, shape, end, tails = self._layout
        if 0 < len(value) - end < 16 and value[: len(head)] == head:
            label = tails.get(bytes(value[end:]))
            if label is not None:
                return _raw(shape, value, len(head)), label
        try:
            record = datum.parse(value)
        except ValueError:
            self._store.check_unchanged()  # A mapped file that is cut reads as zeros at its end.
            raise
        if record.encoded:
            return Image(record.data), record.label
        if not record.data:
            assert record.floats is not None
            return Image(None, record.floats.reshape(record.shape).transpose(1, 2, 0)), record.label
        if record.shape != shape:
            head, tails = datum.raw_head(record.shape), {}
            end = len(head) + len(record.data)
            self._layout = head, record.shape, end, tails
        tail = bytes(value[end : end + 16])
        plain = value[: len(head)] == head and datum.tail(record.label, False).startswith(tail)
        if plain and len(tails) < _MAX_TAILS:
            tails[tail] = record.label
        return _raw(record.shape, record.data, 0), record.label


def _raw(shape: Shape, memory: memoryview, start: int) -> Image:
    """A view of the planes as pixels. Three are B, G, R, so it steps through them backwards."""
    channels, height, width = shape
    step = height * width
    if channels == 3:
        start, step = start + 2 * step, -step
    return Image(None, np.ndarray((height, width, channels), "u1", memory, start, (width, 1, step)))
