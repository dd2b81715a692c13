"""A dataset as image files and a list, from which the same records can be made again."""

import errno
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from convert import text
from convert.commands import export_lists as lists
from convert.commands import parallel
from convert.dataset.records import Records
from convert.dataset.source import as_file, list_entries
from convert.entries import MAX_NAME_BYTES, Entries
from convert.errors import ConvertError, log
from convert.output.destination import LocalFolder
from convert.output.workspace import Workspace
from convert.system import disk

# Names that would lead out of the folder, name no file, or not survive a line of a list.
_UNFIT = re.compile(rb'(^|/)\.\.(/|$)|(^|/)\.?$|[\x00-\x1f]|^[ "]|^\xef\xbb\xbf|[ ,;]$')
_MOST_ATTEMPTS = 200
_NAME_FAULTS = (errno.EEXIST, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ)
_EXTENSIONS = {
    rb"\xff\xd8": (b".jpg", b".jpeg", b".jpe", b".jfif"),
    rb"\x89PNG": (b".png",),
    rb"BM": (b".bmp",),
    rb"II\*|MM\0\*": (b".tif", b".tiff"),
    rb"RIFF": (b".webp",),
    rb"GIF8": (b".gif",),
    rb"P[1-6]": (b".pnm", b".ppm", b".pgm", b".pbm"),
}


class _Written(NamedTuple):
    names: dict[int, bytes | None]
    """Those that changed, or None for a record that must wait for the others."""
    kinds: Counter[str]


def export_dataset(
    records: Records, folder: Path, fix_extensions: bool, workers: int, show_progress: bool
) -> list[str]:
    """Returns the commands that convert the files back. The lists come last, once all is there."""
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise ConvertError(f"{text.show(folder)} already exists. Name a new or empty folder.")
    entries, images = list_entries(records.prepare()), folder / lists.IMAGES
    with Workspace(images) as workspace, disk.writing(folder):
        workspace.begin(None)  # The draft is new, so no link inside it can lead elsewhere.
        changed, kinds = _write_images(
            records, entries, workspace.draft, fix_extensions, workers, show_progress
        )
        LocalFolder(workspace, overwrite=False).publish()
        commands = lists.write(records, entries, changed, kinds, folder)
    if kinds["misnamed"]:
        log.warning(
            f"{text.count(kinds['misnamed'], 'file')} kept a name whose extension is not that of "
            "the content, so that the keys come back the same. --fix-extensions changes that."
        )
    if renamed := kinds["renamed"]:
        log.warning(f"{text.count(renamed, 'name')} could not be a file's, and became a number.")
    return commands


def _write_images(
    records: Records, entries: Entries, images: Path, fix: bool, workers: int, show_progress: bool
) -> tuple[dict[int, bytes], Counter[str]]:
    root, firsts = os.fsencode(images) + b"/", _first_of_each_name(entries)

    def load(index: int, kinds: Counter[str]) -> tuple[bytes, bytes]:
        records.labels(index)  # If these are damaged, its entry has none that is true.
        name, image = entries.name(index), records.image(index)
        content = records.read(index, lambda part, at: as_file(part.image(at), compressed=True))
        kind = "encoded" if image.pixels is None else "gray" if image.shape()[0] == 1 else "colour"
        kinds[kind] += 1
        if (endings := _endings(content)) and not name.lower().endswith(endings):
            name += endings[0] if fix else b""
            kinds["misnamed"] += not fix
        return name, content

    def work(piece: Iterator[int]) -> _Written:
        written = _Written({}, Counter())
        for index in piece:
            if not firsts[index]:
                written.names[index] = None
                continue
            name, content = load(index, kinds := Counter[str]())
            if _create(root, name, content):
                written.kinds.update(kinds)
                written.names.update({index: name} if name != entries.name(index) else {})
            else:
                written.names[index] = None
        return written

    names: dict[int, bytes | None] = {}
    kinds, size = Counter[str](), 8 * records.info.size()  # Encoding is slower than reading.
    for written in parallel.over_records(records, work, len(entries), size, workers, show_progress):
        names |= written.names
        kinds += written.kinds
    changed = {index: name for index, name in names.items() if name is not None}
    for index in sorted(names.keys() - changed.keys()):
        name, content = load(index, own := Counter[str]())
        # A list may name a file twice, but annotations cannot.
        if not _create(root, name, content) and (entries.boxes or not _holds(root, name, content)):
            name = _create_numbered(root, index, content)
            own.update(renamed=1, misnamed=-own["misnamed"])
        changed[index] = name
        kinds += own
    return changed, kinds


def _first_of_each_name(entries: Entries) -> NDArray[np.bool_]:
    """The first record with a name gets it, whichever worker is the quickest."""
    paths = (os.path.normpath(b"./" + entries.name(i)).lower() for i in range(len(entries)))
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, paths), np.uint64, len(entries))
    firsts = np.zeros(len(entries), np.bool_)
    firsts[np.unique(hashes, return_index=True)[1]] = True
    return firsts


def _endings(content: bytes) -> tuple[bytes, ...]:
    return next((ends for start, ends in _EXTENSIONS.items() if re.match(start, content)), ())


def _create(root: bytes, name: bytes, content: bytes) -> bool:
    """False if the name is taken, or is none that a file here can have."""
    if _UNFIT.search(name) or len(name) > MAX_NAME_BYTES:
        return False
    with disk.writing(Path(os.fsdecode(root))):
        try:
            if not os.path.isdir(parent := os.path.dirname(root + name)):
                os.makedirs(parent, exist_ok=True)
            with open(root + name, "xb") as file:
                file.write(content)
        except OSError as error:
            if error.errno in _NAME_FAULTS:
                return False
            raise
    return True


def _holds(root: bytes, name: bytes, content: bytes) -> bool:
    path = Path(os.fsdecode(root + name))
    return not _UNFIT.search(name) and os.path.isfile(path) and path.read_bytes() == content


def _create_numbered(root: bytes, index: int, content: bytes) -> bytes:
    extension = (*_endings(content), b"")[0]
    for attempt in range(_MOST_ATTEMPTS):
        if _create(root, name := b"%08d%b%b" % (index, b"_" * attempt, extension), content):
            return name
    raise ConvertError(f"cannot write {text.show(root)}: no name for record {index:,} is free.")
