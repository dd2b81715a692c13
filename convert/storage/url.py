"""Files behind an fsspec URL, such as s3://bucket/images."""

import contextlib
import errno
import os
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO, TypeVar
from urllib.parse import quote, unquote_to_bytes

import numpy as np

from convert import text
from convert.entries import Entries
from convert.errors import ConvertError, explain, require
from convert.storage.loose_files import LooseFiles
from convert.storage.retry import is_transient, retry
from convert.storage.root import check_file_size, folder_of

T = TypeVar("T")
_MISSING = "No such file"
_BLOCK_BYTES = 16 << 20
_VERSION_KEYS = ("size", "ETag", "LastModified", "Last-Modified", "mtime")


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
    return system, path


@contextlib.contextmanager
def as_os_errors(url: str) -> Iterator[None]:
    """Each client has its own errors. Those that may be transient become EIO, and are retried."""
    try:
        yield
    except (ConvertError, MemoryError):
        raise
    except IsADirectoryError:
        raise OSError(errno.EISDIR, LooseFiles.faults[errno.EISDIR]) from None
    except Exception as error:
        # Over HTTP, fsspec reports any failure as a missing file.
        is_wrapped = url.startswith("http") and isinstance(error, FileNotFoundError)
        real = error.__cause__ if is_wrapped and error.__cause__ else error
        number = _error_number(real)
        raise OSError(number, _MISSING if number == errno.ENOENT else cause(real, url)) from None


def _error_number(error: BaseException) -> int:
    status = getattr(error, "status", None)
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return errno.EIO if type(error.__cause__).__name__ == "NoSuchBucket" else errno.ENOENT
    if isinstance(error, PermissionError):
        return errno.EACCES
    return errno.EPERM if status in range(400, 500) and status not in (408, 429) else errno.EIO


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
        known = info or system.info(path)
    return str([known.get(key) for key in _VERSION_KEYS])


def open_url(url: str) -> tuple[BinaryIO, str]:
    """A list or an archive, and its version. Over HTTP, the open file knows only its size."""
    system, path = connect(url)
    with as_os_errors(url):
        file = system.open(path, "rb", block_size=_BLOCK_BYTES)
        info = None if url.startswith("http") else getattr(file, "details", None)
    return file, version(url, info)


