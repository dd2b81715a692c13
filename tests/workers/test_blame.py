"""Only a fault of the file itself causes a skip, and a repaired file is taken on resume."""

import os
import signal
import tarfile
import time

import numpy as np
import pytest
from faults import content, fragile_decoder, started, status_of, until, workers
from PIL import Image
from support import cli, make_set, manifest, skipped_rows, write_list
from warm import AddressSpace

FLAGS = ["imageset", "--device=cpu", "--workers=1", "--resize=8", "--to=sframe"]
LARGE = {
    "progressive.jpg": {"progressive": True},
    "baseline.jpg": {},
    "for-the-kernel.jpg": {},
    "a.png": {"compress_level": 1},
    "a.tiff": {"compression": "packbits"},
    "a.webp": {"method": 0},
    "lossless.webp": {"lossless": True, "method": 0, "quality": 0},
    "a.jp2": {},
    "a.avif": {"speed": 10},
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", LARGE)
def test_no_memory_limit_gets_a_sound_image_skipped(photos, tmp_path, monkeypatch, name):
    side = 3000 if name.endswith(("jp2", "avif")) else 5500
    Image.fromarray(np.full((side, side, 3), 99, np.uint8)).save(photos.root / name, **LARGE[name])
    write_list(photos.list, [photos.names[0], name], [0, 1])
    words = [*FLAGS, "--overwrite", photos.root, photos.list, tmp_path / "out"]
    if name == "for-the-kernel.jpg":
        words.append("--resize=5000")  # It never holds more than the record.
    else:
        monkeypatch.setenv("CONVERT_KERNEL", "0")
    too_little, enough, refusal = 450, 1474, ""
    while enough - too_little > 16:  # A wrong skip would lie between the two.
        limit = (too_little + enough) // 2
        status, said = status_of(*words, prefix=AddressSpace(limit * 1_000_000))
        if status == 0:
            assert manifest(tmp_path / "out")["written"] == 2
            enough = limit
        else:
            too_little, refusal = limit, said
    assert enough < 1474
    assert f"a worker ran out of memory at {name}, under a limit of" in refusal


def test_a_damaged_image_is_still_skipped_under_a_limit(photos, tmp_path):
    Image.new("RGB", (300, 300)).save(path := photos.root / photos.names[0], "PNG")
    path.write_bytes(path.read_bytes()[:100])
    cli(*FLAGS, photos.root, photos.list, tmp_path / "out", prefix=["prlimit", "--as=1000000000"])
    assert [row[0] for row in skipped_rows(tmp_path / "out")] == photos.names[:1]


@pytest.mark.exhaustive(after=1)
@pytest.mark.parametrize(
    ("number", "prefix"),
    [(signal.SIGKILL, []), (signal.SIGBUS, []), (signal.SIGABRT, ["prlimit", "--as=3000000000"])],
)
def test_a_worker_that_the_system_kills_stops_the_run(photos, tmp_path, number, prefix):
    with open(photos.root / photos.names[5], "ab") as file:
        file.write(b"kill %02d" % number)
    words = [*FLAGS, "--resume", photos.root, photos.list, tmp_path / "out"]
    said = cli(*words, prefix=prefix, env=fragile_decoder(tmp_path), status=1).stderr
    assert f"workers keep dying at {photos.names[5]} ({number.name}" in said
    cli(*words)
    assert manifest(tmp_path / "out")["written"] == 12


@pytest.mark.exhaustive
def test_a_worker_that_is_kept_from_running_is_not_hung(photos, tmp_path):
    with open(photos.root / photos.names[5], "ab") as file:
        file.write(b"slow")
    words = [*FLAGS, "--image-timeout=1.5", photos.root, photos.list, tmp_path / "out"]
    with started(*words, env=fragile_decoder(tmp_path)) as run:
        until((tmp_path / "site/begun").exists)
        (worker,) = workers(run)
        worker.suspend()
        time.sleep(2.5)
        worker.resume()  # It would have been killed by now.
        assert run.wait() == 0
    assert manifest(tmp_path / "out")["written"] == 12


@pytest.mark.exhaustive(after=1)
@pytest.mark.parametrize("fault", ["missing", "cut", "crash"])
@pytest.mark.parametrize("order", ["list", "disk", "archive"])
def test_repair_it_and_resume(tmp_path, order, fault):
    images = make_set(tmp_path, 60)
    victim, root = images.root / images.names[50], images.root
    sound, flags = victim.read_bytes(), [f"--read-order={order}"]
    if order == "archive":
        root, flags = tmp_path / "all.tar", []

    def run(out, *more, status=0):
        if order == "archive":
            with tarfile.open(root, "w") as archive:
                archive.add(images.root, ".")
            os.utime(root, (0, 0))  # As `cp -p` of a repaired copy could leave it.
        words = [*FLAGS, *flags, "--resume", *more, root, images.list, tmp_path / out]
        return cli(*words, status=status, env=environment).stderr

    environment = fragile_decoder(tmp_path)
    run("unbroken")
    victim.write_bytes(
        sound[:-7] + b"kill 11" if fault == "crash" else sound[:-200].ljust(len(sound), b"\0")
    )
    if fault == "missing":
        victim.unlink()
    assert "Repair it" in run("out", "--on-error=stop", status=1)
    victim.write_bytes(sound)
    assert "resumed after" in run("out")
    assert content(tmp_path / "out") == content(tmp_path / "unbroken")
