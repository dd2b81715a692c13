"""A dataset as image files and lists, with the commands that make the same records again."""

import contextlib
import errno
import io
import json
import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from convert import formats, text
from convert.commands import parallel
from convert.dataset.listing import list_entries
from convert.dataset.records import Records
from convert.dataset.source import as_file
from convert.entries import MAX_NAME_BYTES, Entries
from convert.errors import ConvertError, log, silenced
from convert.formats import manifest
from convert.job import Job
from convert.labels import skipped
from convert.labels.classes import class_name, read_classes
from convert.labels.textfile import raw
from convert.output.destination import LocalFolder
from convert.output.workspace import Workspace
from convert.run.source import load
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
_IMAGES = "images"
_NameOf = Callable[[int], bytes]


class _Written(NamedTuple):
    names: dict[int, bytes | None]
    """The names that changed, and None for a record whose name is taken or unusable."""
    kinds: Counter[str]
    """Counts of encoded, gray and colour records, and of misnamed and renamed files."""


def export_dataset(
    records: Records, folder: Path, fix_extensions: bool, workers: int, show_progress: bool
) -> list[str]:
    """Returns the commands that convert the files back. The lists come last, once all is there."""
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise ConvertError(f"{text.show(folder)} already exists. _NameOf a new or empty folder.")
    entries, images = list_entries(records.prepare()), folder / _IMAGES
    with Workspace(images) as workspace, disk.writing(folder):
        workspace.begin(None)  # The draft is new, so no link inside it can lead elsewhere.
        changed, kinds = _write_images(
            records, entries, workspace.draft, fix_extensions, workers, show_progress
        )
        LocalFolder(workspace, overwrite=False).publish()
        commands = _write_lists(records, entries, changed, kinds, folder)
    with contextlib.suppress(ConvertError):
        if cells := ", ".join(map(text.show, records.labels(0).cells)):
            log.warning(f"the lists have only names and labels, and not the columns {cells}.")
    if kinds["misnamed"]:
        log.warning(
            f"{text.count(kinds['misnamed'], 'file')} kept a name whose extension is not that of "
            "the content, so that the keys come back the same. --fix-extensions changes that."
        )
    if renamed := kinds["renamed"]:
        log.warning(f"numbers replace {text.count(renamed, 'name')} that no file could take.")
    return commands


def _write_images(
    records: Records, entries: Entries, images: Path, fix: bool, workers: int, show_progress: bool
) -> tuple[dict[int, bytes], Counter[str]]:
    """Workers write the records whose names are free. The rest follow here, in order."""
    root, firsts = os.fsencode(images) + b"/", _first_of_each_name(entries)

    def read(index: int, kinds: Counter[str]) -> tuple[bytes, bytes]:
        records.labels(index)  # Fails on damaged labels, which `entries` has replaced by 0.
        name, image = entries.name(index), records.image(index)
        content = records.read(index, lambda reader, at: as_file(reader.image(at), compressed=True))
        if image.pixels is None:
            kinds["encoded"] += 1
        else:
            kinds["gray" if image.shape()[0] == 1 else "colour"] += 1
        if (extensions := _extensions(content)) and not name.lower().endswith(extensions):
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
    for index in sorted(names.keys() - changed.keys()):
        name, content = read(index, own := Counter[str]())
        # A list may name a file twice, but annotations cannot.
        if not _create(root, name, content) and (
            entries.boxes or not _has_content(root, name, content)
        ):
            name = _create_numbered(root, index, content)
            own["renamed"], own["misnamed"] = 1, 0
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


def _write_lists(
    records: Records, entries: Entries, changed: dict[int, bytes], kinds: Counter[str], folder: Path
) -> list[str]:
    """Each file has its usual form if that reads back the same, and otherwise an exact one."""

    def name(index: int) -> bytes:
        return changed.get(index) or entries.name(index)

    base, classes = folder.resolve(), None
    flags = _flags(records, entries, kinds)
    if entries.classes:
        titles = map(class_name if entries.boxes else _one_line, entries.classes)
        entries = replace(entries, classes=tuple(titles))
        classes = _write_classes(entries.classes or (), base)
        flags.append(f"--classes={classes}")
    commands = []
    for split, chosen in (records.splits or {"": range(len(entries))}).items():
        stem, suffix = ("annotations", ".json") if entries.boxes else ("list", ".txt")
        listed = base / (f"{stem}-{split}{suffix}" if split else stem + suffix)
        out = base.with_name("-".join(filter(None, (base.name, split, records.info.format.name))))
        with open(listed, "xb") as file:
            file.writelines((_coco if entries.boxes else _lines)(entries, chosen, name))
        job = Job(
            base / _IMAGES, listed, out, classes=classes, multi_label=entries.values is not None
        )
        if chosen and not entries.boxes and not _reads_back(job, entries, chosen, name):
            rows = entries.rows(np.array(chosen, np.uint32), chosen.start)
            table = ((row._replace(name=name(row.number)), "") for row in rows)
            listed.write_bytes(skipped.HEADER + skipped.format_rows(table, entries.labelled))
        words = ["convert", "imageset", *flags, *map(os.fspath, (base / _IMAGES, listed, out))]
        commands += [shlex.join(words)] if chosen else []
    return commands


