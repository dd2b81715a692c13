"""LevelDB stores, Caffe's other back end."""

import contextlib
import os
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from convert import text
from convert.errors import ConvertError, DamageError, explain, require
from convert.formats.checksum import CheckTask, Expected, Sum, sum_records
from convert.paths import is_url
from convert.storage.pinned import pin, replaced
from convert.system import disk, resources

_OPEN_FILES = 64
_DOWNLOAD_BYTES = 16 << 20
_open_locks: dict[int, threading.Lock] = {}
_reader_pids: set[int] = set()
_never_closed: list["_Mirror"] = []


def _library() -> ModuleType:
    return require("plyvel", "LevelDB", "plyvel", "leveldb")


class LevelDbWriter:
    """Syncs every write, as one sync at a checkpoint would miss the log files before the last."""

    def __init__(self, folder: Path, state: dict[str, Any] | None) -> None:
        self._folder, self._plyvel = folder, _library()
        self._last_key = bytes.fromhex(state["last_key"]) if state else b""
        with self._writing():
            if not state:
                shutil.rmtree(folder)
            self._db = self._plyvel.DB(
                bytes(folder),
                create_if_missing=not state,
                compression=None,  # Pixels hardly compress, and not every Caffe has Snappy.
                write_buffer_size=16 << 20,
                max_file_size=64 << 20,
                max_open_files=_OPEN_FILES,
            )
            with self._db.write_batch(sync=True) as batch:
                for key in self._db.iterator(start=self._last_key + b"\0", include_value=False):
                    batch.delete(key)

    @staticmethod
    def saved_items(folder: Path, state: dict[str, Any]) -> Iterator[tuple[bytes, memoryview]]:
        last_key = bytes.fromhex(state["last_key"])
        with contextlib.closing(LevelDbReader(folder)) as reader:
            yield from (item for item in reader.items() if item[0] <= last_key)

    def put(self, keys: Sequence[bytes], values: Sequence[memoryview], _: object = ()) -> None:
        with self._writing(), disk.busy, self._db.write_batch(sync=True) as batch:
            for key, value in zip(keys, values, strict=True):
                batch.put(key, bytes(value))
                self._last_key = key

    def checkpoint(self) -> dict[str, Any]:
        with self._writing():
            disk.sync(self._folder)
        return {"last_key": self._last_key.hex()}

    def finish(self) -> None:
        self.checkpoint()

    def close(self) -> None:
        self._db.close()

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return disk.writing(self._folder, self._plyvel.Error)


def check_tasks(expected: Expected, workers: int) -> list[CheckTask]:
    reader = LevelDbReader(expected.path)

    def read(heartbeat: Callable[[], None]) -> Sum:
        with contextlib.closing(reader):
            reader.on_disk(heartbeat)
            found = sum_records(reader.items(), heartbeat)
        shutil.rmtree(reader.downloads, ignore_errors=True)
        return found

    return [read]


class _Mirror:
    """LevelDB locks a store and writes to it even to read it. So each process opens a temporary
    folder instead, with links to the store's tables and copies of its few other files."""

    def __init__(self, store: Path, under: str) -> None:
        resources.spare_files(_OPEN_FILES)
        folder = tempfile.mkdtemp(prefix=f"{os.getpid()}-", dir=under)
        weakref.finalize(self, _remove, folder, os.getpid())
        for file in store.iterdir():
            if file.suffix in (".ldb", ".sst"):
                Path(folder, file.name).symlink_to(file)
            elif _is_needed(file):
                shutil.copyfile(file, Path(folder, file.name))
        self.db = _library().DB(
            os.fsencode(folder), paranoid_checks=True, max_open_files=_OPEN_FILES
        )
        # Closing waits for LevelDB's background thread, which a forked child does not have.
        _reader_pids.add(os.getpid())
        self.may_close = os.getppid() not in _reader_pids
        if not self.may_close:
            _never_closed.append(self)


