"""Labels of datasets that other programs wrote, or whose classes are unusual."""

import io
import json
import tarfile

import cv2
import pytest
from support import needs_module, photo

from convert import ConvertError, Job, open_dataset
from convert.formats.tfrecord import example
from convert.run.source import load

JPEG = cv2.imencode(".jpg", photo(0))[1].tobytes()


def write_tar(path, *documents):
    """A WebDataset shard with one sample for each JSON document."""
    with tarfile.open(path, "w") as tar:
        for number, document in enumerate(documents):
            for ending, content in (("jpg", JPEG), ("json", json.dumps(document).encode())):
                member = tarfile.TarInfo(f"{number}.{ending}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return path


def entries_of(path):
    return load(Job(path, None, "out"))[0]


def test_classes_of_one_name_keep_their_numbers(tmp_path):
    needs_module("pyarrow", "pip install pyarrow")
    import pyarrow as pa
    import pyarrow.parquet as pq

    label = {"_type": "ClassLabel", "names": ["crane", "crane", "robin"]}
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": label}}})}
    table = pa.table({"image": [JPEG] * 3, "label": [0, 1, 2]}, metadata=metadata)
    pq.write_table(table, tmp_path / "birds.parquet")
    entries = entries_of(tmp_path / "birds.parquet")
    assert (entries.main_classes.tolist(), entries.classes) == (
        [0, 1, 2],
        ("crane", "crane (1)", "robin"),
    )


@pytest.mark.parametrize("labels", [(0, "cat"), ("cat", 7)])
def test_a_mix_of_numbers_and_names_is_refused(tmp_path, labels):
    shard = write_tar(tmp_path / "0.tar", *({"label": label} for label in labels))
    with pytest.raises(ConvertError, match=r"0\.tar has classes .* the label [07] comes without"):
        entries_of(shard)


@pytest.mark.parametrize("label", [2**31, -(2**31) - 1, 2**70])
def test_a_label_beyond_32_bits_is_refused(tmp_path, label):
    shard = write_tar(tmp_path / "0.tar", {"label": 0}, {"label": label})
    with pytest.raises(ConvertError, match=r"0\.tar: record 1: its label does not fit in 32 bits"):
        entries_of(shard)


def test_a_huge_label_does_not_get_a_class_for_each_number_below_it(tmp_path):
    shard = write_tar(tmp_path / "0.tar", {"label": 0, "class_name": "cat"}, {"label": 2_000_000})
    entries = entries_of(shard)
    assert entries.main_classes.tolist() == [0, 2_000_000]
    assert entries.classes == ()


def test_a_class_name_that_is_no_string_is_only_a_column(tmp_path):
    shard = write_tar(tmp_path / "0.tar", {"label": 1, "class_name": ["cat"]})
    assert entries_of(shard).classes == ()


WRONG_TYPES = {
    "image/filename": example.floats(0.5),
    "image/class/text": example.integers(3),
    "image/class/labels": example.strings(b"cat"),
    "image/object/class/text": example.integers(3),
    "image/object/bbox/ymin": example.strings(b"0"),
}


@pytest.mark.parametrize("feature", WRONG_TYPES)
def test_a_tfrecord_feature_of_the_wrong_type_is_named(tmp_path, feature):
    features = {"image/encoded": example.strings(JPEG)}
    if "object" in feature:
        edges = ("xmin", "ymin", "xmax", "ymax")
        features |= {f"image/object/bbox/{edge}": example.floats(0.5) for edge in edges}
        features["image/object/class/text"] = example.strings(b"cat")
    else:
        features["image/class/label"] = example.integers(1)
    record = example.framed(example.build(features | {feature: WRONG_TYPES[feature]}))
    (tmp_path / "a.tfrecord").write_bytes(b"".join(record))
    with pytest.raises(ConvertError, match=f"a.tfrecord: record 0: its feature '{feature}' holds"):
        open_dataset(tmp_path / "a.tfrecord")[0]


def test_shard_numbers_need_no_leading_zeros(tmp_path, caplog):
    for number in range(12):
        write_tar(tmp_path / f"part-{number}.tar", {"label": number})
    assert open_dataset(tmp_path).targets == list(range(12))
    (tmp_path / "part-10.tar").unlink()
    assert len(open_dataset(tmp_path)) == 11
    assert "lacks part-10.tar" in caplog.text
