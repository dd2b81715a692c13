"""Finding damage: by the manifest's checksums, or by decoding every record."""

import errno
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from convert import formats, text
from convert.commands import parallel
from convert.commands.parallel import Beat, Failure
from convert.dataset import checks, named
from convert.dataset.find import DatasetInfo, describe_fault, unreadable
from convert.dataset.named import NamedDataset
from convert.errors import BadImageError, ConvertError, StorageError, UsageError, explained, require
from convert.fields import Mask
from convert.formats.checksum import CheckTask, Expected, Sum
from convert.paths import PathLike
from convert.report.progress import Progress
from convert.system import process, resources

if TYPE_CHECKING:
    from convert.dataset.records import Records

_MOST_LISTED = 10


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true if the dataset has no faults."""

    records: int
    faults: list[str]
    """A line for each fault, which begins with the path of its shard."""

    def __bool__(self) -> bool:
        return not self.faults


@explained()
def verify(path: PathLike, *, decode: bool = False, workers: int | None = None) -> Verification:
    """Check a dataset, a part of one, or a recipe's folder, on a disk or at a URL.

    Damage is a result. Raises ConvertError if there is no dataset, or it cannot be reached.
    """
    if workers is not None and not (isinstance(workers, int) and workers >= 1):
        raise UsageError(f"workers is {workers!r}. Give a whole number from 1.")
    work = partial(_verify_all, path, decode, workers or resources.usable_cores())
    return work() if process.may_fork() else process.call(work)


def _verify_all(path: PathLike, decode: bool, workers: int) -> Verification:
    found = [verify_one(one, decode, workers, show_progress=False) for one in named.datasets(path)]
    faults = [fault for one in found for fault in one.faults]
    return Verification(sum(one.records for one in found), faults + named.unfinished_splits(path))


def verify_one(
    dataset: NamedDataset, decode: bool, workers: int, show_progress: bool
) -> Verification:
    info = dataset.info
    if info.format.package:
        require(info.format.package, info.format.title, info.format.package, info.format.name)
    faults = []
    if info.manifest or info.format.mapped:  # Decoding alone does not check LMDB's tree.
        stores = [expected for store in info.stores for expected in checks.expectations(store)]
        faults = _check_checksums(info, stores + _index_files(info), workers, show_progress)
    if faults or (info.manifest and not decode):
        return Verification(sum(store.written or 0 for store in info.stores), faults)
    return _decode_all(info, workers, show_progress)


def _index_files(info: DatasetInfo) -> list[Expected]:
    folders = {store.path.parent for store in info.stores}
    checksums = (info.manifest and info.manifest.index_files) or {}
    return [
        Expected(info.folder / name, checksum)
        for name, checksum in checksums.items()
        if info.is_whole or (info.folder / name).parent in folders
    ]


def _check_checksums(
    info: DatasetInfo, wanted: list[Expected], workers: int, show_progress: bool
) -> list[str]:
    tasks, faults, sums = [], dict[Expected, str](), defaultdict[Expected, list[Sum]](list)
    for expected in wanted:
        try:
            pieces = checks.check_tasks(info.format, expected, -(-workers // len(wanted)))
            tasks += [(expected, piece) for piece in pieces]
        except (ValueError, OSError) as error:
            faults[expected] = describe_fault(error)
    total, done, size = sum(expected.records or 0 for expected in wanted), 0, 0
    with Progress(total, 0, show_progress and total > 0) as progress:
        for (expected, _), answer in parallel.run(_read_piece, tasks, workers):
            if isinstance(answer, Failure):
                faults.setdefault(expected, answer.cause)
            else:
                sums[expected].append(answer)
                progress.update(done := done + answer.records, 0, size := size + answer.size)
    found = ((s.path, faults.get(s) or checks.mismatch(s, sums[s])) for s in wanted)
    return [f"{text.show(path)}: {fault}." for path, fault in found if fault]


def _read_piece(task: tuple[Expected, CheckTask], beat: Beat) -> Sum | Failure:
    try:
        return task[1](beat)
    except StorageError:
        raise
    except (ValueError, OSError, ConvertError) as error:
        if getattr(error, "errno", None) == errno.ENOMEM:
            raise unreadable(task[0].path, error) from None
        place = f"cannot read {text.show(task[0].path)}: "  # The caller names it.
        return Failure(describe_fault(error).removeprefix(place))


def _check_files(records: "Records", index: int, library: str, must_be_upright: bool) -> None:
    """A record's masks and pairs."""
    from convert.decode import loaders

    content = records.info.manifest
    for title, file in records.files_of(index).items():
        values = records.decoded(index, title, file)
        if file and not isinstance(values, bytes):
            try:
                loaders.check(file, library, must_be_upright)
            except (ValueError, BadImageError) as error:
                raise records.fault(index, f"its {text.show(title)}: {error}") from None
        if content and isinstance(content.schema[title], Mask):
            shape = records.read(index, lambda reader, at: reader.image(at).shape())
            if values.shape[:2] != shape[1:]:
                raise records.fault(
                    index, f"its {text.show(title)} has another size than its image"
                )


def _decode_all(info: DatasetInfo, workers: int, show_progress: bool) -> Verification:
    from convert.dataset.records import Records
    from convert.decode import pixels  # noqa: F401  Before the fork, for all workers.

    # Another program's dataset may well hold photos with an orientation. Ours promise upright ones.
    strictness = formats.get(info.format.name).image_library, info.manifest is not None
    faults: list[str] = []
    tasks: list[tuple[Records, range]] = []
    current: list[Records] = []  # In a worker, the store that it has open.
    for store in info.stores:
        try:
            records = Records(info.of_store(store)).prepare()
        except StorageError:
            raise
        except ConvertError as error:
            faults.append(str(error))
            continue
        records.close()
        size = records.info.size()
        tasks += [(records, piece) for piece in resources.cut_work(len(records), 8 * size, workers)]

    def work(task: tuple[Records, range], beat: Beat) -> list[tuple[int, str]]:
        records, piece = task
        if current and current[0] is not records:  # Opening a LevelDB is too slow for each piece.
            current[0].close()
        current[:] = [records]
        found = []
        for index in piece:
            try:
                records.labels(index)
                records.read(index, lambda reader, at: reader.image(at).check(*strictness))
                _check_files(records, index, *strictness)
            except StorageError:
                raise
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
        faults += list(dict.fromkeys(line for _, line in sorted(found)[:_MOST_LISTED]))
        if len(found) > _MOST_LISTED:
            faults.append(f"{text.show(path)}: {len(found):,} records are damaged in all.")
    return Verification(total, faults)
