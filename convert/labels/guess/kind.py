"""The one step that decides what a LIST is, and what each of its columns is for."""

import itertools
import os
import re
from dataclasses import replace
from enum import Enum
from typing import Any, BinaryIO, NamedTuple

from convert import text
from convert.errors import ConvertError
from convert.fields import CAPTION
from convert.labels.boxes import yolo_description
from convert.labels.errors import no_images
from convert.labels.files.documents import MAX_DOCUMENT_BYTES, may_be_folder
from convert.labels.files.matching import Files
from convert.labels.files.names import is_junk
from convert.labels.guess import text_layout
from convert.labels.guess.box_columns import box_roles, objects_column
from convert.labels.guess.columns import image_column, label_candidates, label_columns, split_column
from convert.labels.known import imagenet
from convert.labels.lists import skipped
from convert.labels.rules import Rules
from convert.labels.tables import typed
from convert.labels.tables.table import IN_ONE_CELL, Roles, Table
from convert.labels.textfile import TextFile, as_text, parse_json, suffix_of
from convert.options import flag
from convert.storage.locations import open_root

_JSON = re.compile(r"(\[\s*)?\{\s*[\"'}]|[\[{][ \t]*[\r\n]|\[\s*\]\s*$")
_JSON_LINES = re.compile(rb"\s*\{[^\n]*\}[ \t\r]*\n\s*\S")
_XML = re.compile(r"<(\?xml|!|annotations?\b|\w+[^<>]*>\s*<annotation\b)")


class Kind(Enum):
    """What a LIST can be. Each value is its name in a message."""

    IMAGENET = "ImageNet's list of classes"
    YOLO_SET = "a YOLO set"
    YOLO_FOLDER = "a folder of YOLO labels"
    VOC_FOLDER = "a folder of Pascal VOC files"
    VOC = "Pascal VOC"
    COCO_BOXES = "COCO"
    COCO_CLASSES = "COCO without boxes"
    COCO_CAPTIONS = "COCO's captions"
    SKIPPED = "a list of skipped images"
    CAFFE_LIST = "a list without columns"
    PLAIN_TABLE = "a table of names and integers"
    """It is read as a Caffe list, which is faster."""
    TABLE = "a table"


class Guess(NamedTuple):
    """What a LIST is taken for."""

    kind: Kind
    content: Any = None
    """What the reader of this kind takes: a folder's names, a document or a CaffeList."""
    table: Table | None = None
    roles: Roles = Roles(0)

    def options(self, rules: Rules) -> dict[str, Any]:
        """Those that were not given, and would say the same."""
        table, roles = self.table, self.roles
        if not table:
            is_open = self.kind is Kind.COCO_CAPTIONS and CAPTION not in rules.sources
            return {"captions": CAPTION} if is_open and rules.finds_captions else {}
        options: dict[str, Any] = {"image_column": table.option_value([roles.image])[0]}
        if labels := roles.label_columns(table):
            options["label_column"] = table.option_value(labels)
        if roles.split:
            options["split_column"] = table.option_value(roles.split)[0]
        if roles.boxes and roles.box_format != IN_ONE_CELL:
            options["box_columns"] = table.option_value(roles.boxes)
            if rules.box_format == "auto":
                options["box_format"] = roles.box_format
        return {name: value for name, value in options.items() if flag(name) not in rules.columns}

    def remarks(self) -> str:
        """What no option can say."""
        table, roles = self.table, self.roles
        if not table:
            return "" if self.kind is Kind.CAFFE_LIST else f"Read as {self.kind.value}."
        parts = {
            "Create ML's boxes": roles.boxes if roles.box_format == IN_ONE_CELL else [],
            "Image size": roles.frame,
            "Unused": [] if roles.labels is None else roles.unused(table),
        }
        return " ".join(f"{role}: {table.shown(own)}." for role, own in parts.items() if own)


def guess_location(location: str) -> Guess | None:
    """None for a file that only its content can tell."""
    if imagenet.is_ground_truth(location):
        return Guess(Kind.IMAGENET)
    if yolo_description.is_description(location):
        return Guess(Kind.YOLO_SET)
    if not may_be_folder(location):
        return None
    names = [name for name in open_root(location).names() if not is_junk(name)]
    for ending, kind in ((b".xml", Kind.VOC_FOLDER), (b".txt", Kind.YOLO_FOLDER)):
        if any(name[-4:].lower() == ending for name in names):
            return Guess(kind, names)
    if names or os.path.isdir(location):
        raise ConvertError(
            f"{text.show(location)} is a folder, and holds neither Pascal VOC's XML files nor "
            "YOLO's text files. Give a file as LIST, or none if ROOT has a folder for each class."
        )
    return None


def guess_file(file: BinaryIO, origin: str, rules: Rules, files: Files) -> Guess:
    if _is_parquet(file):
        return guess_columns(typed.parquet_table(file, origin), rules, files)
    content = TextFile(file, origin)
    start, suffix = content.start, suffix_of(origin)
    if _JSON.match(start) or ("{" in start and suffix in (".json", ".jsonl")):
        return _guess_json(content.whole(), origin, rules, files)
    if _XML.match(start) or ("<" in start and suffix == ".xml"):
        return Guess(Kind.VOC, content.whole(MAX_DOCUMENT_BYTES, as_saved=True))
    if not rules.columns and start.splitlines()[:1] == skipped.HEADER.decode().splitlines():
        return Guess(Kind.SKIPPED, content.whole())
    return _guess_text(content, origin, rules, files)


