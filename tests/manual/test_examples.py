"""The manual's examples, flags, signatures and JSON fields are the interface, and they work."""

import inspect
import json
import re
import runpy
import shlex
import shutil
from functools import partial
from pathlib import Path

import cv2
import pytest
from click.testing import CliRunner
from support import TOP, needs_module, photo, write_list

import convert
from convert import Job
from convert.cli.command import given
from convert.cli.job_options import job_fields
from convert.cli.main import commands

PAGES = {path.name: path.read_text() for path in sorted(TOP.glob("docs/*.md"))}
TASKS = "training.md", "captions.md", "segmentation.md", "growing.md", "places2.md"
"""They have tests of their own."""
EXAMPLE = TOP / "pipelines/example/images"
NAMES = sorted(str(path.relative_to(EXAMPLE)) for path in EXAMPLE.glob("*/*"))
# The tests of clusters, GPUs, S3 and recipes run such commands, with all that they need.
NEEDS_MORE = re.compile(r"--cluster|--device gpu|s3://|^convert run (imagenet|places365)")
OTHER_PROGRAMS_FLAGS = {"--ignore-zeros", "--images", "--work", "--exhaustive", "--count"}
GFLAGS = {"--flagfile", "--undefok", "--fromenv", "--logtostderr"}


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", PAGES[page])


def examples():
    """Each is a list of commands that follow one another."""
    for page in PAGES:
        for block in blocks(page, "console" if page in TASKS else "sh"):
            lines = re.findall(r"(?m)^(?:\$ )?(convert .*)", block.replace("\\\n", ""))
            yield from [lines] if lines else []
        for line in re.findall(r"`(convert [a-z]+ [^`]*)`", PAGES[page]):
            is_whole = not re.search(r"\b[A-Z]{2,}\b", line) and line.split()[-1][0] != "-"
            yield from [[line]] if is_whole and page not in TASKS else []


def dataset(**options):
    return lambda path: convert.convert_imageset(Job(EXAMPLE, None, path, workers=1, **options))


def table(header, row):
    rows = [f"{name},{row.format(i=i, kind=Path(name).parent)}\n" for i, name in enumerate(NAMES)]
    return lambda path: path.write_text(f"{header}\n{''.join(rows)}")


def of_one_size(path):
    for seed, name in enumerate(NAMES):
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path / name), photo(seed, 32, 32))


def with_a_skip(path):
    listed = write_list(path.with_name("all.txt"), NAMES, range(len(NAMES)))
    damaged = shutil.copytree(EXAMPLE, path.with_name("damaged"))
    (damaged / NAMES[0]).write_text("no image")
    convert.convert_imageset(Job(damaged, listed, path, resize=256, workers=1))


def captioned(path):
    table("image,caption", "Shape {i}")(listed := path.with_name("captions.csv"))
    convert.convert_imageset(Job(EXAMPLE, listed, path, to="webdataset", keep="caption", workers=1))


def coco(path):
    images = [{"id": at, "file_name": name} for at, name in enumerate(NAMES)]
    boxes = [{"image_id": at, "category_id": 1, "bbox": [2, 2, 9, 9]} for at in range(len(NAMES))]
    categories = [{"id": 1, "name": "shape"}]
    path.write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))


