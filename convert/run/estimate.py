"""How large the output will be: from the settings where they tell, or else from a sample."""

from functools import cached_property
from pathlib import Path

from convert import disk, text
from convert.entries import Entries
from convert.errors import ConvertError
from convert.formats import stores
from convert.job import Job
from convert.plan import Shard
from convert.run.pool import Converter

_SAMPLE = 200
_DOUBT = 1.1  # A sample may be this far off, so refuse only past it.


class SizeEstimate:
    """Sizes depend only on the job and its images, so every run cuts the same shards."""

    def __init__(self, job: Job, entries: Entries, converter: Converter) -> None:
        self._job, self._entries, self._converter = job, entries, converter
        self._name = len(entries.names) / len(entries) - 1
        record = stores.record_size(job)
        self._known = record and stores.stored_size(job, record, self._name)

    @cached_property
    def sampled(self) -> float:
        """Disk bytes for each line of the list. A bad image counts as none."""
        sample = Shard(0, "", 0, self._entries, self._entries.spread(_SAMPLE))
        total = 0.0
        for batch in self._converter.stream(sample, 0):
            for value in batch.values if batch else ():
                total += stores.stored_size(self._job, len(value), self._name)
        return total / len(sample)

    def records_per_shard(self) -> int | None:
        wanted = self._job.shard_size
        if not isinstance(wanted, str):
            return wanted
        return max(1, int((text.parse_size(wanted) or 0) / (self._known or self.sampled or 1)))

    def check_space(self, images: int, folder: Path, reusable: int = 0) -> None:
        free = disk.free_bytes(folder) + reusable
        if not images or (self._known and self._known * images <= free):
            return
        if (needed := self.sampled * images) > free * _DOUBT:
            raise ConvertError(
                f"the output needs about {text.size(needed)}, but {text.show(folder.parent)} has "
                f"{text.size(free)} free. Make room, or store less with --resize or --encoded. "
                "On a file system that compresses, add --nocheck-space."
            )
