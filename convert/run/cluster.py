"""Running a job's shards as Ray tasks. Ray schedules them, and tries again when a node dies."""

import contextlib
import dataclasses
import logging
import os
import shutil
import signal
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Generator, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from convert import formats, text
from convert.errors import ConvertError, log, require
from convert.job import Job
from convert.metrics import Status
from convert.output.attempts import SupersededError
from convert.output.layout import SEEN, SHARDS
from convert.paths import is_url
from convert.plan import Shard
from convert.run import machine, space
from convert.run.device_trial import Tasks, best_device
from convert.run.machine import Task
from convert.run.pools import check_device, cores_per_task
from convert.run.resolve import Conversion, Settings
from convert.run.sample import IMAGES, Sample
from convert.run.totals import RunTotals
from convert.settings import Runtime
from convert.stats import RecordStats
from convert.system import disk

_RETRIES = 8
_STOP_SECONDS = 10
_STATUS_SECONDS = 1
_UV_SWITCH = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"


def import_ray() -> ModuleType:
    """Under `uv run`, Ray would upload the current folder, images and all, to every node.

    It reads the variable that prevents this as it is imported.
    """
    was_set = _UV_SWITCH in os.environ
    os.environ.setdefault(_UV_SWITCH, "0")
    try:
        return require("ray", "--cluster", "ray", "ray")
    finally:
        if not was_set:
            os.environ.pop(_UV_SWITCH, None)


@contextlib.contextmanager
def connect(job: Job) -> Iterator["Cluster | None"]:
    if job.cluster is None:
        yield None
        return
    ray = import_ray()
    if ours := not ray.is_initialized():
        handler = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(job.cluster, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise ConvertError(f"cannot reach the Ray cluster {job.cluster}: {error}") from None
        finally:  # Ray's own handler would exit without a word on how to resume.
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)
    try:
        yield Cluster(ray, "/" if os.path.isabs(job.root) or is_url(job.root) else os.getcwd())
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        said = str(cause) if isinstance(cause, ConvertError) else f"Ray failed: {error}"
        failure = ConvertError(said)
        notes = (note for each in (cause, error) for note in getattr(each, "__notes__", ()))
        failure.__notes__ = list(dict.fromkeys(notes))
        raise failure from None
    finally:
        if ours:
            ray.shutdown()


