import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import lmdb
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from readback import (
    CLASSES,
    COUNT,
    HEIGHT,
    WIDTH,
    boxes,
    caffe_converts,
    flip,
    raw_datum,
    same,
    values,
    write_lmdb,
)
from readback import made as made
from support import TOP, Datum, cli, needs_module, peer, photo

from convert import ConvertError, Job, convert_imageset
from convert.dataset.training import open_dataset


def assert_holds(dataset, made, indices=range(COUNT)):
    assert len(dataset) == len(indices)
    for (image, label), index in zip(dataset, indices, strict=True):
        assert same(image, made.rgb[index])
        assert (image.dtype, image.flags.c_contiguous, image.flags.writeable) == ("u1", True, True)
        assert label == index % 3


@pytest.mark.parametrize("kind", ["lmdb", "shards", "leveldb", "sframe"])
def test_images_are_the_sources_in_rgb(made, kind):
    dataset = open_dataset(made.dataset(kind))
    assert_holds(dataset, made)
    assert_holds(pickle.loads(pickle.dumps(dataset)), made)
    assert same(dataset[-1][0], made.rgb[-1])
    assert same(dataset[np.int64(5)][0], made.rgb[5])
    assert dataset.classes == (CLASSES if kind in ("shards", "sframe") else None)
    for outside in (COUNT, -COUNT - 1):
        with pytest.raises(IndexError):
            dataset[outside]


@pytest.mark.parametrize(("kind", "part"), [("shards", "shard-00001"), ("sframe", "data.0001")])
def test_one_shard_opens_by_its_path(made, kind, part):
    assert_holds(open_dataset(made.dataset(kind) / part), made, range(4, 8))


@pytest.mark.parametrize(("kind", "part"), [("split", "val"), ("nntrainer", "val.dat")])
def test_splits_open_together_or_alone(made, kind, part):
    whole = open_dataset(made.dataset(kind), split="all")
    found = [[same(image, rgb) for rgb in made.rgb].index(True) for image, _ in whole]
    assert sorted(found) == list(range(COUNT))
    assert_holds(whole, made, found)
    assert whole.splits == {"train": range(9), "val": range(9, 12)}
    assert_holds(open_dataset(made.dataset(kind) / part), made, found[9:])


def test_several_labels_and_boxes(made):
    several = [label.tolist() for _, label in open_dataset(made.dataset("several"))]
    assert several == [values(i) for i in range(COUNT)]
    edges = ("left", "top", "width", "height")
    for index, (_, found) in enumerate(open_dataset(made.dataset("boxes"))):
        assert [[box[edge] for edge in edges] for box in found] == boxes(index)
        assert [box["label"] for box in found] == list(CLASSES[: index % 3])


def test_gray_keeps_its_axis_unless_colour_is_forced(made):
    gray = open_dataset(made.dataset("gray"))[0][0]
    assert gray.shape == (HEIGHT, WIDTH, 1)
    dataset = open_dataset(made.dataset("gray"), force_color=True, transform=np.transpose)
    assert same(dataset[0][0], np.dstack([gray] * 3).T)


@pytest.mark.parametrize("to", ["lmdb", "webdataset"])
@pytest.mark.parametrize(("gray", "channels"), [([0], 3), (range(11), 3), (range(12), 1)])
def test_all_images_have_one_channel_count(photos, tmp_path, to, gray, channels):
    for at in gray:
        cv2.imwrite(str(photos.root / photos.names[at]), photo(at)[:, :, 0])
    out, fields = tmp_path / "out", {"encoded": True, "shuffle": False, "workers": 1}
    convert_imageset(Job(photos.root, photos.list, out, to=to, **fields))
    assert {image.shape[2] for image, _ in open_dataset(out)} == {channels}
    (out / "manifest.json").unlink()
    assert {image.shape[2] for image, _ in open_dataset(out)} == {channels}


def test_reading_leaves_a_store_as_it_was_and_free_for_others(made):
    def state(folder):
        return {file: file.stat().st_mtime_ns for file in folder.rglob("*")}

    before = state(made.dataset("leveldb"))
    for dataset in [open_dataset(made.dataset("leveldb")) for _ in range(2)]:
        assert_holds(dataset, made)
    assert state(made.dataset("leveldb")) == before
    with lmdb.open(str(made.dataset("lmdb")), readonly=True, lock=False):
        assert_holds(open_dataset(made.dataset("lmdb")), made)


