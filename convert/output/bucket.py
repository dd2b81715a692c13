"""OUT and OUT.partial in object storage, as one conversion's work sees them from any machine.

Objects cannot be renamed, so shards go straight to OUT. Where that holds a dataset, they wait in
OUT.partial/out. A shard counts as uploaded once its checkpoint, which names its objects, is in
OUT.partial/work.
"""

import contextlib
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from posixpath import normpath

from convert import text
from convert.errors import ConvertError, DamageError, TakenError, UsageError, log
from convert.formats import manifest
from convert.formats.base import Format
from convert.output import attempts, checkpoint, lease
from convert.output.checkpoint import STORE, Checkpoint
from convert.output.layout import DRAFT, RECORD, SEEN, SHARDS
from convert.output.shard import HASHES
from convert.paths import PathLike
from convert.plan import Shard
from convert.storage.s3 import ConflictError, Head, Prefix
from convert.storage.url import Listed
from convert.system import disk
from convert.system.threads import in_parallel

_MOST_CONFLICTS = 3
_TRIED_BYTES = 64 << 20
_SHARD_STATE = (manifest.SKIPPED, HASHES, checkpoint.NAME)


class Bucket:
    """It is pickled for the nodes of a cluster, where it goes without its lease."""

    def __init__(self, out: PathLike, retry_seconds: float, shared: bool = False) -> None:
        """Runs that each convert one shard are `shared`."""
        url = str(out).rstrip("/")
        parts = url.removeprefix("s3://").split("/")
        if len(parts) < 2 or {"", ".", ".."} & set(parts) or text.without_secrets(url) != url:
            raise UsageError(
                f"OUT is {text.show(out)}. Name a folder in a bucket, such as s3://bucket/train."
            )
        self.shown = text.show(url)
        self._unfenced = Prefix(f"{url}.partial", retry_seconds)
        self.lease = lease.Lease(self._unfenced, self.shown, retry_seconds, shared)
        self.target = Prefix(url, retry_seconds, self._fence)
        self.partial = Prefix(f"{url}.partial", retry_seconds, self._fence)
        self.staged, self.checkpoints = self.partial / DRAFT, self.partial / SHARDS
        self.mark: dict[str, str] = {}
        """The metadata of each object that this work makes. Empty until it has begun."""

    @property
    def is_staged(self) -> bool:
        """Whether the shards wait in OUT.partial, because OUT holds a dataset that they replace."""
        return self.mark.get("staged") == "yes"

    @property
    def draft(self) -> Prefix:
        return self.staged if self.is_staged else self.target

    def made(self, place: Prefix, names: Iterable[str]) -> set[str]:
        """Those of these objects that this work has made."""
        names = list(names) if self.mark else []
        heads = zip(names, in_parallel(place.head, names), strict=True)
        return {name for name, head in heads if self._is_own(head)}

    def upload(self, kind: Format, shard: Shard, saved: Checkpoint, folder: Path) -> None:
        """Move a finished shard here from its working folder. `saved` then names its objects."""
        if saved.uploaded is not None:
            return
        store = folder / STORE
        extra = kind.shard_files(shard, store, saved.finished)
        etags = {name: self.put(name, [data], folder) for name, data in extra.items()}
        for own in saved.own_files(store):
            name = normpath(f"{shard.path}/{own}")
            etags[name] = self._put_file(name, store / own)
        saved.uploaded = etags
        checkpoint.save(folder, saved)
        for name in _SHARD_STATE:
            if (folder / name).exists() and (content := (folder / name).read_bytes()):
                self.checkpoints.write(f"{folder.parent.name}/{name}", content)
        shutil.rmtree(store)

    def put(self, name: str, pieces: Iterable[bytes], scratch: Path) -> str:
        """A file of the new dataset. Returns its ETag."""
        with tempfile.NamedTemporaryFile(dir=scratch, prefix=".", suffix=".draft") as file:
            file.writelines(pieces)
            file.flush()
            return self._put_file(name, Path(file.name))

    def recover(self, homes: Iterable[Path]) -> None:
        """Give these working folders the checkpoints of the shards that are uploaded and sound."""
        present, uploaded = dict(self.draft.objects()), dict(self.checkpoints.objects())

        def recover(home: Path) -> str | None:
            if f"{home.name}/{checkpoint.NAME}" not in uploaded:
                if checkpoint.load(attempts.current(home)).uploaded:
                    shutil.rmtree(home)
                return None
            try:
                fault = self.changed(self.fetch(home).uploaded or {}, present)
            except DamageError:
                fault = f"{self.checkpoints.show(f'{home.name}/{checkpoint.NAME}')} is damaged."
            if fault:
                shutil.rmtree(home)
            return fault

        for fault in filter(None, in_parallel(recover, homes)):
            log.warning(f"{fault} That shard is converted again.")

    def fetch(self, home: Path) -> Checkpoint:
        """An uploaded shard's, which takes the place of all else in its working folder."""
        shutil.rmtree(home, ignore_errors=True)
        (folder := attempts.current(home)).mkdir(parents=True)
        for name in _SHARD_STATE:
            (folder / name).write_bytes(self.checkpoints.read(f"{home.name}/{name}") or b"")
        return checkpoint.load(folder)

    def changed(self, etags: Mapping[str, str], present: Mapping[str, Listed]) -> str | None:
        """What has become of the first of these objects that is not as it was uploaded."""
        for name, etag in etags.items():
            if name not in present:
                return f"{self.draft.show(name)} is missing."
            if present[name].version != etag.strip('"'):
                return f"{self.draft.show(name)} has changed since it was uploaded."
        return None

    def upload_rate(self, scratch: Path, shard_bytes: int, writers: int) -> float:
        """In bytes a second, from objects like the shards, which it uploads and deletes again."""
        place, names = self._unfenced, [f"{SEEN}{uuid.uuid4().hex}" for _ in range(writers)]
        size = max(1, min(shard_bytes, _TRIED_BYTES // writers))
        (file := scratch / names[0]).write_bytes(os.urandom(size))
        try:
            place.head(names[0])  # So that making the connection is not timed.
            started = time.monotonic()
            in_parallel(lambda name: place.upload(name, file, {}, replace=False), names)
            return size * writers / (time.monotonic() - started)
        finally:
            with contextlib.suppress(ConvertError):  # The next run clears them.
                place.delete(names)

    def _put_file(self, name: str, file: Path) -> str:
        """It replaces no object but one of this work. Returns the ETag."""
        draft = self.draft
        for _ in range(_MOST_CONFLICTS):
            if (found := draft.head(name)) and not self._is_own(found):
                raise TakenError(foreign(draft.show(name)))
            with contextlib.suppress(ConflictError), disk.busy:
                return draft.upload(name, file, self.mark, replace=found is not None)
        raise ConvertError(f"the store refuses each conditional write of {draft.show(name)}.")

    def _is_own(self, head: Head | None) -> bool:
        return head is not None and head.metadata.get("run") == self.mark["run"]

    def _fence(self) -> None:
        """Without the lease, the work must still be this one, and no other whole run at it."""
        if self.lease.is_held:
            self.lease.check()
        elif self.lease.is_another_runs() or not self._is_own(self.partial.head(RECORD)):
            raise self.lease.lost()


def delete_in_turn(place: Prefix, names: Iterable[str]) -> None:
    """One at a time, so that a run that is suspended has no others waiting to be sent.

    They would reach the server after its lease had lapsed, and delete another run's objects.
    """
    for name in sorted(names):
        place.delete([name])


def foreign(shown: str) -> str:
    return (
        f"{shown} is in the way, and this conversion did not write it. Move it away, and run the "
        "same command with --resume."
    )
