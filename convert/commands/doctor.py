"""What `convert doctor` finds out about this machine, and how it is shown."""

import contextlib
import os
import platform
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from convert import text
from convert.errors import ConvertError
from convert.system import gpu, process, resources
from convert.system.gpu import Device, Problem

_VERSION = 2
_REINSTALL = "Reinstall it with: pip install --force-reinstall"
_GET_DECODERS = f"{_REINSTALL} --only-binary :all: simplejpeg opencv-python-headless"
_GET_SIMD = f"Try: unset JSIMD_FORCENONE. Otherwise it was built so. {_GET_DECODERS}"
_TOLERANCE = 1.0
_HARDWARE = {None: "", True: ", with the hardware decoder", False: ", without a hardware decoder"}


def examine() -> dict[str, Any]:
    """A machine without a GPU has no problem for lacking the driver or DALI."""
    driver, builds, jpeg = gpu.driver(), gpu.dali_builds(), _jpeg_library()
    obstacles = gpu.problems(driver, builds)
    has_gpu = bool(driver and (driver.gpus or driver.error)) or _has_nvidia_card()
    dali_problem = gpu.dali_problem(builds)
    problems = []
    if has_gpu:
        problems += obstacles
    elif builds and dali_problem:
        problems.append(dali_problem)
    if jpeg["version"] and not jpeg["simd"]:
        problems.append(Problem("the JPEG library runs without SIMD", _GET_SIMD))

    devices = [Device("cpu")] if dali_problem else [Device("cpu"), Device("dali-cpu")]
    if driver and not obstacles:
        devices += [Device("gpu", number) for number in range(len(driver.gpus))]
    with ThreadPoolExecutor(resources.usable_cores()) as executor:
        trials = list(executor.map(_try_device, devices))
    problems += [_trial_problem(trial, builds) for trial in trials if not trial["works"]]
    lacks_hardware = any(trial["hardware_decoder"] is False for trial in trials)
    return {
        "format_version": _VERSION,
        "convert": metadata.version("convert"),
        "python": platform.python_version(),
        "cores": resources.usable_cores(),
        "memory": resources.usable_memory(),
        "jpeg": jpeg,
        "kernel": _kernel(),
        "driver": driver and {"version": driver.version, "cuda": "{}.{}".format(*driver.cuda)},
        "gpus": [each._asdict() for each in driver.gpus] if driver else [],
        "dali": builds[0]._asdict() if builds else None,
        "compatible": not obstacles if driver and driver.gpus and builds else None,
        "decodes": trials,
        "hardware_advice": gpu.HARDWARE_ADVICE if lacks_hardware else None,
        "problems": [problem._asdict() for problem in problems],
    }


def describe(found: dict[str, Any]) -> str:
    lines = [f"{title:<10}{content}" for title, content in _rows(found)]
    problems = [f"Problem: {p['cause']}.\n  {p['fix']}" for p in found["problems"]]
    return "\n".join([*lines, "", *(problems or ["No problems found."])])


def _rows(found: dict[str, Any]) -> Iterator[tuple[str, str]]:
    jpeg, driver, dali = found["jpeg"], found["driver"], found["dali"]
    yield "convert", f"{found['convert']}, on Python {found['python']}"
    yield "Usable", f"{text.count(found['cores'], 'core')}, {text.size(found['memory'])} of memory"
    simd = "with SIMD" if jpeg["simd"] else "without SIMD"
    yield "JPEG", f"libjpeg-turbo {jpeg['version']}, {simd}" if jpeg["version"] else "not known"
    kernel = found["kernel"]
    absent = ". ".join(filter(None, [f"not in use, as {kernel['reason']}", kernel["fix"]]))
    in_use = f"in use for JPEGs, with {kernel['instructions']}"
    yield "Kernel", in_use if kernel["in_use"] else absent
    if driver:
        yield "Driver", f"{driver['version'] or 'found'}, for CUDA up to {driver['cuda']}"
    else:
        yield "Driver", "no NVIDIA driver, so jobs run on the CPU"
    for number, each in enumerate(found["gpus"]):
        memory = f"{text.size(each['memory'])}, of which {text.size(each['free'])} are free"
        alone = ", for one process at a time" * each["exclusive"]
        yield f"GPU {number}", f"{each['name']}, {memory}{alone}"
    if dali:
        fit = {None: "", True: ", which fits the driver", False: ", which cannot use the GPU"}
        yield "DALI", f"{dali['version']} for CUDA {dali['cuda']}{fit[found['compatible']]}"
    else:
        yield "DALI", "not installed; only a GPU needs it"
    for trial in found["decodes"]:
        verdict = f"works, {trial['difference']} levels from OpenCV" if trial["works"] else "FAILS"
        yield "Decode", f"{_name(trial)}: {verdict}{_HARDWARE[trial['hardware_decoder']]}"
    if found["hardware_advice"]:
        yield "Hardware", found["hardware_advice"]


