"""The local folder where a run works. Its publisher makes the result OUT."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from convert import text, validate
from convert.catalog import DEVICES
from convert.errors import ConvertError
from convert.output import layout, state
from convert.output.layout import DRAFT, HELD_OUT, LOCK, RECORD, SCRATCH, SHARDS
from convert.output.publisher import Publisher
from convert.paths import PathLike
from convert.system import disk
from convert.upgrade.run import upgrade_record

_RECORD_SHAPE = validate.fields(
    {
        "settings": validate.of_type(dict),
        "list": validate.fields({"images": validate.count, "checksum": validate.checksum}),
        "records_per_shard": validate.or_none(validate.positive),
        "device": validate.matching("|".join(DEVICES)),
        "overwrite": validate.or_none(validate.of_type(bool, int)),
        "scratch": validate.or_none(validate.name),
    },
    {
        "convert_version": validate.name,
        "classes": validate.list_of(validate.string),
        "chosen": validate.of_type(dict),
        "kept_splits": validate.string,
    },
)


class Workspace:
    """Holds the folder's lock. On exit the folder is deleted, unless it has work worth keeping."""

    def __init__(self, publisher: Publisher) -> None:
        self.publisher, self.folder, self.shown = publisher, publisher.folder, publisher.shown
        self.draft = self.folder / DRAFT
        """What will become OUT."""
        self.shards, self.hashes = self.folder / SHARDS, self.folder / HELD_OUT
        self._has_begun = False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as undo, disk.writing(self.folder):
            self._lock = self._take_lock()
            undo.push(self._leave)
            undo.enter_context(self.publisher.holding())
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *ending: Any) -> None:
        self._undo.__exit__(*ending)

    @contextlib.contextmanager
    def turn(self, made: Path) -> Iterator[None]:
        """For making a file of the folder. Runs that share the work wait, and then find it."""
        with self.alone(made.name, wait=True), self.publisher.turn(made):
            yield

    @contextlib.contextmanager
    def alone(self, name: str, wait: bool = False) -> Iterator[bool]:
        """Among runs that share the lock, whether this one alone may now do the thing named."""
        if not self.publisher.shares_folder:
            yield True
            return
        while (lock := disk.try_lock(self.folder / f"{name}.lock")) is None and wait:
            time.sleep(0.1)
        try:
            yield lock is not None
        finally:
            if lock is not None:
                os.close(lock)

    def is_unfinished(self) -> bool:
        return (self.folder / RECORD).exists() and not self.publisher.has_taken_draft()

    def record(self) -> dict[str, Any]:
        advice = "Start again with --overwrite in place of --resume."
        return upgrade_record(state.load(self.folder / RECORD, _RECORD_SHAPE, advice)[0])

    def begin(self, record: dict[str, Any] | None) -> None:
        """Start afresh. Only with a record can the work be resumed."""
        self._has_begun = True
        with disk.writing(self.folder):
            if record is not None:
                self.publisher.begin(record)
            self._clear_folder()
            disk.make_folder(self.draft)
            disk.make_folder(self.shards)
            if record is not None:
                state.save(self.folder / RECORD, record)

    def amend(self, record: dict[str, Any]) -> None:
        with disk.writing(self.folder):
            state.save(self.folder / RECORD, record)
        self.publisher.amend(record)

    def clear(self) -> None:
        self._clear_folder()
        self.publisher.clear()

    def scratch(self, chosen: PathLike | None) -> Path:
        """A folder for this output alone, so that runs may share the one that was chosen."""
        if chosen is None or self.publisher.bucket:  # Then the whole workspace lies there.
            return self.folder / SCRATCH
        return Path(chosen).absolute() / layout.scratch_name(os.fsencode(self.publisher.dataset))

    def _take_lock(self) -> int:
        has_no_lock = self.folder.exists() and not (self.folder / LOCK).exists()
        if has_no_lock and layout.is_taken(self.folder):
            raise ConvertError(f"{text.show(self.folder)} is in the way, and is not ours.")
        self.publisher.make_folder()
        if (lock := disk.try_lock(self.folder / LOCK, self.publisher.shares_folder)) is not None:
            if os.fstat(lock).st_nlink:
                return lock
            os.close(lock)  # Its holder has just deleted it, with the folder.
        raise layout.busy(self.shown)

    def _leave(self, _: object, error: BaseException | None, __: object) -> None:
        is_done = False
        try:
            is_finished = self.publisher.keeps_finished_draft()
            if not (self.is_unfinished() or is_finished or self._may_be_joined()):
                if self._has_begun or not error:
                    self._clear_folder()
                if os.listdir(self.folder) == [LOCK]:
                    (self.folder / LOCK).unlink()
                    is_done = True
        except OSError:
            pass  # The next run clears what is left, or has already moved in.
        finally:
            os.close(self._lock)
        if is_done:  # NFS and FUSE keep the deleted lock in the folder until it is closed.
            _remove_once_empty(self.folder)

    def _may_be_joined(self) -> bool:
        """Under a shared lock, another run may be just about to begin."""
        return self.publisher.shares_folder and not self.publisher.has_taken_draft()

    def _clear_folder(self) -> None:
        layout.clear(self.folder, keep_locks=self._may_be_joined())


def _remove_once_empty(folder: Path) -> None:
    """FUSE drops a file that was deleted while open only a moment after it is closed."""
    for _ in range(20):
        if not any(folder.glob(".fuse_hidden*")):
            break
        time.sleep(0.05)
    with contextlib.suppress(OSError):
        folder.rmdir()
