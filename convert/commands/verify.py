"""Finding damage: by the manifest's checksums, or by decoding every record.

Checksums need neither NumPy nor OpenCV, whose import would take as long as checking a gigabyte.
"""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from convert import text
from convert.commands import parallel
from convert.commands.parallel import Beat, Failure
from convert.dataset.find import DatasetInfo, Store, explain, unreadable
from convert.errors import ConvertError, DamageError
from convert.formats import checksum
from convert.formats.caffe.leveldb import LevelDbReader, library
from convert.formats.caffe.lmdb_tree import Leaf, Tree
from convert.report.progress import Progress

_MOST_NAMED = 10
_BATCH = 32


class Findings(NamedTuple):
    records: int
    faults: list[str]
    """A line for each, which begins with its shard."""


class _Sum(NamedTuple):
    records: int
    checksum: int
    size: int


Work = Callable[[Beat], _Sum]


@dataclass
class _Subject:
    """A store or a file, and what the manifest says of it."""

    path: Path
    checksum: str | None
    records: int | None = None
    size: int | None = None
    found: list[_Sum] = field(default_factory=list)
    fault: str | None = None


def verify_dataset(info: DatasetInfo, decode: bool, workers: int, show_progress: bool) -> Findings:
    if info.format == "leveldb":
        library()
    faults = []
    if info.manifest or info.format == "lmdb":  # Decoding alone would not search the tree.
        subjects = list(_subjects(info))
        _add_up(info, subjects, workers, show_progress)
        faults = [f"{text.show(s.path)}: {fault}." for s in subjects if (fault := _judge(s))]
    if faults or (info.manifest and not decode):
        return Findings(sum(store.written or 0 for store in info.stores), faults)
    return _decode_all(info, workers, show_progress)


def check_store(kind: str, store: Store, read_all: bool) -> None:
    """Raises DamageError, in this process. Unless told to read all, it goes by sizes and counts."""
    for subject in _subjects_of(store):
        try:
            works = _PLANS.get(kind, _plan_file)(subject, 1)
            subject.found = [work(lambda: None) for work in works] if read_all else []
            fault = read_all and _judge(subject)
        except (ValueError, FileNotFoundError) as error:
            fault = explain(error)
        if fault:
            raise DamageError(f"{text.show(subject.path)} is damaged: {fault}.")


def check_present(info: DatasetInfo) -> None:
    """Raises DamageError if a file of the dataset is gone or has the wrong size."""
    for store in info.stores:
        # LevelDB's files change with use, so only their total can raise a doubt.
        size = replace(info, stores=[store]).size()
        check_store(info.format, store, size < (store.shard or {}).get("record_bytes", 0))
    for name in (info.manifest or {}).get("index_files", ()):
        if not (info.folder / name).exists():
            raise DamageError(f"{text.show(info.folder / name)} is missing.")


def _subjects_of(store: Store) -> Iterator[_Subject]:
    shard = store.shard or {}
    yield _Subject(store.path, shard.get("checksum"), store.written, shard.get("file_bytes"))
    if store.labels:
        yield _Subject(store.labels, shard.get("labels_checksum"), store.written)


def _subjects(info: DatasetInfo) -> Iterator[_Subject]:
    for store in info.stores:
        yield from _subjects_of(store)
    frames = {store.path.parent for store in info.stores}
    for name, expected in (info.manifest or {}).get("index_files", {}).items():
        if info.is_whole or (info.folder / name).parent in frames:
            yield _Subject(info.folder / name, expected)


