"""A finished dataset grows, and what it held stays as it was."""

import hashlib
import shlex
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
from faults import injecting, kill_before_checkpoint, kill_before_saving
from frameworks import in_frameworks
from packing import tar_of
from support import cli, manifest, needs_module, write_list
from turi import in_turi
from whole import THREE, by_name, jpeg, mask, saved, splits_of, write

import convert
from convert import ConvertError, Job
from convert.catalog import FORMATS
from convert.dataset.records import open_records
from convert.output.local_folder import LocalFolder
from convert.run import index

SHARES = {"train": 0.6, "val": 0.4}
KINDS = {
    "one-lmdb": {"to": "lmdb"},
    "webdataset": {"to": "webdataset", "shard_size": 4},
    "lmdbs": {"to": "lmdb", "shards": 2},
    "parquet": {"to": "parquet", "shard_size": 4},
    "tfrecord": {"to": "tfrecord", "shard_size": 4},
    "sframe": {"to": "sframe"},
    "one-leveldb": {"to": "leveldb"},
    "leveldbs": {"to": "leveldb", "shards": 2},
}


def photos(numbers, classes=("bee", "cat")):
    return {f"{classes[n % len(classes)]}/{n}.jpg": jpeg(n) for n in numbers}


def job_of(tmp_path, to="webdataset", **options):
    if package := FORMATS[to].package:
        needs_module(package, f'pip install ".[{to}]"')
    options = {"resize": 16, "shuffle": True, "workers": 1} | options
    return Job(write(tmp_path / "in", photos(range(12))), None, tmp_path / "out", to=to, **options)


def run(job, **changes):
    return convert.convert_imageset(replace(job, **changes))


def held(out):
    """Each record's split, key, class and pixels, by its name."""
    assert convert.verify(out, workers=1).faults == []
    dataset, records = convert.open_dataset(out, split="all"), open_records(out)
    found = {
        name: (
            records.store_at(at).split,
            records.read(at, lambda reader, own: reader.key(own) or reader.number(own)),
            dataset.classes[dataset[at][1]],
            dataset[at][0].tobytes(),
        )
        for at, name in enumerate(dataset.names)
    }
    assert len(found) == len(dataset)
    return found


def digests(out):
    files = (path for path in out.rglob("*") if path.is_file())
    return {str(p.relative_to(out)): hashlib.sha256(p.read_bytes()).digest() for p in files}


@pytest.mark.parametrize("split", [SHARES, None], ids=["splits", "plain"])
@pytest.mark.parametrize("kind", KINDS)
def test_it_adds_what_is_new_or_repaired(tmp_path, kind, split):
    job = job_of(tmp_path, **KINDS[kind], split=split, mean=tmp_path / "mean")
    write(job.root, {"bee/90.jpg": b"later", "bee/91.jpg": b"never"})
    run(job)
    before, shards = held(job.out), manifest(job.out)["shards"]
    (job.root / "cat/1.jpg").unlink()
    write(job.root, photos([90]) | photos(range(20, 28), ["ant", "cat"]))
    result = run(job, append=True)
    assert (result.added, result.written, result.skipped, result.gone) == (9, 21, 1, 1)
    after, content = held(job.out), manifest(job.out)
    assert before.items() < after.items()
    assert all(name.startswith(own[2]) for name, own in after.items())
    assert content["classes"] == ["bee", "cat", "ant"]
    assert content["class_counts"] == {"0": 7, "1": 10, "2": 4}
    keys = [own[:2] for own in after.values() if own[1] is not None]
    assert len(set(keys)) == len(keys)
    if not kind.startswith("one"):
        assert {s["checksum"] for s in shards} < {s["checksum"] for s in content["shards"]}
    assert "91.jpg" in (skipped := (job.out / "skipped.tsv").read_text())
    assert "90.jpg" not in skipped

    write(job.root, photos([1], ["cat"]))
    whole = run(job, out=tmp_path / "whole", mean=tmp_path / "whole-mean")
    assert {n: own[0] for n, own in held(whole.out).items()} == {n: o[0] for n, o in after.items()}
    assert result.channel_std == pytest.approx(whole.channel_std)
    assert job.mean.read_bytes() == (tmp_path / "whole-mean").read_bytes()

    files = digests(job.out)
    assert run(job, append=True).added == 0
    assert digests(job.out) == files
    assert not (tmp_path / "out.partial").exists()
    write(job.root, photos([91], ["bee"]))
    assert run(job, append=True).added == 1
    assert after.items() < held(job.out).items()
    assert run(job, resume=True).images_per_second == 0


