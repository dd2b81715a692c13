"""Watching a run: its progress line, its early warnings, and the figures for its report."""

import time
from collections import deque
from dataclasses import fields, replace
from itertools import pairwise
from typing import Any

from convert import text
from convert.errors import log
from convert.metrics import Metrics, Status
from convert.report import dataset_warnings, verdict
from convert.report.progress import Progress
from convert.report.result import Result
from convert.report.verdict import Load, RunSetup

_RECENT_SECONDS = 10
_MOST_POINTS = 500
_RESULT_FIELDS = {field.name for field in fields(Result)}


class Monitor:
    """Turns the run's status, which comes several times a second, into progress and figures."""

    def __init__(self, setup: RunSetup, images: int, resumed: int, shown: bool) -> None:
        self._setup = setup
        self._images, self._resumed, self._shown = images, resumed, shown
        self._shapes = dataset_warnings.ShapeWatch(setup.format, setup.policy)
        self._started = time.monotonic()
        self._recent = deque([(self._started, Metrics())])
        self._status = Status()
        self._phase, self._progress = "", Progress(images, resumed, False)
        self._points = [(0.0, resumed, 0)]
        """For the throughput chart: seconds since the start, images done, and bytes read."""
        self._spacing = 0.5
        self._last = self._points[0]

    def close(self) -> None:
        self._progress.__exit__()

    def update(self, status: Status) -> None:
        now, stats, metrics = time.monotonic(), status.stats, status.metrics
        counts, done = metrics.counts, stats.done
        self._status, self._last = status, (now - self._started, done, counts.bytes_read)
        self._shapes.check(stats.shapes)
        if self._last[0] - self._points[-1][0] >= self._spacing:
            self._points.append(self._last)
        if len(self._points) > _MOST_POINTS:
            self._points, self._spacing = self._points[::2], 2 * self._spacing
        reading = status.to_sweep > 0 and done == self._resumed
        if self._phase == "reading" and not reading:  # The next phase has another bottleneck.
            self._recent = deque([(now, metrics)])
        self._recent.append((now, metrics))
        while now - self._recent[1][0] > _RECENT_SECONDS:
            self._recent.popleft()
        recent = metrics.since(self._recent[0][1])
        limit = Load(replace(status, metrics=recent), self._setup).bottleneck()
        if reading:
            progress = self._show("reading", status.to_sweep, 0)
            progress.update(counts.swept, 0, counts.bytes_read, limit)
        else:
            progress = self._show("converting", self._images, self._resumed)
            progress.update(done, stats.skipped, counts.bytes_decoded, limit)

    def figures(self) -> dict[str, Any]:
        counts = self._status.metrics.counts
        if fell_back := counts.dali_fell_back:
            log.warning(
                f"DALI decoded {text.count(fell_back, 'image')} on the CPU instead of the GPU. It "
                "does that when GPU memory is short, or nvJPEG does not load. See convert doctor."
            )
        if self._points[-1] != self._last:
            self._points.append(self._last)
        throughput = [
            {
                "seconds": round(end, 2),
                "images_per_second": round(max(0, done - before) / (end - start), 1),
                "read_bytes_per_second": round(max(0, read - read_before) / (end - start)),
            }
            for (start, before, read_before), (end, done, read) in pairwise(self._points)
        ]
        return {
            "workers": self._status.workers,
            **{name: count for name, count in vars(counts).items() if name in _RESULT_FIELDS},
            "read_order": self._setup.read_order,
            "throughput": throughput,
            **verdict.figures(Load(self._status, self._setup)),
        }

    def _show(self, phase: str, total: int, done: int) -> Progress:
        if phase != self._phase:
            self._progress.__exit__()
            title = phase if self._setup.read_order != "list" else ""
            self._phase = phase
            self._progress = Progress(total, done, self._shown, title).__enter__()
        return self._progress
