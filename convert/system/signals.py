"""The signals that stop a run. They reach the whole process group, but are the parent's alone."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_FORCE_QUIT_SECONDS = 3
_RETRY_SECONDS = 0.01
_GRACE_SECONDS = 15
stopping = False
"""Whether a signal has come, after which no failed request is tried again."""


class _Interrupted(BaseException):
    """Not a KeyboardInterrupt, which Click would swallow along with its notes."""


class Interrupts:
    """Turns the first signal into an exception in the main thread."""

    def __init__(self) -> None:
        self.caught: signal.Signals | None = None
        self._quiet_since: float | None = None

    def install(self) -> None:
        sys.unraisablehook = self._on_unraisable
        for number in STOPS:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                signal.signal(number, self._on_signal)

    def stop_raising(self) -> None:
        if self._quiet_since is None:
            self._quiet_since = time.monotonic()

    def _on_signal(self, number: int, _: object) -> None:
        if self._quiet_since is None:
            self.caught = signal.Signals(number)
            self.stop_raising()
            global stopping
            stopping = True
            signal.signal(signal.SIGALRM, self._give_up)
            signal.setitimer(signal.ITIMER_REAL, _GRACE_SECONDS)
            raise _Interrupted
        # A double Ctrl-C must not interrupt the checkpoint. A later one means that it is stuck.
        if time.monotonic() - self._quiet_since > _FORCE_QUIT_SECONDS:
            os._exit(128 + number)

    def _give_up(self, *_: object) -> None:
        """Something hangs, such as an upload. What is stored survives any kill."""
        assert self.caught
        said = (
            f"convert: stopped by {self.caught.name}, after waiting {_GRACE_SECONDS} s for work "
            "that had begun. To go on with a conversion, run the same command with --resume.\n"
        )
        with contextlib.suppress(OSError):
            os.write(2, said.encode())
        os._exit(128 + self.caught)

    def _on_unraisable(self, dropped: "sys.UnraisableHookArgs") -> None:
        """Python drops what is raised in a finalizer or in this hook, so try again after both."""
        if (number := self.caught) is None or dropped.exc_type is not _Interrupted:
            sys.__unraisablehook__(dropped)
            return
        self._quiet_since = None
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(number))
        signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """A process started in here never sees them. We see them afterwards."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
