"""The examples of docs/samples.md run, and each SOURCE there finds the file that it shows."""

import re
import shlex

import numpy as np
import pytest
from support import TOP, cli, needs_module, photo
from whole import by_name, jpeg, mask, run, saved, write

PAGE = (TOP / "docs/samples.md").read_text()


def test_the_example_runs(tmp_path, monkeypatch):
    needs_module("pyarrow", "pip install pyarrow")
    contents = [jpeg(0), "A cat", saved(mask(0)), saved(photo(1, 40, 24))]
    names = re.findall(r"`(scenes/\S+)`", PAGE)
    monkeypatch.chdir(write(tmp_path, dict(zip(names, contents, strict=True))))
    (command,) = re.findall(r"(?m)^\$ convert (.*)", PAGE)
    cli(*shlex.split(command), cwd=tmp_path)
    (code,) = re.findall(r"(?s)```python\n(.*?)```", PAGE)
    exec(code, found := {})
    assert (found["image"].shape, found["mask"].shape) == ((256, 256, 3), (256, 256))
    assert found["caption"] == "A cat"


@pytest.mark.parametrize(("source", "file"), re.findall(r"`--masks (\S+)` \| `(\S+)`", PAGE))
def test_a_source_finds_its_file(tmp_path, source, file):
    root = write(tmp_path / "in", {"cat/a.jpg": jpeg(0), file: saved(mask(0))})
    out = run(root, None, tmp_path / "out", masks=source.strip("'"))
    assert np.array_equal(by_name(out, "mask")["cat/a.jpg"], mask(0))
