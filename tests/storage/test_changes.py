"""A source that is cut, replaced or removed during the run stops it, and gives no skips."""

import os
import random
import shutil
from itertools import islice

import pytest
from packing import sweep_of, take, tar_of, zip_of
from support import write_list

from convert import ConvertError, Job
from convert.entries import Row
from convert.errors import BadImageError
from convert.metrics import Metrics
from convert.run.source import load

FILES = {f"c{n % 2}/{n}.png": random.Random(n).randbytes(300_000) for n in range(8)}


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))


def opened(root, listed=None):
    entries, root = load(Job(root, listed, "out", retry_seconds=0.01))
    root.check(entries)
    return entries, root


@pytest.mark.parametrize("pack", [tar_of, zip_of])
@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 1_500_000), overwrite])
def test_an_archive_that_changes_during_a_pass(tmp_path, pack, change):
    (path := tmp_path / "set").write_bytes(pack(FILES))
    os.utime(path, (0, 0))
    entries, root = opened(path)
    found, contents = root.sweep(sweep := sweep_of(entries), Metrics()), {}
    take(islice(found, 1), sweep, contents)
    change(path)
    with pytest.raises(ConvertError, match="set has changed during the run"):
        take(found, sweep, contents)
    assert all(content in FILES.values() for content in contents.values())


@pytest.mark.parametrize("order", ["list", "disk"])
def test_an_archive_that_is_replaced_after_it_was_listed(tmp_path, order):
    (path := tmp_path / "set").write_bytes(tar_of(FILES))
    entries, root = opened(path)
    path.write_bytes(tar_of(dict(islice(FILES.items(), 4))))
    with pytest.raises(ConvertError, match="set has changed during the run"):
        list(root.sweep(sweep_of(root.locate(entries, order)), Metrics()))


@pytest.mark.parametrize(
    ("has_list", "gone"), [(False, "c1/1.png"), (False, "c1"), (True, "c1"), (True, "")]
)
def test_a_part_of_a_folder_that_is_removed(tmp_path, has_list, gone):
    for name in FILES:
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / name).touch()
    listed = write_list(tmp_path / "L", list(FILES), range(8)) if has_list else None
    _, root = opened(tmp_path / "set", listed)
    for never_there in (b"c1/9.png", b"c2/9.png") if has_list else ():
        with pytest.raises(BadImageError, match="the file is missing"):
            root.read(Row(0, never_there, 0))
    (os.unlink if "." in gone else shutil.rmtree)(tmp_path / "set" / gone)
    with pytest.raises(ConvertError, match="the source has gone away"):
        root.read(Row(0, b"c1/1.png", 0))
