from typing import NamedTuple


class Device(NamedTuple):
    """What one worker process decodes on."""

    name: str = "cpu"
    gpu: int | None = None
    batch_rows: int | None = None
    """The batch that it works best with, if it cares."""
    threads: int = 1
    warns: bool = False
    """Whether its decoder tells of every damaged JPEG, so that only then is a check needed."""
