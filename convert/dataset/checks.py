"""Whether stores hold what the manifest says.

NumPy and OpenCV are not imported, as that would take as long as checking a gigabyte.
"""

from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name

from convert import text
from convert.catalog import FormatInfo
from convert.dataset.find import describe_fault, find
from convert.errors import DamageError
from convert.formats.checksum import CheckTask, Expected, Sum, to_text
from convert.formats.manifest import Store


def expectations(store: Store) -> Iterator[Expected]:
    if shard := store.shard:
        yield Expected(store.path, shard.checksum, shard.written, shard.file_bytes)
    else:
        yield Expected(store.path, None)
    if store.labels:
        yield Expected(store.labels, shard.labels_checksum if shard else None, store.written)


def check_tasks(kind: FormatInfo, expected: Expected, workers: int) -> list[CheckTask]:
    found: list[CheckTask] = resolve_name(kind.checker)(expected, workers)
    return found


def mismatch(expected: Expected, sums: list[Sum]) -> str | None:
    if expected.records not in (None, records := sum(found.records for found in sums)):
        return f"it holds {records:,} of {expected.records:,} records"
    if expected.checksum not in (None, total := to_text(sum(found.checksum for found in sums))):
        return f"its checksum is {total}, but the manifest has {expected.checksum}"
    return None


def check_store(kind: FormatInfo, store: Store, read_all: bool) -> None:
    """Raises DamageError, in this process. Without `read_all`, it checks sizes and counts."""
    for expected in expectations(store):
        try:
            tasks = check_tasks(kind, expected, 1)
            fault = read_all and mismatch(expected, [read(lambda: None) for read in tasks])
        except (ValueError, FileNotFoundError) as error:
            fault = describe_fault(error)
        if fault:
            raise DamageError(f"{text.show(expected.path)} is damaged: {fault}.")


def check_present(dataset: Path) -> None:
    """Raises DamageError if a file that its manifest names is gone or has the wrong size."""
    if not (content := (info := find(dataset)).manifest):
        raise DamageError(f"the manifest of {text.show(dataset)} has gone.")
    for store, shard in zip(info.stores, content.shards, strict=True):
        # LevelDB's files change with use, so a total that is too small is the only sign of a loss.
        is_small = info.of_store(store).size() < (shard.record_bytes or 0)
        check_store(info.format, store, read_all=is_small)
    for name in content.index_files or ():
        if not (info.folder / name).exists():
            raise DamageError(f"{text.show(info.folder / name)} is missing.")
