"""What limits a run, the change that would help most, and what that would gain."""

import math
from typing import Any, NamedTuple

from convert import text
from convert.decode.kernel import library
from convert.report.stage_load import Load

TOO_SHORT = "The run was too short to tell what limits it."
_SHORTEST_SECONDS = 2
# A smaller gain is noise, and a larger one is too far from what was measured.
_SMALLEST_GAIN, _LARGEST_GAIN = 1.15, 8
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


class _Change(NamedTuple):
    """Something that the user can do, and the seconds that the slowest stage would then need."""

    action: str
    seconds: float
    proviso: str = ""


def figures(load: Load) -> dict[str, Any]:
    """Fields of a Result."""
    if not (load.slowest and load.images):
        return {}
    found = load.figures() | {"bottleneck": load.bottleneck()}
    if load.seconds < _SHORTEST_SECONDS:
        return found | {"verdict": TOO_SHORT, "capacities": {}}
    advice, gain = _advice(load, load.slowest)
    limit = f"{_title(load, load.slowest)} limits this run, at {_rate(load, load.slowest)}."
    sentences = [limit, advice, *_other_hints(load)]
    return found | {"verdict": " ".join(filter(None, sentences)), "gain": gain}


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
        return f"{_title(load, next_slowest)} is nearly as busy, so one change gains little.", 1
    advice = f"{change.action} would make it {gain:.1f} times as fast{change.proviso}"
    if change.seconds <= others.get(next_slowest, 0):
        advice += f"; then {_name(load, next_slowest)} is the limit, at {_rate(load, next_slowest)}"
    return advice + ".", gain


def _name(load: Load, stage: str) -> str:
    """The workers are named for what takes most of their time."""
    seconds = load.metrics.seconds
    is_encoding = stage == "decode" and seconds.encode > seconds.working / 2
    return "encoding" if is_encoding else _STAGES[stage]


def _title(load: Load, stage: str) -> str:
    return (name := _name(load, stage))[0].upper() + name[1:]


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
    if load.setup.device != "cpu":  # DALI decodes the whole image, whatever the resampling.
        share = load.metrics.seconds.check / (load.metrics.seconds.worker_cpu or math.inf)
        hint = f"Checking JPEGs for damage is {share:.0%} of that work; --nocheck-jpegs skips it."
        return [hint] if share > _LARGE_SHARE else []
    # The kernel's `linear` is as quick as libjpeg-turbo's scaled decoding.
    is_quick = policy.resample == "fast" or (policy.resample == "linear" and by_kernel)
    may_reduce = policy.resize and not is_quick and load.setup.profile.file_bytes > _LARGE_FILE
    hints = ["--resample fast would help too."] if may_reduce else []
    # This machine's kernel says nothing of a cluster's.
    if load.setup.runtime.cluster is None:
        hints.append("The JPEG kernel is in use." if by_kernel else library.absence())
    return hints
