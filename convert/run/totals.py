"""The running totals of all shards, and the rules by which they stop a run."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from convert import text
from convert.entries import Entries, Row, place
from convert.errors import ConvertError, log
from convert.metrics import Metrics, Status
from convert.picture import shape_text
from convert.plan import Shard
from convert.run.resolve import Settings
from convert.stats import RecordStats
from convert.workers.pool import RecordBatch

_USUAL_PERCENT, _FEW = 5, 10
_SKIPS_SHOWN = 10
_ROWS_AT_ONCE = 1 << 16
# Names among a shard's counts and examples, which checkpoints store.
_ANY, _OF_SPLIT, _OF_CLASS = "skipped", "skipped of split {}", "skipped of class {}"
_TO_ACCEPT = "To convert the rest without them, add --max-skipped 100%, or a lower limit."


class TooManySkipsError(ConvertError):
    """A run that resumes after this tries the skipped images again."""


class SkipRule:
    """How many images a whole job may skip. A part of it that skips more is enough to stop."""

    def __init__(self, max_skipped: int | str | None, shards: Sequence[Shard]) -> None:
        self._images, self._given = sum(map(len, shards)), max_skipped
        sizes = Counter[str | None]()
        for shard in shards:
            sizes[shard.split] += len(shard)
        self._groups = {
            _OF_SPLIT.format(name): (size, f" of the split {name}" if name else "")
            for name, size in sizes.items()
        }
        """What must keep an image, with its size and its words in a message."""
        self._first_split = _OF_SPLIT.format(shards[0].split)
        if max_skipped is None:
            self._most = max(_FEW, self._images * _USUAL_PERCENT // 100)
            self._groups |= dict(_large_classes(shards[0].entries))
            return
        self._most = _allowed(max_skipped, self._images)
        self._groups = {self._first_split: self._groups[self._first_split]}

    def for_more(self, images: int, skipped_before: int) -> Self:
        """For new images among so many in all. Those skipped before are tried again with them, and
        may be all that a split or a class gets."""
        if self._given is None:
            self._most += skipped_before
        else:
            self._most = _allowed(self._given, images)
        self._groups = {}
        return self

    def check_listed(self, shards: Sequence[Shard]) -> None:
        """Before any work, by the skips that the source itself shows."""
        entries, stats = shards[0].entries, RecordStats()
        if not (faults := entries.faults):
            return
        for shard in shards:
            faulty = shard.order[faults.codes[shard.order] > 0]
            for start in range(0, len(faulty), _ROWS_AT_ONCE):
                rows = entries.rows(faulty[start : start + _ROWS_AT_ONCE], 0)
                _count_losses(stats, shard, [(row, row.fault) for row in rows])
        commonest = np.bincount(faults.codes)[1:].argmax() + 1
        first = int((faults.codes == commonest).argmax())
        stats.examples[_ANY] = f"{entries.describe(first)}: {faults.reasons[commonest]}"
        self.check(RecordStats(), stats)

    def check(self, before: RecordStats, more: RecordStats) -> None:
        """Raises TooManySkipsError unless `more` may be added to what was counted `before`."""
        for name in sorted(more.counts.keys() & self._groups.keys()):
            size, words = self._groups[name]
            if before.counts[name] + more.counts[name] >= size:
                raise TooManySkipsError(
                    f"none of the {text.count(size, 'image')}{words} could be converted."
                    + _example(more, name)
                    + ("" if name == self._first_split else f" {_TO_ACCEPT}")
                )
        if (skipped := before.skipped + max(more.skipped, more.counts[_ANY])) <= self._most:
            return
        limit = f"{_USUAL_PERCENT}%" if self._given is None else f"--max-skipped {self._given}"
        raise TooManySkipsError(
            f"at least {skipped:,} of the {text.count(self._images, 'image')} cannot be converted, "
            f"which is over {limit}.{_example(more, _ANY)} {_TO_ACCEPT}"
        )


class RunTotals:
    """Shared by the writers' threads."""

    def __init__(self, settings: Settings, entries: Entries, rule: SkipRule | None = None) -> None:
        """Without a `rule`, any number of images may be skipped."""
        self._entries, self._rule = entries, rule
        self._stops = settings.runtime.on_error == "stop"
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
                log.warning(f"{_where(self._entries, row)} is skipped: {reason}.")
            self._shown += len(skips)

    def measured(self, metrics: Metrics) -> None:
        with self._lock:
            self.status.metrics.add(metrics)

    def snapshot(self) -> Status:
        copy = Status()
        with self._lock:
            copy.add(self.status)
        return copy

    def _check_skips(self, stats: RecordStats, skips: list[tuple[Row, str]]) -> None:
        if skips and self._stops:
            row, reason = skips[0]
            where = _where(self._entries, row)
            raise ConvertError(f"{where}: {reason}. Repair it, or drop --on-error stop.")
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


def stats_of(batch: RecordBatch, shard: Shard) -> RecordStats:
    shapes, entries = batch.outcome.shapes, shard.entries
    stats = replace(
        batch.outcome.stats,
        written=len(batch.rows),
        record_bytes=sum(map(len, batch.values)),
        skipped_labels=shard.count_classes(row for row, _ in batch.skips),
        dropped_labels=shard.count_classes(row for row, _ in batch.drops),
        shapes={s: _where(entries, batch.rows[shapes.index(s)]) for s in dict.fromkeys(shapes)},
    )
    _count_losses(stats, shard, batch.skips)
    return stats


def _count_losses(stats: RecordStats, shard: Shard, skips: Sequence[tuple[Row, str]]) -> None:
    """Count the skips by split and class, in a way that adds up across shards and machines."""
    entries = shard.entries
    for row, reason in skips:
        classes = entries.label.field.classes_of(row.values[0]) if entries.label else ()
        for name in (_ANY, _OF_SPLIT.format(shard.split), *map(_OF_CLASS.format, classes)):
            stats.counts[name] += 1
            if name not in stats.examples:
                stats.examples[name] = f"{_where(entries, row)}: {reason}"


def _allowed(max_skipped: int | str, images: int) -> int:
    if isinstance(max_skipped, str):
        return int(images * float(max_skipped[:-1]) / 100)
    return max_skipped


def _where(entries: Entries, row: Row) -> str:
    return f"{place(entries.origin, entries.unit, row.line)}: {text.show(row.name)}"


def _example(stats: RecordStats, name: str) -> str:
    return f" One is {stats.examples[name]}. Repair them." if name in stats.examples else ""


def _large_classes(entries: Entries) -> Iterator[tuple[str, tuple[int, str]]]:
    names = dict(enumerate(entries.classes))
    for label, size in entries.label.class_sizes().items() if entries.label else ():
        if size > _FEW and label >= 0:
            name = text.show(names.get(label, str(label)))
            yield _OF_CLASS.format(label), (size, f" of the class {name}")