def test_the_first_run_may_have_the_flag_too(tmp_path):
    assert run(job_of(tmp_path), append=True).written == 12


def test_other_settings_and_fields_are_refused(tmp_path):
    run(job := job_of(tmp_path))
    files = digests(job.out)
    write(job.root, photos([20]))
    for changes, said in [
        ({"resize": 8}, r"--resize was \[16, 16\] and is now \[8, 8\]"),
        ({"split": SHARES}, "--split was null"),
        ({"label": False}, "--label was null|the label was named classes"),
        ({"to": "nntrainer"}, "cannot grow. Give --overwrite"),
        ({"classes": write(tmp_path, {"c": "cat\nbee\n"}) / "c"}, "class 0 was bee"),
    ]:
        with pytest.raises(ConvertError, match=said):
            run(job, append=True, **changes)
    write(job.root, {name.replace("jpg", "txt"): "a" for name in photos([*range(12), 20])})
    with pytest.raises(ConvertError, match="the field 'caption' was absent and is now str"):
        run(job, append=True)
    assert digests(job.out) == files


@pytest.mark.parametrize("has_hashes", [True, False])
def test_a_copy_of_a_stored_file_enters_no_other_split(tmp_path, has_hashes):
    run(job := job_of(tmp_path, split=SHARES))
    if has_hashes:  # Then even files that have gone are known.
        shutil.rmtree(job.root)
    else:
        (job.out / "hashes.bin").unlink()
    copies = {f"bee/{n}-{copy}.jpg": jpeg(n) for n in range(14) for copy in range(4)}
    write(job.root, copies | {"cat/new.jpg": jpeg(99)})
    result = run(job, append=True)
    assert 0 < result.dropped == 57 - result.added
    homes = {(own[3], own[0]) for own in held(job.out).values()}
    assert len(homes) == 15
    assert "has the same file" in (job.out / "dropped.tsv").read_text()
    assert run(job, append=True).added == 0


def test_a_sources_own_splits_grow(tmp_path):
    files = {f"train/{n}": f for n, f in photos(range(4)).items()} | {"val/bee/9.jpg": jpeg(9)}
    job = Job(write(tmp_path / "in", files), None, tmp_path / "out", to="tfrecord", workers=1)
    run(job)
    (job.root / "train/cat/1.jpg").rename(job.root / "val/bee/renamed.jpg")
    write(job.root, {"test/cat/5.jpg": jpeg(5), "val/bee/6.jpg": jpeg(6)})
    assert run(job, append=True).added == 2
    found = splits_of(job.out)
    assert (found["val"], found["test"]) == (["val/bee/6.jpg", "val/bee/9.jpg"], ["test/cat/5.jpg"])
    assert len(found["train"]) == 4


def test_groups_stay_together_and_repeated_rows_are_counted(tmp_path):
    job = job_of(tmp_path, split=SHARES, group_column="who", label_column="y")
    rows = [{"file": name, "y": name[:3], "who": n % 5} for n, name in enumerate(photos(range(12)))]
    run(job, list_file=rows[:6])
    assert run(job, list_file=[*rows, rows[0]], append=True).added == 7
    who = {row["file"]: row["who"] for row in rows}
    groups = [{who[name] for name in names} for names in splits_of(job.out).values()]
    assert groups[0].isdisjoint(groups[1])


def test_an_image_that_is_listed_with_several_labels_keeps_them(tmp_path):
    job = replace(job_of(tmp_path), list_file=tmp_path / "list.txt")
    for count, added in (6, None), (7, 1):
        write_list(job.list_file, ["bee/0.jpg"] * count, range(count))
        assert run(job, append=True).added == added
    assert sorted(convert.open_dataset(job.out).targets) == list(range(7))


