"""The failures that all readers of labels share."""

from convert.entries import MAX_IMAGES, place
from convert.errors import ConvertError


class LineError(ConvertError):
    """The cause alone: the caller knows the file and the line."""

    def at(self, origin: str, number: int | str = "", unit: str = "line") -> ConvertError:
        cause = str(self) if str(self).endswith((".", "?")) else f"{self}."
        return ConvertError(f"{place(origin, unit, number) if number else origin}: {cause}")


def no_images(origin: str) -> ConvertError:
    return ConvertError(f"{origin}: the list names no images.")


def too_long(origin: str, unit: str = "line") -> ConvertError:
    return ConvertError(f"{origin} is past the limit of {MAX_IMAGES:,} {unit}s. Split it.")
