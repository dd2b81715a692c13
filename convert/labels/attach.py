"""Giving entries their captions, masks and pairs: from a column, an ending or a folder."""

import posixpath
import re
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.columns import ScalarColumn, ScalarsBuilder, joined
from convert.decode.masks import image_type
from convert.entries import NO_VALUE, Attachment, Entries
from convert.errors import ConvertError, ignoring_damage
from convert.fields import (
    CAPTION,
    CAPTIONS,
    MASK,
    Field,
    List,
    Mask,
    Pair,
    Text,
    free_name,
)
from convert.labels.boxes.coco import Coco
from convert.labels.files import partners
from convert.labels.files.documents import read_documents
from convert.labels.files.matching import Files
from convert.labels.files.names import ENDS_AS_IMAGE
from convert.labels.roles import find_title, plain_title
from convert.labels.rules import Rules
from convert.labels.textfile import TextFile, parse_json
from convert.names import plain_name
from convert.storage.locations import open_input
from convert.storage.root import FileRoot

_HUB_SUFFIX = "_file_name"
_SAMPLED = 50


def with_fields(entries: Entries, root: FileRoot | None, top: str, rules: Rules) -> Entries:
    """`top` is where ROOT lies. A dataset has no `root` of files."""
    guessed = {CAPTION: entries.guessed["captions"]} if "captions" in entries.guessed else {}
    sources, made = {**guessed, **rules.sources}, dict[str, ScalarColumn | Attachment]()
    titles = {name: _title(entries, source) for name, source in sources.items()}
    for name, source in sources.items():
        field = Text() if name == CAPTION else Mask() if name == MASK else Pair()
        if title := titles[name]:
            made |= _from_field(entries, title, name, field, root, top)
        elif (
            name == CAPTION and source.lower().endswith(".json") and not partners.is_ending(source)
        ):
            made |= _as_captions(_from_coco(entries, source))
        else:
            made[name] = partners.find(entries, name, field, source, root, top)
    kept: dict[str, ScalarColumn | Attachment] = {**entries.columns, **entries.attached}
    for title in filter(None, titles.values()):
        kept.pop(title, None)
    if not rules.finds_captions and CAPTION not in rules.titles("--keep"):
        kept.pop(CAPTION, None)
    for title, column in list(kept.items()):
        if root and isinstance(column, ScalarColumn) and _is_hub_image(title, column):
            del kept[title]
            files = _named_files(entries, column, root, top)
            own = title.removesuffix(_HUB_SUFFIX)
            kept[free_name(own, kept)] = Attachment(image_type(own, _first(files, top)), files)
    fields = {free_name(title, made): column for title, column in kept.items()} | made
    entries = replace(
        entries,
        columns={t: own for t, own in fields.items() if isinstance(own, ScalarColumn)},
        attached={t: own for t, own in fields.items() if isinstance(own, Attachment)},
    )
    if isinstance(captions := made.get(CAPTION), ScalarColumn):
        return entries.with_faults(_are_blank(captions), f"its {CAPTION} is missing")
    return entries


def names_images(
    columns: Mapping[str, ScalarColumn], sources: Mapping[str, str]
) -> Callable[[str], bool]:
    """A test of whether a column's cells are the names of masks or pairs."""
    named = {plain_title(source) for name, source in sources.items() if name != CAPTION}
    return lambda title: plain_title(title) in named or _is_hub_image(title, columns[title])


def _title(entries: Entries, source: str) -> str | None:
    """In a folder, .txt is an ending, and never the column `caption`."""
    if source not in entries.others and entries.unit != "record" and partners.is_ending(source):
        return None
    is_coco = source == CAPTION and CAPTIONS in entries.columns
    return find_title(entries, source) or (CAPTIONS if is_coco else None)


def _from_field(
    entries: Entries, title: str, name: str, field: Field, root: FileRoot | None, top: str
) -> dict[str, ScalarColumn | Attachment]:
    if attached := entries.attached.get(title):
        return {name: replace(attached, field=field)}
    column = entries.columns[title]
    if name == CAPTION and not (root and _all_end_as(column, re.compile(rb"\.txt$"))):
        return dict(_as_captions(column))
    if not root or not isinstance(column.field, Text):
        raise ConvertError(
            f"{partners.option_for(name)}: the column {text.show(title)} of {entries.origin} "
            f"holds no images{', nor their names' if root else ''}."
        )
    return {name: Attachment(field, _named_files(entries, column, root, top))}


def _as_captions(column: ScalarColumn) -> dict[str, ScalarColumn]:
    """Loaders take one text, so of several that is the first."""
    if not isinstance(column.field, List):
        return {CAPTION: replace(column, field=Text())}
    firsts = (next((str(one) for one in own or () if one), None) for own in column.all_values())
    return {CAPTION: ScalarsBuilder().extend(firsts).build(), CAPTIONS: column}


def _are_blank(column: ScalarColumn) -> NDArray[np.bool_]:
    blank = column.missing.copy()
    for index in np.flatnonzero(np.diff(column.offsets) < 8).tolist():
        blank[index] |= not column.text(index).strip()
    return blank


def _from_coco(entries: Entries, source: str) -> ScalarColumn:
    """Its names may lack their folders."""
    with open_input(source) as file:
        document = parse_json(TextFile(file, text.show(source)).whole(), text.show(source))
    if not (isinstance(document, dict) and "images" in document):
        raise ConvertError(f'--captions: {text.show(source)} is not COCO JSON, which has "images".')
    listed = Coco(document, text.show(source), Rules()).captions()
    rows = {plain_name(listed.name(index)): index for index in range(len(listed))}
    names = (plain_name(entries.name(index)) for index in range(len(entries)))
    found = (rows.get(name, rows.get(posixpath.basename(name), len(listed))) for name in names)
    captions = joined([listed.columns[CAPTIONS], ScalarColumn.of_runs([(None, 1)])])
    return captions.take(np.fromiter(found, np.uint32))


def _is_hub_image(title: str, column: ScalarColumn) -> bool:
    return title.endswith(_HUB_SUFFIX) and _all_end_as(column, ENDS_AS_IMAGE)


def _all_end_as(column: ScalarColumn, ending: re.Pattern[bytes]) -> bool:
    some = list(map(column.text, np.flatnonzero(~column.missing)[:_SAMPLED].tolist()))
    return bool(some) and all(map(ending.search, some))


def _named_files(entries: Entries, column: ScalarColumn, root: FileRoot, top: str) -> Entries:
    """Where a cell is empty, the image's own name holds the place."""
    blank = _are_blank(column)
    names = bytearray()
    for index, is_blank in enumerate(blank.tolist()):
        names += (entries.name(index) if is_blank else column.text(index)).replace(
            b"\0", b""
        ) + b"\0"
    files = Entries.pack(entries.origin, names, None, entries.lines, unit=entries.unit)
    return Files(root, top, exact=False).match(files).with_faults(blank, NO_VALUE)


def _first(files: Entries, top: str) -> bytes:
    name = files.name(int(files.faults.mask.argmin()) if files.faults else 0)
    with ignoring_damage():  # Its sample will be skipped.
        return read_documents(top, {name}, as_saved=True)[name]
    return b""
