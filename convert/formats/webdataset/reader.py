"""Reading a WebDataset's shard by position: ours, img2dataset's, or anyone's."""

import contextlib
import json
import os
import re
from array import array
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from convert import text
from convert.entries import IMAGE_SUFFIX
from convert.errors import ConvertError, DamageError
from convert.formats.base import Reader
from convert.formats.record import Image, Labels, coco_rects
from convert.storage import members
from convert.storage.stream import RetryingFile
from convert.system.disk import PinnedFile

OWN_KEYS = ("file_name", "class_name", "labels", "objects")
"""The keys of the JSON that we write."""
_IMAGE = re.compile(rb"(?i).*" + IMAGE_SUFFIX, re.S)
_KEY = re.compile(rb"(?:.*/)?[^.]*", re.S)
_PARTS = (b"image", b"cls", b"json", b"txt")
_RETRY_SECONDS = 10


class Member(NamedTuple):
    """One file of a sample."""

    name: bytes
    offset: int
    size: int

    @property
    def ending(self) -> bytes:
        return self.name.rpartition(b"/")[2].partition(b".")[2].lower()


def samples(path: Path) -> Generator[list[Member]]:
    """Raises ConvertError for a shard that is cut short or damaged."""
    with RetryingFile(os.fspath(path), _RETRY_SECONDS) as file:
        walk = members.walk(file, skim=True)
        files = (m for m in walk if not m.link and not m.name.rpartition(b"/")[2].startswith(b"."))
        for _, group in groupby(files, lambda member: _KEY.findall(member.name)[0]):
            sample = [(member.name, member.span) for member in group]
            if any(span is None or span.crc >= 0 for _, span in sample):
                raise ConvertError(f"{file.shown} is not a plain tar. Decompress it first.")
            yield [Member(name, span.offset, span.size) for name, span in sample if span]


def is_shard(path: Path) -> bool:
    """A tar of class folders may also have notes beside its images, but no .cls."""
    with contextlib.suppress(ConvertError), contextlib.closing(samples(path)) as found:
        for sample in islice(found, 3):
            endings, is_flat = {member.ending for member in sample}, b"/" not in sample[0].name
            if any(_IMAGE.fullmatch(member.name) for member in sample):
                return b"cls" in endings or bool(is_flat and endings & {b"json", b"txt"})
    return False


def index_line(sample: Iterable[Member]) -> bytes:
    return b" ".join(b"%b %d %d %b" % (m.ending, m.offset, m.size, m.name) for m in sample) + b"\n"


def parse_index(lines: bytes) -> Iterator[list[Member]]:
    for words in map(bytes.split, lines.splitlines()):
        yield list(map(Member, words[3::4], map(int, words[1::4]), map(int, words[2::4])))


class WebDatasetReader(Reader):
    """A sample's label is its .cls, or else the `label` in its JSON."""

    def __init__(
        self, path: Path, found: Iterable[list[Member]], classes: Sequence[str] | None
    ) -> None:
        self.classes, self._file = classes, PinnedFile(path)
        self._spans, self._names, self._name_ends = array("q"), bytearray(), array("q", [0])
        for sample in found:
            parts = {member.ending: member for member in sample}
            if images := sorted(member for member in sample if _IMAGE.fullmatch(member.name)):
                parts[b"image"] = min(images, key=lambda member: len(member.name))
            for part in _PARTS:
                self._spans.extend(parts[part][1:] if part in parts else (-1, 0))
            self._names += parts.get(b"image", sample[0]).name
            self._name_ends.append(len(self._names))

    def __len__(self) -> int:
        return len(self._name_ends) - 1

    def labels(self, index: int) -> Labels:
        name = bytes(self._names[self._name_ends[index] : self._name_ends[index + 1]])
        number, document, caption = self._read(index, b"cls", b"json", b"txt")
        try:
            cells = json.loads(document or b"{}")
            return self._labels(name, number, cells if isinstance(cells, dict) else {}, caption)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            where = f"{text.show(self._file.path)} is damaged at {text.show(name)}"
            raise DamageError(f"{where}: its label or its JSON cannot be read ({error}).") from None

    def image(self, index: int) -> Image:
        (file,) = self._read(index, b"image")
        if file is None:
            raise ValueError("the sample has no image")
        return Image(file)

    def _labels(
        self, name: bytes, number: bytes | None, cells: dict[str, Any], caption: bytes | None
    ) -> Labels:
        if caption is not None:
            cells.setdefault("caption", caption.decode("utf-8", "backslashreplace"))
        if isinstance(cells.get("file_name"), str):
            name = cells.pop("file_name").encode("utf-8", "backslashreplace")
        labels = Labels(name, cells=cells)
        if self.classes and "objects" in cells:
            return labels._replace(rects=coco_rects(cells.pop("objects"), self.classes))
        values = cells.get("labels")
        if values and isinstance(values, list) and all(type(v) in (int, float) for v in values):
            return labels._replace(values=tuple(map(float, cells.pop("labels"))))
        label = cells.get("label") if number is None else int(number)
        if number is None and type(label) in (int, str):
            del cells["label"]
        if type(label) is int:
            title = cells.pop("class_name") if isinstance(cells.get("class_name"), str) else None
            return labels._replace(label=label, class_name=title)
        return labels._replace(class_name=label if isinstance(label, str) else None)

    def _read(self, index: int, *parts: bytes) -> list[bytes | None]:
        places = (2 * (index * len(_PARTS) + _PARTS.index(part)) for part in parts)
        with self._file.open(0) as file:
            spans = (self._spans[at : at + 2] for at in places)
            return [os.pread(file.fileno(), size, at) if at >= 0 else None for at, size in spans]
