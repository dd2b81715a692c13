"""A LIST's content tells which reader it needs."""

import io
import itertools
import os
import re
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from convert import catalog, text
from convert.catalog import FORMATS
from convert.entries import HAS_IMAGE, MAX_IMAGES, MAX_NAME_BYTES, Entries
from convert.errors import ConvertError
from convert.job import PathLike
from convert.labels import devkit, skipped, tables
from convert.labels.boxes.coco import parse_json
from convert.labels.boxes.table import box_columns, parse_box_table
from convert.labels.boxes.voc import MAX_XML_BYTES, parse_voc
from convert.labels.folders import is_junk
from convert.labels.lines import USUAL_SUFFIXES, fields
from convert.labels.listfile import parse_list, warn_of_heading
from convert.labels.rules import Rules, too_long
from convert.labels.spelling import respell
from convert.labels.tables import Table, find_table
from convert.labels.textfile import TextFile, raw
from convert.storage.archive import Archive
from convert.storage.folder import Folder
from convert.storage.locations import open_input
from convert.storage.root import Exists, FileRoot

_JSON = re.compile(r"(\[\s*)?\{\s*[\"'}]|[\[{][ \t]*[\r\n]|\[\s*\]\s*$")
_XML = re.compile(r"<(\?xml|!|annotations?\b|\w+[^<>]*>\s*<annotation\b)")


def read_list(
    location: PathLike, root: FileRoot, rules: Rules, to: str, retry_seconds: float
) -> Entries:
    if devkit.is_ground_truth(location):
        return devkit.load_ground_truth(location, rules)
    origin, documents = text.show(location), _xml_files(location, retry_seconds)
    # For VOC, one likely name after another is tried, so a guess would take the first.
    exists = root.finder(exact=documents is not None or origin.lower().endswith(".xml"))
    if documents is not None:
        return _annotation_folder(documents, origin, exists, rules, to)
    with open_input(location) as file:
        return read_entries(file, origin, exists, rules, to)


def read_entries(file: BinaryIO, origin: str, exists: Exists, rules: Rules, to: str) -> Entries:
    return checked(respell(parse(file, origin, exists, rules, to), exists))


def _annotation_folder(
    documents: dict[bytes, bytes], origin: str, exists: Exists, rules: Rules, to: str
) -> Entries:
    if not documents:
        raise ConvertError(
            f"{origin} is a folder, and holds no Pascal VOC XML files. Give a file as "
            "LIST, or no LIST if ROOT has a folder for each class."
        )
    check_boxes_fit(origin, rules, to)
    named = (
        (path, f"{origin.rstrip('/')}/{text.show(path)}", documents.pop(path))
        for path in sorted(documents)
    )
    return checked(respell(parse_voc(named, origin, exists, rules.classes), exists))


def _xml_files(folder: PathLike, retry_seconds: float) -> dict[bytes, bytes] | None:
    """The content of each, if LIST is a folder: on a disk, or in an archive."""
    location, files = os.fsdecode(folder), {}
    if os.path.isdir(location):
        for path in filter(_is_xml, Folder(location, retry_seconds).names()):
            with open_input(whole := os.path.join(location, os.fsdecode(path))) as file:
                files[path] = TextFile(file, text.show(whole)).whole(MAX_XML_BYTES)
        return files
    archive = None if os.path.splitext(location)[1] else Archive.find(location, retry_seconds)
    if not archive or not archive.inside:
        return None
    with archive.walk() as walk:
        for member in walk:
            if (name := archive.relative(member)) and _is_xml(name) and not member.link:
                origin = f"{text.show(location)}/{text.show(name)}"
                files[name] = TextFile(io.BytesIO(archive.document(member)), origin).whole(
                    MAX_XML_BYTES
                )
    return files or None


def _is_xml(name: bytes) -> bool:
    return name.lower().endswith(b".xml") and not is_junk(name)


def checked(entries: Entries) -> Entries:
    lengths = np.diff(entries.offsets)
    if lengths[longest := int(lengths.argmax())] - 1 > MAX_NAME_BYTES:
        raise ConvertError(
            f"{entries.origin}:{entries.lines[longest]}: the name "
            f"{text.show(entries.name(longest)[:60])}... is past the limit of {MAX_NAME_BYTES} "
            "bytes that a key holds. Move its first folders into ROOT."
        )
    return entries


def parse(file: BinaryIO, origin: str, exists: Exists, rules: Rules, to: str) -> Entries:
    content = TextFile(file, origin)
    start = content.start
    if _JSON.match(start) or ("{" in start and origin.lower().endswith(".json")):
        check_boxes_fit(origin, rules, to)
        return parse_json(content.whole(), origin, rules.classes)
    if _XML.match(start) or ("<" in start and origin.lower().endswith(".xml")):
        check_boxes_fit(origin, rules, to)
        document = raw(os.path.basename(origin)), origin, content.whole(MAX_XML_BYTES)
        return parse_voc([document], origin, exists, rules.classes)
    _refuse_long_list(file, origin)
    if start.startswith(skipped.HEADER.decode()) and "\0" not in start:
        return skipped.parse_skipped(skipped.as_written(content.whole()), origin, rules)
    rest = content.lines()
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
    if not FORMATS[to].boxes:
        raise ConvertError(
            f"{origin} is read as object annotations, and {to} records have no place for boxes. "
            f"Use --to {catalog.FOR_BOXES}.{advice}"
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
    position = file.tell()
    if file.seek(0, os.SEEK_END) > 2 * MAX_IMAGES:
        file.seek(0)
        lines = 0
        while (block := file.read(1 << 20)) and b"\n" in block:
            lines += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            if lines > MAX_IMAGES:
                raise too_long(origin)
    file.seek(position)
