"""Every type of field in every format: it comes back as it went in, or is refused by name."""

import json

import cv2
import numpy as np
import pytest
from support import make_set, manifest, needs_module, photo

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
    "list": [[0.5, 2.0], None, [], [1.0]],
    "struct": [{"a": ["é", None], "b": 1}, None, {"a": [], "b": None}, {"a": None, "b": 2}],
}.items():
    CASES[name] = (
        lambda n, cells=cells: {"class": n, "more": cells[n]},
        {"label_column": "class", "keep": "more"},
        lambda n, found, cells=cells: repr(found.cells) == repr({"more": cells[n]}),
    )
CASES["bytes"] = (
    lambda n: {"more": [b"\0\xff", None, b"", b"a"][n]},
    {"keep": "more"},
    lambda n, found: found.cells == {"more": [b"\0\xff", None, b"", b"a"][n]},
)
for name, options in {"mask": {"masks": "other"}, "pair": {"pair": {"pair": "other"}}}.items():
    CASES[name] = (
        lambda n: {"other": f"c0/{3 * (n % 2):05d}.png"},
        options,
        lambda n, found, name=name: np.array_equal(
            cv2.imdecode(np.frombuffer(found.cells[name], np.uint8), -1),
            photo(3 * (n % 2), SIDE, SIDE),
        ),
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
    rows = [{"file_name": name, **cells(n)} for n, name in enumerate(images.names)]
    if type_name == "bytes":
        needs_module("pyarrow", "pip install pyarrow")
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), listed := tmp_path / "list")
    else:
        (listed := tmp_path / "list.jsonl").write_text("\n".join(map(json.dumps, rows)) + "\n")
    job = Job(images.root, listed, tmp_path / "out", to=to, shuffle=False, workers=1, **options)
    if not formats.get(to).holds(fields.TYPES[type_name]()):
        with pytest.raises(ConvertError, match=r"no place for .*Use --to webdataset, parquet"):
            convert.convert_imageset(job)
        assert not job.out.exists()
        return
    convert.convert_imageset(job)
    assert list(manifest(job.out)["schema"].values())[-1]["type"] == type_name
    records = open_records(job.out)
    for n in range(COUNT):
        found = records.labels(n)
        assert is_right(n, found._replace(cells={**found.cells, **records.files_of(n)}))