def yolo(path):
    shutil.copytree(EXAMPLE / "circle", path / "images")
    (path / "labels").mkdir()
    for image in (path / "images").iterdir():
        (path / "labels" / f"{image.stem}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    (path / "data.yaml").write_text("names: [circle]\ntrain: images\n")


HALVES = {"train": 0.5, "val": 0.5}
# What the examples' names stand for.
INPUTS = {
    **dict.fromkeys(["images", "photos", "train", "val"], partial(shutil.copytree, EXAMPLE)),
    "cifar": of_one_size,
    "val_lmdb": dataset(),
    **dict.fromkeys(["first", "second"], dataset(to="webdataset", split=HALVES)),
    "train_lmdb": with_a_skip,
    "out": dataset(split=HALVES),
    "sets": dataset(split=HALVES),
    "hub_dataset": dataset(to="parquet", split=HALVES),
    "img2dataset_output": captioned,
    "images.tar": lambda path: shutil.make_archive("images", "tar", EXAMPLE),
    "train.txt": lambda path: write_list(path, NAMES * 4, [0, 1, 2] * 24),
    "list.txt": lambda path: write_list(path, NAMES, ["3 70"] * len(NAMES)),
    "drop.txt": lambda path: path.write_text(NAMES[0]),
    "labels.csv": table("image,label", "{kind}"),
    "train.csv": table("image_id,breed,age", "{kind},{i}"),
    "tags.csv": table("image,tags", "{kind} shape"),
    "scores.csv": table("image,age,score", "{i},0.5"),
    "metadata.csv": table("image,label,caption,id", "{kind},Shape {i},{i}"),
    "boxes.csv": table("image,x0,y0,x1,y1,class", "2,2,20,20,{kind}"),
    "instances.json": coco,
    "set": yolo,
}


def invoke(*words):
    result = CliRunner().invoke(commands, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("lines", sorted(examples()), ids=lambda lines: lines[0][8:70])
def test_an_example_works(lines, tmp_path, monkeypatch):
    if any(re.search("parquet|hub_dataset", line) for line in lines):
        needs_module("pyarrow", "pip install pyarrow")
    out = None
    for number, line in enumerate(lines):
        name, *words = shlex.split(line.replace("$SLURM_ARRAY_TASK_ID", "0"), comments=True)[1:]
        typed = given(commands.commands[name].make_context(name, list(words)))
        paths = typed.pop("paths", ())
        if NEEDS_MORE.search(line):
            if paths:
                Job(paths[0], paths[1] if paths[2:] else None, paths[-1], **job_fields(typed))
            continue
        named = {Path(word).parts[0] for word in words}
        goes_on = out in named and ("resume" in typed or out not in (words[-1], *paths[-1:]))
        if not goes_on:
            (tmp_path / str(number)).mkdir()
            monkeypatch.chdir(tmp_path / str(number))
        out = paths[-1] if paths else typed.get("out")
        for path in sorted((named - {out}) & INPUTS.keys()):
            if not Path(path).exists():
                INPUTS[path](Path(path))
        invoke(name, *words)
        if out and "only_shard" not in typed:
            assert convert.verify(out, workers=1).records > 0


def test_the_recipe_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (recipe,) = blocks("recipes.md", "toml")
    Path("birds.toml").write_text(recipe)
    Path("classes.txt").write_text("triangle\nsquare\ncircle\n")
    for name, maker in (("train", "train"), ("val", "val"), ("train.csv", "labels.csv")):
        INPUTS[maker](Path(name))
    invoke("run", "birds.toml", "--root", ".", "--out", "out")
    for split in ("train", "val"):
        assert convert.open_dataset(f"out/{split}").classes == ("triangle", "square", "circle")


def test_the_python_examples_work(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("images", "train.txt"):
        INPUTS[name](Path(name))
    exec("".join(blocks("python.md", "python")), {})
    seconds, result = capsys.readouterr().out.splitlines()
    assert (float(seconds) > 0, result.split()[0]) == (True, "72")


@pytest.mark.parametrize("page", sorted(PAGES.keys() - {"speed.md"}))  # That has the benchmarks'.
def test_every_flag_that_a_page_names_exists(page):
    options = [param for command in commands.commands.values() for param in command.params]
    known = {name for option in options for name in (*option.opts, *option.secondary_opts)}
    named = {flag.replace("_", "-") for flag in re.findall(r"(?<![\w-])--[a-z][\w-]*", PAGES[page])}
    assert named - known - {"--help"} - GFLAGS - OTHER_PROGRAMS_FLAGS == set()


def test_every_call_takes_the_arguments_that_it_is_shown_with():
    calls = re.findall(r"(?m)^\| `(\w+)\((.*?)\)`", PAGES["python.md"])
    assert len(calls) >= 6
    for name, arguments in calls:
        shown = inspect.signature(eval(f"lambda {arguments}: 0")).parameters.values()
        real = inspect.signature(getattr(convert, name)).parameters.values()
        described = [[(p.name, p.kind, p.default) for p in each] for each in (shown, real)]
        if arguments.endswith("**options"):
            described = [each[: len(shown) - 1] for each in described]
        assert sorted(described[0], key=str) == sorted(described[1], key=str)


def documented(heading):
    """The names in the first column of the table that has this heading."""
    rows = (
        PAGES["reference.md"].partition(f"\n| {heading} |")[2].partition("\n\n")[0].splitlines()[2:]
    )
    return {name for row in rows for name in re.findall(r"`(\w+)`", row.split(" | ")[0])}


def test_the_json_fields_are_those_that_are_described(tmp_path):
    out, report = tmp_path / "out", tmp_path / "report.json"
    invoke("imageset", "--resize=8", f"--report={report}", EXAMPLE, out)
    assert set(json.loads(report.read_text())) == documented("Field of `--report`")
    assert set(json.loads(invoke("inspect", "--json", out))) == documented(
        "Field of `inspect --json`"
    )
    assert set(json.loads(invoke("audit", "--json", out))) == documented("Field of `audit --json`")
    stored = json.loads((out / "manifest.json").read_text())
    manifest = PAGES["reference.md"].partition("## The manifest")[2].partition("## JSON")[0]
    assert {*stored, *stored["shards"][0]} <= set(re.findall(r"`(\w+)`", manifest))


def test_the_reference_has_todays_options():
    with_options = runpy.run_path(str(TOP / "tools/reference.py"))["with_options"]
    assert with_options(PAGES["reference.md"]) == PAGES["reference.md"], "run tools/reference.py"
