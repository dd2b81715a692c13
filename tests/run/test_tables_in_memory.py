"""LIST as a DataFrame, an Arrow table or a list of dicts."""

from pathlib import Path

import numpy as np
import pytest
from support import needs_module
from whole import jpeg, run, samples, write

import convert
from convert import ConvertError

CSV = "path,label,split,text,n\n0.jpg,ant,train,a,1\n1.jpg,bee,train,,2\n2.jpg,ant,val,c,3\n"
ROWS = [
    {"path": "0.jpg", "label": "ant", "split": "train", "text": "a", "n": 1},
    {"path": "1.jpg", "label": "bee", "split": "train", "text": None, "n": 2},
    {"path": "2.jpg", "label": "ant", "split": "val", "text": "c", "n": 3},
]
WITH_OBJECTS = [row | {"path": Path(row["path"]), "n": np.int64(row["n"])} for row in ROWS]


@pytest.fixture
def photos(tmp_path):
    return write(tmp_path / "in", {f"{n}.jpg": jpeg(n) for n in range(3)})


def table(kind):
    if kind in ("dicts", "objects"):
        return ROWS if kind == "dicts" else WITH_OBJECTS
    needs_module("pandas", "pip install pandas pyarrow")
    import pandas as pd
    import pyarrow as pa

    return {
        "arrow": pa.Table.from_pylist(ROWS),
        "frame": pd.DataFrame(WITH_OBJECTS, index=[7, 3, 5]).astype({"label": "category"}),
        "indexed": pd.DataFrame(ROWS).set_index("path"),
    }[kind]


@pytest.mark.parametrize("kind", ["dicts", "objects", "arrow", "frame", "indexed"])
def test_a_table_reads_as_its_file(photos, tmp_path, kind):
    saved = run(photos, write(tmp_path, {"t.csv": CSV}) / "t.csv", tmp_path / "a", keep="all")
    out = run(photos, table(kind), tmp_path / "b", keep="all")
    assert samples(out) == samples(saved)
    run(photos, table(kind), out, keep="all", resume=True)
    with pytest.raises(ConvertError, match="the list had 3 images"):
        run(photos, table(kind)[:2], out, keep="all", resume=True, split_column="split")


def test_the_audit_takes_one(photos):
    write(photos, {"2.jpg": jpeg(0)})
    assert len(convert.audit(photos, ROWS).drop) == 1


@pytest.mark.parametrize(
    ("rows", "said"), [(["0.jpg"], "LIST: row 1 is a str. Give a dict"), ([], "LIST.* no images")]
)
def test_other_lists_are_refused(photos, tmp_path, rows, said):
    with pytest.raises(ConvertError, match=said):
        run(photos, rows, tmp_path / "out")
