"""Objects under an s3:// prefix: listing, reading and writing them, through transient faults."""

import contextlib
import errno
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from convert import text
from convert.errors import ConvertError
from convert.storage import url
from convert.storage.retry import retry
from convert.system.threads import Executor

T = TypeVar("T")
Answer = TypeVar("Answer")
_AT_ONCE, _PARTS_AT_ONCE = 16, 4
_MOST_PARTS = 10_000  # S3's limit.
_UPLOADED_PART, _COPIED_PART = 8 << 20, 1 << 30
_COPY_SECONDS = 900  # Some stores say nothing until a copy has ended.
_NOT_IMPLEMENTED = 501
_TRANSIENT = ("RequestTimeout", "ConditionalRequestConflict", "BadDigest", "IncompleteBody")


class ConflictError(ConvertError):
    """A conditional write found that another had come first."""


class Listed(NamedTuple):
    """What a listing says of an object."""

    size: int
    etag: str


class Head(NamedTuple):
    """What an object says of itself."""

    etag: str
    metadata: dict[str, str]
    age: float
    """The seconds since it was written, by the server's clock."""


class Prefix:
    """A folder of objects. A request that fails for good raises ConvertError."""

    def __init__(
        self, location: str, retry_seconds: float, fence: Callable[[], None] = lambda: None
    ) -> None:
        """`fence` is called before each try at a change, and raises if none may be made."""
        self.url, self._retry_seconds, self._fence = location.rstrip("/"), retry_seconds, fence
        self._system, path = url.connect(self.url)
        self._bucket, _, self._key = path.partition("/")

    def __truediv__(self, name: str) -> "Prefix":
        return Prefix(f"{self.url}/{name}", self._retry_seconds, self._fence)

    def show(self, name: str = "") -> str:
        return text.show(f"{self.url}/{name}" if name else self.url)

    def objects(self) -> Iterator[tuple[str, Listed]]:
        """All below it, a page at a time. The markers that stand for folders are left out."""
        start = len(self._key_of(""))
        for page in self._pages():
            for found in page.get("Contents", ()):
                if not found["Key"].endswith("/"):
                    yield found["Key"][start:], Listed(found["Size"], found["ETag"])

    def folders(self) -> list[str]:
        start, pages = len(self._key_of("")), self._pages(Delimiter="/")
        return [one["Prefix"][start:-1] for page in pages for one in page.get("CommonPrefixes", ())]

    def is_object(self) -> bool:
        """Whether an object has the folder's own name."""
        with contextlib.suppress(ConvertError):  # A policy for OUT/* does not allow the question.
            page = self._call("list", "", "list_objects_v2", Prefix=self._key, MaxKeys=1)
            return _lists(page, self._key)
        return False

    def head(self, name: str) -> Head | None:
        found = self._if_there(name, self._system.call_s3, "head_object", **self._address(name))
        if found is None:
            return None
        now = found["ResponseMetadata"]["HTTPHeaders"].get("date")
        age = (parsedate_to_datetime(now) - found["LastModified"]).total_seconds() if now else 0
        metadata = {key.lower(): value for key, value in found.get("Metadata", {}).items()}
        return Head(found["ETag"], metadata, age)

    def read(self, name: str) -> bytes | None:
        content: bytes | None = self._if_there(name, self._system.cat_file, self._path(name))
        return content

    def download(self, name: str, target: Path) -> None:
        get = partial(self._system.get_file, self._path(name), os.fspath(target))
        self._request("read", name, get)

    def write(
        self, name: str, content: bytes, metadata: Mapping[str, str] | None = None, **only_if: str
    ) -> None:
        """`only_if` is S3's IfMatch or IfNoneMatch."""
        request = {"Key": self._key_of(name), "Body": content, "Metadata": metadata or {}}
        self._call("write", name, "put_object", **request, **only_if)

    def upload(self, name: str, source: Path, metadata: Mapping[str, str], replace: bool) -> None:
        size = source.stat().st_size
        if size >= 2 * _UPLOADED_PART:
            self._drop_parts(name)
        put = partial(
            self._system.put_file,
            os.fspath(source),
            self._path(name),
            chunksize=max(_UPLOADED_PART, math.ceil(size / _MOST_PARTS)),
            max_concurrency=_PARTS_AT_ONCE,
            mode="overwrite" if replace else "create",
            Metadata=metadata,
        )
        self._request("write", name, put)

    def copy(self, name: str, source: "Prefix", size: int, source_name: str = "") -> None:
        """On the server. s3fs would copy one part after another, and none past 500 GB."""
        patient = url.connect(self.url, read_timeout=_COPY_SECONDS)[0]

        def send(method: str, **request: Any) -> Any:
            own = partial(patient.call_s3, method, **self._address(name), **request)
            return self._request("write", name, own)

        call: Callable[..., Any] = send
        origin = source._address(source_name or name)
        step = max(_COPIED_PART, math.ceil(size / _MOST_PARTS))
        if size <= step:
            call("copy_object", CopySource=origin)
            return
        self._drop_parts(name)
        call = partial(call, UploadId=call("create_multipart_upload")["UploadId"])

        def copy_part(start: int) -> dict[str, Any]:
            number, span = start // step + 1, f"bytes={start}-{min(start + step, size) - 1}"
            made = call(
                "upload_part_copy", PartNumber=number, CopySource=origin, CopySourceRange=span
            )
            return {"PartNumber": number, "ETag": made["CopyPartResult"]["ETag"]}

        parts = in_parallel(copy_part, range(0, size, step))
        call("complete_multipart_upload", MultipartUpload={"Parts": parts})

    def delete(self, names: Iterable[str]) -> None:
        in_parallel(lambda n: self._call("delete", n, "delete_object", Key=self._key_of(n)), names)

    def _drop_parts(self, name: str) -> None:
        """Those of a killed upload are in no listing, but are paid for."""
        key, call = self._key_of(name), partial(self._call, "write", name)
        with contextlib.suppress(ConvertError):  # This takes permissions of its own.
            for left in call("list_multipart_uploads", Prefix=key).get("Uploads", ()):
                if left["Key"] == key:
                    call("abort_multipart_upload", Key=key, UploadId=left["UploadId"])

    def _pages(self, **request: str) -> Iterator[dict[str, Any]]:
        while True:
            page = self._call("list", "", "list_objects_v2", Prefix=self._key_of(""), **request)
            yield page
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def _key_of(self, name: str) -> str:
        return f"{self._key}/{name}" if self._key else name

    def _path(self, name: str) -> str:
        return f"{self._bucket}/{self._key_of(name)}"

    def _address(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._key_of(name)}

    def _call(self, verb: str, name: str, method: str, **request: Any) -> Any:
        send = partial(self._system.call_s3, method, Bucket=self._bucket, **request)
        return self._request(verb, name, send)

    def _if_there(self, name: str, get: Callable[..., Any], *args: str, **request: str) -> Any:
        def send() -> Any:
            with contextlib.suppress(FileNotFoundError):
                return get(*args, **request)

        return self._request("read", name, send)

    def _request(self, verb: str, name: str, send: Callable[[], Any]) -> Any:
        def attempt() -> Any:
            if verb in ("write", "delete"):
                self._fence()
            return send()

        try:
            return retry(attempt, self._retry_seconds, _is_transient)
        except Exception as error:
            if _is_local(error):
                raise
            failure = f"cannot {verb} {self.show(name)}: {url.cause(error, self.url)}."
            if _status_and_code(error)[1] == "PreconditionFailed":
                raise ConflictError(failure) from None
            raise ConvertError(f"{failure} {self._advice(error)}".rstrip()) from None

    def _advice(self, error: Exception) -> str:
        status, code = _status_and_code(error)
        if status == _NOT_IMPLEMENTED:
            return (
                "This store lacks conditional writes or copies, and both are needed. Write to a "
                "disk, and upload the dataset."
            )
        if code == "SignatureDoesNotMatch":
            return (
                "Check the credentials. Some stores also need "
                "AWS_REQUEST_CHECKSUM_CALCULATION=when_required."
            )
        if type(error).__name__ == "NoCredentialsError":
            return "Check the credentials. For a public bucket, set FSSPEC_S3_ANON=true."
        if _is_denied(error) or code == "400":  # The answer to a HEAD names no cause.
            return "Check the credentials, and what they may do there."
        if _is_transient(error):
            return f"It was tried for {self._retry_seconds:g} s. Check the storage."
        return ""


