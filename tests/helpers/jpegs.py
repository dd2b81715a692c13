"""Baseline JPEGs of every kind, from real encoders and from chosen coefficients."""

import io
import random
import struct
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from samples import segment
from support import photo

SAMPLINGS = {"444": 0x111111, "422": 0x211111, "420": 0x221111, "gray": 0x111111}


def picture(chance, width, height):
    """A photograph, noise, or black and white, which makes the samples overshoot."""
    seed, kind = chance.randrange(2**32), chance.randrange(3)
    noise = np.random.RandomState(seed).randint(0, 256, (height, width, 3), np.uint8)
    return [photo(seed, width, height), noise, noise // 128 * 255][kind]


def encoded(chance, width, height):
    """By OpenCV with any quality and restart interval, or by Pillow with tables of its own."""
    sampling, pixels = chance.choice(list(SAMPLINGS)), picture(chance, width, height)
    pixels = pixels[:, :, 0] if sampling == "gray" else pixels
    optimize = chance.random() < 0.5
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


def of_symbols(blocks, step=1):
    """A gray row of blocks. Each is its DC difference, then pairs of a run and a value.

    DC codes have 4 bits and AC codes 8, and each code is its symbol.
    """
    bits = ""
    for difference, *coefficients in blocks:
        for run, value in [(None, difference), *coefficients]:
            size = abs(value).bit_length()
            bits += f"{size:04b}" if run is None else f"{run << 4 | size:08b}"
            bits += f"{value + (value < 0) * ((1 << size) - 1):0{size}b}" if size else ""
    bits += "1" * (-len(bits) % 8)
    scan = int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")
    return b"".join(
        [
            b"\xff\xd8",
            segment(0xDB, bytes([0, *[step] * 64])),
            segment(0xC0, struct.pack(">BHH4B", 8, 8, 8 * len(blocks), 1, 1, 0x11, 0)),
            segment(0xC4, bytes([0x00, 0, 0, 0, 15, *[0] * 12, *range(15)])),
            segment(0xC4, bytes([0x10, *[0] * 7, 255, *[0] * 8, *range(255)])),
            segment(0xDA, bytes([1, 1, 0, 0, 63, 0])),
            scan + b"\xff\xd9",
        ]
    )


def write_seeds(folder):
    chance = random.Random(0)
    for number in range(150):
        jpeg = encoded(chance, chance.choice([1, 9, 17, 40, 140]), chance.choice([1, 9, 20, 35]))
        Path(folder, f"{number}.jpg").write_bytes(jpeg + chance.randbytes(5))
