"""What limits a run, from the time that each stage spent busy and waiting."""

from dataclasses import dataclass, field
from typing import Any

from convert import text
from convert.catalog import FORMATS
from convert.decode.kernel import library
from convert.job import Job, stores_encoded
from convert.stats import Metrics
from convert.storage.profile import StorageProfile
from convert.system import resources

_CPU_STAGES = ("decode", "resize", "serialize")
_LIMITING = 0.25  # A stage that costs the run less than this is not its limit.
_LARGE_FILE = 1_000_000


@dataclass(frozen=True)
class Circumstances:
    """What the advice must take into account."""

    job: Job
    device: str
    read_order: str
    profile: StorageProfile
    cores: int = field(default_factory=resources.usable_cores)


class _Shares:
    """The run's time, split by what it was spent on. The shares add up to 1."""

    def __init__(self, metrics: Metrics, threads: int) -> None:
        seconds = metrics.seconds
        cpu = sum(seconds[stage] for stage in _CPU_STAGES)
        writers = seconds["write"] + seconds["write_wait"]
        self.writer_busy = seconds["write"] / writers if writers else 0
        # Workers also idle behind a slow batch of another's, and then the writer idles too.
        held_up = seconds["idle"] * self.writer_busy
        workers = cpu + seconds["read"] + held_up
        converting = writers / max(1, threads)
        sweeping = seconds["sweep_read"] + seconds["sweep_write"]
        self.seconds = converting + sweeping
        scale = converting / workers if workers else 0
        parts = {stage: seconds[stage] * scale for stage in _CPU_STAGES}
        parts["read"] = seconds["read"] * scale + seconds["sweep_read"]
        parts["write"] = held_up * scale + seconds["sweep_write"]
        total = sum(parts.values())
        self.of = {stage: part / total if total else 0 for stage, part in parts.items()}
        self.cpu = sum(self.of[stage] for stage in _CPU_STAGES)
        self.reading_seconds = seconds["sweep_read"] or converting


def bottleneck(metrics: Metrics, writers: int, setting: Circumstances) -> str | None:
    shares = _Shares(metrics, writers)
    read, write = shares.of["read"], shares.of["write"]
    if not read + write + shares.cpu:
        return None
    if max(read, write) < _LIMITING:
        return "decode"
    if write > read:
        return "write"
    return "read-bandwidth" if _is_bandwidth(metrics, shares, setting) else "read-latency"


def _is_bandwidth(metrics: Metrics, shares: _Shares, setting: Circumstances) -> bool:
    """Whether the storage spends its time moving bytes, and not finding them."""
    profile, reads = setting.profile, metrics.latencies.total()
    if setting.read_order == "archive":
        return True
    if not reads:
        return False
    size, latency = metrics.counts["bytes_read"] / reads, metrics.seconds["in_flight"] / reads
    if profile.seconds_per_byte is None:
        pace = shares.reading_seconds / reads
        return size >= _LARGE_FILE or (setting.read_order == "disk" and pace < profile.latency / 3)
    moving = size * profile.seconds_per_byte
    if moving * reads < shares.reading_seconds / 2:
        return False
    # Many streams at once may add up to that without the storage being full, but then none waits.
    return (
        setting.read_order == "disk"
        or moving > profile.latency / 2
        or latency > 2 * profile.latency
    )


def figures(metrics: Metrics, writers: int, setting: Circumstances) -> dict[str, Any]:
    if not (limit := bottleneck(metrics, writers, setting)):
        return {}
    shares, seconds = _Shares(metrics, writers), metrics.seconds
    fed = seconds["read"] + seconds["idle"]
    busy_and_waiting = {
        "read": (seconds["in_flight"], max(0, shares.seconds - seconds["in_flight"])),
        "decode": (seconds["decode"], fed),
        "resize": (seconds["resize"], 0.0),
        "serialize": (seconds["serialize"], 0.0),
        "write": (seconds["write"] + seconds["sweep_write"], seconds["write_wait"]),
    }
    return {
        "bottleneck": limit,
        "verdict": _sentence(limit, metrics, shares, setting),
        "stages": {
            stage: {"share": shares.of[stage], "busy_seconds": busy, "waiting_seconds": waiting}
            for stage, (busy, waiting) in busy_and_waiting.items()
        },
        "read_latency_ms": {f"p{p}": metrics.latency_at(p / 100) * 1000 for p in (50, 90, 99)},
    }


