"""Putting finished shards together as a dataset. Every step can be done again after a crash."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from convert import text
from convert.columns import BoxColumn
from convert.entries import Entries
from convert.errors import ConvertError, DamageError, ignoring_damage, log
from convert.fields import Mask, Schema
from convert.formats import manifest
from convert.formats.base import Format
from convert.formats.caffe import datum
from convert.formats.manifest import Manifest
from convert.labels.lists.skipped import HEADER
from convert.options import flag
from convert.output import attempts, checkpoint
from convert.output.publisher import Publisher
from convert.output.workspace import Workspace
from convert.plan import Shard
from convert.report import dataset_warnings
from convert.run import dropped, index
from convert.run.identity import without_local_paths
from convert.run.machine import Task
from convert.run.resolve import Conversion
from convert.run.tally import Finished, Tally, with_nulls
from convert.stats import DROPPED_BY, RecordStats, mask_kind


def finish(task: Task, workspace: Workspace) -> Manifest:
    tally, entries, record = Tally(), task.shards[0].entries, workspace.record()
    for done in (shards := list(finished_shards(task))):
        workspace.publisher.add(task.settings.format, *done)
        tally.shards.append(done.entry)
        tally.count(done)
    _check_written(tally.stats)
    dataset_warnings.after_run(entries.origin, tally.total())
    files = left_out_files(tally, task.shards)
    content = describe(tally, task.conversion, record)
    if not record.get("defaults_of"):
        files[manifest.INDEX] = index.encode(content, index.of_shards(shards, list(tally.stats)))
    return commit(content, files, tally, task.conversion, workspace.publisher)


def finished_shards(task: Task) -> Iterator[Finished]:
    for shard in task.shards:
        folder = attempts.current(task.home(shard))
        if not (saved := checkpoint.load(folder)).finished:
            raise DamageError(f"{text.show(folder / checkpoint.NAME)} has gone.")
        task.check(shard, saved, folder)
        yield Finished(shard, saved, folder)


def left_out_files(tally: Tally, plan: Sequence[Shard]) -> dict[str, Iterable[bytes]]:
    if not tally.total().dropped:
        return {manifest.SKIPPED: [HEADER, *tally.left_out]}
    bad, unwanted = dropped.separate(tally.left_out, plan)
    return {manifest.SKIPPED: [HEADER, bad], manifest.DROPPED: [dropped.HEADER, unwanted]}


def describe(tally: Tally, conversion: Conversion, record: dict[str, Any]) -> Manifest:
    """`record` is the run's job.json."""
    (settings, entries, _), total = conversion, tally.total()
    schema = _as_stored(settings.schema, total)
    content = tally.as_manifest(settings.format.info.name, schema, with_nulls(entries))
    return replace(
        content,
        boxes=dataset_warnings.box_counts(total) if isinstance(entries.label, BoxColumn) else None,
        chosen=record.get("chosen"),
        guessed=record.get("guessed"),
        settings=without_local_paths(record["settings"]),
        defaults_of=record.get("defaults_of"),
        source=record["list"],
        device=record["device"],
        began_on=record.get("began_on"),
    )


def commit(
    content: Manifest,
    files: dict[str, Iterable[bytes]],
    tally: Tally,
    conversion: Conversion,
    out: Publisher,
) -> Manifest:
    """With the mean, and the files for the format's consumer."""
    settings, entries, _ = conversion
    if (first := next(iter(tally.stats.values()))).sums is not None:
        content.channel_mean, content.channel_std = first.channel_statistics()
        files[manifest.MEAN] = [datum.mean_blob(first.sums / first.written)]
    files |= consumers_files(settings.format, entries, content, out)
    out.commit(content, files, settings.options["mean"])
    return content


def consumers_files(
    kind: Format, entries: Entries, content: Manifest, out: Publisher
) -> dict[str, list[bytes]]:
    """What the user wrote in the card of the dataset that this one replaces, stays."""
    files = kind.side_files(entries, content, Path() if out.bucket else out.dataset)
    if not kind.info.holds_pixels:
        from convert.formats import card  # YAML is slow to import.

        with ignoring_damage(OSError):
            if card.NAME in files and card.NAME in out.published.side_files:
                earlier = (out.dataset / card.NAME).read_bytes()
                files[card.NAME] = card.with_users_text(files[card.NAME], earlier)
    return {name: [data] for name, data in files.items()}


def _as_stored(schema: Schema, total: RecordStats) -> Schema:
    """With the depth of the masks, which only the records could tell."""
    stored = Schema(schema)
    for name, field in schema.items():
        for bits, channels in product((8, 16), (1, 3, 4)):
            if (
                isinstance(field, Mask)
                and total.counts[mask_kind(name, bits, channels)] == total.written
            ):
                stored[name] = replace(field, bits=bits, channels=channels)
    return stored


def _check_written(by_split: dict[str | None, RecordStats]) -> None:
    """Only the first split must have records."""
    for number, (name, stats) in enumerate(by_split.items()):
        if stats.written:
            continue
        options, of_split = stats.counted(DROPPED_BY), f" of the split {name}" if name else ""
        if stats.dropped and not options:
            raise ConvertError(
                f"the split {name} would be empty, since a later split has a copy of each of its "
                "images. Remove the copies from the source, or try another --seed."
            )
        images = text.count(stats.done, "image") + of_split
        outcome = f"pass {' and '.join(map(flag, options))}" if options else "could be converted"
        if number == 0:
            raise ConvertError(f"none of the {images} {outcome}.")
        log.warning(f"none of the {images} {outcome}, so it is empty.")
