"""Each task's page, run as it stands, on the files that it starts with."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from frameworks import in_frameworks
from support import TOP, manifest, needs_module, peer
from whole import by_name, jpeg, mask, run, saved, write


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (TOP / "docs" / page).read_text())


def run_commands(page, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    script = "".join(blocks(page, "sh"))
    subprocess.run(["sh", "-ec", script], cwd=folder, env=os.environ | {"PATH": path}, check=True)


def classes(folder):
    shutil.copytree(TOP / "pipelines/example/images", folder / "photos")


def captioned(folder):
    for n, size in enumerate([(700, 400), (400, 700), (700, 400), (100, 100)]):
        write(folder, {f"photos/{n}.jpg": jpeg(n, *size), f"photos/{n}.txt": f"Photo {n}"})


def annotated(folder):
    for n in range(4):
        files = {f"scenes/images/{n}.jpg": jpeg(n), f"scenes/masks/{n}.png": saved(mask(n))}
        write(folder, files | {f"street/{n}.jpg": jpeg(n)})
    coco = {
        "images": [{"id": n, "file_name": f"{n}.jpg"} for n in range(4)],
        "annotations": [{"image_id": n, "category_id": 1, "bbox": [2, 3, 9, 5]} for n in range(4)],
        "categories": [{"id": 1, "name": "car"}],
    }
    write(folder, {"instances.json": json.dumps(coco)})


def test_the_pages_that_train(tmp_path):
    """In one interpreter, since the frameworks are slow to import."""
    needs_module("pyarrow", "pip install pyarrow")
    peer("frameworks")
    script = f"import os, sys; sys.path.insert(0, {str(TOP)!r})\n"
    for page, start, outcome in [
        ("training.md", classes, "losses"),
        (
            "captions.md",
            captioned,
            "[image.size, caption, len({i.size for i in images}), captions]",
        ),
        ("segmentation.md", annotated, "[loss.item(), list(masks.shape), corners]"),
    ]:
        start(folder := tmp_path / page)
        run_commands(page, folder)
        code = "".join(blocks(page, "python")) + f"outcome = {outcome}"
        script += f"os.chdir({str(folder)!r}); exec({code!r}, own := {{}})\n"
        script += f"result[{page!r}] = own['outcome']\n"
    losses, (size, caption, shapes, captions), (loss, shape, corners) = in_frameworks(
        script, tmp_path
    ).values()
    assert len(losses) >= 4
    assert all(0 < each < math.inf for each in (*losses, loss))
    assert (size, caption[:-1], shapes) == ([224, 224], "Photo ", 1)
    assert sorted(captions) in (["Photo 0", "Photo 2"], ["Photo 1"])
    assert (shape, corners) == ([4, 256, 256], [[32, 176, 176, 256]])


def test_the_dataset_grows(tmp_path):
    for count in 8, 11:
        write(tmp_path / "photos", {f"cat/{n}.jpg": jpeg(n) for n in range(count)})
        run_commands("growing.md", tmp_path)
        assert manifest(tmp_path / "weekly")["written"] == count


def test_caffe_trains_on_places(tmp_path):
    caffe, lines = peer("caffe") / "caffe", [f"/a/class{n % 2}/{n}.jpg {n % 2}" for n in range(8)]
    lists = {"places365_train_standard.txt": "\n".join(lines), "places365_val.txt": "v.jpg 1"}
    lists["categories_places365.txt"] = "/a/class0 0\n/a/class1 1"
    images = {f"data_256{line.split()[0]}": jpeg(n) for n, line in enumerate(lines)}
    write(tmp_path, images | lists | {"val_256/v.jpg": jpeg(9), "downloads/README": ""})
    for name, members in [
        ("train_256_places365standard", ["data_256"]),
        ("val_256", ["val_256"]),
        ("filelist_places365-standard", lists),
    ]:
        with tarfile.open(tmp_path / f"downloads/{name}.tar", "w") as archive:
            for member in members:
                archive.add(tmp_path / member, member)
    run_commands("places2.md", tmp_path)
    net = """
        layer { type: "InnerProduct" bottom: "data" top: "s" inner_product_param { num_output: 2 } }
        layer { type: "SoftmaxWithLoss" bottom: "s" bottom: "label" top: "loss" }
    """
    solver = 'net: "net" base_lr: 1e-9 lr_policy: "fixed" max_iter: 2 display: 1 solver_mode: CPU'
    write(tmp_path, {"net": "".join(blocks("places2.md", "protobuf")) + net, "solver": solver})
    command = caffe, "train", "--solver=solver"
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "Top shape: 4 3 227 227" in log
    assert re.search(r"Iteration 0.*loss = 0\.693", log)


def test_the_function_runs(tmp_path, monkeypatch, capsys):
    needs_module("pyarrow", "pip install pyarrow")
    blank = saved(np.zeros((8, 8), np.uint8))
    files = {"a.jpg": jpeg(0), "b.png": blank, "a.txt": "A Cat", "b.txt": "B"}
    monkeypatch.chdir(write(tmp_path / "photos", files).parent)
    exec(*blocks("transform.md", "python"), {"__name__": "__main__"})
    assert capsys.readouterr().out == "1\n"
    assert by_name("out", "caption") == {"a.jpg": "a cat"}


@pytest.mark.parametrize(
    ("source", "file"),
    re.findall(r"`--masks (\S+)` \| `(\S+)`", (TOP / "docs/sources.md").read_text()),
)
def test_a_source_finds_the_file_that_the_manual_shows(tmp_path, source, file):
    root = write(tmp_path / "in", {"cat/a.jpg": jpeg(0), file: saved(mask(0))})
    out = run(root, None, tmp_path / "out", masks=source.strip("'"))
    assert np.array_equal(by_name(out, "mask")["cat/a.jpg"], mask(0))
