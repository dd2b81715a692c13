"""A dataset as image files and lists, with the commands that make the same records again."""

import errno
import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import xxhash
from numpy.typing import NDArray

from convert import formats, text
from convert.columns import BoxColumn
from convert.commands import parallel
from convert.commands.export_lists import IMAGES, write_lists
from convert.dataset.listing import list_entries, list_records
from convert.dataset.records import Records
from convert.decode.filetypes import jpeg
from convert.entries import MAX_NAME_BYTES, Entries
from convert.errors import ConvertError, log
from convert.formats import cells
from convert.formats.image_files import ImageFileFormat
from convert.names import plain_name
from convert.output.destination import LocalFolder
from convert.output.workspace import Workspace
from convert.picture import Content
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


class _Written(NamedTuple):
    names: dict[int, bytes | None]
    """The names that changed, and None for a record whose name is taken or unusable."""
    kinds: Counter[str]
    """Counts of encoded, gray and colour records, of extensions, and of what gets a warning."""


def export_dataset(
    records: Records, folder: Path, fix_extensions: bool, workers: int, show_progress: bool
) -> list[str]:
    """Returns the commands that convert the files back. The lists come last, once all is there."""
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise ConvertError(f"{text.show(folder)} already exists. Name a new or empty folder.")
    kept, left_out = _columns(records.prepare())
    entries = list_entries(records, kept)
    with Workspace(folder / IMAGES) as workspace, disk.writing(folder):
        workspace.begin(None)  # The draft is new, so no link inside it can lead elsewhere.
        changed, kinds = _write_images(
            records, entries, workspace.draft, fix_extensions, workers, show_progress
        )
        LocalFolder(workspace, overwrite=False).publish()
        to, flags = records.info.format.name, _flags(records, kinds)
        listed = _with_names(entries, changed)
        commands = write_lists(listed, _splits(records), folder.resolve(), to, flags)
    if left_out:
        log.warning(f"the lists lack the columns {', '.join(map(text.show, left_out))}.")
    if kinds["misnamed"]:
        log.warning(
            f"{text.count(kinds['misnamed'], 'file')} kept a name whose extension is not that of "
            "the content, so that the keys come back the same. --fix-extensions changes that."
        )
    if sideways := kinds["sideways"]:
        log.warning(
            f"the command will encode {text.count(sideways, 'file')} again, to apply an EXIF "
            "rotation. The files are exact."
        )
    if renamed := kinds["renamed"]:
        log.warning(f"numbers replace {text.count(renamed, 'name')} that no file could take.")
    return commands


def _columns(records: Records) -> tuple[list[str], list[str]]:
    """Those that a conversion can store again, and the others of another program's dataset."""
    if records.info.manifest:
        return list(records.scalars), []
    found, info = list_records(records).examples, records.info
    if images := [text.show(title) for title, cell in found.items() if cells.is_image(cell)]:
        first = text.show(records.image_column)
        raise ConvertError(
            f"{text.show(info.path)} has more images in {', '.join(images)}, and a line of a list "
            f"names one. To export only those in {first}, first run convert imageset on it with "
            f"--to {info.format.name} --image-column {shlex.quote(first)}."
        )
    own = formats.get(info.format.name).own_columns
    kept = [t for t, cell in found.items() if isinstance(cell, str | int | float) and t not in own]
    return kept, [title for title in found if title not in kept]


