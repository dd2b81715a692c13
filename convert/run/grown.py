"""The end of --append: one dataset of the old shards and the new."""

import contextlib
import posixpath
import shutil
from collections import Counter
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import cast

import numpy as np

from convert.columns import ClassColumn, LabelColumn, TagColumn, VectorColumn
from convert.dataset.checks import check_store
from convert.dataset.find import DatasetInfo, find
from convert.dataset.listing import list_records
from convert.dataset.records import Records
from convert.entries import Entries
from convert.formats import manifest
from convert.formats.base import State
from convert.formats.caffe.format import Caffe
from convert.formats.manifest import Manifest, ShardEntry, Store
from convert.labels.lists.skipped import format_rows
from convert.output import rewrite
from convert.output.checkpoint import STORE, Checkpoint
from convert.output.shard import DROP_MARK
from convert.output.workspace import Workspace
from convert.plan import Shard
from convert.report import dataset_warnings
from convert.run import finish, index
from convert.run.append import Growth, index_of, is_one_store
from convert.run.index import Rows
from convert.run.machine import Task
from convert.run.tally import Finished, Tally
from convert.stats import RecordStats
from convert.storage.remote_path import RemotePath


def finish_growth(
    growth: Growth, task: Task, tally: Tally, workspace: Workspace
) -> Manifest | None:
    """`tally` is of the old records. None if OUT would hold the same ones as it does."""
    out = workspace.publisher
    (conversion, difference, _, numbers), old = growth, out.published
    new, kind = list(finish.finished_shards(task)), task.settings.format
    growing = {done.shard.split for done in new if done.saved.stats.written}
    if not (growing or len(difference.changed)):
        return None
    fresh, rows = RecordStats(), _index_rows(growth, new)
    for split in difference.split_names:
        tally.stats.setdefault(split, RecordStats())
    for done in new:
        tally.count(done)
        fresh.add(done.saved.stats, pixels=False)
    dataset_warnings.after_run(conversion.entries.origin, fresh)
    _count_copies(growth, tally)
    _count_new_labels(growth, tally)

    new = [done for done in new if done.shard.split in growing]
    rewritten = _Rewriter(growth, workspace, new).shards()
    names, stores = dict[str, str](), set[str]()
    for split in list(tally.stats):
        before = [(at, shard) for at, shard in enumerate(old.shards) if shard.split == split]
        own = [done for done in new if done.shard.split == split]
        own = [] if before and is_one_store(before[0][1]) else own
        for number, (at, shard) in enumerate(before):
            if at in rewritten:
                out.add(kind, *rewritten[at])
                tally.shards.append(rewritten[at].entry)
                continue
            tally.shards.append(kind.renamed(replace(shard, skipped=0), number, len(before + own)))
            names |= zip(kind.files_of(shard), kind.files_of(tally.shards[-1]), strict=True)
            stores |= set() if shard.file else {shard.path}
        for done in own:
            out.add(kind, *done)
            tally.shards.append(done.entry)
    out.carry(lambda name: names.get(name, name if _store_of(name) in stores else None))

    files = finish.left_out_files(tally, [_whole(growth)])
    content = finish.describe(tally, conversion, workspace.record())
    content.next_numbers = numbers
    content.record_bytes = sum(shard.record_bytes or 0 for shard in tally.shards)
    files[manifest.INDEX] = index.encode(content, rows)
    return finish.commit(content, files, tally, conversion, out)


def _whole(growth: Growth) -> Shard:
    entries = growth.conversion.entries
    return Shard(0, "", 0, entries, np.arange(len(entries), dtype=np.uint32))


def _store_of(name: str) -> str:
    folder = posixpath.dirname(name)
    is_labels = posixpath.basename(folder) == manifest.LABEL_STORE
    return (posixpath.dirname(folder) if is_labels else folder) or "."


def _count_copies(growth: Growth, tally: Tally) -> None:
    entries, difference = growth.conversion.entries, growth.difference
    names, copies = difference.split_names, difference.copies
    rows = entries.rows(np.array(list(copies), np.uint32), 0)
    reasons = [f"{DROP_MARK}the split {names[home]} has the same file" for home in copies.values()]
    tally.left_out.append(format_rows(zip(rows, reasons, strict=True), entries.label_field))
    for at in copies:
        tally.stats[names[difference.splits[at]]].dropped_labels[entries.main_classes.item(at)] += 1


def _count_new_labels(growth: Growth, tally: Tally) -> None:
    label, difference = growth.conversion.entries.label, growth.difference
    for at in difference.changed.tolist() if isinstance(label, ClassColumn) else ():
        counts = tally.labels[difference.split_names[difference.splits[at]]]
        counts[growth.conversion.entries.main_classes.item(at)] += 1
        counts -= Counter([difference.stored["label"].item(difference.records[at])])


