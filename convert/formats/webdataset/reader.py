"""Reading a WebDataset's shard by position: ours, img2dataset's, or anyone's."""

import contextlib
import json
import os
import re
import zipfile
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from convert import text
from convert.entries import IMAGE_SUFFIX
from convert.errors import BadImageError, ConvertError, DamageError, ignoring_damage
from convert.fields import Schema, is_mask_title
from convert.formats.base import Reader
from convert.formats.record import Image, Labels
from convert.formats.webdataset.codecs import CODECS, member_name
from convert.storage.links import Links
from convert.storage.pinned import pin
from convert.storage.retry import patience
from convert.storage.stream import RetryingFile
from convert.storage.walk import walk_archive

_IMAGE = re.compile(rb"(?i).*" + IMAGE_SUFFIX, re.S)
_NUMBERED = re.compile(r"(?:^|[-_.])0[0-9]{3,}\.(?:tar|tgz)")
_OWN_NAME = re.compile(rb"[0-9]{8}\.[a-z]+")
_MASK_APART = re.compile(rb"(?i)(^|/)masks?/|[_-](masks?|seg\w*|labels?|gt)\.\w+$")
_LABELS = (b"cls", b"json", b"txt")
_ABSENT, _BROKEN_LINK = -1, -2  # In place of an offset.
_PROBED, _PROBED_IF_COMPRESSED = 1000, 60
_HEAD_BYTES = 512


class Member(NamedTuple):
    """One file of a sample."""

    name: bytes
    offset: int
    size: int

    @property
    def ending(self) -> bytes:
        return self.name.rpartition(b"/")[2].partition(b".")[2].lower()


def samples(path: Path) -> Iterator[list[Member]]:
    """Raises ConvertError for a shard that is cut short or damaged."""
    with RetryingFile(os.fspath(path), patience.get()) as file:
        files = _files(file)
    found: list[dict[bytes, Member]] = []
    latest: dict[bytes, dict[bytes, Member]] = {}
    repeated = []
    for key, group in groupby(files, lambda member: _key(member.name)):
        # A sample's files need not lie together. But where a name comes again, another begins.
        run = list(group)
        is_new = key not in latest or any(member.name in latest[key] for member in run)
        for member in run:
            if is_new or member.name in latest[key]:
                found.append({})
                if key in latest:
                    repeated.append(found[-1])
                latest[key], is_new = found[-1], False
            latest[key][member.name] = member
    for sample in repeated:
        if not 0 < sum(bool(_IMAGE.fullmatch(name)) for name in sample) < len(sample):
            raise ConvertError(
                f"{file.shown} holds {text.show(min(sample))} twice. "
                "Unpack it, which keeps the later one, and pack it again."
            )
    return (part for sample in found for part in _by_last_dot(list(sample.values())))


def _files(file: RetryingFile) -> list[Member]:
    """A link has the place of the file that it leads to."""
    found: list[Member] = []
    links, positions = Links(), []
    for position, member in enumerate(walk_archive(file, skim=True)):
        links.add(position, member)
        if member.link is not None:
            positions.append((position, links.targets[member.name]))
            found.append(Member(member.name, _BROKEN_LINK, 0))
        elif member.span and member.span.crc < 0:
            found.append(Member(member.name, member.span.offset, member.span.size))
        else:
            raise ConvertError(
                f"{file.shown} is a WebDataset's shard, but not a plain tar, or it holds sparse "
                "files. Unpack it, and pack it again without --sparse."
            )
    named: dict[bytes, list[int]] = defaultdict(list)
    for position, stored in enumerate(found if positions else ()):
        if stored.offset >= 0:
            named[stored.name].append(position)
    for position, written in positions:
        target = written if written.is_hard else links.follow(written.name)
        if target and (before := bisect_left(named[target.name], target.before)):
            stored = found[named[target.name][before - 1]]
            found[position] = stored._replace(name=found[position].name)
    return [member for member in found if not _is_hidden(member.name)]


def _by_last_dot(files: list[Member]) -> list[list[Member]]:
    """A key ends at the first dot, so that 0.left.jpg and 0.right.jpg share 0.cls. But
    photo.1.png and photo.2.png are two samples if each has labels of its own."""
    key = _key(files[0].name)
    if all(_stem(member.name) == key for member in files):
        return [files]
    stems = {_stem(member.name) for member in files if _IMAGE.fullmatch(member.name)}
    parts: dict[bytes, list[Member]] = defaultdict(list)
    labels: dict[bytes, set[bytes]] = defaultdict(set)
    for member in files:
        stem = _stem(member.name)
        if stem in stems and (ending := member.name[len(stem) + 1 :].lower()) in _LABELS:
            labels[stem].add(ending)
        while stem not in stems and len(stem) > len(key):
            stem = _stem(stem)
        parts[stem].append(member)
    # Not if the key itself has a label that a second image, such as a mask, would then lack.
    shared = {member.ending for member in parts.get(key, ())} & set(_LABELS)
    others = [own for stem, own in labels.items() if stem != key]
    if others and (not shared or (key in stems and any(shared <= own for own in others))):
        return list(parts.values())
    return [files]


