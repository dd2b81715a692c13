"""Real DALI beside the CPU decoder. Each test runs on `dali-cpu`, and on a GPU if there is one."""

import random
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from listing import entries_of
from samples import (
    DALI_DEVICES,
    END,
    NAME,
    by_opencv,
    dali_device,
    needs_kernel,
    on_cpu,
    planned,
    policy,
    segment,
    through,
    turned,
    variants,
)
from support import TOP, difference, photo

from convert.decode.dali.request import make_request, takes_any
from convert.decode.kernel import library
from convert.errors import BadImageError, ConvertError
from convert.metrics import Metrics
from convert.system import gpu
from convert.system.gpu import Device
from convert.workers.worker import open_decoder

FILES = variants()
JPEGS = [by_opencv(".jpg", photo(seed, 90 + 13 * seed, 140 - 9 * seed)) for seed in range(9)]
TURNED = [turned("JPEG", photo(n, 331, 203), n, "<>"[n % 2]) for n in range(1, 9)]


@pytest.fixture(params=DALI_DEVICES)
def device(request):
    return dali_device(request.param)


def on_dali(device, files, **options):
    """The results, and how many of the pictures the CPU decoder made."""
    metrics, decoder = Metrics(), open_decoder(policy(**options), device)
    return through(decoder, files, metrics, **options), metrics.counts.cpu_decoded


def requests_for(files, name=NAME, **options):
    """What DALI would be asked for each file, if anything."""
    images = planned(open_decoder(policy(**options), Device("cpu")), files, name, **options)
    return [None if isinstance(image, BadImageError) else make_request(image) for image in images]


def assert_as_on_cpu(files, results, **options):
    for data, result in zip(files, results, strict=True):
        try:
            expected = on_cpu(data, **options)
        except BadImageError as error:
            expected = error
        if isinstance(expected, BadImageError):
            assert repr(result) == repr(expected)
        else:
            assert result.shape == expected.shape
            assert difference(result.pixels, expected.pixels).mean() < 1


@pytest.mark.parametrize("gray", [False, True], ids=["colour", "gray"])
@pytest.mark.parametrize("resample", ["linear", "antialias", "draft", "fast"])
@pytest.mark.parametrize("fit", ["squash", "crop", "pad", "shorter"])
def test_each_fit_and_resampling_of_each_orientation(device, fit, resample, gray):
    files = [*TURNED, *JPEGS[:3], FILES["jpeg-gray"], by_opencv(".jpg", photo(0, 803, 601))]
    options = {"resize": (70, 48), "fit": fit, "resample": resample, "gray": gray}
    results, by_cpu = on_dali(device, files, **options)
    assert not by_cpu
    assert_as_on_cpu(files, results, **options)


def test_dali_cpu_is_within_one_level_at_every_pixel():
    results, _ = on_dali(dali_device("dali-cpu"), TURNED, resize=256)
    for data, result in zip(TURNED, results, strict=True):
        assert difference(result.pixels, on_cpu(data, resize=256).pixels).max() <= 1


@settings(max_examples=30)
@given(
    image=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    size=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    fit=st.sampled_from(["squash", "crop", "pad", "shorter"]),
    orientation=st.integers(1, 8),
)
def test_any_size_to_any_size(device, image, size, fit, orientation):
    files = [turned("JPEG", photo(0, *image), orientation)]
    results, by_cpu = on_dali(device, files, resize=size, fit=fit)
    assert not by_cpu
    assert_as_on_cpu(files, results, resize=size, fit=fit)


@pytest.mark.parametrize("options", [{}, {"gray": True}, {"resize": 40}], ids=str)
def test_every_variant_and_which_of_them_dali_takes(device, options):
    files = list(FILES.values())
    results, by_cpu = on_dali(device, files, **options)
    assert_as_on_cpu(files, results, **options)
    jpegs = sum(name.startswith("jpeg") for name in FILES)
    declined = ["progressive", "cmyk", "stray-bytes-at-end", "new-jfif", "rgb"]
    assert by_cpu == len(FILES) - jpegs + len(declined)


