"""No shard, image or field of another program's dataset is passed over in silence."""

import contextlib
import gzip
import os
import random
import re

import pytest
from foreign_shards import PNG, SUFFIXES, entries_of, write_examples, write_shard
from samples import turned
from support import needs_module, photo

from convert import ConvertError, Job, fields, open_dataset
from convert.dataset.records import open_records
from convert.formats.tfrecord import example
from convert.run.source import load

every_format = pytest.mark.parametrize("suffix", SUFFIXES)


@every_format
@pytest.mark.parametrize("folder", ["plain_text", "default/train", "data/train"])
def test_the_folder_with_the_shards_is_named(tmp_path, suffix, folder):
    write_shard(tmp_path / folder / f"0000{suffix}", [0, 1])
    (tmp_path / "banner.png").write_bytes(PNG)
    for read in (entries_of, open_dataset):
        with pytest.raises(ConvertError, match=re.escape(f"Give {tmp_path / folder}.")):
            read(tmp_path)
    assert len(entries_of(tmp_path / folder)) == 2


@every_format
def test_an_image_beside_the_shards_is_not_taken_for_the_dataset(tmp_path, suffix):
    write_shard(tmp_path / f"0{suffix}", [0, 1])
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/0.txt").write_text("harmless")
    assert len(entries_of(tmp_path)) == 2
    (tmp_path / "banner.png").write_bytes(PNG)
    with pytest.raises(ConvertError, match="both shards and images"):
        entries_of(tmp_path)


@every_format
@pytest.mark.parametrize("stray", ["more/1{}", "data/more/1{}", "1.bin"])
def test_a_shard_that_would_be_passed_over_is_named(tmp_path, suffix, stray):
    write_shard(tmp_path / f"0{suffix}", [0])
    os.renames(write_shard(tmp_path / f"1{suffix}", [1]), tmp_path / stray.format(suffix))
    with pytest.raises(ConvertError, match=f"{stray.format(suffix)} would not be read"):
        entries_of(tmp_path)


def test_a_table_without_images_is_no_shard(tmp_path):
    needs_module("pyarrow", "pip install pyarrow")
    import pyarrow as pa
    import pyarrow.parquet as pq

    write_shard(tmp_path / "0.tar", [0])
    pq.write_table(pa.table({"caption": ["a"]}), tmp_path / "captions.parquet")
    assert len(entries_of(tmp_path)) == 1


def test_shards_of_two_formats_are_refused(tmp_path):
    write_shard(tmp_path / "a.tar", [0])
    write_shard(tmp_path / "b.tfrecord", [1])
    with pytest.raises(ConvertError, match=r"b\.tfrecord would not be read"):
        entries_of(tmp_path)


@pytest.mark.parametrize("suffix", [".tar", ".tfrecord"])
def test_a_compressed_copy_is_not_read_twice(tmp_path, suffix):
    first, second = (write_shard(tmp_path / f"{name}{suffix}", [0]) for name in "ab")
    (tmp_path / f"b{suffix}.gz").write_bytes(gzip.compress(second.read_bytes()))
    assert len(entries_of(tmp_path)) == 2
    second.unlink()
    assert len(entries_of(tmp_path)) == 2
    first.unlink()
    assert len(entries_of(tmp_path)) == 1


