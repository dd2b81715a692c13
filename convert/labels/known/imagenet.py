"""ImageNet's validation labels, from its development kit. It has its own numbers for the classes,
which only a MATLAB file explains. SciPy reads those, but is too large to need for one table."""

import os
import struct
import zlib

from convert import text
from convert.entries import Entries
from convert.errors import ConvertError
from convert.labels.builder import EntriesBuilder
from convert.labels.classes import sorted_classes
from convert.labels.rules import Rules
from convert.labels.textfile import TextFile, without_query
from convert.storage.locations import open_input

_GROUND_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
_MAX_BYTES = 50_000_000
_HEADER_BYTES, _COMPRESSED = 128, 15
_NUMBERS = {1: "<b", 2: "<B", 3: "<h", 4: "<H", 5: "<i", 6: "<I", 7: "<f", 9: "<d", 12: "<q"}


def is_ground_truth(location: str) -> bool:
    return os.path.basename(without_query(location)) == _GROUND_TRUTH


def load_ground_truth(location: str, rules: Rules) -> Entries:
    """Line N has the class of image N. Classes are numbered by sorted synset, as in Caffe."""
    origin, meta = text.show(location), "meta.mat".join(location.rsplit(_GROUND_TRUTH, 1))
    with open_input(meta) as file:
        content = file.read(_MAX_BYTES)
    try:
        synsets = _synsets(content)
    except (ValueError, LookupError, OverflowError, struct.error, zlib.error):
        raise ConvertError(
            f"{text.show(meta)} is damaged, or is not from ILSVRC2012_devkit_t12.tar.gz."
        ) from None
    classes = rules.classes or sorted_classes(synsets.values(), text.show(meta))
    builder = EntriesBuilder(origin, Rules(classes, rules.multi_label))
    with open_input(location) as file:
        lines = b"".join(block for _, block in TextFile(file, origin).lines()).rstrip().splitlines()
    for number, line in enumerate(lines, 1):
        if not (synset := synsets.get(line.strip())):
            raise ConvertError(
                f"{origin}:{number}: this is not the number of a class in {text.show(meta)}."
            )
        builder.add(b"ILSVRC2012_val_%08d.JPEG" % number, [synset.encode()], number)
    return builder.entries()


def _synsets(content: bytes) -> dict[bytes, str]:
    """The synset of each number, for the leaves of the hierarchy."""
    _flags, _shape, _name, width, packed, *cells = _variable(content, b"synsets")
    names = [name.rstrip(b"\0") for (name,) in struct.iter_unpack(f"{width[0]}s", packed)]
    synsets = {}
    for start in range(0, len(cells), len(names)):
        fields = dict(zip(names, cells[start : start + len(names)], strict=True))
        if not _number(fields[b"num_children"]):
            letters = _elements(fields[b"WNID"])[3][1].replace(b"\0", b"")  # One byte or two each.
            synsets[b"%d" % _number(fields[b"ILSVRC2012_ID"])] = letters.decode("ascii")
    return synsets


def _variable(content: bytes, name: bytes) -> list[bytes]:
    """The parts of one variable in a level 5 MAT-file."""
    for kind, matrix in _elements(content[_HEADER_BYTES:]):
        if kind == _COMPRESSED:
            matrix = _elements(zlib.decompressobj().decompress(matrix, _MAX_BYTES))[0][1]
        if (parts := [data for _, data in _elements(matrix)])[2] == name:
            return parts
    raise KeyError(name)


def _number(matrix: bytes) -> int:
    kind, data = _elements(matrix)[3]
    return int(struct.unpack(_NUMBERS[kind], data)[0])


def _elements(data: bytes) -> list[tuple[int, bytes]]:
    found, at = [], 0
    while at < len(data):
        kind, size = struct.unpack_from("<II", data, at)
        if kind >> 16:  # Up to four bytes stand in the tag itself.
            found.append((kind & 0xFFFF, data[at + 4 : at + 4 + (kind >> 16)]))
            at += 8
        else:
            found.append((kind, data[at + 8 : at + 8 + size]))
            at += 8 + size + (0 if kind == _COMPRESSED else -size % 8)
    return found
