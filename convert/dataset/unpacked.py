"""Compressed shards. Each is unpacked to a temporary file for as long as it is being read."""

import bz2
import contextlib
import gzip
import inspect
import lzma
import os
import shlex
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar, cast

from convert import errors, text
from convert.errors import ConvertError, DamageError
from convert.formats.manifest import Manifest, Store
from convert.storage.pinned import PinnedFile, first_bytes, pin

if TYPE_CHECKING:
    from convert.formats.base import Format, Reader

T = TypeVar("T")
UNREAD = ("zstd", "lz4")
_MARKS = {
    "gzip": (b"\x1f\x8b",),
    "zlib": (b"x\x01", b"x\x5e", b"x\x9c", b"x\xda"),
    "bzip2": (b"BZh",),
    "xz": (b"\xfd7zXZ",),
    "zstd": (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"),  # pzstd writes the second.
    "lz4": (b"\x04\x22\x4d\x18",),
    "zip": (b"PK\3\4",),
}
_OPENERS: dict[str, Callable[[Any], Any]] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
_HEAD_BYTES = 512
_PIECE_BYTES = 1 << 20


def compression_of(file: Path) -> str | None:
    """By its content, since TensorFlow does not put it in the name."""
    head = b""
    with contextlib.suppress(OSError):  # Opening its reader will report that.
        if file.is_file():
            head = first_bytes(file, _HEAD_BYTES)
    found = next((name for name, marks in _MARKS.items() if head.startswith(marks)), None)
    return None if found is None or _is_plain(head) else found


def _is_plain(head: bytes) -> bool:
    """A tar begins with a name and a TFRecord with a length, which may look like any mark."""
    from convert.formats.tfrecord.example import framed_size  # Late, as it needs NumPy.
    from convert.storage.tar import is_header

    return is_header(head) or framed_size(head) is not None


def open_reader(kind: "Format", store: Store, manifest: Manifest | None) -> "Reader":
    """As `kind.open_reader`, but another program's shard may be compressed."""
    if manifest or (compression := compression_of(store.path)) is None:
        return kind.open_reader(store, manifest)
    if compression in (*UNREAD, "zip"):
        raise refusal(store.path, compression)
    return cast("Reader", UnpackedReader(kind, store, compression))


def refusal(file: Path, compression: str) -> ConvertError:
    """For a shard that we cannot unpack."""
    shown = text.show(file)
    own, plain = shlex.quote(shown), shlex.quote(text.show(file.with_suffix("")))
    if compression == "zip":
        return ConvertError(
            f"{shown} is a zip, and a WebDataset's shard must be a tar. Repack each shard, as "
            f"with: unzip -q {own} -d {plain} && tar --sort=name -cf {plain}.tar -C {plain} . "
            f"&& rm -r {plain}"
        )
    if file.suffix.lower() in (".zst", ".zstd", ".lz4"):
        command = f"{compression} -dc {own} > {plain}"
    else:
        command = f"{compression} -dc < {own} > unpacked.tmp && mv unpacked.tmp {own}"
    return ConvertError(
        f"{shown} is compressed with {compression}, which convert does not read. Unpack each "
        f"shard, as with: {command}"
    )


class UnpackedReader:
    """Stands for the format's own reader, which it opens on an unpacked copy of the shard.

    It is no subclass of Reader, whose defaults would hide that reader's attributes.
    """

    def __init__(self, kind: "Format", store: Store, compression: str) -> None:
        self._kind, self._store, self._compression = kind, store, compression
        self._file = pin(store.path)
        self._assigned: dict[str, Any] = {}
        self._locks: dict[int, threading.Lock] = {}
        """By process id, since a fork may copy a lock that another thread holds."""
        self._copy: _Copy | None = None
        self._latest = self._unpacked().reader
        """It outlives its copy, so that its length and its plain attributes need no unpacking."""

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_locks": {}, "_copy": None}

    def __len__(self) -> int:
        return len(self._latest)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = inspect.getattr_static(self._latest, name)
        if inspect.isfunction(found):
            return partial(self._call, name)
        if hasattr(found, "__get__"):  # A property may read the file.
            return self._unpacked().use(lambda reader: getattr(reader, name))
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            self._assigned[name] = value
            setattr(self._latest, name, value)

    def release(self, close: bool = False) -> None:
        if copy := self._copy:
            copy.reader.release(close)
        if close:
            self._copy = None

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._unpacked().use(lambda reader: getattr(reader, method)(*args, **kwargs))

    def _unpacked(self) -> "_Copy":
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if (copy := self._copy) is None:
                with contextlib.closing(_pieces(self._file, self._compression)) as pieces:
                    copy = _Copy(self._kind, self._store, pieces)
                for name, value in self._assigned.items():
                    setattr(copy.reader, name, value)
                self._copy, self._latest = copy, copy.reader
            return copy


class _Copy:
    """A temporary file without a name, and its reader. It is freed when no thread refers to it."""

    def __init__(self, kind: "Format", store: Store, pieces: Iterator[bytes]) -> None:
        self._shown = text.show(store.path)
        try:
            with tempfile.TemporaryFile() as file:
                file.writelines(pieces)
                file.flush()
                descriptor = os.dup(file.fileno())
        except OSError as error:
            raise ConvertError(
                f"cannot unpack {self._shown} in {text.show(tempfile.tempdir or 'TMPDIR')}: "
                f"{errors.explain(error)}. Set TMPDIR to a folder with room for two unpacked "
                "shards, or unpack the shards first."
            ) from None
        weakref.finalize(self, os.close, descriptor)
        self._path = f"/dev/fd/{descriptor}"
        with self._real_name():
            self.reader = kind.open_reader(store._replace(path=Path(self._path)), None)

    def use(self, action: Callable[["Reader"], T]) -> T:
        with self._real_name():
            return action(self.reader)

    @contextlib.contextmanager
    def _real_name(self) -> Iterator[None]:
        try:
            yield
        except (ConvertError, ValueError) as error:
            if self._path in str(error):
                error.args = (str(error).replace(self._path, self._shown),)
            raise


def _pieces(file: PinnedFile, compression: str) -> Generator[bytes]:
    """The unpacked content. Raises ConvertError, so that an OSError is always the copy's."""
    shown = text.show(file.path)
    try:
        with file.open() as packed:
            if compression == "zlib":
                yield from _zlib_pieces(packed)
            else:
                with _OPENERS[compression](packed) as stream:
                    yield from iter(partial(stream.read, _PIECE_BYTES), b"")
        file.check()
    except EOFError:
        raise DamageError(f"{shown} is damaged: its {compression} stream is cut short.") from None
    except (OSError, zlib.error, lzma.LZMAError) as error:
        cause = errors.explain(error)
        if getattr(error, "errno", None):
            raise ConvertError(f"cannot read {shown}: {cause}.") from None
        raise DamageError(
            f"{shown} is damaged: its {compression} stream cannot be unpacked ({cause})."
        ) from None


def _zlib_pieces(packed: IO[bytes]) -> Iterator[bytes]:
    """Of one stream, or of several end to end."""
    stream, waiting = zlib.decompressobj(), b""
    while waiting := waiting or packed.read(_PIECE_BYTES):
        if stream.eof:
            stream = zlib.decompressobj()
        yield stream.decompress(waiting, _PIECE_BYTES)
        waiting = stream.unused_data if stream.eof else stream.unconsumed_tail
    yield stream.flush()
    if not stream.eof:
        raise EOFError