@pytest.mark.parametrize("name", [b"a.PNG", b"a.tiff", b"a.jpg", b"png", b"a.png.jpg", b""])
@pytest.mark.parametrize("options", [{"resize": 8}, {"encoded": True}], ids=str)
def test_dali_is_left_out_of_a_job_only_if_it_would_take_no_image(name, options):
    entries = entries_of([b"b.png", name])
    (request,) = requests_for(JPEGS[:1], name=name, **options)
    assert takes_any(policy(**options), entries) == bool(request)


def test_odd_exif_turns_the_image_as_on_the_cpu(device):
    exif = TURNED[2][TURNED[2].index(b"Exif") :][:32]
    extras = [b"Exif\0\0II*\0\xff\xff\xff\x7f", b"http://ns.adobe.com/xap/1.0/\0", exif]
    files = [TURNED[5][:2] + segment(0xE1, extra) + TURNED[5][2:] for extra in extras]
    results, by_cpu = on_dali(device, files, resize=64)
    assert not by_cpu
    assert_as_on_cpu(files, results, resize=64)


@pytest.mark.parametrize(
    ("options", "as_stored"),
    [
        ({"to": "lmdb"}, lambda bgr: bgr.transpose(2, 0, 1)),
        ({"to": "sframe", "encoded": False}, lambda bgr: bgr[:, :, ::-1]),
        ({"to": "nntrainer"}, lambda bgr: bgr[:, :, ::-1].transpose(2, 0, 1)),
        ({"to": "nntrainer", "channel_order": "bgr"}, lambda bgr: bgr.transpose(2, 0, 1)),
    ],
    ids=["caffe", "sframe", "nntrainer", "nntrainer-bgr"],
)
def test_memory_is_laid_out_as_the_format_stores_it(device, options, as_stored):
    results, _ = on_dali(device, JPEGS, resize=(30, 20), **options)
    assert_as_on_cpu(JPEGS, results, resize=(30, 20), **options)
    assert all(as_stored(result.pixels).flags.c_contiguous for result in results)


def test_a_file_that_is_stored_as_it_is_stays_the_same(device):
    results, _ = on_dali(device, JPEGS, encoded=True)
    assert [result.file for result in results] == JPEGS


def damaged():
    chance = random.Random(0)
    files = [b"", b"<html>"]
    for data in [*JPEGS, FILES["jpeg-restarts"], FILES["jpeg-progressive"]] * 4:
        at, early = chance.randrange(700, len(data) - 60), chance.randrange(2, 620)
        files += [
            data[:at],
            data[:at] + END,
            data[:at] + data[at + 50 :],
            data[:at] + bytes(50) + data[at + 50 :],
            data[:early] + chance.randbytes(1) + data[early + 1 :],
        ]
    return files


@pytest.mark.parametrize("kernel", [True, False], ids=["kernel", "libjpeg"])
def test_damaged_files_are_skipped_exactly_as_on_the_cpu(device, kernel, monkeypatch):
    if not kernel:
        monkeypatch.setattr(library, "load", lambda: None)
    results, _ = on_dali(device, files := damaged(), resize=32)
    assert 100 < sum(isinstance(result, BadImageError) for result in results) < len(files)
    assert_as_on_cpu(files, results, resize=32)


def test_pixels_do_not_depend_on_the_batch(device):
    options = {"resize": 48, "fit": "pad", "resample": "antialias"}
    together, _ = on_dali(device._replace(batch_rows=16), JPEGS, **options)
    mixed = [file for data in JPEGS[::-1] for file in (data, data[:900], FILES["gif"])]
    apart, _ = on_dali(device._replace(batch_rows=2, threads=2), mixed, **options)
    for first, second in zip(together, apart[::3][::-1], strict=True):
        assert np.array_equal(first.pixels, second.pixels)


