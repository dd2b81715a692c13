"""An archive, or a folder inside one, as ROOT. It is read in place, or else in one pass."""

import contextlib
import errno
import os
import random
import re
import statistics
import time
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import PurePath
from typing import Self, TypeVar

import numpy as np

from convert import text
from convert.entries import HAS_IMAGE, IMAGE_SUFFIX, Entries, Row
from convert.errors import BadImageError, ConvertError, log
from convert.metrics import Metrics
from convert.paths import is_url
from convert.storage import url
from convert.storage.folder import is_named_as_folder, missing_folder
from convert.storage.links import Links, Target, Tree
from convert.storage.lookup import Lookup, RootHint
from convert.storage.members import Member, Span, clean, is_macos_metadata, is_utf8
from convert.storage.profile import SLOW_READ
from convert.storage.retry import patience
from convert.storage.root import (
    Exists,
    FileRoot,
    Found,
    SequentialRoot,
    Sweep,
    check_file_size,
    content_or_reason,
)
from convert.storage.stream import RetryingFile, changed, read_or_stop, stamp
from convert.storage.walk import is_archive, walk_archive
from convert.storage.zip import read_member
from convert.system import resources

T = TypeVar("T")
_MOST_PATHS_PER_MEMBER, _FEW_PATHS = 100, 100_000
_SEEKS_TIMED = 9
_FIRST_FILES = 200  # These show whether the archive's images have extensions.
_MANY_FILES = 200_000  # Finding more takes long enough to be announced.
_IN_URL = re.compile(
    r"(?i)([^?]+?\.(?:tar(?:\.(?:gz|bz2|xz|zst|lz4))?|tgz|tbz2|txz|zip))(?:/([^?]*))?(\?.*)?"
)
_REPLACED = re.compile(rb"\.~[0-9]+~$")  # As tar --backup=numbered names such a file.
_IMAGE_NAME = re.compile(rb'(?i)(?!# )[^"\\]*' + IMAGE_SUFFIX)
# A commented line, several cells of a row, or a URL.
_AMBIGUOUS = re.compile(rb"^#|[\t,;|]|://")


