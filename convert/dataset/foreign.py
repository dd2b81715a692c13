"""Shard files as other programs write them: finding them all, or saying why they cannot be read."""

import contextlib
import os
import re
from collections import deque
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from convert import text
from convert.catalog import FormatInfo
from convert.dataset import gaps, hub_card, layout, unpacked
from convert.dataset.layout import Splits
from convert.dataset.shard_files import (
    KINDS,
    decompressed,
    format_by_name,
    holds_images,
    is_shard,
    named_as,
)
from convert.errors import ConvertError, StorageError
from convert.formats import cells, manifest
from convert.formats.manifest import Store
from convert.paths import PathLike, real_path
from convert.storage.pinned import first_bytes
from convert.storage.remote_path import RemotePath, is_plain_url

_IMAGE_NAME = re.compile(
    r"(?is).*\.(jpe?g|jpe|jfif|mpo|png|bmp|tiff?|dng|webp|gif|p[bgpn]m|jp2|avif|hei[cf]|jxl)"
)
_MAX_PROBED = 3
_TEXT_SUFFIXES = (".json", ".txt", ".idx")
_UNREAD_FORMATS = {
    r".*\.arrow": "Arrow files, as save_to_disk writes them",
    r".*\.mds(\.\w+)?": "MosaicML's MDS shards",
    r"chunk-\d+-\d+(\.\w+)?\.bin": "LitData's chunks",
    r".*\.beton": "an FFCV dataset",
    r".*\.rec": "MXNet's RecordIO",
    r".*\.array_record(-\d+-of-\d+)?": "ArrayRecord shards",
    r".*\.lance": "a Lance dataset",
}
_DEEPEST = 32  # Of the folders in which shards are looked for.
_MOST_FIGURES = 20
"""A dataset's repository may have a banner and some figures. More images make it a set of them."""
_MOST_OTHERS = 100_000
_MOST_SEARCHED = 2000
"""The files and folders below the top among which a first shard must be found."""
_FOLDERS_SHOWN = 4
_CONFIGS_SHOWN = 30


class Shards(NamedTuple):
    """Another program's dataset, or a part of one."""

    kind: FormatInfo
    stores: list[Store]
    warnings: list[str]
    """Of what is missing or ignored."""


def find_shards(place: Path) -> Shards | None:
    """The shards that `place` is or holds. FOLDER/val stands for the shards of that split.

    A folder that also holds image files is no dataset, unless they are its README's figures.
    """
    if not place.is_dir() and place.is_file():  # A policy may allow only the first question.
        kind = next((kind for kind in KINDS if is_shard(kind, place)), None)
        return Shards(kind, layout.stores_of(layout.splits_of([place])), []) if kind else None
    top, found = (place, _in_folder(place)) if place.exists() else (place.parent, _split(place))
    if not found:
        return None
    files = [store.path for store in found.stores]
    gaps.check_totals(files)
    if absent := gaps.missing(top, files):
        found.warnings.append(gaps.warning(text.show(top), absent))
    return found


def named_shards(pattern: Path, files: list[Path]) -> Shards:
    """The files that a pattern names, which must be shards of one format."""
    shown = text.show(pattern)
    if folder := next(filter(Path.is_dir, files), None):
        raise ConvertError(f"{shown} names the folder {text.show(folder)}. Name shard files.")
    probed = filter(Path.is_file, [*files[:_MAX_PROBED], files[-1]])
    if not (kind := next((k for file in probed for k in KINDS if is_shard(k, file)), None)):
        titles = text.either(kind.title for kind in KINDS)
        raise ConvertError(f"{shown} names {text.show(files[0])}, which is no {titles} shard.")
    if other := next((f for f in files if format_by_name(f.name) not in (None, kind)), None):
        raise ConvertError(
            f"{shown} names {kind.title} shards, and also {text.show(other)}. Name shards of one "
            "format."
        )
    return Shards(kind, layout.stores_of(layout.splits_of(files)), [])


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


def other_splits(kind: FormatInfo, stores: list[Store]) -> list[Store]:
    """If these shards are whole splits of a dataset, the shards of its other splits."""
    own = {store.path for store in stores}
    splits = layout.splits_of(sorted({*own, *named_as(kind, layout.neighbours(stores[0].path))}))
    taken = {splits[file] for file in own}
    others = {file: split for file, split in splits.items() if split and file not in own}
    return layout.stores_of(others) if taken.isdisjoint({None, *others.values()}) else []


