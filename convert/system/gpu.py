"""What NVIDIA's driver and DALI offer here, found without importing DALI or starting CUDA."""

import contextlib
import json
import re
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from convert.errors import ConvertError, install_hint
from convert.system import cuda

START_SECONDS = 120
"""How long the driver, or DALI, may take to start."""
DALI_PACKAGE = "nvidia-dali-cuda120"
"""The build that we advise. It also runs on newer drivers, and on older GPUs than CUDA 13's."""
_BUILDS = {12: DALI_PACKAGE, 13: "nvidia-dali-cuda130"}
_OLDEST_DALI = (2, 4)
_OLDEST_FOR_CUDA_13 = (7, 5)
_GET_DRIVER = "Install the driver (Ubuntu: sudo ubuntu-drivers install), and reboot"
_DOCKER = "docker run --gpus all -e NVIDIA_DRIVER_CAPABILITIES=compute,utility,video"
HARDWARE_ADVICE = (
    "Only some GPUs have one, such as the A100 and H100. It needs the driver's libnvcuvid.so.1 "
    f"(Ubuntu: libnvidia-decode), which a container gets with: {_DOCKER}"
)


class DeviceError(ConvertError):
    """DALI's device does not work."""

    def __init__(self, message: str = "") -> None:
        super().__init__(message)
        self.add_note(
            "convert doctor may say more. To go on with the CPU, use --device cpu without --gpus, "
            "and add --resume to keep any work so far."
        )


class DeviceLostError(DeviceError):
    """It worked before. After some errors, only a new process can use CUDA again."""


class Device(NamedTuple):
    """What one worker process decodes on."""

    name: str = "cpu"
    gpu: int | None = None
    batch_rows: int | None = None
    """The most images that it takes at once, if it cares."""
    threads: int = 1
    """Its share of the cores."""

    @property
    def uses_dali(self) -> bool:
        return self.name != "cpu"

    @property
    def lanes(self) -> int:
        """The batches that it converts at once: one for each core, while another is in DALI."""
        return self.threads + self.uses_dali

    @property
    def place(self) -> str:
        return "the CPU" if self.gpu is None else f"GPU {self.gpu}"


class Gpu(NamedTuple):
    """One card."""

    name: str
    memory: int
    free: int
    capability: tuple[int, int]
    exclusive: bool = False
    """Whether only one process may use it."""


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
def has_driver() -> bool:
    """Immediate, while `driver` may take seconds to wake a GPU."""
    return cuda.load() is not None


@cache
def driver() -> Driver | None:
    if not has_driver():
        return None
    command = [sys.executable, "-I", "-S", cuda.__file__]
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    try:
        found = json.loads(child.communicate(timeout=START_SECONDS)[0])
    except subprocess.TimeoutExpired:
        return Driver(_driver_version(), (0, 0), (), f"no answer in {START_SECONDS} s")
    except ValueError:
        return Driver(_driver_version(), (0, 0), (), "it crashed")
    finally:
        child.kill()  # Without waiting: a process that hangs in the driver may never go.
    gpus = tuple(Gpu(**each | {"capability": tuple(each["capability"])}) for each in found["gpus"])
    return Driver(_driver_version(), tuple(found["cuda"]), gpus, found["error"])


def _driver_version() -> str | None:
    with contextlib.suppress(OSError):
        if match := re.search(r"\d{3}\.[\d.]+", Path("/proc/driver/nvidia/version").read_text()):
            return match[0]
    return None


def dali_builds() -> list[Dali]:
    from importlib import metadata

    found = []
    for major, package in _BUILDS.items():
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(Dali(package, metadata.version(package), major))
    return found


def dali_problem(builds: Sequence[Dali]) -> Problem | None:
    if not builds:
        return Problem("DALI is not installed", install_hint("cuda12", DALI_PACKAGE))
    if len(builds) > 1:
        both = " ".join(build.package for build in builds)
        return Problem(
            "two builds of DALI are installed over each other",
            f"Keep one with: pip uninstall -y {both} && pip install {DALI_PACKAGE}",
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
    both = _driver_problem(found, builds, wanted or ()), dali_problem(builds)
    return [problem for problem in both if problem]


def _driver_problem(
    found: Driver | None, builds: Sequence[Dali], wanted: Sequence[int]
) -> Problem | None:
    if found is None:
        return Problem(
            "no NVIDIA driver was found",
            f"{_GET_DRIVER}; or start this container with: {_DOCKER}",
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
    if found.cuda[0] < min(_BUILDS):
        runs = f"the driver runs CUDA up to {found.cuda[0]}.{found.cuda[1]}"
        return Problem(f"{runs}, and DALI needs driver 525.60 or newer", _GET_DRIVER)
    oldest_card = min(found.gpus[number].capability for number in wanted or [0])
    runs_cuda_13 = found.cuda[0] >= 13 and oldest_card >= _OLDEST_FOR_CUDA_13
    if [build.cuda for build in builds] == [13] and not runs_cuda_13:
        return Problem(
            "DALI for CUDA 13 needs driver 580 or newer, and a T4 or a later GPU",
            f"Swap it with: pip uninstall -y {_BUILDS[13]} && pip install {DALI_PACKAGE}",
        )
    return None
