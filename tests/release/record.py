"""Records what a release stores, for the tests beside this file.

    CHECKOUT_OF_THE_RELEASE/tools/run python -P tests/release/record.py COMMIT

It writes COMMIT.tar.xz and COMMIT.json here, and needs strace. Never record a release again.
"""

import contextlib
import hashlib
import json
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np

import convert

HERE = Path(__file__).resolve().parent
SPLIT = "--split=train=0.7,val=0.3"
# Each job's flags and LIST.
JOBS = {
    "lmdb": "--resize=16 --shuffle --mean=lmdb/mean.binaryproto list.txt",
    "lmdb-shards": f"--encoded --shards=2 {SPLIT} --classes=classes.txt list.txt",
    "lmdb-labels": "--resize=12x8 --fit=crop --multi-label --shard-size=10 scores.txt",
    "lmdb-scratch": "--resize=16 --gray --shuffle --seed=7 --read-order=disk list.txt",
    "leveldb": "--to=leveldb --resize=16 --fit=pad --multi-label --shards=2 scores.txt",
    "sframe-boxes": "--to=sframe --resize=24 --quality=80 --shards=2 boxes.json",
    "sframe-columns": f"--to=sframe --resize=8 --noencoded --keep=caption {SPLIT} table.csv",
    "nntrainer": f"--to=nntrainer --resize=8 --scale=1/255 {SPLIT} list.txt",
    "webdataset": f"--to=webdataset --shuffle --keep=caption,id {SPLIT} --split-stable table.csv",
    "webdataset-coco": "--to=webdataset --resize=24 --fit=pad --shards=2 coco.json",
    "webdataset-tags": "--to=webdataset --label-column=tags --tags=' ' --shards=2 table.csv",
    "parquet": "--to=parquet --resize=16 --keep=id --split-column=fold --shards=2 table.csv",
    "parquet-coco": "--to=parquet --shards=3 --read-order=disk coco.json",
    "tfrecord": f"--to=tfrecord --resize=16 --encode-type=png {SPLIT} --group-column=id table.csv",
    "tfrecord-coco": "--to=tfrecord --shards=2 coco.json",
    "lacking-class": "--to=webdataset --shards=2 lacking.json",
    "dotted-names": f"--resize=8 {SPLIT} --split-stable dotted.txt",
    "split-tags": f"--to=tfrecord --label-column=tags --tags=' ' {SPLIT} table.csv",
    "text-column": "--to=webdataset --keep=text --shards=2 table.csv",
}
RECIPE = """format_version = 1
source = "The example images."

[options]
resize = 16
shuffle = true

[splits.train]
root = "images"
mean = "mean.binaryproto"

[splits.val]
root = ["missing", "."]
list = "list.txt"
classes = "classes.txt"
to = "sframe"

[splits.test]
root = "missing"
optional = true
"""


def job_words(job, out):
    """An empty ROOT keeps this folder's path out of the stored settings."""
    *flags, listed = shlex.split(job)
    return ["imageset", *flags, "", listed, out]


def records_digest(path):
    split = "all" if "splits" in json.loads(Path(path, "manifest.json").read_text()) else None
    dataset, digest = convert.open_dataset(path, split=split), hashlib.sha256()
    for image, label in dataset:
        if isinstance(label, list):  # Later releases store more of a box than its class and edges.
            label = [dict(list(box.items())[:5]) for box in label]
        digest.update(repr((image.shape, np.asarray(label).tolist())).encode() + image.tobytes())
    digest.update(repr((dataset.classes, dataset.splits)).encode())
    return digest.hexdigest()


def checkpoints(work):
    paths = Path(work).glob("work/*/*/checkpoint")
    return [json.loads(path.read_bytes().partition(b"\n")[0]) for path in paths]


def images_done(work):
    tallies = (saved["tally"] for saved in checkpoints(work))
    return sum(t["written"] + sum(count for _, count in t["skipped_labels"]) for t in tallies)


def _run(*words, prefix=(), check=True):
    command = [*prefix, sys.executable, "-P", "-m", "convert", *words]
    return subprocess.run(command, check=check, capture_output=True, text=True).stdout


