"""All that is read back from OUT.partial or scratch is checked, and redone or refused by name."""

import json
import os
import random
import shutil
import signal
import tarfile

import pytest
from faults import (
    content,
    injecting,
    kill_before_checkpoint,
    kill_before_moving,
    kill_before_saving,
    saved,
    started,
    until,
)
from readback import flip
from support import TOP, cli, make_set, manifest, matrix, needs_leveldb, records, skipped_rows

import convert
from convert import ConvertError, Job
from convert.catalog import FORMATS


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    images = make_set(tmp_path_factory.mktemp("state"), 90)
    (images.root / images.names[3]).unlink()
    (images.root / images.names[50]).write_text("no image")
    return images


def job(images, out, to="lmdb", **options):
    if to == "leveldb":
        needs_leveldb()
    options = {"resize": 24, "workers": 1, "split": {"train": 0.6, "val": 0.4}, **options}
    return Job(images.root, images.list, out, to=to, mean=out / "mean", resume=True, **options)


def words(job):
    flags = [f"--to={job.to}", "--resize=24", "--split=train=0.6,val=0.4", f"--mean={job.mean}"]
    flags += [f"--read-order={job.read_order}", f"--multi-label={bool(job.multi_label)}"]
    often = ["--workers=1", "--checkpoint-seconds=0.000001"]
    return ["imageset", *flags, *often, job.root, job.list_file, job.out]


def killed(job, kill):
    """What the job leaves when `kill`, one of the prefixes of `faults`, ends it."""
    cli(*words(job), prefix=kill, status=-signal.SIGKILL)
    return job.out.with_suffix(".partial")


def within_shard(job, shard):
    """A kill after the shard's first checkpoint, if its format has one before the end."""
    return kill_before_checkpoint(job.out, shard, 2 if FORMATS[job.to].checkpoints else 1)


def with_one_shard_done(job):
    return killed(job, within_shard(job, 1))


def damage(path, chance):
    size, how = (
        path.stat().st_size,
        chance.choice(["remove", "cut", "flip", "flip", "zero", "grow"]),
    )
    if how == "remove" or not size:
        path.unlink()
    elif how == "flip":
        data = path.read_bytes()
        used = [at for at, byte in enumerate(data) if byte] or [0]
        flip(path, chance.choice(used), 1 << chance.randrange(8))
    else:
        data, at = path.read_bytes(), chance.randrange(size)
        endings = {"cut": b"", "zero": bytes(size - at), "grow": data[at:] + b"more"}
        path.write_bytes(data[:at] + endings[how])
    return how


@pytest.mark.exhaustive
@pytest.mark.parametrize("to", FORMATS)
def test_any_damage_at_any_moment_gives_the_same_result_or_a_refusal(images, tmp_path, to):
    chance, rounds = random.Random(to), int(os.environ.get("CONVERT_TESTS_ROUNDS", 4))
    refused = tried = 0
    for number in range(rounds):
        folder = tmp_path / str(number)
        options = {"read_order": chance.choice(["list", "disk"]), "multi_label": number % 2 == 1}
        convert.convert_imageset(job(images, folder / "unbroken", to, **options))
        expected, task = content(folder / "unbroken"), job(images, folder / "out", to, **options)
        last_files = ["out/skipped.tsv", "out/manifest.json", "finished"]
        kills = [
            within_shard(task, 0),
            within_shard(task, 1),
            kill_before_moving(task.out, 1, {f.name for f in (folder / "unbroken").rglob("*")}),
            kill_before_saving(task.out, chance.choice(last_files)),
        ]
        stopped = killed(task, kills[number % 4])
        kept = shutil.copytree(stopped, folder / "kept")
        files = sorted(path.relative_to(kept) for path in kept.rglob("*") if path.is_file())
        for name in chance.sample(files, min(6, len(files))):
            for made in (stopped, task.out):
                shutil.rmtree(made, ignore_errors=True)
            shutil.copytree(kept, stopped)
            how, tried = damage(stopped / name, chance), tried + 1
            try:
                convert.convert_imageset(task)
            except ConvertError as error:
                refused += 1
                assert str(stopped) in str(error), (name, how)  # noqa: PT017
                assert not task.out.exists()
            else:
                assert content(task.out) == expected, (name, how)
    assert refused < tried / 2