def _main_image(sample: list[Member], wanted: bytes = b"") -> tuple[Member | None, int]:
    """The `wanted` one, or else the image with the shortest name that is no mask's. With it comes
    where the endings start in the sample's names."""
    images = [member for member in sample if _IMAGE.fullmatch(member.name)]
    if wanted:
        images = [m for m in images if wanted in (m.ending, m.ending.rpartition(b".")[0])]
    if len(images) > 1:
        images.sort(key=lambda m: (is_mask_title(text.utf8(m.ending)), len(m.name), m.name))
    start = len(_key(sample[0].name)) + 1
    if images and (last := images[0].name.rfind(b".") + 1) > start:
        stem = images[0].name[:last]
        start = last if all(member.name.startswith(stem) for member in sample) else start
    return images[0] if images else None, start


def is_shard(path: Path) -> bool:
    """A tar of class folders may also have notes beside its images, but no .cls."""
    names, is_plain, has_label = [], True, False
    with ignoring_damage(), RetryingFile(os.fspath(path), patience.get()) as file:
        for member in islice(walk_archive(file, skim=True), _PROBED):
            if not _is_hidden(member.name):
                names.append(member.name)
            if member.link is None and not (member.span and member.span.crc < 0):
                is_plain = False
                if member.name.endswith(b".json") and not has_label:
                    with contextlib.suppress(BadImageError):
                        has_label = b'"label"' in member.read()
                if len(names) >= _PROBED_IF_COMPRESSED:
                    break
    if not (images := list(filter(_IMAGE.fullmatch, names))):
        return False
    beside: dict[bytes, set[bytes]] = defaultdict(set)
    for name in names:
        beside[_stem(name)].add(name.rpartition(b".")[2].lower())
    endings = [beside[_key(image)] | beside[_stem(image)] for image in images]
    if any(b"cls" in own for own in endings):
        return True
    # A zip cannot be read as a WebDataset, so it is one only if labels depend on that.
    is_flat = b"/" not in images[0] and (is_plain or has_label or not _is_zip(path))
    described = [bool(own & {b"json", b"txt"}) for own in endings]
    bare = (image for image, own in zip(images, described, strict=True) if not own)
    if any(map(_MASK_APART.search, bare)):  # As a sample of its own, it would be an image.
        return False
    is_described = described[0] or 2 * sum(described) > len(described)
    return is_described and (is_flat or bool(_NUMBERED.search(path.name)))


def _is_zip(path: Path) -> bool:
    with pin(path).open() as file:
        return zipfile.is_zipfile(file)


def _key(name: bytes) -> bytes:
    dot = name.find(b".", name.rfind(b"/") + 1)
    return name if dot < 0 else name[:dot]


def _stem(name: bytes) -> bytes:
    dot = name.rfind(b".", name.rfind(b"/") + 1)
    return name if dot < 0 else name[:dot]


def _is_hidden(name: bytes) -> bool:
    return name.startswith(b".", name.rfind(b"/") + 1)


def index_line(sample: Iterable[Member]) -> bytes:
    return b" ".join(b"%b %d %d %b" % (m.ending, m.offset, m.size, m.name) for m in sample) + b"\n"


def parse_index(lines: bytes) -> Iterator[list[Member]]:
    for words in map(bytes.split, lines.splitlines()):
        yield list(map(Member, words[3::4], map(int, words[1::4]), map(int, words[2::4])))


