"""Merging stores whose classes differ."""

import pytest
from support import manifest, records, write_list

import convert
from convert import ConvertError, Job
from convert.formats import manifest as manifests


def make(photos, out, labels, **options):
    listed = write_list(out.with_suffix(".txt"), photos.names[: len(labels)], labels)
    if isinstance(labels[0], str) and labels[0]:
        options["classes"] = out.with_suffix(".names")
        options["classes"].write_text("\n".join(sorted(set(labels))))
    convert.convert_imageset(Job(photos.root, listed, out, resize=4, workers=1, **options))
    return out


@pytest.mark.parametrize("encoded", [False, True])
def test_classes_are_joined_by_name(photos, tmp_path, encoded):
    first = make(photos, tmp_path / "a", ["cat", "dog"], encoded=encoded)
    second = make(photos, tmp_path / "b", ["dog", "emu"], encoded=encoded)
    convert.merge([first, second], tmp_path / "both")
    photos.names[2:4] = photos.names[:2]
    whole = make(photos, tmp_path / "whole", ["cat", "dog", "dog", "emu"], encoded=encoded)
    assert records(tmp_path / "both") == records(whole)
    for key in ("classes", "class_counts", "checksum"):
        assert manifest(tmp_path / "both")[key] == manifest(whole)[key]


def test_an_unlabelled_input_joins_no_class(photos, tmp_path):
    inputs = make(photos, tmp_path / "a", ["cat", "dog"]), make(photos, tmp_path / "b", [""])
    convert.merge(inputs, tmp_path / "both")
    merged = convert.open_dataset(tmp_path / "both")
    assert (merged.targets, merged.classes) == ([0, 1, -1], ("cat", "dog"))


def test_plain_numbers_cannot_join_classes_that_are_renumbered(photos, tmp_path):
    labels = {"a": ["cat", "dog"], "b": ["dog"], "c": [0, 1]}
    inputs = [make(photos, tmp_path / name, own) for name, own in labels.items()]
    with pytest.raises(ConvertError, match="c has labels without names"):
        convert.merge(inputs, tmp_path / "all")


def test_a_manifest_is_not_read_again_for_each_shard(photos, tmp_path, monkeypatch):
    shards = sorted(make(photos, tmp_path / "a", photos.labels, shards=12).glob("shard-*"))
    located, locate = [], manifests.locate
    monkeypatch.setattr(manifests, "locate", lambda path: located.append(path) or locate(path))
    convert.merge(shards, tmp_path / "all")
    assert records(tmp_path / "all") == records(*shards)
    assert len(located) < 5
