"""Reading frames that real Turi Create saved, and frames that are damaged."""

import contextlib
import pickle
import random
import re
import shutil
import struct
from datetime import datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from turi import in_turi

from convert.errors import ConvertError
from convert.fields import Rect
from convert.formats.sframe import blocks
from convert.formats.sframe.blocks import TYPED, TuriImage, Type, unpack
from convert.formats.sframe.reader import SFrameReader

SAVE = """
    import array, datetime, random
    def GMT(hours):
        return datetime.timezone(datetime.timedelta(hours=hours))
    random.seed(1)
    n = 700
    def column(make, gaps=False):
        return [None if gaps and i % 7 == 3 else make(i) for i in range(n)]
    def image(i):
        data = bytes(random.choices(range(4), k=60))
        return tc.Image(_image_data=data, _width=5, _height=4, _channels=3, _format_enum=2,
                        _image_data_size=60, _version=0)
    columns = {"bits%d" % b: column(lambda i: random.getrandbits(b)) for b in (1, 2, 3, 7, 13, 30)}
    columns.update({
        "same": column(lambda i: 7),
        "rising": column(lambda i: 3 * i + i % 2),
        "wandering": column(lambda i: 10**6 + 50 * i + random.randint(-60, 60)),
        "extremes": column(lambda i: random.choice([-2**63, 2**63 - 1, 0, -1]), True),
        "whole floats": column(float),
        "floats": column(lambda i: random.gauss(0, 1e9), True),
        "few = words; [#é]": column(lambda i: random.choice(["x", "é", ""]), True),
        "words": column(lambda i: "name %d" % i * (i % 4)),
        "arrays": column(lambda i: array.array("d", [i / 3] * (i % 4)), True),
        "whole arrays": column(lambda i: array.array("d", [i, 1])),
        "lists": column(lambda i: [i, "a", None, {"b": [1.5, "c"]}][: i % 5] or ["d"], True),
        "dicts": column(lambda i: {"a": i, "b": {"c": "d"}}, True),
        "times": column(lambda i: datetime.datetime(
            1950 + i % 90, 1, 2, 3, 4, 5, i, [None, GMT(2), GMT(-3.5), GMT(0)][i % 4]), True),
        "ndarrays": column(lambda i: (np.arange(6.0).reshape(2, 3) + i / 2).T, True),
        "images": column(image, True),
    })
    frame = tc.SFrame(columns)
    frame["nothing"] = tc.SArray([None] * n, int)
    frame.save("all")
    frame.head(0).save("empty")
    frame[["words", "rising", "images", "lists"]].head(60).save("small")
    frame["same"].save("one array")
    def plain(value):
        if isinstance(value, tc.Image):
            return value.pixel_data.tolist()
        if isinstance(value, datetime.datetime):
            return value.isoformat()
        return value.tolist() if hasattr(value, "tolist") else value
    for name, kind in zip(frame.column_names(), frame.column_types()):
        result[name] = kind.__name__.upper(), [plain(value) for value in frame[name]]
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("turi")
    return folder, in_turi(SAVE, folder)


def plain(value):
    if isinstance(value, TuriImage):
        return np.frombuffer(value.data, np.uint8).reshape(value[:3]).tolist()
    if isinstance(value, datetime):
        return value.isoformat()
    return value.tolist() if isinstance(value, np.ndarray) else value


def read_all(folder):
    frame = SFrameReader(folder)
    return [[frame.value(name, row) for row in range(len(frame))] for name in frame.columns]


def test_every_value_is_what_turi_reads(saved):
    folder, expected = saved
    frame = pickle.loads(pickle.dumps(SFrameReader(folder / "all")))
    types = [(name, kind.name) for name, kind in frame.columns.items()]
    assert types == [(name, kind) for name, (kind, _) in expected.items()]
    rows = random.Random(0).sample(range(len(frame)), 700)
    for name, (_, values) in expected.items():
        assert [plain(frame.value(name, row)) for row in rows] == [values[r] for r in rows], name


def test_a_frame_without_rows_keeps_its_types(saved):
    frame = SFrameReader(saved[0] / "empty")
    assert (len(frame), frame.columns["images"]) == (0, Type.IMAGE)


def test_other_turi_files_are_named_for_what_they_are(saved):
    with pytest.raises(ConvertError, match="holds a Turi 'sarray', not an SFrame"):
        SFrameReader(saved[0] / "one array")


@pytest.mark.parametrize("pattern", ["dir_archive.ini", "*.frame_idx", "*.sidx"])
def test_a_newer_version_is_refused(saved, tmp_path, pattern):
    folder = shutil.copytree(saved[0] / "small", tmp_path / "frame")
    (path,) = folder.glob(pattern)
    path.write_text(re.sub(r"(version\W+)[0-9]", r"\g<1>7", path.read_text()))
    with pytest.raises(ConvertError, match=f"{path.name} has version 7"):
        SFrameReader(folder)


@pytest.mark.parametrize("pattern", ["*.0000", "*.sidx", "*.frame_idx", "dir_archive.ini"])
@pytest.mark.parametrize("kept", [None, 0, 0.5])
def test_a_missing_or_cut_file_is_named(saved, tmp_path, pattern, kept):
    folder = shutil.copytree(saved[0] / "small", tmp_path / "frame")
    (path,) = folder.glob(pattern)
    data = path.read_bytes()
    path.unlink()
    if kept is not None:
        path.write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(ConvertError, match=path.name):
        read_all(folder)


def test_any_damaged_byte_gives_values_or_a_clear_error(saved, tmp_path):
    folder = shutil.copytree(saved[0] / "small", tmp_path / "frame")
    chance, refused = random.Random(0), 0
    for path in sorted(folder.glob("*[!n]")):
        data = path.read_bytes()
        places = [at for at in range(len(data)) if any(data[max(at - 7, 0) : at + 1])]
        for at in chance.choices(places, k=100) + places[-100:]:
            path.write_bytes(data[:at] + chance.randbytes(1) + data[at + 1 :])
            try:
                read_all(folder)
            except ConvertError:
                refused += 1
        path.write_bytes(data)
    assert refused > 100


@given(st.integers(0, 9), st.binary(max_size=80), st.integers(0, 300), st.sampled_from([2, 6, 10]))
def test_any_bytes_raise_nothing_but_the_error_that_readers_catch(kind, payload, count, flags):
    with contextlib.suppress(ValueError):
        unpack(bytes([1 + count % 2, kind]) + payload, count, flags)


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=300), st.data())
def test_a_block_gives_its_values_and_any_start_of_it_is_refused(numbers, draws):
    words = [str(number) for number in numbers]
    for block, values in (
        (blocks.of_integers(numbers), numbers),
        (blocks.of_strings([w.encode() for w in words]), words),
    ):
        assert unpack(block, len(values), TYPED) == values
        with pytest.raises(ValueError, match="ends in the middle"):
            unpack(block[: draws.draw(st.integers(0, len(block) - 1))], len(values), TYPED)


def test_a_block_with_another_count_than_the_footers_is_refused():
    with pytest.raises(ValueError, match="has 0 values instead of 3"):
        unpack(b"\0", 3, TYPED)


def test_blocks_are_the_documented_bytes():
    assert blocks.of_strings(["é".encode()]).hex(" ", -5).startswith("0102001c00 0200")
    assert unpack(bytes.fromhex("010012a10f13dcdcdc"), 5, TYPED) == [1000, 990, 1100, 1210, 1320]
    assert blocks.image_head((1, 1, 2), 2, 2) == b"\1\x08\0" + struct.pack("<5Q", 1, 2, 1, 2, 2)


@given(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=9), st.integers(1, 40))
def test_integers_come_back(values, times):
    values = values * times
    assert unpack(blocks.of_integers(values), len(values), TYPED) == values


@given(st.lists(st.text(), max_size=9), st.integers(1, 40))
def test_strings_come_back(values, times):
    values = values * times
    assert (
        unpack(blocks.of_strings([value.encode() for value in values]), len(values), TYPED)
        == values
    )


@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=9), st.integers(1, 200))
def test_arrays_come_back(row, times):
    assert list(map(list, unpack(blocks.of_arrays([row] * times), times, TYPED))) == [row] * times


@given(st.lists(st.builds(Rect, st.text(), *[st.integers(0, 5000)] * 4, st.just(())), max_size=5))
def test_boxes_come_back_by_their_centres(rects):
    (boxes,) = unpack(blocks.of_boxes(rects), 1, TYPED)
    for box, (label, left, top, width, height, _) in zip(boxes, rects, strict=True):
        place = {"x": left + width / 2, "y": top + height / 2, "width": width, "height": height}
        assert box == {"label": label, "type": "rectangle", "coordinates": place}
