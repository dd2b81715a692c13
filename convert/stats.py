"""Where a run's time went. Meters add up across workers and machines."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Self

_STEPS_PER_DOUBLING = 8


@dataclass
class Metrics:
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    counts: Counter[str] = field(default_factory=Counter)
    latencies: Counter[int] = field(default_factory=Counter)
    """A histogram of the source's reads, on a logarithmic scale."""
    _lap_start: float = field(default_factory=perf_counter)

    def lap(self, stage: str) -> None:
        """Charge the time since the last lap to `stage`."""
        now = perf_counter()
        self.seconds[stage] += now - self._lap_start
        self._lap_start = now

    def source_read(self, size: int, seconds: float) -> None:
        self.counts["bytes_read"] += size
        self.seconds["in_flight"] += seconds
        self.latencies[round(_STEPS_PER_DOUBLING * math.log2(max(seconds, 1e-7)))] += 1

    def latency_at(self, share: float) -> float:
        """The seconds within which this share of the reads ended, to within 5%."""
        left = share * self.latencies.total()
        for step, reads in sorted(self.latencies.items()):
            if (left := left - reads) <= 0:
                return float(2 ** (step / _STEPS_PER_DOUBLING))
        return 0

    def add(self, other: "Metrics") -> None:
        for stage, seconds in other.seconds.items():
            self.seconds[stage] += seconds
        self.counts.update(other.counts)
        self.latencies.update(other.latencies)

    def since(self, earlier: "Metrics") -> "Metrics":
        change = Metrics(counts=self.counts - earlier.counts)
        change.latencies = self.latencies - earlier.latencies
        for stage, seconds in self.seconds.items():
            change.seconds[stage] = max(0, seconds - earlier.seconds.get(stage, 0))
        return change

    def scaled(self, scale: float) -> "Metrics":
        """The time and reads of `scale` times as many images."""
        whole = Metrics(counts=Counter(bytes_read=round(self.counts["bytes_read"] * scale)))
        whole.seconds.update({stage: seconds * scale for stage, seconds in self.seconds.items()})
        whole.latencies.update({step: round(n * scale) for step, n in self.latencies.items()})
        return whole

    def encode(self) -> list[Any]:
        return [self.seconds, self.counts, list(self.latencies.items())]

    @classmethod
    def decode(cls, fields: list[Any]) -> Self:
        return cls(defaultdict(float, fields[0]), Counter(fields[1]), Counter(dict(fields[2])))
