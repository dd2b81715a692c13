"""Adding up what the shards of a dataset hold."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.columns import ClassColumn, VectorColumn, count_each
from convert.entries import Entries
from convert.errors import DamageError
from convert.fields import Mask, Schema
from convert.formats import manifest
from convert.formats.caffe import datum
from convert.formats.manifest import Manifest, ShardEntry, class_counts
from convert.output.checkpoint import Checkpoint
from convert.output.publisher import Publisher
from convert.output.shard import file_hashes, skipped_rows
from convert.plan import Shard
from convert.stats import (
    ENLARGED,
    IN_BUCKET,
    JOINED_CLASS,
    LEFT_CLASS,
    WITHOUT,
    RecordStats,
    mask_kind,
)


class Finished(NamedTuple):
    """A complete store in its working folder."""

    shard: Shard
    saved: Checkpoint
    folder: Path

    @property
    def entry(self) -> ShardEntry:
        shard, saved = self.shard, self.saved
        return ShardEntry.of(shard.path, shard.split, saved.stats, saved.finished or {})

    def file_hashes(self) -> NDArray[np.uint64]:
        return file_hashes(self.folder, self.saved)


class Tally:
    """What a dataset holds, split by split. The mean is the first split's."""

    def __init__(self) -> None:
        self.shards: list[ShardEntry] = []
        self.stats = defaultdict[str | None, RecordStats](RecordStats)
        self.labels = defaultdict[str | None, Counter[int]](Counter)
        self.left_out: list[bytes] = []
        """The rows of skipped.tsv and dropped.tsv."""

    @classmethod
    def of(cls, content: Manifest, out: Publisher) -> Self:
        """Of the records at OUT, without its shards, and without the images that it left out."""
        tally = cls()
        for split in list(content.splits or [None]):
            shards, is_first = content.by_folder().get(split or ".", []), not tally.stats
            tally.stats[split] = stats = _stats_of(content, shards, is_first)
            counts = (
                content.splits[split]["class_counts"]
                if content.splits and split
                else content.class_counts
            )
            tally.labels[split] = Counter({int(label): n for label, n in (counts or {}).items()})
            if is_first and content.channel_mean:
                try:
                    _add_mean(stats, content, (out.dataset / manifest.MEAN).read_bytes())
                except ValueError:
                    raise DamageError(f"the mean of {out.shown} is damaged.") from None
        return tally

    def count(self, done: Finished) -> None:
        (shard, saved, folder), label = done, done.shard.entries.label
        stats = self.stats[shard.split]
        stats.add(saved.stats, pixels=shard.split == next(iter(self.stats)))
        self.left_out.append(skipped_rows(folder, saved))
        if isinstance(label, ClassColumn | VectorColumn):
            self.labels[shard.split] += _as_labelled(label.main_classes[shard.order], saved.stats)

    def total(self) -> RecordStats:
        total = RecordStats()
        for stats in self.stats.values():
            total.add(stats, pixels=False)
        return total

    def as_manifest(self, to: str, schema: Schema, with_nulls: Iterable[str] = ()) -> Manifest:
        """Of what the records are, and not yet of how they were made."""
        labels = sum(self.labels.values(), Counter[int]())
        content = Manifest.of(to, schema, self.total(), labels, self.shards)
        content.with_nulls = sorted({*(content.with_nulls or ()), *with_nulls}) or None
        if None not in self.stats:
            content.splits = {
                str(name): {
                    "written": own.written,
                    "skipped": own.skipped,
                    "class_counts": class_counts(self.labels[name]),
                }
                | ({"dropped": own.dropped} if own.dropped else {})
                for name, own in self.stats.items()
            }
        return content


def with_nulls(entries: Entries) -> list[str]:
    """The columns that lack some values, and that no worker fills in."""
    columns = entries.columns.items()
    return [text.utf8(t) for t, own in columns if t not in entries.made and own.missing.any()]


def _as_labelled(listed: NDArray[np.int32], stats: RecordStats) -> Counter[int]:
    """A shard's records in each class."""
    left, joined = (
        Counter({int(label): count for label, count in stats.counted(kind).items()})
        for kind in (LEFT_CLASS, JOINED_CLASS)
    )
    return count_each(listed) + joined - left - stats.skipped_labels - stats.dropped_labels


def _stats_of(content: Manifest, shards: list[ShardEntry], is_first: bool) -> RecordStats:
    """The first split's have what the manifest knows only of the whole."""
    stats = RecordStats(sum(s.written for s in shards), sum(s.record_bytes or 0 for s in shards))
    if not is_first:
        return stats
    least, most = zip(*content.shape.values(), strict=True)
    stats.shapes = dict.fromkeys((least, most), "a stored record")
    stats.counts.update({f"boxes_{what}": count for what, count in (content.boxes or {}).items()})
    stats.counts.update(
        {IN_BUCKET + size: count for size, count in (content.buckets or {}).items()}
    )
    stats.counts.update(WITHOUT + title for title in content.with_nulls or ())
    stats.counts[ENLARGED] = content.enlarged or 0
    for title, field in content.schema.items():
        if isinstance(field, Mask):
            stats.counts[mask_kind(title, field.bits, field.channels)] = content.written
    return stats


def _add_mean(stats: RecordStats, content: Manifest, blob: bytes) -> None:
    """The sums from which the mean came, as closely as its 32 bits tell."""
    mean = datum.mean_of(blob, next(iter(stats.shapes))).astype(np.float64)
    stats.sums, count = (
        np.rint(mean * stats.written).astype(np.uint64),
        stats.written * mean[0].size,
    )
    moments = zip(content.channel_mean or (), content.channel_std or (), strict=True)
    stats.squares = [round((std**2 + own**2) * count) for own, std in moments]
