"""A TIFF's main page as its tags describe it. Pillow gives no details of one that it refuses."""

import struct
from collections import deque
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from convert.decode.filetypes import signatures
from convert.decode.geometry import Size

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, CMYK = 0, 1, 2, 5
ASSOCIATED_ALPHA, UNASSOCIATED_ALPHA = 1, 2
_COLOUR_CHANNELS = {WHITE_IS_ZERO: 1, BLACK_IS_ZERO: 1, RGB: 3, CMYK: 4}
_SENSOR_DATA = (32803, 34892)  # A colour filter array, and DNG's linear raw.
_RAW_MARKS = (b"CR\x02\0", b"IIII", b"MMMM")  # Canon's and Phase One's, after the TIFF header.
_INTEGERS = {1: "B", 3: "H", 4: "I", 8: "H", 9: "I", 13: "I", 16: "Q", 18: "Q"}
_NUMBERS = {2: "signed", 3: "floating-point", 5: "complex", 6: "complex"}
_COMMON_COMPRESSIONS = (1, 2, 3, 4, 5, 7, 8, 32773, 32946)
_BYTE_COMPRESSIONS = (1, 5, 8, 32773, 32946, 34925, 50000)  # These know nothing of pixels.
_RARE_COMPRESSIONS = {
    **dict.fromkeys((33003, 33005, 34712), "JPEG 2000"),
    **dict.fromkeys((50002, 52546), "JPEG XL"),
    34887: "LERC",
    50001: "WebP",
}
_MOST_PAGES_SEARCHED = 64
_LARGEST_PROFILE = 16 << 20
# The tags that a stripped file keeps.
_LAYOUT = (254, 256, 257, 258, 259, 266, 273, 274, 277, 278, 279, 284, 322, 323, 324, 325)
_CODING = (292, 293, 317, 338, 339)
_COLOURS = (262, 280, 281, 301, 318, 319, 320, 332, 340, 341, 529, 530, 531, 532, 34675)
_RESOLUTION = (282, 283, 296)
_KEPT = frozenset((*_LAYOUT, *_CODING, *_COLOURS, *_RESOLUTION))
_TYPE_SIZES = {1: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8}
_LONG, _JPEG_COMPRESSIONS, _HEAD = 4, (6, 7), 8


class Tag(IntEnum):
    """The tags that we read."""

    SUBFILE_TYPE = 254
    OLD_SUBFILE_TYPE = 255
    WIDTH = 256
    HEIGHT = 257
    BITS = 258
    COMPRESSION = 259
    PHOTOMETRIC = 262
    FILL_ORDER = 266
    STRIPS = 273
    ORIENTATION = 274
    CHANNELS = 277
    ROWS_PER_STRIP = 278
    STRIP_SIZES = 279
    PLANAR = 284
    PREDICTOR = 317
    TILE_WIDTH = 322
    TILE_HEIGHT = 323
    TILES = 324
    TILE_SIZES = 325
    SUB_PAGES = 330
    EXTRA_SAMPLES = 338
    SAMPLE_FORMAT = 339
    PROFILE = 34675
    """We note only its offset and its size."""
    DNG_VERSION = 50706


_TAGS = frozenset(Tag)