@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_label_stops_it_and_its_advice_relabels(tmp_path, kind):
    run(job := job_of(tmp_path, **KINDS[kind], split=SHARES))
    before, files = held(job.out), digests(job.out)
    write(job.root, photos([20]) | {"ant/0.jpg": jpeg(0)})
    (job.root / "bee/0.jpg").unlink()
    with pytest.raises(ConvertError, match=r"ant/0.jpg has the label ant, but bee .* --relabel"):
        run(job, append=True)
    assert digests(job.out) == files
    result = run(job, append=True, relabel=True)
    assert (result.added, result.relabelled, result.gone) == (1, 1, 0)
    split, key, _, pixels = before.pop("bee/0.jpg")
    assert (before | {"ant/0.jpg": (split, key, "ant", pixels)}).items() < held(job.out).items()
    assert manifest(job.out)["class_counts"] == {"0": 6, "1": 6, "2": 1}
    assert run(job, append=True).added == 0


@pytest.mark.parametrize("to", ["lmdb", "parquet"])
def test_the_command_that_it_gives_relabels_tags(tmp_path, to):
    job = job_of(tmp_path, to)
    table = "file,tags\nbee/0.jpg,a b\ncat/1.jpg,{}\n"
    words = "imageset", f"--to={to}", "--tags= ", job.root, tmp_path / "t.csv", job.out
    (tmp_path / "t.csv").write_text(table.format("a"))
    cli(*words)
    (tmp_path / "t.csv").write_text(table.format("b") + "bee/2.jpg,a\n")
    (job.root / "cat/1.jpg").write_bytes(b"It is not read again.")
    command = cli(*words, "--append", status=1).stderr.splitlines()[-1]
    assert "Added 1 record and relabelled 1" in cli(*shlex.split(command)[1:]).stderr
    found = {name: label.tolist() for name, label in by_name(job.out, "label").items()}
    assert found == {"bee/0.jpg": [1, 1], "cat/1.jpg": [0, 1], "bee/2.jpg": [1, 0]}


@pytest.mark.parametrize("to", THREE)
def test_other_fields_survive_new_labels(tmp_path, to):
    job = job_of(tmp_path, to, masks=tmp_path / "m", captions="said", sizes=True, resize=None)
    write(tmp_path / "m", {f"{n}.png": saved(mask(n)) for n in range(12)})
    rows = [{"file": name, "label": 0, "said": name} for name in photos(range(3))]
    run(job, list_file=rows[:2], label_column="label")
    rows[0]["label"] = 5
    run(job, list_file=rows, label_column="label", append=True, relabel=True)
    found = convert.open_dataset(job.out, fields=("name", "label", "caption", "mask", "width"))
    for name, label, caption, values, width in found:
        assert (label, caption, width) == (5 * (name == "bee/0.jpg"), name, 40)
        assert np.array_equal(values, mask(int(name[4])))


@pytest.mark.parametrize("to", ["tfrecord", "lmdb"])
@pytest.mark.parametrize("moment", ["checkpoint", "carrying", "manifest", "swap", "retiring"])
def test_a_kill_leaves_the_old_or_the_new(tmp_path, to, moment):
    job = job_of(tmp_path, to)
    cli(*(words := ("imageset", f"--to={to}", "--workers=1", "--resize=16", job.root, job.out)))
    before = held(job.out)
    write(job.root, photos(range(20, 24)))
    prefix = {
        "checkpoint": kill_before_checkpoint(job.out, 1),
        "carrying": injecting("link,linkat:signal=KILL:when=2")
        if to == "tfrecord"
        else injecting(
            "rename:signal=KILL",
            path=tmp_path / "out.partial/scratch/rewritten/joined-0/0/store/data.mdb",
        ),
        "manifest": kill_before_saving(job.out, "out/manifest.json"),
        "swap": injecting("renameat2:signal=KILL"),
        "retiring": injecting(
            "unlink:signal=KILL", path=tmp_path / "out.partial/replaced/manifest.json"
        ),
    }[moment]
    cli(*words, "--append", prefix=prefix, status=-signal.SIGKILL)
    assert len(held(job.out)) == (16 if moment == "retiring" else 12)
    cli(*words, "--resume")
    assert before.items() < (after := held(job.out)).items()
    assert (len(after), (tmp_path / "out.partial").exists()) == (16, False)


