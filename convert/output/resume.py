"""Whether a job starts afresh, goes on from unfinished output, or is already done."""

import json
import os
from pathlib import Path, PurePath
from typing import Any

from convert import formats, text
from convert.catalog import FORMATS
from convert.errors import ConvertError, UsageError
from convert.formats import manifest
from convert.job import Job, flag, is_object_storage, report_paths, settings
from convert.output.destination import Destination, LocalFolder
from convert.output.object_storage import ObjectStorage
from convert.output.remote_workspace import RemoteWorkspace
from convert.output.workspace import Workspace
from convert.system import disk


def resumes(job: Job) -> bool:
    return job.resume or job.only_shard is not None


def workspace_for(job: Job) -> Workspace:
    if is_object_storage(job.out):
        return RemoteWorkspace(job)
    return Workspace(job.out, shared=job.only_shard is not None)


def check_outputs(job: Job, workspace: Workspace) -> None:
    """Refuse, before the list is read, to replace anything that the job may not."""
    check_side_files(job, workspace)
    unfinished = workspace.is_unfinished()
    if unfinished and not (resumes(job) or job.overwrite):
        raise ConvertError(
            f"an earlier run left {workspace.shown} unfinished, in {workspace.kept_in}. "
            "Add --resume to go on with it, or --overwrite to start again."
        )
    if resumes(job) and unfinished:
        destination(job, workspace, begun=True).check()
    elif not (resumes(job) and workspace.has_dataset()):
        check_fresh(job, workspace)


def check_fresh(job: Job, workspace: Workspace) -> None:
    destination(job, workspace, begun=False).check()
    if job.mean is not None and os.path.exists(job.mean) and not job.overwrite:
        raise ConvertError(f"{text.show(job.mean)} already exists. Add --overwrite to replace it.")


def destination(job: Job, workspace: Workspace, begun: bool) -> Destination:
    """Where the work has `begun`, the run that began it may have had --overwrite."""
    overwrite = job.overwrite or (begun and workspace.record()["overwrite"])
    if isinstance(workspace, RemoteWorkspace):
        return ObjectStorage(workspace, overwrite, _inputs(job), begun)
    return LocalFolder(workspace, overwrite, _inputs(job))


def _inputs(job: Job) -> list[str]:
    return [os.fspath(path) for path in (job.root, job.list_file, job.classes, job.exclude) if path]


def differences(job: Job, stored: dict[str, Any], identity: dict[str, Any]) -> list[str]:
    """What has changed since the stored run, with both values."""
    recorded, now = stored.get("settings", {}), identity["settings"]
    # A setting that is newer than the stored run had its default there.
    before = settings(Job("", None, "unused")) | recorded
    before["root"] = text.without_secrets(str(recorded.get("root")))
    if "channel_order" not in FORMATS[job.to].options:  # Then it follows from the others.
        before["channel_order"] = now["channel_order"]
    changes = [
        f"{'ROOT' if name == 'root' else flag(name)} was {json.dumps(before.get(name))} "
        f"and is now {json.dumps(now.get(name))}"
        for name in now | before
        if before.get(name) != now.get(name)
    ]
    if job.device not in ("auto", "cpu", stored.get("device")):  # Their pixels differ a little.
        changes.append(f"--device was {stored.get('device')} and is now {job.device}")
    if stored.get("list") != identity["list"]:
        lists = [
            f"{text.count(side['images'], 'image')} (checksum {side['checksum']})"
            for side in (stored.get("list", {"images": 0, "checksum": None}), identity["list"])
        ]
        changes.append(f"the list had {lists[0]} and now has {lists[1]}")
    return changes


def mismatch(workspace: Workspace, changes: list[str]) -> ConvertError:
    return ConvertError(
        f"cannot resume {workspace.shown}: {'; '.join(changes)}. Change that back, or start again "
        "with --overwrite in place of --resume."
    )


def check_side_files(job: Job, workspace: Workspace | None = None) -> None:
    """A mistake in --mean or --report must not show only at the end of a day's run.

    A dry run has no workspace.
    """
    if workspace is None and is_object_storage(job.out):
        raise UsageError("a dry run does not time uploads. Give it a folder on a disk as OUT.")
    workspace = workspace or Workspace(job.out)
    taken = {Path(os.path.realpath(path)) for path in (*_inputs(job), job.out)}
    for name, path in (("--mean", job.mean), *(("--report", p) for p in report_paths(job))):
        if path is None:
            continue
        real = Path(os.path.realpath(path))
        inside = workspace.out in real.parents
        ours = inside and _is_own_name(job, real.relative_to(workspace.out))
        if ours or real in taken or real.is_dir() or real.is_relative_to(workspace.folder):
            raise ConvertError(
                f"{name} {text.show(path)} would replace something else of this job."
            )
        taken.add(real)
        parent = disk.nearest_existing(real.parent)
        # A report is written in place, and the mean by a rename.
        written = real if real.exists() and name == "--report" else parent
        if not parent.is_dir() or not os.access(written, os.W_OK):
            raise ConvertError(f"{name} {text.show(path)}: cannot write in {text.show(parent)}.")


def _is_own_name(job: Job, path: PurePath) -> bool:
    """Whether the job may itself write at this path inside OUT, or needs it for a folder."""
    kind, (first, *rest) = formats.get(job.to), path.parts
    if first in (manifest.NAME, manifest.SKIPPED, manifest.LABELS):
        return True
    if kind.info.shard_is == "split":
        files = [name + kind.info.suffix for name in job.split or ["train"]]
        return first in files or kind.is_own_name(path)
    if not job.split or kind.info.shard_is == "file":
        return kind.is_own_name(path)
    return first in job.split and (not rest or kind.is_own_name(PurePath(*rest)))
