"""A ROOT without a LIST, which has a folder for each class, and perhaps one for each split."""

import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace

import numpy as np

from convert import text
from convert.columns import ClassColumn, ScalarColumn, VectorColumn
from convert.entries import HAS_IMAGE, MAX_IMAGES, Entries
from convert.errors import ConvertError, doubt, log
from convert.fields import MASK
from convert.labels.classes import Classes, class_name, in_order, sorted_classes
from convert.labels.errors import LineError, too_long
from convert.labels.files.left_out import unopened_archives, with_left_out
from convert.labels.files.names import SPLITS, enclosing_folder, is_junk, may_be_image
from convert.labels.rules import Rules
from convert.labels.splits import InSplit, split_folders
from convert.labels.textfile import as_name, raw, without_query
from convert.paths import is_url
from convert.storage.root import FileRoot, folder_of

_ANY_IMAGES = re.compile(rb"(?i)(jpeg)?images?|imgs?|data|test|unknown|unlabell?ed|unsup")
_SIDECAR = re.compile(rb"(?i)\.(?:json|txt)$")
_SHARD = re.compile(r"[0-9]{4}\.(?:tar|tgz)")
_OUTSIDE_SPLITS = "it lies outside the folders of the splits. Move it into one"
_OUTSIDE = (
    "it lies outside the class folders. Move it into one, or if ROOT has no classes, add --nolabel"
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
            f"{origin} holds a WebDataset's labels, such as {text.show(label)}. Pack its files "
            "with tar. If it is a tar at a URL with a query or a chain, download it."
        )
    top = enclosing_folder(files) if root.is_packed else b""
    if root.is_packed:
        _refuse_late_labels(files, others, origin)
    left_out = unopened_archives(others, files, origin, root.is_archive, rules.may_skip)
    ignored = [name for name in others if name not in left_out]
    empty = (
        [] if rules.classes or not rules.has_label else _empty_folders(folders, files, others, top)
    )
    places = {} if _lists_splits(rules.classes) else split_folders(files, empty, origin)
    paths = _class_paths([*files, *empty], places, top, files, bool(rules.sources))
    if not rules.has_label or (MASK in rules.sources and not rules.classes and _are_apart(places)):
        paths = dict.fromkeys(files.keys() & places if places else files, b"")
    for folder in [folder for folder in files if folder not in paths]:
        for name in bytes(files.pop(folder)).split(b"\0")[:-1]:
            if HAS_IMAGE.search(name) or b"." not in name:
                left_out[folder + name] = (
                    _OUTSIDE_SPLITS if places and folder not in places else _OUTSIDE
                )
            else:
                ignored.append(folder + name)
    if ignored:
        what = "that is not an image" if len(ignored) == 1 else "that are not images"
        log.warning(
            f"{origin}: ignored {text.count(len(ignored), 'file')} {what}, such as "
            f"{text.show(min(ignored))}."
        )
    paths = {folder: path for folder, path in paths.items() if path}
    classes, numbers = _numbered(paths, files, origin, rules, root.is_packed)
    splits = {folder: places[folder].split if places else "" for folder in files}
    ordered = sorted(files, key=lambda folder: (splits[folder], numbers.get(folder, -1), folder))
    joined, counts = bytearray(), []
    for folder in ordered:
        own = sorted(bytes(files.pop(folder)).split(b"\0")[:-1])
        joined += b"".join(folder + name + b"\0" for name in own)
        counts.append(len(own))
    labels = np.repeat(np.array([numbers.get(folder, -1) for folder in ordered], np.int32), counts)
    are_own_numbers = classes.names == tuple(map(str, range(len(classes.names))))
    column = VectorColumn.of(labels[:, None]) if rules.multi_label else ClassColumn(labels)
    runs = zip(map(splits.get, ordered), counts, strict=True)
    entries = Entries.pack(
        origin,
        joined,
        column.named(classes.names) if paths else None,
        unit="",
        folds=ScalarColumn.of_runs(runs) if places else None,
        classes_inferred=bool(paths) and not rules.classes and not are_own_numbers,
    )
    return with_left_out(entries, left_out)


def _are_apart(places: Mapping[bytes, InSplit]) -> bool:
    """Whether no two splits share a folder, as with Cityscapes' cities. Those are no classes."""
    own = set(places.values())
    paths = {place.path for place in own if place.path and not _ANY_IMAGES.fullmatch(place.path)}
    return len({place.split for place in own}) > 1 and len(paths) == len(own)


def _lists_splits(classes: Classes | None) -> bool:
    """Whether --classes takes folders such as train or train/cat for classes."""
    names = (raw(name).lower().split(b"/") for name in (classes.names if classes else ()))
    return len({part for name in names for part in name} & SPLITS) > 1


