"""The order in which files lie on their disk.

File systems give out inodes and blocks side by side, and a folder's listing has the inode numbers,
so the order costs no seek to any file.
"""

import contextlib
import os
import posixpath
from array import array
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from convert.entries import Entries
from convert.storage.folder import Folder


def disk_order(
    files: Folder,
    entries: Entries,
    indices: NDArray[np.uint32],
    stopped: Callable[[], bool] = lambda: False,
) -> NDArray[np.intp]:
    """The permutation that sorts `indices` by place. A file that is not found comes first."""
    folders: dict[bytes, None] = {}
    wanted = array("q")
    for index in indices.data:
        name = entries.name(index)
        folders[name[: name.rfind(b"/") + 1]] = None
        wanted.append(hash(name))
    hashes, inodes = array("q", [0]), array("Q", [0])
    for folder in sorted(folders):
        for name, inode in listing(files, folder):
            hashes.append(hash(name))
            inodes.append(inode)
        if stopped():
            break
    by_hash = np.argsort(hashes)
    found = by_hash[np.searchsorted(hashes, wanted, sorter=by_hash).clip(max=len(hashes) - 1)]
    places = np.where(np.asarray(hashes)[found] == wanted, np.asarray(inodes)[found], 0)
    return np.argsort(places, kind="stable")


def listing(files: Folder, folder: bytes) -> Iterator[tuple[bytes, int]]:
    """The names in a folder, given with its last slash, and their inode numbers."""
    with contextlib.suppress(OSError), os.scandir(files.path(folder) or b".") as found:
        for entry in found:
            yield posixpath.join(folder, entry.name), entry.inode()
