"""What this process may use of the machine."""

import contextlib
import math
import os
import resource
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

GC_THRESHOLD = 100_000  # More objects than the imports make, as collecting would slow those down.


def usable_cores() -> int:
    """The cores of our affinity mask, cut to the tightest cgroup quota above us."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min([cores, *(math.ceil(quota) for quota in cpu_quotas())]))


def cut_work(items: int, size: int, workers: int) -> list[range]:
    """Runs of items with `size` bytes in all: enough to keep the workers level, and none long."""
    pieces = min(items, max(8 * workers, size // (256 << 20)))
    return [range(items * i // pieces, items * (i + 1) // pieces) for i in range(pieces)]


def cpu_quotas(system: Path = Path("/")) -> Iterator[float]:
    for folder in _cgroups("cpu", system):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
                words = " ".join((folder / name).read_text() for name in files).split()
                quota, period = map(int, words)
                if quota > 0:
                    yield quota / period


def usable_memory(system: Path = Path("/")) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups("memory", system):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
                limits.append(int((folder / name).read_text()))
    return min(limits)


def _cgroups(controller: str, system: Path) -> Iterator[Path]:
    """Our cgroup's folder and those above it, in version 1 and 2. A limit on any of them binds."""
    try:
        lines = (system / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            inner = Path(group.lstrip("/"))
            # Some hosts list `cpuacct,cpu` here, and mount it as `cpu,cpuacct`.
            for mount in {controllers, ",".join(sorted(controllers.split(",")))}:
                for level in (inner, *inner.parents):
                    yield system / "sys/fs/cgroup" / mount / level


def soft_limit(kind: int) -> int:
    soft, _ = resource.getrlimit(kind)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def address_space() -> int:
    """The most memory that a process may map, whether it touches it or not."""
    return min(soft_limit(resource.RLIMIT_AS), soft_limit(resource.RLIMIT_DATA))


def activity(pid: int) -> tuple[str, float]:
    """The state of a process's main thread, such as S for asleep, and its seconds on a core."""
    try:
        fields = Path(f"/proc/{pid}/task/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return "S", 0
    return fields[0], (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class Stopwatch:
    """Times a step of the calling thread, without the time in which others had its core."""

    def __init__(self) -> None:
        self._start = time.perf_counter(), time.thread_time(), *_switches()

    def read(self) -> tuple[float, float]:
        """The seconds on a core, and those asleep."""
        started, computed, slept, displaced = self._start
        computing, (sleeps, displacements) = time.thread_time() - computed, _switches()
        if sleeps == slept and displacements > displaced:
            return computing, 0
        return computing, max(0, time.perf_counter() - started - computing)


def _switches() -> tuple[int, int]:
    """How often this thread has given up its core, and how often it has lost it."""
    usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
    return usage.ru_nvcsw, usage.ru_nivcsw


def fill_standard_descriptors() -> None:
    """With standard error closed, a store would get its number, and libraries' complaints too."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def spare_files(wanted: int) -> int:
    """How many more files we may open, after raising the soft limit towards `wanted` more."""
    used = len(os.listdir("/dev/fd"))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < used + wanted:
        soft = used + wanted if hard == resource.RLIM_INFINITY else min(used + wanted, hard)
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft_limit(resource.RLIMIT_NOFILE) - used


def tune_memory() -> None:
    """Stop glibc from returning each image's memory, which then faults in anew for the next.

    This lasts for the whole process, so call it only in processes that are ours.
    """
    import ctypes

    threading.stack_size(2 << 20)  # At the usual 8 MB, 128 readers would map a gigabyte.
    trim_threshold, mmap_threshold, arenas = -1, -3, -8
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(trim_threshold, 64 << 20)
        mallopt(mmap_threshold, 32 << 20)
        mallopt(arenas, 2)  # Or each reading thread keeps that much.