def _write_images(
    records: Records, entries: Entries, images: Path, fix: bool, workers: int, show_progress: bool
) -> tuple[dict[int, bytes], Counter[str]]:
    """Workers write the records whose names are free. The rest follow here, in order."""
    root = os.fsencode(images) + b"/"
    # The first record with a name gets it, whichever worker is the quickest.
    firsts = _firsts(entries, lambda name: plain_name(name).lower())

    def read(index: int, kinds: Counter[str]) -> tuple[bytes, bytes]:
        records.labels(index)  # Fails on damaged labels, which `entries` has replaced by 0.
        name, image = entries.name(index), records.image(index)
        content = records.read(index, lambda reader, at: _as_file(reader.image(at).content()))
        if image.pixels is None:
            kinds["encoded"] += 1
        else:
            kinds["gray" if image.shape()[0] == 1 else "colour"] += 1
        kinds["sideways"] += content.startswith(jpeg.START) and jpeg.orientation(content) > 1
        if extensions := _extensions(content):
            kinds[extensions[0].decode()] += 1
        if extensions and not name.lower().endswith(extensions):
            if fix:
                name += extensions[0]
            else:
                kinds["misnamed"] += 1
        return name, content

    def work(piece: Iterator[int]) -> _Written:
        written = _Written({}, Counter())
        for index in piece:
            if not firsts[index]:
                written.names[index] = None
                continue
            name, content = read(index, kinds := Counter[str]())
            if _create(root, name, content):
                written.kinds.update(kinds)
                if name != entries.name(index):
                    written.names[index] = name
            else:
                written.names[index] = None
        return written

    names: dict[int, bytes | None] = {}
    kinds, size = Counter[str](), 8 * records.info.size()  # Encoding is slower than reading.
    for written in parallel.over_records(records, work, len(entries), size, workers, show_progress):
        names |= written.names
        kinds += written.kinds
    changed = {index: name for index, name in names.items() if name is not None}
    distinct = _firsts(entries, plain_name) if isinstance(entries.label, BoxColumn) else None
    for index in sorted(names.keys() - changed.keys()):
        name, content = read(index, own := Counter[str]())
        if distinct is None:
            keeps_name = _create(root, name, content) or _has_content(root, name, content)
        else:  # A list may name a file twice, but annotations cannot, in any spelling.
            keeps_name = bool(distinct[index]) and _create(root, name, content)
        if not keeps_name:
            name = _create_numbered(root, index, content)
            own["renamed"], own["misnamed"] = 1, 0
        changed[index] = name
        kinds += own
    return changed, kinds


def _as_file(content: Content) -> bytes:
    if isinstance(content, bytes):
        return content
    encoded, file = cv2.imencode(".png", content)
    if not encoded:
        raise ValueError(
            f"its {content.shape[1]}x{content.shape[0]} pixels cannot be encoded as PNG"
        )
    return file.tobytes()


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


def _with_names(entries: Entries, changed: dict[int, bytes]) -> Entries:
    if not changed:
        return entries
    names = (changed.get(index) or entries.name(index) for index in range(len(entries)))
    return entries.with_names(b"".join(name + b"\0" for name in names))


def _splits(records: Records) -> dict[str, range]:
    """One list for all, unless the splits hold each record exactly once."""
    ranges = sorted(records.splits.values(), key=lambda own: (own.start, own.stop))
    starts, stops = [own.start for own in ranges], [own.stop for own in ranges]
    is_whole = ranges and [*starts, len(records)] == [0, *stops]
    return records.splits if is_whole else {"": range(len(records))}


def _flags(records: Records, kinds: Counter[str]) -> list[str]:
    """Those with which the files become the same images again."""
    info, flags = records.info, []
    output = formats.get(info.format.name)
    present = [kind for kind in ("encoded", "colour", "gray") if kinds[kind]]
    types = [kind for kind, _ in kinds.most_common() if kind.startswith(".")]
    if len(present) > 1:
        _warn_of_mix(present)
    if present[0] == "encoded":
        flags.append("--encoded")
    elif info.format.encoded_by_default:
        flags.append("--noencoded")
    is_gray = present == ["gray"]
    if isinstance(output, ImageFileFormat):  # It declares its channels.
        is_gray = bool(info.manifest and (info.manifest.settings or {}).get("gray"))
        if output.needs_one_type:
            flags.append(f"--encode-type={'jpg' if types[:1] == ['.jpg'] else 'png'}")
            if len(types) > 1:
                _warn_of_mix(types)
    flags += ["--gray"] if is_gray else []
    if info.format.conventions.shuffle:
        flags.append("--noshuffle")
    if present[0] == "encoded":  # The files stay as they are.
        flags += ["--keep-metadata", "--background=none"]
    return flags + output.flags_to_remake(info.manifest)


def _warn_of_mix(kinds: list[str]) -> None:
    log.warning(
        f"the dataset mixes {' and '.join(kinds)} records, which one conversion cannot make. "
        "The files are exact, but the command will store them all alike."
    )
