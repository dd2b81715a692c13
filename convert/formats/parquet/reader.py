"""Reading a Parquet file of images by position: ours, or one from the Hugging Face Hub."""

import contextlib
import math
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from convert import text
from convert.errors import DamageError
from convert.fields import Integer, is_mask_title
from convert.formats import checksum
from convert.formats.base import Reader
from convert.formats.cells import FILE, NoImagesError
from convert.formats.manifest import Manifest, Store
from convert.formats.parquet.codecs import CODECS
from convert.formats.record import Image, Labels, class_name
from convert.labels.tables.arrow import arrow_values, declared_types
from convert.storage.pinned import pin

_IMAGE_NAMES = ("image", "img", "jpg", "png")
_TEXT_TYPES = (pa.string(), pa.large_string())


class ParquetReader(Reader):
    """It keeps the last row group that it read, so reading in order is fastest."""

    def __init__(self, store: Store, manifest: Manifest | None) -> None:
        checksum.check_size(store.path, store.shard.file_bytes if store.shard else None)
        self._file, self._schema = pin(store.path), manifest and manifest.schema
        self._cached: dict[str | None, tuple[int, Any]] = {}
        self._footer: Any = None
        with self._opened() as file:
            schema, groups = file.schema_arrow, range(file.num_row_groups)
            self._starts = [0, *accumulate(file.metadata.row_group(n).num_rows for n in groups)]
        if len(set(schema.names)) < len(schema.names):
            raise ValueError("two of its columns have the same name")
        self._files = _file_columns(schema)
        self.image_column = _image_column(schema, self._files, store.image_column)
        if manifest:
            self.classes = manifest.classes
            if list(manifest.schema) != schema.names:
                raise ValueError("its columns are not those of its manifest")
        else:
            self._find_label(schema)
        self._others = [title for title in schema.names if title not in self._files]
        self._others += [f"{self.image_column}.path"] if self._files[self.image_column] else []
        self._unread = dict.fromkeys(self._files.keys() - {self.image_column}, FILE)

    def _find_label(self, schema: Any) -> None:
        self.declared = declared_types(schema)
        class_names = {
            title: field.classes
            for title, field in self.declared.items()
            if isinstance(field, Integer) and field.classes
        }
        self._label = "label" if "label" in schema.names else next(iter(class_names), "")
        self._label = self.label_column = "" if self._label in self._files else self._label
        kind = schema.field(self._label).type if self._label in schema.names else pa.null()
        self.classes = class_names.get(self._label) or self._categories(kind)
        self._has_whole_floats = self._is_whole(kind)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cached": {}, "_footer": None}

    def __len__(self) -> int:
        return self._starts[-1]

    def labels(self, index: int) -> Labels:
        cells = self._row(index) | dict(sorted(self._unread.items()))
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
        if (file := self.attachment(index, self.image_column)) is None:
            raise ValueError("its image is not stored in the file")
        return Image(file)

    def attachment(self, index: int, title: str) -> bytes | None:
        cell = self._row(index, title).as_py() if title in self._files else None
        file = cell["bytes"] if cell and self._files[title] else cell
        return file if isinstance(file, bytes) else None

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

    def _row(self, index: int, file_column: str | None = None) -> Any:
        """That cell, or else all the cells that hold no files."""
        group, cached = bisect_right(self._starts, index) - 1, self._cached.get(file_column)
        if not cached or cached[0] != group:
            wanted = [file_column] if file_column else self._others
            with self._opened() as file:
                table = file.read_row_group(group, wanted, use_threads=False)
                if table.num_rows != self._starts[group + 1] - self._starts[group]:
                    raise pa.ArrowInvalid("a row group lacks some of its rows")
                rows = table.column(0) if file_column else _rows(table)
            self._cached[file_column] = cached = group, rows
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


def _file_columns(schema: Any) -> dict[str, bool]:
    """Whether each is a struct of `bytes` and `path`, rather than plain bytes."""
    return {
        field.name: pa.types.is_struct(field.type)
        for field in schema
        if (pa.types.is_struct(field.type) and {"bytes", "path"} <= {f.name for f in field.type})
        or field.type in (pa.binary(), pa.large_binary())
    }


def _image_column(schema: Any, files: dict[str, bool], wanted: str | None) -> str:
    if not files:
        raise NoImagesError(
            f"none of its columns holds images: {', '.join(map(repr, schema.names))}. If it lists "
            "image files, give it as LIST"
        )
    usual = (name for name in (wanted, *_IMAGE_NAMES) if name and name in files)
    return next(usual, None) or min(
        files, key=lambda title: (not files[title], is_mask_title(title))
    )
