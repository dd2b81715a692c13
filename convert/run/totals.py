"""The running totals of all shards, and the one place that decides whether a run may go on."""

import logging
import threading

from convert import text
from convert.entries import Row
from convert.errors import ConvertError
from convert.job import Job
from convert.picture import shape_text
from convert.run.tally import Tally
from convert.stats import Meter

_SKIPS_SHOWN = 10
log = logging.getLogger("convert")


class Totals:
    def __init__(self, job: Job, origin: str) -> None:
        self._job, self._origin = job, origin
        self._lock = threading.Lock()
        self._shown = 0
        self.tally, self.meter = Tally(), Meter()
        self.saved: dict[int, int] = {}
        """For each shard, the images that its last checkpoint covers."""
        self.in_buckets = 0

    def restored(self, shard: int, tally: Tally) -> None:
        self.admit(tally, [])
        self.saved[shard] = tally.written + tally.skipped

    def admit(self, tally: Tally, skips: list[tuple[Row, str]]) -> None:
        """Count a batch before it is written, or raise if the run must stop instead."""
        with self._lock:
            self._check_skips(skips)
            self._check_shapes(tally)
            self.tally.add(tally, pixels=False)
            for row, reason in skips[: max(0, _SKIPS_SHOWN - self._shown)]:
                log.warning(f"{self.where(row)} is skipped: {reason}.")
            self._shown += len(skips)

    def measured(self, meter: Meter) -> None:
        with self._lock:
            self.meter.add(meter)

    def snapshot(self) -> tuple[Tally, Meter]:
        tally, meter = Tally(), Meter()
        with self._lock:
            tally.add(self.tally)
            meter.add(self.meter)
        return tally, meter

    def where(self, row: Row) -> str:
        return f"{self._origin}:{row.line}: {text.show(row.name)}"

    def _check_skips(self, skips: list[tuple[Row, str]]) -> None:
        if skips and self._job.on_error == "stop":
            row, reason = skips[0]
            raise ConvertError(f"{self.where(row)}: {reason}. Repair it, or drop --on-error stop.")
        limit = self._job.max_skipped
        if limit is not None and (excess := self.tally.skipped + len(skips) - limit) > 0:
            last = ""
            if excess <= len(skips):
                last = f" The one too many is {self.where(skips[-excess][0])}: {skips[-excess][1]}."
            raise ConvertError(f"more images are bad than --max-skipped {limit} allows.{last}")

    def _check_shapes(self, tally: Tally) -> None:
        job = self._job
        needs = {"--check-size": job.check_size, "--mean": job.mean is not None}
        needs["NNTrainer"] = job.to == "nntrainer"
        if not (strict := next((name for name, applies in needs.items() if applies), None)):
            return
        shapes = self.tally.shapes | {
            s: e for s, e in tally.shapes.items() if s not in self.tally.shapes
        }
        if len(shapes) > 1:
            (first, example), (odd, culprit), *_ = shapes.items()
            raise ConvertError(
                f"{culprit} has the shape {shape_text(odd)}, but {example} has "
                f"{shape_text(first)}, and {strict} needs one shape for all. Add --resize."
            )
