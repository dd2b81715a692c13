"""How busy each stage of a run was, and so how fast it could go."""

from dataclasses import dataclass, field
from typing import Any

from convert.job import Job
from convert.stats import Status
from convert.storage.profile import StorageProfile
from convert.system import resources

_CPU_STAGES = ("decode", "resize", "serialize")
_STARVED = 0.25  # Workers that wait for files this much of their time are held up by them.
_SATURATED = 0.85
_LARGE_FILE = 1_000_000


@dataclass(frozen=True)
class Circumstances:
    """What the advice must take into account."""

    job: Job
    device: str
    read_order: str
    profile: StorageProfile
    cores: int = field(default_factory=resources.usable_cores)


class Load:
    """The seconds that each stage would need for a run's images if no other held it up."""

    def __init__(self, status: Status, setting: Circumstances) -> None:
        self.metrics, self.setting, self.workers = status.metrics, setting, max(1, status.workers)
        seconds, job = status.metrics.seconds, setting.job
        machines = 1 if job.cluster is None else max(1, status.writers)
        self.images = status.metrics.counts["images"]
        self.cores = setting.cores if job.cluster is None else self.workers
        self.converting = seconds["converting"] / machines
        self.on_all_cores = (seconds["worker_cpu"] + seconds["main_cpu"]) / self.cores
        working = sum(seconds[stage] for stage in _CPU_STAGES) / self.workers
        needs = {
            "read": self._reading(),
            "decode": max(working, self.on_all_cores),
            "write": seconds["disk"] / machines,
            "main": seconds["main_cpu"] / machines,
        }
        if setting.device == "gpu":  # A worker's time is then largely a wait for the GPU.
            needs["decode"] = self.on_all_cores
            # And DALI's time is the GPU's only while its threads get the cores that they want.
            if self.on_all_cores < _SATURATED * self.converting:
                needs["gpu"] = seconds["dali"] / self.workers
        self.together = {name: min(need, self.converting) for name, need in needs.items() if need}
        """The stages that work at the same time."""
        first = {"read": seconds["sweep_read"], "scratch": seconds["sweep_write"]}
        self.before = {name: need / machines for name, need in first.items() if need}
        """Those of a first phase, which take turns."""
        self.seconds = sum(self.before.values()) + self.converting
        self.needs = self.together | self.before
        self.slowest = max(self.needs, key=self.needs.__getitem__, default=None)

    def rate(self, stage: str) -> float:
        return self.images / self.needs[stage]

    def bytes_per_second(self, stage: str) -> float:
        moved = "bytes_written" if stage == "write" else "bytes_read"
        return self.metrics.counts[moved] / self.needs[stage]

    def bottleneck(self) -> str | None:
        if self.slowest == "read":
            return "read-bandwidth" if self._is_bandwidth() else "read-latency"
        return self.slowest and ("decode" if self.slowest in ("decode", "gpu") else "write")

    def figures(self) -> dict[str, Any]:
        """Fields of a Result."""
        capacities = {}
        for stage in filter(self.needs.get, ("read", "scratch", "decode", "gpu", "write", "main")):
            found = {
                "busy": self.needs[stage] / self.seconds,
                "images_per_second": self.rate(stage),
            }
            if stage not in ("decode", "gpu", "main"):
                found["bytes_per_second"] = self.bytes_per_second(stage)
            capacities[stage] = found
        latencies = {f"p{p}": self.metrics.latency_at(p / 100) * 1000 for p in (50, 90, 99)}
        return {"capacities": capacities, "stages": self._stages(), "read_latency_ms": latencies}

    def _reading(self) -> float:
        """Nothing, if the source kept up and nothing tells how much more it could give."""
        seconds, setting = self.metrics.seconds, self.setting
        if seconds["read"] / self.workers >= _STARVED * self.converting:
            return self.converting
        if setting.read_order != "list" or not seconds["read_asleep"]:
            return 0
        if setting.profile.has_slow_seeks:
            return self.images / setting.profile.random_rate
        return seconds["read_asleep"] / setting.job.readers if setting.job.readers else 0

    def _is_bandwidth(self) -> bool:
        """Whether the storage spends its time moving bytes, and not finding them."""
        profile, order = self.setting.profile, self.setting.read_order
        if order == "archive":
            return True
        if not (reads := self.metrics.latencies.total()):
            return False
        size, pace = self.metrics.counts["bytes_read"] / reads, self.needs["read"] / reads
        if profile.seconds_per_byte is None:
            return size >= _LARGE_FILE or (order == "disk" and pace < profile.latency / 3)
        if (moving := size * profile.seconds_per_byte) < pace / 2:
            return False
        # Many streams may add up to that without the storage being full, but then none waits.
        queues = self.metrics.seconds["in_flight"] / reads > 2 * profile.latency
        return order == "disk" or moving > profile.latency / 2 or queues

    def _stages(self) -> dict[str, dict[str, float]]:
        """The run's time, split by what it was spent on. The shares add up to 1."""
        seconds = self.metrics.seconds
        parts = {stage: seconds[stage] for stage in ("read", *_CPU_STAGES)}
        # Workers also idle behind a slow batch of another's, and then the writer idles too.
        writing = seconds["write"] + seconds["write_wait"]
        parts["write"] = seconds["idle"] * seconds["write"] / (writing or 1)
        scale = self.converting / (sum(parts.values()) or 1)
        parts = {stage: part * scale for stage, part in parts.items()}
        parts["read"] += self.before.get("read", 0)
        parts["write"] += self.before.get("scratch", 0)
        busy_and_waiting = {
            "read": (seconds["in_flight"], max(0, self.seconds - seconds["in_flight"])),
            "decode": (seconds["decode"], seconds["read"] + seconds["idle"]),
            "resize": (seconds["resize"], 0.0),
            "serialize": (seconds["serialize"], 0.0),
            "write": (seconds["write"] + seconds["sweep_write"], seconds["write_wait"]),
        }
        return {
            stage: {
                "share": parts[stage] / self.seconds,
                "busy_seconds": busy,
                "waiting_seconds": waiting,
            }
            for stage, (busy, waiting) in busy_and_waiting.items()
        }
