"""What is settled before the work starts: that it can run, on which device, and in which order."""

import dataclasses
import logging
import os
import statistics
from pathlib import Path

from convert.errors import UsageError, require
from convert.formats import stores
from convert.job import Job
from convert.run import devices
from convert.run.route import Route
from convert.run.sample import Sample
from convert.storage.archive import Archive
from convert.storage.folder import Files
from convert.storage.profile import Survey, survey

log = logging.getLogger("convert")


def check_libraries(job: Job) -> None:
    stores.check_library(job.to)
    if job.cluster is None:
        devices.check_device(job)
    else:
        # Under `uv run`, Ray would upload the current folder, images and all, to every node.
        os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
        require("ray", "--cluster", "ray")


def check_recorded_device(job: Job, device: str) -> None:
    if job.device == "auto" and device != "cpu":
        devices.check_device(dataclasses.replace(job, device=device))


def device(sample: Sample, images: int) -> str:
    name, reason = devices.choose_device(sample.job, images, sample.rate_on)
    if reason:
        log.info(reason)
    return name


def route(sample: Sample, device: str, scratch: Path) -> Route:
    job, root = sample.job, sample.root
    if isinstance(root, Archive):
        if job.read_order == "list":
            raise UsageError("an archive is read as it lies. Drop --read-order list.")
        size = statistics.fmean(map(len, sample.files)) if sample.files else 0
        return Route(device, "archive", Survey(size), scratch)
    if job.read_order == "disk" and type(root) is not Files:
        raise UsageError("--read-order disk needs image files on a disk, and ROOT is not that.")
    found = survey(root, sample.entries)
    order = job.read_order
    if order == "auto":
        order = "disk" if found.seeks_are_dear else "list"
        if found.seeks_are_dear:
            log.info(
                f"Reading in disk order: it gives {found.disk_rate:,.0f} files/s here, against "
                f"{found.random_rate:,.0f} at random."
            )
    return Route(device, order, found, scratch)