def test_the_users_files_and_text_stay(tmp_path):
    run(job := job_of(tmp_path, "parquet"))
    card = (job.out / "README.md").read_text().replace("---\n", "---\nlicense: mit\n", 1)
    write(job.out, {"README.md": card.replace("# Images", "# Mine\n\nAbove.") + "\nBelow.\n"})
    write(job.out, {"data/notes.txt": "mine"})
    write(job.root, photos([20], ["<b>x|y"]))
    for changes in {"append": True}, {"overwrite": True}:
        run(job, **changes)
        card = (job.out / "README.md").read_text()
        for part in (
            "license: mit",
            "# Mine\n\nAbove.",
            "Below.",
            "num_examples: 13",
            "| train | 13 |",
        ):
            assert card.count(part) == 1
        assert "<b>" not in card.split("---\n")[2]
        assert (job.out / "data/notes.txt").read_text() == "mine"


def test_a_small_shard_gets_its_share_of_caffes_batch(tmp_path):
    run(job := job_of(tmp_path, "lmdb", shards=2))
    write(job.root, photos([20]))
    run(job, append=True)
    layers = (job.out / "data.prototxt").read_text()
    assert [layers.count(f"batch_size: {n} ") for n in (29, 5)] == [2, 1]


LOADERS = """
import datasets, glob, tensorflow_datasets as tfds, webdataset, wids

for to, key in ("parquet", "label"), ("webdataset", "cls"):
    rows = datasets.load_dataset(f"./{to}/out")["train"]
    result[to] = sorted(rows.features[key].int2str(row[key]) for row in rows)
builder = tfds.builder_from_directory("tfrecord/out")
label = builder.info.features["image/class/label"]
result["tfds"] = sorted(label.int2str(r["image/class/label"]) for r in builder.as_dataset("train"))
tars = webdataset.WebDataset(glob.glob("webdataset/out/*.tar"), shardshuffle=False).decode()
result["tars"] = sorted(row["json"]["class_name"] for row in tars)
listed = wids.ShardListDataset("webdataset/out/wids-train.json")
result["wids"] = sorted(listed[n][".json"]["class_name"] for n in range(len(listed)))
"""


@pytest.mark.exhaustive
def test_the_consumers_see_all_of_it_with_a_warm_cache(tmp_path):
    jobs = [job_of(tmp_path / to, to, shard_size=5) for to in THREE]
    for new in {}, photos([20, 21], ["ant"]):
        for job in jobs:
            write(job.root, new)
            run(job, append=True)
        wanted = sorted(name[:3] for name in photos(range(12)) | new)
        assert list(in_frameworks(LOADERS, tmp_path).values()) == [wanted] * 5


def test_turi_sees_all_of_it(tmp_path):
    run(job := job_of(tmp_path, "sframe"))
    write(job.root, photos([20], ["ant"]))
    run(job, append=True)
    script = "result['labels'] = sorted(__import__('turicreate').SFrame('out')['label'])"
    assert in_turi(script, tmp_path)["labels"] == ["ant", *["bee"] * 6, *["cat"] * 6]


@pytest.mark.parametrize("split", [SHARES, None])
def test_files_of_one_name_are_told_apart_by_their_bytes(tmp_path, split):
    write((job := job_of(tmp_path, split=split)).root, {"cat/2.jpg": jpeg(40)})
    run(job)
    (job.root / "bee/0.jpg").unlink()
    write(job.root, {"ant/0.jpg": jpeg(50)})
    result = run(job, append=True)
    assert (result.added, result.gone) == (1, 1)
    for old, new in ("bee", "fly"), ("cat", "gnu"):
        (job.root / new).mkdir()
        (job.root / old / "2.jpg").rename(job.root / new / "2.jpg")
    before, result = held(job.out), run(job, append=True, relabel=True)
    assert (result.added, result.relabelled) == (0, 2)
    assert held(job.out)["gnu/2.jpg"][3] == before["cat/2.jpg"][3]


def test_no_stored_shard_is_read(tmp_path):
    run(job := job_of(tmp_path, split=SHARES))
    for shard in job.out.glob("*.tar"):
        shard.write_bytes(bytes(shard.stat().st_size))
    write(job.root, photos([20]))
    assert run(job, append=True).added == 1