def _interrupt(name, is_far_enough, threads):
    """Kills the job at one rename after another, until its unfinished work will do."""
    work = Path(f"{name}.partial")
    for rename in range(2, 40):
        strace = f"strace -o /dev/null -e trace=rename -e inject=rename:signal=KILL:when={rename}"
        often = "--workers=1", "--checkpoint-seconds=0.000001"
        prefix = [*strace.split(), *(["-f"] if threads else [])]
        _run(*job_words(JOBS[name], name), *often, prefix=prefix, check=False)
        assert not Path(name).exists(), name
        if is_far_enough(work):
            return work
        shutil.rmtree(work)
    raise AssertionError(name)


def _is_inside_a_shard(work):
    has_checkpoints = "parquet" not in work.name
    is_open = any(saved["writer"] for saved in checkpoints(work))
    return images_done(work) > 2 and (is_open or not has_checkpoints)


def _has_moved_a_shard(work):
    return any(path.suffix in (".tar", ".mdb", ".parquet") for path in work.glob("out/**/*"))


def _write_sources():
    shutil.copytree(HERE.parents[1] / "pipelines/example/images", "images")
    names = sorted(map(str, Path("images").glob("*/*.jpg")))
    names.insert(2, "images/missing.jpg")
    classes = ["circle", "square", "triangle"]
    Path("classes.txt").write_text("\n".join(classes))
    Path("list.txt").write_text("".join(f"{n} {i % 3}\n" for i, n in enumerate(names)))
    Path("dotted.txt").write_text("".join(f"./{n} {i % 3}\n" for i, n in enumerate(names)))
    Path("scores.txt").write_text("".join(f"{n} {i % 3} {i / 4}\n" for i, n in enumerate(names)))
    rows = (
        f"{n},{classes[i % 3]},Shape {i},Text {i},{i // 2},{'val' if i % 4 == 1 else 'train'},"
        f"{'abc'[i % 3]} {'de'[i % 2]}\n"
        for i, n in enumerate(names)
    )
    Path("table.csv").write_text("image,label,caption,text,id,fold,tags\n" + "".join(rows))
    where = {"x": 30, "y": 25, "width": 20, "height": 15}
    boxes = [{"label": name, "coordinates": where} for name in classes]
    annotated = [{"image": n, "annotations": boxes[: i % 3]} for i, n in enumerate(names)]
    Path("boxes.json").write_text(json.dumps(annotated))
    for file, first_class in (("coco.json", 0), ("lacking.json", 1)):
        coco = {
            "images": [{"id": 100 + i, "file_name": name} for i, name in enumerate(names)],
            "categories": [{"id": 9 - i, "name": name} for i, name in enumerate(classes)],
            "annotations": [
                {"image_id": 100 + i, "category_id": 9 - label, "bbox": [20, 17, 20, 15]}
                for i in range(len(names))
                for label in range(first_class, i % 4)
            ],
        }
        Path(file).write_text(json.dumps(coco))
    Path("recipe.toml").write_text(RECIPE)


def _record(release):
    _write_sources()
    for folder in ("unfinished", "assembling", "finished"):
        Path(folder).mkdir()
    for name in ("lmdb-shards", "webdataset", "parquet"):
        shutil.move(_interrupt(name, _has_moved_a_shard, threads=False), "assembling")
    for name, job in JOBS.items():
        shutil.move(_interrupt(name, _is_inside_a_shard, threads=True), "unfinished")
        _run(*job_words(job, name))
        shutil.move(name, "finished")
    _run("merge", "finished/lmdb-labels", "finished/merged")
    _run("run", "recipe.toml", "--root=.", "--out=finished/recipe")
    datasets = sorted(str(path.parent) for path in Path("finished").rglob("manifest.json"))
    facts = {
        "jobs": JOBS,
        "records": {dataset: records_digest(dataset) for dataset in datasets},
        "inspect": {
            dataset: json.loads(_run("inspect", "--json", dataset)) for dataset in datasets
        },
    }
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items())
    (HERE / f"{release}.json").write_text(f"{{\n{lines}\n}}\n")
    with tarfile.open(HERE / f"{release}.tar.xz", "w:xz") as archive:
        archive.add(".")


if __name__ == "__main__":
    Path(folder := "/tmp/example").mkdir()  # Caffe's layers and NNTrainer's INI name this folder.
    try:
        with contextlib.chdir(folder):
            _record(sys.argv[1])
    finally:
        shutil.rmtree(folder)
