"""Whether a job starts afresh, goes on from unfinished output, or is already done."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from convert import formats, text
from convert.entries import HAS_IMAGE
from convert.errors import ConvertError, UsageError
from convert.formats import manifest
from convert.output.destination import Destination, LocalFolder
from convert.output.inputs import local_paths
from convert.output.object_storage import ObjectStorage
from convert.output.remote_workspace import RemoteWorkspace
from convert.output.workspace import Workspace
from convert.paths import PathLike, is_object_storage
from convert.system import disk

_SIDE_FILES = (manifest.NAME, manifest.SKIPPED, manifest.DROPPED, manifest.SPLITS, manifest.LABELS)


class Output(NamedTuple):
    """Where a job writes, and what it may replace there."""

    out: PathLike
    to: str
    splits: Collection[str]
    mean: PathLike | None
    reports: Sequence[PathLike]
    scratch: PathLike | None
    inputs: Sequence[str]
    """What it reads, which must never be replaced."""
    overwrite: bool
    resumes: bool
    is_shared: bool
    """Other runs convert other shards of it at the same time."""
    retry_seconds: float


def workspace_for(output: Output) -> Workspace:
    if is_object_storage(output.out):
        return RemoteWorkspace(output.out, output.scratch, output.retry_seconds)
    return Workspace(output.out, shared=output.is_shared)


def stored_run(output: Output, workspace: Workspace) -> dict[str, Any] | None:
    """The job.json of the unfinished run that the job resumes, or else its dataset's manifest."""
    if output.resumes and workspace.is_unfinished():
        return workspace.record()
    if output.resumes and workspace.has_dataset():
        return workspace.published.stored_run()
    return None


def check_outputs(output: Output, workspace: Workspace) -> None:
    """Refuse, before the list is read, to replace anything that the job may not."""
    check_side_files(output, workspace)
    unfinished = workspace.is_unfinished()
    if unfinished and not (output.resumes or output.overwrite):
        raise ConvertError(
            f"an earlier run left {workspace.shown} unfinished, in {workspace.kept_in}. "
            "Add --resume to go on with it, or --overwrite to start again."
        )
    if output.resumes and unfinished:
        destination(output, workspace, begun=True).check()
    elif not (output.resumes and workspace.has_dataset()):
        check_fresh(output, workspace)


def check_fresh(output: Output, workspace: Workspace) -> None:
    destination(output, workspace, begun=False).check()
    if output.mean is not None and os.path.exists(output.mean) and not output.overwrite:
        raise ConvertError(
            f"{text.show(output.mean)} already exists. Add --overwrite to replace it."
        )


def destination(output: Output, workspace: Workspace, begun: bool) -> Destination:
    """Work that has `begun` keeps the --overwrite of the run that began it."""
    overwrite = output.overwrite or (begun and workspace.record()["overwrite"])
    if isinstance(workspace, RemoteWorkspace):
        return ObjectStorage(workspace, overwrite, output.inputs, begun)
    return LocalFolder(workspace, overwrite, output.inputs)


def check_side_files(output: Output, workspace: Workspace | None = None) -> None:
    """A mistake in --mean or --report must not show only at the end of a day's run.

    A dry run has no workspace.
    """
    if workspace is None and is_object_storage(output.out):
        raise UsageError("a dry run does not time uploads. Give it a folder on a disk as OUT.")
    workspace = workspace or Workspace(output.out)
    taken = {path for _, path in local_paths([*output.inputs, output.out])}
    for name, path in (("--mean", output.mean), *(("--report", p) for p in output.reports)):
        if path is None:
            continue
        real = Path(os.path.realpath(path))
        inside = workspace.out in real.parents
        ours = inside and _is_own_name(output, real.relative_to(workspace.out))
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


def _is_own_name(output: Output, path: PurePath) -> bool:
    """Whether the job may itself write at this path inside OUT, or needs it for a folder."""
    kind, (first, *rest) = formats.get(output.to), path.parts
    if first in _SIDE_FILES:
        return True
    if not (output.splits and kind.info.has_split_folders):
        return kind.is_own_name(path, output.splits)
    return first in output.splits and (not rest or kind.is_own_name(PurePath(*rest), ()))
