"""Whether the JPEG kernel is in use never shows in the output, and the user is told."""

import json
import os
import random
import signal
from pathlib import Path

import jpegs
import pytest
from faults import content, kill_before_checkpoint, with_site
from samples import needs_kernel, variants
from support import cli, make_set, manifest

from convert.catalog import FORMATS

OFF = os.environ | {"CONVERT_KERNEL": "0"}
ONLY_AVX2 = os.environ | {"CONVERT_KERNEL": "avx2"}
NOT_BUILT = os.environ | {"CONVERT_KERNEL_LIBRARY": "/no/such/library.so"}
BROKEN_KERNEL = """
import ctypes, sys
if "imageset" in sys.argv or "spawn_main" in " ".join(sys.orig_argv):
    from convert.decode.kernel.library import Kernel
    run = Kernel.run
    def broken(self, files):
        if any(len(data) % 1000 == 777 for data, _ in files):
            FAULT
        return run(self, files)
    Kernel.run = broken
"""


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Sound JPEGs of every kind, with others between them that are skipped or declined."""
    needs_kernel()
    images, chance, odd = (
        make_set(tmp_path_factory.mktemp("mixed"), 90),
        random.Random(0),
        variants(),
    )
    for number, name in enumerate(images.names):
        data = jpegs.with_orientation(jpegs.encoded(chance, 70, 50), number % 8 + 1)
        others = [data[:-40] + data[-2:], odd["jpeg-cmyk"], odd["png-RGB"], b""]
        (images.root / name).write_bytes(others[number // 5 % 4] if number % 5 == 2 else data)
    return images


def report(images, out, *flags, **options):
    words = "imageset", "--workers=1", f"--report={out}.json", *flags, images.root, images.list, out
    cli(*words, **options)
    return json.loads(out.with_suffix(".json").read_text())


@pytest.mark.exhaustive(after=2)
@pytest.mark.parametrize(
    "flags",
    [
        *(
            f"--to={to} --encoded={not info.holds_pixels} --resize=33x21 --fit=pad --mean=MEAN"
            for to, info in FORMATS.items()
            if not info.package
        ),
        "--gray --resize=40 --fit=crop",
        "--encoded",
        "--to=webdataset --resize=12 --fit=shorter --resample=draft",
        "--to=sframe --resize=32",
        "--resize=900",  # Few of these fit in a slot, so some records go around it.
    ],
)
def test_the_dataset_is_the_same_without_it(mixed, tmp_path, flags):
    found = [
        report(
            mixed,
            tmp_path / name,
            *flags.replace("MEAN", f"{tmp_path}/{name}.mean").split(),
            env=env,
        )
        for name, env in (("with", None), ("avx2", ONLY_AVX2), ("without", OFF))
    ]
    assert [each["kernel_decoded"] for each in found] == [72, 72, 0]
    assert content(tmp_path / "with") == content(tmp_path / "without") == content(tmp_path / "avx2")


def test_the_widest_build_that_the_processor_can_run_is_used():
    needs_kernel()
    has_avx512 = {"avx512_vbmi2", "avx512_vnni"} <= set(Path("/proc/cpuinfo").read_text().split())
    for env, wanted in (None, "AVX-512" if has_avx512 else "AVX2"), (ONLY_AVX2, "AVX2"):
        assert f"in use for JPEGs, with {wanted}" in cli("doctor", env=env, status=None).stdout


def test_a_run_resumes_on_a_machine_without_it(mixed, tmp_path):
    words = ["imageset", "--resize=16", "--workers=1", mixed.root, mixed.list]
    kill = kill_before_checkpoint(tmp_path / "out", 0, 3)
    cli(*words, "--checkpoint-seconds=1e-6", tmp_path / "out", prefix=kill, status=-signal.SIGKILL)
    assert "resumed after" in cli(*words, "--resume", tmp_path / "out", env=NOT_BUILT).stderr
    cli(*words, tmp_path / "unbroken")
    assert content(tmp_path / "out") == content(tmp_path / "unbroken")


@pytest.mark.exhaustive(after=1)
@pytest.mark.parametrize(
    "fault", ["ctypes.string_at(0)", "ctypes.PyDLL(None).sleep(9999)"], ids=["crash", "hang"]
)
def test_a_fault_of_the_kernel_itself_costs_no_image(photos, tmp_path, fault):
    needs_kernel()
    victim = photos.root / photos.names[5]
    victim.write_bytes(victim.read_bytes().ljust(9777, b"\0"))
    environment = with_site(tmp_path, BROKEN_KERNEL.replace("FAULT", fault))
    found = report(photos, tmp_path / "out", "--image-timeout=2", env=environment)
    assert 0 < found["kernel_decoded"] < 12
    report(photos, tmp_path / "unbroken")
    assert manifest(tmp_path / "out") == manifest(tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("environment", "said"),
    [(None, "in use"), (OFF, "unset CONVERT_KERNEL"), (NOT_BUILT, "Install a C compiler")],
    ids=["in use", "switched off", "not built"],
)
@pytest.mark.exhaustive
def test_doctor_tells_of_it(environment, said):
    needs_kernel()
    (line,) = [row for row in cli("doctor", env=environment).stdout.splitlines() if "Kernel" in row]
    assert (said in line, "not in use" in line) == (True, environment is not None)
