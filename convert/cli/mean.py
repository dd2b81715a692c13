from pathlib import Path

import click

from convert.cli.command import Command, say, value
from convert.cli.workers import WORKERS
from convert.job import local_path

_OPTIONS = [
    value(
        "--backend",
        "FORMAT",
        "Caffe's flag: lmdb or leveldb. The files tell the format anyway.",
        type=click.Choice(["lmdb", "leveldb"]),
    ),
    WORKERS,
]


@click.command(cls=Command, params=list(_OPTIONS), short_help="Compute a dataset's mean image.")
@click.argument("dataset")
@click.argument("file", required=False)
def mean(dataset: str, file: str | None, backend: str | None, workers: int) -> None:
    """\b
    Examples:
      convert mean train_lmdb mean.binaryproto
      compute_image_mean --backend=leveldb train_leveldb mean.binaryproto

    Writes the mean as Caffe's BlobProto, and prints each channel's mean, in the order B, G, R.
    Without FILE it only prints. Of several splits, the first is used.
    """
    from convert.commands.mean import check_replaceable, compute_mean, save
    from convert.dataset.records import open_records

    path = None if file is None else Path(local_path("FILE", file))
    if path:
        check_replaceable(path)
    result = compute_mean(open_records(dataset), workers, show_progress=True)
    if path:
        save(result, path)
    # Scripts look for these lines in the log of Caffe's tool.
    say(f"Processed {result.records} files.")
    say(f"Number of channels: {len(result.planes)}")
    for channel, plane in enumerate(result.planes):
        say(f"mean_value channel [{channel}]: {plane.mean():g}")
