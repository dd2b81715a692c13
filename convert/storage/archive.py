"""An archive, or a folder inside one, as ROOT. It is read in place, or else in one pass."""

import contextlib
import errno
import os
import random
import re
import statistics
import threading
import time
import unicodedata
from bisect import bisect_left
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import PurePath
from typing import Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from convert import text
from convert.entries import HAS_IMAGE, IMAGE_SUFFIX, Entries, Row
from convert.errors import BadImageError, ConvertError, log
from convert.job import is_url
from convert.stats import Metrics
from convert.storage import members, url
from convert.storage.members import Member, Span, clean
from convert.storage.profile import SLOW_READ
from convert.storage.retry import Backoff
from convert.storage.root import Exists, FileRoot, Found, Sweep, content_or_reason
from convert.storage.stream import RetryingFile, read_failure, stamp
from convert.system import resources

_NEAR_MISSES_TO_WARN = 100
_MOST_LINK_HOPS = 4
_SEEKS_TIMED = 9
_FIRST_FILES = 200  # These show whether the archive's images have extensions.
_MANY_FILES = 200_000  # Finding more takes long enough to be announced.
_IN_URL = re.compile(r"(?i)([^?]+?\.(?:tar|tgz|tar\.gz|tar\.bz2|tar\.xz|zip))(?:/([^?]*))?(\?.*)?")
_IMAGE_NAME = re.compile(rb'(?i)(?!# )[^"\\]*' + IMAGE_SUFFIX)
_NEEDS_CLEANING = re.compile(rb"\\|[/.]/")
# A commented line, several cells of a row, or a URL.
_AMBIGUOUS = re.compile(rb"^#|[\t,;|]|://")


