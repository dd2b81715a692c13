"""Reading a Parquet file of images by position: ours, or one from the Hugging Face Hub."""

import contextlib
import json
import math
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from convert import text
from convert.errors import DamageError
from convert.formats import checksum
from convert.formats.base import Reader
from convert.formats.cells import NoImagesError
from convert.formats.manifest import Manifest, Store
from convert.formats.parquet.codecs import CODECS
from convert.formats.record import Image, Labels, class_name
from convert.labels.tables.typed import arrow_values
from convert.system.pinned_file import PinnedFile

_IMAGE_NAMES = ("image", "img", "jpg", "png")
_TEXT_TYPES = (pa.string(), pa.large_string())


class ParquetReader(Reader):
    """It keeps the last row group that it read, so reading in order is fastest."""

    def __init__(self, store: Store, manifest: Manifest | None) -> None:
        checksum.check_size(store.path, store.shard.file_bytes if store.shard else None)
        self._file, self._schema = PinnedFile(store.path), manifest and manifest.schema
        self._cached: dict[bool, tuple[int, Any]] = {}
        self._footer: Any = None
        with self._opened() as file:
            schema, groups = file.schema_arrow, range(file.num_row_groups)
            self._starts = [0, *accumulate(file.metadata.row_group(n).num_rows for n in groups)]
        if len(set(schema.names)) < len(schema.names):
            raise ValueError("two of its columns have the same name")
        self.image_column, self._is_struct = _image_column(schema)
        if manifest:
            self.classes = manifest.classes
            if list(manifest.schema) != schema.names:
                raise ValueError("its columns are not those of its manifest")
        else:
            self._find_label(schema)
        self._others = [title for title in schema.names if title != self.image_column]
        self._others += [f"{self.image_column}.path"] if self._is_struct else []

    def _find_label(self, schema: Any) -> None:
        class_names = _class_names((schema.metadata or {}).get(b"huggingface"))
        self._label = "label" if "label" in schema.names else next(iter(class_names), "")
        kind = schema.field(self._label).type if self._label in schema.names else pa.null()
        self.classes = class_names.get(self._label) or self._categories(kind)
        self._has_whole_floats = self._is_whole(kind)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cached": {}, "_footer": None}

    def __len__(self) -> int:
        return self._starts[-1]

    def labels(self, index: int) -> Labels:
        cells = dict(self._row(index, images=False))
        name = (cells.pop(self.image_column, None) or {}).get("path") or ""
        name = name if isinstance(name, bytes) else str(name).encode()
        if self._schema:
            return Labels.of(name, self._schema, lambda t, f: CODECS[type(f)].read(f, cells[t]))
        labels = Labels(name, cells=cells)
        if self._has_whole_floats and (number := cells[self._label]) is not None:
            cells[self._label] = None if math.isnan(number) else int(number)
        if type(cells.get(self._label)) not in (int, str, type(None)):
            return labels
        if not isinstance(label := cells.pop(self._label, None), int):
            return labels._replace(class_name=label or None)
        return labels._replace(label=label, class_name=class_name(self.classes, label))

    def image(self, index: int) -> Image:
        cell = self._row(index, images=True).as_py()
        if not isinstance(file := cell["bytes"] if cell and self._is_struct else cell, bytes):
            raise ValueError("its image is not stored in the file")
        return Image(file)

    def release(self, close: bool = False) -> None:
        if close:
            self._cached, self._footer = {}, None

    def _categories(self, kind: Any) -> list[str] | None:
        """pandas saves a Categorical as a dictionary, with the classes that no row has too."""
        if not pa.types.is_dictionary(kind) or kind.value_type not in _TEXT_TYPES:
            return None
        with self._opened() as file:
            chunks = file.read([self._label], use_threads=False).column(0).chunks
            names = {name for chunk in chunks for name in chunk.dictionary.to_pylist()}
        return sorted(filter(None, names))

    def _is_whole(self, kind: Any) -> bool:
        """pandas turns integers into floats, to hold NaN for a missing one."""
        if not pa.types.is_floating(kind):
            return False
        with self._opened() as file:
            values = file.read([self._label], use_threads=False).column(0).to_numpy()
        known = values[~np.isnan(values)]
        return bool(((abs(known) < 2**31) & (known.round() == known)).all())

    def _row(self, index: int, images: bool) -> Any:
        group, cached = bisect_right(self._starts, index) - 1, self._cached.get(images)
        if not cached or cached[0] != group:
            wanted = [self.image_column] if images else self._others
            with self._opened() as file:
                table = file.read_row_group(group, wanted, use_threads=False)
                if table.num_rows != self._starts[group + 1] - self._starts[group]:
                    raise pa.ArrowInvalid("a row group lacks some of its rows")
                rows = table.column(0) if images else _rows(table)
            self._cached[images] = cached = group, rows
        return cached[1][index - self._starts[group]]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        with self._file.open() as file:
            try:
                opened = pq.ParquetFile(
                    file, metadata=self._footer, pre_buffer=False, page_checksum_verification=True
                )
                self._footer = opened.metadata  # Parsing it takes time for every row group.
                yield opened
            except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
                if getattr(error, "errno", None) or isinstance(error, MemoryError):
                    raise
                cause = " ".join(str(error).split()).rstrip(".")
                where = text.show(self._file.path)
                raise DamageError(f"{where} is truncated or damaged: {cause}.") from None


def _rows(table: Any) -> list[dict[str, Any]]:
    columns = {title: arrow_values(table.column(title)) for title in table.column_names}
    return [{title: own[row] for title, own in columns.items()} for row in range(table.num_rows)]


@lru_cache(maxsize=4)  # A dataset's shards then share one list.
def _class_names(metadata: bytes | None) -> dict[str, tuple[str, ...]]:
    """For each column that is a ClassLabel of Hugging Face's, and has names."""
    try:
        features = json.loads(metadata or b"{}").get("info", {}).get("features") or {}
        return {
            title: tuple(map(str, feature.get("names") or ()))
            for title, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise ValueError("its Hugging Face metadata is damaged") from None


def _image_column(schema: Any) -> tuple[str, bool]:
    """Its name, and whether it is a struct of `bytes` and `path` rather than plain bytes."""
    found = {
        field.name: pa.types.is_struct(field.type)
        for field in schema
        if (pa.types.is_struct(field.type) and {"bytes", "path"} <= {f.name for f in field.type})
        or field.type in (pa.binary(), pa.large_binary())
    }
    if not found:
        raise NoImagesError(
            f"none of its columns holds images: {', '.join(map(repr, schema.names))}. If it lists "
            "image files, give it as LIST"
        )
    title = next((name for name in _IMAGE_NAMES if name in found), next(iter(found)))
    return title, found[title]
