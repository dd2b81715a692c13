"""Reading by position: from threads, with few open files, and from a source that changes."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import needs_module

from convert import ConvertError, Job, convert_imageset, open_dataset
from convert.catalog import FORMATS
from convert.dataset import records
from convert.dataset.find import find
from convert.run.source import load


def make(photos, out, to, **options):
    if package := FORMATS[to].package:
        needs_module(package, f"pip install {package}")
    convert_imageset(Job(photos.root, photos.list, out, to=to, resize=8, workers=1, **options))
    return out


@pytest.mark.parametrize("to", FORMATS)
def test_a_source_that_is_cut_stops_the_run(photos, tmp_path, to):
    out = make(photos, tmp_path / "set", to)
    entries, root = load(Job(out, None, "out"))
    file = max(find(out).files(), key=os.path.getsize)
    os.truncate(file, file.stat().st_size // 2)
    rows = entries.rows(np.arange(len(entries), dtype=np.uint32), 0)
    for reader in (root, pickle.loads(pickle.dumps(root))):
        with pytest.raises(ConvertError, match="replaced, changed or removed"):
            list(map(reader.read, rows))


@pytest.mark.parametrize("to", ["lmdb", "parquet"])
def test_threads_share_a_dataset_whose_readers_take_turns(photos, tmp_path, monkeypatch, to):
    monkeypatch.setattr(records, "_MAX_OPEN", 2)
    dataset = open_dataset(make(photos, tmp_path / "set", to, shards=6, shuffle=False))
    files, interval = len(os.listdir("/dev/fd")), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(lambda at: dataset[at * 5 % 12][1], range(600)))
    finally:
        sys.setswitchinterval(interval)
    assert found == [photos.labels[at * 5 % 12] for at in range(600)]
    assert len(os.listdir("/dev/fd")) <= files + 2


FEW_FILES = """
import convert, os, resource, sys
from convert.decode import pixels
resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 9,) * 2)
print([label for _, label in convert.open_dataset(sys.argv[1])])
"""


def test_shards_outnumber_the_files_that_may_be_open(photos, tmp_path):
    out = make(photos, tmp_path / "set", "lmdb", shards=12)
    done = subprocess.run([sys.executable, "-c", FEW_FILES, out], capture_output=True, text=True)
    assert done.stdout.strip() == str(photos.labels), done.stderr


def test_too_many_records_are_refused_before_any_is_read(photos, tmp_path):
    path = make(photos, tmp_path / "set", "webdataset", shards=1) / "manifest.json"
    path.write_text(path.read_text().replace('"written": 12', '"written": 100000001'))
    with pytest.raises(ConvertError, match="not 1 to 100,000,000"):
        load(Job(path.parent, None, "out"))