def _is_parquet(file: BinaryIO) -> bool:
    if not file.seekable():
        return False
    start = file.read(64)
    file.seek(0)
    return start.startswith(b"PAR1") and b"\x15" in start  # No text has this byte.


def _guess_json(content: bytes, origin: str, rules: Rules, files: Files) -> Guess:
    if _JSON_LINES.match(content):
        table = typed.json_table(typed.JsonLines(content, origin), origin, "line")
        return guess_columns(table, rules, files)
    document = parse_json(content, origin, object_hook=_without_outline)
    if isinstance(document, dict) and isinstance(document.get("images"), list):
        annotations = document.get("annotations")
        has_boxes = True  # Without annotations, it is a test set that keeps the classes' numbers.
        if annotations and isinstance(annotations, list):
            has_boxes = any(not isinstance(one, dict) or one.get("bbox") for one in annotations)
            if not has_boxes and "caption" in annotations[0]:
                return Guess(Kind.COCO_CAPTIONS, document)
        return Guess(Kind.COCO_BOXES if has_boxes else Kind.COCO_CLASSES, document)
    if isinstance(document, dict) and ("file_name" in document or suffix_of(origin) == ".jsonl"):
        document = [document]
    if not (isinstance(document, list) and all(isinstance(item, dict) for item in document)):
        raise ConvertError(
            f'{origin}: this is neither COCO JSON, which has "images", nor an array with an object '
            "for each image, nor JSON Lines."
        )
    table = typed.json_table(list(enumerate(document, 1)), origin, "item")
    return guess_columns(table, rules, files)


def _without_outline(item: dict[str, Any]) -> dict[str, Any]:
    """Outlines are most of COCO, and of its memory. A table's column of that title stays."""
    if "category_id" in item:
        item.pop("segmentation", None)
    return item


def _guess_text(content: TextFile, origin: str, rules: Rules, files: Files) -> Guess:
    """A CSV or a Caffe list."""
    rest = content.lines()
    # A last line without a newline is a block of its own, and finding a table may need it.
    start = b"".join(block for _, block in itertools.islice(rest, 2))
    blocks, has_ids = itertools.chain([(1, start)], rest), text_layout.has_ids(start, files.exists)

    def is_image(name: bytes) -> bool:
        return files.exists(name) or (has_ids and files.has_id(name))

    named = [name for option in rules.columns for name in rules.titles(option)]
    named = [name for name in named if name != rules.keep_word()]
    cells = {cell.casefold() for cell in re.split(r'[\n\t,;|"]\s*', as_text(start[:65_536]))}
    named += [own for own in rules.sources.values() if own.casefold() in cells or own.isdigit()]
    if not (layout := text_layout.find_table(start, named, has_ids, is_image)):
        return Guess(Kind.CAFFE_LIST, text_layout.find_list(origin, start, blocks, is_image))
    table = layout.table(origin, blocks, is_image)
    is_plain = not (has_ids or b'"' in start or named or rules.multi_label)
    may_have_labels = not table.header or label_candidates(table, Roles(0))[1]
    if is_plain and layout.has_only_integers() and may_have_labels:
        listed = text_layout.find_list(origin, start, blocks, files.exists, top=table.sample[0][0])
        if not table.header and table.separator == "\t":  # As Caffe has it, with repeats allowed.
            return Guess(Kind.CAFFE_LIST, listed)
        return Guess(Kind.PLAIN_TABLE, listed, table, Roles(0, [1]))
    seen = None if has_ids or b"://" in start[:4096] else layout.image
    return guess_columns(table, rules, files, seen)


def guess_columns(table: Table, rules: Rules, files: Files, image: int | None = None) -> Guess:
    if not table.sample:
        raise no_images(table.origin)
    word = rules.keep_word(table.has)
    named = {
        option: [table.find(name, option) for name in names]
        for option, names in rules.columns.items()
        if not (word and option == "--keep")
    }
    sources = {own: table.find(own, "SOURCE") for own in rules.sources.values() if table.has(own)}
    labels, boxes = named.get("--label-column"), named.get("--box-columns", [])
    if not boxes and rules.box_format != "none" and (found := objects_column(table, labels)):
        sources[table.name(found[0])], labels = found[0], []
    split = named.get("--split-column", [])
    taken = {*(labels or ()), *boxes, *split, *sources.values()}
    if "--image-column" in named:
        image = named["--image-column"][0]
    elif table.has("file_name") and any(title.endswith(b"_file_name") for title in table.header):
        image = table.find("file_name", "--image-column")
    elif image is None or image in sources.values():
        image = image_column(table, taken, files)
    keep, group = named.get("--keep", []), named.get("--group-column", [])
    keep = [at for at in keep if at not in sources.values()]
    if not (split or rules.join_splits):
        split = split_column(table, {image, *taken, *group})
    roles = Roles(image, labels, boxes, keep=keep, group=group, split=split, sources=sources)
    if labels != [] and (with_boxes := box_roles(table, roles, rules)):
        roles = with_boxes
    elif labels is None:
        roles = replace(roles, labels=label_columns(table, roles, rules) if rules.has_label else [])
    if word == "all":
        roles = replace(roles, keep=[*roles.unused(table), *(at for at in group if at != image)])
    return Guess(Kind.TABLE, table=table, roles=roles)
