"""Chooses the reader for a LIST, by its content."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from convert import formats, text
from convert.columns import BoxColumn
from convert.entries import HAS_IMAGE, MAX_IMAGES, MAX_NAME_BYTES, Entries
from convert.errors import ConvertError
from convert.fields import Boxes
from convert.labels import devkit, folders, records, roles, skipped
from convert.labels.boxes import coco, yolo
from convert.labels.boxes.table import check_for_lost_boxes, find_boxes, read_boxes
from convert.labels.boxes.voc import parse_voc
from convert.labels.class_checks import refuse_two_classes
from convert.labels.delimited import TableFinder
from convert.labels.documents import MAX_DOCUMENT_BYTES, may_be_folder, read_documents
from convert.labels.ids import Ids
from convert.labels.left_out import with_left_out
from convert.labels.lines import ENDS_AS_IMAGE, fields
from convert.labels.listfile import parse_list, warn_of_heading
from convert.labels.rows import read_labels
from convert.labels.rules import Rules, no_images, too_long
from convert.labels.spelling import respell
from convert.labels.tables import Table, is_number
from convert.labels.textfile import TextFile, raw, suffix_of, without_query
from convert.names import plain_name
from convert.storage.locations import open_input, open_root
from convert.storage.root import Exists, FileRoot

_JSON = re.compile(r"(\[\s*)?\{\s*[\"'}]|[\[{][ \t]*[\r\n]|\[\s*\]\s*$")
_JSON_LINES = re.compile(rb"\s*\{[^\n]*\}[ \t\r]*\n\s*\S")
_XML = re.compile(r"<(\?xml|!|annotations?\b|\w+[^<>]*>\s*<annotation\b)")


def read_list(top: str, location: str, root: FileRoot, rules: Rules) -> Entries:
    origin = text.show(location)
    if devkit.is_ground_truth(location):
        rules.refuse_columns(origin, "ImageNet's list of classes")
        return devkit.load_ground_truth(location, rules)
    if yolo.is_description(location):
        return _yolo_set(top, location, root, rules)
    if may_be_folder(location, rules.retry_seconds):
        listing = open_root(location, rules.retry_seconds).names()
        names = [name for name in listing if not folders.is_junk(name)]
        if names or os.path.isdir(location):
            return _check_name_lengths(_annotation_folder(top, location, names, root, rules))
    exists = root.finder(exact=suffix_of(location) == ".xml")
    with open_input(location) as file:
        return read_entries(file, origin, exists, rules, Ids(root), _whole_path(top))


def _whole_path(top: str) -> bytes:
    return os.fsencode(os.path.join(os.path.abspath(top), ""))


def read_folders(
    top: str, names: Iterable[bytes], root: FileRoot, rules: Rules, outputs: list[bytes]
) -> Entries:
    """The entries of a ROOT that has no LIST: class folders, or a YOLO set. `outputs` are the
    paths that the job writes, from ROOT on."""
    origin = text.show(top)
    rules.refuse_columns(origin, "a folder of images")
    files, others = folders.by_folder(names, origin)
    if yolo.has_layout(files, others):
        return _yolo_set(top, None, root, rules)
    ours = [path + b"/" for path in outputs]
    own = {f for f in root.folders if not any(p.startswith(f) or f.startswith(p) for p in ours)}
    return _check_name_lengths(folders.class_folders(files, others, own, origin, rules, root))


def _yolo_set(top: str, listed: str | None, root: FileRoot, rules: Rules) -> Entries:
    origin = text.show(listed or top)
    rules.refuse_columns(origin, "a YOLO set")
    _check_boxes_fit(origin, rules)
    location = top
    return _check_name_lengths(yolo.from_root(location, root, listed, rules, rules.retry_seconds))


def read_entries(
    file: BinaryIO,
    origin: str,
    exists: Exists,
    rules: Rules,
    ids: Ids | None = None,
    top: bytes = b"/",
) -> Entries:
    """`top` is ROOT's whole path, with a last slash."""
    listed = _Reader(origin, exists, ids.has if ids else exists, rules).read(file)
    entries = respell(listed, exists, top)
    entries = ids.complete(entries, exists) if ids else entries
    if isinstance(entries.label, BoxColumn) and entries is not listed:
        _refuse_repeats(entries, listed)
    return _check_name_lengths(entries)


def _refuse_repeats(entries: Entries, listed: Entries) -> None:
    """Each of the two records would have only some of the image's boxes."""
    seen: dict[bytes, int] = {}
    for index in range(len(entries)):
        if (first := seen.setdefault(plain_name(entries.name(index)), index)) != index:
            raise ConvertError(
                f"{listed.describe(index)} is the same file as {text.show(listed.name(first))}. "
                "Spell them alike."
            )


