"""Objects under an s3:// prefix: listing, reading and writing them, through transient faults."""

import contextlib
import errno
import io
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from convert.errors import AccessError, ConvertError, DamageError, StorageError
from convert.storage import url
from convert.storage.retry import retry
from convert.storage.url import Files, Listed, status_and_code
from convert.system.threads import in_parallel

_PARTS_AT_ONCE = 4
_MOST_PARTS = 10_000  # S3's limit.
_UPLOADED_PART, _COPIED_PART = 16 << 20, 1 << 30
_ABORT, _COMPLETE = "abort_multipart_upload", "complete_multipart_upload"
_FENCED_METHODS = ("put_object", "copy_object", "delete_object", _ABORT, _COMPLETE)
_SLOW_METHODS = ("copy_object", "upload_part_copy", _COMPLETE)
_SLOW_SECONDS = 900  # Some stores say nothing until one of those has ended.


class ConflictError(ConvertError):
    """A conditional write found that another had come first."""


class Head(NamedTuple):
    """What an object says of itself."""

    etag: str
    size: int
    metadata: dict[str, str]
    age: float
    """The seconds since it was written, by the server's clock."""


class Prefix(Files):
    """A folder of objects, with all that S3 can do beyond reading them."""

    def __init__(
        self, location: str, retry_seconds: float, fence: Callable[[], None] | None = None
    ) -> None:
        """`fence` is called before each try at a change, and raises if none may be made."""
        super().__init__(location, retry_seconds)
        self._fence = fence
        self._bucket, _, self._key = self.url.partition("://")[2].partition("/")

    def __truediv__(self, name: str) -> "Prefix":
        return Prefix(f"{self.url}/{name}", self._retry_seconds, self._fence)

    def objects(self) -> Iterator[tuple[str, Listed]]:
        """All below it, a page at a time. The markers that stand for folders are left out."""
        return (found for page in self._pages() for found in self._objects_in(page))

    def children(self) -> Iterator[tuple[str, Listed | None]]:
        start = len(self._key_of(""))
        for page in self._pages(Delimiter="/"):
            yield from ((one["Prefix"][start:-1], None) for one in page.get("CommonPrefixes", ()))
            yield from self._objects_in(page)

    def stat(self, name: str) -> Listed | None:
        found = self.head(name)
        return found and Listed(found.size, found.etag.strip('"'))

    def is_object(self) -> bool:
        """Whether an object has the folder's own name."""
        return bool(self._is_listed("", self._key))

    def head(self, name: str) -> Head | None:
        from email.utils import parsedate_to_datetime  # It is slow to import.

        found = self.if_there(name, self.system.call_s3, "head_object", **self._address(name))
        if found is None:
            return None
        now = found["ResponseMetadata"]["HTTPHeaders"].get("date")
        age = (parsedate_to_datetime(now) - found["LastModified"]).total_seconds() if now else 0
        metadata = {key.lower(): value for key, value in found.get("Metadata", {}).items()}
        return Head(found["ETag"], found["ContentLength"], metadata, age)

    def read(self, name: str, span: range | None = None, version: str = "") -> bytes | None:
        from fsspec.asyn import sync

        async def get() -> bytes | None:
            """s3fs's own functions do not tell which version they have read."""
            request = self._address(name) | self.system.req_kw
            request |= {"Range": _as_header(span)} if span else {}
            answer = await self.system._call_s3("get_object", **request)
            with contextlib.closing(answer["Body"]) as body:
                return None if span and answer["ETag"].strip('"') != version else await body.read()

        content: bytes | None = self.if_there(name, sync, self.system.loop, get)
        return content

    def write(
        self, name: str, content: bytes, metadata: Mapping[str, str] | None = None, **only_if: str
    ) -> str:
        """`only_if` is S3's IfMatch or IfNoneMatch. Returns the ETag."""
        request = {"Body": content, "Metadata": metadata or {}}
        return str(self._call("write", name, "put_object", **request, **only_if)["ETag"])

    def upload(self, name: str, source: Path, metadata: Mapping[str, str], replace: bool) -> str:
        """Returns the ETag. s3fs would send the whole file again if one of its parts failed."""
        size, only_if = source.stat().st_size, {} if replace else {"IfNoneMatch": "*"}
        if size < 2 * _UPLOADED_PART:
            return self.write(name, source.read_bytes(), metadata, **only_if)

        def send(span: range, **request: Any) -> Any:
            with open(source, "rb") as file:  # aiohttp would copy bytes that have a second owner.
                body = io.BytesIO(os.pread(file.fileno(), len(span), span.start))
            return self._call("write", name, "upload_part", Body=body, **request)

        self._in_parts(name, _spans(size, _UPLOADED_PART), send, metadata, **only_if)
        if (found := self.head(name)) is None or found.size != size:
            raise DamageError(f"{self.show(name)} is missing or incomplete just after its upload.")
        return found.etag

    def copy(self, name: str, source: "Prefix", size: int, source_name: str = "") -> None:
        """On the server. s3fs would copy one part after another, and none past 500 GB."""
        origin = source._address(source_name or name)

        def send(span: range, **request: Any) -> Any:
            request |= {"CopySource": origin, "CopySourceRange": _as_header(span)}
            return self._call("write", name, "upload_part_copy", **request)["CopyPartResult"]

        if size <= _COPIED_PART:
            self._call("write", name, "copy_object", CopySource=origin)
        else:
            self._in_parts(name, _spans(size, _COPIED_PART), send, {})

    def delete(self, names: Iterable[str]) -> None:
        in_parallel(lambda name: self._call("delete", name, "delete_object"), names)

    def _in_parts(
        self,
        name: str,
        spans: list[range],
        send: Callable[..., Any],
        metadata: Mapping[str, str],
        **only_if: str,
    ) -> None:
        self._drop_parts(name)
        upload = self._call("write", name, "create_multipart_upload", Metadata=metadata)["UploadId"]

        def part(number: int) -> dict[str, Any]:
            made = send(spans[number - 1], UploadId=upload, PartNumber=number)
            return {"PartNumber": number, "ETag": made["ETag"]}

        try:
            parts = {"Parts": in_parallel(part, range(1, len(spans) + 1), _PARTS_AT_ONCE)}
            self._call("write", name, _COMPLETE, MultipartUpload=parts, UploadId=upload, **only_if)
        except ConvertError:
            with contextlib.suppress(Exception):  # One try, since the store may have failed.
                self.system.call_s3(_ABORT, UploadId=upload, **self._address(name))
            raise

    def _drop_parts(self, name: str) -> None:
        """Those of a killed upload are in no listing, but are paid for."""
        key = self._key_of(name)
        with contextlib.suppress(ConvertError):  # This takes permissions of its own.
            left = self._call("list", name, "list_multipart_uploads", Prefix=key).get("Uploads", ())
            for upload in (one["UploadId"] for one in left if one["Key"] == key):
                self._call("write", name, _ABORT, UploadId=upload)

    def _pages(self, **request: str) -> Iterator[dict[str, Any]]:
        while True:
            page = self._call("list", "", "list_objects_v2", Prefix=self._key_of(""), **request)
            yield page
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def _objects_in(self, page: dict[str, Any]) -> Iterator[tuple[str, Listed]]:
        start = len(self._key_of(""))
        for found in page.get("Contents", ()):
            if not found["Key"].endswith("/"):
                yield found["Key"][start:], Listed(found["Size"], found["ETag"].strip('"'))

    def _key_of(self, name: str) -> str:
        return f"{self._key}/{name}" if self._key else name

    def _address(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._key_of(name)}

    def _call(self, verb: str, name: str, method: str, **request: Any) -> Any:
        request |= {} if verb == "list" else {"Key": self._key_of(name)}
        client = self.system
        if method in _SLOW_METHODS:
            client = url.connect(self.url, read_timeout=_SLOW_SECONDS)[0]

        def send() -> Any:
            if isinstance(body := request.get("Body"), io.BytesIO):
                body.seek(0)
            return client.call_s3(method, Bucket=self._bucket, **request)

        fence = self._fence if method in _FENCED_METHODS else None
        return self._request(verb, name, send, fence, conditional="IfMatch" in request)

    def if_there(self, name: str, get: Callable[..., Any], *args: Any, **request: Any) -> Any:
        def send() -> Any:
            try:
                return get(*args, **request)
            except FileNotFoundError:
                return None
            except PermissionError:  # Where listing is limited, a missing object may be refused.
                if self._is_listed(name, self._key_of(name)) is not False:
                    raise

        return self._request("read", name, send)

    def _is_listed(self, name: str, key: str) -> bool | None:
        """None if the policy does not allow the question."""
        with contextlib.suppress(ConvertError):
            return lists(self._call("list", name, "list_objects_v2", Prefix=key, MaxKeys=1), key)
        return None

    def _request(
        self,
        verb: str,
        name: str,
        send: Callable[[], Any],
        fence: Callable[[], None] | None = None,
        conditional: bool = False,
    ) -> Any:
        def attempt() -> Any:
            if fence:
                fence()
            return send()

        def may_pass(error: Exception) -> bool:
            return not isinstance(error, ConvertError) and url.error_number(error) == errno.EIO

        try:
            return retry(attempt, self._retry_seconds, may_pass)
        except ConvertError:  # The fence's.
            raise
        except Exception as error:
            failure = f"cannot {verb} {self.show(name)}: {url.cause(error, self.url)}."
            # AWS answers If-Match on a key that has just been deleted with a 404. An upload is
            # gone once it is complete, though the answer that said so may have been lost.
            code = status_and_code(error)[1]
            if code in ("PreconditionFailed", "NoSuchUpload") or (
                code == "NoSuchKey" and conditional
            ):
                raise ConflictError(failure) from None
            kind = AccessError if url.error_number(error) == errno.EACCES else StorageError
            raise kind(f"{failure} {self._advice(error)}".rstrip()) from None

    def _advice(self, error: Exception) -> str:
        number, code = url.error_number(error), status_and_code(error)[1]
        if number == errno.ENOSYS:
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
        if number == errno.EACCES or code == "400":  # The answer to a HEAD names no cause.
            return "Check the credentials, and what they may do there."
        if number == errno.EIO:
            return f"It was tried for {self._retry_seconds:g} s. Check the storage."
        return ""


def lists(page: dict[str, Any], key: str) -> bool:
    return any(found["Key"] == key for found in page.get("Contents", ()))


def _spans(size: int, usual: int) -> list[range]:
    step = max(usual, math.ceil(size / _MOST_PARTS))
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


def _as_header(span: range) -> str:
    return f"bytes={span.start}-{span.stop - 1}"
