"""A GIF's blocks."""

_IMAGE, _EXTENSION, _CONTROL, _END = b",", b"!", b"!\xf9\x04", b";"
_PROFILE = b"!\xff\x0bICCRGBG1012"


def profile(gif: bytes) -> bytes:
    """Raises IndexError if it has none."""
    return _blocks(gif.partition(_PROFILE)[2], 0)[0]


def stripped(gif: bytes) -> bytes | None:
    """Its first frame. None unless that is there whole, and fills the canvas."""
    try:
        at = 13 + _palette_size(gif[10])
        head, control = gif[:at], b""
        while gif.startswith(_EXTENSION, at):
            if gif.startswith(_CONTROL, at):  # It names the transparent colour.
                control = gif[at : at + 7] + b"\0"
            _, at = _blocks(gif, at + 2)
        if not gif.startswith(_IMAGE + bytes(4) + gif[6:10], at):
            return None
        _, end = _blocks(gif, at + 11 + _palette_size(gif[at + 9]))
    except IndexError:
        return None
    return head + control + gif[at:end] + _END


def _palette_size(flags: int) -> int:
    return 6 << (flags & 7) if flags & 0x80 else 0


def _blocks(gif: bytes, at: int) -> tuple[bytes, int]:
    """The content of the blocks that start here, and where they end."""
    parts = []
    while size := gif[at]:
        parts.append(gif[at + 1 : at + 1 + size])
        at += 1 + size
    return b"".join(parts), at + 1
