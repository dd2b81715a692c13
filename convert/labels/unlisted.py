"""From a ROOT without a LIST to entries: class folders, a YOLO set, or a folder with metadata."""

import posixpath
import re
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.columns import BoxColumn, ScalarColumn, ScalarsBuilder, joined
from convert.entries import Entries
from convert.errors import ConvertError, log
from convert.fields import CAPTION
from convert.labels import attach, layouts
from convert.labels.boxes import objects, yolo
from convert.labels.files import partners
from convert.labels.files.matching import Files
from convert.labels.folders import by_folder, class_folders, parents
from convert.labels.guess.kind import Guess, Kind
from convert.labels.load import check_name_lengths, finished, read_entries
from convert.labels.roles import COLUMN_OPTIONS, only_kept, with_classes, with_roles
from convert.labels.rules import Rules
from convert.labels.stray_masks import without_masks
from convert.labels.textfile import as_name, raw
from convert.names import plain_name
from convert.plan import name_hashes
from convert.storage.locations import open_input
from convert.storage.root import FileRoot, folder_of

_METADATA = re.compile(rb"(^|/)metadata\.(jsonl|csv|parquet)$")
_CAPTION_TITLES = (CAPTION, "text", "prompt")


def read_folders(
    top: str, names: Iterable[bytes], root: FileRoot, rules: Rules, outputs: list[bytes]
) -> Entries:
    """`outputs` are the paths that the job writes, from ROOT on."""
    origin, ours = text.show(top), [path + b"/" for path in outputs]
    is_attached = partners.tester(rules.sources, top)
    files, others = by_folder((name for name in names if not is_attached(name)), origin)
    partners.drop_partners(files, rules.sources)
    ours += filter(is_attached, root.folders)
    folders = _apart_from(ours, root.folders)
    tables = sorted(filter(_METADATA.search, others))
    if tables and (rules.finds_fields or rules.columns):
        others = [name for name in others if name not in tables]
        return _with_metadata(tables, files, others, top, root, rules)
    if tables and not rules.keep_word():
        log.warning(
            f"{text.child_path(origin, tables[0])} is not read, since this format has no place for "
            "columns. If it has the labels, name theirs with --label-column."
        )
    wants_captions = rules.titles("--keep") == [CAPTION]
    rules.refuse_columns(
        origin, "a folder of images", ["--box-format none"] + ["--keep"] * wants_captions
    )
    has_rows = layouts.has_yolo_rows(files, others, top)
    if rules.box_format != "none":
        if has_rows or yolo.has_layout(files, others):
            return finished(yolo.from_root(top, root, None, rules), Guess(Kind.YOLO_SET), rules)
        if not (rules.classes or rules.sources):
            layouts.refuse_annotations(files, others, top)
    if not rules.classes:
        every, files = files, without_masks(files, top, rules)
        folders = _apart_from(every.keys() - files, folders)
    ending, may_guess = None, rules.finds_fields and rules.finds_captions and not has_rows
    if CAPTION not in rules.sources and (wants_captions or may_guess):
        ending = layouts.caption_ending(files, others, 0 if wants_captions else 0.5)
        ending = ending or (layouts.CAPTION_ENDINGS[0] if wants_captions else None)
    if ending:
        others = [name for name in others if not name.endswith(ending.encode())]
        rules = replace(rules, sources={**rules.sources, CAPTION: ending})
    if layouts.is_downloaded(others):
        rules = replace(rules, has_label=False)
    entries = check_name_lengths(class_folders(files, others, folders, origin, rules, root))
    return replace(entries, guessed={"captions": ending} if ending else {})


def _apart_from(taken: Collection[bytes], folders: Iterable[bytes]) -> set[bytes]:
    """Those that lie neither around one of the `taken` folders nor inside one."""
    own = set(taken)
    around = own.union(*map(parents, own))
    return {f for f in folders if f not in around and own.isdisjoint(parents(f))}


