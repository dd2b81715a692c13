"""A LIST's content tells which reader it needs."""

import itertools
import os
import re
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from convert import text
from convert.entries import MAX_IMAGES, Entries
from convert.errors import ConvertError
from convert.labels import skipped, tables
from convert.labels.boxes.coco import parse_json
from convert.labels.boxes.table import box_columns, parse_box_table
from convert.labels.boxes.voc import MAX_XML_BYTES, parse_voc
from convert.labels.layout import Table, find_table
from convert.labels.lines import HAS_IMAGE, USUAL_SUFFIXES, Exists, fields
from convert.labels.listfile import parse_list, warn_of_heading
from convert.labels.rules import Rules, too_long
from convert.labels.textfile import line_blocks, peek, raw, read_document

_JSON = re.compile(r"(\[\s*)?\{\s*[\"'}]|[\[{][ \t]*[\r\n]|\[\s*\]\s*$")
_XML = re.compile(r"<(\?xml|!|annotations?\b|\w+[^<>]*>\s*<annotation\b)")


def parse(file: BinaryIO, origin: str, exists: Exists, rules: Rules, to: str) -> Entries:
    start, file = peek(file)
    if _JSON.match(start) or ("{" in start and origin.lower().endswith(".json")):
        check_boxes_fit(origin, rules, to)
        return parse_json(read_document(file, origin), origin, rules.classes)
    if _XML.match(start) or ("<" in start and origin.lower().endswith(".xml")):
        check_boxes_fit(origin, rules, to)
        document = raw(os.path.basename(origin)), origin, read_document(file, origin, MAX_XML_BYTES)
        return parse_voc([document], origin, exists, rules.classes)
    _refuse_long_list(file, origin)
    if start.startswith(skipped.HEADER.decode()) and "\0" not in start:
        return skipped.parse_skipped(skipped.as_written(read_document(file, origin)), origin, rules)
    rest = line_blocks(file, origin)
    # A last line without a newline is a block of its own, and telling a table may hang on it.
    first = 1, b"".join(block for _, block in itertools.islice(rest, 2)) or b"\n"
    blocks = itertools.chain([first], rest)
    if first[1].startswith(skipped.HEADER):
        return skipped.parse_skipped(blocks, origin, rules)
    if not (table := find_table(first[1], exists)):
        _refuse_bare_names(first[1], origin, exists)
        return parse_list(blocks, origin, exists, rules)
    for line, cells in table.ignored:
        warn_of_heading(origin, line, table.separator.encode().join(filter(None, cells)))
    if not rules.multi_label and (columns := box_columns(table)):
        check_boxes_fit(origin, rules, to, " To take their edges as labels, add --multi-label.")
        return parse_box_table(blocks, table, columns, origin, exists, rules.classes)
    if b'"' not in first[1] and tables.is_plain_list(table, rules):
        return parse_list(_below_header(blocks, table), origin, exists, rules)
    return tables.parse_table(blocks, table, origin, exists, rules)


def check_boxes_fit(origin: str, rules: Rules, to: str, advice: str = "") -> None:
    if to != "sframe":
        raise ConvertError(
            f"{origin} is read as object annotations, and {to} records have no place for boxes. "
            f"Use --to sframe.{advice}"
        )
    if rules.multi_label:
        raise ConvertError(f"{origin} is read as object annotations. Drop --multi-label.")


def _below_header(blocks: Iterator[tuple[int, bytes]], table: Table) -> Iterator[tuple[int, bytes]]:
    line = table.sample[0][0]
    yield line, next(blocks)[1].split(b"\n", line - 1)[-1]
    yield from blocks


def _refuse_bare_names(block: bytes, origin: str, exists: Exists) -> None:
    """Many tables have an id for each image. Its rows would pass for titles, or fail on labels."""
    start = block[:4096]
    rows = [(at, fields(line)) for at, line in enumerate(start.split(b"\n")[:-1][:8], 1)]
    rows = [(at, cells) for at, cells in rows if cells]
    if HAS_IMAGE.search(start) or len(rows) < 2:
        return
    line, name = rows[-1][0], rows[-1][1][0].strip(b'"')
    if not exists(name) and (end := next((s for s in USUAL_SUFFIXES if exists(name + s)), None)):
        raise ConvertError(
            f"{origin}:{line}: there is no file {text.show(name)}. Each name needs its extension, "
            f"as in {text.show(name + end)}."
        )


def _refuse_long_list(file: BinaryIO, origin: str) -> None:
    """Counting lines is some twenty times quicker than parsing them, and needs no memory."""
    if not file.seekable():
        return
    if file.seek(0, os.SEEK_END) > 2 * MAX_IMAGES:
        file.seek(0)
        lines = 0
        while (block := file.read(1 << 20)) and b"\n" in block:
            lines += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            if lines > MAX_IMAGES:
                raise too_long(origin)
    file.seek(0)
