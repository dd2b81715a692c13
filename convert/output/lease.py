"""The lock on an output in object storage: an object that its holder keeps writing anew.

Each write is conditional, so of two runs only one gets it. It lapses once its holder falls silent,
and a holder that wakes up again learns that before it changes anything.
"""

import contextlib
import threading
import time
import uuid

from convert.errors import ConvertError, log
from convert.output.workspace import LOCK, busy
from convert.storage.s3 import ConflictError, Head, Prefix

_SHORTEST, _LONGEST = 2, 30  # A lease's term, in seconds.
_RENEWALS = 6  # In each term.
_MOST_CONFLICTS = 6


class Lease:
    """It lasts about as long as its holder would wait for the storage."""

    def __init__(self, place: Prefix, shown: str, retry_seconds: float) -> None:
        self.holder = uuid.uuid4().hex
        self._place, self._shown = place, shown
        self._seconds = round(min(max(retry_seconds, _SHORTEST), _LONGEST))
        self._quotes = ""
        """What to strip from an ETag. Ceph gives it in quotes, and matches it only without."""
        self._renewing, self._stop = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, daemon=True)

    def acquire(self, dead_holder: str) -> None:
        """There is no need to wait for a holder that is known to be dead."""
        for _ in range(_MOST_CONFLICTS):
            if self._is_ours(found := self._place.head(LOCK)):
                return self._thread.start()
            if found and found.metadata.get("holder") != dead_holder:
                found = self._await_lapse(found)
            self._write(found)
        raise self._refused()

    def renew(self) -> None:
        """Raises ConvertError if another run has it now."""
        with self._renewing:
            for _ in range(_MOST_CONFLICTS):
                if not self._is_ours(found := self._place.head(LOCK)):
                    raise ConvertError(f"another run has taken {self._shown} over.")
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
        self._stop.set()
        self._thread.join()
        with contextlib.suppress(ConvertError):  # Then it lapses.
            self.check()
            self._place.delete([LOCK])

    def _await_lapse(self, found: Head) -> Head | None:
        seconds = found.metadata.get("seconds", "")
        # The server tells times in whole seconds.
        left = (int(seconds) if seconds.isdigit() else _LONGEST) - max(0, found.age - 1)
        if left > 0:
            log.info(
                f"Waiting up to {left:.0f} s to see if another run still writes {self._shown}."
            )
        end = time.monotonic() + left
        while time.monotonic() < end:
            time.sleep(0.25)
            if (now := self._place.head(LOCK)) is None:
                return None
            if now.etag != found.etag:
                raise busy(self._shown)
        return found

    def _is_ours(self, found: Head | None) -> bool:
        return found is not None and found.metadata.get("holder") == self.holder

    def _write(self, found: Head | None) -> bool:
        metadata = {"holder": self.holder, "seconds": str(self._seconds)}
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

    def _keep_renewing(self) -> None:
        while not self._stop.wait(self._seconds / _RENEWALS):
            with contextlib.suppress(ConvertError):  # The next upload reports it.
                self.renew()
