"""YOLO sets: a text file of boxes for each image, and perhaps a data.yaml with names and splits."""

import io
import posixpath
import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import filterfalse

from convert import text
from convert.columns import ScalarsBuilder
from convert.entries import Entries
from convert.errors import ConvertError, log
from convert.labels.boxes import yolo_rows
from convert.labels.boxes.builder import BoxError, BoxesBuilder, number
from convert.labels.boxes.yolo_description import (
    Description,
    find_description,
    may_name_classes,
    read_description,
)
from convert.labels.classes import MAX_UNNAMED_CLASSES, Classes
from convert.labels.files import partners
from convert.labels.files.documents import read_documents
from convert.labels.files.left_out import unopened_archives, with_left_out
from convert.labels.files.names import (
    ENDS_AS_IMAGE,
    SPLITS,
    enclosing_folder,
    is_junk,
    may_be_image,
)
from convert.labels.rules import Rules
from convert.labels.textfile import TextFile, raw, suffix_of
from convert.names import plain_name
from convert.storage.root import FileRoot, folder_of

_Documents = dict[bytes, bytes]
_BACKGROUND = re.compile(rb"(?i)background|negative|(?:^|/)(?:bg|neg|empty)(?:/|$)")


def has_layout(files: Mapping[bytes, bytearray], others: Collection[bytes]) -> bool:
    """Whether a folder called images has a counterpart called labels, with text files in it, or
    the text files lie beside the images, as Darknet has them. `files` are the images by folder."""
    folders = {folder_of(name) for name in others if name.endswith(b".txt")}
    pairs = ((folder, _label_path(folder)) for folder in files)
    if any(labels != images and labels in folders for images, labels in pairs):
        return True
    # Class folders may have a classes.txt too, and a caption beside each image.
    marks = {b"obj.names", b"data.yaml"} | ({b"classes.txt"} if len(files) == 1 else set())
    if marks.isdisjoint(map(posixpath.basename, others)):
        return False
    images = (f + name for f in folders & files.keys() for name in bytes(files[f]).split(b"\0"))
    return not {_stem(name) + b".txt" for name in images}.isdisjoint(others)


def from_labels(folder: str, names: list[bytes], root: FileRoot, rules: Rules) -> Entries:
    """LIST is the folder of text files, which has these `names`. ROOT is that of the images, or
    one above it."""
    origin, texts = text.show(folder), _text_files(names)

    def label_file(image: bytes) -> bytes:
        own = plain_name(_stem(image))
        tried = own, _label_path(own), (b"/" + own).rpartition(b"/images/")[2]
        return next((texts[stem] for stem in tried if stem in texts), b"")

    files = {image: label_file(image) for image in _images(root.names(), texts)}
    wanted = {*files.values(), *filter(may_name_classes, names)}
    documents = read_documents(folder, wanted - {b""})
    description = find_description(documents, folder, above=True)
    doubts = _check_pairs(files, documents, texts.values(), origin)
    return _entries(files, doubts, documents, origin, origin, description, rules.classes)


def from_root(location: str, root: FileRoot, listed: str | None, rules: Rules) -> Entries:
    """ROOT holds the whole set. LIST, if there is one, is its data.yaml."""
    description = read_description(listed) if listed else None
    shown, names = text.show(location), [name for name in root.names() if not is_junk(name)]
    is_attached = partners.tester(rules.sources, location)
    images, texts = _images(filterfalse(is_attached, names), {}), _text_files(names)

    def label_file(image: bytes) -> bytes:
        own = plain_name(_stem(image))
        return texts.get(_label_path(own)) or texts.get(own, b"")

    wanted = {*map(label_file, images), *filter(may_name_classes, () if listed else names)}
    documents = read_documents(location, wanted - {b""})
    description = description or find_description(documents, location, above=False)
    if description.splits:
        lists = _split_lists(description, names, location)
        folds = _listed_folds(description, images, lists, shown)
    else:
        lists, folds = {}, _folder_folds(images)
    files = {image: label_file(image) for image in folds or images}
    origin = text.show(listed) if listed else shown
    doubts = _check_pairs(files, documents, set(texts.values()) - lists.keys(), origin)
    entries = _entries(files, doubts, documents, origin, shown, description, rules.classes)
    if folds:
        entries = replace(
            entries, folds=ScalarsBuilder().extend(folds.values()).build(), declares_splits=True
        )
    unpacked = {name[: name.find(b"/") + 1] for name in images}
    left_out = unopened_archives(names, unpacked, shown, root.is_archive, rules.may_skip)
    name = posixpath.basename(description.origin)
    reason = f"it is in none of the splits of {name}. Correct the paths there"
    left_out |= {image: reason for image in images if image not in files}
    return with_left_out(entries, left_out)


