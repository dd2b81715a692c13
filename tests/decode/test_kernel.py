"""The JPEG kernel gives the exact bytes of libjpeg-turbo and OpenCV, or declines the file."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import jpegs
import numpy as np
import pytest
from samples import (
    by_opencv,
    kernel_decoder,
    needs_kernel,
    through,
    variants,
    with_new_jfif,
)
from support import photo

from convert.decode.cpu import CpuDecoder
from convert.decode.kernel.encoder import encoder_for
from convert.errors import BadImageError
from convert.fields import Annotation, Rect
from convert.metrics import Metrics

ROUNDS = int(os.environ.get("CONVERT_TESTS_ROUNDS", 4))
BOXES = Annotation((Rect("a", 0.5, 0.25, 9, 7),), None)
END_OF_BLOCK, SIXTEEN_ZEROS = (0, 0), (15, 0)


def comparable(result):
    if isinstance(result, BadImageError):
        return str(result)
    pixels = None if result.pixels is None else (result.pixels.shape, result.pixels.tobytes())
    return result.shape, pixels, result.file, result.rects


def taken(files, annotation=None, **options):
    """How many the kernel took. Each result must be the CPU decoder's."""
    metrics = Metrics()
    ours = through(kernel_decoder(), files, metrics, annotation, **options)
    theirs = through(CpuDecoder(), files, None, annotation, **options)
    for data, one, other in zip(files, ours, theirs, strict=True):
        assert (comparable(one) == comparable(other)) is True, (options, data.hex())
    return metrics.counts.kernel_decoded


def any_side(chance):
    return chance.choice([chance.randint(1, 6), chance.randint(1, 40), chance.randint(1, 260)])


def any_options(chance):
    options = chance.choice(
        [{}, {}, {"encoded": True}, {"to": "sframe"}, {"to": "sframe", "encoded": False}]
    )
    options |= {"gray": chance.random() < 0.2}
    if chance.random() < 0.8:
        options["resize"] = any_side(chance), any_side(chance)
        options["fit"] = chance.choice(["squash", "squash", "crop", "pad"])
        options["resample"] = chance.choice(["linear", "linear", "linear", "antialias"])
    return options | ({"mean": "m"} if chance.random() < 0.3 else {})


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_every_sound_file_is_taken_and_gives_the_same_bytes(seed):
    chance = random.Random(seed)
    for _ in range(60):
        files = [
            jpegs.encoded(chance, any_side(chance), any_side(chance))
            for _ in range(chance.randint(1, 9))
        ]
        files = [
            jpegs.with_orientation(data, chance.choice([1, chance.randint(1, 8)])) for data in files
        ]
        options = any_options(chance)
        annotation = BOXES if options.get("to") and chance.random() < 0.5 else None
        assert taken(files, annotation, **options) == len(files), options


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_a_changed_file_gives_the_same_bytes_or_the_same_reason(seed):
    chance, count = random.Random(f"changed {seed}"), 0
    for _ in range(60):
        sound = jpegs.encoded(chance, chance.randint(1, 50), chance.randint(1, 34))
        files = [sound, *(jpegs.mutated(chance, sound) for _ in range(12)), sound]
        found = taken(
            files, **chance.choice([{"resize": 9}, {"encoded": True}, any_options(chance)])
        )
        assert found >= 2  # Damage beside it never costs a sound file.
        count += found - 2
    assert 40 < count < 600


def test_every_size_up_to_three_mcus():
    chance = random.Random(0)
    files = [
        jpegs.encoded(chance, width, height)
        for width in range(1, 50)
        for height in (1, 2, 3, 15, 16, 17, 33)
    ]
    assert taken(files) == taken(files, resize=(7, 5)) == len(files)


def test_every_colour():
    """Flat blocks at full quality keep their Y, Cb and Cr to within a level."""
    levels = np.arange(256, dtype=np.uint8)
    colours = np.stack(np.broadcast_arrays(levels[:, None], levels * 7, levels[None]), axis=-1)
    assert taken([by_opencv(".jpg", colours.repeat(4, 0).repeat(4, 1), 1, 100)]) == 1


@pytest.mark.parametrize("size", [(128, 96), (256, 192), (257, 1), (31, 700), (1000, 3)])
def test_halving_enlarging_and_strong_reductions(size):
    files = [jpegs.encoded(random.Random(seed), 256, 192) for seed in range(4)]
    files += [jpegs.with_orientation(files[0], turn) for turn in range(2, 9)]
    assert taken(files, resize=size) == taken(files, resize=size, fit="shorter") == len(files)


