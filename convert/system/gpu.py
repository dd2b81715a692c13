"""What NVIDIA's driver and DALI offer here, found without importing DALI or taking GPU memory."""

import contextlib
import ctypes
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

# For each major version of CUDA: DALI's build, and the oldest driver that runs it.
_BUILDS = {12: ("nvidia-dali-cuda120", "525.60"), 13: ("nvidia-dali-cuda130", "580")}
_OLDEST_DALI = (2, 4)
_NO_DEVICE = 100
_GET_DRIVER = "Install the driver (Ubuntu: sudo ubuntu-drivers install), and reboot"


class Device(NamedTuple):
    """What one worker process decodes on."""

    name: str = "cpu"
    gpu: int | None = None
    batch_rows: int | None = None
    """The batch that it works best with, if it cares."""
    threads: int = 1
    warns: bool = False
    """Whether its decoder tells of every damaged JPEG, so that only then is a check needed."""

    @property
    def uses_dali(self) -> bool:
        return self.name != "cpu"


class Gpu(NamedTuple):
    """One card."""

    name: str
    memory: int


class Driver(NamedTuple):
    """NVIDIA's driver, and the cards that it shows."""

    version: str | None
    cuda: tuple[int, int]
    """The newest CUDA that it runs."""
    gpus: tuple[Gpu, ...]
    """As CUDA numbers them, after CUDA_VISIBLE_DEVICES."""
    error: str | None = None


class Dali(NamedTuple):
    """An installed build of DALI."""

    package: str
    version: str
    cuda: int


class Problem(NamedTuple):
    """Something wrong with the machine, and how to mend it."""

    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause}. {self.fix}"


@cache
def _library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def has_driver() -> bool:
    """Immediate, while `driver` may take seconds to wake a GPU."""
    return _library() is not None


@cache
def driver() -> Driver | None:
    if (cuda := _library()) is None:
        return None
    number, count, gpus = ctypes.c_int(), ctypes.c_int(), []
    cuda.cuDriverGetVersion(ctypes.byref(number))
    status = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    for index in range(count.value):
        device, name, memory = ctypes.c_int(), ctypes.create_string_buffer(256), ctypes.c_size_t()
        cuda.cuDeviceGet(ctypes.byref(device), index)
        cuda.cuDeviceGetName(name, len(name), device)
        cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        gpus.append(Gpu(name.value.decode(errors="replace"), memory.value))
    error = None
    if status not in (0, _NO_DEVICE):
        label = ctypes.c_char_p()
        cuda.cuGetErrorName(status, ctypes.byref(label))
        error = label.value.decode() if label.value else f"error {status}"
    version = number.value // 1000, number.value % 1000 // 10
    return Driver(_driver_version(), version, tuple(gpus), error)


def _driver_version() -> str | None:
    with contextlib.suppress(OSError):
        if match := re.search(r"\d{3}\.[\d.]+", Path("/proc/driver/nvidia/version").read_text()):
            return match[0]
    return None


def dali_builds() -> list[Dali]:
    from importlib import metadata

    found = []
    for cuda, (package, _) in _BUILDS.items():
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(Dali(package, metadata.version(package), cuda))
    return found


def dali_package(found: Driver | None) -> str:
    """The build to install. CUDA 12's also runs on newer drivers, and on older GPUs."""
    return _BUILDS[13 if found and found.cuda[0] >= 13 else 12][0]


def dali_problem(found: Driver | None, builds: Sequence[Dali]) -> Problem | None:
    wanted = dali_package(found)
    if not builds:
        return Problem("DALI is not installed", f"Install it with: pip install {wanted}")
    if len(builds) > 1:
        both = " ".join(build.package for build in builds)
        return Problem(
            "two builds of DALI are installed over each other",
            f"Keep one with: pip uninstall -y {both} && pip install {wanted}",
        )
    (build,) = builds
    if tuple(map(int, re.findall(r"\d+", build.version)[:2])) < _OLDEST_DALI:
        return Problem(
            f"DALI {build.version} is older than {'.'.join(map(str, _OLDEST_DALI))}",
            f"Upgrade it with: pip install --upgrade {build.package}",
        )
    return None


def problems(
    found: Driver | None, builds: Sequence[Dali], wanted: Sequence[int] | None = None
) -> list[Problem]:
    """All that keeps DALI from the `wanted` GPUs, as far as can be told without trying."""
    both = _driver_problem(found, builds, wanted or ()), dali_problem(found, builds)
    return [problem for problem in both if problem]


def _driver_problem(
    found: Driver | None, builds: Sequence[Dali], wanted: Sequence[int]
) -> Problem | None:
    if found is None:
        return Problem(
            "no NVIDIA driver was found",
            f"{_GET_DRIVER}; or start this container with: docker run --gpus all",
        )
    if found.error:
        return Problem(
            f"the NVIDIA driver does not start ({found.error})",
            "After a driver update, reboot. Otherwise see why with: nvidia-smi",
        )
    if not found.gpus:
        return Problem(
            "the NVIDIA driver shows no GPU",
            "Check CUDA_VISIBLE_DEVICES, and list the GPUs with: nvidia-smi -L",
        )
    if absent := [number for number in wanted if number >= len(found.gpus)]:
        present = ",".join(map(str, range(len(found.gpus))))
        return Problem(f"there is no GPU {absent[0]}", f"Choose from --gpus {present}")
    runs = f"the driver runs CUDA up to {found.cuda[0]}.{found.cuda[1]}"
    if found.cuda[0] < min(_BUILDS):
        oldest = _BUILDS[min(_BUILDS)][1]
        return Problem(f"{runs}, and DALI needs driver {oldest} or newer", _GET_DRIVER)
    if len(builds) == 1 and builds[0].cuda > found.cuda[0]:
        return Problem(
            f"{runs}, and this DALI is built for CUDA {builds[0].cuda}",
            f"Swap it with: pip uninstall -y {builds[0].package} && "
            f"pip install {dali_package(found)}",
        )
    return None