class Archive(SequentialRoot, FileRoot):
    """A tar or a zip, on a disk or behind a URL."""

    is_archive = True

    def __init__(self, location: str, inside: bytes) -> None:
        self.location, self.inside, self._retry_seconds = location, inside, patience.get()
        self.is_packed, self._is_read_in_place = not inside, False
        self._first_version: object = None
        """Every pass must find the same archive."""
        self.aliases: set[bytes] = set()
        """Other spellings of its files' names, once it is listed."""
        self._all_folders: set[bytes] = set()
        """Of the whole archive, once it is listed, and without a last slash."""

    @classmethod
    def find(cls, location: str) -> Self | None:
        """The archive that `location` is, or leads into, as `train.tar/data_256` does."""
        if is_url(location):
            if not (match := _IN_URL.fullmatch(location)):
                return None
            file, inside, query = match.groups(default="")
            return cls(file + query, clean(os.fsencode(inside)))
        path = PurePath(location)
        existing = next((p for p in (path, *path.parents) if os.path.exists(p)), None)
        if existing is None or not is_archive(existing):
            return None
        return cls(str(existing), clean(os.fsencode(path.relative_to(existing))))

    @property
    def place(self) -> str:
        """The location, to which a folder inside may be added for a message."""
        return self.location.partition("?")[0] if is_url(self.location) else self.location

    def version(self) -> str:
        """Changes when the archive is replaced, perhaps to repair a file in it."""
        if is_url(self.location):
            return url.version(self.location)
        status = os.stat(self.location)
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    def open(self) -> RetryingFile:
        file = RetryingFile(self.location, self._retry_seconds, self._first_version)
        self._first_version = file.version
        return file

    def walk(self, cursor: int = 0, skim: bool = False) -> Iterator[Member]:
        with self.open() as file:
            yield from walk_archive(file, cursor, skim, self._all_folders)

    @cached_property
    def _has_fast_seeks(self) -> bool:
        if is_url(self.location):
            return False
        times, rng = [], random.SystemRandom()
        with self.open() as file:
            for _ in range(_SEEKS_TIMED):
                file.seek(rng.randint(0, file.size))
                stopwatch = resources.Stopwatch()
                file.read(1)
                times.append(sum(stopwatch.read()))
        return statistics.median(times) < SLOW_READ

    def under_root(self, name: bytes) -> bytes | None:
        """A member's name under ROOT, or None if it lies elsewhere in the archive."""
        if not self.inside:
            return name
        return name[len(self.inside) + 1 :] if name.startswith(self.inside + b"/") else None

    def finder(self, exact: bool) -> Exists:
        names = _Names(self)
        return names.holds if exact else names.seems_to_hold

    def locate(self, entries: Entries, read_order: str) -> Entries:
        """If seeks are cheap, a pass over the headers lets each file be read by its offset."""
        if is_url(self.location) or read_order == "disk":
            return entries
        if not next(self.walk()).span or not (read_order == "list" or self._has_fast_seeks):
            return entries
        if len(entries) > _MANY_FILES:
            log.info(f"Finding the files in {text.show(self.location)}.")
        spans = np.full((len(entries), len(Span._fields)), -1, np.int64)
        sweep = Sweep.of(entries, np.arange(len(entries), dtype=np.uint32))
        for places, member in self._wanted(sweep, skim=True):
            for place in places:
                if isinstance(member, str):
                    spans[place] = -1
                elif not member.span or max(member.span) >= 2**63:
                    return entries
                else:
                    spans[place], sweep.have[place] = member.span, True
        self._is_read_in_place = True
        return replace(entries, spans=spans)

    def read_order(self, asked: str) -> str:
        return "list" if self._is_read_in_place else super().read_order(asked)

    def sweep(self, sweep: Sweep, metrics: Metrics) -> Found:
        for places, member in self._wanted(sweep, skim=False):
            content: bytes | str = member if isinstance(member, str) else b""
            if places and not isinstance(member, str):
                started = time.perf_counter()
                content = content_or_reason(member.read)
                metrics.source_read(len(content), time.perf_counter() - started)
            yield places, content
        self.open().close()  # Behind a URL, only this shows that it was replaced meanwhile.

    def _wanted(self, sweep: Sweep, skim: bool) -> Generator[tuple[list[int], Member | str]]:
        """Each member, with the places that want it. Then come the places that no member
        fills, with the reason. If a place comes twice, the later one counts."""
        lookup, notes = Lookup(sweep.entries, sweep.order, sweep.have), sweep.notes
        hint, links, start = RootHint(self.place, lookup), Links(), notes.get("cursor", 0)
        linked: dict[int, bytes] = {}
        for position, member in enumerate(self.walk(start, skim)):
            notes["cursor"] = member.cursor
            links.add(position, member)
            if places := self._places(member, lookup):
                notes["matched"] = True
            elif not notes.get("matched"):
                hint.consider(member)
            if member.link is not None:
                notes["links"] = True
                linked |= dict.fromkeys(places, member.name)
                places = []
            yield [place for place in places if sweep.wanted[place]], member
        if start and (notes.get("links") or not sweep.have[sweep.wanted].all()):
            links = self._listing()[1]  # An earlier run saw the first of them.
            for name in links.targets:
                linked |= dict.fromkeys(lookup.places(self.under_root(name) or b""), name)
        # A link's content went by before anything had asked for it, so links cost one more pass.
        missing = set(np.flatnonzero(sweep.wanted & ~sweep.have).tolist())
        missing.update(p for p, name in linked.items() if sweep.wanted[p] and name in links.targets)
        waiting: dict[Target | None, list[int]] = defaultdict(list)
        for place in sorted(missing) if links.targets else ():
            name = linked.get(place) or clean(self.inside + b"/" + lookup.name(place))
            if (target := links.follow(name)) != Target(name):
                waiting[target].append(place)
        for places, member in self._led_to(waiting, skim):
            missing.difference_update(places)
            yield places, member
        if not notes.get("matched") and not sweep.have.any():
            first = os.path.join(self.inside, lookup.name(0).lstrip(b"/"))
            raise ConvertError(
                f"{sweep.entries.where(int(sweep.order[0]))}: {text.show(self.location)} has no "
                f"file {text.show(first)}, nor any other of the list's. {hint.advice}"
            )
        yield from (([place], _why_missing(lookup.name(place))) for place in sorted(missing))

    def _places(self, member: Member, lookup: Lookup) -> list[int]:
        name, alias = self.under_root(member.name), member.alias and self.under_root(member.alias)
        return (lookup.claim(name) if name else []) or (lookup.claim(alias, False) if alias else [])

    def _led_to(
        self, waiting: Mapping[Target | None, list[T]], skim: bool
    ) -> Iterator[tuple[list[T], Member]]:
        """Each member, with whatever waits for it as a link's target. A later member counts."""
        by_name: dict[bytes, list[Target]] = defaultdict(list)
        for target in filter(None, waiting):
            by_name[target.name].append(target)
        if not by_name:
            return
        for position, member in enumerate(self.walk(skim=skim)):
            targets = by_name.get(member.name, ()) if member.link is None else ()
            yield [one for t in targets if position < t.before for one in waiting[t]], member

    def sweep_sample(
        self, entries: Entries, readers: int | None, metrics: Metrics
    ) -> Generator[tuple[bytes, float]]:
        """Its first images, as it cannot be sampled at random."""
        with self.open() as file:
            for member in walk_archive(file):
                is_image = _IMAGE_NAME.fullmatch(member.name) and member.link is None
                if is_image and not is_macos_metadata(member.name):
                    with contextlib.suppress(BadImageError):
                        yield member.read(), file.position / file.size

    def names(self, skip: object = None) -> Iterator[bytes]:
        counts, links = self._listing()
        if skip is not None:
            self._all_folders.update(name.rpartition(b"/")[0] for name in counts)
            self.folders = {f + b"/" for f in map(self.under_root, self._all_folders) if f}
        for path, name in self._paths(counts, links, is_source=skip is not None):
            yield path
            if skip is not None and counts[name] > 1 and HAS_IMAGE.search(path):
                yield from (b"%b.~%d~" % (path, number) for number in range(1, counts[name]))

    def folders_beside(self, path: bytes, depth: int) -> set[bytes]:
        top = os.path.join(os.path.dirname(self.inside), path)
        inner = (f[len(top) :].split(b"/") for f in self._all_folders if f and f.startswith(top))
        return {b"/".join(parts[: cut + 1]) + b"/" for parts in inner for cut in range(depth)}

    def _listing(self) -> tuple[Counter[bytes], Links]:
        """How many members have each name, and the links."""
        counts, links = Counter[bytes](), Links()
        for position, member in enumerate(self.walk(skim=self._has_fast_seeks)):
            counts[member.name] += 1
            links.add(position, member)
            if member.alias:
                self.aliases.add(self.under_root(member.alias) or b"")
        return counts, links

    def _paths(
        self, counts: Counter[bytes], links: Links, is_source: bool = False
    ) -> Iterator[tuple[bytes, bytes]]:
        """The files that ROOT would have once unpacked, each with the name of its member."""
        if all(target.name in counts for target in links.targets.values()):  # None to a folder.
            yield from ((path, name) for name in counts if (path := self.under_root(name)))
            return
        tree, most = Tree(counts, links), _FEW_PATHS + _MOST_PATHS_PER_MEMBER * len(counts)
        for count, (path, name) in enumerate(tree.walk(self.inside)):
            if count > most:
                raise ConvertError(
                    f"{text.show(self.location)} has links to folders that make over {most:,} "
                    f"paths of {text.count(len(counts), 'member')}, such as {text.show(path)}."
                )
            if name is None:
                continue
            is_link = is_source and name in links.targets
            if is_link and is_named_as_folder(path) and tree.is_missing_folder(name):
                where = text.child_path(text.show(self.place), name)
                raise missing_folder(where, links.targets[name].name)
            yield path, name

    def check(self, entries: Entries) -> None:
        if next(self.walk(), None) is None:
            raise ConvertError(f"{text.show(self.location)} holds no files.")

    def read(self, row: Row) -> bytes:
        if (span := Span(*row.span)).offset < 0:
            raise BadImageError(_why_missing(row.name))
        read = partial(self._read_once, span)
        return read_or_stop(read, self.location, span.offset, self._retry_seconds)

    def _read_once(self, span: Span) -> bytes:
        descriptor = os.open(self.location, os.O_RDONLY)
        try:
            if span.crc >= 0:
                return read_member(partial(_read_at, descriptor), span)
            check_file_size(span.size)
            return _read_at(descriptor, span.size, span.offset)
        finally:
            now = stamp(descriptor)
            os.close(descriptor)
            if now != self._first_version:  # Another image may lie there, and get this label.
                raise changed(self.location)

    def content(self) -> bytes:
        """Of the one file that the location names, such as a list."""
        links, content = Links(), None
        for position, member in enumerate(self.walk(skim=self._has_fast_seeks)):
            links.add(position, member)
            if member.name == self.inside and member.link is None:
                content = self._document(member)
                if not member.span or is_url(self.location):
                    return content  # To look for a later one would be to read all the rest.
        if (target := links.follow(self.inside)) != Target(self.inside):
            content = None
            for found, member in self._led_to({target: [True]}, skim=False):
                content = self._document(member) if found else content
        if content is None:
            raise FileNotFoundError(errno.ENOENT, "the archive has no such file")
        return content

    def documents(self, wanted: Callable[[bytes], object]) -> Iterator[tuple[bytes, bytes]]:
        """The wanted files under ROOT, by name. Of two with one name, the later counts."""
        counts, links = Counter[bytes](), Links()
        for position, member in enumerate(self.walk()):
            counts[member.name] += 1
            links.add(position, member)
            if member.link is None and (name := self.under_root(member.name)) and wanted(name):
                yield name, self._document(member)
        waiting: dict[Target | None, list[bytes]] = defaultdict(list)
        for path, name in self._paths(counts, links) if links.targets else ():
            if wanted(path) and (name in links.targets or path != self.under_root(name)):
                waiting[links.follow(name)].append(path)
        unread = {path for paths in waiting.values() for path in paths}
        for paths, member in self._led_to(waiting, skim=False):
            unread.difference_update(paths)
            yield from dict.fromkeys(paths, self._document(member) if paths else b"").items()
        if unread:
            where = text.child_path(text.show(self.place), clean(self.inside + b"/" + min(unread)))
            raise ConvertError(f"cannot read {where}: it is a link to a file that is missing.")

    def _document(self, member: Member) -> bytes:
        """The content of a member that is no image, so that it cannot be skipped."""
        try:
            return member.read()
        except BadImageError as error:
            where = f"{text.show(self.place)}/{text.show(member.name)}"
            raise ConvertError(f"cannot read {where}: {error}.") from None


