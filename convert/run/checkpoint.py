"""How far a shard has come. It is saved only after the data that it describes is on the disk."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from convert import disk, text
from convert.errors import ConvertError
from convert.formats.manifest import check_version
from convert.run.tally import Tally

VERSION = 1
NAME = "checkpoint"


@dataclass
class Checkpoint:
    tally: Tally = field(default_factory=Tally)
    writer: dict[str, Any] | None = None
    """The state from which the writer goes on."""
    skipped_bytes: int = 0
    finished: dict[str, Any] | None = None
    """What the manifest says of the store, once that is complete."""

    @property
    def done(self) -> int:
        return self.tally.written + self.tally.skipped


def save(folder: Path, checkpoint: Checkpoint) -> None:
    """One line of JSON, then the pixel sums."""
    tally, sums = checkpoint.tally.encode()
    content = {**vars(checkpoint), "format_version": VERSION, "tally": tally}
    disk.replace(folder / NAME, json.dumps(content).encode() + b"\n" + sums)


def load(folder: Path) -> Checkpoint:
    path = folder / NAME
    try:
        line, _, sums = path.read_bytes().partition(b"\n")
        content = json.loads(line)
        check_version(path, content, VERSION)
        tally = Tally.decode(content["tally"], sums)
        return Checkpoint(tally, content["writer"], content["skipped_bytes"], content["finished"])
    except FileNotFoundError:
        return Checkpoint()
    except (ValueError, KeyError) as error:
        raise ConvertError(
            f"{text.show(path)} is damaged ({error}). Delete it to convert that shard again."
        ) from None
