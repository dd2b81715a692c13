"""The public functions. Each imports its machinery when called, so that `--help` stays quick."""

from collections.abc import Sequence

from convert.errors import explained
from convert.job import Job, PathLike
from convert.report.result import Forecast, Result


@explained()
def convert_imageset(job: Job, *, progress: bool = False) -> Result:
    """Carry `job` out, or raise ConvertError. Warnings also go to the `convert` logger."""
    from convert.run.imageset import run_job

    return run_job(job, progress)


@explained()
def dry_run(job: Job, *, price_per_hour: float | None = None) -> Forecast:
    """Try `job` on a sample for a few seconds, and predict the whole. Nothing is left behind."""
    from convert.commands.dry_run import forecast

    return forecast(job, price_per_hour)


@explained()
def merge(
    inputs: Sequence[PathLike],
    out: PathLike,
    *,
    to: str = "lmdb",
    overwrite: bool = False,
    progress: bool = False,
) -> Result:
    """Copy the records of Caffe stores, or of our shards, into one store without decoding."""
    from convert.commands.merge import merge_stores

    return merge_stores(inputs, out, to, overwrite, progress)
