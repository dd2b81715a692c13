"""A TIFF's own values, for --range and for the layouts that the libraries misread.

Each plane is described to Pillow as a gray image of its bytes. So Pillow decompresses it and finds
damage, and only the meaning of the bytes is left to us.
"""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convert.decode.filetypes import pillow, tiff
from convert.decode.filetypes.tiff import Page, Tag
from convert.decode.geometry import check_pixels
from convert.picture import Pixels

_LONG8 = 16
_DIFFERENCES = 2  # The predictor that stores each sample less the one to its left.
_FLOAT_DIFFERENCES = 3  # The same for bytes, after a row's are sorted by their place in a sample.
_KINDS = {"unsigned": "u", "signed": "i", "floating-point": "f"}
_COPIED_TAGS = (Tag.HEIGHT, Tag.COMPRESSION, Tag.FILL_ORDER, Tag.ROWS_PER_STRIP, Tag.TILE_HEIGHT)


def samples(data: bytes, page: Page) -> Pixels:
    """Gray or R, G, B, and then alpha if it has any, in 8 bits and not yet turned upright."""
    colours, alpha = stored(data, page)
    return picture(_eight_bits(colours, page), alpha, page)


def levels(data: bytes, page: Page) -> Pixels:
    """Its own channels but alpha, scaled to 8 bits."""
    return _eight_bits(stored(data, page)[0], page)


def stored(data: bytes, page: Page) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """The values of the channels that make the picture, and of alpha."""
    planes = page.channels if page.is_planar else 1
    found = np.dstack([_plane(data, page, number, planes) for number in range(planes)])
    return found[:, :, : page.colours], found[:, :, -1:] if page.alpha else None


def picture(colours: Pixels, stored_alpha: NDArray[Any] | None, page: Page) -> Pixels:
    """Gray or R, G, B, and then alpha if it has any, from the levels of its own channels."""
    if page.photometric in (tiff.WHITE_IS_ZERO, tiff.CMYK):
        colours = 255 - colours
    if page.photometric == tiff.CMYK:
        colours = (colours[:, :, :3] * colours[:, :, 3:].astype(np.uint16) // 255).astype(np.uint8)
    if stored_alpha is None:
        return colours
    alpha = _eight_bits(stored_alpha, page)
    if page.alpha == tiff.ASSOCIATED_ALPHA:
        colours = (colours * np.float32(255) / alpha.clip(1)).clip(0, 255).astype(np.uint8)
    return np.dstack([colours, alpha])


def _eight_bits(values: NDArray[Any], page: Page) -> Pixels:
    if values.dtype == np.uint8:
        return values
    white = 1 if values.dtype.kind == "f" else (1 << page.bits - (values.dtype.kind == "i")) - 1
    shares = np.nan_to_num(values.clip(0, white).astype(np.float32)) * np.float32(255 / white)
    return shares.round().astype(np.uint8)


def _plane(data: bytes, page: Page, number: int, planes: int) -> NDArray[Any]:
    (width, height), channels = page.size, page.channels // planes
    step, size = page.value(Tag.TILE_WIDTH, 0) or width, -(-page.bits // 8)
    predictor = page.value(Tag.PREDICTOR) if page.value(Tag.COMPRESSION) != 1 else 1
    if predictor == _FLOAT_DIFFERENCES:  # It needs the last tile's padding too.
        check_pixels((width := -(-width // step) * step, height))
    whole = page._replace(tags=page.tags | {Tag.WIDTH: (width,)})
    with pillow.loaded(_as_gray_bytes(data, whole, number, planes), "TIFF", page.size) as image:
        rows = np.array(image)
    if page.bits % 8:
        bits = np.unpackbits(rows, axis=1, count=width * channels * page.bits)
        weights = (1 << np.arange(page.bits)[::-1]).astype(np.uint16)
        rows = bits.reshape(height, -1, page.bits) @ weights
    elif predictor == _FLOAT_DIFFERENCES:
        sums = rows.reshape(-1, step * size, channels).cumsum(1, np.uint8)
        rows = sums.reshape(-1, size, step * channels).swapaxes(1, 2).copy().view(f">u{size}")
    else:
        rows = rows.view(f"{'<' if data.startswith(b'II') else '>'}u{size}")
    rows = rows.astype(f"u{size}", copy=False).reshape(height, width, channels)
    if predictor == _DIFFERENCES:
        for left in range(0, width, step):
            rows[:, left : left + step] = rows[:, left : left + step].cumsum(1, rows.dtype)
    values = rows[:, : page.size[0]]
    if page.numbers == "signed" and page.bits % 8:  # Extend the sign.
        values = (values << 16 - page.bits).view(np.int16) >> 16 - page.bits
    return values.view(f"{_KINDS[page.numbers]}{size}")


def _as_gray_bytes(data: bytes, page: Page, number: int, planes: int) -> bytes:
    """A little-endian BigTIFF, of one plane, whose strips or tiles lie where the file has them."""
    tags: dict[Tag, tuple[int, ...]] = {
        tag: (page.value(tag),) for tag in _COPIED_TAGS if tag in page.tags
    }
    for tag in page.tags.keys() & {Tag.WIDTH, Tag.TILE_WIDTH}:
        tags[Tag(tag)] = (-(-page.tags[tag][0] * (page.channels // planes) * page.bits // 8),)
    tags |= {Tag.BITS: (8,), Tag.PHOTOMETRIC: (tiff.BLACK_IS_ZERO,)}
    # The new header and table stand in front, so that the last strip still ends with the file.
    pieces = {tag: page.tags.get(tag, ()) for tag in page.piece_tags}
    count = len(pieces[page.piece_tags[0]]) // planes
    lists_at = 16 + 8 + 20 * (len(tags) + len(pieces)) + 8
    shift = lists_at + 16 * count
    starts, sizes = (values[number * count :][:count] for values in pieces.values())
    tags |= zip(pieces, (tuple(start + shift for start in starts), sizes), strict=True)
    table, lists = b"", b""
    for tag, values in sorted(tags.items()):
        packed = np.array([min(value, 2**63) for value in values], "<u8").tobytes()
        field = packed if len(values) == 1 else struct.pack("<Q", lists_at + len(lists))
        lists += packed if len(values) > 1 else b""
        table += struct.pack("<HHQ", tag, _LONG8, len(values)) + field
    head = b"II+\0" + struct.pack("<HHQQ", 8, 0, 16, len(tags)) + table + bytes(8) + lists
    return head.ljust(shift, b"\0") + data
