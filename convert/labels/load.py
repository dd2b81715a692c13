"""From a LIST to entries: guess what it is, read that, and match the names."""

from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from convert import text
from convert.entries import MAX_NAME_BYTES, Entries
from convert.errors import ConvertError
from convert.labels.boxes import voc, yolo
from convert.labels.boxes.coco import Coco
from convert.labels.boxes.table import read_boxes
from convert.labels.builder import refuse_two_classes
from convert.labels.files.matching import Files
from convert.labels.guess.columns import refuse_unlikely_classes
from convert.labels.guess.kind import Guess, Kind, guess_columns, guess_file, guess_location
from convert.labels.known import imagenet
from convert.labels.lists.caffe import read_caffe_list
from convert.labels.lists.skipped import read_skipped
from convert.labels.rules import Rules
from convert.labels.tables import in_memory
from convert.labels.tables.rows import read_labels, with_stored_classes
from convert.labels.textfile import suffix_of
from convert.storage.locations import open_input
from convert.storage.root import Exists, FileRoot

# Which options for tables the other kinds of file take too.
_ALSO_TAKES = {
    Kind.COCO_BOXES: ["--keep", "--group-column"],
    Kind.COCO_CLASSES: ["--keep", "--group-column", "--tags"],
    Kind.COCO_CAPTIONS: ["--keep", "--group-column"],
    Kind.CAFFE_LIST: ["--tags"],
    Kind.SKIPPED: ["--tags"],
}


def read_list(top: str, location: str, root: FileRoot, rules: Rules) -> Entries:
    """`top` is where the root lies."""
    origin = text.show(location)
    if not (guess := guess_location(location)):
        files = Files(root, top, exact=suffix_of(location) == ".xml")
        with open_input(location) as file:
            return read_entries(file, origin, files, rules)
    rules.refuse_columns(origin, guess.kind.value)
    match guess.kind:
        case Kind.IMAGENET:
            entries = imagenet.load_ground_truth(location, rules)
        case Kind.YOLO_SET:
            entries = yolo.from_root(top, root, location, rules)
        case Kind.YOLO_FOLDER:
            entries = yolo.from_labels(location, guess.content, root, rules)
        case _:
            entries = voc.read_folder(location, guess.content, root, rules)
    return finished(entries, guess, rules)


def read_table(top: str, given: Any, root: FileRoot, rules: Rules) -> Entries:
    files = Files(root, top, exact=False)
    guess = guess_columns(in_memory.table_of(given), rules, files)
    return finished(files.match(_read(guess, in_memory.ORIGIN, files.exists, rules)), guess, rules)


def read_entries(file: BinaryIO, origin: str, files: Files, rules: Rules) -> Entries:
    guess = guess_file(file, origin, rules, files)
    return finished(files.match(_read(guess, origin, files.exists, rules)), guess, rules)


def _read(guess: Guess, origin: str, exists: Exists, rules: Rules) -> Entries:
    kind, content, table, roles = guess
    if table and kind is Kind.TABLE:
        rules = with_stored_classes(table, roles, rules)
        if roles.boxes:
            return read_boxes(table, roles, rules)
        entries = read_labels(table, roles, rules)
        is_chosen = rules.classes or rules.tags or "--label-column" in rules.columns
        if entries.classes and not is_chosen:
            refuse_unlikely_classes(entries, table, roles.label_columns(table)[0])
        return refuse_two_classes(entries)
    rules.refuse_columns(origin, kind.value, but=_ALSO_TAKES.get(kind, ()))
    match kind:
        case Kind.COCO_BOXES:
            return Coco(content, origin, rules).boxes()
        case Kind.COCO_CLASSES:
            return refuse_two_classes(Coco(content, origin, rules).labels())
        case Kind.COCO_CAPTIONS:
            return Coco(content, origin, rules).captions()
        case Kind.VOC:
            return voc.read_file(content, origin, exists, rules.classes)
        case Kind.SKIPPED:
            return read_skipped(content, origin, rules)
        case Kind.PLAIN_TABLE:
            return refuse_two_classes(read_caffe_list(content, rules))
        case _:
            return read_caffe_list(content, rules)


def finished(entries: Entries, guess: Guess, rules: Rules) -> Entries:
    reading = f"{guess.remarks()} {entries.reading}".strip()
    return replace(check_name_lengths(entries), guessed=guess.options(rules), reading=reading)


def check_name_lengths(entries: Entries) -> Entries:
    lengths = np.diff(entries.offsets)
    if lengths[longest := int(lengths.argmax())] - 1 > MAX_NAME_BYTES:
        raise ConvertError(
            f"{entries.where(longest)}: the name "
            f"{text.show(entries.name(longest)[:60])}... is past the limit of {MAX_NAME_BYTES} "
            "bytes that a key holds. Move its first folders into ROOT."
        )
    return entries
