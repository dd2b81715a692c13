import click

from convert import text
from convert.cli.command import Command, say, switch
from convert.cli.workers import WORKERS
from convert.errors import ConvertError

_OPTIONS = [switch("--decode", "Decode every record even where there are checksums."), WORKERS]


@click.command(cls=Command, params=list(_OPTIONS), short_help="Check a dataset for damage.")
@click.argument("dataset")
def verify(dataset: str, decode: bool, workers: int) -> None:
    """\b
    Examples:
      convert verify train_lmdb
      convert verify train/shard-00003

    Reads everything and checks it against the manifest's checksums. Without a manifest, checks
    that every record parses and decodes. Names each damaged shard, and then exits with 1.
    """
    from convert.commands.verify import verify_dataset
    from convert.dataset.find import find

    info = find(dataset)
    verdict = verify_dataset(info, decode, workers, show_progress=True)
    for fault in verdict.faults:
        say(fault)
    if verdict.faults:
        raise ConvertError(f"{text.show(dataset)} is damaged.")
    checks = ["the checksums match"] if info.manifest else []
    checks += ["every record decodes"] if decode or not info.manifest else []
    records = text.count(verdict.records, "record")
    click.echo(f"{text.show(dataset)} is sound: {records}, and {' and '.join(checks)}.")
