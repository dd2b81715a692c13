"""An exported dataset's lists, and the commands that convert them back.

Each list is read back as the command would read it. It has its usual form if that gives the same
entries, and otherwise a more exact one.
"""

import contextlib
import io
import itertools
import json
import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convert import text
from convert.column import Column
from convert.entries import Entries, Row
from convert.errors import ConvertError, log, silenced
from convert.formats import manifest
from convert.formats.image_files import unique_names
from convert.job import Job
from convert.labels import skipped
from convert.labels.classes import class_name, read_classes
from convert.labels.textfile import raw
from convert.options import flag
from convert.run.source import load

IMAGES = "images"
_IMAGE_ID = "image_id"
_EDGES = ("left", "top", "box_width", "box_height")
_ROWS_AT_ONCE = 1 << 14


class _Form(NamedTuple):
    """One way to list the entries."""

    name: str
    content: Iterable[bytes]
    options: dict[str, Any]
    """The fields of a Job that it is read with."""


def write_lists(
    entries: Entries, splits: dict[str, range], folder: Path, to: str, flags: Sequence[str]
) -> list[str]:
    """Returns a command for each split that has records."""
    shared: dict[str, Any] = {"to": to}
    if names := entries.classes:
        if (
            entries.boxes
        ):  # Annotations have only the names, in the spelling that is read from them.
            entries = replace(
                entries, classes=(names := tuple(unique_names([*map(class_name, names)])))
            )
        shared["classes"] = _write_classes(names, folder)
    commands = []
    for split, chosen in splits.items():
        own = entries
        if len(chosen) < len(entries):
            own = entries.take(np.arange(chosen.start, chosen.stop, dtype=np.uint32))
        out = _free_path(folder.with_name("-".join(filter(None, (folder.name, split, to)))))
        for form in _forms(own, f"-{split}" if split else ""):
            with open(listed := folder / form.name, "wb") as file:
                file.writelines(form.content)
            options = shared | form.options
            if not chosen or _reads_back(Job(folder / IMAGES, listed, out, **options), own):
                break
        else:
            log.warning(f"{text.show(listed)} is exact, but its command will read it differently.")
        paths = map(os.fspath, (folder / IMAGES, listed, out))
        words = ["convert", "imageset", *itertools.starmap(_word, options.items()), *flags, *paths]
        commands += [shlex.join(words)] if chosen else []
    return commands


def _free_path(path: Path) -> Path:
    """The usual name may be that of the very dataset that is exported."""
    others = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], others) if not os.path.lexists(each))


def _word(option: str, value: Any) -> str:
    if value is True:
        return flag(option)
    return f"{flag(option)}={','.join(value) if isinstance(value, list) else value}"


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


def _quoted(title: str) -> str:
    """--classes would take these ends for a spreadsheet's quotes or separators."""
    return '"' + title.replace('"', '""') + '"' if title.endswith(('"', ",", ";")) else title


def _forms(entries: Entries, ending: str) -> Iterator[_Form]:
    """The usual one first. A list or COCO's file is written even if it lacks some columns."""
    options = {} if entries.values is None else {"multi_label": True}
    if entries.boxes:
        yield _Form(f"annotations{ending}.json", _coco(entries), {})
    else:
        yield _Form(f"list{ending}.txt", _lines(entries), options)
    if entries.boxes or entries.columns:
        yield _table(entries, f"metadata{ending}.jsonl")
    else:
        table = skipped.format_rows(((row, "") for row in _rows(entries)), entries.labelled)
        yield _Form(f"list{ending}.txt", [skipped.HEADER, table], options)


def _rows(entries: Entries) -> Iterator[Row]:
    for start in range(0, len(entries), _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, len(entries))
        yield from entries.rows(np.arange(start, stop, dtype=np.uint32), start)


def _name(row: Row) -> str:
    return row.name.decode("utf-8", "surrogateescape")


def _has_numeric_names(entries: Entries) -> bool:
    """Where a class is called "10", a list's 10 means that class, and not the eleventh."""
    return any(title.lstrip("+-").isdigit() for title in entries.classes or ())


