"""Sources with formats, devices, shards and resume: each works, or is refused before any work.

By default, enough of them run for every pair of choices to meet. CONVERT_TESTS_ALL_COMBINATIONS=1
runs them all.
"""

import dataclasses
import itertools
import json
import os
import shutil
import subprocess

import pytest
from samples import dali_device
from support import FOR_BOXES, difference, make_set, needs_leveldb, needs_module

import convert
from convert import ConvertError, Job
from convert.catalog import FORMATS
from convert.run import imageset

CHOICES = [
    [
        "list",
        "table",
        "folder",
        "tar",
        "zip-folder",
        "boxes",
        "dataset",
        "webdataset-in",
        "parquet-in",
    ],
    list(FORMATS),
    ["cpu", "dali-cpu"],
    ["one", "shards", "split"],
    ["unbroken", "resumed"],
]
LAYOUTS = {"one": {}, "shards": {"shards": 2}, "split": {"split": {"train": 0.5, "val": 0.5}}}


def combinations():
    everything = list(itertools.product(*CHOICES))
    if os.environ.get("CONVERT_TESTS_ALL_COMBINATIONS"):
        return everything

    def pairs(combination):
        """A refused one proves nothing of its other choices."""
        return set(itertools.combinations(combination, 2)) if not refusal(*combination) else set()

    chosen = list({refusal(*c): c for c in everything if refusal(*c)}.values())
    unmet = set().union(*map(pairs, everything))
    while unmet:
        chosen.append(max(everything, key=lambda combination: len(pairs(combination) & unmet)))
        unmet -= pairs(chosen[-1])
    return chosen


def refusal(source, to, device, layout, history):
    if (to, layout) == ("nntrainer", "shards"):
        return "cannot have shards"
    return "Use --to .*sframe" if source == "boxes" and to not in FOR_BOXES else None


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    images = make_set(folder, 48)
    rows = [f"{name};c{label}\r\n" for name, label in zip(images.names, images.labels, strict=True)]
    (folder / "table.csv").write_text("file;class\r\n" + "".join(rows))
    box = {"label": "thing", "coordinates": {"x": 15, "y": 15, "width": 10, "height": 10}}
    boxes = [{"image": name, "annotations": [box]} for name in images.names]
    (folder / "boxes.json").write_text(json.dumps(boxes))
    subprocess.run(["tar", "-cf", folder / "a.tar", "-C", images.root, "."], check=True)
    shutil.make_archive(folder / "a", "zip", images.root)
    convert.convert_imageset(Job(images.root, images.list, folder / "whole", workers=1))
    convert.convert_imageset(Job(images.root, images.list, folder / "small", resize=12, workers=1))
    needs_module("pyarrow", "pip install pyarrow")
    for to in ("webdataset", "parquet"):
        convert.convert_imageset(Job(images.root, images.list, folder / to, to=to, workers=1))
    return {
        "webdataset-in": (folder / "webdataset", None),
        "parquet-in": (folder / "parquet", None),
        "list": (images.root, images.list),
        "table": (images.root, folder / "table.csv"),
        "folder": (images.root, None),
        "tar": (folder / "a.tar", images.list),
        "zip-folder": (folder / "a.zip", None),
        "boxes": (images.root, folder / "boxes.json"),
        "dataset": (folder / "whole", None),
        "expected": list(convert.open_dataset(folder / "small")),
    }


@pytest.mark.exhaustive(after=16)
@pytest.mark.parametrize("combination", combinations(), ids="-".join)
def test_combination(sources, tmp_path, monkeypatch, combination):
    source, to, device, layout, history = combination
    if to == "leveldb":
        needs_leveldb()
    if device != "cpu":
        dali_device(device)
    fields = {"to": to, "device": device, "resize": 12, **LAYOUTS[layout]}
    fields |= {"fit": "squash", "resample": "linear"}  # The same pixels in every format.
    fields |= {"encode_type": "png"} if not FORMATS[to].holds_pixels else {"encoded": False}
    arguments = (*sources[source], tmp_path / "out")
    if reason := refusal(*combination):
        with pytest.raises(ConvertError, match=reason):
            convert.convert_imageset(Job(*arguments, **fields))
        assert not os.listdir(tmp_path)
        return
    job = Job(*arguments, **fields, shuffle=True, workers=1, checkpoint_seconds=1e-6)
    if history == "resumed":
        with monkeypatch.context() as patch, pytest.raises(ConvertError, match="outage"):  # noqa: PT012
            patch.setattr(
                imageset.RunTotals, "admit", failing_after_a_batch(imageset.RunTotals.admit)
            )
            convert.convert_imageset(job)
    result = convert.convert_imageset(dataclasses.replace(job, resume=True))
    goes_on = history == "resumed" and to != "parquet"  # It has no checkpoints inside a shard.
    assert (result.written, 0 < result.resumed < 48) == (48, goes_on)
    parts = (convert.open_dataset(tmp_path / "out", split=name) for name in job.split or [None])
    found = list(itertools.chain.from_iterable(parts))
    for pixels, label in sources["expected"]:
        (twin,) = [own for image, own in found if difference(image, pixels).max() <= 1]
        assert source == "boxes" or twin == label


def failing_after_a_batch(admit):
    """Real kills have their own tests. This stops a run of 48 images at a known point."""

    def failing(totals, *arguments):
        if totals.stats.written:
            raise ConvertError("an outage")
        admit(totals, *arguments)

    return failing
