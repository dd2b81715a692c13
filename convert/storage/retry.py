"""Trying a failed read again."""

import time


class Backoff:
    """Pauses between the tries of a failing read, growing longer, until its time is spent."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._give_up: float | None = None
        self._pause = 0.05

    def wait(self) -> bool:
        """False when it is time to give up."""
        self._give_up = self._give_up or time.monotonic() + self.seconds
        if time.monotonic() >= self._give_up:
            return False
        time.sleep(self._pause)
        self._pause = min(2 * self._pause, 1)
        return True