class Archive(FileRoot):
    """A tar or a zip, on a disk or behind a URL."""

    orders: tuple[str, ...] = ("archive",)

    def __init__(self, location: str, inside: bytes, retry_seconds: float) -> None:
        self.location, self.inside, self._retry_seconds = location, inside, retry_seconds
        self.is_packed = not inside
        self._stamp_when_located = (0, 0)

    @classmethod
    def find(cls, location: str, retry_seconds: float) -> Self | None:
        """The archive that `location` is, or leads into, as `train.tar/data_256` does."""
        if is_url(location):
            if not (match := _IN_URL.fullmatch(location)):
                return None
            file, inside, query = match.groups(default="")
            return cls(file + query, clean(os.fsencode(inside)), retry_seconds)
        path = PurePath(location)
        existing = next((p for p in (path, *path.parents) if os.path.exists(p)), None)
        if existing is None or not members.is_archive(existing):
            return None
        return cls(str(existing), clean(os.fsencode(path.relative_to(existing))), retry_seconds)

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
        return RetryingFile(self.location, self._retry_seconds)

    @contextlib.contextmanager
    def walk(self, cursor: int = 0, skim: bool = False) -> Iterator[Iterator[Member]]:
        with self.open() as file, contextlib.closing(members.walk(file, cursor, skim)) as walk:
            yield walk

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

    def relative(self, member: Member) -> bytes | None:
        """Its name under ROOT, or None if it lies elsewhere in the archive."""
        if not self.inside:
            return member.name
        name = member.name.removeprefix(self.inside + b"/")
        return None if name == member.name else name

    def finder(self, exact: bool) -> Exists:
        names = _Names(self)
        return names.holds if exact else names.seems_to_hold

    def locate(self, entries: Entries, read_order: str) -> Entries:
        """If seeks are cheap, a pass over the headers lets each file be read by its offset."""
        if is_url(self.location) or read_order == "disk":
            return entries
        with self.walk() as walk:
            if not next(walk).span or not (read_order == "list" or self._has_fast_seeks):
                return entries
        if len(entries) > _MANY_FILES:
            log.info(f"Finding the files in {text.show(self.location)}.")
        self._stamp_when_located = stamp(self.location)
        count = len(entries)
        spans = np.full((count, len(Span._fields)), -1, np.int64)
        have = np.zeros(count, np.bool_)
        everything = np.arange(count, dtype=np.uint32)
        sweep = Sweep(entries, everything, ~have, have, {}, None, threading.Event())
        with contextlib.closing(self._wanted(sweep, skim=True)) as found:
            for places, member in found:
                for place in places:
                    if not member.span or max(member.span) >= 2**63:
                        return entries
                    spans[place], have[place] = member.span, True
        self.orders = ("list", "archive")
        return replace(entries, spans=spans)

    def sweep(self, sweep: Sweep, metrics: Metrics) -> Found:
        with contextlib.closing(self._wanted(sweep, skim=False)) as found:
            for places, member in found:
                content: bytes | str = b""
                if places:
                    started = time.perf_counter()
                    content = content_or_reason(member.read)
                    metrics.source_read(len(content), time.perf_counter() - started)
                yield places, content

    def _wanted(self, sweep: Sweep, skim: bool) -> Generator[tuple[list[int], Member]]:
        """Every member in turn, with the places that want its content."""
        lookup, notes = _Lookup(sweep.entries, sweep.order), sweep.notes
        links: dict[str, list[int]] = notes.setdefault("links", {})
        hint = _RootHint(self, sweep.entries, lookup)
        with self.walk(notes.get("cursor", 0), skim) as walk:
            for member in walk:
                notes["cursor"], name = member.cursor, self.relative(member)
                if places := [] if name is None else lookup.places(name):
                    notes["matched"] = True
                elif not notes.get("matched"):
                    hint.consider(member)
                yield _follow(member, [p for p in places if sweep.wanted[p]], links)
        if not notes.get("matched") and not sweep.have.any():
            raise hint.error(text.show(self.location), int(sweep.order[0]))
        # A link's content went by before anything had asked for it, so links cost one more pass.
        for _ in range(_MOST_LINK_HOPS):
            known = len(links)
            unread = {os.fsencode(t): p for t, p in links.items() if not sweep.have[p].all()}
            if unread:
                with self.walk(0, skim) as walk:
                    yield from (_follow(m, unread.get(m.name, []), links) for m in walk)
            if len(links) == known:
                break

    def sweep_sample(
        self, entries: Entries, readers: int | None, metrics: Metrics
    ) -> Generator[tuple[bytes, float]]:
        """Its first images, as it cannot be sampled at random."""
        with self.open() as file, contextlib.closing(members.walk(file)) as walk:
            for member in walk:
                is_image = _IMAGE_NAME.fullmatch(member.name) and not member.link
                if is_image and not members.is_macos_metadata(member.name):
                    with contextlib.suppress(BadImageError):
                        yield member.read(), file.position / file.size

    def names(self, skip: object = None) -> Iterator[bytes]:
        with self.walk(skim=self._has_fast_seeks) as walk:
            yield from dict.fromkeys(filter(None, map(self.relative, walk)))

    def check(self, entries: Entries) -> None:
        with self.walk() as walk:
            if next(walk, None) is None:
                raise ConvertError(f"{text.show(self.location)} holds no files.")

    def read(self, row: Row) -> bytes:
        span, backoff = Span(*row.span), Backoff(self._retry_seconds)
        if span.offset < 0:
            raise BadImageError("the file is missing")
        while True:
            try:
                return self._read_once(span)
            except OSError as error:
                if not backoff.wait():
                    raise read_failure(self.location, span.offset, backoff, error) from None

    def _read_once(self, span: Span) -> bytes:
        descriptor = os.open(self.location, os.O_RDONLY)
        try:
            return members.read_span(descriptor, span)
        finally:
            now = stamp(descriptor)
            os.close(descriptor)
            if now != self._stamp_when_located:  # Another image may lie there, and get this label.
                raise ConvertError(f"{text.show(self.location)} has changed during the run.")

    def content(self) -> bytes:
        """Of the one file that the location names, such as a list."""
        name = self.inside
        for _ in range(_MOST_LINK_HOPS + 1):
            with self.walk() as walk:
                if (member := next((m for m in walk if m.name == name), None)) is None:
                    break
                if not member.link:
                    return self.document(member)
                name = member.link
        raise FileNotFoundError(errno.ENOENT, "the archive has no such file")

    def document(self, member: Member) -> bytes:
        """The content of a member that is no image, so that it cannot be skipped."""
        try:
            return member.read()
        except BadImageError as error:
            where = f"{text.show(self.place)}/{text.show(member.name)}"
            raise ConvertError(f"cannot read {where}: {error}.") from None


