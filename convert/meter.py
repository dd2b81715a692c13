"""Where a run's time went. Meters add up across workers and machines."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from time import perf_counter


@dataclass
class Meter:
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    counts: Counter[str] = field(default_factory=Counter)
    _lap_start: float = field(default_factory=perf_counter)

    def lap(self, stage: str) -> None:
        """Charge the time since the last lap to `stage`."""
        now = perf_counter()
        self.seconds[stage] += now - self._lap_start
        self._lap_start = now

    def add(self, other: "Meter") -> None:
        for stage, seconds in other.seconds.items():
            self.seconds[stage] += seconds
        self.counts.update(other.counts)
