"""The JPEG kernel gives the exact bytes of libjpeg-turbo and OpenCV, or declines the file."""

import itertools
import os
import random
import subprocess
import sys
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
FLAT, RESTART = (9, END_OF_BLOCK), b"\xff\xd0"
RESAMPLINGS = ["linear", "antialias", "draft", "fast"]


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
        options["fit"] = chance.choice(["squash", "crop", "pad"])
        options["resample"] = chance.choice(RESAMPLINGS)
    return options | ({"mean": "m"} if chance.random() < 0.3 else {})


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_every_sound_file_is_taken_and_gives_the_same_bytes(seed):
    chance = random.Random(seed)
    for _ in range(60):
        sizes = [(any_side(chance), any_side(chance)) for _ in range(chance.randint(1, 9))]
        options = any_options(chance)
        if options.get("resample") in ("draft", "fast"):
            sizes = [(width + 7, height) for width, height in sizes]  # More than a block.
        files = [jpegs.encoded(chance, *size) for size in sizes]
        files = [
            jpegs.with_orientation(data, chance.choice([1, chance.randint(1, 8)])) for data in files
        ]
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


@pytest.mark.parametrize("resample", ["linear", "antialias"])
def test_the_reductions_at_which_a_filter_changes_its_method(resample):
    widths = [times + more for times in (140, 280, 315) for more in (-1, 0, 1)]
    files = [jpegs.encoded(random.Random(width), width, 16) for width in widths]
    files += [jpegs.with_orientation(data, 2) for data in files]
    assert taken(files, resize=(70, 9), resample=resample) == len(files)


def test_a_kept_file_loses_the_size_of_a_thumbnail_that_it_lacks():
    data = by_opencv(".jpg", photo(0))
    assert taken([data[:18] + b"\x20\0" + data[20:]], encoded=True) == 1


def test_every_colour():
    """Flat blocks at full quality keep their Y, Cb and Cr to within a level."""
    levels = np.arange(256, dtype=np.uint8)
    colours = np.stack(np.broadcast_arrays(levels[:, None], levels * 7, levels[None]), axis=-1)
    assert taken([by_opencv(".jpg", colours.repeat(4, 0).repeat(4, 1), 1, 100)]) == 1


@pytest.mark.parametrize("resample", RESAMPLINGS)
@pytest.mark.parametrize("size", [(128, 96), (256, 192), (257, 1), (31, 700), (1000, 3)])
def test_halving_enlarging_and_strong_reductions(size, resample):
    files = [jpegs.encoded(random.Random(seed), 256, 192) for seed in range(4)]
    files += [jpegs.with_orientation(files[0], turn) for turn in range(2, 9)]
    for fit in "squash", "shorter", "crop":
        assert taken(files, resize=size, fit=fit, resample=resample) == len(files)


def test_what_it_takes_of_the_files_that_people_have():
    files = variants()
    wanted = {"", "-422", "-444", "-restarts", "-gray", "-two-frames", "-thumbnail", "-trailer"}
    wanted |= {"-progressive"}
    assert {name for name in files if taken([files[name]], resize=20)} == {
        f"jpeg{end}" for end in wanted
    }
    assert taken(list(files.values()), encoded=True) == len(wanted)
    assert taken([with_new_jfif(files["jpeg"]), files["jpeg"][:-2], b"", b"\xff\xd8"]) == 0


@pytest.mark.parametrize("gray", [False, True], ids=["colour", "gray"])
@pytest.mark.parametrize("sampling", ["444", "422", "420"])
def test_every_reduction_of_every_sampling(sampling, gray):
    chance, options = random.Random(sampling), (7, jpegs.SAMPLINGS[sampling], 1, 98)
    for reduction in 2, 4, 8:
        sizes = [(4 * reduction + extra, 5 * reduction - 1) for extra in range(reduction)]
        sizes += [(width, 5 * reduction - 1) for width in range(9 * reduction, 99, 7)]
        files = [by_opencv(".jpg", jpegs.picture(chance, *size), *options) for size in sizes]
        for size in (4, 4), (1, 4):
            assert taken(files, resize=size, resample="fast", gray=gray) == len(files)


