"""fsspec's clients: connecting, their errors, and the few requests that any of them can make."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

from convert import text
from convert.errors import AccessError, ConvertError, StorageError, explain, require
from convert.storage.retry import is_transient, retry

MISSING = "No such file"
_REASONS = {errno.ENOENT: MISSING, errno.EISDIR: "it is a folder, not a file"}
_BLOCK_BYTES = 16 << 20
_VERSION_KEYS = ("size", "ETag", "LastModified", "Last-Modified", "mtime")
_TRANSIENT_CODES = (
    "RequestTimeout",
    "ConditionalRequestConflict",
    "BadDigest",
    "IncompleteBody",
    "XAmzContentSHA256Mismatch",
)
_clients: dict[int, Any] = {}
"""None is ever freed, since a fork that frees its parent's would close their shared sockets."""


class Listed(NamedTuple):
    """What a listing says of a file."""

    size: int
    version: str
    """It changes when the file is replaced. On S3 it is the ETag, without quotes."""


def connect(url: str, **settings: Any) -> tuple[Any, str]:
    """The file system, which fsspec makes once in a process, and the path on it.

    `settings` are for S3's client. The user's own come before them.
    """
    is_s3 = url.startswith("s3")
    fsspec = require("fsspec", "a URL", "s3fs" if is_s3 else "fsspec", "s3")
    options: dict[str, Any] = {}
    if is_s3:
        require("s3fs", "an s3:// URL", "s3fs", "s3")
        settings["max_pool_connections"] = 128
        if "AWS_MAX_ATTEMPTS" not in os.environ:  # Or its tries would multiply with ours.
            settings["retries"] = {"total_max_attempts": 1}
        options = {
            "use_listings_cache": False,
            "config_kwargs": settings | fsspec.config.conf.get("s3", {}).get("config_kwargs", {}),
            "max_concurrency": 1,  # Otherwise every read first asks for the size.
        }
    try:
        system, path = fsspec.core.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise ConvertError(f"cannot open {text.show(url)}: {cause(error, url)}.") from None
    if is_s3:
        system.retries = 1  # Each try is ours, so that a write is fenced and its body rewound.
    return _clients.setdefault(id(system), system), path


@contextlib.contextmanager
def as_os_errors(url: str) -> Iterator[None]:
    """Each client has its own errors. Those that may be transient become EIO, and are retried."""
    try:
        yield
    except (ConvertError, MemoryError):
        raise
    except Exception as error:
        # Over HTTP, fsspec reports any failure as a missing file.
        is_wrapped = url.startswith("http") and isinstance(error, FileNotFoundError)
        real = error.__cause__ if is_wrapped and error.__cause__ else error
        number = error_number(real)
        raise OSError(number, _REASONS.get(number) or cause(real, url)) from None


def error_number(error: BaseException) -> int:
    """What any client's error means. EIO may pass. EPERM is a web server's refusal, which it may
    also give for a name that is not there."""
    status, code = status_and_code(error)
    if status in (408, 429) or code in _TRANSIENT_CODES:
        return errno.EIO
    if isinstance(error, IsADirectoryError):
        return errno.EISDIR
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return errno.EINVAL if code == "NoSuchBucket" else errno.ENOENT
    if hasattr(error, "status"):
        return errno.EPERM if 400 <= status < 500 else errno.EIO
    kind = type(error).__name__
    lacks_credentials = status == 401 or "Credential" in kind or "Token" in code
    if lacks_credentials or isinstance(error, PermissionError):
        return errno.EACCES
    if status == 501:
        return errno.ENOSYS
    return errno.EINVAL if 300 <= status < 500 or kind == "ParamValidationError" else errno.EIO


def status_and_code(error: BaseException) -> tuple[int, str]:
    """The server's status, and S3's code for the fault, which s3fs keeps as the cause."""
    response = getattr(error.__cause__, "response", None)
    if not isinstance(response, dict):
        return getattr(error, "status", None) or 0, ""
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return status, response.get("Error", {}).get("Code") or ""