def _images(names: Iterable[bytes], texts: dict[bytes, bytes]) -> list[bytes]:
    """A file with an unknown ending is judged by its content, if it lies in a folder called images
    or one of the `texts` is its label file. Beside an image of its name, it is that one's own."""
    files = {name for name in names if not is_junk(name)}
    images = set(filter(ENDS_AS_IMAGE.search, files))
    unknown = list(filter(may_be_image, files - images))
    stems = set(map(_stem, images)) if unknown else set()
    for name in unknown:
        likely = b"/images/" in b"/" + name or plain_name(_stem(name)) in texts
        if likely and _stem(name) not in stems:
            images.add(name)
    return sorted(images)


def _text_files(names: Iterable[bytes]) -> dict[bytes, bytes]:
    """By their plain names without the ending."""
    return {plain_name(name[:-4]): name for name in sorted(names) if name[-4:].lower() == b".txt"}


def _stem(name: bytes) -> bytes:
    return posixpath.splitext(name)[0]


def _label_path(path: bytes) -> bytes:
    """The path with its last `images` folder replaced by `labels`."""
    return b"/labels/".join((b"/" + path).rsplit(b"/images/", 1))[1:]


def _suffixes(path: bytes, top: bytes) -> Iterator[bytes]:
    """The path's suffixes under `top`, longest first: it may come from another machine."""
    parts = plain_name(path).split(b"/")
    return (top + b"/".join(parts[cut:]) for cut in range(len(parts)))


def _split_lists(description: Description, names: list[bytes], location: str) -> _Documents:
    """The text files that may list the images of a split."""
    paths = (path for own in description.splits.values() for path in own)
    ends = {posixpath.basename(plain_name(raw(p))) for p in paths if suffix_of(p) == ".txt"}
    wanted = {name for name in names if ends and posixpath.basename(plain_name(name)) in ends}
    return read_documents(location, wanted)


class _Files:
    """The images and the lists of a set, by their plain names."""

    def __init__(self, images: list[bytes], lists: _Documents) -> None:
        self._images = {plain_name(name): name for name in images}
        self._sorted = sorted((plain_name(name), name) for name in images)
        self._lists = {plain_name(name): content for name, content in lists.items()}

    def of_split(self, path: bytes, top: bytes) -> list[bytes]:
        """The images in the folder that a split names, or in its text file."""
        for cut, ending in enumerate(_suffixes(path, top)):
            if ending in self._lists:
                return self._listed_in(ending, top)
            if cut and ending == top + b"images" and SPLITS & set(path.split(b"/")):
                break  # This is not that split's own folder.
            # In sorted order, 0 is the character after the slash.
            start, stop = (bisect_left(self._sorted, (ending + end,)) for end in (b"/", b"0"))
            if start < stop:
                return sorted(name for _, name in self._sorted[start:stop])
        return []

    def _listed_in(self, path: bytes, top: bytes) -> list[bytes]:
        blocks = TextFile(io.BytesIO(self._lists[path]), text.show(path)).lines()
        lines = (line.strip() for _, block in blocks for line in block.splitlines())
        beside, found = folder_of(path), []
        for line in filter(None, lines):
            tried = [*_suffixes(line, beside), *_suffixes(line, top)]
            found.append(next(filter(None, map(self._images.get, tried)), tried[0]))
        return found


def _listed_folds(
    description: Description, images: list[bytes], lists: _Documents, root: str
) -> dict[bytes, str]:
    around = enclosing_folder(map(plain_name, images))
    files, folds, repeats = _Files(images, lists), dict[bytes, str](), 0
    missing = []
    for split, paths in description.splits.items():
        for path in paths:
            whole = raw(posixpath.join(description.top, path))
            found = files.of_split(whole, b"") or files.of_split(whole, around)
            if not found:
                missing.append(f"{split}: {text.show(path)}")
            repeats += sum(folds.setdefault(image, split) != split for image in found)
    if missing:
        problem = f"{description.origin}: {root} has no images for {', '.join(missing)}."
        if not folds:
            raise ConvertError(f"{problem} As ROOT, give the folder in which those paths begin.")
        log.warning(f"{problem} The other splits are converted.")
    if repeats:
        log.warning(
            f"{description.origin}: an image that is in several splits ({repeats:,} in all) is "
            "stored only in the first."
        )
    return folds


def _folder_folds(images: list[bytes]) -> dict[bytes, str]:
    """Where each image lies in a folder such as train or val, and there are several."""
    found = {n: next((p for p in n.split(b"/")[::-1] if p in SPLITS), b"").decode() for n in images}
    return found if all(found.values()) and len(set(found.values())) > 1 else {}


