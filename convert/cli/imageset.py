import logging

import click

from convert import Job, convert_imageset, text
from convert.cli.command import Command, given, say
from convert.cli.job_options import OPTIONS, job_fields
from convert.report.summary import summary

log = logging.getLogger("convert")


@click.command(cls=Command, params=list(OPTIONS), short_help="Convert images to a dataset.")
@click.argument("paths", nargs=-1, metavar="ROOT [LIST] OUT")
@click.pass_context
def imageset(context: click.Context, /, paths: tuple[str, ...], **_: object) -> None:
    """\b
    Examples:
      convert imageset --resize 256 --shuffle images/ train.txt train_lmdb
      convert imageset --resize 256 --shards 16 --resume images/ train.txt train

    Each line of LIST has the path of an image under ROOT, and an integer label. Flags may be
    spelled as Caffe's are: -gray, --nogray, --gray=true, --resize_width 256, --flagfile=FILE.
    """
    if context.obj == "caffe" and len(paths) > 3:
        log.warning(f"as in Caffe, {text.show(' '.join(paths[3:]))} is ignored.")
        paths = paths[:3]
    if len(paths) != 3 and (len(paths) != 2 or context.obj == "caffe"):
        raise click.UsageError(f"give ROOT, LIST and OUT, not {text.count(len(paths), 'path')}.")
    typed = given(context)
    del typed["paths"]
    job = Job(paths[0], paths[1] if len(paths) == 3 else None, paths[-1], **job_fields(typed))
    say(summary(convert_imageset(job, progress=True)))
