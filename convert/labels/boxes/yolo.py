"""YOLO sets: a text file of boxes for each image, and perhaps a data.yaml with names and splits."""

import io
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from convert import text
from convert.column import ColumnBuilder
from convert.entries import Entries
from convert.errors import ConvertError, log
from convert.labels.boxes.builder import (
    BoxError,
    BoxesBuilder,
    Edges,
    from_centre,
    from_corners,
    number,
)
from convert.labels.classes import MAX_CLASSES, Classes, class_name
from convert.labels.documents import MAX_DOCUMENT_BYTES, read_documents
from convert.labels.folders import SPLITS, enclosing_folder, is_junk
from convert.labels.lines import ENDS_AS_IMAGE, LineError
from convert.labels.textfile import TextFile, as_text, is_encodable, raw
from convert.storage.locations import open_input
from convert.storage.root import FileRoot

_Documents = dict[bytes, bytes]
_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")
_NAME_FILES = ("data.yaml", "dataset.yaml", "data.yml", "classes.txt", "obj.names")
_DOCUMENT = re.compile(rb"\.(?:txt|names|ya?ml)$", re.IGNORECASE)
_ROW = re.compile(rb"\s*[0-9]+(?:\.0*)?(?:[ \t]+[-+0-9.e]+){4}", re.IGNORECASE)


@dataclass(frozen=True)
class _Description:
    """What a data.yaml says, or a plain file of names."""

    origin: str = ""
    names: list[str] | None = None
    splits: dict[str, list[str]] = field(default_factory=dict)
    top: str = ""
    keypoints: bool = False


def is_description(location: str) -> bool:
    return location.lower().endswith((".yaml", ".yml"))


def has_boxes(documents: _Documents) -> bool:
    return any(map(_ROW.match, documents.values()))


def has_layout(image_folders: Iterable[bytes], others: Iterable[bytes]) -> bool:
    """Whether a folder called images has a counterpart called labels, with text files in it."""
    folders = {name[: name.rfind(b"/") + 1] for name in others if name.endswith(b".txt")}
    pairs = ((folder, _label_path(folder)) for folder in image_folders)
    return any(labels != images and labels in folders for images, labels in pairs)


def from_labels(
    documents: _Documents, folder: str, root: FileRoot, classes: Classes | None
) -> Entries:
    """LIST is the folder of text files. ROOT is that of the images, or one above it."""
    origin, files = text.show(folder), {}
    for image in _images(root):
        own = _stem(image) + b".txt"
        tried = own, _label_path(own), (b"/" + own).rpartition(b"/images/")[2]
        files[image] = next((name for name in tried if name in documents), b"")
    description = _names_among(documents, origin) or _names_above(folder)
    return _entries(files, documents, origin, origin, description, classes)


def from_root(
    location: str, root: FileRoot, listed: str | None, classes: Classes | None, retry_seconds: float
) -> Entries:
    """ROOT holds the whole set. LIST, if there is one, is its data.yaml."""
    description = _read_description(listed) if listed else None
    documents = read_documents(location, _DOCUMENT.search, retry_seconds)
    shown = text.show(location)
    description, images = description or _names_among(documents, shown), _images(root)
    if description and description.splits:
        folds = _listed_folds(description, images, documents, shown)
    else:
        folds = _folder_folds(images)
    files = {}
    for image in folds or images:
        own = _stem(image) + b".txt"
        files[image] = next((name for name in (_label_path(own), own) if name in documents), b"")
    origin = text.show(listed) if listed else shown
    entries = _entries(files, documents, origin, shown, description, classes)
    if not folds:
        return entries
    return replace(entries, folds=ColumnBuilder().extend(folds.values()).build())


def _images(root: FileRoot) -> list[bytes]:
    return sorted(name for name in root.names() if ENDS_AS_IMAGE.search(name) and not is_junk(name))


def _stem(name: bytes) -> bytes:
    return name.rpartition(b".")[0]


def _label_path(path: bytes) -> bytes:
    """The path with its last `images` folder replaced by `labels`."""
    return b"/labels/".join((b"/" + path).rsplit(b"/images/", 1))[1:]


