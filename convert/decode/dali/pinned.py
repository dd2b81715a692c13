"""Copying results back from a GPU. DALI would copy them twice, to end in pageable memory."""

import ctypes
import mmap
import queue
import weakref
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy as np

from convert.picture import Pixels
from convert.system import cuda

_CAPACITIES = [megabytes << 20 for megabytes in (1, 2, 4, 8, 16, 32, 64)]
_MOST_PINNED = _CAPACITIES[-1]  # For one batch.


class PinnedMemory:
    """Buffers that one GPU can write directly. Each is used again once no array refers to it.

    Several threads may use it at once. Like DALI, it raises RuntimeError when CUDA fails.
    """

    def __init__(self, gpu: int) -> None:
        self._cuda, self._context = ctypes.CDLL("libcuda.so.1"), c_void_p()
        self._spare = {capacity: queue.SimpleQueue[mmap.mmap]() for capacity in _CAPACITIES}
        self._check(self._cuda.cuDeviceGet(byref(device := c_int()), gpu))
        self._check(self._cuda.cuDevicePrimaryCtxRetain(byref(self._context), device))  # DALI's.

    def fetch(self, address: int, size: int) -> Pixels:
        """A copy of these bytes of the GPU's memory."""
        self._check(self._cuda.cuCtxSetCurrent(self._context))
        array = self._lend(size) if size <= _MOST_PINNED else np.empty(size, np.uint8)
        host, device = c_void_p(array.ctypes.data), ctypes.c_uint64(address)
        self._check(self._cuda.cuMemcpyDtoH_v2(host, device, c_size_t(size)))
        return array

    def _lend(self, size: int) -> Pixels:
        capacity = next(capacity for capacity in _CAPACITIES if capacity >= size)
        try:
            buffer = self._spare[capacity].get_nowait()
        except queue.Empty:
            buffer = mmap.mmap(-1, capacity, mmap.MAP_PRIVATE)
            start = c_void_p(np.frombuffer(buffer, np.uint8).ctypes.data)
            # If the system refuses to pin it, the copy is only slower.
            self._cuda.cuMemHostRegister_v2(start, c_size_t(capacity), 0)
        array = np.frombuffer(buffer, np.uint8, size)
        weakref.finalize(array, self._spare[capacity].put, buffer)
        return array

    def _check(self, status: int) -> None:
        if status:
            raise RuntimeError(cuda.error_name(self._cuda, status))