def _write_classes(names: tuple[str, ...], folder: Path) -> Path:
    # With its number beside it, a name such as "class 1" cannot be taken for something else.
    content = raw("".join(f"{_quoted(name)} {number}\n" for number, name in enumerate(names)))
    path, read = folder / manifest.LABELS, None
    with silenced(), contextlib.suppress(ConvertError):
        read = read_classes(io.BytesIO(content), path.name).names
    if read != names:
        path, content = path.with_suffix(".json"), json.dumps(names).encode()
    with open(path, "xb") as file:
        file.write(content)
    return path


def _reads_back(job: Job, entries: Entries, chosen: range, name: _NameOf) -> bool:
    with silenced(), contextlib.suppress(ConvertError):
        read, own = load(job)[0], slice(chosen.start, chosen.stop)
        if entries.values is not None:
            same = read.values is not None and np.array_equal(read.values, entries.values[own])
        else:
            same = read.labelled == entries.labelled and np.array_equal(
                read.labels, entries.labels[own]
            )
        return same and read.names == b"".join(name(index) + b"\0" for index in chosen)
    return False


def _lines(entries: Entries, chosen: range, name: _NameOf) -> Iterator[bytes]:
    classes, by_name = entries.classes or (), _has_numeric_names(entries)
    for index in chosen:
        if entries.values is not None:
            labels = [_number(value) for value in entries.values[index].tolist()]
        elif entries.labelled:
            labels = [classes[entries.labels[index]] if by_name else str(entries.labels[index])]
        else:
            labels = []
        yield name(index) + " ".join(["", *labels]).encode("utf-8", "surrogateescape") + b"\n"


def _one_line(title: str) -> str:
    """As a conversion would spell it. Only another program's SFrame can have such a name."""
    return " ".join(title.splitlines())


def _quoted(title: str) -> str:
    """--classes would take these ends for a spreadsheet's quotes or separators."""
    return '"' + title.replace('"', '""') + '"' if title.endswith(('"', ",", ";")) else title


def _has_numeric_names(entries: Entries) -> bool:
    """Where a class is called "10", a list's 10 means that class, and not the eleventh."""
    return any(title.lstrip("+-").isdigit() for title in entries.classes or ())


def _coco(entries: Entries, chosen: range, name: _NameOf) -> Iterator[bytes]:
    boxes = entries.boxes
    assert boxes is not None
    document = {
        "categories": [{"id": n, "name": title} for n, title in enumerate(entries.classes or ())],
        "images": [
            {"id": index, "file_name": name(index).decode("utf-8", "surrogateescape")}
            for index in chosen
        ],
        "annotations": [
            {
                "id": box,
                "image_id": index,
                "category_id": int(boxes.labels[box]),
                "bbox": boxes.coordinates[box].tolist(),
            }
            for index in chosen
            for box in range(boxes.offsets[index], boxes.offsets[index + 1])
        ],
    }
    yield json.dumps(document).encode() + b"\n"


def _flags(records: Records, entries: Entries, kinds: Counter[str]) -> list[str]:
    info = records.info
    flags = [f"--to={info.format.name}"]
    present = [kind for kind in ("encoded", "colour", "gray") if kinds[kind]]
    if len(present) > 1:
        log.warning(
            f"the dataset mixes {' and '.join(present)} records, which one conversion cannot "
            "make. The files are exact, but the command will store them all alike."
        )
    if present[0] == "encoded":
        flags.append("--encoded")
    elif info.format.encoded_by_default:
        flags.append("--noencoded")
    flags += ["--gray"] if present == ["gray"] else []
    flags += ["--multi-label"] if entries.values is not None else []
    return flags + formats.get(info.format.name).flags_to_remake(info.manifest)


def _number(value: float) -> str:
    return repr(value).removesuffix(".0")
