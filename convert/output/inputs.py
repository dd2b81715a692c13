"""Whether a job's inputs lie in a place that it would replace, however they are spelled."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from convert.paths import PathLike, is_url

_LOCAL_URL = re.compile(r"^(.*::)?(file|local)://|^(\w+::)+(?!\w+://)")


def local_paths(inputs: Iterable[PathLike]) -> Iterator[tuple[PathLike, Path]]:
    """Each input that is on a disk, with its real path."""
    for given in inputs:
        if not is_url(path := _LOCAL_URL.sub("", os.fspath(given))):
            yield given, Path(os.path.realpath(path))


def input_in_folder(inputs: Iterable[PathLike], folder: Path) -> PathLike | None:
    """A bind mount gives one folder a second real path, so folders are compared by identity."""
    seen: set[Path] = set()
    for given, path in local_paths(inputs):
        for place in {path, *path.parents} - seen:
            seen.add(place)
            with contextlib.suppress(OSError):
                if place.samefile(folder):
                    return given
    return None


def input_under_url(inputs: Iterable[str], url: str) -> str | None:
    """By any protocol that reaches the bucket, such as s3a://, a cache or HTTP."""
    bucket, *steps = map(re.escape, url.removeprefix("s3://").split("/"))
    inside = re.compile(rf"[/@]{bucket}(\.s3[.-][^/]*)?/+{'/+'.join(steps)}([/?]|$)")
    return next((i for i in inputs if is_url(i) and inside.search(unquote(i))), None)
