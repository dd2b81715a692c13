"""The lists that go with exported images, and the commands that convert them back."""

import contextlib
import io
import json
import os
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from convert import formats
from convert.dataset.records import Records
from convert.entries import Entries
from convert.errors import ConvertError, log
from convert.formats import manifest
from convert.job import Job
from convert.labels import skipped
from convert.labels.class_file import read_classes
from convert.labels.classes import class_name
from convert.labels.textfile import raw
from convert.run.source import load

IMAGES = "images"
Name = Callable[[int], bytes]


def write(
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
            base / IMAGES, listed, out, classes=classes, multi_label=entries.values is not None
        )
        if chosen and not entries.boxes and not _reads_back(job, entries, chosen, name):
            rows = entries.rows(np.array(chosen, np.uint32), chosen.start)
            table = ((row._replace(name=name(row.number)), "") for row in rows)
            listed.write_bytes(skipped.HEADER + skipped.format_rows(table, entries.labelled))
        words = ["convert", "imageset", *flags, *map(os.fspath, (base / IMAGES, listed, out))]
        commands += [shlex.join(words)] if chosen else []
    return commands


def _write_classes(names: tuple[str, ...], folder: Path) -> Path:
    # With its number beside it, a name such as "class 1" cannot be taken for something else.
    content = raw("".join(f"{_quoted(name)} {number}\n" for number, name in enumerate(names)))
    path, read = folder / manifest.LABELS, None
    with _on_trial():
        read = read_classes(io.BytesIO(content), path.name).names
    if read != names:
        path, content = path.with_suffix(".json"), json.dumps(names).encode()
    with open(path, "xb") as file:
        file.write(content)
    return path


def _reads_back(job: Job, entries: Entries, chosen: range, name: Name) -> bool:
    with _on_trial():
        read, own = load(job)[0], slice(chosen.start, chosen.stop)
        if entries.values is not None:
            same = read.values is not None and np.array_equal(read.values, entries.values[own])
        else:
            same = read.labelled == entries.labelled and np.array_equal(
                read.labels, entries.labels[own]
            )
        return same and read.names == b"".join(name(index) + b"\0" for index in chosen)
    return False


@contextlib.contextmanager
def _on_trial() -> Iterator[None]:
    """The readers' warnings and errors are then only an answer to us."""
    log.disabled, before = True, log.disabled
    try:
        with contextlib.suppress(ConvertError):
            yield
    finally:
        log.disabled = before


def _lines(entries: Entries, chosen: range, name: Name) -> Iterator[bytes]:
    classes, by_name = entries.classes or (), _has_numerals(entries)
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


def _has_numerals(entries: Entries) -> bool:
    """Where a class is called "10", a list's 10 means that class, and not the eleventh."""
    return any(title.lstrip("+-").isdigit() for title in entries.classes or ())


def _coco(entries: Entries, chosen: range, name: Name) -> Iterator[bytes]:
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
