"""Whether a shard's files still hold what its checkpoint says."""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

import xxhash

from convert import text
from convert.commands.verify import check_store
from convert.dataset.find import Store, explain
from convert.errors import DamageError
from convert.formats import manifest, stores
from convert.formats.caffe import writer
from convert.job import Job
from convert.output import checkpoint
from convert.output.checkpoint import Checkpoint
from convert.plan import Shard
from convert.system import disk

STORE = "store"
_LONG_READ = 1 << 30
log = logging.getLogger("convert")


def check(job: Job, shard: Shard, saved: Checkpoint, folder: Path, draft: Path) -> None:
    """Raises DamageError. All is read, but for complete stores whose files look untouched."""
    with _as_damage(folder / manifest.SKIPPED):
        with open(folder / manifest.SKIPPED, "rb") as file:
            listed = file.read(saved.skipped_bytes)
        changed = saved.skipped_checksum not in (None, xxhash.xxh3_64_hexdigest(listed))
        if changed or len(listed) < saved.skipped_bytes:
            raise ValueError("it has changed")
    with _as_damage(folder / STORE):
        if not saved.done <= len(shard) or (saved.finished and saved.done < len(shard)):
            raise ValueError(f"its checkpoint counts {saved.done:,} of {len(shard):,} images")
        if not saved.finished:
            _announce(shard, saved)
            return stores.check_unfinished(job, shard, folder / STORE, saved.writer or {})
    # Once one store has moved into the draft, this one may be on its way too.
    place = collect(shard, saved, folder, draft) if any(draft.iterdir()) else folder / STORE
    if touched := not saved.files or stamps(place, list(saved.files)) != saved.files:
        _announce(shard, saved)
    described = saved.finished | {"written": saved.stats.written}
    labels = place / writer.LABELS if "labels_checksum" in described else None
    check_store(job.to, Store(place / saved.finished.get("file", ""), labels, described), touched)
    if touched:
        saved.files = stamps(place, own_files(place, saved))
        checkpoint.save(folder, saved)


def collect(shard: Shard, saved: Checkpoint, folder: Path, draft: Path) -> Path:
    """Move a complete store to its place in the draft, or finish moving it."""
    source, target = folder / STORE, draft / shard.path
    names = own_files(source, saved)
    if saved.files and "file" not in (saved.finished or {}):
        for stale in set(own_files(target, saved)) - set(saved.files):
            (target / stale).unlink()  # An earlier try's tables would spoil a LevelDB.
    for name in names:
        disk.make_folder((target / name).parent)
        (source / name).rename(target / name)
    for parent in {(target / name).parent for name in names}:
        disk.sync(parent)
    return target


def own_files(place: Path, saved: Checkpoint) -> list[str]:
    """A store is one file, or else all that its folder holds."""
    only = (saved.finished or {}).get("file")
    found = [place / only] if only else sorted(place.rglob("*"))
    return [str(path.relative_to(place)) for path in found if path.is_file()]


def stamps(place: Path, names: list[str]) -> dict[str, list[int]]:
    found = {name: (place / name).stat() for name in names if (place / name).is_file()}
    return {name: [status.st_size, status.st_mtime_ns] for name, status in found.items()}


def discard(folder: Path) -> None:
    (folder / checkpoint.NAME).unlink(missing_ok=True)
    shutil.rmtree(folder / STORE, ignore_errors=True)


def _announce(shard: Shard, saved: Checkpoint) -> None:
    if (size := saved.stats.record_bytes) > _LONG_READ:
        log.info(f"Checking the {text.size(size)} that shard {shard.index} holds so far.")


@contextlib.contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        raise DamageError(f"{text.show(path)} is damaged: {explain(error)}.") from None
    except (LookupError, TypeError):
        raise DamageError(f"the checkpoint of {text.show(path)} does not describe it.") from None