def _add_up(info: DatasetInfo, subjects: list[_Subject], workers: int, show_progress: bool) -> None:
    plan = _PLANS.get(info.format, _plan_file)
    tasks: list[tuple[_Subject, Work]] = []
    for subject in subjects:
        try:
            tasks += [(subject, work) for work in plan(subject, -(-workers // len(subjects)))]
        except (ValueError, OSError) as error:
            subject.fault = explain(error)

    def attempt(task: tuple[_Subject, Work], beat: Beat) -> _Sum | Failure:
        try:
            return task[1](beat)
        except (ValueError, OSError, ConvertError) as error:
            if getattr(error, "errno", None) == errno.ENOMEM:
                raise unreadable(task[0].path, error) from None
            return Failure(explain(error).removeprefix(f"cannot read {text.show(task[0].path)}: "))

    total, done, size = sum(subject.records or 0 for subject in subjects), 0, 0
    with Progress(total, 0, show_progress and total > 0) as progress:
        for (subject, _), answer in parallel.run(attempt, tasks, workers):
            if isinstance(answer, Failure):
                subject.fault = subject.fault or answer.cause
            else:
                subject.found.append(answer)
                done, size = done + answer.records, size + answer.size
                progress.update(done, 0, size)


def _judge(subject: _Subject) -> str | None:
    if subject.fault:
        return subject.fault
    if subject.records not in (None, records := sum(found.records for found in subject.found)):
        return f"it holds {records:,} of {subject.records:,} records"
    total = checksum.to_text(sum(found.checksum for found in subject.found))
    if subject.checksum not in (None, total):
        return f"its checksum is {total}, but the manifest has {subject.checksum}"
    return None


def _plan_lmdb(subject: _Subject, workers: int) -> list[Work]:
    tree = Tree(subject.path)
    if subject.records not in (None, len(tree)):
        raise ValueError(f"it holds {len(tree):,} of {subject.records:,} records")
    if subject.checksum and tree.root.map_size != tree.size:  # Readers reserve that much.
        raise ValueError("the map size in its header has changed")
    subject.records, leaves = len(tree), tree.leaves()

    def work(part: list[Leaf], beat: Beat) -> _Sum:
        try:
            items = chain.from_iterable(map(tree.items_of, part))
            return _sum_records(items, beat, hashed=subject.checksum is not None)
        finally:
            tree.release()

    pieces = parallel.cut(len(leaves), tree.size, workers)
    return [partial(work, leaves[piece.start : piece.stop]) for piece in pieces]


def _plan_leveldb(subject: _Subject, workers: int) -> list[Work]:
    (subject.path / "CURRENT").stat()
    reader = LevelDbReader(subject.path)

    def work(beat: Beat) -> _Sum:
        with contextlib.closing(reader):
            return _sum_records(reader.items(), beat, hashed=True)

    return [work]


def _plan_file(subject: _Subject, workers: int) -> list[Work]:
    size = os.stat(subject.path).st_size
    if subject.size is not None and size != subject.size:
        change = "is truncated" if size < subject.size else "has grown"
        raise ValueError(f"it {change}: it has {size:,} bytes in place of {subject.size:,}")
    blocks, records = -(-size // checksum.PIECE), subject.records or 0

    def work(piece: range, beat: Beat) -> _Sum:
        total = 0
        for at in range(piece.start * checksum.PIECE, piece.stop * checksum.PIECE, checksum.PIECE):
            total += checksum.of_file(subject.path, at, at + checksum.PIECE)
            beat()
        share = records * piece.stop // blocks - records * piece.start // blocks
        return _Sum(share, total, len(piece) * checksum.PIECE)

    return [partial(work, piece) for piece in parallel.cut(blocks, size, workers)]


_PLANS = {"lmdb": _plan_lmdb, "leveldb": _plan_leveldb}


def _sum_records(items: Iterator[tuple[bytes, memoryview]], beat: Beat, hashed: bool) -> _Sum:
    records = total = size = 0
    while batch := list(islice(items, _BATCH)):
        keys, values = zip(*batch, strict=True)
        total += checksum.of_records(keys, values) if hashed else 0
        records, size = records + len(keys), size + sum(map(len, values))
        beat()
    return _Sum(records, total, size)


def _decode_all(info: DatasetInfo, workers: int, show_progress: bool) -> Findings:
    from convert.dataset.records import Records
    from convert.decode import pixels  # noqa: F401  Once, for all the workers.

    def alone(store: Store) -> Records:
        return Records(DatasetInfo(info.path, info.folder, info.format, [store], info.manifest))

    faults: list[str] = []
    tasks: list[tuple[Records, range]] = []
    current: list[Records] = []
    for store in info.stores:
        try:
            records = alone(store).prepare()
        except ConvertError as error:
            faults.append(str(error))
            continue
        records.close()
        size = records.info.size()
        tasks += [(records, piece) for piece in parallel.cut(len(records), 8 * size, workers)]

    def work(task: tuple[Records, range], beat: Beat) -> list[tuple[int, str]]:
        records, piece = task
        if current and current[0] is not records:  # Opening a LevelDB is too dear for each piece.
            current[0].close()
        current[:] = [records]
        found = []
        for index in piece:
            try:
                records.labels(index)
                records.read(index, lambda part, at: part.image(at).check())
            except ConvertError as error:
                found.append((index, str(error)))
            beat()
        records.release()
        return found

    total, done, size = sum(len(piece) for _, piece in tasks), 0, info.size()
    bad: dict[Path, list[tuple[int, str]]] = {store.path: [] for store in info.stores}
    with Progress(total, 0, show_progress) as progress:
        for (records, piece), answer in parallel.run(work, tasks, workers):
            path = records.info.stores[0].path
            if isinstance(answer, Failure):
                where = f"{text.show(path)}: records {piece[0]:,} to {piece[-1]:,}"
                answer = [(piece[0], f"{where}: {answer.cause}.")]
            bad[path] += answer
            progress.update(done := done + len(piece), 0, size * done // total)
    for path, found in bad.items():
        faults += list(dict.fromkeys(line for _, line in sorted(found)[:_MOST_NAMED]))
        if len(found) > _MOST_NAMED:
            faults.append(f"{text.show(path)}: {len(found):,} records are damaged in all.")
    return Findings(total, faults)
