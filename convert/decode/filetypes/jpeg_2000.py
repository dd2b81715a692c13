"""What a JPEG 2000 says about its samples, and the libraries do not tell."""

from convert.decode.filetypes.heif import boxes


def sample_type(data: bytes) -> tuple[int, bool]:
    """The first channel's bits, and whether it is signed, from the codestream's first segment."""
    at = data.find(b"\xff\x4f\xff\x51")
    is_signed, bits = divmod(data[at + 42] if 0 <= at < len(data) - 42 else 7, 0x80)
    return bits + 1, bool(is_signed)


def profile(data: bytes) -> bytes:
    header = boxes(dict(boxes(memoryview(data)))[b"jp2h"])
    return next((bytes(box[3:]) for kind, box in header if kind == b"colr" and box[0] > 1), b"")
