"""--split: which image goes where, and what a split dataset of Caffe stores looks like."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Blob, cli, make_set, manifest, pixels, records

import convert
from convert import ConvertError, Job
from convert.entries import Entries
from convert.plan import make_plan

SHARES = {"train": 0.7, "val": 0.2, "test": 0.1}


def plan(labels, names=None, per_shard=None, **options):
    packed = b"".join(b"%d\0" % name for name in names or range(len(labels)))
    entries = Entries.pack("list", packed, np.array(labels, np.int32), np.ones(len(labels), "u4"))
    return make_plan(Job("", "", "out", **{"split": SHARES} | options), entries, per_shard)


def members(shards):
    return [sorted(shard.order.tolist()) for shard in shards]


@given(st.lists(st.integers(1, 60), min_size=1, max_size=12), st.integers(0, 2**32 - 1))
def test_splits_are_disjoint_and_have_their_share_of_each_class(sizes, seed):
    sizes = np.array([10, *sizes])
    labels = np.random.RandomState(0).permutation(np.repeat(np.arange(len(sizes)) - 1, sizes))
    shards = plan(labels, seed=seed)
    assert sorted(i for own in members(shards) for i in own) == list(range(len(labels)))
    for shard, slack in zip(shards, (1, 2, 2), strict=True):
        assert abs(len(shard) - SHARES[shard.split] * len(labels)) <= 1
        counts = np.bincount(labels[shard.order] + 1, minlength=len(sizes))
        assert np.abs(counts - sizes * len(shard) / len(labels)).max() < slack


def test_the_seed_alone_decides_who_goes_where():
    labels = [0, 1] * 10
    assert members(plan(labels))[1:] == [[9, 12, 15, 18], [5, 8]]  # No release may move these.
    assert members(plan(labels, seed=1)) != members(plan(labels))
    assert members(plan(labels, shuffle=True, to="sframe")) == members(plan(labels))
    assert plan(labels)[0].order.tolist() == members(plan(labels))[0]
    assert plan(labels, shuffle=True)[0].order.tolist() != members(plan(labels))[0]


def test_an_image_that_is_listed_twice_stays_in_one_split():
    names = [*range(50), *range(25), *range(10)]
    groups = [{names[i] for i in own} for own in members(plan([0] * 85, names))]
    assert list(map(len, groups)) == [35, 10, 5]


def test_each_split_has_its_own_shards_and_numbers():
    def layout(**options):
        shards = plan([0] * 10, split={"a": 0.9, "b": 0.1}, **options)
        assert [shard.index for shard in shards] == list(range(len(shards)))
        return [(shard.path, shard.first_number, len(shard)) for shard in shards]

    last = ("b/shard-00000", 0, 1)
    assert layout() == [("a", 0, 9), ("b", 0, 1)]
    assert layout(shards=2) == [("a/shard-00000", 0, 4), ("a/shard-00001", 4, 5), last]
    assert layout(per_shard=6) == [("a/shard-00000", 0, 6), ("a/shard-00001", 6, 3), last]
    assert layout(shards=2, to="sframe") == [("a", 0, 4), ("a", 4, 5), ("b", 0, 1)]


def test_a_split_that_would_be_empty_is_refused():
    with pytest.raises(ConvertError, match=r"test=0\.1 would get none of the 3 images"):
        plan([0, 0, 0])


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    images = make_set(folder, 30)
    words = "--split train=0.8,val=0.2 --shards 2 --shuffle --resize 8 --workers 1 --mean"
    cli("imageset", images.root, images.list, folder / "out", *words.split(), folder / "mean")
    return folder / "out"


def stored(split):
    return records(*sorted(split.glob("shard-*")))


def test_keys_restart_and_the_manifest_counts_each_split(out):
    for name, count in (("train", 24), ("val", 6)):
        assert [int(key[:8]) for key, _ in stored(out / name)] == list(range(count))
        counts = {"written": count, "skipped": 0, "class_counts": dict.fromkeys("012", count // 3)}
        assert manifest(out)["splits"][name] == counts
        assert f"{out}/{name}/shard-00001" in (out / name / "data.prototxt").read_text()


def test_the_mean_is_of_the_first_split_alone(out):
    train = np.array([pixels(value) for _, value in stored(out / "train")])
    mean = Blob.FromString((out / "mean.binaryproto").read_bytes()).data
    np.testing.assert_allclose(mean, train.mean(0).transpose(2, 0, 1).ravel(), rtol=1e-6)
    assert manifest(out)["channel_std"] == pytest.approx(train.std((0, 1, 2)))


def test_merge_takes_one_split_and_mixes_them_only_when_told_to(out, tmp_path):
    with pytest.raises(ConvertError, match="has the splits train, val"):
        convert.merge([out], tmp_path / "refused")
    for name in ("train", "val"):
        convert.merge([out / name], tmp_path / name)
        assert records(tmp_path / name) == stored(out / name)
        assert (tmp_path / name / "mean.binaryproto").exists() == (name == "train")
    convert.merge([out / "train", out / "val"], tmp_path / "both")
    assert [int(key[:8]) for key, _ in records(tmp_path / "both")] == list(range(30))