def _name(trial: dict[str, Any]) -> str:
    return str(trial["device"]) if trial["gpu"] is None else f"gpu {trial['gpu']}"


def _trial_problem(trial: dict[str, Any], builds: list[gpu.Dali]) -> Problem:
    fix = _GET_DECODERS if trial["device"] == "cpu" else f"{_REINSTALL} {builds[0].package}"
    if trial["gpu"] is not None:
        fix = f"If nvidia-smi shows the GPU free and healthy, the fault is DALI's. {fix}"
    return Problem(f"the test decode on {_name(trial)} failed: {trial['error']}", fix)


def _kernel() -> dict[str, Any]:
    try:
        from convert.decode.kernel.library import load, why_not

        kernel, (reason, fix) = load(), why_not() or (None, None)
    except ImportError:  # The test decode will say more.
        kernel, reason, fix = None, "the image libraries do not load", None
    instructions = kernel and kernel.instructions
    return {"in_use": bool(kernel), "instructions": instructions, "reason": reason, "fix": fix}


def _jpeg_library() -> dict[str, Any]:
    """simplejpeg does not report its bundled library, so its binary is searched for it."""
    try:
        from simplejpeg import _jpeg

        code = Path(_jpeg.__file__).read_bytes()
    except (ImportError, OSError):
        code = b""
    version = re.search(rb"libjpeg-turbo version ([\d.]+)", code)
    simd = b"JSIMD_FORCE" in code and os.environ.get("JSIMD_FORCENONE") != "1"
    return {"version": version[1].decode() if version else None, "simd": simd}


def _has_nvidia_card() -> bool:
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith("0x10de") and kind.startswith("0x03"):
                return True
    return False


def _try_device(device: Device) -> dict[str, Any]:
    """A test decode, in a process of its own, which a bad driver may bring down."""
    difference, hardware, error = None, None, None
    try:
        difference, hardware = process.call(partial(_test_decode, device), gpu.START_SECONDS)
        if difference >= _TOLERANCE:
            error = f"its pixels are {difference:.1f} levels from OpenCV's"
    except ConvertError as failure:
        error = str(failure).strip().rpartition("\n")[2].rstrip(".")
    return {
        "device": device.name,
        "gpu": device.gpu,
        "difference": difference,
        "hardware_decoder": hardware,
        "error": error,
        "works": not error,
    }


def _test_decode(device: Device) -> tuple[float, bool | None]:
    """The mean difference from OpenCV, and whether a GPU's hardware decoder was used.

    These imports may be what is broken.
    """
    import cv2
    import numpy as np

    from convert.metrics import Metrics
    from convert.settings import ImagePolicy
    from convert.workers import stages
    from convert.workers.worker import open_decoder

    colours = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    file, metrics = cv2.imencode(".jpg", cv2.resize(colours, (500, 375)))[1], Metrics()
    policy = ImagePolicy(resize=(256, 256))
    decoder = open_decoder(policy, device._replace(batch_rows=2))
    planned = stages.plan([stages.File(policy, b"test.jpg", file.tobytes())], decoder, metrics)
    (picture,) = stages.decode(planned, decoder, metrics)
    if metrics.counts.dali_fell_back:
        raise ConvertError("DALI decoded on the CPU instead, so nvJPEG does not work")
    if metrics.counts.cpu_decoded or isinstance(picture, Exception) or picture.pixels is None:
        raise ConvertError("it refused a valid JPEG")
    reference = cv2.resize(np.asarray(cv2.imdecode(file, cv2.IMREAD_COLOR)), (256, 256))
    difference = round(float(cv2.absdiff(picture.pixels, reference).mean()), 2)
    return difference, None if device.gpu is None else bool(metrics.counts.hardware_decoded)
