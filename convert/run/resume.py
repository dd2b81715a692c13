"""Whether a job starts afresh, goes on from unfinished output, or is already done."""

import json
import os
from pathlib import Path
from typing import Any

from convert import text
from convert.errors import ConvertError
from convert.formats import manifest
from convert.job import Job, flag, report_paths
from convert.run.staging import Staging


def check_outputs(job: Job, staging: Staging) -> None:
    """Refuse, before the list is read, to touch what the job has no leave to touch."""
    _check_side_files(job, staging)
    unfinished = staging.is_unfinished()
    if unfinished and not (job.resume or job.overwrite):
        raise ConvertError(
            f"an earlier run left {staging.shown} unfinished, in {text.show(staging.folder)}. "
            "Add --resume to go on with it, or --overwrite to start again."
        )
    if job.resume and unfinished:
        staging.check_replaceable(job.overwrite or staging.record()["overwrite"], inputs(job))
    elif not (job.resume and manifest.read(staging.out)):
        check_fresh(job, staging)


def check_fresh(job: Job, staging: Staging) -> None:
    staging.check_replaceable(job.overwrite, inputs(job))
    if job.mean is not None and os.path.exists(job.mean) and not job.overwrite:
        raise ConvertError(f"{text.show(job.mean)} already exists. Add --overwrite to replace it.")


def inputs(job: Job) -> list[str]:
    return [os.fspath(path) for path in (job.root, job.list_file, job.classes) if path]


def differences(stored: dict[str, Any], identity: dict[str, Any]) -> list[str]:
    """What has changed since the stored run, with both values."""
    before, now = stored.get("settings", {}), identity["settings"]
    changes = [
        f"{'ROOT' if name == 'root' else flag(name)} was {json.dumps(before.get(name))} "
        f"and is now {json.dumps(value)}"
        for name, value in now.items()
        if before.get(name) != value
    ]
    if stored.get("list") != identity["list"]:
        lists = [
            f"{text.count(side['images'], 'image')} (checksum {side['checksum']})"
            for side in (stored.get("list", {"images": 0, "checksum": None}), identity["list"])
        ]
        changes.append(f"the list had {lists[0]} and now has {lists[1]}")
    return changes


def mismatch(staging: Staging, changes: list[str]) -> ConvertError:
    return ConvertError(
        f"cannot resume {staging.shown}: {'; '.join(changes)}. Change that back, or start again "
        "with --overwrite in place of --resume."
    )


def _check_side_files(job: Job, staging: Staging) -> None:
    """A slip in these paths must not show only at the end of a day's run."""
    ours = (manifest.NAME, manifest.SKIPPED, "data.mdb", "lock.mdb")
    taken = {Path(os.path.realpath(path)) for path in (*inputs(job), job.out)}
    taken |= {staging.out / name for name in ours}
    for name, path in (("--mean", job.mean), *(("--report", p) for p in report_paths(job))):
        if path is None:
            continue
        real = Path(os.path.realpath(path))
        if real in taken or real.is_dir():
            raise ConvertError(
                f"{name} {text.show(path)} would replace something else of this job."
            )
        taken.add(real)
        parent = next(folder for folder in real.parents if folder.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise ConvertError(f"{name} {text.show(path)}: cannot write in {text.show(parent)}.")
