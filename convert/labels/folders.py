"""A ROOT without a LIST, which has a folder for each class."""

import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence, Set

import numpy as np

from convert import text
from convert.columns import ClassColumn, VectorColumn
from convert.entries import HAS_IMAGE, MAX_IMAGES, Entries
from convert.errors import ConvertError, doubt, log
from convert.labels.classes import Classes, class_name, in_order, sorted_classes
from convert.labels.errors import LineError, too_long
from convert.labels.files.left_out import unopened_archives, with_left_out
from convert.labels.files.names import SPLITS, enclosing_folder, is_junk, may_be_image
from convert.labels.rules import Rules
from convert.labels.textfile import as_name, raw, without_query
from convert.paths import is_url
from convert.storage.root import FileRoot, folder_of

_SIDECAR = re.compile(rb"(?i)\.(?:json|txt)$")
_SHARD = re.compile(r"[0-9]{4}\.(?:tar|tgz)")
_OUTSIDE = (
    "it lies outside the class folders. Move it into one, or if ROOT has no classes, move its "
    "folders away"
)
_TRAINING = (b"train", b"training")


def class_folders(
    files: dict[bytes, bytearray],
    others: list[bytes],
    folders: Set[bytes],
    origin: str,
    rules: Rules,
    root: FileRoot,
) -> Entries:
    """`folders` may be empty ones. In an archive, one folder around everything names no class."""
    if label := next((name for name in others if name.endswith(b".cls")), None):
        raise ConvertError(
            f"{origin} holds a WebDataset's labels, such as {text.show(label)}. A WebDataset is "
            "read only from plain tars on a disk, with each sample's files together. Download or "
            "decompress it, or pack it with tar --sort=name."
        )
    top = enclosing_folder(files) if root.is_packed else b""
    if root.is_packed:
        _refuse_late_labels(files, others, origin)
    left_out = unopened_archives(others, files, origin, root.is_archive, rules.may_skip)
    ignored = [name for name in others if name not in left_out]
    for name in bytes(files.pop(top, b"")).split(b"\0")[:-1] if len(files) > 1 else ():
        if HAS_IMAGE.search(name) or b"." not in name:
            left_out[top + name] = _OUTSIDE
        else:
            ignored.append(top + name)
    labelled = top not in files
    empty = _empty_folders(folders, files, others, top) if labelled and not rules.classes else []
    if not rules.classes:
        _refuse_other_layouts(files, others, top, origin)
        _refuse_unknown_encoding([*files, *empty], top, origin, root.is_packed)
    named = _class_names([*files, *empty], top, rules.classes)
    classes = rules.classes or sorted_classes(named.values(), origin)
    numbers = {f: _class_number(f, named[f], classes, origin) if labelled else 0 for f in files}
    if ignored:
        what = "that is not an image" if len(ignored) == 1 else "that are not images"
        log.warning(
            f"{origin}: ignored {text.count(len(ignored), 'file')} {what}, such as "
            f"{text.show(min(ignored))}."
        )
    if empty:
        log.warning(
            f"{text.child_path(origin, empty[0])} is empty, so class "
            f"{classes.named(named[empty[0]])} has no images."
        )
    elif labelled and not rules.classes and len(classes.names) == 1:
        log.warning(
            f"{origin} has images in only one folder, so all get the class "
            f"'{text.show(classes.names[0])}'. If a file has their labels, give that as LIST."
        )

    joined, counts = bytearray(), []
    ordered = sorted(files, key=lambda folder: (numbers[folder], folder))
    for folder in ordered:
        own = sorted(bytes(files.pop(folder)).split(b"\0")[:-1])
        joined += b"".join(folder + name + b"\0" for name in own)
        counts.append(len(own))
    labels = np.repeat(np.array([numbers[folder] for folder in ordered], np.int32), counts)
    are_own_numbers = classes.names == tuple(map(str, range(len(classes.names))))
    column = VectorColumn.of(labels[:, None]) if rules.multi_label else ClassColumn(labels)
    entries = Entries.pack(
        origin,
        joined,
        column.named(classes.names) if labelled else None,
        unit="",
        classes_inferred=labelled and not rules.classes and not are_own_numbers,
    )
    return with_left_out(entries, left_out)


def _parents(name: bytes) -> Iterator[bytes]:
    """The folders above a file or a folder, from the nearest on."""
    while name:
        yield (name := name[: name.rfind(b"/", 0, -1) + 1])


def _empty_folders(
    folders: Set[bytes], files: Collection[bytes], others: list[bytes], top: bytes
) -> list[bytes]:
    """Those that stand where a class would, and so not inside one."""
    if not (bare := {f for f in folders if f not in files and f != top and not is_junk(f)}):
        return []
    around_classes = {parent for folder in files for parent in _parents(folder)}
    with_others = set(map(folder_of, others))
    filled = with_others.union(around_classes, *map(_parents, bare | with_others))
    last_parts = {folder.rsplit(b"/", 2)[-2] for folder in files}  # As in ant/images/.
    return sorted(
        folder
        for folder in bare - filled
        if folder.startswith(top) and not any(parent in files for parent in _parents(folder))
        if next(_parents(folder)) in around_classes or folder.rsplit(b"/", 2)[-2] in last_parts
    )