def _follow(
    member: Member, places: list[int], links: dict[str, list[int]]
) -> tuple[list[int], Member]:
    """The places of a link are noted in `links`, to wait for the member that it leads to."""
    if places and member.link:
        links.setdefault(os.fsdecode(member.link), []).extend(places)
    return [] if member.link else places, member


class _RootHint:
    """Notices that the list's files are in the archive, but under a folder that ROOT leaves out."""

    def __init__(self, archive: Archive, entries: Entries, lookup: "_Lookup") -> None:
        self._archive, self._entries, self._lookup = archive, entries, lookup
        self._advice, self._near_misses = "", 0

    def consider(self, member: Member) -> None:
        self._advice = self._advice or f"Its first file is {text.show(member.name)}."
        parts = member.name.split(b"/")
        for depth in range(len(parts)):
            if self._lookup.places(b"/".join(parts[depth:])):
                root = os.path.join(os.fsencode(self._archive.place), *parts[:depth])
                self._advice = f"The list's names fit if ROOT is {text.show(root)}."
                self._near_misses += 1
                if self._near_misses == _NEAR_MISSES_TO_WARN:
                    log.warning(f"none of the list's files has been found so far. {self._advice}")
                return

    def error(self, shown: str, index: int) -> ConvertError:
        name = os.path.join(self._archive.inside, self._entries.name(index).lstrip(b"/"))
        return ConvertError(
            f"{self._entries.where(index)}: {shown} has no file "
            f"{text.show(name)}, nor any other of the list's. {self._advice}"
        )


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
        ambiguous = _AMBIGUOUS.search(name) or not _is_utf8(name) or self._accents_differ(name)
        return self.holds(name) if ambiguous else True

    def _accents_differ(self, name: bytes) -> bool:
        """macOS writes an accent apart from its letter, and most other systems as one with it."""
        return bool(form := _accent_form(name)) and form != self._first_accent_form

    @cached_property
    def _first_accent_form(self) -> frozenset[str] | None:
        with self._archive.walk() as walk:
            names = filter(None, map(self._archive.relative, walk))
            return next(filter(None, map(_accent_form, names)), None)

    @cached_property
    def _names(self) -> frozenset[bytes]:
        log.info("Listing the archive, as only its files can settle which ones LIST names.")
        return frozenset(self._archive.names())

    @cached_property
    def _has_extensions(self) -> bool:
        with self._archive.walk() as walk:
            return any(HAS_IMAGE.search(member.name) for member in islice(walk, _FIRST_FILES))


def _is_utf8(name: bytes) -> bool:
    return name.decode(errors="ignore").encode() == name


def _accent_form(name: bytes) -> frozenset[str]:
    """The normal forms that would change it: none, if it has no accents."""
    decoded = name.decode(errors="ignore")
    return frozenset(f for f in ("NFC", "NFD") if not unicodedata.is_normalized(f, decoded))


def canonical(name: bytes) -> bytes:
    """One spelling for all the ways in which a list or an archive may write a path."""
    if not name.isascii():
        try:
            name = unicodedata.normalize("NFC", name.decode()).encode()
        except UnicodeDecodeError:
            name = name.decode("latin-1").encode()
    if _NEEDS_CLEANING.search(name):
        return clean(name.replace(b"\\", b"/"))
    return name.lstrip(b"/")


class _Lookup:
    """Finds entries by the name of a file, without a dictionary of eight million strings."""

    def __init__(self, entries: Entries, order: NDArray[np.uint32]) -> None:
        self._entries, self._order = entries, order.data
        names = (canonical(entries.name(index)) for index in order.data)
        hashes = np.fromiter(map(xxh3_64_intdigest, names), np.uint64, len(order))
        places = np.argsort(hashes).astype(np.uint32)
        self._places, self._hashes = places.data, hashes[places].data  # Quicker to index.

    def places(self, name: bytes) -> list[int]:
        """Where in the order this file stands. A list may name it more than once."""
        name, found = canonical(name), []
        at = bisect_left(self._hashes, wanted := xxh3_64_intdigest(name))
        while at < len(self._hashes) and self._hashes[at] == wanted:
            place = self._places[at]
            if canonical(self._entries.name(self._order[place])) == name:
                found.append(place)
            at += 1
        return found