def _index_rows(growth: Growth, new: list[Finished]) -> list[Rows]:
    """In each split, the new records follow the old ones."""
    entries, difference = growth.conversion.entries, growth.difference
    stored, places = difference.stored.copy(), difference.records[difference.changed]
    changed = index.of_entries(entries, difference.changed)
    for name in ("keys", "label"):
        stored[name][places] = changed[name]
    rows = np.concatenate([stored, *index.of_shards(new, difference.split_names)])
    count = len(stored) + sum(done.saved.stats.written for done in new)
    copies = index.of_entries(entries, indices := np.array(list(difference.copies), np.uint32))
    copies["split"] = difference.splits[indices]
    return [rows[np.argsort(rows["split"][:count], kind="stable")], rows[count:], copies]


class _Rewriter:
    """Writes the old shards that cannot stay: for new labels, or to give a store more records."""

    def __init__(self, growth: Growth, workspace: Workspace, new: list[Finished]) -> None:
        self._growth, self._out = growth, workspace.publisher
        self._uploads = self._out.bucket and RemotePath(self._out.bucket.draft.url)
        self._old = self._out.published.shards
        self._kind, self._new = growth.conversion.settings.format, new
        self._starts = [0, *accumulate(shard.written for shard in self._old)]
        self._top = workspace.scratch(None) / "rewritten"

    def shards(self) -> dict[int, Finished]:
        """By their places among the old ones."""
        difference, done = self._growth.difference, {}
        changed = np.searchsorted(self._starts, difference.records[difference.changed], "right") - 1
        joined = {at for at, own in enumerate(self._old) if is_one_store(own) and self._more(own)}
        shutil.rmtree(self._top, ignore_errors=True)
        if not (places := sorted({*changed.tolist(), *joined})):
            return {}
        info = find(self._out.dataset)
        for at in places:
            store = info.stores[at]
            if at in changed:
                done[at] = self._relabelled(at, info.of_store(store))
                store = Store.of(done[at].folder / STORE, done[at].entry)
            if at in joined:
                done[at] = self._joined(at, store)
        return done

    def _more(self, shard: ShardEntry) -> list[Finished]:
        return [done for done in self._new if done.shard.split == shard.split]

    def _relabelled(self, at: int, info: DatasetInfo) -> Finished:
        """An image that has moved to another class folder also gets its new name."""
        (settings, source, _), difference = self._growth.conversion, self._growth.difference
        check_store(info.format, info.stores[0], read_all=True)
        with contextlib.closing(Records(info)) as records:
            entries = list_records(records).entries
            places = difference.records[difference.changed] - self._starts[at]
            is_here = (places >= 0) & (places < len(entries))
            changed = source.take(difference.changed[is_here])
            order = np.arange(len(entries), dtype=np.uint32)
            picked = order.copy()
            picked[places[is_here]] = len(entries) + np.arange(len(changed))
            names = b"".join(
                (entries.name(n) if n < len(entries) else changed.name(n - len(entries))) + b"\0"
                for n in picked.tolist()
            )
            assert entries.label
            assert changed.label
            entries = replace(
                entries.with_names(names), label=_joined(entries.label, changed.label).take(picked)
            )
            shard, folder = self._shard(at, entries), self._top / f"labels-{at}" / "0"
            stats, state = rewrite.copy_records(
                self._kind, settings.schema, shard, records, folder / STORE, keeps_numbers=True
            )
        return _finished(shard, stats, state, folder)

    def _joined(self, at: int, store: Store) -> Finished:
        assert store.shard
        (more,), folder = self._more(store.shard), self._top / f"joined-{at}" / "0"
        place = self._uploads / more.shard.path if self._uploads else more.folder / STORE
        stores = store, Store.of(place, more.entry)
        state = rewrite.join_stores(cast(Caffe, self._kind), stores, folder / STORE)
        stats = RecordStats(
            store.shard.written + more.saved.stats.written, store.shard.record_bytes or 0
        )
        stats.record_bytes += more.saved.stats.record_bytes
        return _finished(self._shard(at, more.shard.entries), stats, state, folder)

    def _shard(self, at: int, entries: Entries) -> Shard:
        old = self._old[at]
        own = [number for number, shard in enumerate(self._old) if shard.split == old.split]
        order, count = np.arange(len(entries), dtype=np.uint32), len(own) + len(self._more(old))
        first = self._starts[at] - self._starts[own[0]]
        return Shard(
            index_of(old, at), old.path, first, entries, order, old.split, own.index(at), count
        )


def _joined(first: LabelColumn, second: LabelColumn) -> LabelColumn:
    """The second has all the classes."""
    if isinstance(first, ClassColumn) and isinstance(second, ClassColumn):
        return replace(second, labels=np.concatenate([first.labels, second.labels]))
    assert isinstance(first, VectorColumn | TagColumn)
    assert isinstance(second, VectorColumn | TagColumn)
    rows = np.concatenate([first.rows, second.rows])
    if isinstance(second, VectorColumn):
        return VectorColumn(rows, second.field)
    owners, tags = rows.nonzero()
    return TagColumn.of(owners, tags, len(rows), second.field.length)


def _finished(shard: Shard, stats: RecordStats, state: State, folder: Path) -> Finished:
    saved = Checkpoint(stats, finished=state)
    saved.files = saved.stamps(folder / STORE)
    return Finished(shard, saved, folder)
