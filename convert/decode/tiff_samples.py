"""The layouts of TIFF that the libraries misread: satellite bands, deep planes, packed samples.

Each plane is described to Pillow as a gray image of its bytes. So Pillow decompresses it and finds
damage, and only the meaning of the bytes is left to us.
"""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convert.decode import pillow, tiff
from convert.decode.tiff import Page, Tag
from convert.picture import Pixels

_LONG8 = 16
_DIFFERENCES = 2  # The predictor that stores each sample less the one to its left.
_COPIED_TAGS = (Tag.HEIGHT, Tag.COMPRESSION, Tag.FILL_ORDER, Tag.ROWS_PER_STRIP, Tag.TILE_HEIGHT)


def samples(data: bytes, page: Page) -> Pixels:
    """Gray or R, G, B, and then alpha if it has any, in 8 bits and not yet turned upright."""
    planes = page.channels if page.is_planar else 1
    found = np.dstack([_plane(data, page, number, planes) for number in range(planes)])
    if page.bits > 8:
        white = (1 << page.bits) - 1
        found = ((found.astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8)
    colours = found[:, :, : page.colours]
    if page.photometric in (tiff.WHITE_IS_ZERO, tiff.CMYK):
        colours = 255 - colours
    if page.photometric == tiff.CMYK:
        colours = (colours[:, :, :3] * colours[:, :, 3:].astype(np.uint16) // 255).astype(np.uint8)
    if not page.alpha:
        return colours
    alpha = found[:, :, -1:]
    if page.alpha == tiff.ASSOCIATED_ALPHA:
        colours = (colours * np.float32(255) / alpha.clip(1)).clip(0, 255).astype(np.uint8)
    return np.dstack([colours, alpha])


def _plane(data: bytes, page: Page, number: int, planes: int) -> NDArray[Any]:
    (width, height), channels = page.size, page.channels // planes
    with pillow.loaded(_as_gray_bytes(data, page, number, planes), "TIFF", page.size) as image:
        rows = np.array(image)
    if page.bits == 16:
        rows = rows.view("<u2" if data.startswith(b"II") else ">u2").astype(np.uint16)
    elif page.bits > 8:
        bits = np.unpackbits(rows, axis=1, count=width * channels * page.bits)
        weights = (1 << np.arange(page.bits)[::-1]).astype(np.uint16)
        rows = bits.reshape(height, -1, page.bits) @ weights
    rows = rows.reshape(height, width, channels)
    if page.value(Tag.PREDICTOR) == _DIFFERENCES and page.value(Tag.COMPRESSION) != 1:
        step = page.value(Tag.TILE_WIDTH, 0) or width
        for left in range(0, width, step):
            rows[:, left : left + step] = rows[:, left : left + step].cumsum(1, rows.dtype)
    return rows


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