def _split(place: Path) -> Shards | None:
    """For a path that does not exist. It may be mistyped, and its folder may hold anything."""
    try:
        whole = _in_folder(place.parent) if place.parent.is_dir() else None
    except ConvertError as error:
        if layout.is_split_name(place.name) or isinstance(error, StorageError):
            raise
        return None
    chosen = [store for store in whole.stores if store.split == place.name] if whole else []
    return whole._replace(stores=chosen) if whole and chosen else None


def _in_folder(top: Path) -> Shards | None:
    files, images = _files_and_images(top)
    if not files:
        return None
    if isinstance(top, RemotePath):
        top.list_all()  # Or each question about a file would be a request.
    readme = hub_card.content(top)
    if images and not readme:
        return None
    for kind in KINDS:
        if not (configs := _configs(top, kind, files, is_doubtful=bool(images))):
            continue
        own = {file for splits in configs.values() for file in splits}
        images += islice(filter(_is_image, sorted(set(files) - own)), _MOST_FIGURES + 1)
        if len(images) > (_MOST_FIGURES if readme else 0):
            return None
        splits, warnings = _only_config(top, kind, configs)
        _check_none_left(top, kind, sorted(own), files)
        if unused := sorted(image for image in images if image.name not in readme):
            warnings.append(
                f"ignored {text.count(len(unused), 'image file')} beside the shards of "
                f"{text.show(top)}, such as {text.show(unused[0].relative_to(top))}."
            )
        return Shards(kind, layout.stores_of(splits), warnings)
    return None


def _configs(
    top: Path, kind: FormatInfo, files: list[Path], is_doubtful: bool
) -> dict[Path, Splits]:
    """The shards of one format, under the folder of each config. Other folders may hold tables
    of captions, or archives of images, with the same endings."""
    named = named_as(kind, files)
    if not any(format_by_name(file.name) for file in files):  # Opening these will refuse them.
        named = [file for file in files if file.suffix == ".zip"]
    configs = layout.by_names(top, named)
    found = {}
    for folder, splits in configs.items():
        runs = groupby(splits, splits.get)  # A test split may have no labels to tell it by.
        probed = (file for _, own in runs for file in islice(own, _MAX_PROBED))
        if folder in (top, top / "data") and len(configs) == 1 and not is_doubtful:
            is_dataset = any(is_shard(kind, file) for file in probed)
        else:
            is_dataset = any(holds_images(file, kind) for file in probed)
        if is_dataset:
            found[folder] = splits
    return found


def _only_config(
    top: Path, kind: FormatInfo, configs: dict[Path, Splits]
) -> tuple[Splits, list[str]]:
    """The shards to read, and a warning of those that the card does not list."""
    named = {file: split for splits in configs.values() for file, split in splits.items()}
    declared = layout.by_card(list(named))
    if len(declared) == 1:
        config, listed = declared[0]
        splits = {file: split or named[file] for file, split in listed.items()}
        if not (unlisted := sorted(named.keys() - listed.keys())):
            return splits, []
        return splits, [
            f"ignored {text.count(len(unlisted), 'shard')} that "
            f"{text.show(config.folder / hub_card.NAME)} does not list, such as "
            f"{text.show(unlisted[0].relative_to(top))}."
        ]
    if len(configs) == 1 and not declared:
        return named, []
    if top in configs and not declared:
        stray = min(named.keys() - configs[top].keys())
        raise _left_out(stray, top, kind, min(configs[top]))
    choices = list(map(text.show, configs))
    if declared and (top in configs or not all(_fills(own, configs) for _, own in declared)):
        choices = [layout.pattern_of(config) for config, _ in declared]
    raise _several(top, choices)


def _several(top: Path, choices: list[str]) -> ConvertError:
    if len(choices) > _CONFIGS_SHOWN:
        choices = [*choices[:_CONFIGS_SHOWN], f"one of {len(choices) - _CONFIGS_SHOWN:,} more"]
    return ConvertError(
        f"{text.show(top)} holds several datasets, or configs of one. Give {text.either(choices)}."
    )


def _fills(shards: Splits, configs: dict[Path, Splits]) -> bool:
    """Whether a card's config is made of whole folders, so that those can be named for it."""
    return all(
        own.keys() <= shards.keys() or own.keys().isdisjoint(shards) for own in configs.values()
    )


