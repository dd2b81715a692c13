"""Which of its decoders DALI used. Only its log tells, and that goes to standard error."""

import contextlib
import os
import re
from collections.abc import Iterator

FOUND_HARDWARE = re.compile(rb"HW decoder available num_hw_engines=[1-9]")
# These find the number of each image that went to the CPU, and to any decoder but the hardware's.
ON_CPU = re.compile(rb"(?:libjpeg_turbo|opencv_jpeg)_decoder process #(\d+)")
IN_SOFTWARE = re.compile(rb"(?:libjpeg_turbo|opencv_jpeg|nvjpeg_cuda)_decoder process #(\d+)")


def switch_on() -> None:
    """Before the first pipeline is built."""
    os.environ["DALI_NVIMGCODEC_LOG_LEVEL"] = "3"


@contextlib.contextmanager
def captured() -> Iterator[bytearray]:
    """Afterwards, all that any thread of this process wrote to descriptor 2 meanwhile."""
    said = bytearray()
    reader, writer = os.pipe()
    for end in (reader, writer):
        os.set_blocking(end, False)  # What does not fit in the pipe is dropped.
    before = os.dup(2)
    try:
        os.dup2(writer, 2)
        yield said
        with contextlib.suppress(BlockingIOError):
            said += os.read(reader, 1 << 16)
    finally:
        os.dup2(before, 2)
        for descriptor in (before, reader, writer):
            os.close(descriptor)