SHARDS = [(to, "00000") for to in FORMATS]
SHARDS += [(to, "00001") for to, info in FORMATS.items() if info.checkpoints]


@pytest.mark.parametrize(
    ("to", "shard", "how"),
    matrix(
        [(*shard, how) for shard in SHARDS for how in ("removed", "cut", "changed")],
        quick=[("lmdb", "00001", "changed"), ("tfrecord", "00000", "cut")],
    ),
)
def test_a_damaged_shard_is_converted_again(images, tmp_path, to, shard, how):
    made, task = images.list.parent / to, job(images, tmp_path / "out", to)
    if not made.exists():  # Once for all the cases of a format.
        convert.convert_imageset(job(images, made / "unbroken", to))
        with_one_shard_done(job(images, made / "out", to))
    work = shutil.copytree(made / "out.partial", tmp_path / "out.partial") / "work"
    files = (work / shard / "0/store").iterdir()
    path = max(files, key=lambda file: file.stat().st_size)
    if how == "removed":
        path.unlink()
    elif how == "cut":
        os.truncate(path, 1000)
    else:
        flip(path, 1000 if to != "lmdb" else path.read_bytes().index(b"\x08\x03\x10\x18") + 50)
    (warning,) = [w for w in convert.convert_imageset(task).warnings if "converted again" in w]
    assert f"{work}/{shard}" in warning
    assert content(task.out) == content(made / "unbroken")


@pytest.mark.exhaustive
def test_an_untouched_finished_shard_is_not_read(images, tmp_path):
    stopped = with_one_shard_done(task := job(images, tmp_path / "out", "nntrainer"))
    unreadable = injecting("read:error=EIO", path=stopped / "work/00000/0/store/train.dat")
    assert "resumed after" in cli(*words(task), "--resume", prefix=unreadable).stderr


@pytest.mark.exhaustive
def test_a_shard_that_cannot_be_read_just_now_is_not_thrown_away(images, tmp_path):
    stopped = with_one_shard_done(task := job(images, tmp_path / "out", "nntrainer"))
    unreadable = injecting("read:error=EIO", path=stopped / "work/00001/0/store/val.dat")
    before = saved(task.out)
    assert (
        "val.dat: Input/output" in cli(*words(task), "--resume", prefix=unreadable, status=1).stderr
    )
    assert saved(task.out) == before


@pytest.mark.exhaustive
def test_no_byte_of_an_unfinished_lmdbs_tree_can_spoil_what_follows(images, tmp_path):
    """Reading the records does not look at a page's spare room."""
    convert.convert_imageset(job(images, tmp_path / "unbroken"))
    task = job(images, tmp_path / "out")
    kept = shutil.copytree(killed(task, kill_before_checkpoint(task.out, 0, 5)), tmp_path / "kept")
    store = "work/00000/0/store/data.mdb"
    data = (kept / store).read_bytes()
    leaves = [at for at in range(8192, len(data), 4096) if data[at + 10] == 2]
    assert len(leaves) > 3
    for at in [page + offset for page in leaves[-6:] for offset in (15, 4088)]:
        for made in (task.out, tmp_path / "out.partial"):
            shutil.rmtree(made, ignore_errors=True)
        flip(shutil.copytree(kept, tmp_path / "out.partial") / store, at, 4)
        convert.convert_imageset(task)
        assert records(task.out / "train") == records(tmp_path / "unbroken/train")


def test_a_damaged_log_of_hashes_does_not_reach_the_index(images, tmp_path):
    halves = {"split": None, "shards": 2}
    convert.convert_imageset(job(images, tmp_path / "unbroken", **halves))
    convert.convert_imageset(job(images, tmp_path / "out", only_shard=0, **halves))
    flip(tmp_path / "out.partial/work/00000/0/hashes", 9)
    warnings = convert.convert_imageset(job(images, tmp_path / "out", **halves)).warnings
    assert "hashes is damaged" in warnings[0]
    assert content(tmp_path / "out") == content(tmp_path / "unbroken")


