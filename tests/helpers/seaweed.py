"""SeaweedFS in a network that has nothing but loopback, and a proxy to it that fails on demand."""

import contextlib
import http.client
import http.server
import json
import os
import socket
import subprocess
import threading
from pathlib import Path
from urllib.parse import unquote

import pytest
from faults import own_network, until
from support import peer

BUCKET, LOST, DOWN = "tests", "lost", (500, "InternalError")


class Proxy(http.server.ThreadingHTTPServer):
    """`fault(method, path)` may give a status and S3's code for it, or LOST to drop the answer."""

    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.fault = upstream, lambda method, path: None
        self.quirk = lambda method, path, headers: None
        """As `fault`, for what depends on a request's headers. It may also change those."""
        self.missing, self.sent = 404, 0
        """The status for an object that is not there, and the bytes of all the answers."""
        self.turn = threading.Lock()  # Some of SeaweedFS's writes fail if many come at once.

    def fail_each_once(self):
        seen = set()

        def fault(verb, path):
            first = (verb, path) not in seen
            seen.add((verb, path))
            return first and (LOST if verb == "PUT" or len(seen) % 3 == 0 else DOWN)

        self.fault = fault

    def process_request_thread(self, *request):
        threading.current_thread().name = "proxy"  # See `workers_are_forked`.
        super().process_request_thread(*request)

    def handle_error(self, *_):
        """Clients get killed here."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = self.command, unquote(self.path).removeprefix(f"/{BUCKET}")
        fault = self.server.quirk(*request, self.headers) or self.server.fault(*request)
        if isinstance(fault, tuple):
            return self.refuse(*fault)
        upstream = http.client.HTTPConnection("127.0.0.1")
        with self.server.turn, contextlib.closing(upstream):
            upstream.sock = socket.socket(socket.AF_UNIX)
            upstream.sock.connect(self.server.upstream)
            headers = {key: value for key, value in self.headers.items() if key != "Expect"}
            upstream.request(self.command, self.path, body, headers)
            response = upstream.getresponse()
            content = response.read()
            self.server.sent += len(content)
        if response.status == 404 != self.server.missing:
            return self.refuse(self.server.missing, "AccessDenied")
        if fault == LOST:
            self.close_connection = True
            return None
        headers = dict(response.getheaders())
        headers.pop("Transfer-Encoding", None)
        headers.setdefault("Content-Length", len(content))
        return self.answer(response.status, headers.items(), content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def refuse(self, status, code):
        said = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        self.answer(status, [("Content-Length", len(said))], said)

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def running(folder):
    """Gives the path of the server's socket."""
    keys = [{"accessKey": "made-up", "secretKey": "also"}]
    identity = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "List", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = ["-ip=127.0.0.1", f"-dir={folder}", "-master.telemetry=false", "-master.peers=none"]
    flags += ["-volume.max=40", "-master.volumeSizeLimitMB=64", "-master.raftHashicorp"]
    flags += ["-s3", f"-s3.config={folder}/s3.json", f"-s3.localSocket={folder}/s3.sock"]
    flags += [f"-filer.localSocket={folder}/filer.sock"]
    # It puts sockets in /tmp that are named for its ports, so two servers must not share those.
    port = 10_000 + os.getpid() % 1000 * 10
    parts = ("master", "volume", "filer", "s3")
    flags += [f"-{part}.port={port + number}" for number, part in enumerate(parts)]
    # Without this its filer connects twice, which now and then leaves the master spinning.
    flags += [f"-master.port.grpc={port + 10_000}"]
    with own_network() as network, open(folder / "log", "wb") as log:
        command = [
            *network,
            "env",
            "WEED_MASTER_VOLUME_GROWTH_COPY_1=1",
            peer("seaweedfs") / "weed",
            "server",
            *flags,
        ]
        with subprocess.Popen(command, stderr=log, cwd=folder) as process:
            try:
                until((folder / "s3.sock").exists)
                yield f"{folder}/s3.sock"
            finally:
                process.kill()
                for path in Path("/tmp").glob(f"seaweedfs-*-{(port + 10_000) // 10}?.sock"):
                    path.unlink()


def _takes_writes(client):
    """The first ones may fail, while the server's parts find each other."""
    with contextlib.suppress(OSError):
        client.makedirs(BUCKET, exist_ok=True)
        client.pipe_file(f"{BUCKET}/first", b".")
        return True


@pytest.fixture(scope="module")
def s3_server(seaweedfs):
    """This process and its children reach it, and no other, by their environment."""
    import s3fs

    with Proxy(seaweedfs) as proxy, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_port}",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "made-up",
            "AWS_SECRET_ACCESS_KEY": "also",
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        threading.Thread(target=proxy.serve_forever, name="proxy", daemon=True).start()
        s3fs.S3FileSystem.clear_instance_cache()
        proxy.client = s3fs.S3FileSystem(use_listings_cache=False)
        until(lambda: _takes_writes(proxy.client))
        yield proxy
        s3fs.S3FileSystem.clear_instance_cache()
        proxy.shutdown()


@pytest.fixture
def s3(s3_server):
    yield s3_server
    s3_server.fault = s3_server.quirk = lambda *_: None
    s3_server.missing = 404
