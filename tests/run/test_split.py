"""--split: which image goes where, and what a split dataset of Caffe stores looks like."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from listing import entries_of, plan_of, resolved
from support import Blob, cli, make_set, manifest, pixels, records

import convert
from convert import ConvertError, Job
from convert.columns import ScalarsBuilder
from convert.names import plain_name, plain_names
from convert.plan import name_hashes
from convert.run.selection import select
from convert.run.split_checks import advise, refuse_shared_names

SHARES = {"train": 0.7, "val": 0.2, "test": 0.1}


def plan(labels, names=None, per_shard=None, **options):
    entries = entries_of(names or range(len(labels)), labels)
    return plan_of(
        resolved(entries, **{"split": SHARES, "split_stable": False} | options), per_shard
    )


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


def test_exact_shares_leave_no_split_empty():
    assert list(map(len, plan([0, 0, 0]))) == [1, 1, 1]
    with pytest.raises(ConvertError, match="3 splits, too many for 2 images"):
        plan([0, 0])


def listed(names, labels=None, **columns):
    built = {role: ScalarsBuilder().extend(cells).build() for role, cells in columns.items()}
    return entries_of(names, labels or [0] * len(names), **built)


def placed(entries, **options):
    """Each chosen name's split, after the steps that come before a run."""
    if (chosen := select(Job("", "", "out", **options), entries)) is not None:
        entries = entries.take(chosen)
    conversion = resolved(entries, **options)
    advise(conversion.settings.sharding, shards := plan_of(conversion))
    return {entries.name(i).decode(): shard.split for shard in shards for i in shard.order}


@given(st.sets(st.integers(0, 599), max_size=200), st.integers(0, 2**32 - 1))
def test_a_stable_split_moves_no_image_when_others_change(removed, seed):
    stable = {"split": SHARES, "split_stable": True, "seed": seed}
    before = placed(listed(range(600)), **stable)
    names = [name for name in range(650, -1, -1) if name not in removed]
    after = placed(listed(names, [name % 2 for name in names]), shuffle=True, **stable)
    assert all(before.get(name, split) == split for name, split in after.items())


def test_a_stable_split_has_about_its_shares_and_follows_the_seed():
    found = placed(listed(range(5000)), split=SHARES, split_stable=True)
    for name, share in SHARES.items():
        assert list(found.values()).count(name) / 5000 == pytest.approx(share, abs=0.02)
    # No release may move these.
    assert [n for n in range(30) if found[str(n)] == "val"] == [4, 5, 6, 10, 15, 20, 26]
    assert found != placed(listed(range(5000)), split=SHARES, split_stable=True, seed=1)


@pytest.mark.parametrize("seed", range(5))
def test_an_empty_split_takes_the_image_nearest_to_it(seed):
    entries, shares = listed(range(8)), {"train": 0.999999, "val": 0.000001}
    found = placed(entries, split=shares, seed=seed)
    assert [n for n in found if found[n] == "val"] == [str(name_hashes(entries, seed).argmax())]
    assert sorted(placed(listed("abc"), split=SHARES, seed=seed).values()) == sorted(SHARES)


def test_groups_stay_together_and_do_not_move():
    def by_group(count):
        entries = listed(range(count), groups=[f"p{n % 40}" for n in range(count)])
        found = placed(entries, split=SHARES, group_column="patient")
        return {(int(name) % 40, split) for name, split in found.items()}

    assert len(by_group(400)) == 40
    assert by_group(400) == by_group(50)