def _sentence(limit: str, metrics: Metrics, shares: _Shares, setting: Circumstances) -> str:
    read, write = shares.of["read"], shares.of["write"]
    waiting = f"{read:.0%} of the time goes to waiting for reads"
    if limit == "decode":
        what, evidence = "Decoding", f"{shares.cpu:.0%} of the time goes to the pixels"
        change = _faster_decoding(metrics, setting)
        # With decoding free, the other stages and the writer's own work would remain.
        gain = 1 / max(1 - shares.cpu, _writer_cpu(metrics), 0.001)
        if change.startswith("--workers"):
            gain = min(gain, setting.cores / (setting.job.workers or 1))
    elif limit == "write":
        what, evidence = "Writing", f"{write:.0%} of the time goes to waiting for the output"
        change, gain = _faster_writing(metrics, setting), 1 / max(1 - write, 0.001)
    else:
        gain = 1 / max(1 - read, 0.001)
        if limit == "read-latency":
            what = "Read latency"
            evidence = f"{waiting}, which take {metrics.latency_at(0.5) * 1000:,.1f} ms each"
            change = _fewer_waits(setting)
        else:
            what, change = "Read bandwidth", "faster storage for ROOT"
            rate = text.size(metrics.counts["bytes_read"] / max(shares.reading_seconds, 1e-6))
            evidence = f"{waiting}, which bring {rate}/s"
    return (
        f"{what} limits this run: {evidence}, so {change} would help most, "
        f"making it {gain:,.1f} times as fast at best."
    ) + (_kernel_hint(metrics, setting) if limit == "decode" else "")


def _kernel_hint(metrics: Metrics, setting: Circumstances) -> str:
    if setting.device != "cpu" or setting.job.cluster is not None:
        return ""  # This machine's kernel says nothing of the nodes'.
    if metrics.counts["kernel_decoded"]:
        return " The JPEG kernel is in use."
    if not (missing := library.why_not()):
        return ""
    return f" The faster JPEG kernel is not in use, as {missing[0]}." + (
        f" {missing[1]}." if missing[1] else ""
    )


def _writer_cpu(metrics: Metrics) -> float:
    return metrics.seconds["write_cpu"] / (
        metrics.seconds["write"] + metrics.seconds["write_wait"] or 1
    )


def _faster_decoding(metrics: Metrics, setting: Circumstances) -> str:
    job = setting.job
    # The kernel's `linear` is as quick as libjpeg-turbo's scaled decoding.
    is_quick = job.resample == "fast" or (
        job.resample == "linear" and metrics.counts["kernel_decoded"] > 0
    )
    if job.resize and not is_quick and setting.profile.file_bytes > _LARGE_FILE:
        return "--resample fast"
    if job.cluster is not None:
        return "adding nodes"
    if job.workers is not None and job.workers < setting.cores:
        return f"--workers {setting.cores}"
    return "adding GPUs with --gpus" if setting.device == "gpu" else "more cores"


def _faster_writing(metrics: Metrics, setting: Circumstances) -> str:
    seconds, job = metrics.seconds, setting.job
    if seconds["sweep_write"] > seconds["write"]:
        return "a faster disk for --scratch"
    if seconds["write_cpu"] > 0.6 * seconds["write"] and FORMATS[job.to].shard_is != "split":
        return "more --shards, each with a writer of its own,"
    smaller = FORMATS[job.to].encodings != () and not stores_encoded(job)
    return "a faster disk for OUT" + (", or writing less with --encoded," if smaller else "")


def _fewer_waits(setting: Circumstances) -> str:
    if setting.read_order == "list" and setting.profile.has_slow_seeks:
        return "--read-order disk"
    if setting.job.readers is not None:
        return "dropping --readers"
    return "packing the images into one tar, which is read in order,"