@pytest.mark.parametrize(
    ("name", "called"),
    [
        ("train/data-00000-of-00001.arrow", "save_to_disk"),
        ("shard.00000.mds.zstd", "MDS"),
        ("chunk-0-0.bin", "LitData"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, name, called):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(bytes(100))
    with pytest.raises(ConvertError, match=called):
        entries_of(tmp_path)


@every_format
def test_a_second_image_in_any_shard_is_a_field(tmp_path, suffix):
    write_shard(tmp_path / f"0{suffix}", [0])
    write_shard(tmp_path / f"1{suffix}", [1], **{"mask.png": PNG})
    assert entries_of(tmp_path).attached["mask"].field == fields.Mask()
    assert not entries_of(tmp_path, keep="none").attached


@every_format
def test_the_other_fields_of_any_shard_are_kept_or_named(tmp_path, suffix, caplog):
    note = "é" if suffix == ".parquet" else "é".encode()
    write_shard(tmp_path / f"0{suffix}", [0])
    write_shard(tmp_path / f"1{suffix}", [1], note=note, depth=b"\xfe\0")
    assert entries_of(tmp_path, to="webdataset").others.keys() == {"note", "depth"}
    kept = entries_of(tmp_path, to="webdataset", keep="note").columns["note"]
    assert (kept.missing.tolist(), kept.text(1).decode()) == ([True, False], "é")
    assert "also holds depth" in caplog.text


def test_a_list_of_images_is_refused_by_name(tmp_path):
    shard = write_shard(tmp_path / "0.parquet", [0], views=[{"bytes": PNG, "path": "0.png"}])
    with pytest.raises(ConvertError, match=r"several images in each record, in views.*--keep none"):
        entries_of(shard, to="parquet")
    assert len(entries_of(shard, to="parquet", keep="none")) == 1


def test_a_time_that_python_cannot_hold_is_kept_as_text(tmp_path):
    needs_module("pyarrow", "pip install pyarrow")
    import pyarrow as pa

    time = pa.scalar(1_700_000_000_123_456_789, pa.timestamp("ns"))
    entries = entries_of(write_shard(tmp_path / "0.parquet", [4], at=time), to="parquet", keep="at")
    assert entries.main_classes.tolist() == [4]
    assert entries.columns["at"].text(0) == b"2023-11-14 22:13:20.123456789"


@pytest.mark.parametrize(
    "features",
    [
        {"image_raw": example.strings(bytes(range(144)))},
        {"image": example.floats(*[0.5] * 48)},
        {"image": example.strings(bytes(48))}
        | {"height": example.integers(6), "width": example.integers(8)},
    ],
)
def test_raw_pixels_are_called_so(tmp_path, features):
    entries, root = load(Job(write_examples(tmp_path / "0.tfrecord", features), None, "out"))
    with pytest.raises(ConvertError, match="holds raw pixels"):
        root.check(entries)


@every_format
def test_a_damaged_shard_is_read_or_refused(tmp_path, suffix):
    shard = write_shard(tmp_path / f"0{suffix}", [0, 1, 1], ["a", "b"], note=b"x")
    sound, chance, refused = shard.read_bytes().rstrip(b"\0") + b"\0", random.Random(0), 0
    size = shard.stat().st_size
    for _ in range(150):
        content = bytearray(sound.ljust(size, b"\0")[:size])
        content[chance.randrange(min(size, len(sound)))] ^= chance.randrange(1, 256)
        shard.write_bytes(content)
        refused += 1
        with contextlib.suppress(ConvertError):
            assert len(entries_of(shard)) == len(list(open_dataset(shard))) <= 3
            refused -= 1
    assert refused


def test_whole_floats_are_labels_and_fractions_are_not_lost(tmp_path):
    entries = entries_of(write_shard(tmp_path / "whole.parquet", [2.0, float("nan"), 0.0]))
    assert (entries.main_classes.tolist(), entries.faults.mask.tolist()) == ([2, -1, 0], [0, 1, 0])
    shard = write_shard(tmp_path / "fractions.parquet", [2.0, 0.5])
    with pytest.raises(ConvertError, match="add --label-column label --multi-label"):
        entries_of(shard)
    chosen = entries_of(shard, label_column="label", multi_label=True)
    assert chosen.label.rows.tolist() == [[2], [0.5]]
    assert list(entries_of(shard, keep="label", to="parquet").columns) == ["label"]


@pytest.mark.parametrize(
    ("kind", "sides"), [("PNG", (8, 6)), ("WEBP", (8, 6)), ("TIFF", (8, 6)), ("JPEG", (6, 8))]
)
def test_the_shape_of_a_turned_image_is_that_of_its_pixels(tmp_path, kind, sides):
    features = {"image": example.strings(turned(kind, photo(0, 8, 6), 6))}
    image = open_records(write_examples(tmp_path / "0.tfrecord", features)).image(0)
    assert (image.shape(), image.rgb().shape) == ((3, *sides), (*sides, 3))