def _annotation_folder(
    top: str, location: str, names: list[bytes], root: FileRoot, rules: Rules
) -> Entries:
    origin, endings = text.show(location), {name[-4:].lower() for name in names}
    if not endings & {b".xml", b".txt"}:
        raise ConvertError(
            f"{origin} is a folder, and holds neither Pascal VOC's XML files nor YOLO's text "
            "files. Give a file as LIST, or no LIST if ROOT has a folder for each class."
        )
    rules.refuse_columns(origin, "a folder of annotations")
    if b".xml" not in endings:
        entries = yolo.from_labels(location, names, root, rules.classes, rules.retry_seconds)
        _check_boxes_fit(origin, rules)  # Only now is it known that the texts are boxes.
        return entries
    _check_boxes_fit(origin, rules)
    xml = {name for name in names if name[-4:].lower() == b".xml"}
    documents = read_documents(location, xml, rules.retry_seconds)
    # Likely names are tried in turn, and an inexact finder would accept the first.
    exists = root.finder(exact=True)
    named = ((p, text.child_path(origin, p), documents.pop(p)) for p in sorted(documents))
    entries = respell(parse_voc(named, origin, exists, rules.classes), exists)
    reason = "it has no XML file. If it shows no object, give it one without <object>"
    return with_left_out(entries, dict.fromkeys(_unlisted_neighbours(entries, root), reason))


def _unlisted_neighbours(entries: Entries, root: FileRoot) -> list[bytes]:
    """The other images in the folders of these. Those elsewhere may be masks, or another split."""
    listed = {plain_name(name) for _, names in entries.name_batches() for name in names}
    places = {name[: name.rfind(b"/") + 1] for name in listed}
    names = root.names_in(places)
    images = (name for name in names if ENDS_AS_IMAGE.search(name) and not folders.is_junk(name))
    stems = {name.rpartition(b".")[0] for name in listed}
    return [
        name
        for name in images
        if (plain := plain_name(name)).rpartition(b".")[0] not in stems
        and plain[: plain.rfind(b"/") + 1] in places
    ]


def _check_name_lengths(entries: Entries) -> Entries:
    lengths = np.diff(entries.offsets)
    if lengths[longest := int(lengths.argmax())] - 1 > MAX_NAME_BYTES:
        raise ConvertError(
            f"{entries.where(longest)}: the name "
            f"{text.show(entries.name(longest)[:60])}... is past the limit of {MAX_NAME_BYTES} "
            "bytes that a key holds. Move its first folders into ROOT."
        )
    return entries


