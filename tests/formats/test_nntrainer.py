"""NNTrainer's files, read back by its rule: float32 samples of one size, end to end."""

import configparser
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from listing import entries_of, plan_of, resolved
from support import cli, make_set, manifest, photo, write_list

from convert import ConvertError, Job, convert_imageset
from convert.dataset.training import open_dataset
from convert.formats import nntrainer
from convert.formats.manifest import locate
from convert.formats.nntrainer import NNTrainerReader
from convert.run.imageset import open_job
from convert.run.sample import Sample
from convert.run.space import check_file_sizes

SAMPLE = {"input_shape": [3, 2, 2], "label_lengths": [2]}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return make_set(tmp_path_factory.mktemp("set"), 30, "png", (32, 32))


def samples(path, floats):
    return np.fromfile(path, "<f4").reshape(-1, floats)


def planes(seed):
    return photo(seed, 32, 32).transpose(2, 0, 1)


def entries(labels, classes=()):
    return entries_of([f"{i}.png" for i in range(len(labels))], labels, classes, "list.txt")


UNLABELLED = entries_of(["0.png"], origin="list.txt")


def prepare(given, to="nntrainer", **options):
    kind = resolved(given, to=to, **options).settings.format
    kind.advise(given, is_shuffled=True)
    return kind


def test_the_default_is_rgb_from_0_to_255_and_a_one_hot_label(images, tmp_path):
    out = tmp_path / "out"
    cli("imageset", images.root, images.list, out, "--to", "nntrainer", "--noshuffle")
    stored = samples(out / "train.dat", 3072 + 3)
    assert np.array_equal(stored[:, :3072], [planes(i)[::-1].ravel() for i in range(30)])
    assert np.array_equal(stored[:, 3072:], np.eye(3)[images.labels])
    ini = configparser.ConfigParser()
    ini.read(out / "dataset.ini")
    assert {name: dict(ini[name]) for name in ini.sections()} == {
        "train_set": {"type": "file", "path": str(out / "train.dat")},
        "input": {"type": "input", "input_shape": "3:32:32"},
    }


def test_coarse_and_fine_labels_with_normalized_bgr_in_three_sets(images, tmp_path):
    lines = [f"{name} {i % 2 * 19} {99 - i}\n" for i, name in enumerate(images.names)]
    (tmp_path / "list").write_text("".join(lines))
    out, mean, std = tmp_path / "out", (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)
    job = Job(images.root, tmp_path / "list", out, to="nntrainer", workers=1, mean=tmp_path / "m")
    job = replace(job, multi_label=True, num_classes=(20, 100), channel_order="bgr", shuffle=True)
    job = replace(job, scale=1 / 255, pixel_mean=mean, pixel_std=std)
    result = convert_imageset(replace(job, split={"train": 0.6, "test": 0.2, "val": 0.2}))
    numbers = {}
    for name in ("train", "test", "val"):
        stored = samples(out / f"{name}.dat", 3072 + 20 + 100)
        numbers[name] = (99 - stored[:, 3092:].argmax(1)).tolist()
        _, content, (store,) = locate(out / f"{name}.dat")
        reader = NNTrainerReader(store.path, content)
        assert len(reader) == store.written == len(stored)
        for index, i in enumerate(numbers[name]):
            expected = ((photo(i, 32, 32) / 255 - mean) / std).transpose(2, 0, 1).ravel()
            np.testing.assert_allclose(stored[index, :3072], expected, atol=1e-6)
            assert np.flatnonzero(stored[index, 3072:]).tolist() == [i % 2 * 19, 20 + 99 - i]
            assert np.array_equal(reader.image(index).pixels, photo(i, 32, 32)[..., ::-1])
            assert reader.labels(index).values == (i % 2 * 19, 99 - i)
    assert sorted(i for own in numbers.values() for i in own) == list(range(30))
    assert result.channel_mean == pytest.approx(
        np.mean([planes(i) for i in numbers["train"]], (0, 2, 3))
    )
    assert f"[valid_set]\ntype = file\npath = {out}/val.dat" in (out / "dataset.ini").read_text()


def test_without_class_counts_several_labels_are_stored_as_they_are(images, tmp_path):
    (tmp_path / "list").write_text(f"{images.names[0]} 0.5 -2\nx.png 1 1\n{images.names[1]} 3 0\n")
    job = Job(images.root, tmp_path / "list", tmp_path / "out", to="nntrainer", workers=1)
    convert_imageset(replace(job, multi_label=True, shuffle=False, gray=True, resize=(3, 2)))
    assert samples(tmp_path / "out/train.dat", 8)[:, 6:].tolist() == [[0.5, -2], [3, 0]]
    sample = manifest(tmp_path / "out")["sample"]
    assert (sample["input_shape"], sample["label_lengths"]) == ([1, 2, 3], [2])


def test_mixed_shapes_stop_the_run(photos, tmp_path):
    with pytest.raises(ConvertError, match="Add --resize"):
        convert_imageset(Job(photos.root, photos.list, tmp_path / "o", to="nntrainer", workers=1))
    assert not (tmp_path / "o").exists()


