"""The way that a job's images take: how they are read, and what decodes them."""

from dataclasses import dataclass
from pathlib import Path

from convert.storage.profile import Survey


@dataclass(frozen=True)
class Route:
    device: str
    read_order: str
    """list, disk, or archive for one pass through it."""
    survey: Survey
    scratch: Path
    """The folder for this run's buckets."""
