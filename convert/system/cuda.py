"""Run as a script, this prints what NVIDIA's driver says, as JSON.

It has a process to itself because starting CUDA may hang, and spoils it for all later forks. So it
imports only the standard library.
"""

import ctypes
import json
from ctypes import byref, c_int
from typing import Any

_NO_DEVICE = 100
_COMPUTE_MODE, _MAJOR, _MINOR = 20, 75, 76
_EXCLUSIVE_PROCESS = 3


def load(name: str = "libcuda.so.1") -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None


def error_name(cuda: ctypes.CDLL, status: int) -> str:
    name = ctypes.c_char_p()
    cuda.cuGetErrorName(status, byref(name))
    return name.value.decode() if name.value else f"error {status}"


def _read_driver(cuda: ctypes.CDLL) -> dict[str, Any]:
    version, count = c_int(), c_int()
    cuda.cuDriverGetVersion(byref(version))
    status = cuda.cuInit(0) or cuda.cuDeviceGetCount(byref(count))
    return {
        "cuda": (version.value // 1000, version.value % 1000 // 10),
        "gpus": [_read_gpu(cuda, index) for index in range(count.value)],
        "error": None if status in (0, _NO_DEVICE) else error_name(cuda, status),
    }


def _read_gpu(cuda: ctypes.CDLL, index: int) -> dict[str, Any]:
    device, memory = c_int(), ctypes.c_size_t()
    name, bus = ctypes.create_string_buffer(256), ctypes.create_string_buffer(32)
    cuda.cuDeviceGet(byref(device), index)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceGetPCIBusId(bus, len(bus), device)
    cuda.cuDeviceTotalMem_v2(byref(memory), device)

    def attribute(number: int) -> int:
        cuda.cuDeviceGetAttribute(byref(value := c_int()), number, device)
        return value.value

    free = _free_memory(bus.value)
    return {
        "name": name.value.decode(errors="replace"),
        "memory": memory.value,
        "free": memory.value if free is None else min(free, memory.value),
        "capability": (attribute(_MAJOR), attribute(_MINOR)),
        "exclusive": attribute(_COMPUTE_MODE) == _EXCLUSIVE_PROCESS,
    }


def _free_memory(bus: bytes) -> int | None:
    """From the library behind nvidia-smi. CUDA tells only a process that has taken some itself."""
    card, memory = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()  # Total, free and used.
    if (
        not (nvml := load("libnvidia-ml.so.1"))
        or nvml.nvmlInit_v2()
        or nvml.nvmlDeviceGetHandleByPciBusId_v2(bus, byref(card))
        or nvml.nvmlDeviceGetMemoryInfo(card, memory)
    ):
        return None
    return int(memory[1])


if __name__ == "__main__":
    print(json.dumps(_read_driver(ctypes.CDLL("libcuda.so.1"))))
