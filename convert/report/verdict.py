"""What limits a run, the change that would help most, and what that would gain."""

import math
from typing import Any, NamedTuple

from convert import text
from convert.catalog import FORMATS
from convert.decode.kernel import library
from convert.job import stores_encoded
from convert.report.load import Load

TOO_SHORT = "The run was too short to tell what limits it."
_SHORTEST_SECONDS = 2
# Less is noise, and more is too far from what was measured.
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


class Change(NamedTuple):
    """Something that the user can do, and the seconds that the slowest stage would then need."""

    words: str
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
    limit = f"{_title(load.slowest)} limits this run, at {_rate(load, load.slowest)}."
    sentences = [limit, advice, *_hints(load)]
    return found | {"verdict": " ".join(filter(None, sentences)), "gain": gain}


def _advice(load: Load, slowest: str) -> tuple[str, float]:
    others = {stage: need for stage, need in load.together.items() if stage != slowest}
    following = max(others, key=others.__getitem__, default=slowest)
    floor = max(others.get(following, 0), load.needs[slowest] / _LARGEST_GAIN)
    if slowest in load.before:  # The second phase will take as long as it did.
        change, floor = _CHANGES[slowest](load, min(floor, load.before[slowest] / 2)), 0
    else:
        change = _CHANGES[slowest](load, floor)
    gain = load.seconds / (load.seconds - load.needs[slowest] + max(change.seconds, floor))
    if gain < _SMALLEST_GAIN:
        return f"{_title(following)} is nearly as busy, so one change gains little.", 1
    advice = f"{change.words} would make it {gain:.1f} times as fast{change.proviso}"
    if change.seconds <= others.get(following, 0):
        advice += f"; then {_STAGES[following]} is the limit, at {_rate(load, following)}"
    return advice + ".", gain


def _title(stage: str) -> str:
    return _STAGES[stage][0].upper() + _STAGES[stage][1:]


def _rate(load: Load, stage: str) -> str:
    return f"{load.rate(stage):,.0f} images/s"


def _faster_decoding(load: Load, wanted: float) -> Change:
    job, need = load.setting.job, load.needs["decode"]
    if job.cluster is not None:
        return Change("Twice the nodes", need / 2, ", if the shared storage keeps up")
    from_storage = load.metrics.seconds["read_asleep"] > load.converting / 10
    proviso = ", if ROOT keeps up" if from_storage and "read" not in load.needs else ""
    if job.workers and job.workers < load.cores:
        seconds = max(need * job.workers / load.cores, load.on_all_cores)
        return Change(f"--workers {load.cores}", seconds, proviso)
    return Change(f"About {_more(load.cores, need / wanted, 'core')}", wanted, proviso)


def _more_gpus(load: Load, wanted: float) -> Change:
    job, need = load.setting.job, load.needs["gpu"]
    if job.cluster is not None:
        return Change("Twice the GPUs", need / 2, ", if the shared storage keeps up")
    more = _more(len(set(job.gpus or [0])), need / wanted, "GPU")
    return Change(f"About {more}, named with --gpus,", wanted)


def _more(present: int, factor: float, noun: str) -> str:
    return text.count(max(1, math.ceil(present * factor) - present), f"more {noun}")


def _faster_reading(load: Load, wanted: float) -> Change:
    setting, proviso = load.setting, ", if the storage keeps up"
    if load.bottleneck() == "read-bandwidth":
        return _faster_disk(load, "read", "Storage for ROOT that gives", wanted)
    if setting.read_order == "list" and setting.profile.has_slow_seeks:
        sweep = load.images / setting.profile.disk_rate
        return Change("--read-order disk", sweep + wanted)
    if setting.job.readers is not None:
        return Change("Dropping --readers", wanted, proviso)
    return Change("Packing the images into one tar", wanted, proviso)


def _faster_disk(load: Load, stage: str, words: str, wanted: float) -> Change:
    rate = load.bytes_per_second(stage) * load.needs[stage] / wanted
    return Change(f"{words} {text.size(rate)}/s", wanted)


def _more_processes(load: Load, wanted: float) -> Change:
    if FORMATS[load.setting.job.to].shard_is == "split":
        return Change("A faster core", wanted)
    count = math.ceil(load.needs["main"] / wanted)
    return Change(f"Converting {count} --shards at once, each with --only-shard,", wanted)


_CHANGES = {
    "read": _faster_reading,
    "scratch": lambda load, s: _faster_disk(load, "scratch", "A disk for --scratch that takes", s),
    "decode": _faster_decoding,
    "gpu": _more_gpus,
    "write": lambda load, s: _faster_disk(load, "write", "A disk for OUT that takes", s),
    "main": _more_processes,
}


def _hints(load: Load) -> list[str]:
    """What would also help, by how much nothing in this run tells."""
    job, by_kernel = load.setting.job, load.metrics.counts["kernel_decoded"] > 0
    if load.slowest == "write" and FORMATS[job.to].encodings != () and not stores_encoded(job):
        return ["--encoded would write less."]
    if load.slowest != "decode":
        return []
    if load.setting.device != "cpu":  # DALI decodes the whole image, whatever the resampling.
        share = load.metrics.seconds["check"] / (load.metrics.seconds["worker_cpu"] or math.inf)
        hint = f"Checking JPEGs for damage is {share:.0%} of that work; --nocheck-jpegs skips it."
        return [hint] if share > _LARGE_SHARE else []
    # The kernel's `linear` is as quick as libjpeg-turbo's scaled decoding.
    is_quick = job.resample == "fast" or (job.resample == "linear" and by_kernel)
    may_reduce = job.resize and not is_quick and load.setting.profile.file_bytes > _LARGE_FILE
    hints = ["--resample fast would help too."] if may_reduce else []
    # This machine's kernel says nothing of a cluster's.
    if job.cluster is None:
        hints.append("The JPEG kernel is in use." if by_kernel else library.absence())
    return hints
