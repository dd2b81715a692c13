"""The lock on an output in object storage: an object that its holder keeps writing anew.

Each write is conditional, so of two runs only one gets it. It lapses once its holder falls silent,
and a holder that wakes up again learns that before it changes anything.
"""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from convert.errors import BusyError, ConvertError, log
from convert.output.layout import LOCK, busy
from convert.storage.s3 import ConflictError, Head, Prefix

_SHORTEST, _LONGEST = 2, 30  # A lease's term, in seconds.
_RENEWALS = 6  # In each term.
_MOST_CONFLICTS = 6
_POLL_SECONDS = 0.25


class Lease:
    """It lasts about as long as its holder would wait for the storage."""

    def __init__(
        self, place: Prefix, shown: str, retry_seconds: float, shared: bool = False
    ) -> None:
        """Those that are `shared` belong to runs that work side by side, and take turns at it."""
        self.holder, self.shared = uuid.uuid4().hex, shared
        self.dead_holder = ""
        """One for which there is no need to wait."""
        self._place, self._shown = place, shown
        self._seconds = round(min(max(retry_seconds, _SHORTEST), _LONGEST))
        self._quotes = ""
        """What to strip from an ETag. Ceph gives it in quotes, and matches it only without."""
        self._keeper: _Keeper | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_keeper": None}

    @property
    def is_held(self) -> bool:
        return self._keeper is not None

    def acquire(self) -> None:
        seen = set()
        for _ in range(_MOST_CONFLICTS):
            if self._is_ours(found := self._place.head(LOCK)):
                self._keeper = self._keeper or _Keeper(self.renew, self._seconds / _RENEWALS)
                return
            seen.add(found and found.etag)
            self._write(self._await_lapse(found) if found and self._is_live(found) else found)
        raise busy(self._shown) if len(seen) > 1 else self._refused()

    def acquire_unless(self, is_needless: Callable[[], bool]) -> None:
        """It waits for as long as another shared one lives, and not for a whole run."""
        while not self.is_held:
            if (found := self._place.head(LOCK)) and self._is_whole_runs(found):
                found = self._await_lapse(found)
            if is_needless():
                return
            if found and self._is_live(found) and "shared" in found.metadata:
                time.sleep(_POLL_SECONDS)
                continue
            with contextlib.suppress(BusyError):
                self.acquire()

    def is_another_runs(self) -> bool:
        """Whether a run has it that works alone, and is not this one."""
        found = self._place.head(LOCK)
        return found is not None and self._is_whole_runs(found)

    def lost(self) -> ConvertError:
        return ConvertError(f"another run has taken {self._shown} over.")

    def renew(self) -> None:
        """Raises ConvertError if another run has it now."""
        with self._keeper.renewing if self._keeper else contextlib.nullcontext():
            for _ in range(_MOST_CONFLICTS):
                if not self._is_ours(found := self._place.head(LOCK)):
                    raise self.lost()
                if self._write(found):
                    return
        raise self._refused()

    def check(self) -> None:
        """Like `renew`, but it writes the lock only if that is about to lapse.

        It asks the server, since this machine's clocks may have stood still while it slept.
        """
        found = self._place.head(LOCK)
        if not found or not self._is_ours(found) or found.age > self._seconds / 2:
            self.renew()

    def release(self) -> None:
        if not self._keeper:
            return
        self._keeper.stop()
        self._keeper = None
        with contextlib.suppress(ConvertError):  # Then it lapses.
            self.check()
            self._place.delete([LOCK])

    def _is_live(self, found: Head) -> bool:
        return found.metadata.get("holder") != self.dead_holder and _seconds_left(found) > 0

    def _is_whole_runs(self, found: Head) -> bool:
        return self._is_live(found) and not self._is_ours(found) and "shared" not in found.metadata

    def _await_lapse(self, found: Head) -> Head | None:
        left = _seconds_left(found)
        log.info(f"Waiting up to {left:.0f} s to see if another run still writes {self._shown}.")
        end = time.monotonic() + left
        while time.monotonic() < end:
            time.sleep(_POLL_SECONDS)
            if (now := self._place.head(LOCK)) is None:
                return None
            if now.etag != found.etag:
                raise busy(self._shown)
        return found

    def _is_ours(self, found: Head | None) -> bool:
        return found is not None and found.metadata.get("holder") == self.holder

    def _write(self, found: Head | None) -> bool:
        metadata = {"holder": self.holder, "seconds": str(self._seconds)}
        metadata |= {"shared": "yes"} if self.shared else {}
        only_if = {"IfMatch": found.etag.strip(self._quotes)} if found else {"IfNoneMatch": "*"}
        try:
            self._place.write(LOCK, uuid.uuid4().hex.encode(), metadata, **only_if)
        except ConflictError:
            self._quotes = '"' if found and not self._quotes else ""
            return False
        return True

    def _refused(self) -> ConvertError:
        return ConvertError(
            f"the store refuses each conditional write of {self._place.show(LOCK)}, which the lock "
            "needs. Write to a disk, and upload the dataset."
        )


class _Keeper:
    """The thread that renews a lease."""

    def __init__(self, renew: Callable[[], None], interval: float) -> None:
        self.renewing, self._stop = threading.Lock(), threading.Event()
        self._thread = threading.Thread(None, self._run, "lease", (renew, interval), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self, renew: Callable[[], None], interval: float) -> None:
        while not self._stop.wait(interval):
            with contextlib.suppress(ConvertError):  # The next upload reports it.
                renew()


def _seconds_left(found: Head) -> float:
    """The server tells times in whole seconds."""
    seconds = found.metadata.get("seconds", "")
    return (int(seconds) if seconds.isdigit() else _LONGEST) - max(0, found.age - 1)