class LevelDbReader:
    """Safe to pickle and to fork. It opens the store when it needs it."""

    def __init__(self, folder: Path) -> None:
        _library()
        (folder / "CURRENT").stat()
        self._folder = folder
        # Opening a store rewrites most of its files, but not the one that it locks.
        self._pinned = pin(folder / ("LOCK" if (folder / "LOCK").exists() else "CURRENT"))
        self._mirrors = self._make_temporary()
        self._keys: list[bytes] | None = None
        self._opened: dict[int, _Mirror] = {}
        """By process id. A child must neither use nor close the one that it inherited."""

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_opened": {}}

    def __len__(self) -> int:
        return len(self._keys) if self._keys else sum(1 for _ in self._iterate(include_value=False))

    def index(self) -> list[bytes]:
        """LevelDB has no access by position. Listing the keys reads the whole store."""
        if self._keys is None:
            self._keys = list(self._iterate(include_value=False))
        return self._keys

    def items(self) -> Iterator[tuple[bytes, memoryview]]:
        return ((key, memoryview(value)) for key, value in self._iterate(include_value=True))

    def key(self, position: int) -> bytes:
        return self.index()[position]

    def item(self, position: int) -> tuple[bytes, memoryview]:
        key = self.key(position)
        with self._reading() as db:
            value = db.get(key, verify_checksums=True, fill_cache=False)
        if value is None:  # LevelDB drops the end of a log that was cut, and says nothing.
            raise replaced(self._folder)
        return key, memoryview(value)

    @property
    def downloads(self) -> Path:
        return Path(self._mirrors, "downloads")

    def on_disk(self, heartbeat: Callable[[], None] = lambda: None) -> Path:
        """The store's folder. The library reads no URL, so a store at one is downloaded, once."""
        if not is_url(self._folder):
            return self._folder.absolute()
        with disk.writing(self.downloads):
            self.downloads.mkdir(parents=True, exist_ok=True)
            for file in filter(_is_needed, self._folder.iterdir()):
                if not (target := self.downloads / file.name).exists():
                    with pin(file).open() as source, open(f"{target}.{os.getpid()}", "wb") as draft:
                        while draft.write(source.read(_DOWNLOAD_BYTES)):
                            heartbeat()
                    os.rename(draft.name, target)
        return self.downloads

    def check_unchanged(self) -> None:
        self._pinned.check()

    def _iterate(self, include_value: bool) -> Iterator[Any]:
        with self._reading() as db:
            yield from db.iterator(
                include_value=include_value, verify_checksums=True, fill_cache=False
            )

    def close(self) -> None:
        """The store closes once no thread is reading it."""
        if (mirror := self._opened.get(os.getpid())) and mirror.may_close:
            self._opened.pop(os.getpid(), None)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Any]:
        try:
            with _open_locks.setdefault(os.getpid(), threading.Lock()):
                mirror = self._opened.get(os.getpid()) or self._open()
            yield mirror.db
        except (_library().Error, OSError) as error:
            self._pinned.check()
            cause = re.sub(re.escape(self._mirrors) + r"/[^/]*/", "", explain(error))
            is_damage = cause.startswith(("Corruption", "NotFound")) or "No such file" in cause
            failure = DamageError if is_damage else ConvertError
            raise failure(f"cannot read {text.show(self._folder)}: {cause}.") from None
        if not is_url(self._folder):  # A download does not change.
            self._pinned.check()

    def _open(self) -> _Mirror:
        if not os.path.isdir(self._mirrors):  # This is a copy that outlived its original.
            self._mirrors = self._make_temporary()
        for folder in Path(self._mirrors).glob("*-*"):
            try:
                os.kill(int(folder.name.partition("-")[0]), 0)
            except OSError:  # Its process has ended, as a DataLoader's do after every epoch.
                shutil.rmtree(folder, ignore_errors=True)
        self._opened[os.getpid()] = opened = _Mirror(self.on_disk(), self._mirrors)
        return opened

    def _make_temporary(self) -> str:
        folder = tempfile.mkdtemp(prefix="convert-leveldb-")
        weakref.finalize(self, _remove, folder, os.getpid())
        return folder


def _is_needed(file: Path) -> bool:
    return file.suffix in (".ldb", ".sst", ".log") or file.name.startswith(("CURRENT", "MANIFEST-"))


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