class S3Folder(url.UrlFolder):
    """Images under an s3:// prefix."""

    def _keys(self) -> Iterator[bytes]:
        return (name.encode() for name, _ in Prefix(self._url, self._retry_seconds).objects())

    def _is_file(self, path: bytes) -> bool:
        system, address = self._locate(path)
        bucket, _, key = address.partition("/")
        if not key:
            return False
        with url.as_os_errors(self._url):
            try:
                system.call_s3("head_object", Bucket=bucket, Key=key)
            except OSError as error:
                if _status_and_code(error)[0] not in (400, 403):
                    raise
                return self._is_listed(system, bucket, key)
        self._witnesses[0] = path
        return True

    def _is_listed(self, system: Any, bucket: str, key: str) -> bool:
        """A refused HEAD gives no reason, and a listing does."""
        try:
            page = system.call_s3("list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1)
        except OSError as error:
            if _status_and_code(error)[1] != "AccessDenied":
                raise
            # Those who may not list a bucket get a refusal for every object that is not there.
            self._refusal = url.cause(error, self._url)
            return False
        return _lists(page, key)


def in_parallel(work: Callable[[T], Answer], items: Iterable[T]) -> list[Answer]:
    """After a failure or an interrupt, no more are begun."""
    with Executor(_AT_ONCE) as threads:
        return list(threads.map(work, items))


def _lists(page: dict[str, Any], key: str) -> bool:
    return any(found["Key"] == key for found in page.get("Contents", ()))


def _is_local(error: Exception) -> bool:
    """Whether it comes from the fence or from the local disk, and not from the request."""
    on_disk = isinstance(error, OSError) and (error.filename or error.errno == errno.ENOSPC)
    return bool(on_disk) or isinstance(error, ConvertError)


def _is_denied(error: Exception) -> bool:
    status, code = _status_and_code(error)
    return "Credential" in type(error).__name__ or status in (401, 403) or "Token" in code


def _is_transient(error: Exception) -> bool:
    status, code = _status_and_code(error)
    refused = 300 <= status < 500 and status != 429 and code not in _TRANSIENT
    refused |= status == _NOT_IMPLEMENTED
    is_invalid = type(error).__name__ == "ParamValidationError"
    return not (refused or is_invalid or _is_denied(error) or _is_local(error))


def _status_and_code(error: Exception) -> tuple[int, str]:
    """The server's status and its code for the fault, which s3fs keeps as the cause."""
    response = getattr(error.__cause__, "response", None)
    if not isinstance(response, dict):
        return 0, ""
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return status, response.get("Error", {}).get("Code") or ""
