"""What a run counts. All of it adds up across batches, workers and machines, in any order."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.picture import Shape

_STEPS_PER_DOUBLING = 8


@dataclass
class Metrics:
    """Where the time went, and how much was read. None of it reaches the output."""

    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    counts: Counter[str] = field(default_factory=Counter)
    latencies: Counter[int] = field(default_factory=Counter)
    """A histogram of the source's reads, on a logarithmic scale."""
    examples: dict[str, str] = field(default_factory=dict)
    """An image's name for each count that `note` has raised."""
    _lap_start: float = field(default_factory=perf_counter)

    def note(self, what: str, name: bytes) -> None:
        """Count something about an image that the user will be warned of."""
        self.counts[what] += 1
        _add_examples(self.examples, {what: text.show(name)})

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

    def take(self) -> "Metrics":
        """Return the totals and reset them. The current lap keeps running."""
        taken = Metrics(self.seconds, self.counts, self.latencies)
        self.seconds, self.counts, self.latencies = defaultdict(float), Counter(), Counter()
        return taken

    def since(self, earlier: "Metrics") -> "Metrics":
        change = Metrics(counts=self.counts - earlier.counts)
        change.latencies = self.latencies - earlier.latencies
        for stage, seconds in self.seconds.items():
            change.seconds[stage] = max(0, seconds - earlier.seconds.get(stage, 0))
        return change

    def scaled(self, scale: float) -> "Metrics":
        """The time and reads of `scale` times as many images."""
        whole = Metrics(counts=Counter({name: round(n * scale) for name, n in self.counts.items()}))
        whole.seconds.update({stage: seconds * scale for stage, seconds in self.seconds.items()})
        whole.latencies.update({step: round(n * scale) for step, n in self.latencies.items()})
        return whole

    def encode(self) -> list[Any]:
        return [self.seconds, self.counts, list(self.latencies.items())]

    @classmethod
    def decode(cls, fields: list[Any]) -> Self:
        return cls(defaultdict(float, fields[0]), Counter(fields[1]), Counter(dict(fields[2])))


def _add_examples(examples: dict[str, str], more: dict[str, str]) -> None:
    """The first name in the alphabet is kept, so that timing does not choose it."""
    for what, name in more.items():
        examples[what] = min(name, examples.get(what, name))


def sums_type(images: int) -> np.dtype[Any]:
    """The narrowest integer type that holds the pixel sums of so many images."""
    return np.min_scalar_type(255 * images).newbyteorder("<")


@dataclass
class RecordStats:
    """Totals over some records. Checkpoints store them, so a resumed run has the same."""

    written: int = 0
    record_bytes: int = 0
    skipped_labels: Counter[int] = field(default_factory=Counter)
    shapes: dict[Shape, str] = field(default_factory=dict)
    """The smallest and largest along each axis, each with an image that has it."""
    sums: NDArray[np.unsignedinteger[Any]] | None = None
    """The sum of each pixel over all images, for the mean."""
    squares: list[int] = field(default_factory=list)
    """Each channel's sum of squares, for the standard deviation."""
    counts: Counter[str] = field(default_factory=Counter)
    """What happened to images and boxes, such as "boxes_clipped"."""
    examples: dict[str, str] = field(default_factory=dict)
    """An image's name for some of the counts."""
    dropped_labels: Counter[int] = field(default_factory=Counter)
    """Of the sound images that are left out because a later split has the same file."""

    @property
    def skipped(self) -> int:
        return self.skipped_labels.total()

    @property
    def dropped(self) -> int:
        return self.dropped_labels.total()

    @property
    def done(self) -> int:
        return self.written + self.skipped + self.dropped

    def add(self, other: "RecordStats", pixels: bool = True) -> None:
        self.written += other.written
        self.record_bytes += other.record_bytes
        self.skipped_labels.update(other.skipped_labels)
        self.dropped_labels.update(other.dropped_labels)
        self.counts.update(other.counts)
        _add_examples(self.examples, other.examples)
        self.shapes = extremes(other.shapes | self.shapes)
        if other.sums is None or not pixels:
            return
        if self.sums is None:
            self.sums, self.squares = other.sums.astype(np.uint64), list(other.squares)
        else:
            self.sums += other.sums
            self.squares = [a + b for a, b in zip(self.squares, other.squares, strict=True)]

    def shape_ranges(self) -> dict[str, list[int]]:
        axes = zip(("channels", "height", "width"), zip(*self.shapes, strict=True), strict=False)
        return {axis: [min(sides), max(sides)] for axis, sides in axes}

    def channel_statistics(self) -> tuple[list[float], list[float]]:
        """Each channel's mean and standard deviation."""
        assert self.sums is not None
        count = self.written * self.sums[0].size
        totals = [int(plane.sum()) for plane in self.sums]
        spreads = [count * q - total**2 for q, total in zip(self.squares, totals, strict=True)]
        return [total / count for total in totals], [spread**0.5 / count for spread in spreads]

    def encode(self) -> tuple[dict[str, Any], bytes]:
        """As JSON values, and the pixel sums apart."""
        fields = {
            "written": self.written,
            "record_bytes": self.record_bytes,
            "skipped_labels": list(self.skipped_labels.items()),
            "dropped_labels": list(self.dropped_labels.items()),
            "shapes": list(self.shapes.items()),
            "sums_shape": None if self.sums is None else self.sums.shape,
            "squares": self.squares,
            "counts": self.counts,
            "examples": self.examples,
        }
        if self.sums is None:
            return fields, b""
        return fields, self.sums.astype(sums_type(self.written)).tobytes()

    @classmethod
    def decode(cls, fields: dict[str, Any], sums: bytes) -> Self:
        """Raises ValueError or TypeError if the sums do not fit their shape."""
        pixels = None
        if shape := fields["sums_shape"]:
            width = len(sums) // math.prod(shape)
            pixels = np.frombuffer(sums, f"<u{width}").reshape(shape).astype(np.uint64)
        return cls(
            fields["written"],
            fields["record_bytes"],
            Counter(dict(fields["skipped_labels"])),
            {tuple(shape): example for shape, example in fields["shapes"]},
            pixels,
            fields["squares"],
            Counter(fields["counts"]),
            {what: str(name) for what, name in dict(fields.get("examples", {})).items()},
            Counter(dict(fields.get("dropped_labels", ()))),
        )


def extremes(shapes: dict[Shape, str]) -> dict[Shape, str]:
    """Only the shapes that are smallest or largest along some axis."""
    if len(shapes) <= 2:
        return shapes
    kept = [pick(shapes, key=lambda shape: shape[axis]) for axis in range(3) for pick in (min, max)]
    return {shape: shapes[shape] for shape in kept}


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

    def encode(self) -> list[Any]:
        counts = self.workers, self.writers, self.to_sweep
        return [self.stats.encode()[0], self.metrics.encode(), *counts]

    @classmethod
    def decode(cls, stats: dict[str, Any], metrics: list[Any], *counts: int) -> Self:
        return cls(RecordStats.decode(stats, b""), Metrics.decode(metrics), *counts)