def test_photos_that_do_not_fit_in_memory_together_keep_their_order(device):
    files = [by_opencv(".jpg", np.full((h, 3000, 3), h // 20, np.uint8)) for h in (3000, 900, 2000)]
    results, by_cpu = on_dali(device, files, resize=8)
    assert ([result.pixels.mean() for result in results], by_cpu) == ([150, 45, 100], 0)


def unparsable(task):
    """DALI's message for this one names no sample."""
    return task._replace(data=b"<html>")


def undecodable(task):
    return task._replace(data=task.data.replace(b"\xff\xc4\0\x1f\0", b"\xff\xc4\0\x1f\x77"))


@pytest.mark.parametrize("spoil", [unparsable, undecodable])
def test_the_rest_of_a_batch_that_dali_fails_is_kept(device, spoil):
    decoder = open_decoder(policy(resize=32), device)
    tasks = requests_for(JPEGS, resize=32)
    expected = decoder.run(tasks, Metrics())
    bad = {0, 4, 5, 8}
    found = decoder.run(
        [spoil(task) if n in bad else task for n, task in enumerate(tasks)], Metrics()
    )
    assert {n for n, pixels in enumerate(found) if pixels is None} == bad
    assert all(np.array_equal(found[n], expected[n]) for n in set(range(9)) - bad)


def test_a_device_that_stops_working_ends_the_run_and_blames_no_image():
    decoder = open_decoder(policy(), dali_device("dali-cpu"))
    decoder._device = Device("gpu", 1000, 8)
    with pytest.raises(ConvertError, match=r"^DALI does not work on GPU 1000: "):
        decoder.run([unparsable(*requests_for(JPEGS[:1]))], Metrics())


@pytest.mark.gpu
def test_dali_finds_every_gpu_that_the_driver_shows():
    first = dali_device("gpu")
    for number in range(len(gpu.driver().gpus)):
        results, by_cpu = on_dali(first._replace(gpu=number), JPEGS, resize=32)
        assert not by_cpu
        assert_as_on_cpu(JPEGS, results, resize=32)


SQUEEZED = """
import resource, psutil, numpy as np
from samples import *
from convert.workers.worker import open_decoder
from convert.decode.dali.request import make_request
from convert.errors import ConvertError
from convert.metrics import Metrics

def leave(room):
    limit = psutil.Process().memory_info().data + room
    resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))

shades = range(0, 160, 10)
files = [by_opencv(".jpg", np.full((3000, 3000, 3), shade, np.uint8)) for shade in shades]
decoder = open_decoder(policy(resize=8), dali_device("dali-cpu")._replace(batch_rows=16))
tasks = list(map(make_request, planned(decoder, files, resize=8)))
leave(250 << 20)
assert [pixels.mean() for pixels in decoder.run(tasks, Metrics())] == list(shades)
assert decoder.rows < 16
leave(250 << 20)
huge = tasks[0].placement._replace(target=(0, 0, 20000, 20000))
try:
    decoder.run([tasks[0]._replace(placement=huge)], Metrics())
except ConvertError as error:
    print(error)
"""


def test_running_out_of_memory_shrinks_the_batch():
    dali_device("dali-cpu")
    script = f"import sys; sys.path[:0] = {[str(TOP), str(TOP / 'tests/helpers')]}\n{SQUEEZED}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "has no memory for even one image" in done.stdout


def test_dali_is_asked_the_same_with_and_without_the_kernel(monkeypatch):
    needs_kernel()
    chance, files = random.Random(0), [*FILES.values(), *JPEGS, *TURNED]
    for data in JPEGS * 200:
        changed = bytearray(data)
        changed[chance.randrange(2, data.index(b"\xff\xda") + 14)] = chance.randrange(256)
        files.append(bytes(changed))

    def requests():
        found = requests_for(files, resize=32)
        unknown = dict.fromkeys(("bare", "baseline", "by_kernel"), False)
        return [r and r._replace(header=r.header._replace(**unknown)) for r in found]

    with_it = requests()
    monkeypatch.setattr(library, "load", lambda: None)
    assert with_it == requests()
    assert 0 < with_it.count(None) < len(files) / 2
