"""A bar on a terminal, and a plain line now and then in a log."""

import contextlib
import sys
import time
from collections import deque
from functools import partial
from typing import Any, Self

from convert import text
from convert.errors import log

_LINE_SECONDS = 10
_RATE_SECONDS = 30
_BAR = "{desc}{percentage:3.0f}% |{bar}| {n:,}/{total:,}"


class Progress:
    """The progress of one phase. It is silent unless `shown`."""

    def __init__(self, total: int, done: int, shown: bool, phase: str = "") -> None:
        self._total, self._shown = max(total, 1), shown and bool(sys.stderr)
        self._phase = phase and f"{phase} "
        self._recent = deque([(time.monotonic(), done, 0)])
        self._next_line = time.monotonic() + _LINE_SECONDS / 5
        self._bar: Any = None
        self._figures: Any = None
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self._shown and sys.stderr.isatty():
            from tqdm import tqdm
            from tqdm.contrib.logging import logging_redirect_tqdm

            line = partial(tqdm, total=self._total, dynamic_ncols=True, leave=False)
            done = self._recent[0][1]
            self._bar = self._stack.enter_context(
                line(desc=self._phase, initial=done, bar_format=_BAR)
            )
            self._figures = self._stack.enter_context(line(bar_format="{desc}"))
            self._stack.enter_context(logging_redirect_tqdm([log.logger]))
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
        speed, left = (bytes_read - bytes_then) / (now - then), max(0, self._total - done)
        wanted = [  # The most important first, since a narrow terminal loses the last.
            f"{rate:,.0f} images/s",
            f"{text.duration(left / rate)} left" if rate > 0 else "",
            f"{skipped:,} skipped" if skipped else "",
            f"limit: {limit}" if limit else "",
            f"{speed / 1e6:,.1f} MB/s" if bytes_read else "",
        ]
        figures = list(filter(None, wanted))
        if self._bar is not None:
            self._bar.n = done
            self._bar.refresh()
            width = self._bar.format_dict["ncols"]
            while width and figures and len(", ".join(figures)) > width:
                figures.pop()
            self._figures.set_description_str(", ".join(figures))
        elif now >= self._next_line:
            self._next_line = now + _LINE_SECONDS
            place = f"{done / self._total:4.0%} {self._phase}{done:,}/{self._total:,}"
            with contextlib.suppress(OSError):  # A closed or full log must not end the run.
                print(", ".join([place, *figures]), file=sys.stderr, flush=True)
