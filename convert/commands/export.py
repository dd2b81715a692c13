"""A dataset as image files and lists, with the commands that make the same records again."""

import errno
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import xxhash
from numpy.typing import NDArray

from convert import formats, text
from convert.columns import BoxColumn
from convert.commands import parallel
from convert.commands.export_lists import IMAGES, write_lists
from convert.dataset.listing import list_records
from convert.dataset.records import Records
from convert.decode.filetypes import jpeg
from convert.entries import MAX_NAME_BYTES, NO_LABEL, Entries
from convert.errors import ConvertError, log
from convert.fields import Bytes, Pair, free_name
from convert.formats.base import Reader
from convert.names import plain_name
from convert.output.local_folder import LocalFolder
from convert.output.workspace import Workspace
from convert.system import disk

# Names that would lead out of the folder, name no file, or not survive a line of a list.
_UNUSABLE_NAME = re.compile(rb'(^|/)\.\.(/|$)|(^|/)\.?$|[\x00-\x1f]|^[ "]|^\xef\xbb\xbf|[ ,;]$')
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
_Changes = dict[int, bytes | None]
"""The new names of some records. None for one that is still to be written."""
_WARNINGS = {
    "misnamed": "{} kept a name with the wrong extension, for the same keys. See --fix-extensions.",
    "sideways": "the command will encode {} again, to apply an EXIF rotation. The files are exact.",
    "renamed": "{} got a number in place of a name that no file could take.",
}


def export_dataset(
    records: Records, folder: Path, fix_extensions: bool, workers: int, show_progress: bool
) -> list[str]:
    """Returns the commands that convert the files back. The lists come last, once all is there."""
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise ConvertError(f"{text.show(folder)} already exists. Name a new or empty folder.")
    reserved = () if records.info.manifest else formats.get(records.info.format.name).own_columns
    entries, left_out = list_records(
        records.prepare(), lambda t: t == "objects" or t not in reserved
    )
    if entries.faults:
        advice = "Convert the dataset first, which skips such records"
        raise records.fault(int(entries.faults.mask.argmax()), f"{NO_LABEL}. {advice}")
    with Workspace(images := LocalFolder(folder / IMAGES)) as workspace, disk.writing(folder):
        workspace.begin(None)  # The draft is new, so no link inside it can lead elsewhere.
        writer = _ImageWriter(records, entries, os.fsencode(workspace.draft) + b"/", fix_extensions)
        listed, kinds = writer.write_all(workers, show_progress)
        images.publish()
        listed = _with_attached(records, listed, folder, workers, show_progress)
        to, flags = records.info.format.name, _flags(records, entries, kinds)
        commands = write_lists(listed, records.splits, folder.resolve(), to, flags)
    if left_out:
        log.warning(f"the lists lack the columns {', '.join(map(text.show, left_out))}.")
    if binary := [title for title, own in entries.others.items() if isinstance(own.field, Bytes)]:
        log.warning(f"the command will not read {', '.join(map(text.show, binary))} as bytes.")
    for trait, warning in _WARNINGS.items():
        if kinds[trait]:
            log.warning(warning.format(text.count(kinds[trait], "file")))
    return commands


def _with_attached(
    records: Records, entries: Entries, folder: Path, workers: int, show_progress: bool
) -> Entries:
    """Each field's files go in a folder of its name, with the stems of their images."""
    attached = {}
    for title, column in entries.attached.items():
        own = free_name(re.sub(r"\W", "_", title), os.listdir(folder))
        (folder / own).mkdir()
        source = column.files.name(0).rpartition(b".")[0].decode()
        write = partial(_write_attached, records, entries, source, os.fsencode(folder / own) + b"/")
        names: dict[int, bytes] = {}
        for part in parallel.over_records(records, write, workers, show_progress):
            names |= part
        top = os.fsencode(f"../{own}/")
        paths = (top + names[at] if at in names else b"" for at in range(len(entries)))
        files = column.files.with_names(b"".join(path + b"\0" for path in paths))
        attached[title] = replace(column, files=files)
    return replace(entries, attached=attached, folds=None, keys=None)


def _write_attached(
    records: Records, entries: Entries, title: str, root: bytes, piece: Iterator[int]
) -> dict[int, bytes]:
    """In a worker. Returns the names that the files get."""
    names = {}
    for index in piece:
        if (content := records.attachment(index, title)) is not None:
            stem = os.path.splitext(entries.name(index))[0].lstrip(b"/")
            name = stem + (*_extensions(content), b".bin")[0]
            is_free = _create(root, name, content)
            names[index] = name if is_free else _create_numbered(root, index, content)
    return names


