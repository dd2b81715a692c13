"""How far a shard has come. It is saved only after the data that it describes is on the disk."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from convert import validate
from convert.output import state
from convert.stats import RecordStats
from convert.system import disk
from convert.upgrade.run import upgrade_checkpoint

NAME, STORE = "checkpoint", "store"
_ADVICE = "Delete it to convert that shard again."
_PLAIN_FIELDS = ("writer", "skipped_bytes", "finished", "owner", "skipped_checksum", "files")
_OPTIONAL_FIELDS = ("uploaded", "hashes_checksum")
_IMAGE_SHAPE = validate.list_of(validate.positive, 3)
_LABEL_COUNTS = validate.list_of(
    lambda pair: validate.list_of(validate.of_type(int), 2)(pair) and pair[1] > 0
)
_STATS = validate.fields(
    {
        "written": validate.count,
        "record_bytes": validate.count,
        "skipped_labels": _LABEL_COUNTS,
        "shapes": validate.list_of(
            lambda pair: validate.list_of(bool, 2)(pair) and _IMAGE_SHAPE(pair[0])
        ),
        "sums_shape": validate.or_none(_IMAGE_SHAPE),
        "squares": validate.list_of(validate.of_type(int)),
        "counts": validate.map_of(validate.string, validate.count),
    },
    {"dropped_labels": _LABEL_COUNTS},
)
_FINISHED = validate.fields(
    {"checksum": validate.checksum},
    {"file": validate.name, "file_bytes": validate.count, "labels_checksum": validate.checksum},
)
_CHECKPOINT = validate.fields(
    {
        "tally": _STATS,
        "writer": validate.or_none(validate.of_type(dict)),
        "skipped_bytes": validate.count,
        "finished": validate.or_none(_FINISHED),
    },
    {"uploaded": validate.map_of(validate.string, validate.string)},
)


@dataclass
class Checkpoint:
    """All that a shard needs to go on, or to enter the manifest."""

    stats: RecordStats = field(default_factory=RecordStats)
    writer: dict[str, Any] | None = None
    """The state from which the writer goes on."""
    skipped_bytes: int = 0
    finished: dict[str, Any] | None = None
    """What the manifest says of the store, once that is complete."""
    owner: str | None = None
    """The run and the shard that it belongs to."""
    skipped_checksum: str | None = None
    hashes_checksum: str | None = None
    files: dict[str, list[int]] | None = None
    """The size and the time of change of each file of the complete store."""
    uploaded: dict[str, str] | None = None
    """The ETag of each of its objects, once it is in object storage and no longer here."""

    def own_files(self, place: Path) -> list[str]:
        """A complete store is one file, or else all that its folder holds."""
        only = (self.finished or {}).get("file")
        found = [place / only] if only else sorted(place.rglob("*"))
        return [str(path.relative_to(place)) for path in found if path.is_file()]

    def stamps(self, place: Path, names: Iterable[str] = ()) -> dict[str, list[int]]:
        paths = {name: place / name for name in names or self.own_files(place)}
        found = {name: path.stat() for name, path in paths.items() if path.is_file()}
        return {name: [status.st_size, status.st_mtime_ns] for name, status in found.items()}

    def collect(self, folder: Path, target: Path) -> None:
        """Move the complete store to its place in the draft, or finish moving it."""
        if self.files and "file" not in (self.finished or {}):
            for stale in set(self.own_files(target)) - set(self.files):
                (target / stale).unlink()  # An earlier try's tables would spoil a LevelDB.
        for name in self.own_files(folder / STORE):
            disk.make_folder((target / name).parent)
            (folder / STORE / name).rename(target / name)
            disk.sync((target / name).parent)


def save(folder: Path, checkpoint: Checkpoint) -> None:
    stats, sums = checkpoint.stats.encode()
    fields = {"tally": stats} | {name: getattr(checkpoint, name) for name in _PLAIN_FIELDS}
    fields |= {name: own for name in _OPTIONAL_FIELDS if (own := getattr(checkpoint, name))}
    state.save(folder / NAME, fields, sums)


def load(folder: Path) -> Checkpoint:
    try:
        fields, sums = state.load(folder / NAME, _CHECKPOINT, _ADVICE)
        fields = upgrade_checkpoint(fields, folder)
        stats = RecordStats.decode(fields["tally"], sums)
    except FileNotFoundError:
        return Checkpoint()
    except (ValueError, TypeError) as error:
        raise state.damaged(folder / NAME, error, _ADVICE) from None
    plain: dict[str, Any] = {name: fields.get(name) for name in _PLAIN_FIELDS + _OPTIONAL_FIELDS}
    return Checkpoint(stats=stats, **plain)


def discard(folder: Path) -> None:
    (folder / NAME).unlink(missing_ok=True)
    shutil.rmtree(folder / STORE, ignore_errors=True)
