"""What limits a run, the change that would help most, and what that would gain."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from convert import text
from convert.catalog import FormatInfo
from convert.decode.kernel import library
from convert.metrics import WORKER_STAGES, Status
from convert.settings import ImagePolicy, Runtime
from convert.storage.profile import StorageProfile
from convert.system import resources

TOO_SHORT = "The run was too short to tell what limits it."
IDLE = "No stage was busy for long, so none of them limits this run."
_SHORTEST_SECONDS, _LEAST_BUSY = 2, 0.25
# A smaller gain is noise, and a larger one is too far from what was measured.
_SMALLEST_GAIN, _LARGEST_GAIN = 1.15, 8
_READ_BOUND = 0.25  # Workers that wait for files this much of their time are held up by them.
_SATURATED = 0.85
_LARGE_FILE = 1_000_000
_LARGE_SHARE = 0.2
_STAGES = {
    "read": "reading",
    "scratch": "the scratch disk",
    "decode": "decoding",
    "gpu": "the GPU",
    "write": "the disk",
    "main": "the main process",
}


@dataclass(frozen=True)
class RunSetup:
    """A run's settings and hardware, which the verdict must take into account."""

    runtime: Runtime
    format: FormatInfo
    policy: ImagePolicy
    device: str
    read_order: str
    profile: StorageProfile
    cores: int = field(default_factory=resources.usable_cores)


class Load:
    """The seconds that each stage would need for a run's images if no other held it up."""

    def __init__(self, status: Status, setup: RunSetup) -> None:
        self.metrics, self.setup, self.workers = status.metrics, setup, max(1, status.workers)
        seconds, runtime = status.metrics.seconds, setup.runtime
        machines = 1 if runtime.cluster is None else max(1, status.writers)
        self.images = status.metrics.counts.images
        self.cores = setup.cores if runtime.cluster is None else self.workers
        self.converting = seconds.converting / machines
        self.cpu_per_core = (seconds.worker_cpu + seconds.main_cpu) / self.cores
        working = seconds.working / self.workers
        busy = {
            "read": self._reading(),
            "decode": max(working, self.cpu_per_core),
            "write": seconds.disk / machines,
            "main": seconds.main_cpu / machines,
        }
        if setup.device == "gpu":  # A worker's time is then largely a wait for the GPU.
            busy["decode"] = self.cpu_per_core
            # DALI's time measures the GPU only while its threads do not wait for cores.
            if self.cpu_per_core < _SATURATED * self.converting:
                busy["gpu"] = seconds.dali / self.workers
        self.concurrent = {name: min(time, self.converting) for name, time in busy.items() if time}
        """The busy seconds of the stages that work at the same time."""
        first = {"read": seconds.sweep_read, "scratch": seconds.sweep_write}
        self.first_phase = {name: time / machines for name, time in first.items() if time}
        """Those of the sweep into buckets, whose stages take turns before converting starts."""
        self.seconds = sum(self.first_phase.values()) + self.converting
        self.busy = self.concurrent | self.first_phase
        self.slowest = max(self.busy, key=self.busy.__getitem__, default=None)

    def rate(self, stage: str) -> float:
        return self.images / self.busy[stage]

    def bytes_per_second(self, stage: str) -> float:
        counts = self.metrics.counts
        return (counts.bytes_written if stage == "write" else counts.bytes_read) / self.busy[stage]

    def bottleneck(self) -> str | None:
        """None if that cannot be told."""
        if self.slowest is None or self.seconds < _SHORTEST_SECONDS:
            return None
        if self.busy[self.slowest] < _LEAST_BUSY * self.seconds:
            return None
        if self.slowest == "read":
            return "read-bandwidth" if self._is_bandwidth() else "read-latency"
        return "decode" if self.slowest in ("decode", "gpu") else "write"

    def capacity(self, stage: str) -> dict[str, float]:
        found = {"busy": self.busy[stage] / self.seconds, "images_per_second": self.rate(stage)}
        if stage in ("read", "scratch", "write"):
            found["bytes_per_second"] = self.bytes_per_second(stage)
        return found

    def time_by_stage(self) -> dict[str, dict[str, float]]:
        """The run's time, split by what it was spent on. The shares add up to 1."""
        seconds = self.metrics.seconds
        busy = {stage: getattr(seconds, stage) for stage in WORKER_STAGES}
        idle = max(0, self.workers * self.converting - sum(busy.values()))
        # Workers also idle behind another worker's slow batch, and then the writer idles too.
        writing = seconds.write + seconds.write_wait
        parts = busy | {"write": idle * seconds.write / (writing or 1)}
        scale = self.converting / (sum(parts.values()) or 1)
        parts = {stage: part * scale for stage, part in parts.items()}
        parts["read"] += self.first_phase.get("read", 0)
        parts["write"] += self.first_phase.get("scratch", 0)
        busy |= {"read": seconds.in_flight, "write": seconds.write + seconds.sweep_write}
        waiting = {
            "read": max(0, self.seconds - seconds.in_flight),
            "decode": seconds.read + idle,
            "write": seconds.write_wait,
        }
        return {
            stage: {
                "share": part / self.seconds,
                "busy_seconds": busy[stage],
                "waiting_seconds": waiting.get(stage, 0.0),
            }
            for stage, part in parts.items()
        }

    def _reading(self) -> float:
        """The busy seconds of reading, or 0 if the source kept up and its capacity is unknown."""
        seconds, setup = self.metrics.seconds, self.setup
        if seconds.read / self.workers >= _READ_BOUND * self.converting:
            return self.converting
        if setup.read_order != "list" or not seconds.read_asleep:
            return 0
        if setup.profile.has_slow_seeks:
            return self.images / setup.profile.random_rate
        return seconds.read_asleep / setup.runtime.readers if setup.runtime.readers else 0

    def _is_bandwidth(self) -> bool:
        """Whether the storage spends its time moving bytes, and not finding them."""
        profile, order = self.setup.profile, self.setup.read_order
        if order == "archive":
            return True
        if not (reads := self.metrics.latencies.total()):
            return False
        size, interval = self.metrics.counts.bytes_read / reads, self.busy["read"] / reads
        if profile.seconds_per_byte is None:
            return size >= _LARGE_FILE or (order == "disk" and interval < profile.latency / 3)
        if (transfer := size * profile.seconds_per_byte) < interval / 2:
            return False
        # Many reads at once can add up to that time on idle storage. They do not queue then.
        queues = self.metrics.seconds.in_flight / reads > 2 * profile.latency
        return order == "disk" or transfer > profile.latency / 2 or queues


