"""A folder on a disk or a mount as ROOT."""

import contextlib
import errno
import glob
import os
import random
import re
import stat
import threading
from array import array
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.entries import Entries, Row, random_runs
from convert.errors import BadImageError, ConvertError
from convert.metrics import Metrics
from convert.storage.loose_files import LooseFiles
from convert.storage.profile import StorageProfile, profile_storage
from convert.storage.root import Found, Sweep, check_file_size, folder_of

_LOOKED_AT, _USUAL_ENDS = 20_000, (b"", b".jpg", b".png")
_HIDDEN = re.compile(rb"(?:^|/)\.")
_NO_ROOT = "ROOT must be a folder, a tar or a zip."


class Folder(LooseFiles):
    """It can also be read in the order in which its files lie on the disk."""

    probes = 200
    advice_on_failure = "Check the storage. If only this file is damaged, move it away to skip it."
    faults: ClassVar = LooseFiles.faults | {
        errno.ENOTDIR: "the file is missing",
        errno.ENAMETOOLONG: "the name is too long for the file system",
        errno.ELOOP: "it is a loop of links",
        errno.EACCES: "permission denied",
        errno.EPERM: "permission denied",
        errno.ENXIO: "it is a socket or a device, not a file",
    }

    def __init__(self, root: str) -> None:
        # Caffe glues root and name together, so a root may also be "" or the start of a name.
        slash = os.path.isdir(root) and not root.endswith("/")
        super().__init__(os.fsencode(root + "/" if slash else root))
        self._folders: set[bytes] = set()
        """Some that were there when the run began."""

    def exists(self, name: bytes) -> bool:
        try:
            return self._is_file(self.path(name))
        except OSError as error:
            return error.errno not in self.faults  # Reading it will retry.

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
                    if any(found.values()):
                        self._check_links(folder + name for name in links)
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

    def _subfolders(self, path: bytes) -> list[bytes]:
        above = os.path.dirname(os.path.abspath(self._prefix))
        return [entry.name for entry in _listing(os.path.join(above, path)) if _is_folder(entry)]

    def _check_links(self, names: Iterable[bytes]) -> None:
        """Among folders, a link that leads nowhere is likely a class on a volume that is away."""
        for path in map(self.path, filter(is_named_as_folder, names)):
            if not os.path.exists(path):
                raise missing_folder(text.show(path), os.readlink(path))

    def folders_to_list(self, names: Iterable[bytes]) -> frozenset[bytes]:
        return frozenset(map(folder_of, names))

    def names_in(self, folders: Iterable[bytes]) -> Iterator[bytes]:
        """Only these folders are listed, since ROOT may be /."""
        return (folder + entry.name for folder in folders for entry in _listing(self.path(folder)))

    def check(self, entries: Entries) -> None:
        """It notes the folders beside that of one file, which are often the classes."""
        if not (name := self._find_one(entries)):
            self._check_root()
            raise self._none_found(entries, self._advice_on_name(entries.name(0)))
        if b"/" in name:
            parent = os.path.dirname(os.path.dirname(self.path(name)))
            beside = (entry for entry in islice(_listing(parent), _LOOKED_AT) if _is_folder(entry))
            self._folders = {os.path.join(parent, entry.name) for entry in beside}

    def _check_root(self) -> None:
        """As in Caffe, ROOT may also be the start of the files' names."""
        if os.path.isfile(self._prefix):
            raise ConvertError(f"{text.show(self._prefix)} is a file. {_NO_ROOT}")
        starts = glob.iglob(glob.escape(self._prefix) + b"*")
        if self._prefix and not (os.path.lexists(self._prefix) or any(map(os.path.isfile, starts))):
            folder = os.path.dirname(self._prefix)
            missing = folder if folder and not os.path.isdir(folder) else self._prefix
            raise ConvertError(f"there is no folder {text.show(missing)}. {_NO_ROOT}")

    def _advice_on_name(self, name: bytes) -> str:
        """What is wrong with a name that was not found, if a common slip explains it."""
        if name.startswith(b"~"):
            return "A ~ in a list is not expanded. Remove it, and give ~ as ROOT."
        if name.startswith(b"/") and os.path.isfile(name):
            return "The names are whole paths, so give / as ROOT."
        label, _, rest = name.partition(b" ")
        if label.isdigit() and self.exists(rest.lstrip()):
            return "Put each label after its name, or a comma between them."
        stem = os.path.splitext(name)[0].lower()
        for other in islice(self.names_in([folder_of(name)]), _LOOKED_AT):
            if stem == os.path.splitext(other)[0].lower() and self.exists(other):
                return f"There is a file {text.show(other)}. Spell the names as the files are."
        for inner in chain([b".."], islice(self.names_in([b""]), _LOOKED_AT)):
            if any(self.exists(inner + b"/" + name + end) for end in _USUAL_ENDS):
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

    def read_order(self, asked: str) -> str:
        return "list" if asked == "auto" else asked

    def profile(self, entries: Entries) -> StorageProfile:
        return profile_storage(self.read, entries, self._neighbours)

    def sweep(self, sweep: Sweep, metrics: Metrics) -> Found:
        places = np.flatnonzero(sweep.wanted & ~sweep.have)
        places = places[self._disk_order(sweep.entries, sweep.order[places], sweep.stop)]
        yield from self._sweep_places(sweep, places, metrics)

    def _sample_order(self, entries: Entries) -> NDArray[np.uint32]:
        every = np.arange(len(entries), dtype=np.uint32)
        return random_runs(every[self._disk_order(entries, every, threading.Event())], 128)

    def _neighbours(self, rows: list[Row], count: int) -> list[bytes]:
        seen, near = {row.name for row in rows}, list[bytes]()
        for folder in dict.fromkeys(folder_of(row.name) for row in rows):
            listed = sorted(islice(self._inodes(folder), 200_000))
            fresh = [name for _, name in listed if name not in seen]
            start = random.SystemRandom().randint(0, max(0, len(fresh) - count))
            if len(near := near + fresh[start : start + count - len(near)]) >= count:
                break
        return near

    def _disk_order(
        self, entries: Entries, indices: NDArray[np.uint32], stop: threading.Event
    ) -> NDArray[np.intp]:
        """The permutation that sorts `indices` by inode. A file that is not found comes first.

        File systems give out inodes and blocks side by side, and a folder's listing has the inode
        numbers, so the order costs no seek to any file.
        """
        folders, wanted = set(), array("q")
        for name in map(entries.name, indices.data):
            folders.add(folder_of(name))
            wanted.append(hash(name))
        hashes, inodes = array("q", [0]), array("Q", [0])
        for folder in takewhile(lambda _: not stop.is_set(), sorted(folders)):
            for inode, name in self._inodes(folder):
                hashes.append(hash(name))
                inodes.append(inode)
        by_hash = np.argsort(hashes)
        found = by_hash[np.searchsorted(hashes, wanted, sorter=by_hash).clip(max=len(hashes) - 1)]
        places = np.where(np.asarray(hashes)[found] == wanted, np.asarray(inodes)[found], 0)
        return np.argsort(places, kind="stable")

    def _inodes(self, folder: bytes) -> Iterator[tuple[int, bytes]]:
        return ((entry.inode(), folder + entry.name) for entry in _listing(self.path(folder)))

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
            data = os.read(descriptor, size := status.st_size)
            while len(data) < size and (more := os.read(descriptor, size - len(data))):
                data += more
        finally:
            os.close(descriptor)
        self._witnesses.setdefault(status.st_dev, path)
        return data

    def _removed(self, name: bytes) -> bytes | None:
        folder = os.path.dirname(path := self.path(name))
        if self._has_listed and not os.path.lexists(path):
            return path
        return folder if folder in self._folders and not os.path.lexists(folder) else None


def _listing(folder: bytes) -> Iterator[os.DirEntry[bytes]]:
    """As much as can be listed."""
    with contextlib.suppress(OSError), os.scandir(folder or b".") as found:
        yield from found


def _is_folder(entry: os.DirEntry[bytes]) -> bool:
    """`is_dir` raises for a link that cannot be followed."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def is_named_as_folder(name: bytes) -> bool:
    return not _HIDDEN.search(name) and b"." not in name.rpartition(b"/")[2]


def missing_folder(link: str, target: bytes) -> ConvertError:
    return ConvertError(
        f"{link} is a link to {text.show(target)}, which is missing, so a folder of images may be "
        "lost. Mend the link, or remove it."
    )