def test_the_number_of_classes_comes_from_the_names_or_the_largest_label():
    assert prepare(entries([0, 4])).num_classes == (5,)
    assert prepare(entries([0, 1], classes=tuple("abc"))).num_classes == (3,)
    assert prepare(entries([0, 1]), num_classes=(10,)).num_classes == (10,)
    assert prepare(UNLABELLED).num_classes is None


@pytest.mark.parametrize(
    ("given", "counts", "message"),
    [
        (entries([0, 10]), (10,), "list.txt:2: 1.png: the label 10 is not a class from 0 to 9"),
        (entries([3, -1]), None, "list.txt:2: 1.png: the label -1 is not a class from 0 to 3"),
        (entries([2**31 - 1]), None, "list.txt:1: 0.png: the label 2147483647 is not a class"),
        (entries([[1, 99], [1, 100]]), (20, 100), "list.txt:2: .* 100 is not a class"),
        (entries([[1.5, 2]]), (20, 100), "list.txt:1: .* 1.5 is not a class"),
        (entries([[1, 2]]), (20,), "has 1 count, but list.txt gives each image 2 labels"),
        (UNLABELLED, (20,), "each image 0 labels. Drop --num-classes"),
    ],
)
def test_labels_that_do_not_fit_are_refused_with_their_line(given, counts, message):
    with pytest.raises(ConvertError, match=message):
        prepare(given, num_classes=counts)


def test_labels_that_may_not_be_what_was_meant_get_a_warning(caplog):
    prepare(entries([[0, 1, 1]]))
    assert not caplog.text
    prepare(entries([[19, 99]]))
    assert "add --num-classes" in caplog.text


@pytest.mark.parametrize("to", ["nntrainer", "lmdb", "tfrecord"])
def test_whole_labels_are_never_rounded(to):
    prepare(entries([[2**24, 2**30, 0.1, 123456789.5]]), to=to)
    with pytest.raises(ConvertError, match=r"txt:2: .* 16777217 would become 16777216"):
        prepare(entries([[0, 1], [1, 2**24 + 1]]), to=to)


def test_a_file_must_stay_under_4_gib(images, tmp_path):
    def check(count, **options):
        write_list(tmp_path / "list", images.names[:1] * count, [364] * count)
        job = Job(images.root, tmp_path / "list", tmp_path / "out", to="nntrainer", **options)
        check_file_sizes(Sample(conversion := open_job(job)[0]), plan_of(conversion))
        return job

    job = check(5451, resize=256)
    with pytest.raises(ConvertError, match=r"train.dat would .* --resize, or --limit 5451\."):
        check(5452, resize=256)
    with pytest.raises(ConvertError, match="4 GiB"):
        convert_imageset(job)
    assert not list(tmp_path.glob("out*"))
    check(5452, resize=255)
    check(5452, resize=256, limit=5451)
    with pytest.raises(ConvertError, match="4 GiB"):  # Its own size is 32x32.
        check(1000, num_classes=(1_073_720 + 5,), workers=1)


def test_a_scale_that_overflows_is_refused():
    with pytest.raises(ConvertError, match="more than a float32 holds"):
        prepare(entries([0]), scale=1e38)


def test_sets_with_other_names_take_the_free_sections():
    files = [Path("/a;b", f"{name}.dat") for name in ("fit", "test", "tune", "spare")]
    text = nntrainer.ini(SAMPLE, files).decode()
    for section, name in (("train", "fit"), ("test", "test"), ("valid", "tune")):
        assert f'[{section}_set]\ntype = file\npath = "/a;b/{name}.dat"\n' in text
    assert "none is left for spare.dat" in text


@pytest.mark.parametrize("folder", [*(f"a{sign}b" for sign in ' \t\n[]=|"\\'), "long/" * 200])
def test_a_path_that_nntrainer_would_misread_gives_way_to_the_bare_name(folder, caplog):
    text = nntrainer.ini(SAMPLE, [Path("/", folder, "train.dat")]).decode()
    assert "[train_set]\ntype = file\npath = train.dat\n" in text
    assert "train from that folder" in caplog.text


@pytest.mark.parametrize("folder", ["é猫", "it's,a:b", "long/" * 190])
def test_other_paths_stay_whole(folder, caplog):
    path = Path("/", folder, "train.dat")
    assert f"path = {path}\n" in nntrainer.ini(SAMPLE, [path]).decode()
    assert not caplog.text


def test_a_missing_or_cut_file_is_named(images, tmp_path):
    convert_imageset(Job(images.root, images.list, tmp_path / "out", to="nntrainer", workers=1))
    os.truncate(tmp_path / "out/train.dat", 100)
    with pytest.raises(ConvertError, match=r"train\.dat: it is truncated, 100 bytes into a sample"):
        open_dataset(tmp_path / "out")
    (tmp_path / "out/train.dat").unlink()
    with pytest.raises(ConvertError, match=r"train\.dat is missing"):
        open_dataset(tmp_path / "out")
