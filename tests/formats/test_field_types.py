"""Every type of field in every format: it comes back as it went in, or is refused by name."""

import json
import os
import subprocess
import sys

import cv2
import numpy as np
import pytest
from support import make_set, manifest, needs_module

import convert
from convert import ConvertError, Job, fields, formats
from convert.catalog import FORMATS
from convert.dataset.records import open_records
from convert.fields import Rect

SIDE, COUNT = 16, 4
BOX = {"label_column": "class", "box_columns": ("a", "b", "c", "d"), "box_format": "xywh"}
# For each type: the cells of row n, the options that read them, and what its record must hold.
CASES = {
    "image": (lambda n: {}, {}, lambda n, found: found.label is None),
    "class": (
        lambda n: {"class": "xy"[n % 2]},
        {"label_column": "class"},
        lambda n, found: (found.label, found.class_name) == (n % 2, "xy"[n % 2]),
    ),
    "vector": (
        lambda n: {"p": n / 4, "q": -n},
        {"label_column": ("p", "q")},
        lambda n, found: found.values == (n / 4, -n),
    ),
    "tags": (
        lambda n: {"tags": "x z" if n % 2 else "y"},
        {"label_column": "tags", "tags": " "},
        lambda n, found: found.values == ((1, 0, 1) if n % 2 else (0, 1, 0)),
    ),
    "boxes": (
        lambda n: {"class": "x", "a": n, "b": 2, "c": 4, "d": 8},
        BOX,
        lambda n, found: found.rects == (Rect("x", n, 2, 4, 8),),
    ),
}
for name, cells in {
    "str": ["a", None, "é", "7"],
    "int": [2**40, None, -1, 0],
    "float": [0.5, None, -2.0, 1e10],
    "bool": [True, None, False, True],
}.items():
    CASES[name] = (
        lambda n, cells=cells: {"class": n, "more": cells[n]},
        {"label_column": "class", "keep": "more"},
        lambda n, found, cells=cells: repr(found.cells) == repr({"more": cells[n]}),
    )


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return make_set(tmp_path_factory.mktemp("fields"), COUNT, "png", (SIDE, SIDE))


def test_every_type_has_a_case():
    assert CASES.keys() == fields.TYPES.keys()


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("type_name", CASES)
def test_a_field_comes_back_or_is_refused(images, tmp_path, type_name, to):
    if package := FORMATS[to].package:
        needs_module(package, f"pip install {package}")
    cells, options, is_right = CASES[type_name]
    rows = (json.dumps({"file_name": name, **cells(n)}) for n, name in enumerate(images.names))
    (listed := tmp_path / "list.jsonl").write_text("\n".join(rows) + "\n")
    job = Job(images.root, listed, tmp_path / "out", to=to, shuffle=False, workers=1, **options)
    if not formats.get(to).holds(field := fields.TYPES[type_name]()):
        with pytest.raises(ConvertError, match=f"Use --to {formats.that_hold(field)}"):
            convert.convert_imageset(job)
        assert not job.out.exists()
        return
    convert.convert_imageset(job)
    assert list(manifest(job.out)["schema"].values())[-1]["type"] == type_name
    records = open_records(job.out)
    assert [is_right(n, records.labels(n)) for n in range(len(records))] == [True] * COUNT


NEW_TYPE = """
from convert import fields
from convert.formats.parquet.codecs import CODECS

class Pair(fields.Image, name="pair"):
    parse = staticmethod(bytes)

CODECS[Pair] = CODECS[fields.Image]
"""
A_SOURCE_OF_IT = """
import dataclasses, sys
import convert
from convert.columns import ScalarsBuilder
from convert.settings import ImagePolicy
from convert.run import source
from new_type import Pair

def with_pairs(*arguments, load=source.load, **options):
    entries, root = load(*arguments, **options)
    names = ScalarsBuilder().extend(map(entries.name, reversed(range(len(entries))))).build()
    policy = ImagePolicy(resize=(8, 4), encoded=True, encode_type="png")
    pairs = dataclasses.replace(names, field=Pair(policy))
    return dataclasses.replace(entries, columns={"pair": pairs}), root

source.load = with_pairs
convert.convert_imageset(convert.Job(*sys.argv[1:], to="parquet", shuffle=False, workers=1))
"""


def test_a_new_type_is_one_class_and_one_line_in_a_format(images, tmp_path):
    """This one is a second image, with a policy of its own."""
    needs_module("pyarrow", "pip install pyarrow")
    import pyarrow.parquet as pq

    paths = images.root, images.list, tmp_path / "out"
    (tmp_path / "new_type.py").write_text(NEW_TYPE)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", A_SOURCE_OF_IT, *paths], env=environment, check=True)
    rows = pq.read_table(tmp_path / "out/data").to_pylist()
    for row, own, other in zip(rows, images.names, reversed(images.names), strict=True):
        assert row["image"]["bytes"] == (images.root / own).read_bytes()
        pair = cv2.imdecode(np.frombuffer(row["pair"]["bytes"], np.uint8), cv2.IMREAD_COLOR)
        assert np.array_equal(pair, cv2.resize(cv2.imread(str(images.root / other)), (8, 4)))