class Cluster:
    """The living nodes of a Ray cluster."""

    def __init__(self, ray: Any, folder: str) -> None:
        """Tasks work in `folder`, so that a relative ROOT means the same there."""
        self._ray, self._folder = ray, folder
        self._nodes = [n for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU", 0) >= 1]
        if not self._nodes:
            raise ConvertError("no node of the Ray cluster offers a CPU.")

    def check_nodes(self, sample: Sample, workspace: Path) -> None:
        errors = self._ray.exceptions
        token = workspace / f"{SEEN}{uuid.uuid4().hex}"
        token.write_bytes(b"")
        small = _small_sample(sample)
        checks = [
            self._ray.remote(_check_node)
            .options(**_on(node["NodeID"]))
            .remote(small, token, self._folder)
            for node in self._nodes
        ]
        try:
            for node, check in zip(self._nodes, checks, strict=True):
                try:
                    problem = self._ray.get(check)
                except (errors.TaskUnschedulableError, errors.NodeDiedError):
                    continue  # It has just died, and Ray will give it no work.
                except errors.RayError as error:
                    problem = f"it cannot run convert: {str(error).strip().splitlines()[-1]}"
                if problem:
                    name = (
                        f"{node['NodeName']} ({node['NodeManagerHostname']}, {node['NodeID'][:8]})"
                    )
                    raise ConvertError(f"node {text.show(name)}: {problem}")
        finally:
            token.unlink(missing_ok=True)

    def best_device(self, sample: Sample) -> tuple[str, str]:
        """`auto` is settled on a node with a GPU, since this machine may have none."""
        cores, gpus = (sum(n["Resources"].get(k, 0) for n in self._nodes) for k in ("CPU", "GPU"))
        if not gpus:
            return "cpu", ""
        needs = self._needs(sample.settings.runtime, "gpu", 1)
        small = _small_sample(sample)._replace(settings=_on_node(sample.settings, needs))
        # On the GPUs, nodes without one would idle. So each side counts with all that it can use.
        tasks = Tasks(cpu=cores / needs["num_cpus"], gpu=gpus)
        choose = self._ray.remote(_choose).options(**needs)
        name, reason = self._ray.get(choose.remote(small, len(sample.entries), tasks, self._folder))
        return name, reason

    def run_shards(self, task: Task, pending: list[Shard]) -> Generator[Status]:
        if 0 < len(task.shards) < len(self._nodes):
            log.warning(
                f"with {text.count(len(task.shards), 'shard')}, some of the {len(self._nodes)} "
                "nodes have nothing to do. Add --shards."
            )
        needs = self._needs(task.runtime, task.strategy.device, len(pending))
        idle = sum(not node["Resources"].get("GPU") for node in self._nodes)
        if task.strategy.device == "gpu" and idle:
            log.warning(f"the job runs on GPUs, which {idle} of the {len(self._nodes)} nodes lack.")
        remote = self._ray.remote(_convert_on_node).options(
            max_retries=_RETRIES, retry_exceptions=[SupersededError], **needs
        )
        template = dataclasses.replace(
            task, settings=_on_node(task.settings, needs), remote=True, skip_rule=None
        )
        slots = sum(node["Resources"]["CPU"] // needs["num_cpus"] for node in self._nodes)
        waiting, running = list(reversed(pending)), dict[Any, Shard]()
        statuses, board = _Statuses(task, pending), self._open_board()
        hashes = None  # Nodes that write to a bucket share no disk with this one.
        if task.bucket and task.hashes:
            hashes = self._ray.put(task.hashes.read_bytes())
        try:
            while waiting or running:
                # A plan's parts are made as they are needed, with enough queued for new nodes.
                while waiting and len(running) < 4 * slots + 16:
                    shard = waiting.pop()
                    own = dataclasses.replace(template, shards=[_own_part(shard)])
                    running[remote.remote(own, self._folder, board, hashes)] = shard
                ended, _ = self._ray.wait(list(running), timeout=0.5)
                for reference in ended:
                    statuses.finish(shard := running.pop(reference), self._ray.get(reference))
                    if task.bucket:
                        task.bucket.fetch(task.home(shard))
                yield statuses.total(self._ray.get(board.take.remote()))
        finally:
            for reference in running:
                self._ray.cancel(reference)  # Each task leaves a checkpoint as it goes.
            if running:
                self._ray.wait(list(running), num_returns=len(running), timeout=_STOP_SECONDS)

    def _open_board(self) -> Any:
        class Board:
            """Each task's latest status. As a local class, it starts without importing convert."""

            def __init__(self) -> None:
                self._posted: dict[int, Any] = {}

            def post(self, shard: int, status: Any) -> None:
                self._posted[shard] = status

            def take(self) -> dict[int, Any]:
                posted, self._posted = self._posted, {}
                return posted

        here = _on(self._ray.get_runtime_context().get_node_id())
        return self._ray.remote(Board).options(max_restarts=-1, max_task_retries=1, **here).remote()

    def _needs(self, runtime: Runtime, device: str, shards: int) -> dict[str, Any]:
        """A task takes no more than the smallest node has, so that it fits on every node."""
        offers = [node["Resources"] for node in self._nodes]
        if device == "gpu" and not (offers := [offer for offer in offers if offer.get("GPU")]):
            raise ConvertError("--device gpu, but no node of the Ray cluster offers a GPU.")
        cores = [int(o["CPU"] // (o["GPU"] if device == "gpu" else 1)) or 1 for o in offers]
        if runtime.workers and runtime.workers > max(cores):
            raise ConvertError(
                f"--workers is {runtime.workers}, but a task can have at most {max(cores)} cores."
            )
        side_by_side = 1 if device == "gpu" else shards // len(offers)
        share = runtime.workers or cores_per_task(min(cores), side_by_side)
        return {"num_cpus": share, "num_gpus": int(device == "gpu")}


class _Statuses:
    """Adds up what the tasks have done, from what each posts every second."""

    def __init__(self, task: Task, pending: list[Shard]) -> None:
        self._task, self._ended, self._latest = task, Status(), dict[int, Status]()
        self._peak = 0, 0
        """The workers and writers at the run's busiest."""
        self._unfinished = {shard.index for shard in pending}
        for shard in task.shards:
            saved = Status(task.saved(shard))
            if shard.index not in self._unfinished:
                self._ended.add(saved)
            elif saved.stats.done:  # These are added up at every tick, so only begun ones count.
                self._latest.setdefault(shard.index, Status()).add(saved)

    def finish(self, shard: Shard, status: Status) -> None:
        self._unfinished.remove(shard.index)
        self._latest.pop(shard.index, None)
        self._ended.add(dataclasses.replace(status, workers=0, writers=0))

    def total(self, posted: dict[int, str]) -> Status:
        for index in posted.keys() & self._unfinished:
            self._latest[index] = Status.decode(posted[index].encode())
        # --max-skipped and the need for one shape hold for all nodes together.
        totals = RunTotals(self._task.settings, self._task.shards[0].entries, self._task.skip_rule)
        for status in (self._ended, *self._latest.values()):
            totals.admit(status.stats, [])
            totals.status.add(dataclasses.replace(status, stats=RecordStats()))
        total = totals.status
        self._peak = total.workers, total.writers = max(self._peak, (total.workers, total.writers))
        return total


def _on(node: str) -> dict[str, Any]:
    """The options of something small that must run on this node."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def _own_part(shard: Shard) -> Shard:
    """With only its own entries, so that a task does not carry the whole list."""
    order = np.arange(len(shard), dtype=np.uint32)
    return dataclasses.replace(shard, entries=shard.entries.take(shard.order), order=order)


def _small_sample(sample: Sample) -> Conversion:
    """Enough for a node to check ROOT or time a device."""
    return sample.conversion._replace(entries=sample.entries.take(sample.entries.spread(IMAGES)))


def _on_node(settings: Settings, needs: dict[str, Any]) -> Settings:
    return settings.with_runtime(workers=needs["num_cpus"], gpus=None)  # Ray shows it one GPU.


def _check_node(small: Conversion, token: Path, folder: str) -> str | None:
    try:
        token.write_bytes(token.read_bytes())
    except ConvertError as error:
        return f"{error} Every node needs convert[s3], the credentials and the endpoint."
    except OSError:
        need = "Give it the same endpoint" if is_url(token) else "OUT must be on shared storage"
        return f"it cannot write to {text.show(token.parent)}. {need}."
    try:
        with contextlib.chdir(folder):
            small.root.check(small.entries)
        formats.get(small.settings.format.info.name)
    except (ConvertError, OSError) as error:
        return f"{error} ROOT must be on shared storage, and convert installed alike."
    return None


def _choose(small: Conversion, images: int, tasks: Tasks, folder: str) -> tuple[str, str]:
    with contextlib.chdir(folder):
        return best_device(Sample(small), images, tasks)


@contextlib.contextmanager
def _in_own_folder(task: Task, hashes: bytes | None) -> Iterator[Task]:
    """A shard that is uploaded is built on the node's own disk."""
    if not task.bucket:
        yield task
        return
    is_chosen = task.settings.options["scratch"] is not None
    parent = task.work.parents[1] if is_chosen else Path(tempfile.gettempdir())
    with disk.writing(parent):
        disk.make_folder(parent)
        folder = Path(tempfile.mkdtemp(prefix="convert-", dir=parent))
    try:
        table = task.hashes and folder / task.hashes.name
        with disk.writing(folder):
            (folder / SHARDS).mkdir()
            if table and hashes:
                table.write_bytes(hashes)
        strategy = task.strategy._replace(scratch=folder / "scratch")
        yield dataclasses.replace(task, work=folder / SHARDS, strategy=strategy, hashes=table)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _convert_on_node(sent: Task, folder: str, board: Any, hashes: bytes | None) -> Status:
    totals, due = RunTotals(sent.settings, sent.shards[0].entries), 0.0
    try:
        with contextlib.chdir(folder), _in_own_folder(sent, hashes) as task:
            check_device(task.strategy.device)
            pending = machine.restore(task, totals)
            if task.bucket:
                space.check_disk(Sample(task.conversion), task, pending, totals.stats)
            with contextlib.closing(machine.run_shards(task, pending, totals)) as run:
                for status in run:
                    if time.monotonic() >= due:
                        due = time.monotonic() + _STATUS_SECONDS
                        board.post.remote(task.shards[0].index, status.encode())
    except SupersededError:
        raise
    except ConvertError as error:
        failure = ConvertError(f"on {socket.gethostname()}: {error}")
        failure.__notes__ = getattr(error, "__notes__", [])
        raise failure from None
    return totals.snapshot()
