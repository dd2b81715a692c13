"""Warnings about images add up over a whole run, and their advice works."""

import numpy as np
import pytest
from samples import by_opencv, turned
from support import all_records, photo, pixels, write_list

import convert
from convert.errors import ConvertError

DRAWING = np.zeros((8, 8, 4), np.uint8)
DRAWING[2:6, 2:6, 3] = 255


def job_for(folder, files, **options):
    for name, data in files.items():
        (folder / name).write_bytes(data)
    listed = write_list(folder / "list.txt", list(files), [0] * len(files))
    return convert.Job(folder, listed, folder / "out", workers=1, device="cpu", **options)


def test_counts_and_examples_survive_a_resume_and_add_up_over_shards(tmp_path, caplog):
    files = {f"{name}.png": by_opencv(".png", DRAWING) for name in "bacdef"}
    options = {"shards": 3, "on_error": "stop"}
    with pytest.raises(ConvertError, match="empty"):
        convert.convert_imageset(job_for(tmp_path, files | {"f.png": b""}, **options))
    convert.convert_imageset(job_for(tmp_path, files, resume=True, **options))
    (warning,) = [message for message in caplog.messages if "transparency" in message]
    assert "6 images (such as a.png)" in warning
    assert "--background white" in warning


def test_the_advised_background_shows_the_drawing(tmp_path, caplog):
    convert.convert_imageset(
        job_for(tmp_path, {"a.png": by_opencv(".png", DRAWING)}, background="white")
    )
    ((_, value),) = all_records(tmp_path / "out")
    assert np.array_equal(pixels(value)[..., 0], 255 - DRAWING[..., 3])
    assert "transparency" not in caplog.text


def test_the_advice_for_sideways_photos_stores_them_upright(tmp_path, caplog):
    files = {"a.jpg": turned("JPEG", photo(0, 32, 24), 6)}
    convert.convert_imageset(job_for(tmp_path, files, encoded=True))
    assert "EXIF rotation of 1 image (a.jpg)" in caplog.text
    assert "--quality 95" in caplog.text
    caplog.clear()
    convert.convert_imageset(job_for(tmp_path, files, encoded=True, quality=95, overwrite=True))
    ((_, value),) = all_records(tmp_path / "out")
    assert pixels(value).shape == (32, 24, 3)
    assert "EXIF" not in caplog.text
