"""Shard files as other programs write them: finding them all, or saying why they cannot be read."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path, PurePosixPath
from pkgutil import resolve_name

from convert import formats, text
from convert.catalog import FORMATS, FormatInfo
from convert.errors import ConvertError, DamageError
from convert.formats import cells, manifest
from convert.formats.manifest import Store
from convert.paths import PathLike, is_url

_IMAGE_NAME = re.compile(
    r"(?is).*\.(jpe?g|jpe|jfif|mpo|png|bmp|tiff?|dng|webp|gif|p[bgpn]m|jp2|avif|hei[cf]|jxl)"
)
_SPLIT_WORD = "train|validation|valid|val|dev|test"
_SPLIT = re.compile(rf"(?<![a-z])({_SPLIT_WORD})(?![a-z])|^([a-z]\w*)-\d+-of-")
_ONE_OF = re.compile(r"(.*)-([0-9]+)-of-([0-9]+)")
_NUMBERED = re.compile(r"(\D*)([0-9]+)(\.\w+)")
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zstd?|lz4)$")
_ALONE = "To read one shard alone, name its file."
_OWN_FOLDERS = ("data", "index")
_MAX_PROBED = 3
_TEXT_SUFFIXES = (".json", ".txt", ".idx")
_KINDS = [kind for kind in FORMATS.values() if kind.recognizer]
_UNREAD_FORMATS = {
    r".*\.arrow": "Arrow files, as save_to_disk writes them",
    r".*\.mds(\.\w+)?": "MosaicML's MDS shards",
    r"chunk-\d+-\d+(\.\w+)?\.bin": "LitData's chunks",
    r".*\.beton": "an FFCV dataset",
    r".*\.rec": "MXNet's RecordIO",
    r".*\.array_record(-\d+-of-\d+)?": "ArrayRecord shards",
    r".*\.lance": "a Lance dataset",
}
_MOST_FIGURES = 20
"""A dataset's repository may have a banner and some figures. More images make it a set of them."""
_MOST_OTHERS = 100_000
_FOLDERS_SHOWN = 4


def find_shards(place: Path) -> tuple[FormatInfo, list[Store]] | None:
    """The shards that `place` is or holds. FOLDER/val stands for the shards of that split.

    A folder that also holds image files is no dataset.
    """
    if not place.exists():
        whole = find_shards(place.parent) if place.parent.is_dir() else None
        chosen = [store for store in whole[1] if store.split == place.name] if whole else []
        return (whole[0], chosen) if whole and chosen else None
    files = [place] if place.is_file() else _files_unless_images(place, _OWN_FOLDERS)
    for kind in _KINDS:
        own = files if place.is_file() else _named_as(kind, files)
        if any(map(resolve_name(kind.recognizer), own[:_MAX_PROBED])):
            if place.is_dir():
                every = _files_unless_images(place)
                if not every or any(map(_is_image, set(every) - set(own))):
                    return None
                _check_complete(own)
                _check_none_left(place, kind, own, every)
            stores = [Store(file, named_split=_split_of(file)) for file in own]
            return kind, sorted(stores, key=lambda store: store.split or "")
    return None


def refuse_shards(names: Iterator[bytes], root: PathLike) -> Iterator[bytes]:
    """Passes on the names of ROOT's files, and then raises ConvertError if they are a dataset's."""
    images, others = list[PurePosixPath](), list[PurePosixPath]()
    for name in names:
        yield name
        path = PurePosixPath(os.fsdecode(name))
        if not any(part.startswith(".") for part in path.parts):
            (images if _IMAGE_NAME.fullmatch(path.name) else others).append(path)
        if len(images) > _MOST_FIGURES or len(others) > _MOST_OTHERS:
            yield from names
            return
    if problem := _unread_format(others, len(images)) or _misplaced(root, sorted(others), images):
        raise ConvertError(f"{text.show(root)} {problem}")


def folders_above(shard: Path) -> list[Path]:
    """A shard's folder, and those above it that belong to the same dataset."""
    folders = [shard.parent]
    if re.fullmatch(_SPLIT_WORD, folders[-1].name):
        folders.append(folders[-1].parent)
    if folders[-1].name == "data":
        folders.append(folders[-1].parent)
    return folders


def other_splits(kind: FormatInfo, stores: list[Store]) -> list[Store]:
    """If these shards are whole splits of a dataset, the shards of its other splits."""
    folder, own = stores[0].path.parent, {store.path for store in stores}
    in_folders = bool(re.fullmatch(_SPLIT_WORD, folder.name))
    places = [folder]
    if in_folders:
        places = [f for f in sorted(folder.parent.glob("*/")) if re.fullmatch(_SPLIT_WORD, f.name)]
    others = [
        Store(file, named_split=place.name if in_folders else _split_of(file))
        for place in places
        for file in _named_as(kind, sorted(place.glob("[!.]*")))
        if file not in own
    ]
    splits = {folder.name} if in_folders else {store.split for store in stores}
    if None in splits or any(store.split in splits for store in others):
        return []
    return sorted((store for store in others if store.split), key=lambda store: store.split or "")


def _format_by_name(name: str) -> FormatInfo | None:
    """The format of a file that is named as a shard, compressed or not."""
    plain = _decompressed(name).lower()
    return next((kind for kind in _KINDS if re.fullmatch(kind.shard_names, plain)), None)


