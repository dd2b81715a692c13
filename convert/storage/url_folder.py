"""Images behind an fsspec URL, such as s3://bucket/images."""

import contextlib
import errno
import os
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, unquote_to_bytes

import numpy as np

from convert import text
from convert.entries import Entries
from convert.errors import AccessError, ConvertError, StorageError
from convert.storage.loose_files import LooseFiles
from convert.storage.retry import is_transient, retry
from convert.storage.root import check_file_size, folder_of
from convert.storage.s3 import Prefix, lists
from convert.storage.url import MISSING, Files, as_os_errors, cause, status_and_code

T = TypeVar("T")


class UrlFolder(LooseFiles):
    """Only a missing object is skipped: a refusal may come from the credentials."""

    probes = 40
    advice_on_failure = (
        "Check the storage and the credentials, and restore the object if it is archived. Without "
        "the permission to list, a missing object is refused too."
    )

    def __init__(self, url: str) -> None:
        shown = text.without_secrets(url).removesuffix("?...").rstrip("/") + "/"
        super().__init__(os.fsencode(shown))
        self._url, self._files = url, Files(url, self._retry_seconds)
        self._refusal: str | None = None
        """What the server said of a name that may or may not be there."""
        self._is_http = url.startswith("http")
        self._odd_folders: dict[bytes, list[bytes]] = {}
        """How the listed keys spell a folder, where that is like `cat//` or `./cat/`."""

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
            raise StorageError(f"cannot reach {shown}: {error.strerror}.") from None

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
        folder = self._files.path("")
        found = self._files.if_there("", self._files.system.find, folder) or ()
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
        own = self._files.path("")
        with contextlib.suppress(AccessError):
            found = self._files.listing(own[: own.rfind("/", 0, -1) + 1] + os.fsdecode(path))
            return [self._as_name(name) for name, listed in found if not listed]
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
        try:
            return self._files.system, self._files.path(path[len(self._prefix) :].decode())
        except UnicodeDecodeError:
            raise OSError(errno.ENOENT, MISSING) from None  # Objects have UTF-8 names.


class S3Folder(UrlFolder):
    """Images under an s3:// prefix."""

    def _keys(self) -> Iterator[bytes]:
        return (name.encode() for name, _ in Prefix(self._url, self._retry_seconds).objects())

    def _is_file(self, path: bytes) -> bool:
        system, address = self._locate(path)
        bucket, _, key = address.partition("/")
        if not key:
            return False
        with as_os_errors(self._url):
            try:
                system.call_s3("head_object", Bucket=bucket, Key=key)
            except OSError as error:
                if status_and_code(error)[0] not in (400, 403):
                    raise
                return self._is_listed(system, bucket, key)
        self._witnesses[0] = path
        return True

    def _is_listed(self, system: Any, bucket: str, key: str) -> bool:
        """A refused HEAD gives no reason, and a listing does."""
        try:
            page = system.call_s3("list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1)
        except OSError as error:
            if status_and_code(error)[1] != "AccessDenied":
                raise
            # Those who may not list a bucket get a refusal for every object that is not there.
            self._refusal = cause(error, self._url)
            return False
        return lists(page, key)


def _tidy(name: bytes) -> bytes:
    """Without what a file system would overlook."""
    return os.path.normpath(b"/" + name).lstrip(b"/")