def _class_paths(
    folders: list[bytes],
    places: Mapping[bytes, InSplit],
    top: bytes,
    filled: Collection[bytes],
    has_fields: bool,
) -> dict[bytes, bytes]:
    """What names each folder's class. It is empty where a whole split has none, and a folder is
    left out if its images lie beside those that have one."""
    by_split = defaultdict[str, dict[bytes, bytes]](dict)
    for folder in (folder for folder in folders if folder in places or not places):
        split, path = places.get(folder) or ("", folder[len(top) : -1])
        by_split[split][folder] = path
    uses = Counter(path for own in by_split.values() for path in set(own.values()))
    paths, is_common = dict[bytes, bytes](), len(uses) == 1
    for own in by_split.values():
        first, *more = {path for folder, path in own.items() if folder in filled} or [b""]
        holds_any = places and _ANY_IMAGES.fullmatch(first) and (is_common or uses[first] == 1)
        if not more and (not first or holds_any or (has_fields and is_common)):
            paths |= dict.fromkeys(own, b"")
        else:
            paths |= {folder: path for folder, path in own.items() if path}
    return paths


def _numbered(
    paths: dict[bytes, bytes], filled: Collection[bytes], origin: str, rules: Rules, is_packed: bool
) -> tuple[Classes, dict[bytes, int]]:
    """The classes, and the number of each folder that has images."""
    if not rules.classes:
        _refuse_unknown_encoding(paths, origin, is_packed)
    named = _class_names(set(paths.values()), rules.classes)
    classes = rules.classes or sorted_classes(named.values(), origin)
    numbers = {f: _class_number(f, named[paths[f]], classes, origin) for f in filled if f in paths}
    used = {paths[folder] for folder in numbers}
    if empty := [folder for folder, path in paths.items() if path not in used]:
        log.warning(
            f"{text.child_path(origin, empty[0])} is empty, so class "
            f"{classes.named(named[paths[empty[0]]])} has no images."
        )
    elif not rules.classes and len(classes.names) == 1:
        log.warning(
            f"{origin} has images in only one folder, so all get the class "
            f"'{text.show(classes.names[0])}'. If a file has their labels, give that as LIST. "
            "For none, add --nolabel."
        )
    if paths and (bare := [folder for folder in filled if folder not in paths]):
        log.warning(f"{text.child_path(origin, bare[0])} has no classes, so its images get -1.")
    return classes, numbers


def parents(name: bytes) -> Iterator[bytes]:
    """The folders above a file or a folder, from the nearest on."""
    while name:
        yield (name := name[: name.rfind(b"/", 0, -1) + 1])


def _empty_folders(
    folders: Set[bytes], files: Collection[bytes], others: list[bytes], top: bytes
) -> list[bytes]:
    """Those that stand where a class would, and so not inside one."""
    if not (bare := {f for f in folders if f not in files and f != top and not is_junk(f)}):
        return []
    around_classes = {parent for folder in files for parent in parents(folder)}
    with_others = set(map(folder_of, others))
    filled = with_others.union(around_classes, *map(parents, bare | with_others))
    last_parts = {folder.rsplit(b"/", 2)[-2] for folder in files if folder}  # As in ant/images/.
    return sorted(
        folder
        for folder in bare - filled
        if folder.startswith(top) and not any(up in files and up != top for up in parents(folder))
        if next(parents(folder)) in around_classes or folder.rsplit(b"/", 2)[-2] in last_parts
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


def _refuse_unknown_encoding(paths: Mapping[bytes, bytes], origin: str, is_packed: bool) -> None:
    """On a disk, a Western word with a few accents is read as a list's text is."""
    for folder, name in paths.items():
        is_western = not is_packed and 2 * sum(byte > 127 for byte in name) < len(name)
        if not is_western and name.decode(errors="ignore").encode() != name:
            raise ConvertError(
                f"{text.child_path(origin, folder)}: this folder's name is not UTF-8, so it cannot "
                "name a class. Rename it, or unpack the archive in its own encoding, as with "
                "unzip -O gbk."
            )


def _class_names(paths: Iterable[bytes], listed: Classes | None) -> dict[bytes, str]:
    """Two folders are two classes, so names that normalizing would make equal stay as they are."""
    spelled = {path: as_name(path) for path in paths}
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


def with_own_split(entries: Entries, location: str) -> Entries:
    """A ROOT that is called val or test is that split."""
    name = os.path.basename(_whole_path(location))
    if entries.folds or os.fsencode(name).lower() not in SPLITS - {*_TRAINING}:
        return entries
    return replace(entries, folds=ScalarColumn.of_runs([(name, len(entries))]))


def _whole_path(location: str) -> str:
    return without_query(location).rstrip("/") if is_url(location) else os.path.abspath(location)


def check_siblings(classes: Sequence[str], location: str, root: FileRoot) -> bool:
    """Whether another split lies beside ROOT. Raises if train/ numbers the classes otherwise."""
    path = _whole_path(location)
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