def test_the_list_names_the_splits_and_training_comes_first():
    entries = listed("abcde", folds=["val", " train", "3", "train", "3.0"])
    sharding = resolved(entries, split_column="fold").settings.sharding
    assert list(sharding.split.items()) == [("train", 0.4), ("val", 0.2), ("fold3", 0.4)]
    assert placed(entries) == {"a": "val", "b": "train", "c": "fold3", "d": "train", "e": "fold3"}
    assert set(placed(listed(range(10), folds=["train"] * 10), split=SHARES).values()) == {*SHARES}


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"folds": ["val", "../up"]}, {}, r"list:2: b is in the split '\.\./up', which cannot"),
        ({"folds": ["val", None]}, {}, "list:2: b has no split"),
        ({"folds": ["val", "Val"]}, {}, "list:2: b is in the split Val, but an earlier"),
        ({"folds": ["val", "x"]}, {"split": SHARES}, "has only val, x"),
        ({}, {"split": {f"s{n}": 1 / 1001 for n in range(1001)}}, "limit of 1,000 splits"),
        ({"groups": ["p", " "]}, {"split": SHARES}, "list:2: b has no group"),
        ({"groups": ["p", None]}, {"split": SHARES}, "list:2: b has no group"),
        ({"groups": ["p", "p"]}, {"split": SHARES}, "too many for 1 group"),
    ],
)
def test_cells_that_make_no_splits_are_refused(columns, options, message):
    with pytest.raises(ConvertError, match=message):
        placed(listed("ab", **columns), **options)


def test_a_missing_class_is_warned_of(caplog):
    entries = listed("abc", [0, 1, 0], folds=["train", "train", "val"])
    placed(entries.with_classes(("cat", "dog")))
    assert caplog.messages == ["the split val has no image of 1 of the 2 classes: dog."]


@pytest.mark.parametrize(("column", "split"), [("folds", None), ("groups", {"a": 0.5, "b": 0.5})])
def test_a_column_may_not_put_a_name_in_two_splits(column, split):
    def check(names):
        entries = listed(names, **{column: ["a", "a", "b"]})
        refuse_shared_names(resolved(entries, split=split).settings.sharding, entries)

    check(["x", "./x", "y"])
    with pytest.raises(ConvertError, match=r"list:2: y is in the split ., and list:3 puts it in"):
        check(["x", "y", "./y"])


def test_subsets_are_seeded_nested_and_fall_in_every_split():
    entries = listed(range(1000), [0] * 900 + [1] * 95 + [2] * 5)
    few, more = (list(map(int, placed(entries, limit=limit))) for limit in (50, 200))
    assert (len(few), len(more)) == (50, 200)
    assert few == sorted(set(few) & set(more))
    assert few != list(map(int, placed(entries, limit=50, seed=1)))
    assert len(placed(entries, limit=2**63)) == len(placed(entries, max_per_class=2**63)) == 1000
    balanced = [int(name) for name in placed(entries, max_per_class=20)]
    assert np.bincount(entries.main_classes[balanced]).tolist() == [20, 20, 5]
    assert len(placed(entries, max_per_class=20, limit=30).keys() & map(str, balanced)) == 30
    stable = {"split": SHARES, "split_stable": True}
    assert placed(entries, limit=100, **stable).items() < placed(entries, **stable).items()
    with pytest.raises(ConvertError, match="--max-per-class needs classes"):
        placed(replace(entries, label=None), max_per_class=1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_excluded_names_are_left_out_however_the_file_was_saved(tmp_path, caplog, encoding):
    (path := tmp_path / "drop").write_bytes("é 1\r\n\r\n.\\d\\2 \r\ngone\r\n 3".encode(encoding))
    assert list(placed(listed(["é 1", "d/2", " 3", "3", "4"]), exclude=path)) == ["3", "4"]
    assert caplog.messages == [f"{path}:4: gone is not in list (1 such name in all)."]


SPELLINGS = ["./é/{}", "é//{}", "é/../é/{}", "/é/{}", "é\\{}", "e\u0301/{}", ".\\é/./{}"]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_spelling_of_a_name_decides_nothing(spelling, tmp_path):
    plain, other = ([form.format(n) for n in range(60)] for form in ("é/{}", spelling))
    (tmp_path / "plain").write_text("\n".join(plain[:9]))
    (tmp_path / "other").write_text("\n".join(other[:9]))
    for options in ({"split": SHARES, "split_stable": True}, {"limit": 9}, {"max_per_class": 9}):
        expected = {other[plain.index(n)]: s for n, s in placed(listed(plain), **options).items()}
        assert placed(listed(other), **options) == expected
    assert list(placed(listed(other), exclude=tmp_path / "plain")) == other[9:]
    assert list(placed(listed(plain), exclude=tmp_path / "other")) == plain[9:]
    both = placed(listed(plain + other), split=SHARES)
    assert [both[name] for name in plain] == [both[name] for name in other]


@given(st.lists(st.text("a./\\:\0e\u0301", max_size=6).map(str.encode), max_size=3))
def test_names_are_made_plain_alike_in_bulk(names):
    assert plain_names(names) == list(map(plain_name, names))


def test_an_excluded_name_may_begin_with_root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "drop").write_bytes(f"{tmp_path}/im/a\nim/b\n".encode() + b"\xe9")
    assert select(Job("im/", "", "out", exclude="drop"), listed("abéc")).tolist() == [3]


