"""A dataset that is converted again loses nothing, whoever wrote it."""

import itertools
import json
import shlex
import tarfile

import numpy as np
import pytest
from foreign_shards import write_examples
from frameworks import in_frameworks
from hypothesis import given, settings
from hypothesis import strategies as st
from packing import tar_of
from support import cli, manifest, needs_module, photo
from whole import THREE, by_name, jpeg, mask, run, samples, saved, splits_of, write

import convert
from convert import ConvertError
from convert.columns import ScalarsBuilder
from convert.fields import Field, Text
from convert.formats.tfrecord.example import floats, integers, strings

OBJECTS = {"bbox": [[4, 6, 16, 12]], "category": [1], "id": [70], "area": [192], "iscrowd": [0]}


def row(n):
    return {
        "file_name": f"{n}.jpg",
        "split": "val" if n == 3 else "train",
        "objects": OBJECTS if n else {key: [] for key in OBJECTS},
        "said": f"café {n}",
        "words": ["a", "b", "c"][:n],
        "exif": {"iso": 100 * n, "lens": [{"mm": 0.5}]},
        "blob": b"\0\xff" * n if n != 2 else None,
    }


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    needs_module("pyarrow", "pip install pyarrow")
    import pyarrow.parquet

    top = tmp_path_factory.mktemp("whole")
    for n in range(4):
        deep = saved(mask(n, most=999, kind=np.uint16))
        write(
            top, {f"i/{n}.jpg": jpeg(n), f"m/{n}.png": deep, f"e/{n}.png": saved(photo(n, 40, 24))}
        )
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(map(row, range(4)))), top / "t")
    options = {"masks": top / "m", "pair": {"edge": top / "e"}, "captions": "said", "keep": "all"}
    return {
        to: run(top / "i", top / "t", top / to, to, resize=32, fit="squash", **options)
        for to in THREE
    }


def rounded(found):
    """Boxes are 32-bit floats in two of the formats."""
    classes, splits, rows = found
    for own in rows:
        own["label"] = [
            {k: round(v, 3) if isinstance(v, float) else v for k, v in box.items()}
            for box in own["label"]
        ]
    return classes, splits, rows


@pytest.mark.parametrize(("first", "second"), list(itertools.product(THREE, THREE)))
def test_a_round_trip_gives_the_same_samples(made, tmp_path, first, second):
    there = run(made[first], None, tmp_path / "there", second, shards=2)
    back = run(there, None, tmp_path / "back", first)
    wanted = rounded(samples(made[first]))
    assert rounded(samples(there)) == rounded(samples(back)) == wanted
    for own in wanted[2]:
        source = row(int(own["name"][0]))
        assert [own[key] for key in ("caption", "words", "exif", "blob")] == [*source.values()][3:]


def test_real_consumers_take_a_training_step(made):
    found = in_frameworks(
        """
        import functools, types, datasets, open_clip, torch, tensorflow_datasets as tfds
        from open_clip_train import data
        from torchvision.transforms import v2

        to_tensor = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, True)])
        sizes = {"width": 16, "layers": 1}
        model = open_clip.CLIP(
            8, {"image_size": 32, "patch_size": 16, "head_width": 8, **sizes}, {"heads": 2, **sizes}
        )
        options = types.SimpleNamespace(
            train_data="webdataset/train-000000.tar", train_num_samples=None, seed=0, batch_size=3,
            train_data_upsampling_factors=None, world_size=1, workers=0,
        )
        # It is made for webdataset 0.2, which did not yet mark the end of a tar.
        data.tar_file_expander = functools.partial(data.tar_file_expander, eof_value=None)
        tokens = open_clip.SimpleTokenizer()
        more = {"tokenizer": tokens, "model_traits": open_clip.get_model_traits(model)}
        batch = next(iter(data.get_wds_dataset(options, to_tensor, True, **more).dataloader))
        images, texts = (batch["image"], batch["text"]) if isinstance(batch, dict) else batch
        loss = open_clip.ClipLoss()(*model(images, texts))
        loss.backward()
        result["captions"] = sorted(tokens.decode(t[1 : t.argmax()].tolist()) for t in texts)
        result["steps"] = [bool(model.logit_scale.grad.isfinite())]

        for name, image, mask in ("parquet", "image", "mask"), ("webdataset", "jpg", "mask.png"):
            rows = list(datasets.load_dataset(f"./{name}")["train"])
            masks = torch.tensor(np.array([np.array(row[mask], np.int64) for row in rows]))
            net = torch.nn.Conv2d(3, 999, 1)
            scores = net(torch.stack([to_tensor(row[image]) for row in rows]))
            torch.nn.functional.cross_entropy(scores, masks, ignore_index=255).backward()
            result["steps"].append(bool(net.weight.grad.abs().sum() > 0))
            result[name] = masks.tolist(), [row.get("json", row)["exif"] for row in rows]
        rows = list(tfds.builder_from_directory("tfrecord").as_dataset("train").as_numpy_iterator())
        masks = [row["mask"][..., 0].tolist() for row in rows]
        result["tfrecord"] = masks, [json.loads(row["exif"]) for row in rows]
        """,
        made["parquet"].parent,
    )
    assert found["steps"] == [True] * 3
    assert found["captions"] == [f"café {n} " for n in range(3)]
    for to in THREE:
        wanted = convert.open_dataset(made[to], split="train", fields=("mask", "exif"))
        assert found[to] == [[values.tolist() for values, _ in wanted], [own for _, own in wanted]]


