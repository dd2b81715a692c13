import json
import os
import random
import re
import shutil
import signal
import time

import cv2
import pytest
from readback import KINDS, caffe_converts, flip, raw_datum, write_lmdb
from readback import made as made
from support import Datum, cli, needs_module, photo

import convert
from convert import ConvertError, Job, convert_imageset, open_dataset
from convert.commands import parallel
from convert.commands.verify import verify_one
from convert.dataset.find import find
from convert.dataset.named import NamedDataset

FILES = [
    ("shards", "shard-00001", "data.mdb"),
    ("several", "shard-00001/labels", "data.mdb"),
    ("leveldb", "shard-00001", "*.log"),
    ("sframe", "data.0001", ""),
    ("split", "val/data.sidx", ""),
    ("nntrainer", "val.dat", ""),
]


def faults(path, decode=False):
    return verify_one(
        NamedDataset(str(path), None, find(path)), decode, workers=2, show_progress=False
    ).faults


@pytest.fixture(params=FILES, ids=lambda case: case[0])
def victim(request, made, tmp_path):
    """A copy of a dataset, one of its shards, and the file with that shard's bytes."""
    kind, part, pattern = request.param
    copy = shutil.copytree(made.dataset(kind), tmp_path / "copy")
    return copy, copy / part, next((copy / part).glob(pattern)) if pattern else copy / part


def assert_blames(dataset, shard):
    found = faults(dataset)
    assert [line.partition(": ")[0] for line in found] == [str(shard)], found
    return found[0]


@pytest.mark.parametrize("kind", KINDS)
def test_what_we_write_is_sound(made, kind):
    assert faults(made.dataset(kind), decode=True) == []


@pytest.mark.exhaustive(after=2)
def test_a_flipped_byte(victim):
    dataset, shard, file = victim
    content = file.read_bytes()
    places = random.Random(0).sample(range(len(content)), 8)
    if file.name == "data.mdb":  # Much of a small LMDB is unused, so aim at a key and its value.
        places = [content.rindex(b"00000007_") + step for step in (0, 12, 23, 30, -2, -8)]
    for at in places:
        flip(file, at)
        assert_blames(dataset, shard)
        flip(file, at)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.9999])
def test_a_truncated_file(victim, share):
    dataset, shard, file = victim
    os.truncate(file, int(file.stat().st_size * share))
    assert_blames(dataset, shard)


def test_a_missing_shard(victim):
    dataset, shard, file = victim
    file.unlink()
    assert_blames(dataset, shard)
    shutil.rmtree(shard, ignore_errors=True)
    assert "missing" in assert_blames(dataset, shard)