class _Change(NamedTuple):
    """Something that the user can do, and the seconds that the slowest stage would then need."""

    action: str
    seconds: float
    proviso: str = ""


def figures(load: Load) -> dict[str, Any]:
    """Fields of a Result."""
    if not (load.slowest and load.images):
        return {}
    found = {
        "bottleneck": load.bottleneck(),
        "stages": load.time_by_stage(),
        "read_latency_ms": {f"p{p}": load.metrics.latency_at(p / 100) * 1000 for p in (50, 90, 99)},
    }
    if load.seconds < _SHORTEST_SECONDS:
        return found | {"verdict": TOO_SHORT}
    capacities = {stage: load.capacity(stage) for stage in _STAGES if stage in load.busy}
    if not load.bottleneck():
        return found | {"capacities": capacities, "verdict": IDLE}
    advice, gain = _advice(load, load.slowest)
    limit = f"{_name(load, load.slowest)} limits this run, at {_rate(load, load.slowest)}."
    sentences = filter(None, [limit, advice, *_other_hints(load)])
    verdict = " ".join(sentence[0].upper() + sentence[1:] for sentence in sentences)
    return found | {"capacities": capacities, "verdict": verdict, "gain": gain}


def _advice(load: Load, slowest: str) -> tuple[str, float]:
    """The sentence that recommends a change, and the speedup that it would give."""
    others = {stage: need for stage, need in load.concurrent.items() if stage != slowest}
    next_slowest = max(others, key=others.__getitem__, default=slowest)
    floor = max(others.get(next_slowest, 0), load.busy[slowest] / _LARGEST_GAIN)
    if slowest in load.first_phase:  # The second phase will take as long as it did.
        change, floor = _CHANGES[slowest](load, min(floor, load.first_phase[slowest] / 2)), 0
    else:
        change = _CHANGES[slowest](load, floor)
    gain = load.seconds / (load.seconds - load.busy[slowest] + max(change.seconds, floor))
    if gain < _SMALLEST_GAIN:
        return f"{_name(load, next_slowest)} is nearly as busy, so one change gains little.", 1
    advice = f"{change.action} would make it {gain:.1f} times as fast{change.proviso}"
    if change.seconds <= others.get(next_slowest, 0):
        advice += f"; then {_name(load, next_slowest)} is the limit, at {_rate(load, next_slowest)}"
    return advice + ".", gain