def _refuse_other_layouts(
    files: Iterable[bytes], others: list[bytes], top: bytes, origin: str
) -> None:
    """Folders that name no classes."""
    parts = [folder[len(top) :].split(b"/") for folder in files]
    around = next(
        (at for at, level in enumerate(zip(*parts, strict=False)) if len({*level}) > 1), 0
    )
    names = {own[around] for own in parts if own[around:]}
    if len(splits := sorted(name for name in names if name.lower() in SPLITS)) > 1:
        first = top + b"/".join([*parts[0][:around], splits[0]])
        doubt(
            f"the folders {', '.join(map(text.show, splits))} of {origin} are splits, not classes. "
            f"Convert each alone, with a ROOT such as {text.child_path(origin, first)}. If they "
            "are classes, list them in a file, and give that as --classes."
        )
    xml = next((name for name in others if re.search(rb"(?:^|/)Annotations/.*\.xml$", name)), None)
    if xml and b"JPEGImages" in names:
        doubt(
            f"{origin} is a Pascal VOC set, whose folders are no classes. Give its JPEGImages as "
            "ROOT, and its Annotations as LIST."
        )


def _refuse_late_labels(files: dict[bytes, bytearray], others: list[bytes], origin: str) -> None:
    """A WebDataset's shard is known by its first samples, so this one was not."""
    stems = {name.rpartition(b".")[0]: name for name in others if _SIDECAR.search(name)}
    if not stems or not (len(files) == 1 or _SHARD.search(origin)):
        return
    images = (f + name for f, own in files.items() for name in bytes(own).split(b"\0")[:-1])
    found = (stems.get(image.rpartition(b".")[0]) for image in images)
    if not next(found) and (label := next(filter(None, found), None)):
        raise ConvertError(
            f"{origin} holds labels or captions, such as {text.show(label)}, but its first images "
            "have none, so it is not read as a WebDataset. Pack it again without the images that "
            "have none, or give a table of the labels as LIST."
        )


def _refuse_unknown_encoding(
    folders: Iterable[bytes], top: bytes, origin: str, is_packed: bool
) -> None:
    """On a disk, a Western word with a few accents is read as a list's text is."""
    for folder in folders:
        name = folder[len(top) : -1]
        is_western = not is_packed and 2 * sum(byte > 127 for byte in name) < len(name)
        if not is_western and name.decode(errors="ignore").encode() != name:
            raise ConvertError(
                f"{text.child_path(origin, folder)}: this folder's name is not UTF-8, so it cannot "
                "name a class. Rename it, or unpack the archive in its own encoding, as with "
                "unzip -O gbk."
            )


def _class_names(folders: Iterable[bytes], top: bytes, listed: Classes | None) -> dict[bytes, str]:
    """Two folders are two classes, so names that normalizing would make equal stay as they are."""
    spelled = {f: as_name(f[len(top) : -1]) for f in folders}
    tidy = {folder: class_name(raw(name)) for folder, name in spelled.items()}
    if listed:
        return {f: spelled[f] if spelled[f] in listed else tidy[f] for f in spelled}
    uses = Counter(tidy.values())
    return {f: spelled[f] if uses[tidy[f]] > 1 or not tidy[f] else tidy[f] for f in spelled}


def by_folder(names: Iterable[bytes], origin: str) -> tuple[dict[bytes, bytearray], list[bytes]]:
    """The images in each folder, and the files that are not images.

    A folder ends in its slash. Its names are joined by NULs, as there may be millions.
    """
    files: dict[bytes, bytearray] = defaultdict(bytearray)
    others, total = [], 0
    for name in names:
        if is_junk(name):
            continue
        if not may_be_image(name):
            others.append(name)
            continue
        cut = name.rfind(b"/") + 1
        files[name[:cut]] += name[cut:] + b"\0"
        if (total := total + 1) > MAX_IMAGES:
            raise too_long(origin, "image")
    if not files:
        raise ConvertError(
            f"{origin} holds no images. Without a LIST, ROOT needs a folder of them for each "
            "class. Archives inside it are not opened."
        )
    return files, others


def _class_number(folder: bytes, name: str, classes: Classes, origin: str) -> int:
    """Folders below a listed class belong to it."""
    for candidate in (name, class_name(as_name(folder[:-1]))):
        while candidate:
            if (number := classes.find(candidate)) is not None:
                return number
            candidate = candidate.rpartition("/")[0]
    try:
        return classes.named(name)
    except LineError as error:
        raise error.at(text.child_path(origin, folder)) from None


def check_siblings(classes: Sequence[str], location: str, root: FileRoot) -> bool:
    """Whether another split lies beside ROOT. Raises if train/ numbers the classes otherwise."""
    path = without_query(location).rstrip("/") if is_url(location) else os.path.abspath(location)
    own = os.fsencode(os.path.basename(path)).lower()
    if own not in SPLITS:
        return False
    siblings = (folder[:-1] for folder in root.folders_beside(b"", 1))
    beside = sorted(name for name in siblings if name.lower() in SPLITS - {own})
    training = [name for name in beside if name.lower() in _TRAINING]
    if own in _TRAINING or not training:
        return bool(beside)
    depth = max(name.count("/") for name in classes) + 1
    folders = {f for f in root.folders_beside(training[0] + b"/", depth) if not is_junk(f)}
    names = {class_name(as_name(folder[:-1])) for folder in folders}
    parents = {name.rpartition("/")[0] for name in names}
    theirs = in_order(names - (parents - set(classes)))
    if names.isdisjoint(classes):  # As in few-shot sets, or where test/images/ has no labels.
        return False
    for number, (name, other) in enumerate(zip(classes, theirs, strict=False)):
        if name != other:
            sibling = text.show(os.path.join(os.path.dirname(path), os.fsdecode(training[0])))
            advice = f"Add --classes {shlex.quote(sibling + '/' * is_url(location))}"
            if not names.issuperset(classes):
                advice = "List the classes of both in a file, and give that to each as --classes"
            doubt(
                f"the number {number} would be '{text.show(name)}' in {text.show(location)}, but "
                f"'{text.show(other)}' in {sibling}. {advice}."
            )
    return True