def hub(tmp_path, objects=OBJECTS, title="annotation", **more):
    needs_module("pyarrow", "pip install pyarrow")
    import pyarrow as pa
    import pyarrow.parquet as pq

    names = {"_type": "ClassLabel", "names": ["ant", "bee", "cat"]}
    features = {"objects": {"_type": "Sequence", "feature": {"category": names}}, "coarse": names}
    for split, numbers in ("train", [0, 1]), ("validation", [2]):
        rows = [
            {
                title: {"bytes": saved(mask(n)), "path": None},
                "image": {"bytes": jpeg(n), "path": f"{n}.jpg"},
                **({"objects": objects} if objects else {}),
                **more,
            }
            for n in numbers
        ]
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        (tmp_path / "hub/data").mkdir(parents=True, exist_ok=True)
        pq.write_table(
            pa.Table.from_pylist(rows, metadata=metadata),
            tmp_path / f"hub/data/{split}-00000-of-00001.parquet",
        )
    return tmp_path / "hub"


@pytest.mark.parametrize("to", THREE)
def test_resizing_a_hub_set(tmp_path, to):
    out = run(hub(tmp_path, text="a bee"), None, tmp_path / "out", to, resize=20)
    assert splits_of(out) == {"train": ["0.jpg", "1.jpg"], "validation": ["2.jpg"]}
    assert manifest(out)["classes"] == ["ant", "bee", "cat"]
    assert np.array_equal(by_name(out, "annotation")["2.jpg"][4:16], mask(2)[1::2, 1::2])
    assert by_name(out, "text")["1.jpg"] == "a bee"
    box = {"label": "bee", "left": 2, "top": 7, "width": 8, "height": 6, "id": 70, "area": 48}
    assert by_name(out, "label")["0.jpg"] == [pytest.approx(box | {"iscrowd": 0}, abs=1e-4)]


def test_boxes_that_are_corners_stop_the_run(tmp_path):
    root = hub(tmp_path, OBJECTS | {"bbox": [[4, 6, 20, 18]]})
    with pytest.raises(ConvertError, match="--box-format xyxy"):
        run(root, None, tmp_path / "out")
    (box,) = by_name(run(root, None, tmp_path / "out", box_format="xyxy"), "label")["0.jpg"]
    assert (box["width"], box["height"]) == (16, 12)


def test_a_gray_second_image_needs_a_word_before_it_is_resized(tmp_path):
    root = hub(tmp_path, None, "target")
    with pytest.raises(ConvertError, match=r"--masks target .* --pair NAME=target"):
        run(root, None, tmp_path / "out", resize=20)
    assert (
        by_name(run(root, None, tmp_path / "a", resize=20, masks="target"), "mask")["0.jpg"].ndim
        == 2
    )
    with pytest.raises(ConvertError, match=r"pairs of images \(target\).*--keep none"):
        run(root, None, tmp_path / "out", "lmdb")
    assert manifest(run(root, None, tmp_path / "out", "lmdb", keep="none"))["written"] == 3


def test_another_column_may_be_the_label_and_the_first_stays(tmp_path):
    root = hub(tmp_path, None, label=7, coarse=2)
    assert manifest(run(root, None, tmp_path / "a"))["schema"]["coarse"]["classes"][2] == "cat"
    out = run(root, None, tmp_path / "b", label_column="coarse")
    assert convert.open_dataset(out, split="train").targets == [2, 2]
    assert manifest(out)["classes"] == ["ant", "bee", "cat"]
    assert manifest(out)["columns"]["label"] == "int"


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_resharding_keeps_keys_and_members(tmp_path, name):
    files = {}
    for n in range(3):
        own = {
            "input.jpg": jpeg(n),
            "seg.png": saved(mask(n)),
            "txt": b"hi",
            "npy": b"\x93\0%d" % n,
        }
        files |= {f"part/k{n}.{end}": content for end, content in (own | {"cls": b"1"}).items()}
    write(
        tmp_path,
        {
            name: tar_of(
                dict(sorted(files.items(), key=lambda item: item[0][-1])),
                "w:gz" if "gz" in name else "w",
            )
        },
    )
    out = run(
        run(tmp_path / name, None, tmp_path / "first", shards=2),
        None,
        tmp_path / "out",
        shuffle=True,
    )
    with tarfile.open(out / "train-000000.tar") as tar:
        found = {member.name: tar.extractfile(member).read() for member in tar}
    assert {key.partition(".")[0] for key in found} == {"part/k0", "part/k1", "part/k2"}
    for end in "txt", "npy", "cls":
        assert found[f"part/k2.{end}"] == files[f"part/k2.{end}"]
    assert np.array_equal(by_name(out, "seg")["part/k1.input.jpg"], mask(1))


