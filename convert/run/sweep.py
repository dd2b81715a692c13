"""The first phase on an archive or a disk with dear seeks: one pass that fills the buckets."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.entries import Entries
from convert.errors import BadImageError, ConvertError
from convert.job import Job
from convert.run.buckets import Buckets
from convert.stats import Metrics
from convert.storage import members
from convert.storage.archive import Archive
from convert.storage.folder import Folder
from convert.storage.lookup import Lookup
from convert.storage.members import Member
from convert.storage.readahead import Read, ReadAhead

_READERS = 4  # Enough that the disk never waits for us, and too few to make it seek.
_AHEAD = 256
_NEAR_MISSES_TO_WARN = 100
_MOST_LINK_HOPS = 4
Found = Generator[tuple[list[int], bytes | str]]
"""Places, and the content that they share or the reason that there is none."""
log = logging.getLogger("convert")


def fill(
    found: Found,
    buckets: Buckets,
    metrics: Metrics,
    interval: float,
    measured: Callable[[Metrics], None],
    stop: threading.Event,
) -> None:
    due, reported = time.monotonic() + interval, Metrics()

    def report() -> None:
        change = metrics.since(reported)
        reported.add(change)
        measured(change)

    next_report = 0.0
    try:
        while not stop.is_set():
            try:
                places, content = next(found)
            except StopIteration:
                buckets.progress["complete"] = not stop.is_set()
                break
            except ConvertError:
                buckets.checkpoint()  # The source failed, and the buckets are sound.
                raise
            metrics.lap("gather_read")
            for place in places:
                buckets.put(place, content)
            metrics.counts["gathered"] += len(places)
            if (now := time.monotonic()) >= due and not buckets.is_saving:
                buckets.checkpoint()
                due = now + interval
            metrics.lap("gather_write")
            if now >= next_report:
                report()
                next_report = now + 0.1
        buckets.checkpoint()
    finally:
        report()


def from_files(
    job: Job,
    files: Folder,
    entries: Entries,
    order: NDArray[np.uint32],
    places: NDArray[np.intp],
    metrics: Metrics,
) -> Found:
    readers = job.readers or _READERS
    ahead = ReadAhead(readers)
    flying: deque[tuple[int, Read]] = deque()
    try:
        start = 0
        while flying or start < len(places):
            if len(flying) < max(_AHEAD, readers) and len(more := places[start : start + _AHEAD]):
                reads = ahead.add(partial(files.read, row) for row in entries.rows(order[more], 0))
                flying.extend(zip(more.tolist(), reads, strict=True))
                start += len(more)
            place, read = flying.popleft()
            content = _content(partial(ahead.take, read))
            if isinstance(content, bytes):
                metrics.source_read(len(content), read.seconds)
            yield [place], content
    finally:
        ahead.close()


def from_archive(
    archive: Archive,
    entries: Entries,
    order: NDArray[np.uint32],
    wanted: NDArray[np.bool_],
    buckets: Buckets,
    metrics: Metrics,
) -> Found:
    lookup, notes = Lookup(entries, order), buckets.progress
    links: dict[str, list[int]] = notes.setdefault("links", {})
    hint = _RootHint(archive, entries, lookup)
    with archive.open() as file:
        for member in members.walk(file, notes.get("cursor", 0)):
            notes["cursor"] = member.cursor
            name = archive.relative(member)
            places = [] if name is None else lookup.places(name)
            if places:
                notes["matched"] = True
            elif not notes.get("matched"):
                hint.consider(member)
            yield _follow(member, [place for place in places if wanted[place]], links, metrics)
    if not notes.get("matched") and not buckets.have.any():
        raise hint.error(file.shown, int(order[0]))
    # A link's content went by before anything had asked for it, so links cost one more pass.
    for _ in range(_MOST_LINK_HOPS):
        open_links = {
            os.fsencode(target): places
            for target, places in links.items()
            if not buckets.have[places].all()
        }
        if not open_links:
            break
        known = len(links)
        with archive.open() as file:
            for member in members.walk(file):
                yield _follow(member, open_links.get(member.name, []), links, metrics)
        if len(links) == known:
            break


def _follow(
    member: Member, places: list[int], links: dict[str, list[int]], metrics: Metrics
) -> tuple[list[int], bytes | str]:
    if places and member.link:
        links.setdefault(os.fsdecode(member.link), []).extend(places)
    if not places or member.link:
        return [], b""
    started = time.perf_counter()
    content = _content(member.read)
    metrics.source_read(len(content), time.perf_counter() - started)
    return places, content


def _content(read: Callable[[], bytes]) -> bytes | str:
    try:
        return read()
    except BadImageError as error:
        return str(error)


class _RootHint:
    """Notices that the list's files are in the archive, but under a folder that ROOT leaves out."""

    def __init__(self, archive: Archive, entries: Entries, lookup: Lookup) -> None:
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
            f"{self._entries.origin}:{self._entries.lines[index]}: {shown} has no file "
            f"{text.show(name)}, nor any other of the list's. {self._advice}"
        )
