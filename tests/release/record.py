"""Records what a release writes and offers, for the tests beside this file.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python -P tests/release/record.py NAME

It writes NAME.tar.xz and NAME.json here, and needs strace. Never record a release again.
"""

import contextlib
import dataclasses
import hashlib
import inspect
import json
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np

import convert

HERE = Path(__file__).resolve().parent
COMMANDS = ["imageset", "run", "merge", "inspect", "verify", "export", "mean", "doctor"]
SPLIT = "--split=train=0.7,val=0.3"
# The flags, the list, and which rename of a thread kills the run that is left unfinished.
JOBS = {
    "lmdb": ("--resize=16 --shuffle --mean=lmdb/mean.binaryproto", "list.txt", 3),
    "lmdb-shards": (f"--encoded --shards=2 {SPLIT} --classes=classes.txt", "list.txt", 5),
    "lmdb-labels": ("--resize=12x8 --fit=crop --multi-label --shard-size=10", "scores.txt", 6),
    "lmdb-scratch": ("--resize=16 --gray --shuffle --seed=7 --read-order=disk", "list.txt", 3),
    "leveldb": ("--to=leveldb --resize=16 --fit=pad --multi-label --shards=2", "scores.txt", 18),
    "sframe-boxes": ("--to=sframe --resize=24 --quality=80 --shards=2", "boxes.json", 6),
    "sframe-raw": (f"--to=sframe --resize=8 --resample=fast --noencoded {SPLIT}", "list.txt", 7),
    "nntrainer": (f"--to=nntrainer --resize=8 --scale=1/255 {SPLIT}", "list.txt", 3),
    "nntrainer-labels": ("--to=nntrainer --resize=8 --multi-label", "scores.txt", 3),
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


def job_words(name):
    """An empty ROOT keeps this folder's path out of the stored settings."""
    flags, listed, _ = JOBS[name]
    return ["imageset", *flags.split(), "", listed, name]


def records_digest(path):
    dataset, digest = convert.open_dataset(path), hashlib.sha256()
    for image, label in dataset:
        digest.update(repr((image.shape, np.asarray(label).tolist())).encode() + image.tobytes())
    digest.update(repr((dataset.classes, dataset.splits)).encode())
    return digest.hexdigest()


def parameters(function):
    return {
        name: [given.kind.name, None if given.default is given.empty else repr(given.default)]
        for name, given in inspect.signature(function).parameters.items()
    }


def api():
    found = {}
    for name in convert.__all__:
        value = getattr(convert, name)
        is_made_by_users = inspect.isfunction(value) or dataclasses.is_dataclass(value)
        found[name] = parameters(value) if is_made_by_users else {}
    return found


def flags(help_text):
    terms = re.findall(r"(?m)^  (--[a-z-]+(?:, --[a-z-]+)*) ", help_text)
    return sorted(flag for term in terms for flag in term.split(", "))


def _run(*words, prefix=(), check=True):
    command = [*prefix, sys.executable, "-P", "-m", "convert", *words]
    return subprocess.run(command, check=check, capture_output=True, text=True).stdout


def _kill_at(rename, name):
    strace = f"strace -f -o /dev/null -e trace=rename -e inject=rename:signal=KILL:when={rename}"
    often = "--workers=1", "--checkpoint-seconds=0.000001"
    _run(*job_words(name), *often, prefix=strace.split(), check=False)
    assert not Path(name).exists()
    return Path(f"{name}.partial")


def _write_sources():
    shutil.copytree(HERE.parents[1] / "pipelines/example/images", "images")
    names = sorted(map(str, Path("images").glob("*/*.jpg")))
    names.insert(2, "images/missing.jpg")
    classes = ["circle", "square", "triangle"]
    Path("classes.txt").write_text("\n".join(classes))
    Path("list.txt").write_text("".join(f"{n} {i % 3}\n" for i, n in enumerate(names)))
    Path("scores.txt").write_text("".join(f"{n} {i % 3} {i / 4}\n" for i, n in enumerate(names)))
    where = {"x": 30, "y": 25, "width": 20, "height": 15}
    boxes = [{"label": name, "coordinates": where} for name in classes]
    annotated = [{"image": n, "annotations": boxes[: i % 3]} for i, n in enumerate(names)]
    Path("boxes.json").write_text(json.dumps(annotated))
    Path("recipe.toml").write_text(RECIPE)


def _record(release):
    _write_sources()
    for folder in ("unfinished", "assembling", "finished"):
        Path(folder).mkdir()
    for name, (_, _, rename) in JOBS.items():
        shutil.move(_kill_at(rename, name), "unfinished")
        _run(*job_words(name), "--report=report.json")
        shutil.move(name, "finished")
    # The main thread's fifth rename falls among the moves of the finished shards.
    strace = "strace -o /dev/null -e trace=rename -e inject=rename:signal=KILL:when=5"
    _run(*job_words("lmdb-shards"), prefix=strace.split(), check=False)
    shutil.move("lmdb-shards.partial", "assembling")
    _run("merge", "finished/lmdb-labels", "finished/merged")
    _run("run", "recipe.toml", "--root=.", "--out=finished/recipe")
    _run(*job_words("lmdb"), "--dry-run", "--report=dry-run.json")
    datasets = sorted(str(path.parent) for path in Path("finished").rglob("manifest.json"))
    facts = {
        "records": {dataset: records_digest(dataset) for dataset in datasets},
        "inspect": {
            dataset: json.loads(_run("inspect", "--json", dataset)) for dataset in datasets
        },
        "doctor": sorted(json.loads(_run("doctor", "--json"))),
        "flags": {command: flags(_run(command, "--help")) for command in COMMANDS},
        "api": api(),
    }
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items())
    (HERE / f"{release}.json").write_text(f"{{\n{lines}\n}}\n")
    with tarfile.open(HERE / f"{release}.tar.xz", "w:xz") as archive:
        archive.add(".")


if __name__ == "__main__":
    Path(folder := "/tmp/example").mkdir()  # Caffe's layers and NNTrainer's INI name this folder.
    with contextlib.chdir(folder):
        _record(sys.argv[1])
    shutil.rmtree(folder)