def test_the_scale_of_an_image_within_one_block_is_left_to_the_library():
    files = [by_opencv(".jpg", jpegs.picture(random.Random(n), n, n)) for n in range(2, 10)]
    assert taken(files, resize=1, resample="fast") == 2


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_a_long_scan_is_joined_from_its_lanes_and_damage_in_any_lane_is_found(seed):
    """Between busy parts lie flat ones, where lanes fill up early and may never fall into step."""
    chance, count = random.Random(f"long {seed}"), 0
    for interval in 0, 0, 1, 7, 300:
        parts = [jpegs.picture(chance, 600, chance.randint(1, 90)) for _ in range(3)]
        parts += [np.full((chance.randint(1, 500), 600, 3), 77, np.uint8) for _ in range(2)]
        chance.shuffle(parts)
        sampling = chance.choice(list(jpegs.SAMPLINGS.values()))
        options = 1, chance.choice([30, 90, 100]), 3, chance.randrange(2), 4, interval, 7, sampling
        sound = by_opencv(".jpg", np.vstack(parts), *options)
        changed = [jpegs.mutated(chance, sound) for _ in range(5)]
        assert taken([sound]) == taken([sound], encoded=True) == 1
        count += taken([*changed, sound], resize=(600, 50)) - 1
    assert count < 25


@pytest.mark.parametrize(
    ("blocks", "is_taken"),
    [
        ([FLAT, FLAT, RESTART, FLAT], True),
        ([FLAT, FLAT, RESTART, FLAT, FLAT, b"\xff\xd1", FLAT], True),
        ([FLAT, RESTART, FLAT, FLAT], False),
        ([FLAT, FLAT, FLAT, RESTART, FLAT], False),
        ([FLAT, FLAT, FLAT], False),
        ([FLAT, FLAT, b"\xff\xd1", FLAT], False),
        ([FLAT, FLAT, RESTART], False),
        ([FLAT, FLAT, b"\xff\0" + RESTART, FLAT], False),
        ([FLAT, FLAT, b"\xff\0" * 6, FLAT, RESTART, FLAT], False),
        ([FLAT, (9,), RESTART, FLAT], False),
    ],
    ids=[
        *("one", "two", "early", "late", "missing", "misnumbered", "at the end"),
        *("after a stray byte", "ones in its place", "within a block"),
    ],
)
def test_restart_markers_must_be_just_where_they_are_due(blocks, is_taken):
    files = [jpegs.of_symbols(blocks, interval=2)]
    assert taken(files) == taken(files, encoded=True) == is_taken


def any_script(chance):
    """Scans in any order that T.81 allows, such as those of mozjpeg and Photoshop."""
    groups = chance.choice([[(0, 1, 2)], [(0,), (1, 2)], [(0,), (1,), (2,)], [(0, 2), (1,)]])
    bands = [(members, 0, 0) for members in groups]
    for c in range(3):
        cuts = [1, *sorted(chance.sample(range(2, 64), chance.randrange(3))), 64]
        bands += [((c,), first, end - 1) for first, end in itertools.pairwise(cuts)]
    shifts = [chance.randrange(4) for _ in bands]
    script = [(*band, 0, shift) for band, shift in zip(bands, shifts, strict=True)]
    while any(shifts):
        at = chance.choice([at for at, shift in enumerate(shifts) if shift])
        shifts[at] -= 1
        script.append((*bands[at], shifts[at] + 1, shifts[at]))
    return script


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_progressive_scans_in_any_order_are_taken_only_if_they_are_complete(seed):
    chance = random.Random(seed)
    for _ in range(12):
        script = any_script(chance)
        shape = (
            chance.randint(1, 40),
            chance.randint(1, 40),
            chance.choice([(1, 1), (2, 1), (2, 2)]),
        )
        whole, short, repeated = (
            [jpegs.with_scans(chance, *shape, scans)]
            for scans in (script, script[:-1], script + script[-1:])
        )
        assert taken(whole) == taken(whole, encoded=True) == 1, script
        assert taken(short + repeated) == taken(short + repeated, encoded=True) == 0, script


