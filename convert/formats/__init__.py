"""The output formats. Each is one module or package here, and one row in `convert.catalog`."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from convert import text
from convert.catalog import FORMATS
from convert.errors import require
from convert.fields import Field

if TYPE_CHECKING:
    from convert.formats.base import Format


def get(name: str) -> "Format":
    """Raises ConvertError if a package that the format needs is missing."""
    if (info := FORMATS[name]).package:
        require(info.package, info.title, info.package, info.name)
    found: Format = resolve_name(info.implementation)(info)
    return found


def that_hold(field: Field) -> str:
    """The names of those that have a place for such a field, for a message."""
    tables = {name: resolve_name(info.implementation).codecs for name, info in FORMATS.items()}
    return text.either(name for name, codecs in tables.items() if type(field) in codecs)