def test_a_leveldbs_tables(made, tmp_path):
    dataset = shutil.copytree(made.dataset("leveldb"), tmp_path / "copy")
    import plyvel

    plyvel.DB(str(dataset / "shard-00000"), compression=None).close()  # Its log becomes a table.
    assert faults(dataset) == []
    table = next(dataset.glob("shard-00000/*.ldb"))
    size = table.stat().st_size
    for at in (0, size // 2, size - 60, size - 1):
        flip(table, at)
        assert "convert-leveldb" not in assert_blames(dataset, table.parent)
        flip(table, at)
    os.truncate(table, size // 2)
    assert_blames(dataset, table.parent)


def test_the_command_names_every_damaged_shard_and_no_other(made, tmp_path):
    dataset = shutil.copytree(made.dataset("shards"), tmp_path / "copy")
    assert "12 records, and the checksums match" in cli("verify", dataset).stdout
    shutil.rmtree(dataset / "shard-00000")
    flip(dataset / "shard-00002/data.mdb", 4096 + 37)
    told = cli("verify", dataset, status=1).stderr
    assert [f"shard-0000{n}" in told for n in range(3)] == [True, False, True]
    assert "4 records" in cli("verify", dataset / "shard-00001").stdout


def test_checksums_need_no_heavy_imports(made):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    imports = cli("verify", made.dataset("lmdb"), env=environment).stderr
    assert "xxhash" in imports
    assert "numpy" not in imports


@pytest.mark.parametrize(
    "change",
    [{"written": 13}, {"checksum": "0"}, {"shards": [{}]}, {"shards": 3}, {"format": 3}],
)
def test_a_damaged_manifest(made, tmp_path, change):
    file = shutil.copytree(made.dataset("lmdb"), tmp_path / "copy") / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ConvertError, match=r"manifest of .* is damaged"):
        faults(file.parent)


def test_without_a_manifest_every_record_must_parse_and_decode(tmp_path):
    jpeg = cv2.imencode(".jpg", photo(0))[1].tobytes()
    whole, half = (
        Datum(data=data, encoded=True).SerializeToString() for data in (jpeg, jpeg[:900])
    )
    raw = raw_datum(photo(1), 0)
    assert faults(write_lmdb(tmp_path / "db", [(b"a", whole), (b"c", raw)])) == []
    found = faults(write_lmdb(tmp_path / "db", [(b"b", half), (b"d", raw[:-9])]))
    assert [line.partition(": ")[2] for line in found] == [
        "record 1: the JPEG is truncated.",
        "record 3: it is not a Datum.",
    ]
    many = faults(write_lmdb(tmp_path / "db", [(b"e%d" % n, b"junk") for n in range(30)]))
    assert len(many) == 11
    assert "32 records are damaged" in many[-1]


def test_shards_that_lost_their_manifest(made, tmp_path):
    dataset = shutil.copytree(made.dataset("several"), tmp_path / "copy")
    (dataset / "manifest.json").unlink()
    assert faults(dataset) == []
    shutil.rmtree(dataset / "shard-00000")
    assert "shard-00000: it is missing" in faults(dataset)[0]


def test_a_store_that_caffe_wrote(made, tmp_path):
    store = caffe_converts(made.images, tmp_path / "db", "--encoded")
    assert "every record decodes" in cli("verify", store).stdout
    # A page that was split keeps copies of its records in its spare room.
    for match in re.finditer(b"IEND", (store / "data.mdb").read_bytes()):
        flip(store / "data.mdb", match.start() - 5)  # The pixels' CRC, which Pillow would not read.
    assert "12 records are damaged" in faults(store)[-1]


def test_a_crash_or_a_hang_costs_one_task_and_slow_work_none():
    def work(task, beat):
        if task == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        for _ in range({"hang": 10_000, "slow": 30}.get(task, 0)):
            time.sleep(0.05)
            if task == "slow":
                beat()
        return task.upper()

    found = dict(parallel.run(work, ["crash", "hang", "slow", "a", "b"], 2, timeout=1))
    assert found.pop("crash").cause == "the process reading it died of SIGKILL"
    assert found.pop("hang").cause == "reading it hung for 1 s"
    assert found == {"slow": "SLOW", "a": "A", "b": "B"}


def changed(dataset, copy, change):
    file = shutil.copytree(dataset, copy) / "manifest.json"
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))
    return copy


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda content: content.pop("sample"), "'sample' is missing"),
        (lambda content: content.pop("splits"), "a shard belongs to none of its splits"),
        (lambda content: content.update(shape=3), "'shape' cannot be 3"),
        (lambda content: content.update(format_version=1, classes=[1]), "'classes' cannot be [1]"),
        (lambda content: content["schema"]["label"].update(classes=[1]), "'classes' cannot be [1]"),
        (lambda content: content["schema"].pop("image"), "its first field is no image"),
        (lambda content: content["schema"].update(b={"type": "class"}), "only its second field"),
        (
            lambda content: content["schema"]["label"].update(type="boxes", image="a"),
            "its boxes are on",
        ),
        (lambda content: content.update(settings=None), "'settings' cannot be None"),
        (lambda content: content.update(class_counts={"a": 1}), "'class_counts' cannot be"),
        (lambda content: content["sample"].update(input_shape=[0, 1, 1]), "'input_shape' cannot"),
        (lambda content: content["shards"][1].pop("path"), "'path' is missing"),
    ],
)
def test_the_damaged_field_of_a_manifest_is_named(made, tmp_path, change, cause):
    copy = changed(made.dataset("nntrainer"), tmp_path / "copy", change)
    with pytest.raises(ConvertError) as raised:
        find(copy)
    assert f"the manifest of {copy} is damaged: {cause}" in str(raised.value)


@pytest.mark.parametrize("to", ["parquet", "nntrainer"])
def test_a_schema_that_does_not_fit_the_records_is_an_error(photos, tmp_path, to):
    if to == "parquet":
        needs_module("pyarrow", "pip install pyarrow")
    convert_imageset(Job(photos.root, photos.list, tmp_path / "db", to=to, resize=4, workers=1))
    boxes = {"type": "boxes"}
    copy = changed(tmp_path / "db", tmp_path / "copy", lambda m: m["schema"].update(label=boxes))
    with pytest.raises(ConvertError, match="its manifest"):
        open_dataset(copy)[0]


@pytest.mark.parametrize("part", [".", "shard-00001"])
def test_a_newer_manifest_is_refused_for_a_part_too(made, tmp_path, part):
    copy = changed(made.dataset("shards"), tmp_path / "copy", lambda m: m.update(format_version=3))
    with pytest.raises(ConvertError, match=r"format version 3, .* Upgrade convert"):
        find(copy / part)


def test_paths_that_are_no_folder(made, tmp_path):
    assert len(find(made.dataset("shards") / "manifest.json").stores) == 3
    assert "but a file. Name" in cli("verify", made.images.list, status=1).stderr
    (tmp_path / "loop").symlink_to("loop")
    assert "symbolic links" in cli("verify", tmp_path / "loop", status=1).stderr


def test_a_recipes_folder(made, tmp_path):
    for name in ("train", "val"):
        shutil.copytree(made.dataset("shards"), tmp_path / name)
    assert convert.verify(tmp_path, workers=1) == convert.Verification(24, [])
    (tmp_path / "test.partial").mkdir()
    assert f"{tmp_path}/test: it is unfinished" in cli("verify", tmp_path, status=1).stderr
    (tmp_path / "train/shard-00001/data.mdb").unlink()
    done = cli("verify", tmp_path, status=1)
    assert f"{tmp_path}/train is damaged" in done.stderr
    assert f"{tmp_path}/val is sound" in done.stdout


def test_from_python_damage_is_a_result(made, tmp_path):
    copy = shutil.copytree(made.dataset("shards"), tmp_path / "copy")
    assert convert.verify(copy, decode=True, workers=1)
    shutil.rmtree(copy / "shard-00002")
    assert not (found := convert.verify(copy, workers=1))
    assert found.faults == [f"{copy}/shard-00002: it is missing."]
    with pytest.raises(ConvertError, match="is missing"):
        convert.verify(tmp_path / "none")
    assert cli("--version").stdout == f"convert {convert.__version__}\n"
