"""A TIFF written anew from its first page's strips or tiles, and the tags that they need."""

import struct

from convert.decode.filetypes.tiff import Page, Tag

_LAYOUT = (254, 256, 257, 258, 259, 266, 273, 274, 277, 278, 279, 284, 322, 323, 324, 325)
_CODING = (292, 293, 317, 338, 339)
_COLOURS = (262, 280, 281, 301, 318, 319, 320, 332, 340, 341, 529, 530, 531, 532, 34675)
_RESOLUTION = (282, 283, 296)
_KEPT = frozenset((*_LAYOUT, *_CODING, *_COLOURS, *_RESOLUTION))
_TYPE_SIZES = {1: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8}
_LONG, _JPEG_COMPRESSIONS, _HEAD = 4, (6, 7), 8


def stripped(tiff: bytes, page: Page) -> bytes | None:
    """None for a BigTIFF, for strips that are JPEGs with metadata of their own, and for damage."""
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