def test_keys_that_repeat_become_numbers(tmp_path):
    shard = tar_of({"a.jpg": jpeg(0), "a.cls": b"0"})
    out = run(write(tmp_path / "in", {"0.tar": shard, "1.tar": shard}), None, tmp_path / "out")
    with tarfile.open(out / "train-000000.tar") as tar:
        assert {name[:8] for name in tar.getnames()} == {"00000000", "00000001"}


def test_a_tfrecords_lists_and_tfds_boxes(tmp_path):
    records = [
        {
            "jpg": strings(jpeg(n)),
            "tags": integers(*range(n)),
            "objects/bbox": floats(0.25, 0.1, 0.75, 0.5),
            "objects/label": integers(3),
            "objects/is_crowd": integers(1),
        }
        for n in (1, 0, 2)
    ]
    out = run(write_examples(tmp_path / "a.tfrecord", *records), None, tmp_path / "out", "parquet")
    assert list(convert.open_dataset(out, fields="tags")) == [[0], [], [0, 1]]
    box = {"label": "3", "left": 4, "top": 6, "width": 16, "height": 12, "iscrowd": 1}
    assert convert.open_dataset(out)[0][1] == [pytest.approx(box)]


def cells_of(kind):
    return st.lists(st.none() | kind, min_size=1, max_size=4)


PLAIN = st.sampled_from(
    [st.integers(-9, 2**62), st.floats(allow_nan=False), st.text(), st.binary(), st.booleans()]
)
KINDS = st.recursive(
    PLAIN,
    lambda inner: (
        inner.map(lambda kind: st.lists(st.none() | kind, max_size=3))
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(st.fixed_dictionaries)
    ),
    max_leaves=4,
)


@given(KINDS.flatmap(cells_of))
@settings(max_examples=150)
def test_cells_of_one_type_come_back(cells):
    column = ScalarsBuilder().extend(cells).build()
    assert list(column.all_values()) == cells
    assert Field.from_json("", json.loads(json.dumps(column.field.to_json()))) == column.field


def test_cells_of_no_one_type_are_their_json():
    column = ScalarsBuilder().extend([[1, "a"], {}]).build()
    assert (column.field, list(column.all_values())) == (Text(), ['[1, "a"]', "{}"])


@pytest.mark.parametrize("to", ["webdataset", "tfrecord"])
def test_a_mask_that_is_called_label_can_be_read(tmp_path, to):
    needs_module("pyarrow", "pip install pyarrow")
    import pyarrow as pa
    import pyarrow.parquet as pq

    cells = {"pixel_values": jpeg(0), "label": saved(mask(0))}
    table = pa.table({title: [{"bytes": own, "path": None}] for title, own in cells.items()})
    pq.write_table(table, hub := tmp_path / "train.parquet")
    for dataset in hub, run(hub, None, tmp_path / "out", to):
        assert np.array_equal(convert.open_dataset(dataset, fields="label")[0], mask(0))


def test_a_datasets_captions_can_be_declined(tmp_path):
    root = write(tmp_path, {"a.tar": tar_of({"0.jpg": jpeg(0), "0.txt": b"a cat"})}) / "a.tar"
    out = run(root, None, tmp_path / "out", captions="none")
    assert "caption" not in convert.open_dataset(out).fields


def test_the_commands_of_an_export_keep_the_splits_names(tmp_path):
    root = write(tmp_path / "in", {"train/cat/0.jpg": jpeg(0), "val/cat/1.jpg": jpeg(1)})
    said = cli("export", run(root, None, tmp_path / "out"), tmp_path / "files").stdout
    cli(*(words := shlex.split(said.splitlines()[-1]))[1:])
    assert splits_of(words[-1]) == {"val": ["val/cat/1.jpg"]}


def test_labels_in_metadata_are_not_lost_in_silence(tmp_path, caplog):
    files = {
        "0.jpg": jpeg(0),
        "1.jpg": jpeg(1),
        "metadata.csv": "file_name,label\n0.jpg,b\n1.jpg,a",
    }
    run(root := write(tmp_path / "in", files), None, tmp_path / "a", "lmdb")
    assert "--label-column" in caplog.text
    out = run(root, None, tmp_path / "b", "lmdb", label_column="label")
    assert by_name(out, "label") == {"0.jpg": 1, "1.jpg": 0}
