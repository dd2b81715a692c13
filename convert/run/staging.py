"""OUT.partial, where a run works. OUT itself appears whole, by one rename, or not at all."""

import contextlib
import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from convert import disk, text
from convert.errors import ConvertError
from convert.formats import caffe, manifest
from convert.job import PathLike
from convert.run import attempts

VERSION = 1
_LOCK, _RECORD = "convert.lock", "job.json"


class Staging:
    """Holds the output's lock. On leaving, it goes unless it holds a record of unfinished work."""

    def __init__(self, out: PathLike, shared: bool = False) -> None:
        """Runs that each convert one shard hold the lock `shared`."""
        self._shared = shared
        self.shown = text.show(out)
        self.out = Path(os.path.realpath(out))
        if os.path.ismount(self.out) or Path.cwd().is_relative_to(self.out):
            raise ConvertError(
                f"{self.shown} is a mount point or holds the current folder, so the output cannot "
                "take its place. Name a new folder inside it."
            )
        self.folder = self.out.with_name(self.out.name + ".partial")
        self.draft = self.folder / "out"
        """What will become OUT."""
        self.shards = self.folder / "work"

    def __enter__(self) -> Self:
        with disk.writing(self.folder):
            if (
                self.folder.exists()
                and not (self.folder / _LOCK).exists()
                and _is_taken(self.folder)
            ):
                raise ConvertError(f"{text.show(self.folder)} is in the way, and is not ours.")
            disk.make_folder(self.folder)
            lock = disk.try_lock(self.folder / _LOCK, self._shared)
            if lock is None or not os.fstat(lock).st_nlink:
                raise ConvertError(f"another run is writing {self.shown}. Wait for it, or stop it.")
        self._lock = lock
        return self

    def __exit__(self, *_: object) -> None:
        try:
            # Under a shared lock, another run may be just about to begin.
            if leaving := not self.is_unfinished() and (not self._shared or self.has_output()):
                self.clear()
                (self.folder / _LOCK).unlink(missing_ok=True)
        finally:
            os.close(self._lock)
        if leaving:
            with contextlib.suppress(OSError):  # The next run has already moved in.
                self.folder.rmdir()

    @contextlib.contextmanager
    def turn(self, name: str, wait: bool) -> Iterator[bool]:
        """Among runs that share the lock, whether this one alone may now do the thing named."""
        if not self._shared:
            yield True
            return
        while (lock := disk.try_lock(self.folder / f"{name}.lock")) is None and wait:
            time.sleep(0.1)
        try:
            yield lock is not None
        finally:
            if lock is not None:
                os.close(lock)

    def has_output(self) -> bool:
        return self.out.exists() and _is_taken(self.out)

    def check_replaceable(self, overwrite: bool, inputs: Iterable[PathLike]) -> None:
        if not self.has_output():
            return
        if not overwrite:
            raise ConvertError(f"{self.shown} already exists. Add --overwrite to replace it.")
        for source in inputs:
            if Path(os.path.realpath(source)).is_relative_to(self.out):
                raise ConvertError(
                    f"replacing {self.shown} would delete the input {text.show(source)}. "
                    "Choose another output."
                )
        if whole := self._dataset_around():
            raise ConvertError(
                f"{self.shown} is a part of the dataset {text.show(whole)}, which replacing it "
                "would damage. Choose another output."
            )
        if not (caffe.is_store(self.out) or manifest.read(self.out)):
            raise ConvertError(
                f"{self.shown} is not a dataset, so --overwrite will not delete it. "
                "Remove it yourself, or choose another output."
            )

    def _dataset_around(self) -> Path | None:
        """The dataset of which OUT is a split, a shard, or the store of labels."""
        part = self.out
        if part.name == caffe.LABELS and caffe.is_store(part.parent):
            return part.parent
        if (part / manifest.NAME).exists():
            return None
        located = manifest.locate(part)
        return located[0] if located else None

    def is_unfinished(self) -> bool:
        return (self.folder / _RECORD).exists() and self.draft.exists()

    def record(self) -> dict[str, Any]:
        path = self.folder / _RECORD
        try:
            content: dict[str, Any] = json.loads(path.read_bytes())
        except ValueError as error:
            raise ConvertError(
                f"{text.show(path)} is damaged ({error}). Use --overwrite."
            ) from None
        manifest.check_version(path, content, VERSION)
        return content

    def begin(self, record: dict[str, Any] | None) -> None:
        """Start afresh. Only with a record can the work be resumed."""
        with disk.writing(self.folder):
            self.clear()
            disk.make_folder(self.draft)
            disk.make_folder(self.shards)
            if record is not None:
                content = json.dumps({"format_version": VERSION, **record}, indent=1)
                disk.replace(self.folder / _RECORD, content.encode())

    def work(self, shard: int) -> Path:
        return attempts.current(attempts.home(self.shards, shard))

    def scratch(self, chosen: PathLike | None) -> Path:
        """A folder for this output alone, so that runs may share the one that was chosen."""
        if chosen is None:
            return self.folder / "scratch"
        own = hashlib.sha256(os.fsencode(self.out)).hexdigest()[:16]
        return Path(chosen).absolute() / f"convert-{own}"

    def drafted(self, path: PathLike) -> Path:
        """Where to write a file now so that it ends up at `path`, which may lie inside OUT."""
        real = Path(os.path.realpath(path))
        return self.draft / real.relative_to(self.out) if real.is_relative_to(self.out) else real

    def publish(self) -> None:
        if self.has_output():
            self.out.rename(self.folder / "replaced")
        self.draft.rename(self.out)
        disk.sync(self.out.parent)

    def clear(self) -> None:
        (self.folder / _RECORD).unlink(missing_ok=True)
        for path in self.folder.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name != _LOCK and not (
                self._shared and path.suffix == ".lock" and not self.has_output()
            ):
                path.unlink()


def _is_taken(path: Path) -> bool:
    return not path.is_dir() or any(path.iterdir())