def _read_at(descriptor: int, size: int, offset: int) -> bytes:
    data = os.pread(descriptor, size, offset)
    while len(data) < size and (more := os.pread(descriptor, size - len(data), offset + len(data))):
        data += more
    return data


def _why_missing(name: bytes) -> str:
    if _REPLACED.search(name):
        return "a later file in the archive has the same name, and replaces it"
    return "the file is missing"


class _Names:
    """Whether an archive has a file, asked while its list is read.

    Knowing may take a pass over the whole archive. So an unambiguous name is assumed to be there,
    and the pass is made, once, for the first name that is ambiguous.
    """

    def __init__(self, archive: Archive) -> None:
        self._archive = archive

    def holds(self, name: bytes) -> bool:
        return clean(name) in self._names

    def seems_to_hold(self, name: bytes) -> bool:
        if not HAS_IMAGE.search(name):
            return not self._has_extensions and self.holds(name)
        if not _IMAGE_NAME.fullmatch(name):
            return False
        ambiguous = _AMBIGUOUS.search(name) or not is_utf8(name) or self._accents_differ(name)
        return self.holds(name) if ambiguous else True

    def _accents_differ(self, name: bytes) -> bool:
        """macOS writes an accent apart from its letter, and most other systems as one with it."""
        return bool(form := _accent_form(name)) and form != self._first_accent_form

    @cached_property
    def _first_accent_form(self) -> frozenset[str] | None:
        names = filter(None, (self._archive.under_root(m.name) for m in self._archive.walk()))
        return next(filter(None, map(_accent_form, names)), None)

    @cached_property
    def _names(self) -> frozenset[bytes]:
        log.info("Listing the archive, as only its files can settle which ones LIST names.")
        return frozenset(self._archive.names()) | self._archive.aliases

    @cached_property
    def _has_extensions(self) -> bool:
        return any(HAS_IMAGE.search(m.name) for m in islice(self._archive.walk(), _FIRST_FILES))


def _accent_form(name: bytes) -> frozenset[str]:
    """The normal forms that would change it: none, if it has no accents."""
    decoded = name.decode(errors="ignore")
    return frozenset(f for f in ("NFC", "NFD") if not unicodedata.is_normalized(f, decoded))