def _read_description(location: str) -> _Description:
    with open_input(location) as file:
        content = TextFile(file, text.show(location)).whole(MAX_DOCUMENT_BYTES)
    return _parse_description(content, text.show(location))


def _names_among(documents: _Documents, folder: str) -> _Description | None:
    """The topmost file that names the classes."""

    def names_classes(path: bytes) -> bool:
        if is_description(name := os.fsdecode(posixpath.basename(path))):
            return bool(re.search(rb"(?m)^names *:", documents[path]))
        return name in _NAME_FILES

    found = filter(names_classes, documents)
    path = min(found, key=lambda p: (p.count(b"/"), b".y" not in p[-5:], p), default=None)
    if path is None:
        return None
    return _parse_description(documents[path], text.child_path(folder, path))


def _names_above(folder: str) -> _Description | None:
    above = (os.path.join(folder, up, name) for up in ("..", "../..") for name in _NAME_FILES)
    path = next(filter(os.path.isfile, above), None)
    return _read_description(os.path.normpath(path)) if path else None


def _parse_description(content: bytes, origin: str) -> _Description:
    if not is_description(origin):
        return _Description(origin, [class_name(line) for line in content.strip().splitlines()])
    import yaml

    try:  # With this loader all values stay text, so that a class called `no` is not False.
        top = yaml.load(as_text(content), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        where, cause = f":{mark.line + 1}" if mark else "", getattr(error, "problem", error)
        raise ConvertError(f"{origin}{where}: this is not valid YAML: {cause}.") from None
    if not isinstance(top, dict) or not top.keys() & {"names", *_SPLIT_KEYS}:
        raise ConvertError(f"{origin}: this is not YOLO's data.yaml, which has names and train.")
    names = top.get("names")
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if names is not None and not _are_texts(names):
        raise ConvertError(f"{origin}: names must list the classes, or number them from 0 on.")
    given = {key: top[key] for key in _SPLIT_KEYS if top.get(key) not in (None, "", "null", "~")}
    splits = {key: paths if isinstance(paths, list) else [paths] for key, paths in given.items()}
    if wrong := [key for key, paths in splits.items() if not _are_texts(paths)]:
        raise ConvertError(f"{origin}: {wrong[0]} must be a path, or a list of paths.")
    path = top["path"] if _is_text(top.get("path")) else ""
    return _Description(
        origin, names and list(map(class_name, names)), splits, path, "kpt_shape" in top
    )


def _is_text(value: object) -> bool:
    return isinstance(value, str) and is_encodable(value)


def _are_texts(values: object) -> bool:
    return isinstance(values, list) and all(map(_is_text, values))


def _suffixes(path: bytes, top: bytes) -> Iterator[bytes]:
    """The path's suffixes under `top`, longest first: it may come from another machine."""
    parts = posixpath.normpath(path.replace(b"\\", b"/")).split(b"/")
    return (top + b"/".join(parts[cut:]) for cut in range(len(parts)))


def _split_images(
    path: bytes, top: bytes, images: set[bytes], documents: _Documents
) -> list[bytes]:
    """The images in the folder that a split names, or in its text file."""
    for cut, ending in enumerate(_suffixes(path, top)):
        if ending in documents:
            blocks = TextFile(io.BytesIO(documents[ending]), text.show(ending)).lines()
            lines = (line.strip() for _, block in blocks for line in block.splitlines())
            beside = ending[: ending.rfind(b"/") + 1]
            tried = ([*_suffixes(line, beside), *_suffixes(line, top)] for line in lines if line)
            return [next((name for name in names if name in images), names[0]) for names in tried]
        if cut and ending == top + b"images" and SPLITS & set(path.split(b"/")):
            break  # This is not that split's own folder.
        if inside := sorted(name for name in images if name.startswith(ending + b"/")):
            return inside
    return []


def _listed_folds(
    description: _Description, images: list[bytes], documents: _Documents, root: str
) -> dict[bytes, str]:
    tops = b"", enclosing_folder(images)
    known, folds, repeats = set(images), dict[bytes, str](), 0
    missing = []
    for split, paths in description.splits.items():
        for path in paths:
            whole = raw(posixpath.join(description.top, path))
            tried = (_split_images(whole, top, known, documents) for top in tops)
            found = next(filter(None, tried), list[bytes]())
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
    if unused := known - folds.keys():
        log.warning(
            f"{root}: ignored {text.count(len(unused), 'image')} outside the splits of "
            f"{description.origin}, such as {text.show(min(unused))}."
        )
    return folds


def _folder_folds(images: list[bytes]) -> dict[bytes, str]:
    """Where each image lies in a folder such as train or val, and there are several."""
    found = {n: next((p for p in n.split(b"/")[::-1] if p in SPLITS), b"").decode() for n in images}
    return found if all(found.values()) and len(set(found.values())) > 1 else {}


def _entries(
    files: dict[bytes, bytes],
    documents: _Documents,
    origin: str,
    folder: str,
    description: _Description | None,
    classes: Classes | None,
) -> Entries:
    """`files` has each image's text file, or b"". They lie in `folder`."""
    _check_pairs(files, documents, origin)
    description = description or _Description()
    source = description.origin if description.names else classes.origin if classes else ""
    if not (names := description.names or list(classes.names if classes else ())):
        names = _numbers_as_names(documents[path] for path in files.values() if path)
        log.warning(f"{origin}: no file names the classes. Give one as --classes to name them.")
    if len(set(names)) < len(names) or not all(names):
        raise ConvertError(f"{source}: each class needs a name of its own.")
    builder, outlines = BoxesBuilder(origin, classes or Classes(names, source), fractions=True), 0
    for place, (image, path) in enumerate(files.items(), 1):
        index, shown = builder.image(image, place), text.child_path(folder, path)
        for line, row in enumerate(documents.get(path, b"").splitlines(), 1):
            if not (cells := row.decode(errors="replace").split()):
                continue
            try:
                with builder.one_box(f"{shown}:{line}"):
                    kind, *values = (number(cell, "a value") for cell in cells)
                    if kind % 1 or not 0 <= kind < len(names):
                        raise BoxError(f"{source or origin} has no class {cells[0]}")
                    builder.box(index, names[int(kind)], _edges(values, description.keypoints))
                    outlines += len(values) > 4
            except LineError as error:
                raise error.at(shown, line) from None
    if outlines:
        log.warning(
            f"{origin}: only the upright box is stored for each outline, rotated box or row with "
            f"extra values ({outlines:,} in all)."
        )
    return builder.entries("", f"Read as YOLO{source and f', with the classes of {source}'}.")


def _numbers_as_names(contents: Iterable[bytes]) -> list[str]:
    """The names 0, 1, ... up to the highest class in these label files."""
    found = (int(n) for content in contents for n in re.findall(rb"(?m)^ *([0-9]{1,9})\b", content))
    return [str(n) for n in range(max((n for n in found if n < MAX_CLASSES), default=0) + 1)]


def _edges(values: list[float], keypoints: bool) -> Edges:
    if len(values) < 4:
        raise BoxError("it needs a class and four numbers")
    if keypoints or len(values) == 4 or len(values) % 2:
        return from_centre(*values[:4])
    xs, ys = values[::2], values[1::2]
    return from_corners(min(xs), min(ys), max(xs), max(ys))


def _check_pairs(files: dict[bytes, bytes], documents: _Documents, origin: str) -> None:
    used = set(files.values())
    unused = [path for path in documents if path not in used and _ROW.match(documents[path])]
    if not any(used):
        example = f", such as {text.show(min(unused))}," if unused else ""
        raise ConvertError(
            f"{origin}: no image under ROOT has a YOLO text file of its name. For a folder of such "
            f"files{example} give the folder of their images as ROOT."
        )
    if unused:
        log.warning(
            f"{origin}: ignored {text.count(len(unused), 'label file')} without an image, such as "
            f"{text.show(min(unused))}."
        )
    if bare := [image for image, path in files.items() if not path]:
        log.warning(
            f"{origin}: an image without a label file, such as {text.show(bare[0])}, is stored "
            f"without boxes ({len(bare):,} in all)."
        )
