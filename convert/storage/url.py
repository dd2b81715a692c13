"""Files original an fsspec URL, such as s3://bucket/images."""

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any, BinaryIO, ClassVar, cast

from convert import text
from convert.entries import Entries
from convert.errors import BadImageError, ConvertError, explain, require
from convert.storage.folder import Folder, check_file_size
from convert.storage.retry import Backoff

_BLOCK_BYTES = 16 << 20
CHECK_ACCESS = "Check the credentials, and what they may do there."


def connect(url: str) -> tuple[Any, str]:
    """The file system, which fsspec makes once in a process, and the path on it."""
    is_s3 = url.startswith("s3")
    fsspec = require("fsspec", "a URL", "s3fs" if is_s3 else "fsspec", "s3")
    options: dict[str, Any] = {}
    if is_s3:
        require("s3fs", "an s3:// URL", "s3fs", "s3")
        options = {
            "use_listings_cache": False,
            "config_kwargs": {"max_pool_connections": 128},
            "max_concurrency": 1,  # Otherwise every read first asks for the size.
        }
    try:
        system, path = fsspec.core.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise ConvertError(f"cannot open {text.show(url)}: {cause(error, url)}.") from None
    return system, path


@contextlib.contextmanager
def as_os_errors(url: str) -> Iterator[None]:
    """Each client has its own errors. Those that may be transient become EIO, and are retried."""
    try:
        yield
    except (BadImageError, ConvertError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise _not_found(error, url) from None
    except PermissionError as error:
        raise OSError(errno.EACCES, cause(error, url)) from None
    except IsADirectoryError:
        raise BadImageError("it is a folder, not a file") from None
    except Exception as error:
        raise _by_status(error, url) from None


def _not_found(error: FileNotFoundError, url: str) -> OSError:
    """fsspec says so of any failure over HTTP, and s3fs of a bucket that has gone."""
    original = error.__cause__
    if isinstance(original, Exception) and not isinstance(original, FileNotFoundError):
        if url.startswith("http"):
            return _by_status(original, url)
        if type(original).__name__ == "NoSuchBucket":
            return OSError(errno.EIO, cause(error, url))
    return OSError(errno.ENOENT, "No such file")


def _by_status(error: Exception, url: str) -> OSError:
    status = getattr(error, "status", None)
    if status in (404, 410):
        return OSError(errno.ENOENT, "No such file")
    refused = status in range(400, 500) and status not in (408, 429)
    return OSError(errno.EPERM if refused else errno.EIO, cause(error, url))


def cause(error: Exception, url: str) -> str:
    """What a client said, without the URL's secrets."""
    said = text.without_secrets(explain(error) or type(error).__name__)
    for secret in text.secrets_of(url):
        said = said.replace(secret, "...")
    return said


def version(url: str) -> str:
    """Changes when the object is replaced, as far as its server tells."""
    system, path = connect(url)
    with as_os_errors(url):
        return version_of(system.info(path))


def version_of(info: dict[str, Any]) -> str:
    return str(
        [info.get(key) for key in ("size", "ETag", "LastModified", "Last-Modified", "mtime")]
    )


def open_url(url: str) -> BinaryIO:
    """A list or an archive. Unlike an image, it cannot be skipped if it is a folder."""
    system, path = connect(url)
    try:
        with as_os_errors(url):
            return cast(BinaryIO, system.open(path, "rb", block_size=_BLOCK_BYTES))
    except BadImageError as error:
        raise OSError(errno.EISDIR, str(error)) from None


class UrlFolder(Folder):
    """Objects under a prefix."""

    orders = ("list",)
    probes = 40
    # A refusal may come from the credentials or the storage class, and not from the file.
    faults: ClassVar = {errno.ENOENT: Folder.faults[errno.ENOENT]}

    def __init__(self, url: str, retry_seconds: float) -> None:
        super().__init__("", retry_seconds)
        self._url = url
        self._prefix = os.fsencode(text.without_secrets(url).removesuffix("?...").rstrip("/") + "/")
        self._connection: tuple[Any, str] | None = None
        self._refusal: str | None = None
        """What the server said of a name that may or may not be there."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connection": None}

    def path(self, name: bytes) -> bytes:
        # An object's name is taken as it stands, so drop what a file system would overlook.
        return self._prefix + os.path.normpath(b"/" + name).lstrip(b"/")

    def exists(self, name: bytes) -> bool:
        backoff = Backoff(min(self._retry_seconds, 3))
        while True:
            try:
                return self._is_file(self.path(name))
            except OSError as error:
                if error.errno == errno.EPERM:  # Many web servers refuse a name that is not there.
                    self._refusal = error.strerror
                if error.errno in (errno.ENOENT, errno.EPERM):
                    return False
                if error.errno == errno.EACCES or not backoff.wait():
                    raise ConvertError(
                        f"cannot reach {text.show(self.path(name))}: {error.strerror}."
                    ) from None

    def check(self, entries: Entries) -> None:
        try:
            super().check(entries)
        except ConvertError:
            if self._refusal is None:
                raise
            raise ConvertError(
                f"cannot reach {text.show(self.path(entries.name(0)))}: {self._refusal}. Either "
                "ROOT is wrong, or the credentials may not read it."
            ) from None

    def names(self, skip: object = None) -> Iterator[bytes]:
        system, folder = self._locate(self._prefix)
        try:
            with as_os_errors(self._url):
                found = system.find(folder)
        except OSError as error:
            raise ConvertError(
                f"cannot list {text.show(self._prefix)}: {error.strerror}."
            ) from None
        return (os.fsencode(path[len(folder) :]) for path in found if not path.endswith("/"))

    def _is_file(self, path: bytes) -> bool:
        system, key = self._locate(path)
        with as_os_errors(self._url):
            if is_file := bool(system.info(key)["type"] == "file"):
                self._witnesses[0] = path
        return is_file

    def _read_once(self, path: bytes) -> bytes:
        system, key = self._locate(path)
        with as_os_errors(self._url):
            data: bytes = system.cat_file(key)
        check_file_size(len(data))
        return data

    def _outage(self, path: bytes, error: OSError, lost: bytes | None) -> ConvertError:
        failure = f"reading {text.show(path)} failed for {self._retry_seconds:g} s"
        if lost:
            return ConvertError(
                f"{failure}, and so does {text.show(lost)}, which was there before. Check the "
                "storage and the credentials."
            )
        advice = "Check the storage and the credentials."
        if error.errno in (errno.EACCES, errno.EPERM):
            advice = (
                "Check the credentials, and restore the object if it is archived. Without the "
                "permission to list, a missing object is refused like this too."
            )
        return ConvertError(f"{failure}: {error.strerror}. {advice}")

    def _locate(self, path: bytes) -> tuple[Any, str]:
        self._connection = self._connection or connect(self._url)
        system, folder = self._connection
        # Over HTTP the path is the whole URL, whose query must stay at its end.
        folder, mark, query = folder.partition("?") if "://" in folder else (folder, "", "")
        try:
            return system, f"{folder.rstrip('/')}/{path[len(self._prefix) :].decode()}{mark}{query}"
        except UnicodeDecodeError:
            raise OSError(errno.ENOENT, "No such file") from None  # Objects have UTF-8 names.
