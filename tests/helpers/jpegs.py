"""JPEGs of every kind, from real encoders and from chosen coefficients."""

import io
import random
import struct
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from samples import by_opencv, segment
from support import photo

SAMPLINGS = {"444": 0x111111, "422": 0x211111, "420": 0x221111, "gray": 0x111111}
# DC codes have 4 bits and AC codes 8, and each code is its symbol.
_PLAIN_CODES = segment(0xC4, bytes([0x00, 0, 0, 0, 15, *[0] * 12, *range(15)])) + segment(
    0xC4, bytes([0x10, *[0] * 7, 255, *[0] * 8, *range(255)])
)


def picture(chance, width, height):
    """A photograph, noise, or black and white, which makes the samples overshoot."""
    seed, kind = chance.randrange(2**32), chance.randrange(3)
    noise = np.random.RandomState(seed).randint(0, 256, (height, width, 3), np.uint8)
    return [photo(seed, width, height), noise, noise // 128 * 255][kind]


def encoded(chance, width, height):
    """By OpenCV with any quality and restart interval, or by Pillow with tables of its own."""
    sampling, pixels = chance.choice(list(SAMPLINGS)), picture(chance, width, height)
    pixels = pixels[:, :, 0] if sampling == "gray" else pixels
    optimize, progressive = chance.random() < 0.5, chance.random() < 0.3
    if chance.random() < 0.25:
        tables = [
            [chance.randint(1, top) for _ in range(64)]
            for top in chance.choices([3, 255, 400], k=3)
        ]
        subsampling = {} if sampling == "gray" else {"subsampling": ":".join(sampling)}
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", qtables=tables, **subsampling)
        return file.getvalue()
    options = {
        cv2.IMWRITE_JPEG_QUALITY: chance.choice(
            [1, 100, chance.randint(1, 100), chance.randint(70, 99)]
        ),
        cv2.IMWRITE_JPEG_OPTIMIZE: optimize,
        cv2.IMWRITE_JPEG_PROGRESSIVE: progressive,
        cv2.IMWRITE_JPEG_RST_INTERVAL: chance.choice([0, 0, 1, 2, chance.randint(1, 60)]),
        cv2.IMWRITE_JPEG_SAMPLING_FACTOR: SAMPLINGS[sampling],
    }
    return cv2.imencode(".jpg", pixels, [int(n) for pair in options.items() for n in pair])[
        1
    ].tobytes()


def with_orientation(jpeg, orientation):
    exif = b"Exif\0\0MM\0*" + struct.pack(">IHHHIH6x", 8, 1, 0x0112, 3, 1, orientation)
    return jpeg[:2] + segment(0xE1, exif) + jpeg[2:]


def mutated(chance, jpeg):
    """Mostly in the scan, where a change often still gives a valid file with wild coefficients."""
    data, scan = bytearray(jpeg), jpeg.index(b"\xff\xda")
    for _ in range(chance.choice([1, 1, 2, 5])):
        at = chance.randrange(chance.choice([0, scan, scan]), len(jpeg)) % len(data)
        flipped = bytes([data[at] ^ 1 << chance.randrange(8)])
        data[at : at + 1] = chance.choice(
            [flipped, flipped, chance.randbytes(1), b"", b"\xff", b"\0\0"]
        )
    return bytes(data)


def of_symbols(blocks, step=1, interval=0):
    """A gray row of blocks. Each is its DC difference, then pairs of a run and a value.

    Bytes among the blocks, such as a restart marker, are written as they are.
    """
    scan, bits, count = b"", "", 0
    for block in blocks:
        if isinstance(block, bytes):
            scan, bits = scan + _stuffed(bits) + block, ""
        else:
            bits += _symbol(None, block[0]) + "".join(_symbol(*pair) for pair in block[1:])
            count += 1
    return b"".join(
        [
            b"\xff\xd8",
            segment(0xDB, bytes([0, *[step] * 64])),
            segment(0xC0, struct.pack(">BHH4B", 8, 8, 8 * count, 1, 1, 0x11, 0)),
            segment(0xDD, interval.to_bytes(2)),
            _PLAIN_CODES,
            segment(0xDA, bytes([1, 1, 0, 0, 63, 0])),
            scan + _stuffed(bits) + b"\xff\xd9",
        ]
    )


def _symbol(run, value):
    """In `_PLAIN_CODES`. A DC difference has no run."""
    size = abs(value).bit_length()
    code = f"{size:04b}" if run is None else f"{run << 4 | size:08b}"
    return code + (f"{value + (value < 0) * ((1 << size) - 1):0{size}b}" if size else "")


def _stuffed(bits):
    bits += "1" * (-len(bits) % 8)
    return int(bits or "0", 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")


def with_scans(chance, width, height, sampling, script):
    """A progressive file of random coefficients. Each scan is (components, first, last, before,
    shift). The same `chance` gives the same coefficients, whatever the script.
    """
    across, down = sampling
    columns, rows = -(-width // (8 * across)), -(-height // (8 * down))
    random_state = np.random.RandomState(chance.randrange(2**32))
    planes = []
    for shape in (rows * down, columns * across, 64), (rows, columns, 64), (rows, columns, 64):
        density = random_state.choice([0, 0.05, 0.5, 1], (*shape[:2], 1))
        planes.append(random_state.randint(-12, 13, shape) * (random_state.rand(*shape) < density))
    components = bytes([1, across << 4 | down, 0, 2, 0x11, 0, 3, 0x11, 0])
    parts = [b"\xff\xd8", segment(0xDB, bytes([0, *[2] * 64]))]
    parts += [segment(0xC2, struct.pack(">BHHB", 8, height, width, 3) + components), _PLAIN_CODES]
    for members, first, last, before, shift in script:
        if members == (0,):
            order = [(0, *at) for at in np.ndindex(-(-height // 8), -(-width // 8))]
        else:
            order = [
                (c, y * size[0] + i, x * size[1] + j)
                for y, x in np.ndindex(rows, columns)
                for c in members
                for size in [(1, 1) if c else (down, across)]
                for i, j in np.ndindex(size)
            ]
        bits, predictions = "", [0, 0, 0]
        for c, y, x in order:
            band = planes[c][y, x, first : last + 1].tolist()
            if first:
                bits += _band(band, shift, bool(before))
            elif before:
                bits += str(band[0] >> shift & 1)
            else:
                bits += _symbol(None, (band[0] >> shift) - predictions[c])
                predictions[c] = band[0] >> shift
        selectors = [byte for c in members for byte in (c + 1, 0)]
        head = bytes([len(members), *selectors, first, last, before << 4 | shift])
        parts += [segment(0xDA, head), _stuffed(bits)]
    return b"".join([*parts, b"\xff\xd9"])


def _band(values, shift, refines):
    """One block's part of an AC scan, as T.81 G.1.2 codes it, without runs of blocks."""
    sizes = [abs(value) >> shift for value in values]
    is_new = [size == 1 if refines else size > 0 for size in sizes]
    bits, corrections, run = "", "", 0
    for k, (value, size) in enumerate(zip(values, sizes, strict=True)):
        if not size:
            run += 1
        elif not is_new[k]:
            corrections += str(size & 1)
        if is_new[k] or (run == 16 and any(is_new[k:])):
            bits += _symbol(run, size * (1 if value > 0 else -1)) if size else _symbol(15, 0)
            bits, corrections, run = bits + corrections, "", 0
    return bits if is_new[-1] else bits + _symbol(0, 0) + corrections


def write_seeds(folder):
    """For the fuzzer: a few files in each, and after each file the bytes that choose a request."""
    chance = random.Random(0)
    for number in range(300):
        files = [
            encoded(chance, chance.choice([1, 9, 17, 40, 140]), chance.choice([1, 9, 20, 35, 70]))
            for _ in range(chance.choice([1, 1, 2, 3]))
        ]
        if number % 20 == 0:  # More blocks than the lanes hold at once.
            files = [by_opencv(".jpg", photo(number, 400, 300), 1, 10, 4, number % 3 * 7)]
        Path(folder, f"{number}.jpg").write_bytes(b"".join(f + chance.randbytes(8) for f in files))
