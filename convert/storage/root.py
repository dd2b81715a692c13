"""ROOT, whatever it is: a folder, a URL, an archive or a dataset."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Sequence, Set
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.entries import Entries, Row, random_runs
from convert.errors import BadImageError, UsageError
from convert.metrics import Metrics
from convert.picture import Content
from convert.storage.profile import StorageProfile, profile_storage
from convert.storage.readahead import Read, ReadAhead

_MAX_FILE_BYTES = 2_000_000_000  # A Datum holds less than 2 GiB.
_READERS = 4  # Enough that the disk never waits for us, and too few to make it seek.
_AHEAD = 256
Exists = Callable[[bytes], bool]
Found = Generator[tuple[list[int], bytes | str]]
"""Places, and the content that they share or the reason that there is none."""


class Sweep(NamedTuple):
    """What one pass over the storage is to bring. A place is a position in `order`."""

    entries: Entries
    order: NDArray[np.uint32]
    wanted: NDArray[np.bool_]
    have: NDArray[np.bool_]
    """Grows as the pass goes on."""
    notes: dict[str, Any]
    """The root's own, as JSON values. It gets them back on a resume."""
    readers: int | None
    stop: threading.Event

    @classmethod
    def of(cls, entries: Entries, order: NDArray[np.uint32], readers: int | None = None) -> "Sweep":
        """A pass that wants every place, and is never resumed."""
        have = np.zeros(len(order), np.bool_)
        return cls(entries, order, ~have, have, {}, readers, threading.Event())


class Root(ABC):
    """It is pickled and sent to the workers, which call `read` from several threads."""

    keeps_order = False
    """Whether its order was chosen on purpose, so that it is not shuffled by default."""
    parts: Sequence["Root"] = ()
    """The root of each attached field."""

    def is_gray(self) -> bool:
        """Whether all its images are known to have one channel."""
        return False

    def check(self, entries: Entries) -> None:  # noqa: B027
        """Fail now, and not after a million skipped images, if the entries are not here."""

    def locate(self, entries: Entries, read_order: str) -> Entries:
        """The entries, with whatever else `read` needs to find them."""
        return entries

    def read_order(self, asked: str) -> str:
        """What --read-order means here, after `locate`. Any order but `list` takes a sweep."""
        if asked == "disk":
            raise UsageError("--read-order disk needs image files on a disk, and ROOT is not that.")
        return "list"

    def profile(self, entries: Entries) -> StorageProfile:
        return profile_storage(self.read, entries)

    def first_files(self, entries: Entries, count: int) -> Generator[bytes] | None:
        """A sample, from a root that cannot be sampled at random. Any other gives None."""
        return None

    @abstractmethod
    def read(self, row: Row) -> Content:
        """Raises BadImageError for a fault of the file, and ConvertError for one of the storage."""

    def sweep(self, sweep: Sweep, metrics: Metrics) -> Found:
        """The wanted files, in the order in which they lie."""
        return self._sweep_places(sweep, np.flatnonzero(sweep.wanted & ~sweep.have), metrics)

    def sweep_all(self, sweep: Sweep, metrics: Metrics) -> Found:
        """The same with the attached files. Each row then has a place for each of its files."""
        return self.sweep(sweep, metrics)

    def sweep_sample(
        self, entries: Entries, readers: int | None, metrics: Metrics
    ) -> Generator[tuple[bytes, float]]:
        """Files as fast as a sweep brings them, each with the share of a whole one done so far."""
        order = self._sample_order(entries)
        metrics.seconds.listing += metrics.lap()
        with contextlib.closing(self._read_in_turn(entries, order, readers, metrics)) as files:
            for number, file in enumerate(files, 1):
                yield file if isinstance(file, bytes) else b"", number / len(entries)

    def version(self) -> str:
        """Changes when files that a sweep has brought may be out of date."""
        return ""

    def _sample_order(self, entries: Entries) -> NDArray[np.uint32]:
        return random_runs(np.arange(len(entries), dtype=np.uint32), 128)

    def _sweep_places(self, sweep: Sweep, places: NDArray[np.intp], metrics: Metrics) -> Found:
        files = self._read_in_turn(sweep.entries, sweep.order[places], sweep.readers, metrics)
        with contextlib.closing(files):
            yield from (([int(place)], file) for place, file in zip(places, files, strict=True))

    def _read_in_turn(
        self, entries: Entries, indices: NDArray[np.uint32], readers: int | None, metrics: Metrics
    ) -> Generator[bytes | str]:
        flying, start = deque[Read](), 0
        with contextlib.closing(ReadAhead(readers or _READERS)) as ahead:
            while flying or start < len(indices):
                if len(flying) < max(_AHEAD, readers or 0):
                    rows, start = entries.rows(indices[start : start + _AHEAD], 0), start + _AHEAD
                    flying += ahead.add(partial(self.read, row) for row in rows)
                read = flying.popleft()
                if isinstance(content := content_or_reason(partial(ahead.take, read)), bytes):
                    metrics.source_read(len(content), read.seconds)
                yield content


class SequentialRoot(Root):
    """A root that is read in one pass, from its start."""

    def read_order(self, asked: str) -> str:
        if asked == "list":
            raise UsageError("this archive can only be read in one pass. Drop --read-order list.")
        return "archive"

    def first_files(self, entries: Entries, count: int) -> Generator[bytes]:
        return (data for data, _ in islice(self.sweep_sample(entries, None, Metrics()), count))


class FileRoot(Root):
    """A root whose images have names, which a LIST can give."""

    is_packed = False
    """Whether it is a whole archive, where one folder around everything is not a class."""
    is_archive = False
    folders: Set[bytes] = frozenset()
    """Its empty folders, and perhaps others, each with its last slash. `names` finds them if it
    is given `skip`."""

    @abstractmethod
    def read(self, row: Row) -> bytes: ...

    @abstractmethod
    def names(
        self, skip: Callable[[Path, Container[bytes]], bool] | None = None
    ) -> Iterator[bytes]:
        """The names of all its files.

        `skip` is given where there is no LIST. A file that is not listed is then lost in silence,
        so this checks more. On a disk, `skip` is asked about each folder and the names in it.
        """

    def folders_to_list(self, names: Iterable[bytes]) -> frozenset[bytes]:
        """What `names_in` needs to find these names. Empty where it lists everything anyway."""
        return frozenset()

    def names_in(self, folders: Iterable[bytes]) -> Iterator[bytes]:
        """At least the names in these folders, each given with its last slash."""
        return self.names()

    @abstractmethod
    def folders_beside(self, path: bytes, depth: int) -> Iterable[bytes]:
        """The folders down to `depth` in `path`, which starts in the folder above ROOT. Each
        folder, and a path that is not empty, ends with a slash. It is asked after `names`."""

    @abstractmethod
    def finder(self, exact: bool) -> Exists:
        """A test of whether a name is there. Unless `exact`, it may take a likely one on trust."""


def content_or_reason(read: Callable[[], bytes]) -> bytes | str:
    try:
        return read()
    except BadImageError as error:
        return str(error)


def check_file_size(size: int) -> None:
    if size > _MAX_FILE_BYTES:
        limit = text.size(_MAX_FILE_BYTES)
        raise BadImageError(f"the file has {text.size(size)}, past the limit of {limit}")


def folder_of(name: bytes) -> bytes:
    """With its last slash, or empty."""
    return name[: name.rfind(b"/") + 1]
