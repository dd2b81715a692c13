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
from convert.run.route import Strategy
from convert.run.sample import Sample
from convert.storage.archive import Archive
from convert.storage.folder import Folder
from convert.storage.profile import StorageProfile, profile_storage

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


def decide_device(sample: Sample, images: int) -> str:
    name, reason = devices.choose_device(sample.job, images, sample.rate_on)
    if reason:
        log.info(reason)
    return name


def choose_strategy(sample: Sample, device: str, scratch: Path) -> Strategy:
    job, root = sample.job, sample.root
    if isinstance(root, Archive):
        if job.read_order == "list":
            raise UsageError("an archive is read as it lies. Drop --read-order list.")
        size = statistics.fmean(map(len, sample.files)) if sample.files else 0
        return Strategy(device, "archive", StorageProfile(size), scratch)
    if job.read_order == "disk" and type(root) is not Folder:
        raise UsageError("--read-order disk needs image files on a disk, and ROOT is not that.")
    found = profile_storage(root, sample.entries)
    order = job.read_order
    if order == "auto":
        order = "disk" if found.has_slow_seeks else "list"
        if found.has_slow_seeks:
            log.info(
                f"Reading in disk order: it gives {found.disk_rate:,.0f} files/s here, against "
                f"{found.random_rate:,.0f} at random."
            )
    return Strategy(device, order, found, scratch)
