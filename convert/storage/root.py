"""ROOT, whatever it is: a folder, a URL, an archive or a dataset."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Set
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convert.entries import Entries, Row
from convert.errors import BadImageError
from convert.metrics import Metrics
from convert.picture import Content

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


class Root(ABC):
    """It is pickled and sent to the workers, which call `read` from several threads."""

    orders: tuple[str, ...] = ("list",)
    """The orders in which it can be read. Any but `list` is a sweep."""

    keeps_order = False
    """Someone has chosen the order of its images, so they are not shuffled unless that is asked."""

    def is_gray(self) -> bool:
        """Whether all its images are known to have one channel."""
        return False

    def check(self, entries: Entries) -> None:  # noqa: B027
        """Fail now, and not after a million skipped images, if the entries are not here."""

    def locate(self, entries: Entries, read_order: str) -> Entries:
        """The entries, with whatever else `read` needs to find them. This may add to `orders`."""
        return entries

    @abstractmethod
    def read(self, row: Row) -> Content:
        """Raises BadImageError for a fault of the file, and ConvertError for one of the storage."""

    def sweep(self, sweep: Sweep, metrics: Metrics) -> Found:
        """The wanted files, in the order in which they lie."""
        raise NotImplementedError

    def sweep_sample(
        self, entries: Entries, readers: int | None, metrics: Metrics
    ) -> Generator[tuple[bytes, float]]:
        """Files as fast as a sweep brings them, each with the share of a whole one done so far."""
        raise NotImplementedError

    def neighbours(self, rows: list[Row], count: int) -> list[bytes]:
        """For a disk: the names of other files than these, which lie side by side."""
        return []

    def version(self) -> str:
        """Changes when files that a sweep has brought may be out of date."""
        return ""


class FileRoot(Root):
    """A root whose images have names, which a LIST can give."""

    is_packed = False
    """One folder around everything is then no class."""
    is_archive = False
    folders: Set[bytes] = frozenset()
    """Once `names` has run with `skip`: its folders, each with its last slash. All that hold no
    file are among them."""

    @abstractmethod
    def read(self, row: Row) -> bytes: ...

    @abstractmethod
    def names(
        self, skip: Callable[[Path, Container[bytes]], bool] | None = None
    ) -> Iterator[bytes]:
        """Of all its files. `skip` is given where there is no LIST, so that whatever this leaves
        out would be lost. On a disk, it is asked about each folder, with what that holds."""

    @abstractmethod
    def siblings(self) -> Iterable[bytes]:
        """The names of the folders that lie beside it. It is asked after `names`."""

    @abstractmethod
    def folders_of_sibling(self, name: bytes, depth: int) -> Iterable[bytes]:
        """Those in one of the `siblings`, down to `depth`, each with its last slash."""

    @abstractmethod
    def finder(self, exact: bool) -> Exists:
        """A test of whether a name is there. Unless `exact`, it may take a likely one on trust."""


def content_or_reason(read: Callable[[], bytes]) -> bytes | str:
    try:
        return read()
    except BadImageError as error:
        return str(error)
