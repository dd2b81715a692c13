"""A caption's text, from its file."""

import json
import re

from convert.errors import BadImageError

MAX_BYTES = 1 << 20
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")


def read(content: bytes) -> str:
    """All its lines, however it was saved. Raises BadImageError."""
    if len(content) > MAX_BYTES:
        raise BadImageError(f"it is past the limit of {MAX_BYTES:,} bytes")
    try:
        caption = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        # A few accents among plain letters are Windows-1252. Anything else could be any code page.
        letters = content.decode(errors="ignore")
        if not letters.isascii() or 3 * len(letters) < 2 * len(content):
            raise BadImageError("it is not UTF-8") from None
        caption = content.decode("cp1252", "backslashreplace")
    if _CONTROL.search(caption):
        raise BadImageError("it is binary data, not text")
    if not (caption := caption.replace("\r\n", "\n").replace("\r", "\n").strip()):
        raise BadImageError("it is empty")
    return caption
