"""Whether a job starts afresh, goes on from unfinished output, or is already done."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from convert import formats, text
from convert.dataset.checks import check_present
from convert.entries import HAS_IMAGE
from convert.errors import ConvertError, StorageError
from convert.formats import manifest
from convert.formats.manifest import Manifest
from convert.job import Job, report_paths, resumes
from convert.output.layout import APPENDS
from convert.output.local_folder import LocalFolder
from convert.output.object_storage import ObjectStorage
from convert.output.overwrite import local_paths
from convert.output.publisher import Publisher, put_file
from convert.output.workspace import Workspace
from convert.paths import is_object_storage
from convert.run import source
from convert.run.identity import Identity, check_same
from convert.run.resolve import Conversion
from convert.system import disk

_SIDE_FILES = (manifest.NAME, manifest.SKIPPED, manifest.DROPPED, manifest.INDEX, manifest.LABELS)
_ADD_OVERWRITE = "Add --overwrite to replace it."


def publisher_for(job: Job) -> Publisher:
    if is_object_storage(job.out):
        return ObjectStorage(job.out, job.scratch, job.retry_seconds, job.only_shard)
    return LocalFolder(job.out, shared=job.only_shard is not None)


class Output:
    """A job's OUT, and what the job may do with whatever is there."""

    def __init__(self, job: Job, workspace: Workspace) -> None:
        self.job, self.workspace, self._inputs = job, workspace, source.inputs(job)
        self._out, self._resumes = workspace.publisher, resumes(job)

    def check(self) -> None:
        """Refuse, before the list is read, to replace anything that the job may not."""
        workspace, unfinished = self.workspace, self.workspace.is_unfinished()
        check_side_files(self.job, self._out, self._inputs)
        if unfinished and not (self._resumes or self.job.overwrite):
            raise ConvertError(
                f"an earlier run left {workspace.shown} unfinished, in {self._out.kept_in}. "
                "Add --resume to go on with it, or --overwrite to start again."
            )
        if self._resumes and unfinished:
            self._check_place(begun=True)
        elif not (self._resumes and self._out.has_dataset()):
            self._check_fresh()

    def check_growth(self) -> None:
        """The same for a job that adds to OUT. That goes on from an earlier try unasked."""
        workspace = self.workspace
        check_side_files(self.job, self._out, self._inputs)
        if workspace.is_unfinished() and APPENDS not in workspace.record():
            raise ConvertError(
                f"an earlier run began to replace {workspace.shown}, in {self._out.kept_in}. "
                "Finish it with --resume in place of --append, or delete that work."
            )
        self._check_place(begun=workspace.is_unfinished())

    def stored_run(self) -> dict[str, Any] | None:
        """The job.json of the unfinished run that the job resumes, or its dataset's manifest."""
        if self._resumes and self.workspace.is_unfinished():
            return self.workspace.record()
        if self._resumes and self._out.has_dataset():
            return self._out.published.stored_run()
        return None

    def already_done(self, conversion: Conversion, identity: Identity) -> Manifest | None:
        job, workspace = self.job, self.workspace
        if not self._resumes or workspace.is_unfinished() or not self._out.has_dataset():
            return None
        content = self._out.published
        try:
            check_same(conversion, identity, content.stored_run(), workspace.shown)
            check_present(self._out.dataset)
        except ConvertError as error:
            if not job.overwrite or isinstance(error, StorageError):
                raise
            self._check_fresh()
            return None
        if job.mean is not None:
            mean = (self._out.dataset / manifest.MEAN).read_bytes()
            if not put_file(job.mean, mean, job.overwrite):
                raise ConvertError(f"{text.show(job.mean)} is another mean. {_ADD_OVERWRITE}")
        return content

    def _check_place(self, begun: bool) -> None:
        """Work that has `begun` keeps the --overwrite of the run that began it."""
        replaces = self.job.overwrite or (self.job.append and self._out.has_dataset())
        overwrite = replaces or (begun and self.workspace.record()["overwrite"])
        self._out.check(overwrite, self._inputs, begun)

    def _check_fresh(self) -> None:
        self._check_place(begun=False)
        mean = self.job.mean
        if mean is not None and os.path.exists(mean) and not self.job.overwrite:
            raise ConvertError(f"{text.show(mean)} already exists. {_ADD_OVERWRITE}")


def check_side_files(job: Job, out: Publisher, inputs: Sequence[str]) -> None:
    """A mistake in --mean or --report must not show only at the end of a day's run."""
    taken = {path for _, path in local_paths([*inputs, job.out])}
    for name, path in (("--mean", job.mean), *(("--report", p) for p in report_paths(job))):
        if path is None:
            continue
        real, option = Path(os.path.realpath(path)), f"{name} {text.show(path)}"
        inside = out.dataset in real.parents
        ours = inside and _is_own_name(job, real.relative_to(out.dataset))
        if ours or real in taken or real.is_dir() or real.is_relative_to(out.folder):
            raise ConvertError(f"{option} would replace something else of this job.")
        if real.exists() and HAS_IMAGE.search(os.fsencode(real.suffix)):
            raise ConvertError(f"{option} would replace an image.")
        taken.add(real)
        parent = disk.nearest_existing(real.parent)
        # A report is written in place, and the mean by a rename.
        written = real if real.exists() and name == "--report" else parent
        if not parent.is_dir() or not os.access(written, os.W_OK):
            raise ConvertError(f"{option}: cannot write in {text.show(parent)}.")


def _is_own_name(job: Job, path: PurePath) -> bool:
    """Whether the job may itself write at this path inside OUT, or needs it for a folder."""
    kind, (first, *rest) = formats.get(job.to), path.parts
    if first in _SIDE_FILES:
        return True
    if not (job.split and kind.info.has_split_folders):
        return kind.is_own_name(path, job.split or ())
    return first in job.split and (not rest or kind.is_own_name(PurePath(*rest), ()))
