"""How far a shard has come. It is saved only after the data that it describes is on the disk."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from convert import schema
from convert.output import state
from convert.run.tally import STATS_SHAPE, RecordStats

NAME = "checkpoint"
ADVICE = "Delete it to convert that shard again."
_FINISHED = schema.fields(
    {"checksum": schema.checksum},
    {"file": schema.name, "file_bytes": schema.count, "labels_checksum": schema.checksum},
)
_SHAPE = schema.fields(
    {
        "tally": STATS_SHAPE,
        "writer": schema.or_none(schema.of_type(dict)),
        "skipped_bytes": schema.count,
        "finished": schema.or_none(_FINISHED),
    }
)


@dataclass
class Checkpoint:
    stats: RecordStats = field(default_factory=RecordStats)
    writer: dict[str, Any] | None = None
    """The state from which the writer goes on."""
    skipped_bytes: int = 0
    finished: dict[str, Any] | None = None
    """What the manifest says of the store, once that is complete."""
    owner: str | None = None
    """The run and the shard that it is of. Version 1 lacks this and the two below."""
    skipped_checksum: str | None = None
    files: dict[str, list[int]] | None = None
    """The size and the time of change of each file of the complete store."""

    @property
    def done(self) -> int:
        return self.stats.written + self.stats.skipped


def save(folder: Path, checkpoint: Checkpoint) -> None:
    stats, sums = checkpoint.stats.encode()
    fields = {
        "tally": stats,
        "writer": checkpoint.writer,
        "skipped_bytes": checkpoint.skipped_bytes,
        "finished": checkpoint.finished,
        "owner": checkpoint.owner,
        "skipped_checksum": checkpoint.skipped_checksum,
        "files": checkpoint.files,
    }
    state.save(folder / NAME, fields, sums)


def load(folder: Path) -> Checkpoint:
    try:
        fields, sums = state.load(folder / NAME, _SHAPE, ADVICE)
        stats = RecordStats.decode(fields["tally"], sums)
    except FileNotFoundError:
        return Checkpoint()
    except (ValueError, TypeError) as error:
        raise state.damaged(folder / NAME, error, ADVICE) from None
    return Checkpoint(
        stats,
        fields["writer"],
        fields["skipped_bytes"],
        fields["finished"],
        fields.get("owner"),
        fields.get("skipped_checksum"),
        fields.get("files"),
    )
