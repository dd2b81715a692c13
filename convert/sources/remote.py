"""Files behind an fsspec URL, such as s3://bucket/images."""

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

from convert import text
from convert.errors import BadImageError, ConvertError, require
from convert.sources.files import Files, check_file_size
from convert.sources.retry import Patience

_BLOCK_BYTES = 16 << 20


def connect(url: str) -> tuple[Any, str]:
    """The file system, which fsspec makes once in a process, and the path on it."""
    package = "s3fs" if url.startswith("s3") else "fsspec"
    fsspec = require("fsspec", "a URL", package)
    options: dict[str, Any] = {"use_listings_cache": False} if package == "s3fs" else {}
    if package == "s3fs":
        require("s3fs", "an s3:// URL", package)
        options["config_kwargs"] = {"max_pool_connections": 128}
        options["max_concurrency"] = 1  # Otherwise every read first asks for the size.
    try:
        system, path = fsspec.core.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise ConvertError(
            f"cannot open {text.show(text.without_password(url))}: {error}."
        ) from None
    return system, path


@contextlib.contextmanager
def as_os_errors() -> Iterator[None]:
    """Each client has errors of its own. All but the plain ones may pass, as EIO may."""
    try:
        yield
    except (BadImageError, ConvertError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise OSError(errno.ENOENT, "No such file") from error
    except PermissionError as error:
        raise OSError(errno.EACCES, error.strerror or str(error)) from error
    except IsADirectoryError:
        raise BadImageError("it is a folder, not a file") from None
    except Exception as error:
        raise OSError(errno.EIO, str(error) or type(error).__name__) from error


def open_url(url: str) -> BinaryIO:
    system, path = connect(url)
    with as_os_errors():
        return cast(BinaryIO, system.open(path, "rb", block_size=_BLOCK_BYTES))


class RemoteFiles(Files):
    probes = 40

    def __init__(self, url: str, retry_seconds: float) -> None:
        super().__init__("", retry_seconds)
        self._url = url
        self._prefix = os.fsencode(text.without_password(url).rstrip("/") + "/")
        self._connection: tuple[Any, str] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connection": None}

    def path(self, name: bytes) -> bytes:
        # An object's name is taken as it stands, so drop what a file system would overlook.
        return self._prefix + os.path.normpath(b"/" + name).lstrip(b"/")

    def exists(self, name: bytes) -> bool:
        patience = Patience(min(self._retry_seconds, 3))
        while True:
            try:
                return self._is_file(self.path(name))
            except OSError as error:
                if error.errno == errno.ENOENT:
                    return False
                if error.errno == errno.EACCES or not patience.wait():
                    raise ConvertError(
                        f"cannot reach {text.show(self.path(name))}: {error.strerror}."
                    ) from None

    def names(self) -> Iterator[bytes]:
        system, folder = self._locate(self._prefix)
        try:
            with as_os_errors():
                found = system.find(folder)
        except OSError as error:
            raise ConvertError(
                f"cannot list {text.show(self._prefix)}: {error.strerror}."
            ) from None
        return (os.fsencode(path[len(folder) :]) for path in found if not path.endswith("/"))

    def _is_file(self, path: bytes) -> bool:
        system, key = self._locate(path)
        with as_os_errors():
            if is_file := bool(system.info(key)["type"] == "file"):
                self._witnesses[0] = path
        return is_file

    def _read_once(self, path: bytes) -> bytes:
        system, key = self._locate(path)
        with as_os_errors():
            data: bytes = system.cat_file(key)
        check_file_size(len(data))
        return data

    def _locate(self, path: bytes) -> tuple[Any, str]:
        self._connection = self._connection or connect(self._url)
        system, folder = self._connection
        try:
            return system, f"{folder.rstrip('/')}/{path[len(self._prefix) :].decode()}"
        except UnicodeDecodeError:
            raise OSError(errno.ENOENT, "No such file") from None  # Objects have UTF-8 names.
