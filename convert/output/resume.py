"""Whether a job starts afresh, goes on from unfinished output, or is already done."""

import os
from pathlib import Path, PurePath
from typing import Any

from convert import formats, text
from convert.entries import HAS_IMAGE
from convert.errors import ConvertError, UsageError
from convert.formats import manifest
from convert.job import Job, report_paths
from convert.output.destination import Destination, LocalFolder
from convert.output.inputs import inputs_of, local_paths
from convert.output.object_storage import ObjectStorage
from convert.output.remote_workspace import RemoteWorkspace
from convert.output.workspace import Workspace
from convert.paths import is_object_storage
from convert.system import disk


def resumes(job: Job) -> bool:
    return job.resume or job.only_shard is not None


def workspace_for(job: Job) -> Workspace:
    if is_object_storage(job.out):
        return RemoteWorkspace(job)
    return Workspace(job.out, shared=job.only_shard is not None)


def stored_run(job: Job, workspace: Workspace) -> dict[str, Any] | None:
    """The job.json of the unfinished run that the job resumes, or else its dataset's manifest."""
    if resumes(job) and workspace.is_unfinished():
        return workspace.record()
    if resumes(job) and workspace.has_dataset():
        return destination(job, workspace, begun=False).published().to_json()
    return None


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
        return ObjectStorage(workspace, overwrite, inputs_of(job), begun)
    return LocalFolder(workspace, overwrite, inputs_of(job))


def check_side_files(job: Job, workspace: Workspace | None = None) -> None:
    """A mistake in --mean or --report must not show only at the end of a day's run.

    A dry run has no workspace.
    """
    if workspace is None and is_object_storage(job.out):
        raise UsageError("a dry run does not time uploads. Give it a folder on a disk as OUT.")
    workspace = workspace or Workspace(job.out)
    taken = {path for _, path in local_paths([*inputs_of(job), job.out])}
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
        if real.exists() and HAS_IMAGE.search(os.fsencode(real.suffix)):
            raise ConvertError(f"{name} {text.show(path)} would replace an image.")
        taken.add(real)
        parent = disk.nearest_existing(real.parent)
        # A report is written in place, and the mean by a rename.
        written = real if real.exists() and name == "--report" else parent
        if not parent.is_dir() or not os.access(written, os.W_OK):
            raise ConvertError(f"{name} {text.show(path)}: cannot write in {text.show(parent)}.")


def _is_own_name(job: Job, path: PurePath) -> bool:
    """Whether the job may itself write at this path inside OUT, or needs it for a folder."""
    kind, (first, *rest) = formats.get(job.to), path.parts
    if first in (
        manifest.NAME,
        manifest.SKIPPED,
        manifest.DROPPED,
        manifest.SPLITS,
        manifest.LABELS,
    ):
        return True
    if kind.info.shard_is == "split":
        files = [name + kind.info.suffix for name in job.split or ["train"]]
        return first in files or kind.is_own_name(path)
    if not job.split or kind.info.shard_is == "file":
        return kind.is_own_name(path)
    return first in job.split and (not rest or kind.is_own_name(PurePath(*rest)))
