"""Image files under a root folder. It tells a file that is missing from storage that is away."""

import contextlib
import errno
import glob
import itertools
import os
import random
import re
import stat
import threading
from array import array
from collections import deque
from collections.abc import Callable, Container, Generator, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.columns import BoxColumn
from convert.entries import Entries, Row, random_runs
from convert.errors import BadImageError, ConvertError
from convert.metrics import Metrics
from convert.storage.readahead import Read, ReadAhead
from convert.storage.retry import Backoff
from convert.storage.root import Exists, FileRoot, Found, Sweep, content_or_reason

_READERS = 4  # Enough that the disk never waits for us, and too few to make it seek.
_AHEAD = 256
_LOOKED_AT, _USUAL_ENDS = 20_000, (b".jpg", b".png")
_MAX_FILE_BYTES = 2_000_000_000  # A Datum holds less than 2 GiB.
_HIDDEN = re.compile(rb"(?:^|/)\.")
_NO_ROOT = "ROOT must be a folder, a tar or a zip."


class Folder(FileRoot):
    """Files on a disk or a mount."""

    orders: tuple[str, ...] = ("list", "disk")
    probes = 200
    faults: ClassVar = {
        errno.ENOENT: "the file is missing",
        errno.ENOTDIR: "the file is missing",
        errno.ENAMETOOLONG: "the name is too long for the file system",
        errno.ELOOP: "it is a loop of links",
        errno.EACCES: "permission denied",
        errno.EPERM: "permission denied",
        errno.ENXIO: "it is a socket or a device, not a file",
    }
    """The errors that are a fault of the file, and so a reason to skip it."""

    def __init__(self, root: str, retry_seconds: float) -> None:
        # Caffe glues root and name together, so a root may also be "" or the start of a name.
        slash = os.path.isdir(root) and not root.endswith("/")
        self._prefix = os.fsencode(root + "/" if slash else root)
        self._retry_seconds = retry_seconds
        self._witnesses: dict[int, bytes] = {}
        """A file known to exist on each device. While it still does, the device is there."""
        self._has_listed = False
        """Whether the entries come from a listing, so that each of their files was there."""
        self._folders: set[bytes] = set()
        """Some that were there when the run began."""

    def path(self, name: bytes) -> bytes:
        return self._prefix + name

    def exists(self, name: bytes) -> bool:
        try:
            return self._is_file(self.path(name))
        except OSError as error:
            return error.errno not in self.faults  # Reading it will retry.

    def finder(self, exact: bool) -> Exists:
        return self.exists

    def names(
        self, skip: Callable[[Path, Container[bytes]], bool] | None = None
    ) -> Iterator[bytes]:
        self._has_listed |= skip is not None
        self.folders = folders = set[bytes]()
        waiting = [(b"", frozenset[tuple[int, int]]())]
        try:
            while waiting:
                folder, above = waiting.pop()
                status = os.stat(path := self.path(folder) or b".")
                if (identity := (status.st_dev, status.st_ino)) in above:
                    continue  # A link back to a folder above would never end.
                with os.scandir(path) as listing:
                    found, links = {}, []
                    for entry in listing:
                        found[entry.name] = entry.is_dir()
                        if entry.is_symlink():
                            links.append(entry.name)
                if folder and skip and skip(Path(os.fsdecode(path)), found):
                    folders.discard(folder[: folder.rfind(b"/", 0, -1) + 1])  # It is not empty.
                    continue
                if skip:
                    folders.add(folder)
                if skip and any(found.values()):
                    self._check_links(folder + name for name in links if not found[name])
                for name, is_folder in found.items():
                    if is_folder:
                        waiting.append((folder + name + b"/", above | {identity}))
                    else:
                        yield folder + name
        except OSError as error:
            advice = f" {_NO_ROOT}" if os.path.isfile(self._prefix) else ""
            raise ConvertError(
                f"cannot list {text.show(error.filename)}: {error.strerror}.{advice}"
            ) from None

    def siblings(self) -> Iterable[bytes]:
        return self._subfolders(self._parent())

    def folders_of_sibling(self, name: bytes, depth: int) -> Iterator[bytes]:
        top, level = self._parent() + name + b"/", [b""]
        for _ in range(depth):
            level = [f + inner + b"/" for f in level for inner in self._subfolders(top + f)]
            yield from level

    def _parent(self) -> bytes:
        return os.path.join(os.path.dirname(os.path.abspath(self._prefix)), b"")

    def _subfolders(self, path: bytes) -> list[bytes]:
        with contextlib.suppress(OSError), os.scandir(path) as found:
            return [entry.name for entry in found if entry.is_dir()]
        return []

    def _check_links(self, names: Iterable[bytes]) -> None:
        """Among folders, a link that leads nowhere is likely a class on a volume that is away."""
        for path in map(self.path, filter(is_named_as_folder, names)):
            if not os.path.exists(path):
                raise missing_folder(text.show(path), os.readlink(path))

    def names_in(self, folders: Iterable[bytes]) -> Iterator[bytes]:
        """Of what lies directly in these folders, each given with its last slash."""
        for folder in folders:
            with contextlib.suppress(OSError), os.scandir(self.path(folder) or b".") as found:
                yield from (folder + entry.name for entry in found)

    def check(self, entries: Entries) -> None:
        probes = entries.spread(self.probes).tolist()
        self._has_listed &= not isinstance(entries.label, BoxColumn)  # YOLO has lists of its own.
        if found := next(filter(self.exists, map(entries.name, probes)), None):
            self._folders = self._folders_around(found)
            return
        name, folder = entries.name(0), os.path.dirname(self._prefix)
        if "disk" in self.orders and self._prefix and not self._begins_a_name():
            missing = folder if folder and not os.path.isdir(folder) else self._prefix
            raise ConvertError(f"there is no folder {text.show(missing)}. {_NO_ROOT}")
        others = f", and none of the {len(probes):,} names tried was found" if probes[1:] else ""
        raise ConvertError(
            f"{entries.where(0)}: there is no file {text.show(self.path(name))}{others}. "
            + self._advice(name)
        )

    def _folders_around(self, name: bytes) -> set[bytes]:
        """The folder of this file and those beside it, which are often the classes."""
        parent = os.path.dirname(os.path.dirname(self.path(name)))
        if b"/" in name:
            with contextlib.suppress(OSError), os.scandir(parent or b".") as found:
                inner = (entry.name for entry in islice(found, _LOOKED_AT) if entry.is_dir())
                return {os.path.join(parent, folder) for folder in inner}
        return set()

    def _begins_a_name(self) -> bool:
        """Whether ROOT exists, or at least is the start of a file's name, as Caffe allows."""
        if os.path.lexists(self._prefix):
            return True
        return any(map(os.path.isfile, glob.iglob(glob.escape(self._prefix) + b"*")))

    def _advice(self, name: bytes) -> str:
        if name.startswith(b"~"):
            return "A ~ in a list is not expanded. Remove it, and give ~ as ROOT."
        if name.startswith(b"/") and os.path.isfile(name):
            return "The names are whole paths, so give / as ROOT."
        label, _, rest = name.partition(b" ")
        if label.isdigit() and self.exists(rest.lstrip()):
            return "Put each label after its name, or a comma between them."
        if os.path.isfile(self._prefix):
            return _NO_ROOT
        return ("disk" in self.orders and self._near_miss(name)) or "Is ROOT right?"

    def _near_miss(self, name: bytes) -> str:
        """The file may be a folder further down or up, or have another extension."""
        folder, stem = name[: name.rfind(b"/") + 1], os.path.splitext(name)[0].lower()
        for other in islice(self.names_in([folder]), _LOOKED_AT):
            if stem == os.path.splitext(other)[0].lower() and self.exists(other):
                return f"There is a file {text.show(other)}. Spell the names as the files are."
        for inner in chain([b".."], islice(self.names_in([b""]), _LOOKED_AT)):
            ends = (b"", *_USUAL_ENDS)
            if any(self.exists(inner + b"/" + name + end) for end in ends):
                better = os.path.normpath(self.path(inner))
                return f"The list's names fit if ROOT is {text.show(better)}."
        parts = name.replace(b"\\", b"/").split(b"/")
        for cut in range(1, len(parts)):
            if self.exists(rest := b"/".join(parts[cut:])):
                start = name[: len(name) - len(rest)]
                return (
                    f"There is a file {text.show(self.path(rest))}. If that is the image, remove "
                    f"{text.show(start)} from the names."
                )
        return ""

    def read(self, row: Row) -> bytes:
        backoff, confirming = None, False
        while True:
            try:
                return self._read_once(row.name)
            except OSError as error:
                reason = self.faults.get(error.errno or 0)
                lost = reason and (self._lost_witness() or self._removed(row.name, error))
                if reason and not lost:
                    if confirming:
                        raise BadImageError(reason) from None
                    confirming = True  # The storage may have come back since the failure.
                    continue
                confirming = False
                backoff = backoff or Backoff(self._retry_seconds)
                if not backoff.wait():
                    raise self._outage(self.path(row.name), error, lost or None) from None

    def sweep(self, sweep: Sweep, metrics: Metrics) -> Found:
        places = np.flatnonzero(sweep.wanted & ~sweep.have)
        places = places[self._disk_order(sweep.entries, sweep.order[places], sweep.stop)]
        files = self._read_in_turn(sweep.entries, sweep.order[places], sweep.readers, metrics)
        with contextlib.closing(files):
            yield from (([int(place)], file) for place, file in zip(places, files, strict=True))

    def sweep_sample(
        self, entries: Entries, readers: int | None, metrics: Metrics
    ) -> Generator[tuple[bytes, float]]:
        everything = np.arange(len(entries), dtype=np.uint32)
        order = random_runs(
            everything[self._disk_order(entries, everything, threading.Event())], 128
        )
        metrics.seconds.listing += metrics.lap()
        with contextlib.closing(self._read_in_turn(entries, order, readers, metrics)) as files:
            for number, file in enumerate(files, 1):
                yield file if isinstance(file, bytes) else b"", number / len(entries)

    def neighbours(self, rows: list[Row], count: int) -> list[bytes]:
        seen, near = {row.name for row in rows}, list[bytes]()
        for folder in dict.fromkeys(row.name[: row.name.rfind(b"/") + 1] for row in rows):
            listed = sorted(islice(self._inodes(folder), 200_000))
            fresh = [name for _, name in listed if name not in seen]
            start = random.SystemRandom().randint(0, max(0, len(fresh) - count))
            if len(near := near + fresh[start : start + count - len(near)]) >= count:
                break
        return near

    def _disk_order(
        self, entries: Entries, indices: NDArray[np.uint32], stop: threading.Event
    ) -> NDArray[np.intp]:
        """The permutation that sorts `indices` by place. A file that is not found comes first.

        File systems give out inodes and blocks side by side, and a folder's listing has the inode
        numbers, so the order costs no seek to any file.
        """
        folders, wanted = set(), array("q")
        for name in map(entries.name, indices.data):
            folders.add(name[: name.rfind(b"/") + 1])
            wanted.append(hash(name))
        hashes, inodes = array("q", [0]), array("Q", [0])
        for folder in itertools.takewhile(lambda _: not stop.is_set(), sorted(folders)):
            for inode, name in self._inodes(folder):
                hashes.append(hash(name))
                inodes.append(inode)
        by_hash = np.argsort(hashes)
        found = by_hash[np.searchsorted(hashes, wanted, sorter=by_hash).clip(max=len(hashes) - 1)]
        places = np.where(np.asarray(hashes)[found] == wanted, np.asarray(inodes)[found], 0)
        return np.argsort(places, kind="stable")

    def _inodes(self, folder: bytes) -> Iterator[tuple[int, bytes]]:
        """With the names, in a folder that is given with its last slash."""
        with contextlib.suppress(OSError), os.scandir(self.path(folder) or b".") as found:
            yield from ((entry.inode(), folder + entry.name) for entry in found)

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

    def _is_file(self, path: bytes) -> bool:
        status = os.stat(path)
        if is_file := stat.S_ISREG(status.st_mode):
            self._witnesses[status.st_dev] = path
        return is_file

    def _read_once(self, name: bytes) -> bytes:
        path = self.path(name)
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a pipe would block.
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
                raise BadImageError(f"it is {kind}, not a file")
            check_file_size(status.st_size)
            data = os.read(descriptor, status.st_size)
            while len(data) < status.st_size and (
                more := os.read(descriptor, status.st_size - len(data))
            ):
                data += more
        finally:
            os.close(descriptor)
        self._witnesses.setdefault(status.st_dev, path)
        return data

    def _lost_witness(self) -> bytes | None:
        for witness in list(self._witnesses.values()):
            try:
                self._is_file(witness)
            except OSError:
                return witness
        return None

    def _removed(self, name: bytes, error: OSError) -> bytes | None:
        """The file or its folder, if that is known to have been there when the run began."""
        if error.errno not in (errno.ENOENT, errno.ENOTDIR):
            return None
        path = self.path(name)
        for known, place in (self._has_listed, path), (False, os.path.dirname(path)):
            if (known or place in self._folders) and not os.path.lexists(place):
                return place
        return None

    def _outage(self, path: bytes, error: OSError, lost: bytes | None) -> ConvertError:
        failure = f"reading {text.show(path)} failed for {self._retry_seconds:g} s"
        if lost == path:
            return removed(path)
        if lost:
            return ConvertError(
                f"the source has gone away: {failure}, and {text.show(lost)}, which was there "
                "before, is gone too. Is its volume still mounted?"
            )
        return ConvertError(
            f"{failure}: {error.strerror}. Check the storage. If this file alone is damaged, "
            "move it away, and it will be skipped."
        )


def is_named_as_folder(name: bytes) -> bool:
    return not _HIDDEN.search(name) and b"." not in name.rpartition(b"/")[2]


def missing_folder(link: str, target: bytes) -> ConvertError:
    return ConvertError(
        f"{link} is a link to {text.show(target)}, which is missing, so a folder of images may be "
        "lost. Mend the link, or remove it."
    )


def removed(path: bytes) -> ConvertError:
    return ConvertError(
        f"the source has gone away, or a part of it: {text.show(path)} was there when the run "
        "began. Put it back, or start again."
    )


def check_file_size(size: int) -> None:
    if size > _MAX_FILE_BYTES:
        raise BadImageError(
            f"the file has {text.size(size)}, past the limit of {text.size(_MAX_FILE_BYTES)}"
        )
