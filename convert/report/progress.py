"""A bar on a terminal, and a plain line now and then in a log."""

import contextlib
import sys
import time
from collections import deque
from typing import Any, Self

from convert import text
from convert.errors import log

_LINE_SECONDS = 10
_RATE_SECONDS = 30


class Progress:
    """Of one phase. It shows nothing unless `shown`."""

    def __init__(self, total: int, done: int, shown: bool, phase: str = "") -> None:
        self._total, self._shown, self._phase = max(total, 1), shown and bool(sys.stderr), phase
        self._recent = deque([(time.monotonic(), done, 0)])
        self._next_line = time.monotonic() + _LINE_SECONDS / 5
        self._bar: Any = None
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self._shown and sys.stderr.isatty():
            from tqdm import tqdm
            from tqdm.contrib.logging import logging_redirect_tqdm

            layout = "{percentage:3.0f}% |{bar}| {desc}"
            bar = tqdm(total=self._total, bar_format=layout, dynamic_ncols=True, leave=False)
            self._bar = self._stack.enter_context(bar)
            self._stack.enter_context(logging_redirect_tqdm([log]))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def update(self, done: int, skipped: int, bytes_read: int, limit: str | None = None) -> None:
        now = time.monotonic()
        if not self._shown or now - self._recent[-1][0] < 0.1:
            return
        self._recent.append((now, done, bytes_read))
        while len(self._recent) > 2 and now - self._recent[1][0] > _RATE_SECONDS:
            self._recent.popleft()
        then, done_then, bytes_then = self._recent[0]
        rate = (done - done_then) / (now - then)
        parts = [
            f"{self._phase} {done:,}/{self._total:,}".lstrip(),
            f"{rate:,.0f} images/s",
            f"{(bytes_read - bytes_then) / (now - then) / 1e6:,.1f} MB/s",
            f"{text.duration(max(0, self._total - done) / rate)} left" if rate > 0 else "",
            f"{skipped:,} skipped" if skipped else "",
            f"limit: {limit}" if limit else "",
        ]
        line = ", ".join(filter(None, parts))
        if self._bar is not None:
            self._bar.n = done
            self._bar.set_description_str(line)
        elif now >= self._next_line:
            self._next_line = now + _LINE_SECONDS
            with contextlib.suppress(OSError):  # A closed or full log must not end the run.
                print(f"{done / self._total:4.0%} {line}", file=sys.stderr, flush=True)
