"""Sources that hold shards where class folders were expected, and what to do about each."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path, PurePosixPath

from convert import text
from convert.dataset.foreign import IMAGE_NAME, format_by_name, holds_images
from convert.errors import ConvertError
from convert.paths import PathLike, is_url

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


def refuse_shards(names: Iterator[bytes], root: PathLike) -> Iterator[bytes]:
    """Passes on the names of ROOT's files, and then raises ConvertError if they are a dataset's."""
    images, others = list[PurePosixPath](), list[PurePosixPath]()
    for name in names:
        yield name
        path = PurePosixPath(os.fsdecode(name))
        if not any(part.startswith(".") for part in path.parts):
            (images if IMAGE_NAME.fullmatch(path.name) else others).append(path)
        if len(images) > _MOST_FIGURES or len(others) > _MOST_OTHERS:
            yield from names
            return
    if problem := _unread_format(others, len(images)) or _misplaced(root, sorted(others), images):
        raise ConvertError(f"{text.show(root)} {problem}")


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
    if is_url(root) or not os.path.isdir(root):
        if shards and len(shards) >= len(images):
            return f"holds shards, such as {text.show(shards[0])}. Put them in a folder on a disk."
        return None
    top, firsts = Path(root), {shard.parent: shard for shard in reversed(shards)}
    found = (folder for folder, first in sorted(firsts.items()) if _is_shard(top / first))
    folders = list(islice(found, _FOLDERS_SHOWN))
    if inner := [text.show(top / folder) for folder in folders if folder.parts]:
        return f"has its shards in a subfolder. Give {text.either(inner)}."
    if folders and 0 < len(images) <= len(shards):
        return (
            f"holds both shards and images, such as {text.show(firsts[folders[0]])} and "
            f"{text.show(min(images))}. Move the shards to a folder of their own, and give that."
        )
    return None


def _is_shard(file: Path) -> bool:
    kind = format_by_name(file.name)
    return kind is not None and holds_images(kind, file)
