"""`convert imageset`, which is also Caffe's `convert_imageset`."""

import shlex
import sys

import click

import convert
from convert import Forecast, Job, text
from convert.cli.command import CaffeCommand, given, is_quiet, say
from convert.cli.job_options import DRY_RUN_OPTIONS, OPTIONS, job_fields
from convert.errors import ChangedLabelsError, UsageError, log
from convert.paths import STANDARD_OUTPUT, expand_home
from convert.report.report_files import remove_reports
from convert.report.summary import forecast_summary, summary


@click.command(
    cls=CaffeCommand, params=[*OPTIONS, *DRY_RUN_OPTIONS], short_help="Convert images to a dataset."
)
@click.argument("paths", nargs=-1, metavar="ROOT [LIST] OUT")
@click.pass_context
def imageset(context: click.Context, /, paths: tuple[str, ...], **_: object) -> None:
    """\b
    Examples:
      convert imageset --resize 256 --shuffle images/ train.txt train_lmdb
      convert imageset --to parquet photos/ photos_parquet
      convert imageset --split train=0.9,val=0.1 photos/ sets
      convert imageset --to webdataset --resume photos.tar s3://bucket/photos

    ROOT is a folder, an archive or a URL. Each line of LIST has the path of an image under ROOT,
    and its label; LIST may also be a table, or annotations of boxes. Without LIST, ROOT has a
    folder for each class, or is a dataset to convert again. OUT is a folder, or an s3:// URL.

    Caffe's spellings work too: -gray, --gray=true, --resize_width 256.
    """
    remove_reports(expand_home(p) for p in context.params["report"] if p != STANDARD_OUTPUT)
    as_caffe = bool(context.obj)
    if as_caffe and len(paths) > 3:
        log.warning(f"as in Caffe, {text.show(' '.join(paths[3:]))} is ignored.")
        paths = paths[:3]
    if len(paths) != 3 and (len(paths) != 2 or as_caffe):
        wanted = "ROOT LIST OUT" + ("" if as_caffe else " or ROOT OUT")
        raise click.UsageError(f"give {wanted}, not {text.count(len(paths), 'path')}.")
    typed = given(context)
    del typed["paths"]
    dry_run, price_per_hour = typed.pop("dry_run", False), typed.pop("price_per_hour", None)
    fields = job_fields(typed, as_caffe)
    job = Job(paths[0], paths[1] if len(paths) == 3 else None, paths[-1], **fields)
    run_job(job, dry_run, price_per_hour)


def run_job(job: Job, dry_run: bool, price_per_hour: float | None) -> Forecast | None:
    """Convert, or only forecast, and print the summary."""
    if dry_run:
        forecast = convert.dry_run(job, price_per_hour=price_per_hour)
        say(forecast_summary(forecast))
        return forecast
    if price_per_hour is not None:
        raise UsageError("--price-per-hour is for --dry-run.")
    try:
        say(summary(convert.convert_imageset(job, progress=not is_quiet())))
    except ChangedLabelsError as error:
        program = "convert_imageset" if sys.argv[0].endswith("convert_imageset") else "convert"
        error.add_note(f"  {text.show(shlex.join([program, *sys.argv[1:], '--relabel']))}")
        raise
    return None