def _with_metadata(
    tables: list[bytes],
    files: dict[bytes, bytearray],
    others: list[bytes],
    top: str,
    root: FileRoot,
    rules: Rules,
) -> Entries:
    """Hugging Face's image folders. Their tables give the fields, and their folders the splits."""
    origin = text.show(top)
    rules.refuse_columns(origin, "a folder of images", COLUMN_OPTIONS)
    listed = _read_tables(tables, top, root, rules)
    known = {plain_name(listed.name(index)) for index in range(len(listed))}
    is_image = attach.names_images(listed.columns, rules.sources)
    known.update(
        plain_name(own.text(index))
        for title, own in listed.columns.items()
        if is_image(title)
        for index in range(len(own))
    )
    found = [f + name for f, own in files.items() for name in bytes(own).split(b"\0")[:-1]]
    unlisted = [name for name in found if plain_name(name) not in known]
    images = by_folder([*map(listed.name, range(len(listed))), *unlisted], origin)[0]
    has_boxes = objects.find(listed) is not None and rules.box_format != "none"
    has_classes = rules.has_label and not has_boxes and "--label-column" not in rules.columns
    # As beside any other field, a single folder is no class.
    layout = replace(rules, has_label=has_classes, sources={CAPTION: ""}, classes=None)
    entries = class_folders(images, others, set(), origin, layout, root)
    rows = _rows_of(entries, listed)
    nothing = ScalarColumn.of_runs([(None, 1)])
    columns = {title: joined([own, nothing]).take(rows) for title, own in listed.columns.items()}
    entries = replace(entries, columns=columns)
    for title in sorted(set(map(posixpath.basename, tables))):
        covered = tuple(folder_of(table) for table in tables if table.endswith(title))
        absent = np.array([entries.name(at).startswith(covered) for at in range(len(entries))])
        reason = f"it is not in {text.show(title)}"
        entries = entries.with_faults(absent & (rows == len(listed)), reason)
    present, names = set(map(plain_name, found + others)), map(entries.name, range(len(entries)))
    gone = [not (name.startswith((b"/", b"../")) or plain_name(name) in present) for name in names]
    entries = entries.with_faults(np.array(gone), "the file is missing")
    if entries.label and rules.classes:
        entries = replace(entries, label=with_classes(entries.label, rules.classes, origin))
    entries = with_roles(entries, rules, finds_label=True)
    if CAPTION not in rules.sources and rules.finds_captions and "--keep" not in rules.columns:
        texts = (t for t in _CAPTION_TITLES if t in entries.columns)
        entries = replace(entries, guessed={"captions": own} if (own := next(texts, None)) else {})
    reading = f"Read with {text.show(tables[0])}{' and others' if tables[1:] else ''}."
    return replace(check_name_lengths(only_kept(entries, rules)), reading=reading)


def _read_tables(tables: list[bytes], top: str, root: FileRoot, rules: Rules) -> Entries:
    """All their rows and columns. Names become paths from ROOT on."""
    chosen = {"--keep": ("all",)} | {
        k: v for k, v in rules.columns.items() if k == "--image-column"
    }
    plain = Rules(columns=chosen, box_format=rules.box_format, has_label=False, join_splits=True)
    names, parts = bytearray(), []
    for table in tables:
        folder, location = folder_of(table), posixpath.join(top, as_name(table))
        with open_input(location) as file:
            files = Files(root, top, exact=False, folder=folder)
            own = read_entries(file, text.show(location), files, plain)
        if isinstance(own.label, BoxColumn):
            raise ConvertError(
                f"{own.origin} has a box on each row. Give it as LIST, and its folder as ROOT."
            )
        names += b"".join(_path(folder, own.name(at)) + b"\0" for at in range(len(own)))
        is_image = attach.names_images(own.columns, rules.sources)
        parts.append(
            {t: _under(folder, cells) if is_image(t) else cells for t, cells in own.columns.items()}
            | {"": ScalarColumn.of_runs([(None, len(own))])}
        )
    titles = dict.fromkeys(title for part in parts for title in part if title)
    columns = {title: joined([part.get(title) or part[""] for part in parts]) for title in titles}
    return Entries.pack(text.show(top), names, None, columns=columns)


def _path(folder: bytes, name: bytes) -> bytes:
    return posixpath.normpath(folder + name.replace(b"\\", b"/"))


def _under(folder: bytes, names: ScalarColumn) -> ScalarColumn:
    paths = (as_name(_path(folder, raw(str(n)))) if n else None for n in names.all_values())
    return ScalarsBuilder().extend(paths).build()


def _rows_of(entries: Entries, listed: Entries) -> NDArray[np.uint32]:
    """Each entry's row, or else the number of rows. An image on two rows has an entry for each."""
    ours, theirs = name_hashes(entries), name_hashes(listed)
    rows = np.full(len(entries), len(listed), np.uint32)
    have, wanted = np.flatnonzero(np.isin(ours, theirs)), np.flatnonzero(np.isin(theirs, ours))
    by_name = have[np.argsort(ours[have], kind="stable")]
    rows[by_name] = wanted[np.argsort(theirs[wanted], kind="stable")]
    return rows