def _label(row: Row, names: Sequence[str] | None) -> int | str:
    return names[row.label] if names and row.label >= 0 else row.label


def _lines(entries: Entries) -> Iterator[bytes]:
    names = entries.classes if _has_numeric_names(entries) else None
    for row in _rows(entries):
        labels = [repr(value).removesuffix(".0") for value in row.values]
        if entries.labelled and not labels:
            labels = [str(_label(row, names))]
        yield raw(" ".join([_name(row), *labels]) + "\n")


def _coco(entries: Entries) -> Iterator[bytes]:
    """An image that had no id gets its name for one, so that it gains none on the way back."""
    numbers = {name: number for number, name in enumerate(entries.classes or ())}
    ids = entries.columns.get(_IMAGE_ID)
    cells = ids.cells(np.arange(len(ids), dtype=np.uint32)) if ids else []
    has_ids = len(set(cells) - {None}) == len(entries)
    images, boxes = [], list[dict[str, Any]]()
    for row in _rows(entries):
        identity = cells[row.number] if has_ids else _name(row)
        images.append({"id": identity, "file_name": _name(row)})
        for label, *edges in row.annotation.rects if row.annotation else ():
            box = {"image_id": identity, "category_id": numbers[label], "bbox": edges}
            boxes.append({"id": len(boxes), **box})
    categories = [{"id": number, "name": name} for name, number in numbers.items()]
    document = {"categories": categories, "images": images, "annotations": boxes}
    yield json.dumps(document).encode() + b"\n"


def _table(entries: Entries, name: str) -> _Form:
    """JSON Lines, which keeps each cell's type. The kept columns come first."""
    titles = list(entries.columns)
    taken = {title.lower() for title in titles}
    image, label, *edges = (_free_title(each, taken) for each in ("file_name", "label", *_EDGES))
    options: dict[str, Any] = {"image_column": image}
    if titles:  # The command line would split a title at its comma.
        options["keep"] = [
            str(n) if "," in t or t != t.strip() else t for n, t in enumerate(titles, 1)
        ]
    if entries.labelled:
        options["label_column"] = label
    if entries.boxes:
        options |= {"box_columns": edges, "box_format": "xywh"}
    names, values = entries.classes if _has_numeric_names(entries) else None, entries.values
    as_tags = bool(names and values is not None and values.shape[1] == len(names))
    if values is not None:
        options |= {"tags": ","} if as_tags else {"multi_label": True}

    def labels_of(row: Row) -> list[dict[str, Any]]:
        if row.annotation:
            boxes = row.annotation.rects or [[None] * 5]
            return [dict(zip((label, *edges), box, strict=True)) for box in boxes]
        if as_tags:
            return [{label: list(itertools.compress(names or (), row.values))}]
        return [{label: row.values or _label(row, names)} if entries.labelled else {}]

    def lines() -> Iterator[bytes]:
        for row in _rows(entries):
            cells = dict(zip(titles, row.cells, strict=True)) | {image: _name(row)}
            yield from (json.dumps(cells | each).encode() + b"\n" for each in labels_of(row))

    return _Form(name, lines(), options)


def _free_title(title: str, taken: set[str]) -> str:
    while title in taken:
        title += "_"
    return title


def _reads_back(job: Job, entries: Entries) -> bool:
    with silenced(), contextlib.suppress(ConvertError):
        read = load(job)[0]
        same_outline = read.names == entries.names and read.labelled == entries.labelled
        return same_outline and _same_labels(read, entries) and _same_columns(read, entries)
    return False


def _same_labels(read: Entries, entries: Entries) -> bool:
    if entries.boxes:
        return read.boxes is not None and np.array_equal(read.boxes.labels, entries.boxes.labels)
    if entries.values is not None:
        return read.values is not None and np.array_equal(read.values, entries.values)
    return np.array_equal(read.labels, entries.labels)


def _same_columns(read: Entries, entries: Entries) -> bool:
    def content(columns: Iterable[Column]) -> list[tuple[object, ...]]:
        return [(c.texts, c.offsets.data, c.missing.data) for c in columns]

    same_titles = list(read.columns) == list(entries.columns)
    return same_titles and content(read.columns.values()) == content(entries.columns.values())