def test_what_it_takes_of_the_files_that_people_have():
    files = variants()
    wanted = {"", "-422", "-444", "-restarts", "-gray", "-two-frames", "-thumbnail", "-trailer"}
    assert {name for name in files if taken([files[name]], resize=20)} == {
        f"jpeg{end}" for end in wanted
    }
    assert taken(list(files.values()), encoded=True) == len(wanted)
    assert taken([with_new_jfif(files["jpeg"]), files["jpeg"][:-2], b"", b"\xff\xd8"]) == 0


def test_scaled_decoding_is_left_to_libjpeg_turbo():
    files = [by_opencv(".jpg", photo(0, side, side)) for side in (30, 64)]
    assert taken(files, resize=20, resample="fast") == 1


@pytest.mark.parametrize(
    ("blocks", "step", "decodes", "passes_the_check"),
    [
        ([(5, *[(0, 1)] * 63), (-5, END_OF_BLOCK)], 1, True, True),
        ([(0, (14, 1), *[SIXTEEN_ZEROS] * 3), (1, END_OF_BLOCK)], 1, True, True),
        ([(0, *[SIXTEEN_ZEROS] * 3, (15, 1), END_OF_BLOCK), (1, END_OF_BLOCK)], 1, False, False),
        ([(0, *[(0, 1)] * 60, (5, 1), END_OF_BLOCK)], 1, False, False),
        ([(0, (0, 1500), END_OF_BLOCK)], 1, False, False),
        ([(0, (3, 0))], 1, False, False),
        ([(0, (0, 1000), END_OF_BLOCK)], 255, False, True),
        ([(0, *[(0, 1000)] * 63)], 8, False, True),
        ([(2000, END_OF_BLOCK)] * 40, 1, False, True),
    ],
    ids=[
        "a full block",
        "zeros to the very end",
        "a run into the next block",
        "a run past the last block",
        "an AC value of 11 bits",
        "an end of band",
        "a product past 16 bits",
        "sums past 16 bits",
        "a DC value that grows without end",
    ],
)
def test_the_edges_of_what_is_plainly_valid(blocks, step, decodes, passes_the_check):
    files = [jpegs.of_symbols(blocks, step)]
    assert (taken(files), taken(files, encoded=True)) == (decodes, passes_the_check)


def hard_to_encode(chance, width, height):
    """Noise, the sharpest edges, flat extremes and long runs of zeros, in a patchwork."""
    noise = np.random.RandomState(chance.randrange(2**32)).randint(0, 256, (height, width, 3))
    y, x = np.indices((height, width, 3))[:2]
    patterns = [noise, noise // 128 * 255, (x + y) % 2 * 255, x // 4 % 2 * 255, x // 8 % 2 * 255]
    patterns += [
        120 + (x + y) % 2 * 9,
        0 * x,
        0 * x + 255,
        photo(chance.randrange(99), width, height),
    ]
    choices = noise[::16, ::16, :1].repeat(16, 0).repeat(16, 1) % len(patterns)
    return np.choose(choices, patterns).astype(np.uint8)


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_the_encoder_gives_opencvs_bytes_at_every_quality(seed):
    needs_kernel()
    chance = random.Random(seed)
    for quality in range(1, 101):
        size = 16 * chance.randint(1, 7), 16 * chance.randint(1, 7)
        pixels = hard_to_encode(chance, *size)
        file = encoder_for(size, quality).encode(pixels)
        assert (file == by_opencv(".jpg", pixels, 1, quality)) is True, (size, quality)


def test_threads_may_share_an_encoder():
    needs_kernel()
    encoder = encoder_for((256, 256), 95)
    images = [photo(seed, 256, 256) for seed in range(4)] * 50
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(encoder.encode, images)) == list(map(encoder.encode, images))


def test_the_encoder_declines_other_sizes_and_a_scan_that_outgrows_its_room():
    needs_kernel()
    assert encoder_for((32, 40), 95) is None
    noise = np.random.RandomState(0).randint(0, 2, (256, 256, 3)).astype(np.uint8) * 255
    assert encoder_for((256, 256), 100).encode(noise) is None
    assert taken([by_opencv(".jpg", noise, 1, 100)], resize=256, encoded=True, quality=100) == 1


@pytest.mark.parametrize("kind", ["jpg", "png"])
@pytest.mark.parametrize("fit", ["squash", "pad"])
def test_records_of_whole_mcus_are_the_cpu_decoders(fit, kind):
    files = [jpegs.encoded(random.Random(seed), 70, 41) for seed in range(8)]
    files = [jpegs.with_orientation(data, turn) for turn, data in enumerate(files, 1)]
    assert taken(files, resize=(48, 32), fit=fit, encode_type=kind, mean="m") == len(files)