class UrlFolder(LooseFiles):
    """Only a missing object is skipped: a refusal may come from the credentials."""

    probes = 40
    advice_on_failure = (
        "Check the storage and the credentials, and restore the object if it is archived. Without "
        "the permission to list, a missing object is refused too."
    )

    def __init__(self, url: str, retry_seconds: float) -> None:
        shown = text.without_secrets(url).removesuffix("?...").rstrip("/") + "/"
        super().__init__(os.fsencode(shown), retry_seconds)
        self._url = url
        self._connection: tuple[Any, str] | None = None
        self._refusal: str | None = None
        """What the server said of a name that may or may not be there."""
        self._is_http = url.startswith("http")
        self._odd_folders: dict[bytes, list[bytes]] = {}
        """How the listed keys spell a folder, where that is like `cat//` or `./cat/`."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connection": None}

    def path(self, name: bytes) -> bytes:
        return self._prefix + _tidy(name)

    def exists(self, name: bytes) -> bool:
        look = partial(self._first_spelling, name, self._is_file)
        try:
            return retry(look, min(self._retry_seconds, 3), is_transient)
        except OSError as error:
            if error.errno == errno.EPERM:  # Many web servers refuse a name that is not there.
                self._refusal = error.strerror
            if error.errno in (errno.ENOENT, errno.EPERM):
                return False
            shown = text.show(self.path(name))
            raise ConvertError(f"cannot reach {shown}: {error.strerror}.") from None

    def check(self, entries: Entries) -> None:
        if self._find_one(entries):
            return
        if self._refusal is None:
            raise self._none_found(entries)
        raise ConvertError(
            f"cannot reach {text.show(self.path(entries.name(0)))}: {self._refusal}. Either ROOT "
            "is wrong, or the credentials may not read it."
        )

    def names(self, skip: object = None) -> Iterator[bytes]:
        """As a file system would spell them, so that `cat//1.jpg` is in the folder `cat`."""
        # A web page, or a folder with links, may list what is not there.
        self._has_listed |= skip is not None and not self._url.startswith(("http", "file"))
        hashes, odd = array("q"), {}
        for key in self._keys():
            if (name := _tidy(key)) != key:
                odd[hash(name)] = key
                spellings = self._odd_folders.setdefault(folder_of(name), [])
                if folder_of(key) not in spellings:
                    spellings.append(folder_of(key))
            hashes.append(hash(name))
            yield name
        if odd:
            values, counts = np.unique(hashes, return_counts=True)
            for twice in odd.keys() & values[counts > 1].tolist():
                raise ConvertError(
                    f"{text.show(self._prefix + odd[twice])} and another object are both "
                    f"{text.show(_tidy(odd[twice]))} as a path. Rename one."
                )

    def _keys(self) -> Iterator[bytes]:
        system, folder = self._locate(self._prefix)
        try:
            with as_os_errors(self._url):
                found = system.find(folder)
        except OSError as error:
            raise ConvertError(
                f"cannot list {text.show(self._prefix)}: {error.strerror}."
            ) from None
        markers = (path[len(folder) :] for path in found if path.endswith("/"))
        self.folders = set(map(self._as_name, markers))
        keys = (path[len(folder) :] for path in found if not path.endswith("/"))
        return map(self._as_name, keys)

    def _as_name(self, key: str) -> bytes:
        return unquote_to_bytes(key) if self._is_http else key.encode("utf-8", "surrogateescape")

    def _subfolders(self, path: bytes) -> list[bytes]:
        """There are none if the folder above ROOT may not be listed."""
        if self._is_http or folder_of(self._prefix[:-1]).endswith(b"://"):
            return []
        system, own = self._locate(self._prefix)
        folder = own[: own.rfind("/", 0, -1) + 1] + os.fsdecode(path)
        with contextlib.suppress(OSError), as_os_errors(self._url):
            found = (one["name"] for one in system.ls(folder, detail=True) if one["type"] != "file")
            inner = (name[len(folder) :].strip("/") for name in found if name.startswith(folder))
            return [self._as_name(name) for name in inner if name]
        return []

    def _first_spelling(self, name: bytes, use: Callable[[bytes], T]) -> T:
        """`use` gets the path of the object that a name stands for."""
        tidy = _tidy(name)
        if self._is_http:  # A list may also give its names as a URL writes them.
            spellings = [quote(tidy, "/!$&'()*+,;=:@").encode()]
            spellings += [tidy] if b"%" in tidy or b"?" in tidy else []
        else:
            folder = folder_of(tidy)
            spellings = [odd + tidy[len(folder) :] for odd in self._odd_folders.get(folder, ())]
            spellings += [tidy] if b".." in name else [tidy, name]
        errors = []
        for spelling in dict.fromkeys(spellings):
            try:
                return use(self._prefix + spelling)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.EPERM):
                    raise
                errors.append(error)
        raise next((error for error in errors if error.errno == errno.EPERM), errors[0])

    def _is_file(self, path: bytes) -> bool:
        system, key = self._locate(path)
        with as_os_errors(self._url):
            if is_file := bool(system.info(key)["type"] == "file"):
                self._witnesses[0] = path
        return is_file

    def _read_once(self, name: bytes) -> bytes:
        return self._first_spelling(name, self._get)

    def _get(self, path: bytes) -> bytes:
        system, key = self._locate(path)
        with as_os_errors(self._url):
            data: bytes = system.cat_file(key)
        check_file_size(len(data))
        return data

    def _locate(self, path: bytes) -> tuple[Any, str]:
        self._connection = self._connection or connect(self._url)
        system, folder = self._connection
        # Over HTTP the path is the whole URL, whose query must stay at its end.
        folder, mark, query = folder.partition("?") if "://" in folder else (folder, "", "")
        try:
            return system, f"{folder.rstrip('/')}/{path[len(self._prefix) :].decode()}{mark}{query}"
        except UnicodeDecodeError:
            raise OSError(errno.ENOENT, _MISSING) from None  # Objects have UTF-8 names.


def _tidy(name: bytes) -> bytes:
    """Without what a file system would overlook."""
    return os.path.normpath(b"/" + name).lstrip(b"/")