def test_more_shards_than_may_be_open_at_once(tmp_path):
    for shard in range(150):
        write_lmdb(tmp_path / f"shard-{shard:05d}", [(b"k", raw_datum(photo(0, 4, 4), shard))])
    before = len(os.listdir("/dev/fd"))
    dataset = open_dataset(tmp_path)
    assert [label for _, label in dataset] == list(range(150))
    assert len(os.listdir("/dev/fd")) < before + 100


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([(1, 1, 3), (2, 3, 3), (3, 2, 3), (6, 1, 3), (1, 5, 3), (2, 3, 1)]),
            st.sampled_from([None, 0, 1, 300, -1]),
            st.sampled_from([b"", b"\x38\x00", b"\x28\x07"]),
        ),
        min_size=1,
    )
)
def test_records_that_look_alike_read_as_protobuf_reads_them(tmp_path_factory, drawn):
    random = np.random.RandomState(0)
    images = [random.randint(0, 256, shape, np.uint8) for shape, _, _ in drawn]
    stored = [raw_datum(rgb, d[1]) + d[2] for rgb, d in zip(images, drawn, strict=True)]
    store = write_lmdb(
        tmp_path_factory.mktemp("db"), [(b"%03d" % n, v) for n, v in enumerate(stored)]
    )
    for (image, label), rgb, value in zip(open_dataset(store), images, stored, strict=True):
        assert same(image, np.broadcast_to(rgb, (*rgb.shape[:2], max(i.shape[2] for i in images))))
        assert label == Datum.FromString(value).label


def test_floats_come_as_they_are(tmp_path):
    record = Datum(channels=2, height=1, width=2, float_data=[0.5, 1, 2, -3], label=4)
    image, label = open_dataset(write_lmdb(tmp_path, [(b"a", record.SerializeToString())]))[0]
    assert (image.dtype, image.tolist(), label) == (np.float32, [[[0.5, 2], [1, -3]]], 4)


def test_what_is_no_dataset_is_told_so(made, tmp_path):
    (tmp_path / "going.partial").mkdir()
    shutil.copy(made.dataset("nntrainer") / "train.dat", tmp_path)
    for path, words in [
        (tmp_path / "none", "is missing"),
        (tmp_path / "going", "is unfinished"),
        (tmp_path / "train.dat", "do not say what shape"),
        (made.images.root, "is not a dataset"),
        (made.images.list, "is not a dataset"),
    ]:
        with pytest.raises(ConvertError, match=words):
            open_dataset(path)


def test_a_bad_record_names_itself_and_spares_the_others(made, tmp_path):
    store = write_lmdb(tmp_path, [(b"a", raw_datum(made.rgb[0], 0)), (b"b", b"12")])
    assert same(open_dataset(store)[0][0], made.rgb[0])
    with pytest.raises(ConvertError, match="record 1: it is not a Datum"):
        open_dataset(store)[1]
    flip(store / "data.mdb", 16)
    with pytest.raises(ConvertError, match="does not begin as"):
        open_dataset(store)


@pytest.mark.parametrize("flag", ["--backend=lmdb", "--backend=leveldb", "--encoded"])
def test_stores_that_caffe_wrote(made, tmp_path, flag):
    assert_holds(open_dataset(caffe_converts(made.images, tmp_path / "db", flag)), made)


TURI_SAVES = """
import sys, turicreate as tc
frame = tc.image_analysis.load_images(sys.argv[1])
frame["number"] = [int(path[-9:-4]) for path in frame["path"]]
frame = frame.sort("number").remove_column("number")
frame.save(sys.argv[2] + "/bare")
frame["kind"] = [path.split("/")[-2] for path in frame["path"]]
frame["image"] = tc.image_analysis.resize(frame["image"], 20, 14, 3, decode=True)
frame.save(sys.argv[2] + "/raw")
where = {"x": 10, "y": 6, "width": 8, "height": 4}
frame["found"] = [[{"label": kind, "coordinates": where}] for kind in frame["kind"]]
frame.save(sys.argv[2] + "/boxes")
"""


