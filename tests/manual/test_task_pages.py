"""The examples of docs/transform.md and docs/growing.md run."""

import re
import shlex

import numpy as np
from support import TOP, cli, manifest, needs_module
from whole import by_name, jpeg, saved, write


def test_the_function_runs(tmp_path, monkeypatch, capsys):
    needs_module("pyarrow", "pip install pyarrow")
    files = {
        "a.jpg": jpeg(0),
        "b.png": saved(np.zeros((8, 8), np.uint8)),
        "a.txt": "A Cat",
        "b.txt": "B",
    }
    monkeypatch.chdir(write(tmp_path / "photos", files).parent)
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (TOP / "docs/transform.md").read_text())
    exec(code, {"__name__": "__main__"})
    assert capsys.readouterr().out == "1\n"
    assert by_name("out", "caption") == {"a.jpg": "a cat"}


def test_the_dataset_grows(tmp_path):
    commands = re.findall(r"(?m)^\$ convert (.*)", (TOP / "docs/growing.md").read_text())
    for count, command in zip((4, 6), commands, strict=True):
        write(tmp_path / "photos", {f"cat/{n}.jpg": jpeg(n) for n in range(count)})
        cli(*shlex.split(command), cwd=tmp_path)
        assert manifest(tmp_path / "out")["written"] == count
