"""Which of a source's images a job takes, and what the user should know of their splits."""

from collections.abc import Sequence
from pathlib import Path

from convert.entries import Entries
from convert.job import Job
from convert.plan import Shard


def select(job: Job, entries: Entries) -> tuple[Job, Entries]:
    return job, entries


def advise(job: Job, shards: Sequence[Shard], replaced: Path | None) -> None:
    """Before a fresh run. `replaced` is the dataset that it will overwrite, if there is one."""
