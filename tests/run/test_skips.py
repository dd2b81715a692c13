"""How many images a run may skip, and going on after it has stopped for them."""

import json
import shutil
import tarfile

import pytest
from support import all_records, make_set, manifest, matrix, write_list

from convert import ConvertError, Job, convert_imageset, open_dataset, verify


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return make_set(tmp_path_factory.mktemp("originals"), 240, size=(8, 8), classes=20)


@pytest.fixture
def images(originals, tmp_path):
    """Twenty classes of twelve. So twelve images may be skipped."""
    shutil.copytree(originals.list.parent, tmp_path, dirs_exist_ok=True)
    return originals._replace(root=tmp_path / "images", list=tmp_path / "list.txt")


def run(images, out="out", **fields):
    job = Job(images.root, images.list, images.list.parent / out, workers=1, **fields)
    return convert_imageset(job)


def spoil(images, places):
    for place in places:
        (images.root / images.names[place]).write_bytes(b"no image")


def repair(images, originals):
    shutil.copytree(originals.root, images.list.parent / "images", dirs_exist_ok=True)


def test_five_in_a_hundred_may_be_skipped_and_no_more(images, tmp_path):
    spoil(images, range(12))
    assert run(images).skipped == 12
    spoil(images, [200])
    with pytest.raises(ConvertError, match=r"13 of the 240 .* over 5%.*--max-skipped 100%"):
        run(images, overwrite=True)
    assert manifest(tmp_path / "out")["written"] == 228
    assert verify(tmp_path / "out", workers=1)
    assert run(images, resume=True, max_skipped="100%").written == 227


def test_ten_may_be_skipped_of_any_number(images):
    write_list(images.list, images.names[:20], [0] * 20)
    spoil(images, range(1, 11))
    assert run(images).skipped == 10
    spoil(images, [11])
    with pytest.raises(ConvertError, match="11 of the 20 images"):
        run(images, overwrite=True)


def test_a_class_of_over_ten_must_keep_an_image(images):
    spoil(images, range(7, 240, 20))
    with pytest.raises(ConvertError, match=r"none of the 12 images of the class 7 .*c7/00"):
        run(images, shards=3)
    assert run(images, shards=3, resume=True, max_skipped=12).skipped == 12
    write_list(images.list, images.names[:200], images.labels[:200])
    assert run(images, overwrite=True).skipped == 10


@pytest.mark.parametrize("kind", ["tags", "boxes"])
def test_so_must_a_tag_or_a_class_of_boxes(images, tmp_path, kind):
    rows = [(name, "rare" if at < 11 else "usual") for at, name in enumerate(images.names)]
    if kind == "tags":
        lines = ["image,label", *(f"{name},{label}|all" for name, label in rows)]
        fields = {"tags": "|"}
    else:
        boxes = (f"{name},{c},1,1,5,5" for name, label in rows for c in (label, label, "all"))
        lines, fields = ["image,label,a,b,c,d", *boxes], {"box_columns": list("abcd")}
    (table := tmp_path / "list.csv").write_text("\n".join(lines))
    spoil(images, range(11))
    with pytest.raises(ConvertError, match="none of the 11 images of the class rare"):
        run(images._replace(list=table), to="webdataset", **fields)


def test_a_split_must_keep_an_image(images, tmp_path):
    rows = (f"{name},0,{'val' if at > 237 else 'train'}" for at, name in enumerate(images.names))
    (table := tmp_path / "list.csv").write_text("\n".join(["image,label,part", *rows]))
    spoil(images, [238, 239])
    listed = images._replace(list=table)
    with pytest.raises(ConvertError, match="none of the 2 images of the split val"):
        run(listed, split_column="part")
    assert run(listed, split_column="part", resume=True, max_skipped=2).written == 238


def test_a_resume_with_the_flag_converts_nothing_twice(images):
    spoil(images, [*range(6), *range(220, 230)])
    with pytest.raises(ConvertError):
        run(images, shards=4)
    result = run(images, shards=4, resume=True, max_skipped="10%")
    assert (result.skipped, result.resumed >= 180) == (16, True)


@pytest.mark.parametrize(
    ("source", "to"),
    matrix(
        [(s, to) for s in ("list", "disk", "tar") for to in ("lmdb", "webdataset", "sframe")],
        [("list", "webdataset"), ("disk", "lmdb"), ("tar", "sframe")],
    ),
)
def test_a_resume_takes_repaired_images_of_finished_shards(images, originals, tmp_path, source, to):
    def packed():
        with tarfile.open(tmp_path / "images.tgz", "w:gz") as archive:
            archive.add(images.root, "")
        return images._replace(root=tmp_path / "images.tgz")

    fields = {"to": to, "shards": 4, "shuffle": False}
    fields |= {"read_order": "disk"} if source == "disk" else {}
    spoil(images, [*range(6), *range(220, 230)])
    with pytest.raises(ConvertError, match="over 5%"):
        run(packed() if source == "tar" else images, **fields)
    repair(images, originals)
    result = run(packed() if source == "tar" else images, resume=True, **fields)
    assert (result.skipped, result.resumed >= 120) == (0, True)
    assert open_dataset(tmp_path / "out").targets == images.labels


def test_a_repaired_file_of_val_is_not_in_train_too(images):
    fields = {"split": {"train": 0.8, "val": 0.2}, "shards": 2}
    train, val = (
        run(images, "whole", **fields, resume=True).splits[s]["path"] for s in ("train", "val")
    )
    train, val = open_dataset(train).names, open_dataset(val).names
    spoil(images, map(images.names.index, val[:13]))
    with pytest.raises(ConvertError, match="over 5%"):
        run(images, **fields)
    for name in val[:13]:
        shutil.copy(images.root / train[0], images.root / name)
    result = run(images, **fields, resume=True)
    assert (result.skipped, result.dropped) == (0, 1)
    assert train[0] not in open_dataset(result.out, split="train").names


def test_the_rule_covers_shards_that_were_converted_apart(images, originals, tmp_path):
    spoil(images, [*range(8), *range(220, 228)])
    for shard in (0, 1):
        run(images, shards=2, only_shard=shard)
    with pytest.raises(ConvertError, match="16 of the 240"):
        run(images, shards=2, resume=True)
    assert not (tmp_path / "out").exists()
    repair(images, originals)
    assert run(images, shards=2, only_shard=0).written == 120
    run(images, shards=2, resume=True)
    run(images, "unbroken", shards=2)
    assert all_records(tmp_path / "out") == all_records(tmp_path / "unbroken")


def test_skips_that_the_source_shows_stop_it_before_any_work(images, tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    files = [(images.root / name).read_bytes() for name in images.names[:40]]
    table = pa.table({"image": files, "label": [1] * 20 + [None] * 20})
    pq.write_table(table, tmp_path / "train.parquet")
    report = tmp_path / "report.json"
    run(images, "earlier", report=report)
    assert json.loads(report.read_text())["written"] == 240
    with pytest.raises(ConvertError, match=r"20 of the 40 images .* record 21: .* no label"):
        convert_imageset(Job(tmp_path / "train.parquet", None, tmp_path / "out", report=report))
    assert not [*tmp_path.glob("out*"), *tmp_path.glob("report*")]
