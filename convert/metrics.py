"""Where a run's time goes. None of it reaches the output, and all of it adds up."""

import json
import math
import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Self

from convert.stats import RecordStats

_STEPS_PER_DOUBLING = 8
WORKER_STAGES = ("read", "plan", "decode", "resize", "transform", "encode", "serialize")


@dataclass
class Seconds:
    """Summed over all workers, writers or machines."""

    read: float = 0
    """In which a worker waited for a file."""
    plan: float = 0
    decode: float = 0
    resize: float = 0
    transform: float = 0
    encode: float = 0
    serialize: float = 0
    check: float = 0
    """The part of decoding that checks JPEGs before DALI gets them."""
    dali: float = 0
    worker_cpu: float = 0
    in_flight: float = 0
    """Of all reads from ROOT, each from its start to its end."""
    read_asleep: float = 0
    """The part of that in which the storage, and no core, was at work."""
    write: float = 0
    write_wait: float = 0
    """In which a writer waited for records."""
    disk: float = 0
    main_cpu: float = 0
    converting: float = 0
    """By the clock, after any sweep."""
    listing: float = 0
    sweep_read: float = 0
    sweep_write: float = 0

    @property
    def working(self) -> float:
        """Of the workers, without their waits for files."""
        return self.plan + self.decode + self.resize + self.transform + self.encode + self.serialize


@dataclass
class Counts:
    """Of this run alone. `Result` describes those of the decoders."""

    images: int = 0
    swept: int = 0
    bytes_read: int = 0
    bytes_decoded: int = 0
    bytes_written: int = 0
    cpu_decoded: int = 0
    dali_fell_back: int = 0
    gpu_decoded: int = 0
    hardware_decoded: int = 0
    kernel_decoded: int = 0


@dataclass
class Metrics:
    """What one batch, or any number of them, took."""

    seconds: Seconds = field(default_factory=Seconds)
    counts: Counts = field(default_factory=Counts)
    latencies: Counter[int] = field(default_factory=Counter)
    """A histogram of the source's reads, on a logarithmic scale."""
    _lap_start: float = field(default_factory=perf_counter)

    def lap(self) -> float:
        """The seconds since the last lap."""
        start, self._lap_start = self._lap_start, perf_counter()
        return self._lap_start - start

    def source_read(self, size: int, seconds: float) -> None:
        self.counts.bytes_read += size
        self.seconds.in_flight += seconds
        self.latencies[round(_STEPS_PER_DOUBLING * math.log2(max(seconds, 1e-7)))] += 1

    def latency_at(self, share: float) -> float:
        """The seconds within which this share of the reads ended, to within 5%."""
        left = share * self.latencies.total()
        for step, reads in sorted(self.latencies.items()):
            if (left := left - reads) <= 0:
                return float(2 ** (step / _STEPS_PER_DOUBLING))
        return 0

    def add(self, other: "Metrics") -> None:
        self.seconds = _combined(operator.add, self.seconds, other.seconds)
        self.counts = _combined(operator.add, self.counts, other.counts)
        self.latencies.update(other.latencies)

    def take(self) -> "Metrics":
        """Return the totals and reset them. The current lap keeps running."""
        taken = Metrics(self.seconds, self.counts, self.latencies)
        self.seconds, self.counts, self.latencies = Seconds(), Counts(), Counter()
        return taken

    def since(self, earlier: "Metrics") -> "Metrics":
        return Metrics(
            _combined(_growth, self.seconds, earlier.seconds),
            _combined(_growth, self.counts, earlier.counts),
            self.latencies - earlier.latencies,
        )

    def scaled(self, scale: float) -> "Metrics":
        """The time and reads of `scale` times as many images."""
        return Metrics(
            _combined(lambda seconds: seconds * scale, self.seconds),
            _combined(lambda count: round(count * scale), self.counts),
            Counter({step: round(reads * scale) for step, reads in self.latencies.items()}),
        )


def _combined(function: Callable[..., float], *parts: Any) -> Any:
    """Field by field."""
    return type(parts[0])(*map(function, *(vars(part).values() for part in parts)))


def _growth(now: float, before: float) -> float:
    return max(0, now - before)


@dataclass
class Status:
    """How far a run has come, on one machine or on all."""

    stats: RecordStats = field(default_factory=RecordStats)
    metrics: Metrics = field(default_factory=Metrics)
    workers: int = 0
    writers: int = 0
    to_sweep: int = 0
    """The files that a first phase has to read, while there is such a phase."""

    def add(self, other: "Status") -> None:
        self.stats.add(other.stats, pixels=False)
        self.metrics.add(other.metrics)
        self.workers += other.workers
        self.writers += other.writers
        self.to_sweep += other.to_sweep

    def encode(self) -> str:
        metrics = self.metrics
        parts = [vars(metrics.seconds), vars(metrics.counts), list(metrics.latencies.items())]
        return json.dumps(vars(self) | {"stats": self.stats.encode()[0], "metrics": parts})

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        fields = json.loads(encoded)
        seconds, counts, latencies = fields.pop("metrics")
        metrics = Metrics(Seconds(**seconds), Counts(**counts), Counter(dict(latencies)))
        return cls(RecordStats.decode(fields.pop("stats"), b""), metrics, **fields)
