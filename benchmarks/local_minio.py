"""A real MinIO server in a network that has nothing but loopback. The tests use it too.

Its one user has exactly the policy that the manual prints.
"""

import contextlib
import os
import secrets
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

OUT = "s3://bucket/train"
"""What that policy is for."""
_ADDRESS = "127.0.0.1:9000"
_MANUAL = Path(__file__).parent.parent / "docs/storage.md"


class Minio(NamedTuple):
    """The server's process, and prefixes for commands."""

    pid: int
    environment: list[str]
    """With which one in the server's network reaches it as the user, and reaches no other."""
    client: list[str]
    """MinIO's own, as the administrator. It calls the server `local`."""


@contextlib.contextmanager
def running(programs: Path, network: Sequence[str], folder: Path) -> Iterator[Minio]:
    password, secret = secrets.token_hex(8), secrets.token_hex(8)
    server = [*network, "env", f"HOME={folder}", "MINIO_UPDATE=off", "MINIO_BROWSER=off"]
    server += ["MINIO_ROOT_USER=root", f"MINIO_ROOT_PASSWORD={password}", f"{programs}/minio"]
    server += ["server", "--quiet", f"--address={_ADDRESS}", f"{folder}/data"]
    client = [*network, "env", f"HOME={folder}", f"MC_HOST_local=http://root:{password}@{_ADDRESS}"]
    client += [f"{programs}/mc", "--quiet"]
    policy = folder / "policy.json"
    policy.write_text(_MANUAL.read_text().partition("```json\n")[2].partition("```")[0])
    with open(folder / "log", "wb") as log, subprocess.Popen(server, stdout=log, stderr=log) as own:
        try:
            deadline = time.monotonic() + 120
            while subprocess.run([*client, "mb", "local/bucket"], capture_output=True).returncode:
                if own.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"MinIO did not start:\n{(folder / 'log').read_text()}")
                time.sleep(0.1)
            for words in (
                ("user", "add", "local", "user", secret),
                ("policy", "create", "local", "manual", str(policy)),
                ("policy", "attach", "local", "manual", "--user=user"),
            ):
                subprocess.run([*client, "admin", *words], check=True, stdout=log)
            yield Minio(own.pid, _environment(secret), client)
        finally:
            own.kill()


def _environment(secret: str) -> list[str]:
    unset = [f"--unset={name}" for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]
    values = {
        "AWS_ENDPOINT_URL": f"http://{_ADDRESS}",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "user",
        "AWS_SECRET_ACCESS_KEY": secret,
        "no_proxy": "127.0.0.1",
    }
    return ["env", *unset, *(f"{name}={value}" for name, value in values.items())]
