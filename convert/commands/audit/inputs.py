"""What the paths of an audit stand for, and whether its outputs would harm them."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from convert import text
from convert.commands.audit.collection import Collection, DatasetImages, Images
from convert.commands.audit.files import FileImages
from convert.dataset.find import DatasetInfo, find_all, is_dataset
from convert.errors import ConvertError, StorageError, UsageError, ignoring_damage
from convert.labels.files.names import ENDS_AS_IMAGE
from convert.options import flag
from convert.paths import PathLike, any_path, is_url, local_path
from convert.report.report_files import is_html, remove_reports
from convert.storage.remote_path import as_path
from convert.storage.walk import is_archive
from convert.system import disk

_FILES_LOOKED_AT = 1000


def separate_list(paths: Sequence[str]) -> tuple[Sequence[str], str | None]:
    """A command's paths as those to audit, and the LIST if the second of two is one."""
    if len(paths) != 2:
        return paths, None
    first, second = (as_path("ROOT", path) for path in paths)
    if second.is_dir():
        has_own_images = second.resolve() != first.resolve() and _holds_images(second)
        is_list = not (has_own_images or _is_dataset(first) or _is_dataset(second))
    elif _is_dataset(first):
        is_list = second.is_file() and not (_is_dataset(second) or is_archive(second))
    else:
        is_list = True
    return (paths[:1], paths[1]) if is_list else (paths, None)


@contextlib.contextmanager
def opened(
    paths: Sequence[PathLike], list_file: PathLike | None, options: Mapping[str, Any]
) -> Iterator[Collection]:
    """`options` are a Job's, and say how files and their LIST are read."""
    roots = [any_path("ROOT", path) for path in paths]
    found = [(root, [] if list_file is not None else _datasets(root)) for root in roots]
    places = [store.path for _, infos in found for info in infos for store in info.stores]
    places += [as_path("ROOT", root).resolve() for root, infos in found if not infos]
    if repeated := [place for place, uses in Counter(places).items() if uses > 1]:
        raise UsageError(f"{text.show(repeated[0])} is given twice. Name each dataset once.")
    if options and all(infos for _, infos in found):
        raise UsageError(
            f"{flag(next(iter(options)))} is for image files, and {text.show(roots[0])} is a "
            "dataset. Drop it."
        )
    inputs: list[Images] = []
    try:
        for root, infos in found:
            inputs += map(DatasetImages, infos) if infos else [FileImages(root, list_file, options)]
        yield Collection(inputs)
    finally:
        for images in inputs:
            images.close()


def prepare_report(given: PathLike | None) -> Path | None:
    """The page's path. An earlier page is removed, so that a failure does not leave it there."""
    if given is None:
        return None
    remove_reports([path := Path(local_path("--report", given))])
    if not is_html(path):
        raise UsageError(f"--report is {str(path)!r}. Give a name that ends in .html.")
    return path


def check_outputs(collection: Collection, report: Path | None, names: Path | None) -> None:
    """A mistake in these paths must not harm an input, or show only after an hour of reading."""
    if report and names and report.resolve() == names.resolve():
        raise UsageError("--report and --list name the same file.")
    for option, path in (("--report", report), ("--list", names)):
        if path is None:
            continue
        for images in collection.inputs:
            if reason := images.why_not_write(path):
                raise UsageError(f"{option} {text.show(path)} {reason}. Name another.")
        if path.is_dir() or not disk.nearest_existing(path.absolute().parent).is_dir():
            raise UsageError(f"{option} {text.show(path)} cannot be a file. Name another.")
    if names:
        for images in collection.inputs:
            images.check_list(names)


def _datasets(given: PathLike) -> list[DatasetInfo]:
    """Empty for what can only be image files. A broken or unfinished dataset raises."""
    path = as_path("ROOT", given)
    try:
        return find_all(path)
    except ConvertError as error:
        if isinstance(error, StorageError) or is_dataset(path) or path.name.endswith(".partial"):
            raise
        if not (
            path.is_dir() or any(place.is_file() for place in (path, *path.parents))
        ):  # Or in an archive.
            raise
        return []


def _is_dataset(path: Path) -> bool:
    """Sound or not. A recipe's folder counts too."""
    with ignoring_damage():
        return is_dataset(path) or bool(find_all(path))
    return False


def _holds_images(folder: Path) -> bool:
    """A folder of annotations does not."""
    if is_url(folder):
        return True
    names = (name for _, _, files in os.walk(folder, followlinks=True) for name in files)
    return any(ENDS_AS_IMAGE.search(os.fsencode(n)) for n in islice(names, _FILES_LOOKED_AT))