def test_frames_that_turi_saved_work_with_every_command(made, tmp_path):
    command = [peer("turi") / "python", "-c", TURI_SAVES, made.images.root, tmp_path]
    subprocess.run(command, check=True, capture_output=True, env={"HOME": str(tmp_path)})
    assert_holds(open_dataset(tmp_path / "raw"), made)
    assert open_dataset(tmp_path / "raw").classes == ("c0", "c1", "c2")
    bare = open_dataset(tmp_path / "bare")
    assert all(same(image, rgb) for (image, _), rgb in zip(bare, made.rgb, strict=True))
    box = {"label": "c1", "left": 6, "top": 4, "width": 8, "height": 4}
    assert open_dataset(tmp_path / "boxes")[1][1] == [box]

    assert "4 boxes each" in cli("inspect", tmp_path / "boxes").stdout
    assert "12 records, and every record decodes" in cli("verify", tmp_path / "bare").stdout
    assert f"[2]: {np.mean(made.rgb, (0, 1, 2))[0]:g}" in cli("mean", tmp_path / "raw").stderr
    cli("export", tmp_path / "raw", tmp_path / "files")
    first = (tmp_path / "files/list.txt").read_text().splitlines()[0].removesuffix(" 0")
    assert same(cv2.imread(f"{tmp_path}/files/images/{first}")[:, :, ::-1], made.rgb[0])
    cli("imageset", "--workers=1", tmp_path / "raw", tmp_path / "lmdb")
    assert_holds(open_dataset(tmp_path / "lmdb"), made)


LOADER = """
import sys, numpy as np, torch, convert
from torch.utils.data import ConcatDataset, DataLoader

sets = ConcatDataset([convert.open_dataset(path) for path in sys.argv[2:]])
own = [sets[index] for index in range(len(sets))]  # The parent has every store open.
results = {"own": np.stack([image for image, _ in own]), "own_labels": [label for _, label in own]}
for method in ("fork", "spawn"):
    batches = list(DataLoader(sets, 5, num_workers=2, multiprocessing_context=method))
    results[method] = torch.cat([images for images, _ in batches]).numpy()
    results[method + "_labels"] = torch.cat([labels for _, labels in batches]).numpy()
np.savez(sys.argv[1], **results)
"""


def test_a_pytorch_loader_with_workers_under_fork_and_spawn(made, tmp_path):
    paths = [made.dataset(kind) for kind in ("lmdb", "shards", "leveldb", "sframe")]
    paths.append(made.dataset("nntrainer") / "val.dat")
    command = [peer("frameworks") / "python", "-c", LOADER, tmp_path / "out.npz", *paths]
    with tempfile.TemporaryDirectory() as temporary:  # Short enough for PyTorch's sockets.
        subprocess.run(
            command, check=True, env=os.environ | {"TMPDIR": temporary, "PYTHONPATH": str(TOP)}
        )
        assert not list(Path(temporary).glob("convert-*"))
    results = np.load(tmp_path / "out.npz")
    assert same(results["own"][: 4 * COUNT], np.stack(made.rgb * 4))
    for method in ("fork", "spawn"):
        assert same(results[method], results["own"])
        assert same(results[f"{method}_labels"], results["own_labels"])


def test_the_manuals_dali_example_reads_our_shards(made, tmp_path):
    needs_module("nvidia.dali", "pip install nvidia-dali-cuda120")

    convert_imageset(Job(*made.images[:2], tmp_path / "train", shards=3, workers=1))
    blocks = Path(TOP, "docs/caffe.md").read_text().split("```python\n")[1:]
    example = next(block for block in blocks if "fn.readers" in block).partition("```")[0]
    saving = "np.savez('out.npz', images=images.as_array(), labels=labels.as_array())"
    script = f"import numpy as np\n{example}{saving}"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
    results = np.load(tmp_path / "out.npz")
    assert same(results["images"][:COUNT], np.stack(made.rgb))
    assert results["labels"][:COUNT].ravel().tolist() == made.images.labels


@pytest.mark.parametrize("kind", ["split", "nntrainer"])
def test_one_split_with_its_targets_names_and_transforms(made, caplog, kind):
    with pytest.raises(ConvertError, match=r"Give split='train' .* or split='all'"):
        open_dataset(made.dataset(kind))
    whole = open_dataset(made.dataset(kind), split="all")
    val = open_dataset(made.dataset(kind), split="val", pil=True, target_transform=str)
    assert (len(val), caplog.text) == (3, "")
    for (image, label), target, at in zip(val, val.targets, whole.splits["val"], strict=True):
        assert (image.mode, label, target) == ("RGB", str(whole[at][1]), whole[at][1])
        assert same(np.asarray(image), whole[at][0])
    assert sorted(whole.names) == (sorted(made.images.names) if kind == "split" else [""] * 12)
    with pytest.raises(ConvertError, match=r"no split 'test'\. Choose train or val"):
        open_dataset(made.dataset(kind), split="test")
