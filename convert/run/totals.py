"""The running totals of all shards, and the one place that decides whether a run may go on."""

import threading

from convert import text
from convert.entries import Entries, Row, place
from convert.errors import ConvertError, log
from convert.metrics import Metrics, Status
from convert.picture import shape_text
from convert.run.resolve import Settings
from convert.run.skips import SkipRule
from convert.stats import RecordStats

_SKIPS_SHOWN = 10


class RunTotals:
    """Shared by the writers' threads."""

    def __init__(self, settings: Settings, entries: Entries, rule: SkipRule | None = None) -> None:
        """Without a `rule`, any number of images may be skipped."""
        self._origin, self._unit = entries.origin, entries.unit
        self._stops, self._rule = settings.runtime.on_error == "stop", rule
        needs = {
            "--check-size": settings.runtime.check_size,
            "--mean": settings.schema.policy.for_mean,
            settings.format.info.title: settings.format.needs_one_shape,
        }
        self._needs_one_shape = next((name for name, applies in needs.items() if applies), None)
        self._lock, self._shown = threading.Lock(), 0
        self.status = Status()
        self.stats = self.status.stats
        self.saved: dict[int, int] = {}
        """For each shard, the images that its last checkpoint covers."""
        self.in_buckets = 0

    def admit(self, stats: RecordStats, skips: list[tuple[Row, str]]) -> None:
        """Count a batch before it is written, or raise if the run must stop instead."""
        with self._lock:
            self._check_skips(stats, skips)
            self._check_shapes(stats)
            self.stats.add(stats, pixels=False)
            for row, reason in skips[: max(0, _SKIPS_SHOWN - self._shown)]:
                log.warning(f"{self.where(row)} is skipped: {reason}.")
            self._shown += len(skips)

    def measured(self, metrics: Metrics) -> None:
        with self._lock:
            self.status.metrics.add(metrics)

    def snapshot(self) -> Status:
        copy = Status()
        with self._lock:
            copy.add(self.status)
        return copy

    def where(self, row: Row) -> str:
        return f"{place(self._origin, self._unit, row.line)}: {text.show(row.name)}"

    def _check_skips(self, stats: RecordStats, skips: list[tuple[Row, str]]) -> None:
        if skips and self._stops:
            row, reason = skips[0]
            raise ConvertError(f"{self.where(row)}: {reason}. Repair it, or drop --on-error stop.")
        if self._rule and stats.skipped:
            self._rule.check(self.stats, stats)

    def _check_shapes(self, stats: RecordStats) -> None:
        if not self._needs_one_shape:
            return
        shapes = self.stats.shapes | {
            s: e for s, e in stats.shapes.items() if s not in self.stats.shapes
        }
        if len(shapes) > 1:
            (first, example), (odd, culprit), *_ = shapes.items()
            raise ConvertError(
                f"{culprit} has the shape {shape_text(odd)}, but {example} has "
                f"{shape_text(first)}, and {self._needs_one_shape} needs one shape for all. "
                "Add --resize."
            )
