"""Which device decodes."""

from collections.abc import Callable

from convert.decode.device import Device
from convert.errors import ConvertError
from convert.job import Job


def check_device(job: Job) -> None:
    if job.device not in ("auto", "cpu"):
        raise ConvertError(f"--device {job.device} is not available.")


def choose_device(job: Job, images: int, rate_of: Callable[[str], float]) -> tuple[str, str]:
    return "cpu", ""


def devices_for(job: Job, name: str, workers: int) -> list[Device]:
    return [Device(name)] * workers
