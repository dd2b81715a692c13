"""A real Ray cluster on one machine, in a network that has nothing but loopback.

The tests use it too. Ray would otherwise report usage and ask cloud metadata addresses.
"""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

ADDRESS = "127.0.0.2:6379"


class NoNamespacesError(Exception):
    pass


@contextlib.contextmanager
def namespace(kind: str, setup: str = ":") -> Iterator[tuple[list[str], int]]:
    """A prefix that runs commands in a new namespace, and the process that holds it open."""
    root = os.geteuid() == 0
    user = [] if root else ["--user", "--map-root-user"]
    script = f"unshare {' '.join(user)} --{kind} sh -c '{setup} && echo && exec cat'"
    with subprocess.Popen(
        ["sh", "-c", f"exec {script}"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        if not (holder.stdout and holder.stdout.readline()):
            raise NoNamespacesError(
                f"needs a {kind} namespace: install util-linux and iproute2, and run as root or "
                "allow unprivileged user namespaces"
            )
        user = [] if root else ["--user", "--preserve-credentials"]
        yield ["nsenter", f"--target={holder.pid}", *user, f"--{kind}"], holder.pid


def loopback_only() -> contextlib.AbstractContextManager[tuple[list[str], int]]:
    return namespace("net", "PATH=$PATH:/usr/sbin:/sbin ip link set lo up")


class LocalRay:
    def __init__(self, network: Sequence[str], folder: Path) -> None:
        """`folder` must have a short path, since Ray puts sockets in it."""
        (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        (folder / ".ray").mkdir()
        (folder / ".ray/auth_token").write_text(secrets.token_hex(32))
        self.prefix = [*network, "env", f"HOME={folder}", f"RAY_TMPDIR={folder}"]
        self.prefix += ["RAY_USAGE_STATS_ENABLED=0"]
        self.prefix += ["RAY_worker_niceness=0"]  # At Ray's 15, a test alongside starves them.
        self._folder, self._nodes = folder, list[psutil.Process]()

    def start_node(self, cpus: int, wrapper: Sequence[str] = ()) -> psutil.Process:
        """The first is the head. Node N has the address 127.0.0.(N + 2)."""
        number = len(self._nodes)
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block"]
        command += [f"--node-ip-address=127.0.0.{number + 2}", f"--num-cpus={cpus}", "--num-gpus=0"]
        command += ["--object-store-memory=200000000", "--disable-usage-stats"]
        ports = 20_000 + 1000 * number
        command += [f"--min-worker-port={ports}", f"--max-worker-port={ports + 999}"]
        command += [f"--address={ADDRESS}"] if number else ["--head", "--include-dashboard=false"]
        log = self._folder / f"node-{number}.log"
        with open(log, "wb") as file:
            node = psutil.Popen(
                [*self.prefix, "PYTHONUNBUFFERED=1", *wrapper, *command], stdout=file, stderr=file
            )
        self._nodes.append(node)
        deadline = time.monotonic() + 120
        while b"Ray runtime started" not in log.read_bytes():
            if node.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Ray did not start:\n{log.read_text()}")
            time.sleep(0.1)
        return node

    def close(self) -> None:
        for node in reversed(self._nodes):
            signal_node(node, signal.SIGKILL)
            node.wait()


def signal_node(node: psutil.Process, number: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in (node, *node.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
