"""A root with a folder for each class, and no list."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from convert import text
from convert.entries import MAX_IMAGES, Entries
from convert.errors import ConvertError, log
from convert.labels.classes import Classes, class_name, sorted_classes
from convert.labels.lines import LineError
from convert.labels.rules import Rules

_JUNK = re.compile(
    rb"(?:^|/)(?:\.(?!\.?/)|(?:__MACOSX|@eaDir|\$RECYCLE\.BIN|System Volume Information)/"
    rb"|(?:(?:eh)?thumbs\.db|desktop\.ini|Icon\r)$)|:Zone\.Identifier$",
    re.IGNORECASE,
)
# Content decides what is an image, so a file is ignored only if its name rules that out.
_NOT_AN_IMAGE = re.compile(
    rb"(?:\.(?:txt|md|rst|csv|tsv|json|jsonl|xml|xmp|aae|ya?ml|toml|ini|cfg|log|html?|pdf|docx?"
    rb"|xlsx?|py|pyc|ipynb|sh|mat|npy|npz|pkl|db|cache|md5|lnk|url|zip|tar|gz|tgz|mp4|mov|avi)"
    rb"|\.(?:mdb|binaryproto|prototxt|caffemodel|pt|pth|h5|cls)|(?:^|/)(?:README|LICEN[CS]E|COPYING))$",
    re.IGNORECASE,
)
SPLITS = {b"train", b"training", b"val", b"valid", b"validation", b"test", b"testing"}


def is_junk(name: bytes) -> bool:
    """Hidden files, and what file managers leave behind."""
    return bool(_JUNK.search(name))


def may_be_image(name: bytes) -> bool:
    return not _NOT_AN_IMAGE.search(name)


def class_folders(
    files: dict[bytes, bytearray], others: list[bytes], origin: str, rules: Rules, packed: bool
) -> Entries:
    """Where the root is `packed` in an archive, one folder around everything names no class."""
    if label := next((name for name in others if name.endswith(b".cls")), None):
        raise ConvertError(
            f"{origin} holds a WebDataset's labels, such as {text.show(label)}. A WebDataset is "
            "read only from plain tars on a disk, with each sample's files together. Download or "
            "decompress it, or pack it with tar --sort=name."
        )
    if others:
        _warn_of_ignored(
            others, origin, "that is not an image" if len(others) == 1 else "that are not images"
        )
    top = enclosing_folder(files) if packed else b""
    if len(files) > 1 and (loose := files.pop(top, None)):
        _warn_of_ignored(loose.split(b"\0")[:-1], origin, "outside the class folders")
    if not rules.classes:
        _refuse_unknown_encoding(files, top, origin, packed)
    named = _class_names(files, top, rules.classes)
    labelled = top not in files
    classes = rules.classes or sorted_classes(named.values(), origin)
    numbers = {f: _class_number(f, named[f], classes, origin) if labelled else 0 for f in files}
    if len(tops := {f[len(top) :].partition(b"/")[0] for f in files}) > 1 and tops <= SPLITS:
        log.warning(
            f"the folders of {origin} look like splits, not classes. Convert each of them alone."
        )
    if labelled and not rules.classes:
        _warn_of_numbering(classes, origin)

    joined, counts = bytearray(), []
    folders = sorted(files, key=lambda folder: (numbers[folder], folder))
    for folder in folders:
        own = sorted(bytes(files.pop(folder)).split(b"\0")[:-1])
        joined += b"".join(folder + name + b"\0" for name in own)
        counts.append(len(own))
    labels = np.repeat(np.array([numbers[folder] for folder in folders], np.int32), counts)
    places = np.arange(1, len(labels) + 1, dtype=np.uint32)
    return dataclasses.replace(
        Entries.pack(origin, joined, labels, places, labelled),
        classes=classes.names if labelled else None,
        unit="",
        values=labels[:, None].astype(np.float64) if labelled and rules.multi_label else None,
    )


def _refuse_unknown_encoding(
    folders: Iterable[bytes], top: bytes, origin: str, packed: bool
) -> None:
    """On a disk, a Western word with a few accents is read as Windows-1252, like a list's text."""
    for folder in folders:
        name = folder[len(top) : -1]
        is_western = not packed and 2 * sum(byte > 127 for byte in name) < len(name)
        if not is_western and name.decode(errors="ignore").encode() != name:
            raise ConvertError(
                f"{text.child_path(origin, folder)}: this folder's name is not UTF-8, and its "
                "encoding cannot be known, so it cannot name a class. Rename it, or unpack the "
                "archive in its own encoding, as with unzip -O gbk."
            )


def _warn_of_numbering(classes: Classes, origin: str) -> None:
    names = classes.names
    if len(names) == 1:
        log.warning(
            f"{origin} has images in only one folder, so all get the class "
            f"'{text.show(names[0])}'. If a file has their labels, give that as LIST."
        )
    elif classes.numerals == len(names):
        moved = [(name, label) for label, name in enumerate(names) if int(name) != label]
        if moved:
            log.warning(
                f"{origin}: folders are numbered in alphabetical order, so the folder "
                f"{moved[0][0]} gets the label {moved[0][1]}. For other labels, list the folders' "
                "names from label 0 on in a file, and give that as --classes."
            )


def _class_names(folders: Iterable[bytes], top: bytes, listed: Classes | None) -> dict[bytes, str]:
    """Two folders are two classes, so names that normalizing would make equal stay as they are."""
    spelled = {f: f[len(top) : -1].decode("utf-8", "surrogateescape") for f in folders}
    tidy = {folder: class_name(folder[len(top) : -1]) for folder in spelled}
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
        if _NOT_AN_IMAGE.search(name):
            others.append(name)
            continue
        cut = name.rfind(b"/") + 1
        files[name[:cut]] += name[cut:] + b"\0"
        if (total := total + 1) > MAX_IMAGES:
            raise ConvertError(f"{origin} is past the limit of {MAX_IMAGES:,} images. Split it.")
    if not files:
        raise ConvertError(
            f"{origin} holds no images. Without a LIST, ROOT needs a folder of them for each class."
        )
    return files, others


def _warn_of_ignored(names: list[bytes] | list[bytearray], origin: str, why: str) -> None:
    example = text.show(bytes(min(names)))
    log.warning(f"{origin}: ignored {text.count(len(names), 'file')} {why}, such as {example}.")


def enclosing_folder(paths: Iterable[bytes]) -> bytes:
    """The one top folder around everything, as an archive often has, if there is one."""
    tops = {b"".join(path.partition(b"/")[:2]) for path in paths}
    return tops.pop() if len(tops) == 1 else b""


def _class_number(folder: bytes, name: str, classes: Classes, origin: str) -> int:
    """Folders below a listed class belong to it."""
    for candidate in (name, class_name(folder[:-1])):
        while candidate:
            if (number := classes.find(candidate)) is not None:
                return number
            candidate = candidate.rpartition("/")[0]
    try:
        return classes.named(name)
    except LineError as error:
        raise ConvertError(f"{text.child_path(origin, folder)}: {error}") from None
