"""How busy each stage of a run was, and so how fast it could go."""

from dataclasses import dataclass, field
from typing import Any

from convert.catalog import FormatInfo
from convert.metrics import WORKER_STAGES, Status
from convert.policy import ImagePolicy
from convert.runtime import Runtime
from convert.storage.profile import StorageProfile
from convert.system import resources

_READ_BOUND = 0.25  # Workers that wait for files this much of their time are held up by them.
_SATURATED = 0.85
_LARGE_FILE = 1_000_000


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
        if self.slowest == "read":
            return "read-bandwidth" if self._is_bandwidth() else "read-latency"
        if self.slowest is None:
            return None
        return "decode" if self.slowest in ("decode", "gpu") else "write"

    def figures(self) -> dict[str, Any]:
        """Fields of a Result."""
        capacities = {}
        for stage in filter(self.busy.get, ("read", "scratch", "decode", "gpu", "write", "main")):
            found = {
                "busy": self.busy[stage] / self.seconds,
                "images_per_second": self.rate(stage),
            }
            if stage not in ("decode", "gpu", "main"):
                found["bytes_per_second"] = self.bytes_per_second(stage)
            capacities[stage] = found
        latencies = {f"p{p}": self.metrics.latency_at(p / 100) * 1000 for p in (50, 90, 99)}
        return {"capacities": capacities, "stages": self._stages(), "read_latency_ms": latencies}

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

    def _stages(self) -> dict[str, dict[str, float]]:
        """The run's time, split by what it was spent on. The shares add up to 1."""
        seconds = self.metrics.seconds
        parts = {stage: getattr(seconds, stage) for stage in WORKER_STAGES}
        idle = max(0, self.workers * self.converting - sum(parts.values()))
        # Workers also idle behind another worker's slow batch, and then the writer idles too.
        writing = seconds.write + seconds.write_wait
        parts["write"] = idle * seconds.write / (writing or 1)
        scale = self.converting / (sum(parts.values()) or 1)
        parts = {stage: part * scale for stage, part in parts.items()}
        parts["read"] += self.first_phase.get("read", 0)
        parts["write"] += self.first_phase.get("scratch", 0)
        busy_and_waiting = {
            "read": (seconds.in_flight, max(0, self.seconds - seconds.in_flight)),
            "plan": (seconds.plan, 0.0),
            "decode": (seconds.decode, seconds.read + idle),
            "resize": (seconds.resize, 0.0),
            "encode": (seconds.encode, 0.0),
            "serialize": (seconds.serialize, 0.0),
            "write": (seconds.write + seconds.sweep_write, seconds.write_wait),
        }
        return {
            stage: {
                "share": parts[stage] / self.seconds,
                "busy_seconds": busy,
                "waiting_seconds": waiting,
            }
            for stage, (busy, waiting) in busy_and_waiting.items()
        }