class Page(NamedTuple):
    """One image of a TIFF."""

    tags: dict[int, tuple[int, ...]]
    offset: int
    """Of its table of tags."""
    following: int
    """The same for the next page, or 0."""

    def value(self, tag: Tag, default: int = 1) -> int:
        return self.tags.get(tag, (default,))[0]

    @property
    def size(self) -> Size:
        return self.value(Tag.WIDTH, 0), self.value(Tag.HEIGHT, 0)

    @property
    def channels(self) -> int:
        return self.value(Tag.CHANNELS)

    @property
    def bits(self) -> int:
        return self.value(Tag.BITS)

    @property
    def numbers(self) -> str:
        """What kind its samples are, such as unsigned."""
        return _NUMBERS.get(self.value(Tag.SAMPLE_FORMAT), "unsigned")

    @property
    def photometric(self) -> int:
        return self.value(Tag.PHOTOMETRIC, RGB if self.channels >= 3 else BLACK_IS_ZERO)

    @property
    def orientation(self) -> int:
        return turn if 1 <= (turn := self.value(Tag.ORIENTATION)) <= 8 else 1

    @property
    def is_planar(self) -> bool:
        return self.value(Tag.PLANAR) == 2

    @property
    def is_preview(self) -> bool:
        """It is a reduced copy of another page, or that page's mask."""
        is_reduced_or_mask = self.value(Tag.SUBFILE_TYPE, 0) & 0b101
        return bool(is_reduced_or_mask) or self.value(Tag.OLD_SUBFILE_TYPE) == 2

    @property
    def alpha(self) -> int | None:
        """The kind of alpha in its last channel, if that has any."""
        last = self.tags.get(Tag.EXTRA_SAMPLES, (0,))[-1]
        return last if last in (ASSOCIATED_ALPHA, UNASSOCIATED_ALPHA) else None

    @property
    def colours(self) -> int:
        """How many of its channels make the picture. Satellite bands are all tagged as gray."""
        colours = _COLOUR_CHANNELS.get(self.photometric, self.channels)
        return self.channels - bool(self.alpha) if colours == 1 else colours

    @property
    def rare_compression(self) -> str | None:
        if (compression := self.value(Tag.COMPRESSION)) in _COMMON_COMPRESSIONS:
            return None
        return _RARE_COMPRESSIONS.get(compression, f"type {compression}")

    @property
    def is_rare(self) -> bool:
        return bool(self.rare_compression) or self.channels > 4 or self.numbers != "unsigned"

    @property
    def is_misread(self) -> bool:
        """Whether OpenCV and Pillow lose bands of this layout, or scramble or invert it."""
        if (colours := _COLOUR_CHANNELS.get(self.photometric)) is None:
            return False
        is_inverted, has_extra = self.photometric == WHITE_IS_ZERO, self.channels > colours
        if 8 < self.bits <= 16 and (self.bits < 16 or self.is_planar):
            return True
        if is_inverted and (self.bits > 8 or (self.bits == 8 and self.is_planar)):
            return True
        if colours == 1:
            return self.colours > 1 or (has_extra and (self.is_planar or Tag.TILES in self.tags))
        return has_extra and self.is_planar and not (self.alpha and self.channels == 4)

    @property
    def why_no_picture(self) -> str | None:
        """For a page that is misread: the reason, if `tiff_samples` cannot read it either."""
        if self.photometric in (WHITE_IS_ZERO, BLACK_IS_ZERO) and self.colours not in (1, 3):
            return (
                f"it is {self}, and nothing says which are red, green and blue. "
                "Save one or three of its bands"
            )
        return self.why_no_samples

    @property
    def why_no_samples(self) -> str | None:
        """The reason, if `tiff_samples` cannot read its values."""
        widths = (16, 32, 64) if self.numbers == "floating-point" else (*range(8, 17), 32, 64)
        are_numbers = self.numbers != "complex" and self.bits in widths
        is_picture = self.photometric in _COLOUR_CHANNELS and self.colours in (1, 3, 4)
        are_alike = len(set(self.tags.get(Tag.BITS, ()))) == 1
        has_channels = self.colours + bool(self.alpha) <= self.channels
        is_lossless = self.value(Tag.COMPRESSION) in _BYTE_COMPRESSIONS
        if are_numbers and is_picture and are_alike and has_channels and is_lossless:
            return None
        return signatures.unsupported(str(self))

    @property
    def lacks_pieces(self) -> bool:
        """Whether it has too few strips or tiles for its size. Pillow leaves the rest black."""
        (width, height), starts, sizes = self.size, *(self.tags.get(t, ()) for t in self.piece_tags)
        across = self.value(Tag.TILE_WIDTH, 0) or width
        down = self.value(Tag.TILE_HEIGHT, 0) or self.value(Tag.ROWS_PER_STRIP, 0) or height
        needed = -(-width // across) * -(-height // down) * (self.channels if self.is_planar else 1)
        return (
            0 < len(starts) < needed and 8 * sum(sizes) < width * height * self.channels * self.bits
        )

    def is_within(self, tiff: bytes) -> bool:
        """Whether all its strips or tiles lie inside the file."""
        starts, sizes = (self.tags.get(tag, ()) for tag in self.piece_tags)
        return max(map(sum, zip(starts, sizes, strict=False)), default=0) <= len(tiff)

    @property
    def piece_tags(self) -> tuple[Tag, Tag]:
        """Those with the starts and the sizes of its strips or tiles."""
        is_tiled = Tag.TILES in self.tags
        return (Tag.TILES, Tag.TILE_SIZES) if is_tiled else (Tag.STRIPS, Tag.STRIP_SIZES)

    def profile(self, tiff: bytes) -> bytes:
        start, size = self.tags.get(Tag.PROFILE, (0, 0))
        return tiff[start : start + min(size, _LARGEST_PROFILE)]

    def in_front(self, tiff: bytes) -> bytes:
        """The file with this as its first page, which is the one that the libraries read."""
        offset = _offset_field(tiff)
        if offset.unpack_from(tiff, offset.size) == (self.offset,):
            return tiff
        head = tiff[: offset.size] + offset.pack(self.offset)
        return head + memoryview(tiff)[len(head) :]

    def __str__(self) -> str:
        channels = "1 channel" if self.channels == 1 else f"{self.channels} channels"
        compression = f", compressed as {self.rare_compression}" if self.rare_compression else ""
        return f"a TIFF with {channels} of {self.bits}-bit {self.numbers} samples{compression}"


def main_page(tiff: bytes) -> tuple[Page | None, str | None]:
    """The first page that is no preview, or None if its tags are damaged.

    If the file's real image cannot be had, this gives the first page and the reason.
    """
    pages = _pages(tiff)
    if (first := next(pages)) is None:
        return None, None
    searched = [first]
    if first.is_preview or Tag.SUB_PAGES in first.tags:
        if None in (others := list(pages)) and first.is_preview:
            return first, "the TIFF is truncated or damaged: only its preview is left"
        searched += filter(None, others)
    is_dng = first.is_preview and Tag.DNG_VERSION in first.tags
    if is_dng or tiff[8:12] in _RAW_MARKS or any(p.photometric in _SENSOR_DATA for p in searched):
        return first, signatures.unsupported(signatures.CAMERA_RAW)
    return next((page for page in searched if not page.is_preview), first), None


def stripped(tiff: bytes, page: Page) -> bytes | None:
    """Written anew from this page's strips or tiles, and the tags that they need.

    None for a BigTIFF, for strips that are JPEGs with metadata of their own, and for damage.
    """
    starts, sizes = (page.tags.get(tag, ()) for tag in page.piece_tags)
    if b"+" in tiff[2:4] or page.value(Tag.COMPRESSION) in _JPEG_COMPRESSIONS:
        return None
    if not 0 < len(starts) == len(sizes) or not page.is_within(tiff) or sum(sizes) > len(tiff):
        return None
    order, view = "<" if tiff.startswith(b"II") else ">", memoryview(tiff)
    file, new_starts = bytearray(tiff[:_HEAD]), []
    for start, size in zip(starts, sizes, strict=True):
        new_starts.append(len(file))
        file += view[start : start + size]

    entry, entries = struct.Struct(order + "HHI4s"), dict[int, bytes]()
    (listed,) = struct.unpack_from(order + "H", tiff, page.offset)
    for tag, kind, count, field in entry.iter_unpack(view[page.offset + 2 :][: listed * 12]):
        if tag not in _KEPT or tag in entries or kind not in _TYPE_SIZES:
            continue
        size = count * _TYPE_SIZES[kind]
        (at,) = struct.unpack(order + "I", field)
        value = field[:size] if size <= len(field) else tiff[at : at + size]
        if len(value) < size:
            return None
        if tag == page.piece_tags[0]:
            kind, count = _LONG, len(starts)
            value = struct.pack(f"{order}{count}I", *new_starts)
        if len(value) > len(field):
            file += bytes(len(file) % 2)
            place = struct.pack(order + "I", len(file))
            file += value
            value = place
        entries[tag] = entry.pack(tag, kind, count, value)

    file += bytes(len(file) % 2)
    struct.pack_into(order + "I", file, 4, len(file))
    file += struct.pack(order + "H", len(entries))
    file += b"".join(entries[tag] for tag in sorted(entries)) + bytes(4)
    has_nothing_else = len(entries) == listed and len(file) >= len(tiff) and not page.following
    return tiff if has_nothing_else else bytes(file)


def _pages(tiff: bytes) -> Iterator[Page | None]:
    """Each is followed by the pages below it. None stands for a damaged one."""
    offset = _offset_field(tiff)
    waiting = deque(offset.unpack(tiff[offset.size : 2 * offset.size].ljust(offset.size, b"\0")))
    seen = set[int]()
    while waiting and len(seen) < _MOST_PAGES_SEARCHED:
        if (at := waiting.popleft()) in seen:
            continue
        seen.add(at)
        try:
            page = _page_at(tiff, at)
        except (struct.error, OverflowError):
            yield None
            continue
        yield page
        waiting.extendleft(filter(None, [page.following, *page.tags.get(Tag.SUB_PAGES, ())[::-1]]))


def _offset_field(tiff: bytes) -> struct.Struct:
    """A BigTIFF has the same layout with wider fields."""
    order = "<" if tiff.startswith(b"II") else ">"
    return struct.Struct(order + ("Q" if b"+" in tiff[2:4] else "I"))


def _page_at(tiff: bytes, table: int) -> Page:
    offset = _offset_field(tiff)
    order, is_big = offset.format[0], offset.size == 8
    length = struct.Struct(order + ("Q" if is_big else "H"))
    entry = struct.Struct(order + ("HHQ8s" if is_big else "HHI4s"))
    (entries,) = length.unpack_from(tiff, table)
    tags: dict[int, tuple[int, ...]] = {}
    end = table + length.size + entries * entry.size
    for at in range(table + length.size, end, entry.size):
        tag, kind, count, field = entry.unpack_from(tiff, at)
        if tag == Tag.PROFILE:
            tags[tag] = offset.unpack(field)[0], count
        elif kind in _INTEGERS and count and tag in _TAGS and tag not in tags:
            values = struct.Struct(f"{order}{count}{_INTEGERS[kind]}")
            inline = values.size <= len(field)
            place = (field, 0) if inline else (tiff, offset.unpack(field)[0])
            tags[tag] = values.unpack_from(*place)
    return Page(
        tags, table, *offset.unpack(tiff[end : end + offset.size].ljust(offset.size, b"\0"))
    )
