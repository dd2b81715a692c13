"""The paths and URLs that a user gives."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from convert import text
from convert.errors import UsageError

PathLike: TypeAlias = str | os.PathLike[str]
STANDARD_OUTPUT = "-"


def is_url(location: PathLike) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+]+(://|::)", os.fspath(location)))


def is_object_storage(out: PathLike) -> bool:
    return isinstance(out, str) and out.startswith("s3://")


def stored_location(given: PathLike) -> str:
    """The same from any folder, and without a URL's secrets."""
    location = os.fsdecode(given)
    if is_url(location):
        return text.without_secrets(location)
    return location and os.path.abspath(location)


def real_path(path: Path) -> Path:
    """Without links, of which a URL has none. `resolve` would raise at a loop of them."""
    return path if is_url(path) else Path(os.path.realpath(path))


def common_folder(files: Sequence[Path]) -> Path:
    return type(files[0])(os.path.commonpath([file.parent for file in files]))


def matching(folder: Path, pattern: str) -> list[Path]:
    """As a shell finds them, so a hidden name must be spelled out."""
    if not is_url(folder):
        return [folder / name for name in glob.glob(pattern, root_dir=folder, recursive=True)]
    hidden = f"/{pattern}".count("/.")
    return [p for p in folder.glob(pattern) if f"/{p.relative_to(folder)}".count("/.") <= hidden]


def expand_home(path: Any) -> Any:
    """Expand `~` as a shell would."""
    if (expanded := os.path.expanduser(path)) == os.fspath(path):
        return path
    return expanded if isinstance(path, str) else Path(expanded)


def any_path(name: str, path: Any) -> Any:
    """Check and expand the path or URL that the argument `name` gives."""
    spelled = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(spelled, str) or "\0" in spelled:
        raise UsageError(f"{name} is {path!r}. Give a path.")
    return expand_home(path)


def local_path(name: str, path: Any) -> PathLike:
    """The same for a path that must be local. A URL would make a folder called `s3:`."""
    expanded: PathLike = any_path(name, path)
    if not os.fspath(path):
        raise UsageError(f"{name} is empty. Give a path.")
    if is_url(path):
        raise UsageError(f"{name} is the URL {text.show(path)}. Give a path on a disk or a mount.")
    return expanded