@dataclass(frozen=True)
class _Reader:
    origin: str
    exists: Exists
    is_id: Exists
    rules: Rules

    def read(self, file: BinaryIO) -> Entries:
        origin, rules = self.origin, self.rules
        if _is_parquet(file):
            return self._table(records.parquet_table(file, origin))
        content = TextFile(file, origin)
        start, suffix = content.start, suffix_of(origin)
        if _JSON.match(start) or ("{" in start and suffix in (".json", ".jsonl")):
            return self._json(content.whole())
        if _XML.match(start) or ("<" in start and suffix == ".xml"):
            rules.refuse_columns(origin, "Pascal VOC")
            _check_boxes_fit(origin, rules)
            document = (
                raw(os.path.basename(without_query(origin))),
                origin,
                content.whole(MAX_DOCUMENT_BYTES),
            )
            return parse_voc([document], origin, self.exists, rules.classes)
        _refuse_long_list(file, origin)
        if not rules.columns and start.startswith(skipped.HEADER.decode()) and "\0" not in start:
            return skipped.parse_skipped(skipped.as_written(content.whole()), origin, rules)
        rest = content.lines()
        # A last line without a newline is a block of its own, and finding a table may need it.
        first = b"".join(block for _, block in itertools.islice(rest, 2)) or b"\n"
        blocks = itertools.chain([(1, first)], rest)
        if not rules.columns and first.startswith(skipped.HEADER):  # Saved again, with CRLF.
            return skipped.parse_skipped(blocks, origin, rules)
        return self._text(first, blocks)

    def _json(self, content: bytes) -> Entries:
        origin, rules = self.origin, self.rules
        if _JSON_LINES.match(content):
            return self._table(
                records.json_table(records.JsonLines(content, origin), origin, "line")
            )
        document = coco.load_json(content, origin)
        if coco.is_coco(document):
            boxless = not document.get("annotations") and not rules.holds_boxes
            keep = list(map(str, rules.columns.get("--keep", ())))
            if boxless or coco.has_only_classes(document):
                rules.refuse_columns(
                    origin, "COCO JSON", but=["--keep", "--group-column", "--tags"]
                )
                return refuse_two_classes(coco.Coco(document, origin, keep).labels(rules))
            rules.refuse_columns(origin, "COCO JSON", but=["--keep", "--group-column"])
            _check_boxes_fit(origin, rules)
            return coco.Coco(document, origin, keep).boxes(rules)
        if coco.is_create_ml(document) and not rules.columns:
            _check_boxes_fit(origin, rules)
            return coco.parse_create_ml(document, origin, rules.classes)
        items = document if isinstance(document, list) else [document]
        is_row = suffix_of(origin) == ".jsonl" or (
            isinstance(document, dict) and "file_name" in document
        )
        if (items is document or is_row) and all(isinstance(item, dict) for item in items):
            return self._table(records.json_table(list(enumerate(items, 1)), origin, "item"))
        raise ConvertError(
            f'{origin}: this is neither COCO JSON, which has "images", nor an array with an object '
            "for each image, nor JSON Lines."
        )

    def _text(self, first: bytes, blocks: Iterator[tuple[int, bytes]]) -> Entries:
        """A CSV or a Caffe list. `first` is also the first of the blocks."""
        origin, rules = self.origin, self.rules
        has_ids = _has_ids(first, self.exists)
        exists = self._is_file_or_id if has_ids else self.exists
        finder = TableFinder(first, blocks, origin, named=bool(rules.columns))
        titles = [str(n) for names in rules.columns.values() for n in names if not is_number(n)]
        table = finder.by_titles(titles, exists) or finder.by_images(exists)
        if not table and (rules.columns or (has_ids and first.count(b"\n") > 1)):
            shaped = finder.by_shape(exists)
            table = shaped if rules.columns or (shaped and shaped.header) else None
        if not table:
            if rules.columns:
                rules.refuse_columns(origin, "a list without columns")
            return parse_list(blocks, origin, exists, rules)
        for line, cells in table.ignored:
            warn_of_heading(origin, line, table.separator.encode().join(filter(None, cells)))
        needs_table = has_ids or b'"' in first or rules.columns or rules.multi_label
        if not needs_table and table.has_only_integers() and _may_have_labels(table):
            # It is a Caffe list in all but its header, and that parser is faster.
            entries = parse_list(_below_header(blocks, table), origin, exists, rules)
            if table.header or table.separator != "\t":  # Caffe's own lists may repeat an image.
                refuse_two_classes(entries)
            return replace(entries, reading=roles.Roles(0, [1]).describe(table))
        return self._table(table, guess_image=has_ids or b"://" in first[:4096])

    def _is_file_or_id(self, name: bytes) -> bool:
        return self.exists(name) or self.is_id(name)

    def _table(self, table: Table, guess_image: bool = True) -> Entries:
        origin, rules = self.origin, self.rules
        if not table.sample:
            raise no_images(origin)
        if "--image-column" not in rules.columns and (guess_image or table.name_column is None):
            table = replace(
                table, name_column=roles.image_column(table, rules, self.exists, self.is_id)
            )
        found = roles.named_roles(table, rules)
        table, holds_boxes = replace(table, name_column=found.image), rules.holds_boxes
        layout = find_boxes(table, found, rules)
        if layout and (found.boxes or holds_boxes or found.labels is None):
            advice = (
                " For labels alone, add --label-column. For edges as labels, add --multi-label."
            )
            _check_boxes_fit(origin, rules, "" if found.boxes else advice)
            return read_boxes(table, found, layout, rules)
        if found.labels is None and not rules.multi_label:
            check_for_lost_boxes(table, found, holds_boxes)
        return refuse_two_classes(read_labels(table, roles.with_labels(table, found, rules), rules))


def _may_have_labels(table: Table) -> bool:
    return not table.header or bool(roles.label_candidates(table, roles.Roles(0))[1])


def _is_parquet(file: BinaryIO) -> bool:
    if not file.seekable():
        return False
    start = file.read(64)
    file.seek(0)
    return start.startswith(records.PARQUET_MAGIC) and b"\x15" in start  # No text has this byte.


def _has_ids(block: bytes, exists: Exists) -> bool:
    """Whether the first lines name no file, by an extension or as they stand."""
    start = re.sub(rb"://\S+", b"", block[:4096])
    names = (cells[0].strip(b'"') for cells in map(fields, start.split(b"\n")[:8]) if cells)
    return not HAS_IMAGE.search(start) and not any(map(exists, names))


def _check_boxes_fit(origin: str, rules: Rules, advice: str = "") -> None:
    if advice and not rules.holds_boxes:
        raise ConvertError(
            f"{origin} is read as object annotations, and this format has no place for boxes. "
            f"Use --to {formats.that_hold(Boxes())}.{advice}"
        )
    if rules.multi_label:
        raise ConvertError(
            f"{origin} is read as object annotations, and a box has one label. Drop --multi-label "
            "and --tags, and give --label-column one column at most."
        )


def _below_header(blocks: Iterator[tuple[int, bytes]], table: Table) -> Iterator[tuple[int, bytes]]:
    line = table.sample[0][0]
    yield line, next(blocks)[1].split(b"\n", line - 1)[-1]
    yield from blocks


def _refuse_long_list(file: BinaryIO, origin: str) -> None:
    """Counting lines is some twenty times quicker than parsing them, and needs no memory."""
    if not file.seekable():
        return
    position = file.tell()
    if file.seek(0, os.SEEK_END) > 2 * MAX_IMAGES:
        file.seek(0)
        lines = 0
        while (block := file.read(1 << 20)) and b"\n" in block:
            lines += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            if lines > MAX_IMAGES:
                raise too_long(origin)
    file.seek(position)
