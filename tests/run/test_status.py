"""The status tells whether the dataset was made, and an error names the real cause and path."""

import contextlib
import os
import random
import shutil
import subprocess
import sys
import tarfile

import pytest
from faults import injecting, own_mounts, shell
from support import CONVERT, cli, manifest, needs_leveldb, records

import convert
from convert import ConvertError, Job
from convert.catalog import FORMATS

RECIPE = '[splits.train]\nroot="images"\n[splits.val]\nroot="images"\n'


@pytest.mark.exhaustive(after=1)
@pytest.mark.parametrize("redirection", ["2>&-", "<&- >&- 2>&-", "2>/dev/full", "2>&$BROKEN >&2"])
def test_lost_messages_change_nothing(photos, tmp_path, redirection):
    (photos.root / photos.names[0]).write_text("bad")
    (tmp_path / "r.toml").write_text(RECIPE)
    reader, writer = os.pipe()
    os.close(reader)

    def status(*words):
        script = f'exec "$@" {redirection}'.replace("$BROKEN", str(writer))
        command = ["bash", "-c", script, "bash", *CONVERT, *words]
        return subprocess.run(command, cwd=tmp_path, pass_fds=[writer]).returncode

    assert status("run", "r.toml", "--root=.", "--out=out") == 0
    assert status("merge", "out/train", "out/val", "both") == 0
    assert status("export", "both", "files") == status("verify", "both") == 0
    assert (status("verify", "nothing"), status("verify")) == (1, 2)
    os.close(writer)
    assert len(records(tmp_path / "both")) == 22


def test_the_api_works_without_standard_streams(photos, tmp_path):
    code = (
        "import convert; convert.convert_imageset(convert.Job('images', None, 'db'), progress=True)"
    )
    subprocess.run(
        ["sh", "-c", '"$0" -c "$1" <&- >&- 2>&-', sys.executable, code], cwd=tmp_path, check=True
    )
    assert len(records(tmp_path / "db")) == 12


def test_a_report_that_cannot_be_saved_is_a_warning(photos, tmp_path):
    said = cli("imageset", "--report=/dev/full", photos.root, tmp_path / "db").stderr
    assert "the report is not saved: cannot write /dev/full: No space left on device" in said
    assert len(records(tmp_path / "db")) == 12


@pytest.mark.parametrize(
    ("options", "cause"),
    [("size=4m,ro", "Read-only file system"), ("size=9m,nr_inodes=6", "no inodes left")],
)
def test_a_small_disk_is_not_called_full_for_another_fault(photos, tmp_path, options, cause):
    (disk := tmp_path / "disk").mkdir()
    with own_mounts() as (inside, _):
        shell(inside, f"mount -t tmpfs -o {options} none {disk}")
        said = cli("imageset", photos.root, disk / "db", prefix=inside, status=1).stderr
    assert (cause in said, f"{disk}/db" in said, "is full" in said) == (True, True, False)


@pytest.mark.parametrize(("error", "cause"), [("EDQUOT", "quota"), ("EIO", "Input/output error")])
def test_a_failed_write_has_the_systems_own_cause(photos, tmp_path, error, cause):
    prefix = injecting(f"writev:error={error}", threads=True)
    said = cli(
        "imageset", "--to=sframe", photos.root, tmp_path / "db", prefix=prefix, status=1
    ).stderr
    assert (cause in said, "data.0000" in said) == (True, True)


@pytest.mark.exhaustive(after=2)
@pytest.mark.parametrize("to", list(FORMATS))
def test_an_output_whose_name_is_not_utf8(photos, tmp_path, to):
    if to == "leveldb":
        needs_leveldb()
    out = tmp_path / "caf\udce9"
    flags = [f"--to={to}", "--resize=8", "--multi-label", f"--report={out}.html"]
    assert "report is not saved" not in cli("imageset", *flags, photos.root, out).stderr
    for words in (["verify", out], ["inspect", out], ["export", out, f"{out}-files"]):
        cli(*words)
    assert len(convert.open_dataset(out)) == 12


@pytest.mark.exhaustive
def test_deep_folders(photos, tmp_path):
    deep = "d/" * 1100
    try:
        subprocess.run(["mkdir", "-p", photos.root / deep], check=True)
        cli("imageset", photos.root, out := tmp_path / "out" / deep)
        assert manifest(out)["written"] == 12
        subprocess.run(["mkdir", "-p", deep], cwd=photos.root / deep, check=True)
        said = cli("imageset", photos.root, tmp_path / "db", status=1).stderr
        assert "cannot list" in said
        assert "File name too long" in said
    finally:
        subprocess.run(["rm", "-rf", photos.root, tmp_path / "out"], check=True)


def long_name(size):
    info = tarfile.TarInfo("././@LongLink")
    info.type, info.size = tarfile.GNUTYPE_LONGNAME, size
    return info.tobuf(tarfile.GNU_FORMAT)


def of_size(size):
    info = tarfile.TarInfo("a/0.jpg")
    info.size = size
    return info.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize(
    "data",
    [
        (long_name(512) + b"a".ljust(512, b"\0")) * 3000,
        long_name(7 << 30) + bytes(3584),
        of_size(0) + of_size(-512) + bytes(1024),
        of_size(1 << 80) + bytes(1024),
    ],
    ids=["chain", "long name", "negative size", "huge size"],
)
def test_an_odd_tar_is_named(tmp_path, data):
    (tmp_path / "odd.tar").write_bytes(data)
    with pytest.raises(ConvertError, match=r"odd\.tar is truncated or damaged"):
        convert.convert_imageset(Job(tmp_path / "odd.tar", None, tmp_path / "db"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_changed_headers_never_give_a_traceback(photos, tmp_path, kind):
    """The list is in the archive too, where a fault cannot be a skip."""
    shutil.copy(photos.list, photos.root)
    path = tmp_path / f"all.{kind}"
    shutil.make_archive(path.with_suffix(""), kind, photos.root)
    sound, chance = path.read_bytes(), random.Random(0)
    mark = b"ustar" if kind == "tar" else b"PK"
    heads = [at for at in range(len(sound)) if sound.startswith(mark, at)]
    made = 0
    for _ in range(30):
        data, head = bytearray(sound), chance.choice(heads)
        if kind == "tar":
            head -= 257
            data[head + chance.choice([0, 124, 134, 156, 156])] = chance.choice(b"0257gxLKS\0\xff")
            data[head + 148 : head + 156] = b" " * 8
            data[head + 148 : head + 155] = b"%06o\0" % sum(data[head : head + 512])
        else:
            data[min(head + chance.randrange(46), len(data) - 1)] = chance.randrange(256)
        path.write_bytes(data)
        with contextlib.suppress(ConvertError):
            job = Job(path, path / "list.txt", tmp_path / "db", overwrite=True, workers=1, resize=2)
            made += convert.convert_imageset(job).written > 0
    assert 0 < made < 30


@pytest.mark.parametrize("first", ["PKG", "BZh9", "PK\3\4"])
def test_a_tar_whose_first_name_looks_like_another_formats_mark(photos, tmp_path, first):
    with tarfile.open(tmp_path / "all.tar", "w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(photos.root, first)
    assert convert.convert_imageset(Job(tmp_path / "all.tar", None, tmp_path / "db")).written == 12
