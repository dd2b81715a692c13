"""The lists that go with exported images, and the commands that convert them back."""

import json
import logging
import os
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from convert import disk
from convert.entries import Entries
from convert.formats import manifest
from convert.reading.dataset import Records

log = logging.getLogger("convert")
IMAGES = "images"
Name = Callable[[int], bytes]


def write(
    records: Records, entries: Entries, changed: dict[int, bytes], kinds: Counter[str], folder: Path
) -> list[str]:
    def name(index: int) -> bytes:
        return changed.get(index) or entries.name(index)

    base = folder.resolve()
    flags = _flags(records, entries, kinds)
    if entries.classes:
        # With its number beside it, a name such as "class 1" cannot be taken for something else.
        titles = (_quoted(_one_line(title)) for title in entries.classes)
        lines = "".join(f"{title} {number}\n" for number, title in enumerate(titles))
        disk.replace(folder / manifest.LABELS, lines.encode("utf-8", "surrogateescape"))
        if entries.values is None or not _has_numerals(entries):
            flags.append(f"--classes={base / manifest.LABELS}")
    commands = []
    for split, chosen in (records.splits or {"": range(len(entries))}).items():
        stem, suffix = ("annotations", ".json") if entries.boxes else ("list", ".txt")
        listed = base / (f"{stem}-{split}{suffix}" if split else stem + suffix)
        with open(listed, "xb") as file:
            file.writelines((_coco if entries.boxes else _lines)(entries, chosen, name))
        out = base.with_name("-".join(filter(None, (base.name, split, records.layout.format))))
        words = ["convert", "imageset", *flags, *map(os.fspath, (base / IMAGES, listed, out))]
        commands += [shlex.join(words)] if chosen else []
    return commands


def _lines(entries: Entries, chosen: range, name: Name) -> Iterator[bytes]:
    classes, by_name = list(map(_one_line, entries.classes or ())), _has_numerals(entries)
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
    layout = records.layout
    flags = [f"--to={layout.format}"]
    present = [kind for kind in ("encoded", "colour", "gray") if kinds[kind]]
    if len(present) > 1:
        log.warning(
            f"the dataset mixes {' and '.join(present)} records, which one conversion cannot "
            "make. The files are exact, but the command will store them all alike."
        )
    if present[0] == "encoded":
        flags.append("--encoded")
    elif layout.format == "sframe":
        flags.append("--noencoded")
    flags += ["--gray"] if present == ["gray"] else []
    flags += ["--multi-label"] if entries.values is not None else []
    if sample := (layout.manifest or {}).get("sample"):
        flags += [f"--channel-order={sample['channel_order']}", f"--scale={sample['scale']!r}"]
        flags += [
            f"--pixel-{part}={','.join(map(_number, sample[f'pixel_{part}']))}"
            for part in ("mean", "std")
        ]
        if sample["one_hot"]:
            flags.append(f"--num-classes={','.join(map(str, sample['label_lengths']))}")
    return flags


def _number(value: float) -> str:
    return repr(value).removesuffix(".0")