PEAK_MEMORY = """
import re, sys
import numpy as np
from convert.decode.kernel import library

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

kernel, pixels = library.load(), np.zeros((200, 200, 3), np.uint8)
files = [open(path, "rb").read() for path in sys.argv[1:]]
before = peak()
for data in files:
    for turn in 1, 6:
        request = library.Request(library.image(pixels), 0, 0, 4000, 4000, turn, 1, True)
        assert kernel.run([(data, request)]) == [len(data)]
print(peak() - before)
"""


def test_a_large_photo_is_never_held_whole(tmp_path):
    needs_kernel()
    paths = [tmp_path / "baseline.jpg", tmp_path / "progressive.jpg"]
    for progressive, path in enumerate(paths):
        path.write_bytes(by_opencv(".jpg", np.full((4000, 4000, 3), 9, np.uint8), 2, progressive))
    growth = int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, *paths]))
    assert growth < 4000 * 4000  # Not even one plane.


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
        ([(2044, END_OF_BLOCK)], 2, True, True),
        ([(2046, END_OF_BLOCK)], 2, False, True),
        ([(-1366, END_OF_BLOCK)], 3, True, True),
        ([(-1367, END_OF_BLOCK)], 3, False, True),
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
        "a sample of 511",
        "a sample of 512",
        "a sample of -512",
        "a sample of -513",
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
    choices = noise[::16, ::16, :1].repeat(16, 0).repeat(16, 1)[:height, :width] % len(patterns)
    return in_planes(np.choose(choices, patterns))


def in_planes(pixels):
    return pixels.transpose(2, 0, 1).astype(np.uint8, order="C").transpose(1, 2, 0)


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_the_encoder_gives_opencvs_bytes_at_every_quality_and_size(seed):
    needs_kernel()
    chance = random.Random(seed)
    for quality in range(1, 101):
        size = chance.randint(1, 112), chance.randint(1, 112)
        pixels = hard_to_encode(chance, *size)
        file = encoder_for(quality).encode(pixels)
        assert (file == by_opencv(".jpg", pixels, 1, quality)) is True, (size, quality)


def test_threads_may_share_the_kernel():
    chance, decoder = random.Random(0), kernel_decoder()
    files = [jpegs.encoded(chance, 300, 200) for _ in range(6)]

    def records(_):
        found = through(decoder, files * 3, resize=150, resample="antialias", encode_type="jpg")
        return [each.file for each in found]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(records, range(8))) == [records(0)] * 8


def test_the_encoder_declines_a_scan_that_outgrows_its_room():
    needs_kernel()
    noise = np.random.RandomState(0).randint(0, 2, (512, 512, 3)).astype(np.uint8) * 255
    assert encoder_for(100).encode(in_planes(noise)) is None
    assert taken([by_opencv(".jpg", noise, 1, 100)], resize=512, encoded=True, quality=100) == 1


@pytest.mark.parametrize("kind", ["jpg", "png"])
@pytest.mark.parametrize("fit", ["squash", "pad", "shorter"])
def test_encoded_records_are_the_cpu_decoders(fit, kind):
    files = [jpegs.encoded(random.Random(seed), 70, 41) for seed in range(8)]
    files = [jpegs.with_orientation(data, turn) for turn, data in enumerate(files, 1)]
    mean = None if fit == "shorter" else "m"
    assert taken(files, resize=(48, 32), fit=fit, encode_type=kind, mean=mean) == len(files)
