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
from typing import Any

import numpy as np

from convert import text
from convert.catalog import FORMATS
from convert.cell_types import as_strict_json
from convert.columns import BoxColumn, ClassColumn
from convert.entries import Entries, Row
from convert.errors import ConvertError, log, silenced
from convert.fields import MASK, Boxes, Class, Image, Label, Mask, Vector, free_name
from convert.formats import manifest
from convert.formats.record import to_objects
from convert.job import Job
from convert.labels.classes import class_name, read_classes
from convert.labels.lists import skipped
from convert.labels.textfile import as_name, raw
from convert.options import PAIRS, as_flags, flag
from convert.run.source import load
from convert.text import unique_names

IMAGES = "images"
_IMAGE_ID = "image_id"
_ROWS_AT_ONCE = 1 << 10
_Form = tuple[str, Iterable[bytes], dict[str, Any]]
"""One way to list the entries: a file's name, its content, and the options that read it."""


def write_lists(
    entries: Entries, splits: dict[str, range], folder: Path, to: str, flags: Sequence[str]
) -> list[str]:
    """Returns a command for each split that has records."""
    if sum(map(len, splits.values())) != len(entries):  # Some records are in no split.
        splits = {"": range(len(entries))}
    shared: dict[str, Any] = {"to": to}
    if names := entries.classes:
        # Annotations have only the names, in the spelling that is read from them.
        if isinstance(entries.label, BoxColumn):
            entries = entries.with_classes(names := tuple(unique_names([*map(class_name, names)])))
        shared["classes"] = _write_classes(names, folder)
    commands = []
    for split, chosen in splits.items():
        own = entries
        if len(chosen) < len(entries):
            own = entries.take(np.arange(chosen.start, chosen.stop, dtype=np.uint32))
        out = _free_path(folder.with_name("-".join(filter(None, (folder.name, split, to)))))
        for name, content, reading in _forms(own, f"-{split}" if split else ""):
            with open(listed := folder / name, "wb") as file:
                file.writelines(content)
            options = shared | reading
            if not chosen or _reads_back(Job(folder / IMAGES, listed, out, **options), own):
                break
        else:
            log.warning(f"{text.show(listed)} is exact, but its command will read it differently.")
        if split not in ("", "train") and not FORMATS[to].has_split_folders:
            options["split"] = {split: 1}  # Its files would be called train.
        paths = map(os.fspath, (folder / IMAGES, listed, out))
        words = ["convert", "imageset", *_words(options), *flags, *paths]
        commands += [shlex.join(words)] if chosen else []
    return commands


def _free_path(path: Path) -> Path:
    """The usual name may be that of the very dataset that is exported."""
    others = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], others) if not os.path.lexists(each))


def _words(options: dict[str, Any]) -> Iterator[str]:
    for option, value in options.items():
        if isinstance(value, bool):
            yield as_flags({option: value})
        elif isinstance(value, dict):
            yield from (f"{flag(option)}={name}={own}" for name, own in value.items())
        else:
            yield f"{flag(option)}={','.join(value) if isinstance(value, list) else value}"


def _write_classes(names: tuple[str, ...], folder: Path) -> Path:
    # With its number beside it, a name such as "class 1" cannot be taken for something else.
    content = raw("".join(f"{name} {number}\n" for number, name in enumerate(names)))
    path, read = folder / manifest.LABELS, None
    with silenced(), contextlib.suppress(ConvertError):
        read = read_classes(io.BytesIO(content), path.name).names
    if read != names:
        path, content = path.with_suffix(".json"), json.dumps(names).encode()
    with open(path, "xb") as file:
        file.write(content)
    return path


def _forms(entries: Entries, ending: str) -> Iterator[_Form]:
    """The usual one first. A list or COCO's file is written even if it lacks some columns."""
    label = entries.label_field
    options = {"multi_label": True} if isinstance(label, Vector) else {}
    if isinstance(label, Boxes):
        yield f"annotations{ending}.json", _coco(entries), {}
    else:
        yield f"list{ending}.txt", _lines(entries), options
    if isinstance(label, Boxes) or entries.others:
        yield _table(entries, f"metadata{ending}.jsonl")
    else:
        table = skipped.format_rows(((row, "") for row in _rows(entries)), label)
        yield f"list{ending}.txt", [skipped.HEADER, table], options


def _rows(entries: Entries) -> Iterator[Row]:
    for start in range(0, len(entries), _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, len(entries))
        yield from entries.rows(np.arange(start, stop, dtype=np.uint32), start)


def _numeric_names(entries: Entries) -> Sequence[str]:
    """Where a class is called "10", a list's 10 means that class, and not the eleventh."""
    is_numeric = any(title.lstrip("+-").isdigit() for title in entries.classes)
    return entries.classes if is_numeric else ()