def _entries(
    files: dict[bytes, bytes],
    doubts: dict[bytes, str],
    documents: _Documents,
    origin: str,
    folder: str,
    description: Description,
    classes: Classes | None,
) -> Entries:
    """`files` has each image's text file, or b"". They lie in `folder`."""
    source = description.origin if description.names else classes.origin if classes else ""
    contents = {text.child_path(folder, p): documents[p] for p in files.values() if p}
    if not (names := description.names or list(classes.names if classes else ())):
        names = _numbers_as_names(contents, description)
        log.warning(f"{origin}: no file names the classes. Give one as --classes to name them.")
    if len(set(names)) < len(names) or not all(names):
        raise ConvertError(f"{source}: each class needs a name of its own.")
    to_edges = yolo_rows.reader_for(contents, description.task)
    builder, outlines = BoxesBuilder(origin, classes or Classes(names, source), fractions=True), 0
    for place, (image, path) in enumerate(files.items(), 1):
        index, shown = builder.image(image, place), text.child_path(folder, path)
        if image in doubts:
            builder.skip(index, doubts[image])
        for line, row in enumerate(documents.get(path, b"").splitlines(), 1):
            if not (cells := row.decode(errors="replace").split()):
                continue
            with builder.one_box(index, f"{shown}:{line}"):
                kind, *values = (number(cell, "a value") for cell in cells)
                if kind % 1 or not 0 <= kind < len(names):
                    raise BoxError(f"the set has no class {cells[0]}")
                builder.box(index, names[int(kind)], to_edges(values))
                outlines += len(values) > 4
    if outlines:
        log.warning(
            f"{origin}: only the upright box is stored for each outline, rotated box or row with "
            f"extra values ({outlines:,} in all)."
        )
    return replace(builder.entries(), reading=source and f"The classes are those of {source}.")


def _numbers_as_names(contents: dict[str, bytes], description: Description) -> list[str]:
    """The names 0, 1, ... for all the classes that are declared, or else up to the highest."""
    count, where = description.class_count, description.origin
    for shown, content in () if count else contents.items():
        for row in re.finditer(rb"(?m)^[ \t]*([0-9]{1,9})\b", content):
            if int(row[1]) >= count:
                count, where = int(row[1]) + 1, shown
    if count > MAX_UNNAMED_CLASSES:
        raise ConvertError(
            f"{where}: the class {count - 1} is past the limit of {MAX_UNNAMED_CLASSES:,} classes "
            "without names. Correct it, or give a file of names as --classes."
        )
    return list(map(str, range(max(count, 1))))


def _check_pairs(
    files: dict[bytes, bytes], documents: _Documents, texts: Iterable[bytes], origin: str
) -> dict[bytes, str]:
    """The images that lack a label file and yet may not be background, each with the reason.

    `texts` are all the text files. Only those of an image were read.
    """
    owners: dict[bytes, bytes] = {}
    for image, path in files.items():
        if path and owners.setdefault(path, image) != image and documents[path].strip():
            raise ConvertError(
                f"{origin}: {text.show(path)} may hold the boxes of {text.show(owners[path])} or "
                f"of {text.show(image)}. Rename one of them, or move it away."
            )
    if not owners:
        raise ConvertError(
            f"{origin}: no image under ROOT has a YOLO text file of its name. Check ROOT."
        )
    folders = set(map(posixpath.dirname, owners))
    unused = [
        path
        for path in texts
        if path not in owners and not may_name_classes(path)
        if posixpath.dirname(path) in folders or b"/labels/" in b"/" + path
    ]
    if unused:
        log.warning(
            f"{origin}: ignored {text.count(len(unused), 'text file')} without an image, such as "
            f"{text.show(min(unused))}."
        )
    labelled = set(map(posixpath.dirname, owners.values()))
    strays, doubts, bare = {_loose_stem(path): path for path in unused}, {}, []
    for image in (image for image, path in files.items() if not path):
        folder = posixpath.dirname(image)
        if stray := strays.get(_loose_stem(image)):
            doubts[image] = f"it has no label file, but there is {text.show(stray)}. Rename that"
        elif folder not in labelled and not _BACKGROUND.search(folder):
            doubts[image] = (
                "no image in its folder has a label file. If they show no objects, give one of "
                "them an empty label file"
            )
        else:
            bare.append(image)
    if bare:
        log.warning(
            f"{origin}: an image without a label file, such as {text.show(bare[0])}, is stored "
            f"as background ({len(bare):,} in all)."
        )
    return doubts


def _loose_stem(path: bytes) -> bytes:
    """The same for a.jpg, A.txt and a.jpg.txt."""
    return ENDS_AS_IMAGE.sub(b"", _stem(posixpath.basename(path))).strip().lower()