def _holds_images(file: Path, default: FormatInfo | None = None) -> bool:
    """Whether a file is a shard, and not a table of captions, say. A damaged shard counts."""
    kind, is_readable = _format_by_name(file.name) or default, os.access(file, os.R_OK)
    try:
        if kind and is_readable and file.is_file() and resolve_name(kind.recognizer)(file):
            formats.get(kind.name).open_reader(Store(file), None)
            return True
    except (ConvertError, ValueError, OSError) as error:
        return not isinstance(error, cells.NoImagesError)
    return False


def _decompressed(name: str) -> str:
    return _COMPRESSED.sub("", re.sub(r"\.tgz$", ".tar", name))


def _named_as(kind: FormatInfo, files: list[Path]) -> list[Path]:
    """A compressed shard counts, so that opening it can refuse it, unless it is only a copy."""
    present = set(files)
    return [
        file
        for file in files
        if _format_by_name(file.name) == kind
        and ((plain := file.with_name(_decompressed(file.name))) == file or plain not in present)
    ]


def _files_unless_images(top: Path, only: tuple[str, ...] | None = None) -> list[Path]:
    """The files in `top` and in all or `only` some of its subfolders. Empty if one is an image."""
    files, waiting, seen = [], [top], {os.path.realpath(top)}
    while waiting:
        with contextlib.suppress(PermissionError), os.scandir(waiting.pop()) as listing:
            for entry in (entry for entry in listing if not entry.name.startswith(".")):
                if not entry.is_dir():
                    if entry.is_file() or entry.is_symlink():
                        if _IMAGE_NAME.fullmatch(entry.name):
                            return []
                        files.append(Path(entry))
                elif (only is None or entry.name in only) and not _is_our_output(Path(entry)):
                    waiting += [] if (real := os.path.realpath(entry)) in seen else [Path(entry)]
                    seen.add(real)
    return sorted(files)


def _is_our_output(folder: Path) -> bool:
    return folder.suffix == ".partial" or manifest.is_ours(folder)


def _is_image(file: Path) -> bool:
    """By its content, for a file whose name does not say."""
    with contextlib.suppress(OSError):
        if file.suffix not in _TEXT_SUFFIXES and file.is_file():
            with open(file, "rb") as opened:
                return cells.is_image(opened.read(64))
    return False


def _split_of(file: Path) -> str | None:
    match = _SPLIT.search(file.name)
    return match[1] or match[2] if match else None


def _check_none_left(place: Path, kind: FormatInfo, own: list[Path], every: list[Path]) -> None:
    """Raises ConvertError for a shard that would not be read with the others."""
    # img2dataset puts a table of captions beside each shard, under the same name.
    read, stems = set(own), {file.with_suffix("") for file in own}
    for file in (file for file in every if file not in read):
        named = _format_by_name(file.name)
        is_copy = file.parent / _decompressed(file.name) in read
        if file.stem == "metadata" or is_copy or (named and file.with_suffix("") in stems):
            continue
        if file.suffix not in _TEXT_SUFFIXES and _holds_images(file, kind):
            raise ConvertError(
                f"{text.show(file)} would not be read with the {kind.title} shards of "
                f"{text.show(place)}. Move it away. If it is one of them, put it beside them and "
                f"name it like {text.show(own[0].name)}."
            )


def _check_complete(files: list[Path]) -> None:
    """Raises DamageError if the numbers in the shards' names show that one is missing."""
    numbered = filter(None, (_NUMBERED.fullmatch(file.name) for file in files))
    for first, second in pairwise(sorted(numbered, key=lambda match: (match[1], int(match[2])))):
        if first[1] == second[1] and int(second[2]) > int(first[2]) + 1:
            name = f"{first[1]}{int(first[2]) + 1:0{len(first[2])}d}{first[3]}"
            raise DamageError(f"{text.show(files[0].parent)} lacks {text.show(name)}. {_ALONE}")
    matches = filter(None, (_ONE_OF.match(file.name) for file in files))
    for (start, total), found in Counter((m[1], int(m[3])) for m in matches).items():
        if found < total:
            raise DamageError(
                f"{text.show(files[0].parent)} has {found:,} of the {total:,} shards of "
                f"{text.show(start)}. {_ALONE}"
            )


def _unread_format(files: list[PurePosixPath], images: int) -> str | None:
    for pattern, what in _UNREAD_FORMATS.items():
        found = [file for file in files if re.fullmatch(pattern, file.name)]
        if found and len(found) >= images:
            return (
                f"holds {what}, which convert does not read: {text.show(min(found))}. Save the "
                "dataset as Parquet or WebDataset with the library that wrote it."
            )
    return None


def _misplaced(
    root: PathLike, files: list[PurePosixPath], images: list[PurePosixPath]
) -> str | None:
    shards = [file for file in files if _format_by_name(file.name) and file.stem != "metadata"]
    if is_url(root) or not os.path.isdir(root):
        if shards and len(shards) >= len(images):
            return f"holds shards, such as {text.show(shards[0])}. Put them in a folder on a disk."
        return None
    top, firsts = Path(root), {shard.parent: shard for shard in reversed(shards)}
    found = (folder for folder, first in sorted(firsts.items()) if _holds_images(top / first))
    folders = list(islice(found, _FOLDERS_SHOWN))
    if inner := [text.show(top / folder) for folder in folders if folder.parts]:
        return f"has its shards in a subfolder. Give {text.either(inner)}."
    if folders and 0 < len(images) <= len(shards):
        return (
            f"holds both shards and images, such as {text.show(firsts[folders[0]])} and "
            f"{text.show(min(images))}. Move the shards to a folder of their own, and give that."
        )
    return None