def _labels(row: Row, label: Label | None, names: Sequence[str]) -> Sequence[float | str]:
    if isinstance(label, Class) and names and row.values[0] >= 0:
        return [names[row.values[0]]]
    return label.numbers(row.values[0]) if label else ()


def _lines(entries: Entries) -> Iterator[bytes]:
    label, names = entries.label_field, _numeric_names(entries)
    for row in _rows(entries):
        labels = _labels(row, label, names)
        words = (w if isinstance(w, str) else repr(w).removesuffix(".0") for w in labels)
        yield raw(" ".join([as_name(row.name), *words]) + "\n")


def _coco(entries: Entries) -> Iterator[bytes]:
    """What had no id gets a name for one, so that it gains none on the way back."""
    numbers: dict[str, Any] = {name: name for name in entries.classes}
    ids = entries.columns.get(_IMAGE_ID)
    cells = ids.values(np.arange(len(ids), dtype=np.uint32)) if ids else []
    has_ids = len(set(cells) - {None}) == len(entries)
    images, boxes = [], list[dict[str, Any]]()
    for row in _rows(entries):
        identity = cells[row.number] if has_ids else as_name(row.name)
        images.append({"id": identity, "file_name": as_name(row.name)})
        for rect in row.values[0].rects:
            box = {"id": f"box {len(boxes)}", "category_id": rect.label, **dict(rect.more)}
            numbers[rect.label] = box["category_id"]
            boxes.append(box | {"image_id": identity, "bbox": rect.edges})
    categories = [{"id": number, "name": name} for name, number in numbers.items()]
    document = {"categories": categories, "images": images, "annotations": boxes}
    yield json.dumps(document).encode() + b"\n"


def _table(entries: Entries, name: str) -> _Form:
    """JSON Lines, which keeps each cell's type. The kept columns come first."""
    titles = list(entries.columns)
    taken = {title.lower() for title in titles}
    field, names = entries.label_field, _numeric_names(entries)
    usual = Boxes.usual_name if isinstance(field, Boxes) else "label"
    image, label = (free_name(each, taken) for each in ("file_name", usual))
    options: dict[str, Any] = {"image_column": image}
    if titles:  # The command line would split a title at its comma.
        numbered = enumerate(titles, 1)
        options["keep"] = [str(n) if "," in t or t != t.strip() else t for n, t in numbered]
    images = [title for title, own in entries.attached.items() if isinstance(own.field, Image)]
    for title in images:
        own, column = entries.attached[title].field, f"{title}_file_name"
        if isinstance(own, Mask) and title == MASK:
            options["masks"] = column
        elif not isinstance(own, Mask) and PAIRS.accepts({title: column}):
            options.setdefault("pair", {})[title] = column
        else:
            options.setdefault("keep", []).append(column)
    if taken & {"split", "subset"}:
        options["join_splits"] = True
    if field:
        options["label_column"] = label
    elif "objects" not in titles:
        options["label"] = False
    if isinstance(field, Boxes):
        options["box_format"] = "xywh"
    as_tags = isinstance(field, Vector) and field.length == len(names)
    if isinstance(field, Vector):
        options |= {"tags": ","} if as_tags else {"multi_label": True}

    def label_of(row: Row) -> Any:
        if isinstance(field, Boxes):
            rects = row.values[0].rects
            return to_objects(field, rects) | {"category": [rect.label for rect in rects]}
        own = _labels(row, field, names)
        if as_tags:
            return list(itertools.compress(names, own))
        return own if isinstance(field, Vector) else own[0]

    def lines() -> Iterator[bytes]:
        for row in _rows(entries):
            values = dict(zip(entries.others, row.values[bool(field) :], strict=True))
            cells = {title: values[title] for title in titles} | {image: as_name(row.name)}
            cells |= {f"{t}_file_name": as_name(Row._make(values[t]).name) for t in images}
            cells |= {label: label_of(row)} if field else {}
            yield json.dumps(cells, default=as_strict_json).encode() + b"\n"

    return name, lines(), options


def _reads_back(job: Job, entries: Entries) -> bool:
    with silenced(), contextlib.suppress(ConvertError):
        return _digest(load(job)[0]) == _digest(entries)
    return False


def _digest(entries: Entries) -> tuple[object, ...]:
    """All but the names of the classes, and where the boxes lie, which may be rounded."""
    label, more = entries.label and entries.label.named(()), list[object]()
    if isinstance(label, BoxColumn):
        more.append(label.field.members)
        label = ClassColumn(label.labels)
    more += sorted(title for title, own in entries.attached.items() if isinstance(own.field, Image))
    bare = replace(entries, label=label, attached={}, groups=None, folds=None, faults=None)
    return entries.names, bool(label), list(entries.columns), more, bare.fingerprint()