@pytest.mark.parametrize("fault", ["flipped", "cut", "stale", "missing"])
def test_an_index_that_is_not_right_is_not_trusted(tmp_path, fault):
    run(job := job_of(tmp_path))
    stale = (path := job.out / "hashes.bin").read_bytes()
    write(job.root, photos([20]))
    run(job, append=True)
    sound = path.read_bytes()
    flipped = sound[:100] + bytes([sound[100] ^ 1]) + sound[101:]
    path.unlink()
    if content := {"flipped": flipped, "cut": sound[:-42], "stale": stale}.get(fault):
        path.write_bytes(content)
    write(job.root, photos([21]))
    result = run(job, append=True)
    assert (result.added, result.gone, len(held(job.out))) == (1, 0, 14)
    assert "records themselves are read" in result.warnings[0]
    assert run(job, append=True).warnings == []


@pytest.mark.parametrize(
    ("to", "options", "labels"),
    [
        ("lmdb", {}, [{"y": n % 3} for n in range(5)]),
        ("lmdb", {"multi_label": True}, [{"y": n / 3 - 1, "z": n % 2} for n in range(5)]),
        ("tfrecord", {"tags": " "}, [{"y": tags} for tags in ("a b", "a", "b", "a b", "b")]),
        (
            "webdataset",
            {},
            [{"y": y, "xmin": 5, "ymin": 6, "xmax": 15, "ymax": 18} for y in "abbac"],
        ),
    ],
    ids=["class", "vector", "tags", "boxes"],
)
def test_the_index_says_what_the_records_do(tmp_path, to, options, labels):
    job = job_of(tmp_path, to, split=SHARES, label_column=[*{"y", "z"} & {*labels[0]}], **options)
    rows = [{"file": name} | labels[n % 5] for n, name in enumerate(photos(range(12)))]
    (job.root / "cat/3.jpg").write_bytes(b"It is skipped.")
    run(job, list_file=rows[:8])
    if to != "webdataset":
        rows[0] |= labels[1]
    run(job, list_file=rows, append=True, relabel=True)
    saved, read = (method(LocalFolder(job.out)) for method in (index.saved, index.of_records))
    assert (len(saved), len(read), np.count_nonzero(saved["file"])) == (12, 11, 11)
    assert len(set(read["label"])) > 2
    for column in ("keys", "label", "split"):
        assert np.array_equal(saved[column][:11], read[column])


@pytest.mark.parametrize("source", ["in.tar", "in.tar.gz", "parquet"])
def test_a_source_that_is_read_in_one_pass(tmp_path, source):
    options = {"split": SHARES, "transform": lambda s: s | {"n": len(s["name"])}}
    job = replace(job_of(tmp_path, **options), root=tmp_path / source)
    for files in photos(range(8)), photos(range(12)):
        if source == "parquet":
            shutil.rmtree(tmp_path / "in")
            first = Job(write(tmp_path / "in", files), None, job.root, to=source, overwrite=True)
            needs_module("pyarrow", "pip install pyarrow")
            run(first)
        else:
            write(tmp_path, {source: tar_of(files, "w:gz" if "gz" in source else "w")})
        result = run(job, append=True)
    assert result.added == 4
    assert by_name(job.out, "n") == {name: len(name) for name in files}


@pytest.mark.parametrize("to", [*THREE, "sframe"])
def test_boxes_of_a_new_class(tmp_path, to):
    job, edges = job_of(tmp_path, to), {"xmin": 5, "ymin": 6, "xmax": 15, "ymax": 18}
    rows = [
        {"file_name": "bee/0.jpg", "label": "wasp"} | edges,
        {"file_name": "cat/1.jpg", "label": "ant"} | edges,
    ]
    run(job, list_file=rows[:1])
    run(job, list_file=rows, append=True)
    found = {
        name: [box["label"] for box in boxes] for name, boxes in by_name(job.out, "label").items()
    }
    assert found == {"bee/0.jpg": ["wasp"], "cat/1.jpg": ["ant"]}
    assert manifest(job.out)["classes"] == ["wasp", "ant"]
    with pytest.raises(ConvertError, match=r"bee/0\.jpg has another label .* --overwrite"):
        run(job, list_file=[rows[0] | {"label": "ant"}], append=True)