def _name(load: Load, stage: str) -> str:
    """The workers are named for what takes most of their time."""
    seconds = load.metrics.seconds
    is_encoding = stage == "decode" and seconds.encode > seconds.working / 2
    return "encoding" if is_encoding else _STAGES[stage]


def _rate(load: Load, stage: str) -> str:
    return f"{load.rate(stage):,.0f} images/s"


def _faster_decoding(load: Load, target: float) -> _Change:
    runtime, need = load.setup.runtime, load.busy["decode"]
    if runtime.cluster is not None:
        return _Change("Twice the nodes", need / 2, ", if the shared storage keeps up")
    from_storage = load.metrics.seconds.read_asleep > load.converting / 10
    proviso = ", if ROOT keeps up" if from_storage and "read" not in load.busy else ""
    if runtime.workers and runtime.workers < load.cores:
        seconds = max(need * runtime.workers / load.cores, load.cpu_per_core)
        return _Change(f"--workers {load.cores}", seconds, proviso)
    return _Change(f"About {_more(load.cores, need / target, 'core')}", target, proviso)


def _more_gpus(load: Load, target: float) -> _Change:
    runtime, need = load.setup.runtime, load.busy["gpu"]
    if runtime.cluster is not None:
        return _Change("Twice the GPUs", need / 2, ", if the shared storage keeps up")
    more = _more(len(set(runtime.gpus or [0])), need / target, "GPU")
    return _Change(f"About {more}, named with --gpus,", target)


def _more(present: int, factor: float, noun: str) -> str:
    return text.count(max(1, math.ceil(present * factor) - present), f"more {noun}")


def _faster_reading(load: Load, target: float) -> _Change:
    setup, proviso = load.setup, ", if the storage keeps up"
    if load.bottleneck() == "read-bandwidth":
        return _faster_disk(load, "read", "Storage for ROOT that gives", target)
    if setup.read_order == "list" and setup.profile.has_slow_seeks:
        sweep = load.images / setup.profile.disk_rate
        return _Change("--read-order disk", sweep + target)
    if setup.runtime.readers is not None:
        return _Change("Dropping --readers", target, proviso)
    return _Change("Packing the images into one tar", target, proviso)


def _faster_disk(load: Load, stage: str, action: str, target: float) -> _Change:
    rate = load.bytes_per_second(stage) * load.busy[stage] / target
    return _Change(f"{action} {text.size(rate)}/s", target)


def _more_processes(load: Load, target: float) -> _Change:
    if not load.setup.format.has_shards:
        return _Change("A faster core", target)
    count = math.ceil(load.busy["main"] / target)
    return _Change(f"Converting {count} --shards at once, each with --only-shard,", target)


_CHANGES = {
    "read": _faster_reading,
    "scratch": lambda load, s: _faster_disk(load, "scratch", "A disk for --scratch that takes", s),
    "decode": _faster_decoding,
    "gpu": _more_gpus,
    "write": lambda load, s: _faster_disk(load, "write", "A disk for OUT that takes", s),
    "main": _more_processes,
}


def _other_hints(load: Load) -> list[str]:
    """What would also help, by an amount that this run cannot measure."""
    policy, by_kernel = load.setup.policy, load.metrics.counts.kernel_decoded > 0
    if load.slowest == "write" and load.setup.format.encodings != () and not policy.encoded:
        return ["--encoded would write less."]
    if load.slowest != "decode":
        return []
    seconds = load.metrics.seconds
    if (share := seconds.transform / (seconds.working or math.inf)) > _LARGE_SHARE:
        return [f"--transform is {share:.0%} of that work."]
    if load.setup.device != "cpu":  # DALI decodes the whole image, whatever the resampling.
        share = seconds.check / (seconds.worker_cpu or math.inf)
        hint = f"Checking JPEGs for damage is {share:.0%} of that work; --nocheck-jpegs skips it."
        return [hint] if share > _LARGE_SHARE else []
    is_large = load.setup.profile.file_bytes > _LARGE_FILE
    hint = f"--resample {'draft' if policy.antialiases else 'fast'} would help too."
    hints = [hint] if policy.resize and is_large and not policy.reduces else []
    # This machine's kernel says nothing of a cluster's.
    if load.setup.runtime.cluster is None:
        hints.append("The JPEG kernel is in use." if by_kernel else library.absence())
    return hints
