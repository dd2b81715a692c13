import click

import convert
from convert.cli.command import Command, say, switch, value
from convert.report.summary import summary

_OPTIONS = [
    value("--to --backend", "FORMAT", "lmdb (the default) or leveldb.", default="lmdb"),
    switch("--overwrite", "Replace existing output, once the new one is complete."),
]


@click.command(cls=Command, params=list(_OPTIONS), short_help="Join shards or stores into one.")
@click.argument("inputs", nargs=-1, required=True, metavar="IN...")
@click.argument("out")
def merge(inputs: tuple[str, ...], out: str, to: str, overwrite: bool) -> None:
    """\b
    Examples:
      convert merge train_shards train_lmdb
      convert merge train_lmdb more_lmdb all_lmdb

    Records are copied without decoding. One dataset's shards keep their keys; the keys of several
    stores, which may be Caffe's, are numbered anew.
    """
    say(summary(convert.merge(inputs, out, to=to, overwrite=overwrite, progress=True)))