def test_groups_are_the_same_when_their_values_are():
    def splits(form):
        entries = listed(range(60), groups=[form.format(n) for n in range(60)])
        return placed(entries, split=SHARES, group_column="g")

    assert splits("{}") == splits("{}.0") == splits(" {}.00\u00a0") != splits("00{}")
    assert splits("é{}") == splits("e\u0301{}")


def test_each_tag_is_a_class_of_its_own(caplog):
    flags = np.array([[1, 0, 0]] * 40 + [[0, 1, 0]] * 40 + [[0, 1, 1]] * 10 + [[0, 0, 0]] * 10)
    entries = entries_of(range(100), flags)
    taken = flags[list(map(int, placed(entries, max_per_class=4)))]
    assert (taken.sum(axis=0).tolist(), len(taken)) == ([4, 4, 4], 12)
    for seed in range(5):
        found = placed(entries, split=SHARES, split_stable=False, seed=seed)
        val = [int(n) for n, s in found.items() if s == "val"]
        assert flags[val].sum(axis=0).tolist() == [8, 10, 2]
    folds = ScalarsBuilder().extend(["train", "val"] * 40 + ["train"] * 20).build()
    placed(replace(entries, folds=folds).with_classes("abc"))
    assert caplog.messages == ["the split val has no image of 1 of the 3 classes: c."]


def test_an_exclusion_of_nothing_or_of_everything(tmp_path):
    (path := tmp_path / "drop").write_text("")
    assert list(placed(listed("ab"), exclude=path)) == ["a", "b"]
    for content, message in (("a 0\n", "drop:1: a 0 is not in list, nor"), ("a\nb", "leaves none")):
        path.write_text(content)
        with pytest.raises(ConvertError, match=message):
            placed(listed("ab"), exclude=path)


def test_a_table_gives_the_groups_and_the_splits_of_a_run(tmp_path):
    images, table = make_set(tmp_path, 30, size=(8, 8)), tmp_path / "table.csv"
    rows = [
        f"{name},0,p{n // 3},{'val' if n < 4 else 'train'}" for n, name in enumerate(images.names)
    ]
    table.write_text("\n".join(["image,label,patient,fold", *rows]))

    def numbers(out, **options):
        result = convert.convert_imageset(Job(images.root, table, out, workers=1, **options))
        found = {
            split: [int(key[-9:-4]) for key, _ in records(out / split)] for split in result.splits
        }
        return found, result.resumed

    folds = {"train": list(range(4, 30)), "val": list(range(4))}
    assert numbers(tmp_path / "folds", split_column="fold") == (folds, 0)
    assert numbers(tmp_path / "folds", split_column="fold", resume=True) == (folds, 30)
    found, _ = numbers(tmp_path / "groups", split={"a": 0.5, "b": 0.5}, group_column="patient")
    assert sorted(n for own in found.values() for n in {n // 3 for n in own}) == list(range(10))
    table.write_text(table.read_text().replace("p0,val", "p0,train", 1))
    with pytest.raises(ConvertError, match="cannot resume"):
        numbers(tmp_path / "folds", split_column="fold", resume=True)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    images = make_set(folder, 30)
    words = "--split train=0.8,val=0.2 --nosplit-stable --shards 2 --shuffle --resize 8 --mean"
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
    convert.merge([out], tmp_path / "apart")
    for name in ("train", "val"):
        assert records(tmp_path / "apart" / name) == stored(out / name)
        convert.merge([out / name], tmp_path / name)
        assert records(tmp_path / name) == stored(out / name)
        assert (tmp_path / name / "mean.binaryproto").exists() == (name == "train")
    convert.merge([out / "train", out / "val"], tmp_path / "both")
    assert [int(key[:8]) for key, _ in records(tmp_path / "both")] == list(range(30))
