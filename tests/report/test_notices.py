"""What a run tells about its images adds up over the whole run."""

import logging

import numpy as np
import pytest
from samples import by_opencv
from support import all_records, pixels, write_list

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
    caplog.set_level(logging.INFO, "convert")
    files = {f"{name}.png": by_opencv(".png", DRAWING) for name in "bacdef"}
    options = {"shards": 3, "on_error": "stop", "encoded": True}
    with pytest.raises(ConvertError, match="empty"):
        convert.convert_imageset(job_for(tmp_path, files | {"f.png": b""}, **options))
    convert.convert_imageset(job_for(tmp_path, files, resume=True, **options))
    assert caplog.text.count("Encoded 6 images again (such as a.png)") == 1


@pytest.mark.parametrize("encoded", [False, True])
def test_a_drawing_shows_by_default_and_needs_no_warning(tmp_path, caplog, encoded):
    files = {"a.png": by_opencv(".png", DRAWING)}
    convert.convert_imageset(job_for(tmp_path, files, encoded=encoded))
    ((_, value),) = all_records(tmp_path / "out")
    assert np.array_equal(pixels(value)[..., 0], 255 - DRAWING[..., 3])
    assert "--background" not in caplog.text
