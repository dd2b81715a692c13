"""Writers of SFrames, NNTrainer files and label stores: resume, checksums and sizes."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path, PurePath
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from listing import entries_of, plan_of, resolved
from support import CONVERT, cli, make_set, manifest, records, write_list

from convert import ConvertError, Job
from convert.formats import checksum
from convert.formats.append import AppendFile, FilePacker
from convert.formats.base import Packed
from convert.formats.checksum import PIECE
from convert.formats.sframe import blocks
from convert.formats.sframe.blocks import RAW
from convert.formats.sframe.codecs import columns
from convert.formats.sframe.index import index_files
from convert.formats.sframe.reader import SFrameReader
from convert.formats.sframe.writer import SegmentWriter
from convert.picture import Picture
from convert.run import resume
from convert.system import disk

SIZES = st.lists(st.sampled_from([0, 1, 999, PIECE - 1, PIECE, 2 * PIECE + 1]), max_size=3)
DATA = np.random.RandomState(0).bytes(2 * PIECE + 1)


@settings(max_examples=25)
@given(SIZES, SIZES, SIZES)
def test_the_running_checksum_survives_a_return_to_a_checkpoint(before, lost, after):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        with contextlib.closing(AppendFile(path, None)) as file:
            file.write([DATA[:size] for size in before])
            state = file.checkpoint()
            file.write([bytes(size) for size in lost])
        with contextlib.closing(AppendFile(path, state)) as file:
            file.write([DATA[:size] for size in after])
            described = file.finish()
        assert path.read_bytes() == b"".join(DATA[:size] for size in before + after)
        in_parts = checksum.of_file(path, 0, PIECE) + checksum.of_file(path, PIECE)
        assert described["checksum"] == checksum.to_text(in_parts)
        assert described["file_bytes"] == sum(before + after)


@settings(max_examples=25)
@given(SIZES, SIZES, st.booleans())
def test_a_workers_share_of_the_checksum_counts_only_at_its_offset(before, sizes, misled):
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.closing(AppendFile(Path(folder, "file"), None)) as file:
            file.write([DATA[:size] for size in before])
            values, offset = [memoryview(DATA)[:size] for size in sizes], file.offset + misled
            file.append([], values, Packed((), FilePacker().checksum([], values, offset), offset))
            described = file.finish()
        assert described["checksum"] == checksum.to_text(checksum.of_file(file.path))


def test_the_checksum_notices_swapped_pieces_and_a_changed_last_byte():
    swapped = DATA[PIECE : 2 * PIECE] + DATA[:PIECE] + DATA[-1:]
    variants = [DATA, swapped, DATA[:-1] + bytes([DATA[-1] ^ 1]), DATA[:-1], DATA + b"\0"]
    assert len({checksum.to_text(checksum.of_bytes(data)) for data in variants}) == 5


@pytest.mark.parametrize("left", [b"abc", b"abcdeX"])
def test_a_file_that_changed_since_its_checkpoint_is_refused(tmp_path, left):
    with contextlib.closing(AppendFile(tmp_path / "file", None)) as file:
        file.write([b"abcdef"])
        state = file.checkpoint()
    (tmp_path / "file").write_bytes(left)
    with pytest.raises(ConvertError, match="no longer holds what its checkpoint says"):
        AppendFile(tmp_path / "file", state)


@pytest.mark.parametrize(
    ("to", "fields"),
    [
        ("nntrainer", {}),
        ("sframe", {}),
        ("sframe", {"classes": ("a", "quite a long name for a class")}),
        ("sframe", {"labels": np.ones((2000, 30))}),
        ("lmdb", {"labels": np.ones((2000, 30))}),
    ],
)
def test_the_estimate_is_within_5_percent_even_for_tiny_images(tmp_path, to, fields):
    names = [f"some/folder/{i:05d}.jpg" for i in range(2000)]
    entries = entries_of(names, **{"labels": [0, 1] * 1000} | fields)
    conversion = resolved(entries, to=to, resize=8, encoded=False)
    kind, schema = conversion.settings.format, conversion.settings.schema
    (shard,) = plan_of(conversion)
    rows, values = shard.rows(0, 2000), []

    def allocate(size):
        values.append(memoryview(bytearray(size)))
        return values[-1]

    picture = Picture((3, 8, 8), np.zeros((8, 8, 3), np.uint8))
    for row in rows:
        kind.serialize(
            schema, row, dict(zip(schema, (picture, *row.values), strict=True)), allocate
        )
    with contextlib.closing(kind.open_writer(schema, shard, tmp_path, None)) as writer:
        writer.append(rows, values, Packed())
        pattern = writer.finish().get("file", "data.mdb")
    size = sum(path.stat().st_size for path in tmp_path.rglob(pattern))
    each = kind.stored_size(entries, kind.known_size(schema)) + kind.label_size(entries)
    assert 2000 * each == pytest.approx(size, rel=0.05)


def test_a_long_segment_keeps_its_columns_in_step_across_skips_and_a_resume(tmp_path):
    entries = entries_of([b"\xff%d" % i for i in range(160_000)], range(160_000))
    conversion = resolved(entries, to="sframe", shuffle=True, shards=2)
    schema, shard = conversion.settings.schema, plan_of(conversion)[1]
    rows = [row for row in shard.rows(0, len(shard)) if row.values[0] % 11]
    values = [blocks.image_head((1, 1, 4), RAW, 4) + row.values[0].to_bytes(4) for row in rows]
    with contextlib.closing(SegmentWriter(schema, tmp_path, shard, None)) as writer:
        writer.append(rows[:999], values[:999], Packed())
        state = writer.checkpoint()
        writer.finish()
    with contextlib.closing(SegmentWriter(schema, tmp_path, shard, state)) as writer:
        writer.append(rows[999:], values[999:], Packed())
        segments = {writer.finish()["file"]: len(rows)}
    for name, content in index_files(columns(schema), segments).items():
        (tmp_path / name).write_bytes(content)
    frame = SFrameReader(tmp_path)
    for index in [*range(0, len(rows), 251), len(rows) - 1]:
        image, path, label = (frame.value(name, index) for name in frame.columns)
        assert int.from_bytes(image.data) == label == rows[index].values[0]
        assert path == f"\\xff{label}"


@pytest.mark.exhaustive
@pytest.mark.parametrize("to", ["sframe", "nntrainer", "lmdb"])
def test_a_killed_run_resumes_to_the_same_bytes(tmp_path, to):
    images = make_set(tmp_path, 9, size=(200, 200))
    labels = [f"{i % 3} {i % 7}" for i in range(2500)]
    write_list(images.list, [*images.names, "missing.jpg"] * 250, labels)
    words = ["imageset", images.root, images.list, out := tmp_path / "out", "--to", to]
    words += ["--resize", "16", "--shuffle", "--multi-label", "--workers", "1"]
    words += ["--split", "train=0.8,val=0.2", "--nosplit-stable", "--max-skipped", "100%"]

    def contents():
        shards = manifest(out)["shards"]
        paths = [out / shard["path"] / shard.get("file", "") for shard in shards]
        if to == "lmdb":
            return shards, [records(path, path / "labels") for path in paths]
        sums = [checksum.to_text(checksum.of_file(path)) for path in paths]
        assert sums == [shard["checksum"] for shard in shards]
        files = [path for path in out.rglob("*.*") if path.name != "manifest.json"]
        return shards, {path: path.read_bytes() for path in files}

    command = [*CONVERT, *words, "--checkpoint-seconds", "0.05"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True) as run:
        while not any(tmp_path.glob("out.partial/work/*/*/checkpoint")) and run.poll() is None:
            time.sleep(0.01)
        time.sleep(0.03)
        os.killpg(run.pid, signal.SIGKILL)
    assert not out.exists()
    cli(*words, "--resume", "--report", tmp_path / "report.json")
    assert 0 < json.loads((tmp_path / "report.json").read_text())["resumed"] < 2500
    resumed = contents()
    cli(*words, "--overwrite")
    assert resumed == contents()
    job = Job("", "", "out", to=to, split={"train": 0.8, "val": 0.2})
    assert all(resume._is_own_name(job, path.relative_to(out)) for path in out.rglob("*"))
    assert not any(resume._is_own_name(job, PurePath(name)) for name in ("a.json", "train/a.json"))


@given(st.lists(st.binary(max_size=9), max_size=40), st.integers(1, 30))
def test_pieces_are_written_whole_however_little_the_system_takes(pieces, most):
    out = bytearray()

    def stingy(_, offered):
        out.extend(taken := b"".join(offered)[:most])
        return len(taken)

    with mock.patch("os.writev", stingy):
        assert disk.write_all(-1, pieces) == len(out)
    assert out == b"".join(pieces)


def test_more_pieces_than_one_system_call_takes(tmp_path):
    pieces = [b"%d," % number for number in range(5000)]
    with open(tmp_path / "file", "wb") as file:
        disk.write_all(file.fileno(), pieces)
    assert (tmp_path / "file").read_bytes() == b"".join(pieces)
