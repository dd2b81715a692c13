"""A dataset's fields beside its image and its label, as columns and as attached files."""

import contextlib
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from convert import text
from convert.columns import ColumnsBuilder, ScalarColumn, ScalarsBuilder
from convert.dataset.records import PROBED, RecordError, Records
from convert.decode.masks import image_type
from convert.entries import Attachment, Entries
from convert.errors import ConvertError
from convert.fields import Bytes, Image, Integer, List, Scalar, Struct, free_name
from convert.formats import cells
from convert.labels.roles import plain_title

_TEXT_ENDINGS = ("text", "transcript", "caption")


class FieldsBuilder:
    """Binary fields are not held: a worker reads each from its record. But one of the `texts` is
    a column, if it is UTF-8."""

    def __init__(
        self, records: Records, wants: Callable[[str], bool], texts: Container[str]
    ) -> None:
        self._records, self._wants, self._texts = records, wants, texts
        content = records.info.manifest
        self._known = content.schema.others if content else {}
        self._columns = ColumnsBuilder(None if content else _declared(records))
        self._files = {t: 0 for t, own in self._known.items() if isinstance(own, Image | Bytes)}
        """The first record that has each."""
        self._lists: set[str] = set()
        self._has_bare_items = not content and records.reader(0).has_bare_items
        self._keys = ScalarsBuilder() if records.reader(0).has_keys else None
        self.unread: dict[str, str] = {}

    def add(self, index: int, found: Mapping[str, Any]) -> None:
        if self._keys:
            self._keys.add(self._records.read(index, lambda reader, at: reader.key(at)))
        row = {}
        for title, value in found.items():
            if title in self._files or title in self.unread:
                continue
            if isinstance(value, bytes) and (title in self._texts or title in _TEXT_ENDINGS):
                value = value if cells.is_image(value) else cells.text_or_bytes(value)
            if isinstance(value, bytes):
                self._files[title] = index
            elif isinstance(value, list | dict) and not self._known and cells.is_image(value):
                self.unread[title] = "several images in each record"
            elif not self._wants(title):
                self.unread[title] = ""
            else:
                row[title] = self._as_list(title, value) if self._has_bare_items else value
        self._columns.add(row)

    def complete(self, entries: Entries) -> Entries:
        built, none = self._columns.build(), ScalarColumn.of_runs([(None, len(entries))])
        for title, field in self._known.items():
            if isinstance(field, Scalar) and self._wants(title):
                built[title] = replace(built.get(title, none), field=field)
        columns = {t: own for t, own in built.items() if t not in {*self._files, *self.unread}}
        attached: dict[str, Attachment] = {}
        for title, first in self._files.items():
            content = self._example(title, first)
            kind, own = self._known.get(title), title
            if not kind and cells.is_image(content):
                own = plain_title(title) if "." in title else title
                kind, own = image_type(title, content), free_name(own, {*columns, *attached})
            # The root finds it by the title, and the extension tells whether it is lossy.
            name = title.encode() + (b".jpg\0" if content.startswith(b"\xff\xd8") else b".png\0")
            files = Entries.pack(entries.origin, name * len(entries), None, entries.lines)
            spans = np.broadcast_to(np.int64(0), (len(entries), 1))
            attached[own] = Attachment(kind or Bytes(), replace(files, spans=spans))
        keys = self._keys.build() if self._keys else None
        return replace(entries, columns=columns, attached=attached, keys=keys)

    def _as_list(self, title: str, value: Any) -> Any:
        """Once a record has several values, all the others are lists too."""
        builders = self._columns.builders
        if isinstance(value, list) and title not in self._lists:
            self._lists.add(title)
            if title in builders:
                earlier = builders[title].build().all_values()
                builders[title] = ScalarsBuilder().extend([] if v is None else [v] for v in earlier)
        if title not in self._lists or isinstance(value, list):
            return value
        return [] if value is None else [value]

    def _example(self, title: str, first: int) -> bytes:
        """A test split may have none, so the first few of every split are tried."""
        records = self._records
        starts = [first, *(own.start for own in records.split_ranges())]
        for index in (at for s in starts for at in range(s, min(s + PROBED, len(records)))):
            with contextlib.suppress(RecordError):
                if content := records.attachment(index, title):
                    return content
        return b""


def _declared(records: Records) -> Mapping[str, Scalar]:
    """Numbers keep their class names only if all the shards agree on those."""
    first, *others = (records.reader(n).declared for n in range(len(records.info.stores)))
    label = records.reader(0).label_column
    for store, other in zip(records.info.stores[1:], others, strict=True):
        for title in first.keys() & other.keys() - {label}:
            if _class_lists(first[title]) != _class_lists(other[title]):
                raise ConvertError(
                    f"{text.show(store.path)} and the first shard number the classes in "
                    f"{text.show(title)} differently. Convert them apart, with one --classes."
                )
    return first


def _class_lists(field: Scalar) -> list[tuple[str, ...]]:
    if isinstance(field, Struct):
        return [names for _, member in field.members for names in _class_lists(member)]
    if isinstance(field, List):
        return _class_lists(field.item)
    return [field.classes] if isinstance(field, Integer) and field.classes else []
