"""The way that a job's images take: how they are read, and what decodes them."""

from dataclasses import dataclass
from pathlib import Path

from convert.storage.profile import StorageProfile


@dataclass(frozen=True)
class Strategy:
    device: str
    read_order: str
    """list, disk, or archive for one pass through it."""
    profile: StorageProfile
    scratch: Path
    """The folder for this run's buckets."""