def test_a_shards_work_in_another_shards_place_is_not_taken(images, tmp_path):
    halves = {"split": None, "shards": 2}
    convert.convert_imageset(job(images, tmp_path / "unbroken", **halves))
    convert.convert_imageset(job(images, tmp_path / "out", only_shard=0, **halves))
    shutil.copytree(tmp_path / "out.partial/work/00000", tmp_path / "out.partial/work/00001")
    convert.convert_imageset(job(images, tmp_path / "out", **halves))
    assert content(tmp_path / "out") == content(tmp_path / "unbroken")


def test_a_resume_refuses_a_kept_column_of_another_type(images, tmp_path):
    def listed(kind):
        rows = [{"image": name, "label": 0, "id": kind(at)} for at, name in enumerate(images.names)]
        (tmp_path / "list.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return images._replace(list=tmp_path / "list.jsonl")

    options = {"to": "webdataset", "keep": "id", "split": None, "shards": 2}
    convert.convert_imageset(job(listed(int), tmp_path / "out", only_shard=0, **options))
    with pytest.raises(ConvertError, match="the column id held int and now holds str"):
        convert.convert_imageset(job(listed(str), tmp_path / "out", **options))


def test_a_run_on_the_cpu_resumes_whatever_it_was_told_of_dalis_check(images, tmp_path):
    first = convert.convert_imageset(job(images, out := tmp_path / "out", only_shard=0))
    resumed = convert.convert_imageset(job(images, out, check_jpegs=False)).resumed
    assert resumed == first.written + first.skipped


def test_purged_empty_folders_cost_nothing(images, tmp_path):
    stopped = with_one_shard_done(task := job(images, tmp_path / "out"))
    (stopped / "out").rmdir()
    assert convert.convert_imageset(task).resumed > 54


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["job.json", "work/00000/0/checkpoint"])
def test_state_of_any_wrong_shape_is_refused_by_name(tmp_path, monkeypatch, name):
    """On the first release's files, which have no checksum to refuse them by."""
    with tarfile.open(TOP / "tests/release/050e7b5.tar.xz") as archive:
        archive.extractall(tmp_path, filter="tar")
    monkeypatch.chdir(tmp_path)
    source = tmp_path / "unfinished/nntrainer-labels.partial"
    fields = json.loads((source / name).read_bytes())
    wrong = [None, [], "x", {"format_version": 1}]
    for inner in (
        fields,
        fields.get("tally", {}),
        fields.get("writer", {}),
        fields.get("list", {}),
    ):
        for key, right in list(inner.items()):
            for value in (None, -1, "x", [[]], {"x": []}):
                inner[key] = value
                wrong.append(json.loads(json.dumps(fields)))
            inner[key] = right
    task = Job("", "scores.txt", "out", to="nntrainer", resize=8, multi_label=True, resume=True)
    for content_of_state in wrong:
        for made in ("out", "out.partial"):
            shutil.rmtree(made, ignore_errors=True)
        (shutil.copytree(source, tmp_path / "out.partial") / name).write_text(
            json.dumps(content_of_state)
        )
        try:
            convert.convert_imageset(task)
        except ConvertError as error:
            assert name in str(error) or "cannot resume out" in str(error)  # noqa: PT017
        else:
            released = tmp_path / "finished/nntrainer-labels/train.dat"
            assert (tmp_path / "out/train.dat").read_bytes() == released.read_bytes()


def test_the_scratch_folder_named_in_stored_state_is_not_trusted(tmp_path, monkeypatch):
    with tarfile.open(TOP / "tests/release/050e7b5.tar.xz") as archive:
        archive.extractall(tmp_path, filter="tar")
    monkeypatch.chdir(tmp_path)
    record = (
        shutil.copytree(tmp_path / "unfinished/lmdb.partial", tmp_path / "out.partial") / "job.json"
    )
    record.write_text(
        json.dumps(json.loads(record.read_text()) | {"scratch": f"{tmp_path}/images"})
    )
    convert.convert_imageset(
        Job("", "list.txt", "out", resize=16, shuffle=True, mean="m", resume=True)
    )
    assert len(list(tmp_path.glob("images/*/*"))) == 18


@pytest.mark.exhaustive(after=2)
@pytest.mark.parametrize("to", FORMATS)
def test_a_complete_dataset_that_lost_a_file_is_not_called_complete(images, tmp_path, to):
    convert.convert_imageset(task := job(images, tmp_path / "out", to))
    expected = content(task.out)
    max((f for f in task.out.rglob("*") if "val" in str(f)), key=os.path.getsize).unlink()
    with pytest.raises(ConvertError, match="val"):
        convert.convert_imageset(task)
    convert.convert_imageset(job(images, task.out, to, overwrite=True))
    assert content(task.out) == expected