class WebDatasetReader(Reader):
    """Without a schema, a sample's label is its .cls, or else the `label` in its JSON."""

    has_keys = True

    def __init__(
        self,
        path: Path,
        found: Iterable[list[Member]],
        schema: Schema | None,
        image_column: str | None = None,
    ) -> None:
        wanted = os.fsencode(image_column or "").lower().lstrip(b".")
        self._schema, self._file = schema, pin(path)
        self.classes = schema.label.classes if schema and schema.label else None
        self._names, self._name_ends = bytearray(), array("q", [0])
        self._images = array("q")  # Each one's offset and size.
        # The other files: the number of each one's ending, its offset and its size.
        self._others, self._other_ends = array("q"), array("q", [0])
        endings: dict[bytes, int] = {}
        for sample in found:
            image, start = _main_image(sample, wanted)
            if image and (ending := image.name[start:].lower()) in endings:
                # Elsewhere it is a second image, such as a mask, so the first is missing.
                image = image if text.show(ending) == self.image_column else None
            self._images.extend(image[1:] if image else (_ABSENT, 0))
            for member in sample:
                if member is not image:
                    number = endings.setdefault(member.name[start:].lower(), len(endings))
                    self._others.extend((number, member.offset, member.size))
            self._other_ends.append(len(self._others))
            self._names += (image or sample[0]).name
            self._name_ends.append(len(self._names))
            if image and not self.image_column:
                self.image_column = text.show(ending)
        self._endings = list(endings)

    def __len__(self) -> int:
        return len(self._name_ends) - 1

    def labels(self, index: int) -> Labels:
        name = self._member(index)
        others = self._read_others(index)
        number, document, caption = (others.pop(ending, None) for ending in _LABELS)
        try:
            cells = json.loads(document or b"{}")
            if self._schema:
                parts, name = {**cells, b"cls": number}, str.encode(cells["file_name"])
                return Labels.of(name, self._schema, lambda t, f: CODECS[type(f)].read(f, t, parts))
            cells = cells if isinstance(cells, dict) else {}
            is_ours = "file_name" in cells and bool(_OWN_NAME.fullmatch(name))
            if caption is not None:
                _add_caption(cells, caption, is_ours)
            for ending, content in others.items():
                title = text.utf8(ending)
                cells[f".{title}" if title in cells else title] = content
            return self._labels(name, number, cells, is_ours)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            where = f"{text.show(self._file.path)} is damaged at {text.show(name)}"
            raise DamageError(f"{where}: its label or its JSON cannot be read ({error}).") from None

    def image(self, index: int) -> Image:
        offset, size = self._images[2 * index : 2 * index + 2]
        if offset == _ABSENT:
            raise ValueError("the sample has no image")
        return Image(self._content(offset, size))

    def key(self, index: int) -> bytes:
        name = self._member(index)
        return name[: -len(self.image_column) - 1] if self.image_column else _stem(name)

    def attachment(self, index: int, title: str) -> bytes | None:
        wanted: Container[bytes] = [title.encode().removeprefix(b".")]
        if self._schema:
            own, is_image = member_name(title), title in self._schema.images
            wanted = [own + end for end in (b".png", b".jpg", b".webp")] if is_image else [own]
        for ending, at, size in self._other_files(index):
            if ending in wanted:
                return self._content(at, size)
        return None

    def _member(self, index: int) -> bytes:
        return bytes(self._names[self._name_ends[index] : self._name_ends[index + 1]])

    def _other_files(self, index: int) -> Iterator[tuple[bytes, int, int]]:
        """The ending, the offset and the size of each."""
        for start in range(self._other_ends[index], self._other_ends[index + 1], 3):
            number, at, size = self._others[start : start + 3]
            yield self._endings[number], at, size

    def _labels(
        self, name: bytes, number: bytes | None, cells: dict[str, Any], is_ours: bool
    ) -> Labels:
        if isinstance(cells.get("file_name"), str):
            name = cells.pop("file_name").encode("utf-8", "backslashreplace")
        labels = Labels(name, cells=cells)
        values = cells.get("labels")
        if values and isinstance(values, list) and all(type(v) in (int, float) for v in values):
            return labels._replace(values=tuple(map(float, cells.pop("labels"))))
        said = cells.get("label")
        label = int(number) if number and number.strip() else None
        if label is None and (type(said) in (int, str) or (said is None and not is_ours)):
            cells.pop("label", None)
            label = said if type(said) is int else None
        elif is_ours:  # Beside our .cls it is a kept column, and need not name the class.
            said = None
        title = said if isinstance(said, str) and said else None
        if cells.get("class_name", "") is None:
            del cells["class_name"]
        elif label is not None and isinstance(cells.get("class_name"), str):
            title = cells.pop("class_name")
        return labels._replace(label=label, class_name=title)

    def _read_others(self, index: int) -> dict[bytes, bytes]:
        """Labels and text are read whole. Of anything else, the start is enough to tell it by."""
        found: dict[bytes, bytes] = {}
        for ending, at, size in self._other_files(index):
            if self._schema and ending not in _LABELS:
                continue
            head = b"" if ending in _LABELS else self._content(at, min(size, _HEAD_BYTES))
            key = b"." + ending if ending in found else ending  # As 0.txt and 0.TXT clash.
            found[key] = head if b"\0" in head else self._content(at, size)
        return found

    def _content(self, offset: int, size: int) -> bytes:
        if offset == _BROKEN_LINK:
            raise ValueError("one of its files is a link to a file that is not in the shard")
        return self._file.read(offset, size)


def _add_caption(cells: dict[str, Any], content: bytes, is_ours: bool) -> None:
    """We write the .txt as a copy of a column in the JSON. Another program's may differ from it."""
    if is_ours and any(title.lower() in ("caption", "text") for title in cells):
        return
    caption: str | bytes = content  # Unless it is Unicode, nothing says what its letters are.
    with contextlib.suppress(UnicodeDecodeError):
        caption = content.decode(json.detect_encoding(content))
    if (cells.setdefault("caption", caption) or "") != caption:
        cells.setdefault("txt", caption)
