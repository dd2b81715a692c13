"""What --overwrite keeps of the dataset that it replaces."""

import json
import shutil
from dataclasses import replace

import cv2
import pytest
from seaweed import BUCKET
from seaweed import s3 as s3
from seaweed import s3_server as s3_server
from support import manifest, photo

import convert
from convert import ConvertError, Job
from convert.run import imageset

SHARES = {"train": 0.5, "val": 0.5}


def add(root, folder, numbers, first_name=None):
    """An image's number is also its first pixel, so that it is known without its name."""
    (root / folder).mkdir(parents=True, exist_ok=True)
    for at, number in enumerate(numbers):
        image = photo(number, 8, 8)
        image[0, 0] = number
        name = number if first_name is None else first_name + at
        cv2.imwrite(str(root / folder / f"{name}.png"), image)


@pytest.fixture
def job(tmp_path):
    add(tmp_path / "photos", "cat", range(12))
    add(tmp_path / "photos", "dog", range(12, 24))
    return Job(tmp_path / "photos", None, tmp_path / "out", split=SHARES, workers=1, overwrite=True)


def run(job, **changes):
    """Each image's split and label."""
    out = convert.convert_imageset(replace(job, **changes)).out
    return {
        round(float(image[0, 0, 0])): (split, label)
        for split in SHARES
        for image, label in convert.open_dataset(out, split=split)
    }


def splits(found, among=range(24)):
    return [found[number][0] for number in among]


def relabel(job):
    for number in range(8):
        (job.root / f"cat/{number}.png").rename(job.root / f"dog/{number}.png")


@pytest.mark.parametrize(
    ("options", "has_record"),
    [({}, True), ({}, False), ({"split_stable": False}, True), ({"to": "nntrainer"}, True)],
)
def test_images_keep_their_splits_and_classes_their_numbers(job, options, has_record):
    job = replace(job, **options)
    first = run(job)
    relabel(job)
    for folder, numbers in (("bee", range(30, 34)), ("ant", range(40, 44))):
        if not has_record:
            (job.out / "hashes.bin").unlink()
        add(job.root, folder, numbers)
        assert splits(found := run(job)) == splits(first)
    assert manifest(job.out)["classes"] == ["cat", "dog", "bee", "ant"]
    assert [found[number][1] for number in (11, 0, 30, 40)] == [0, 1, 2, 3]
    if job.split_stable is False:
        assert splits(found, found).count("val") == 16
    for overwrite in (False, True):
        again = convert.convert_imageset(replace(job, resume=True, overwrite=overwrite))
        assert again.resumed == 32


def test_a_resume_needs_the_old_dataset_no_more(job, monkeypatch):
    first = run(job)
    relabel(job)
    add(job.root, "ant", [30])

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(imageset, "finish", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run(job)
    shutil.rmtree(job.out)
    found = run(job, overwrite=False, resume=True)
    assert (splits(found), found[30][1]) == (splits(first), 2)


@pytest.mark.parametrize("has_record", [True, False])
def test_a_bucket_gives_what_a_folder_does(job, s3, tmp_path, has_record):
    url = f"s3://{BUCKET}/kept-{has_record}/out"
    job = replace(job, to="webdataset", scratch=tmp_path / "scratch")
    for out in (url, job.out):
        convert.convert_imageset(replace(job, out=out))
    if not has_record:
        s3.client.rm_file(f"{url}/hashes.bin")
    relabel(job)
    add(job.root, "ant", range(12, 24), first_name=100)
    for out in (url, job.out):
        convert.convert_imageset(replace(job, out=out))
    for name in ("manifest.json", "dropped.tsv", "hashes.bin"):
        assert s3.client.cat_file(f"{url}/{name}") == (job.out / name).read_bytes()


def test_a_class_that_has_gone_keeps_its_number_unless_classes_are_given(job, tmp_path):
    run(job)
    shutil.rmtree(job.root / "cat")
    assert run(job)[12][1] == 1
    (tmp_path / "classes.txt").write_text("dog\nemu\n")
    assert run(job, classes=tmp_path / "classes.txt")[12][1] == 0


def test_a_dataset_that_has_lost_a_store_is_made_again_as_it_was(job):
    first = run(job)
    relabel(job)
    shutil.rmtree(job.out / "val")
    assert splits(run(job)) == splits(first)


def test_boxes_keep_their_classes_numbers(job, tmp_path):
    def convert_boxes(*labels):
        place = {"x": 4, "y": 4, "width": 4, "height": 4}
        listed = [
            {"image": f"cat/{n}.png", "annotations": [{"label": label, "coordinates": place}]}
            for n, label in enumerate(labels)
        ]
        (path := tmp_path / "boxes.json").write_text(json.dumps(listed))
        convert.convert_imageset(replace(job, list_file=path, to="sframe", split=None))
        found = convert.open_dataset(job.out)
        by_name = sorted(zip(found.names, found.targets, strict=True))
        assert tuple(boxes[0]["label"] for _, boxes in by_name) == labels
        return found.classes

    assert convert_boxes("paw", "ear") == ("ear", "paw")
    assert convert_boxes("paw", "ear", "chin") == ("ear", "paw", "chin")


def test_another_seed_draws_the_splits_again(job, tmp_path):
    first = run(job)
    assert first != run(job, seed=1) == run(job, seed=1, out=tmp_path / "fresh")


@pytest.mark.parametrize("same_root", [False, True])
def test_another_source_inherits_nothing(job, tmp_path, same_root):
    run(job)
    shutil.rmtree(job.root)
    job = replace(job, root=job.root if same_root else tmp_path / "other")
    add(job.root, "ant", range(50, 62), first_name=0)
    add(job.root, "bee" if same_root else "dog", range(62, 74), first_name=12)
    assert run(job) == run(job, out=tmp_path / "fresh")


def test_files_of_one_name_are_told_apart_by_their_bytes_or_else_it_stops(job):
    for folder, first in (("emu", 30), ("fox", 50)):
        add(job.root, folder, range(first, first + 12), first_name=100)
    first = run(job)
    for old, new in (("emu", "gnu"), ("fox", "hen")):
        (job.root / old).rename(job.root / new)
    assert splits(run(job), first) == splits(first, first)
    for old, new in (("gnu", "emu"), ("hen", "fox")):
        (job.root / old).rename(job.root / new)
    (job.out / "hashes.bin").unlink()
    with pytest.raises(ConvertError, match=r"several images that have gone.*--seed 1"):
        run(job)
    assert len(run(job, seed=1)) == 48


def test_tags_keep_their_places_and_new_images_join_their_groups(job, tmp_path):
    def convert_table(rows):
        (table := tmp_path / "table.csv").write_text("\n".join(["image,tags,site", *rows]))
        options = {"tags": "|", "label_column": "tags", "group_column": "site"}
        convert.convert_imageset(replace(job, list_file=table, **options))
        sets = {split: convert.open_dataset(job.out, split=split) for split in SHARES}
        return {
            name: (split, tags.tolist())
            for split, own in sets.items()
            for name, tags in zip(own.names, own.targets, strict=True)
        }

    rows = [f"cat/{n}.png,{'fur|paw' if n else 'paw'},s{n // 2}" for n in range(12)]
    first, second = convert_table(rows), convert_table([*rows, "dog/12.png,bark,s0"])
    assert second.pop("dog/12.png") == (first["cat/0.png"][0], [0, 0, 1])
    assert second == {name: (split, [*tags, 0]) for name, (split, tags) in first.items()}
