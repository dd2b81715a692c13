"""The running totals of all shards, and the one place that decides whether a run may go on."""

import logging
import threading

from convert import text
from convert.entries import Row
from convert.errors import ConvertError
from convert.job import Job
from convert.picture import shape_text
from convert.run.tally import RecordStats
from convert.stats import Metrics

_SKIPS_SHOWN = 10
log = logging.getLogger("convert")


class RunTotals:
    def __init__(self, job: Job, origin: str) -> None:
        self._job, self._origin = job, origin
        self._lock = threading.Lock()
        self._shown = 0
        self.stats, self.metrics = RecordStats(), Metrics()
        self.saved: dict[int, int] = {}
        """For each shard, the images that its last checkpoint covers."""
        self.in_buckets = 0

    def restored(self, shard: int, stats: RecordStats) -> None:
        self.admit(stats, [])
        self.saved[shard] = stats.written + stats.skipped

    def admit(self, stats: RecordStats, skips: list[tuple[Row, str]]) -> None:
        """Count a batch before it is written, or raise if the run must stop instead."""
        with self._lock:
            self._check_skips(skips)
            self._check_shapes(stats)
            self.stats.add(stats, pixels=False)
            for row, reason in skips[: max(0, _SKIPS_SHOWN - self._shown)]:
                log.warning(f"{self.where(row)} is skipped: {reason}.")
            self._shown += len(skips)

    def measured(self, metrics: Metrics) -> None:
        with self._lock:
            self.metrics.add(metrics)

    def snapshot(self) -> tuple[RecordStats, Metrics]:
        stats, metrics = RecordStats(), Metrics()
        with self._lock:
            stats.add(self.stats)
            metrics.add(self.metrics)
        return stats, metrics

    def where(self, row: Row) -> str:
        return f"{self._origin}:{row.line}: {text.show(row.name)}"

    def _check_skips(self, skips: list[tuple[Row, str]]) -> None:
        if skips and self._job.on_error == "stop":
            row, reason = skips[0]
            raise ConvertError(f"{self.where(row)}: {reason}. Repair it, or drop --on-error stop.")
        limit = self._job.max_skipped
        if limit is not None and (excess := self.stats.skipped + len(skips) - limit) > 0:
            last = ""
            if excess <= len(skips):
                last = f" The one too many is {self.where(skips[-excess][0])}: {skips[-excess][1]}."
            raise ConvertError(f"more images are bad than --max-skipped {limit} allows.{last}")

    def _check_shapes(self, stats: RecordStats) -> None:
        job = self._job
        needs = {"--check-size": job.check_size, "--mean": job.mean is not None}
        needs["NNTrainer"] = job.to == "nntrainer"
        if not (strict := next((name for name, applies in needs.items() if applies), None)):
            return
        shapes = self.stats.shapes | {
            s: e for s, e in stats.shapes.items() if s not in self.stats.shapes
        }
        if len(shapes) > 1:
            (first, example), (odd, culprit), *_ = shapes.items()
            raise ConvertError(
                f"{culprit} has the shape {shape_text(odd)}, but {example} has "
                f"{shape_text(first)}, and {strict} needs one shape for all. Add --resize."
            )
