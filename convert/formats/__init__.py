"""The output formats. Each is one module or package here, and one row in `convert.catalog`."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from convert.catalog import FORMATS
from convert.errors import require

if TYPE_CHECKING:
    from convert.formats.base import Format


def get(name: str) -> "Format":
    """Raises ConvertError if a package that the format needs is missing."""
    if (info := FORMATS[name]).package:
        require(info.package, info.title, info.package, info.name)
    found: Format = resolve_name(info.implementation)(info)
    return found