@pytest.fixture(scope="module")
def through_buckets(long, tmp_path_factory):
    """Gives the words of the long job, read from a tar by way of buckets."""
    tar = shutil.make_archive(tmp_path_factory.mktemp("tar") / "all", "tar", long.images.root)
    return lambda out, *more: long.words(out, "--workers=1", "--read-order=disk", *more, root=tar)


def assert_is_whole(out, long):
    assert convert.verify(out, workers=1).faults == []
    assert manifest(out)["shards"] == manifest(long.unbroken)["shards"]
    assert skipped_rows(out) == skipped_rows(long.unbroken)


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["changed", "removed"])
def test_a_bucket_that_is_damaged_while_the_run_works_is_read_again(
    long, through_buckets, tmp_path, how
):
    with started(*through_buckets(out := tmp_path / "out")) as run:
        until(lambda: saved(out))
        os.killpg(run.pid, signal.SIGSTOP)
        bucket = max(tmp_path.glob("out.partial/scratch/buckets/0*"))
        flip(bucket, bucket.stat().st_size // 2) if how == "changed" else bucket.unlink()
        os.killpg(run.pid, signal.SIGCONT)
        assert f"{bucket} is damaged" in run.communicate()[1]
    assert run.returncode == 0
    assert_is_whole(out, long)


@pytest.mark.exhaustive
def test_a_shard_that_is_lost_while_the_run_works_is_not_published(long, through_buckets, tmp_path):
    with started(*through_buckets(out := tmp_path / "out")) as run:
        until(lambda: saved(out, "00001"))
        os.killpg(run.pid, signal.SIGSTOP)
        (tmp_path / "out.partial/work/00000/0/store/data.mdb").unlink()
        os.killpg(run.pid, signal.SIGCONT)
        assert "data.mdb is missing" in run.communicate()[1]
    assert (run.returncode, out.exists()) == (1, False)
    cli(*through_buckets(out, "--resume"))
    assert_is_whole(out, long)


@pytest.mark.exhaustive
def test_buckets_filled_while_a_shard_was_done_do_not_call_its_files_missing(
    long, through_buckets, tmp_path
):
    cli(*through_buckets(out := tmp_path / "out", "--only-shard=0"))
    with started(*through_buckets(out, "--resume")):
        until(lambda: saved(out, "00001"))
    shutil.rmtree(tmp_path / "out.partial/work/00000")
    cli(*through_buckets(out, "--resume"))
    assert_is_whole(out, long)


@pytest.mark.exhaustive
def test_another_runs_buckets_in_the_same_scratch_folder_are_not_taken(
    long, through_buckets, tmp_path
):
    out, scratch = tmp_path / "out", f"--scratch={tmp_path}/scratch"
    for flags in ([scratch, "--seed=1"], ["--overwrite"]):
        shutil.rmtree(tmp_path / "out.partial", ignore_errors=True)
        with started(*through_buckets(out, *flags)):
            until(lambda: saved(out))
    cli(*through_buckets(out, scratch, "--resume"))
    assert_is_whole(out, long)


@pytest.mark.parametrize("to", matrix(FORMATS, quick=["lmdb", "webdataset"]))
@pytest.mark.parametrize("read_before", [False, True])
def test_an_open_dataset_keeps_its_data_or_says_that_it_was_replaced(
    images, tmp_path, to, read_before
):
    convert.convert_imageset(job(images, out := tmp_path / "out", to))
    old = [(image.tolist(), label) for image, label in convert.open_dataset(out, split="all")]
    dataset = convert.open_dataset(out, split="all")
    if read_before:
        dataset[0]
    convert.convert_imageset(job(images, out, to, shuffle=True, seed=1, overwrite=True))
    new = convert.open_dataset(out, split="all")
    assert [(image.tolist(), label) for image, label in new] != old
    for index, expected in enumerate(old):
        try:
            image, label = dataset[index]
        except ConvertError as error:
            assert "was replaced" in str(error)  # noqa: PT017
        else:
            assert (image.tolist(), label) == expected
