"""Faults of the decoder, the disks and the limits, each on real processes."""

import fcntl
import os
import shutil
import signal
import struct
import subprocess
import time

import pytest
from faults import LongJob, fragile_decoder, own_mounts, saved, shell, started, until
from support import all_records, cli, program, records, skipped_rows, write_list

pytestmark = pytest.mark.on_disk
FLAGS = ["imageset", "--resize=64", "--checkpoint-seconds=0.05"]


@pytest.mark.exhaustive
def test_an_image_that_crashes_or_hangs_the_decoder_is_skipped_alone(photos, tmp_path):
    for index, mark in ((1, b"kill %02d" % signal.SIGSEGV), (6, b"hang")):
        with open(photos.root / photos.names[index], "ab") as file:
            file.write(mark)
    words = [*FLAGS, "--image-timeout=2", photos.root, photos.list, tmp_path / "db"]
    cli(*words, env=fragile_decoder(tmp_path))
    assert [(row[0], row[3]) for row in skipped_rows(tmp_path / "db")] == [
        (photos.names[1], "it crashes the decoder (SIGSEGV)"),
        (photos.names[6], "it hangs the decoder for over 2 s"),
    ]
    assert len(records(tmp_path / "db")) == 10


def test_a_full_disk_stops_the_run_until_there_is_room(long, tmp_path):
    words = long.words(tmp_path / "db", "--resume")
    with own_mounts() as (inside, seen):
        shell(inside, f"mount -t tmpfs -o size=8m none {tmp_path}")
        said = cli(*words, prefix=inside, status=1).stderr
        assert "needs about 16." in said
        assert "8.4 MB free" in said
        assert not os.listdir(f"{seen}{tmp_path}")
        said = cli(*words, "--nocheck-space", prefix=inside, status=1).stderr
        assert "the disk is full" in said
        shell(inside, f"mount -o remount,size=40m {tmp_path}")
        cli(*words, prefix=inside)
        shutil.copytree(f"{seen}{tmp_path}/db", tmp_path / "db")
    assert long.gave(tmp_path / "db")


def test_a_file_size_limit_stops_the_run_until_it_is_lifted(long, tmp_path):
    words = long.words(tmp_path / "db", "--resume")
    said = cli(*words, prefix=["prlimit", "--fsize=3000000"], status=1).stderr
    assert "file size limit of 3.0 MB" in said
    cli(*words)
    assert long.gave(tmp_path / "db")


@pytest.mark.exhaustive
def test_a_small_dev_shm_and_few_open_files(tmp_path):
    long = LongJob(tmp_path, 600)  # The shared one may lie in /dev/shm.
    words = long.words(tmp_path / "db", "--workers=8", "--shards=30", "--readers=99")
    with own_mounts() as (inside, _):
        shell(inside, "mount -t tmpfs -o size=1m none /dev/shm")
        said = cli(*words, prefix=[*inside, "prlimit", "--nofile=48"]).stderr
    assert "ulimit -n" in said
    assert all_records(tmp_path / "db") == all_records(long.unbroken)


def failing(path, call, error, when, log):
    strace = [program("strace", "strace"), "-f", "--seccomp-bpf", "-o", log, "-P", path]
    return [*strace, "-e", f"trace={call}", "-e", f"inject={call}:error={error}:when={when}"]


@pytest.mark.exhaustive(after=1)
@pytest.mark.parametrize(("call", "error"), [("read", "EIO"), ("openat", "ESTALE")])
def test_a_read_that_fails_for_a_moment_is_tried_again(photos, tmp_path, call, error):
    prefix = failing(photos.root / photos.names[5], call, error, "1..3", tmp_path / "log")
    cli(*FLAGS, photos.root, photos.list, tmp_path / "db", prefix=prefix)
    assert "INJECTED" in (tmp_path / "log").read_text()
    assert len(records(tmp_path / "db")) == 12


def test_a_read_that_keeps_failing_stops_the_run(photos, tmp_path):
    words = [*FLAGS, "--retry-seconds=0.3", "--resume", photos.root, photos.list, tmp_path / "db"]
    prefix = failing(photos.root / photos.names[9], "read", "EIO", "1+", tmp_path / "log")
    said = cli(*words, prefix=prefix, status=1).stderr
    assert f"{photos.names[9]} failed for 0.3 s: Input/output error" in said
    cli(*words)
    assert len(records(tmp_path / "db")) == 12


@pytest.mark.exhaustive
@pytest.mark.parametrize("comes_back", [True, False])
def test_the_sources_mount_goes_away(long, tmp_path, comes_back):
    root, out = tmp_path / "mounted", tmp_path / "db"
    root.mkdir()
    words = long.words(out, "--resume", f"--retry-seconds={60 if comes_back else 0.5}", root=root)
    with own_mounts() as (inside, _):
        shell(inside, mount := f"mount --bind {long.images.root} {root}")
        with started(*words, "--workers=1", prefix=inside) as run:
            until(lambda: saved(out))
            shell(inside, f"umount --lazy {root}")
            if comes_back:
                time.sleep(1)
                assert run.poll() is None
                shell(inside, mount)
            said = run.communicate()[1]
        assert run.returncode == (0 if comes_back else 1)
        if not comes_back:
            assert "the source has gone away" in said
            assert "--resume" in said
            shell(inside, mount)
            cli(*words, prefix=inside)
    assert all_records(out) == all_records(long.unbroken)
    assert skipped_rows(out) == skipped_rows(long.unbroken)


def test_a_power_cut_loses_nothing_that_a_checkpoint_claims(long, tmp_path):
    """A real ext4 is shut down without flushing its journal or its cache, as xfstests do it."""
    if os.geteuid() or not os.path.exists("/dev/loop-control"):
        pytest.skip("needs root and loop devices")
    image, volume = tmp_path / "disk", tmp_path / "volume"
    volume.mkdir()
    subprocess.run([program("mkfs.ext4", "e2fsprogs"), "-q", image, "128M"], check=True)
    words = long.words(volume / "db", "--resume", "--workers=1")
    with own_mounts() as (inside, seen):
        shell(inside, mount := f"mount -o loop {image} {volume}")
        for count in (200, 700):
            with started(*words, prefix=inside):
                until(lambda: saved(f"{seen}{volume}/db") >= count)  # noqa: B023
                descriptor = os.open(f"{seen}{volume}", os.O_RDONLY)
                shutdown, without_flush = 0x8004587D, 2
                fcntl.ioctl(descriptor, shutdown, struct.pack("I", without_flush))
                os.close(descriptor)
            until(lambda: not subprocess.run([*inside, "umount", volume]).returncode)
            shell(inside, mount)
        assert "resumed after" in cli(*words, prefix=inside).stderr
        shutil.copytree(f"{seen}{volume}/db", tmp_path / "db")
    assert long.gave(tmp_path / "db")


def test_a_name_cannot_send_escapes_to_the_terminal(photos, tmp_path):
    write_list(photos.list, [photos.names[0], "\x1b[2Jgone.jpg"], [0, 1])
    said = cli(*FLAGS, photos.root, photos.list, tmp_path / "db").stderr
    assert "\\x1b[2Jgone.jpg" in said
    assert "\x1b" not in said