def cause(error: BaseException, url: str) -> str:
    """What a client said, without the URL's secrets."""
    said = text.without_secrets(explain(error) or type(error).__name__)
    for secret in text.secrets_of(url):
        said = said.replace(secret, "...")
    return said


def version(url: str, info: dict[str, Any] | None = None) -> str:
    """Changes when the object is replaced, as far as its server tells. `info` saves asking it."""
    system, path = connect(url)
    with as_os_errors(url):
        return _version(info or system.info(path))


def open_url(url: str) -> tuple[BinaryIO, str]:
    """A list or an archive, and its version. Over HTTP, the open file knows only its size."""
    system, path = connect(url)
    with as_os_errors(url):
        file = system.open(path, "rb", block_size=_BLOCK_BYTES)
        info = None if url.startswith("http") else getattr(file, "details", None)
    return file, version(url, info)


class Files:
    """A folder on any of fsspec's file systems. A request that fails for good raises
    StorageError. It may be pickled and forked."""

    def __init__(self, location: str, retry_seconds: float) -> None:
        self.url, self._location = location.rstrip("/"), location
        self._retry_seconds = retry_seconds
        self._connections: dict[int, tuple[Any, str]] = {}
        """By process id."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connections": {}}

    def show(self, name: str = "") -> str:
        return text.show(f"{self.url}/{name}" if name else self.url)

    def children(self) -> Iterator[tuple[str, Listed | None]]:
        """What lies directly in it. None is a folder."""
        return self.listing(self.path(""))

    def listing(self, folder: str) -> Iterator[tuple[str, Listed | None]]:
        """The same for any path on its file system that ends with a slash."""
        for one in self.if_there("", self.system.ls, folder, detail=True) or ():
            # The listing of a file is that file.
            if one["name"].startswith(folder) and (name := one["name"][len(folder) :].strip("/")):
                yield name, _listed(one)

    def stat(self, name: str) -> Listed | None:
        found = self.if_there(name, self.system.info, self.path(name))
        return _listed(found) if found else None

    def read(self, name: str, span: range | None = None, version: str = "") -> bytes | None:
        """None if it is not there, or for a `span` if it no longer has that `version`."""
        content: bytes | None = self.if_there(name, self._get, self.path(name), span)
        if span and ((now := self.stat(name)) is None or now.version != version):
            return None
        if span and content and len(content) != len(span):
            raise StorageError(f"the server of {self.show(name)} does not send parts of a file.")
        return content

    def _get(self, path: str, span: range | None) -> Any:
        if not span:
            return self.system.cat_file(path)
        if span.start:
            return self.system.cat_file(path, start=span.start, end=span.stop)
        # Any ROOT is probed like this, and a server that ignores ranges would send all of it.
        with self.system.open(path, "rb", cache_type="none") as file:
            return file.read(span.stop)

    @property
    def system(self) -> Any:
        return self._connected()[0]

    def path(self, name: str) -> str:
        """On its file system. Over HTTP that is the whole URL, whose query must stay at its end."""
        top = self._connected()[1]
        top, mark, query = top.partition("?") if "://" in top else (top, "", "")
        return f"{top.rstrip('/')}/{name}{mark}{query}"

    def _connected(self) -> tuple[Any, str]:
        if os.getpid() not in self._connections:
            self._connections[os.getpid()] = connect(self._location)
        return self._connections[os.getpid()]

    def if_there(self, name: str, get: Callable[..., Any], *args: Any, **request: Any) -> Any:
        def send() -> Any:
            with contextlib.suppress(FileNotFoundError), as_os_errors(self.url):
                return get(*args, **request)

        try:
            return retry(send, self._retry_seconds, is_transient)
        except OSError as error:
            failure = AccessError if isinstance(error, PermissionError) else StorageError
            raise failure(f"cannot read {self.show(name)}: {error.strerror}.") from None


def _listed(info: dict[str, Any]) -> Listed | None:
    return Listed(info["size"] or 0, _version(info)) if info["type"] == "file" else None


def _version(info: dict[str, Any]) -> str:
    return str([info.get(key) for key in _VERSION_KEYS])