class _ImageWriter:
    """Writes each record under its own name, or under its number if that name cannot be had."""

    def __init__(self, records: Records, entries: Entries, root: bytes, fix: bool) -> None:
        self._records, self._entries, self._root, self._fix = records, entries, root, fix
        # The first record with a name gets it, whichever worker is the quickest.
        self._firsts = _firsts(entries, lambda name: plain_name(name).lower())

    def write_all(self, workers: int, show_progress: bool) -> tuple[Entries, Counter[str]]:
        """The entries under their files' names, and a count of each trait that `_read` gives."""
        entries, root = self._entries, self._root
        changed, kinds = _Changes(), Counter[str]()
        parts = parallel.over_records(self._records, self._write_free, workers, show_progress)
        for new_names, counts in parts:
            changed |= new_names
            kinds += counts
        distinct = _firsts(entries, plain_name) if isinstance(entries.label, BoxColumn) else None
        for index in [index for index, name in changed.items() if name is None]:
            name, content, traits = self._read(index)
            if distinct is None:
                keeps_name = _create(root, name, content) or _has_content(root, name, content)
            else:  # A list may name a file twice, but annotations cannot, in any spelling.
                keeps_name = bool(distinct[index]) and _create(root, name, content)
            changed[index] = name if keeps_name else _create_numbered(root, index, content)
            kinds.update(traits if keeps_name else traits - {"misnamed"} | {"renamed"})
        if changed:
            names = (changed.get(index) or entries.name(index) for index in range(len(entries)))
            entries = entries.with_names(b"".join(name + b"\0" for name in names))
        return entries, kinds

    def _write_free(self, piece: Iterator[int]) -> tuple[_Changes, Counter[str]]:
        """In a worker: the records whose names are free."""
        changed, kinds = _Changes(), Counter[str]()
        for index in piece:
            changed[index] = None
            if self._firsts[index]:
                name, content, traits = self._read(index)
                if _create(self._root, name, content):
                    kinds.update(traits)
                    changed[index] = name
        return {at: name for at, name in changed.items() if name != self._entries.name(at)}, kinds

    def _read(self, index: int) -> tuple[bytes, bytes, set[str]]:
        """The file's name and content, and its traits: how it was stored, its type, its faults."""
        self._records.labels(index)  # Raises for damage, where its entry has a stand-in label.
        content, stored_as = self._records.read(index, _as_file)
        name, traits, extensions = self._entries.name(index), {stored_as}, _extensions(content)
        if content.startswith(jpeg.START) and jpeg.orientation(content) > 1:
            traits.add("sideways")
        if extensions:
            traits.add(extensions[0].decode())
        if extensions and not name.lower().endswith(extensions):
            if self._fix:
                name += extensions[0]
            else:
                traits.add("misnamed")
        return name, content, traits


def _as_file(reader: Reader, index: int) -> tuple[bytes, str]:
    if isinstance(content := reader.image(index).content(), bytes):
        return content, "encoded"
    is_encoded, file = cv2.imencode(".png", content)
    if not is_encoded:
        raise ValueError("its pixels cannot be encoded as PNG")
    return file.tobytes(), "gray" if content.shape[2] == 1 else "colour"


def _firsts(entries: Entries, spelling: Callable[[bytes], bytes]) -> NDArray[np.bool_]:
    """Whether each entry is the first with its name, in this spelling."""
    paths = (spelling(entries.name(index)) for index in range(len(entries)))
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, paths), np.uint64, len(entries))
    firsts = np.zeros(len(entries), np.bool_)
    firsts[np.unique(hashes, return_index=True)[1]] = True
    return firsts


def _extensions(content: bytes) -> tuple[bytes, ...]:
    return next((ends for start, ends in _EXTENSIONS.items() if re.match(start, content)), ())


def _create(root: bytes, name: bytes, content: bytes) -> bool:
    """False if the name is taken, or is not a valid file name here."""
    if _UNUSABLE_NAME.search(name) or len(name) > MAX_NAME_BYTES:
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


def _has_content(root: bytes, name: bytes, content: bytes) -> bool:
    path = Path(os.fsdecode(root + name))
    return not _UNUSABLE_NAME.search(name) and os.path.isfile(path) and path.read_bytes() == content


def _create_numbered(root: bytes, index: int, content: bytes) -> bytes:
    extension = (*_extensions(content), b"")[0]
    for attempt in range(_MOST_ATTEMPTS):
        if _create(root, name := b"%08d%b%b" % (index, b"_" * attempt, extension), content):
            return name
    raise ConvertError(f"cannot write {text.show(root)}: no name for record {index:,} is free.")


def _flags(records: Records, entries: Entries, kinds: Counter[str]) -> list[str]:
    """The flags with which the files become the same images again."""
    info, output = records.info, formats.get(records.info.format.name)
    stored = [kind for kind in ("encoded", "colour", "gray") if kinds[kind]]
    types = [kind for kind, _ in kinds.most_common() if kind.startswith(".")]
    for mixed in (stored, types if output.needs_one_type else []):
        if len(mixed) > 1:
            log.warning(
                f"the dataset mixes {' and '.join(mixed)} records, which one conversion cannot "
                "make. The files are exact, but the command will store them all alike."
            )
    settings = (info.manifest and info.manifest.settings) or {}
    are_files, file_type = stored[0] == "encoded", "jpg" if types[:1] == [".jpg"] else "png"
    has_pairs = any(isinstance(own.field, Pair) for own in entries.attached.values())
    needed = {
        "--encoded": are_files,
        "--noencoded": not are_files and info.format.encoded_by_default,
        f"--encode-type={file_type}": output.needs_one_type and not has_pairs,
        "--gray": stored == ["gray"] if info.format.holds_pixels else settings.get("gray"),
        "--noshuffle": output.defaults(entries)["shuffle"],
        "--keep-metadata": are_files,  # With the next, the files stay as they are.
        "--background=none": are_files,
    }
    return [flag for flag in needed if needed[flag]] + output.flags_to_remake(info.manifest)