def _files_and_images(top: Path) -> tuple[list[Path], list[Path]]:
    """Those below `top`. Both are empty as soon as it proves to be no dataset of shards."""
    files, images, has_shard, searched = list[Path](), list[Path](), False, 0
    for entry, is_folder in _walk(top):
        if not is_folder:
            (images if _IMAGE_NAME.fullmatch(entry.name) else files).append(entry)
            has_shard = has_shard or bool(format_by_name(entry.name))
        searched += not has_shard and entry.parent != top
        if len(images) > _MOST_FIGURES or searched > _MOST_SEARCHED:
            return [], []
    return sorted(files), images


def _walk(top: Path) -> Iterator[tuple[Path, bool]]:
    """Each entry and whether it is a folder, level by level, but with data/ first."""
    waiting, seen = deque([top]), set[Path]()
    while waiting:
        real = real_path(folder := waiting.popleft())
        is_too_deep = len(folder.parts) - len(top.parts) > _DEEPEST
        if real in seen or is_too_deep or (folder != top and _is_our_output(folder)):
            continue
        seen.add(real)
        for name, is_folder in (own for own in _children(folder) if not own[0].startswith(".")):
            if is_folder:
                (waiting.appendleft if name == "data" else waiting.append)(folder / name)
            yield folder / name, is_folder


def _children(folder: Path) -> Iterator[tuple[str, bool]]:
    if isinstance(folder, RemotePath):
        yield from ((name, not listed) for name, listed in folder.children())
        return
    with contextlib.suppress(PermissionError), os.scandir(folder) as listing:
        usable = (one for one in listing if one.is_dir() or one.is_file() or one.is_symlink())
        yield from ((one.name, one.is_dir()) for one in usable)


def _is_our_output(folder: Path) -> bool:
    return folder.suffix == ".partial" or manifest.is_ours(folder)


def _is_image(file: Path) -> bool:
    """By its content, for a file whose name does not say."""
    with contextlib.suppress(OSError):
        if file.suffix not in _TEXT_SUFFIXES and file.is_file():
            return cells.is_image(first_bytes(file, 64))
    return False


def _check_none_left(top: Path, kind: FormatInfo, own: list[Path], every: list[Path]) -> None:
    """Raises ConvertError for a shard that would not be read with the others."""
    # img2dataset puts a table of captions beside each shard, under the same name.
    read = {file.with_name(decompressed(file.name)) for file in own}
    stems = {file.with_suffix("") for file in read}
    for file in every:
        plain = file.parent / decompressed(file.name)
        is_named = format_by_name(file.name) or file.suffix == ".zip"
        if file.stem == "metadata" or plain in read or (is_named and file.with_suffix("") in stems):
            continue
        if file.suffix not in _TEXT_SUFFIXES and holds_images(file, kind):
            if unpacked.compression_of(file) == "zip":
                raise unpacked.refusal(file, "zip")
            if len(folders := layout.by_names(top, [*own, file])) > 1 and top not in folders:
                raise _several(top, list(map(text.show, folders)))
            raise _left_out(file, top, kind, own[0])


def _left_out(file: Path, top: Path, kind: FormatInfo, example: Path) -> ConvertError:
    return ConvertError(
        f"{text.show(file)} would not be read with the {kind.title} shards of {text.show(top)}. "
        "Move it away. If it is one of them, put it beside them and name it like "
        f"{text.show(example.name)}."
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
    shards = [file for file in files if format_by_name(file.name) and file.stem != "metadata"]
    top = RemotePath(os.fspath(root)) if is_plain_url(root) else Path(root)
    if not shards or not top.is_dir():
        if shards and len(shards) >= len(images):
            return f"holds shards, such as {text.show(shards[0])}. Give a folder that holds them."
        return None
    firsts = {shard.parent: shard for shard in reversed(shards)}
    found = (folder for folder, first in sorted(firsts.items()) if holds_images(top / first))
    folders = list(islice(found, _FOLDERS_SHOWN))
    if inner := [text.show(top / folder) for folder in folders if folder.parts]:
        return f"has its shards in a subfolder. Give {text.either(inner)}."
    if folders and 0 < len(images) <= len(shards):
        return (
            f"holds both shards and images, such as {text.show(firsts[folders[0]])} and "
            f"{text.show(min(images))}. Move the shards to a folder of their own, and give that."
        )
    return None
