"""Publishing in object storage, where the manifest commits the shards.

Replacing a dataset takes many requests, and OUT is no dataset in between. So the staged one first
gets its manifest, and stays whole until OUT is. The next run completes an interrupted swap first.
A dataset that grows keeps its shards in place, and its old manifest until the new one replaces it.
"""

import contextlib
import json

from convert.dataset.checks import check_present
from convert.errors import DamageError, TakenError, log
from convert.formats import manifest
from convert.output.bucket import Bucket, delete_in_turn, foreign
from convert.output.layout import REPLACED
from convert.output.overwrite import OwnFiles, spare_name, warn_of_renaming
from convert.storage.remote_path import RemotePath
from convert.storage.s3 import ConflictError
from convert.system.threads import in_parallel


def publish(bucket: Bucket, content: bytes, staying: set[str]) -> None:
    """Make the uploaded shards appear as OUT. `content` is their manifest, and `staying` the old
    dataset's objects that belong to it as they are."""
    if bucket.is_staged:
        _begin(bucket, content, staying)
        _complete(bucket)
    else:
        _write_manifest(bucket, content)


def is_published(bucket: Bucket) -> bool:
    return bool(bucket.made(bucket.target, [manifest.NAME]))


def is_under_way(bucket: Bucket) -> bool:
    """Whether a swap has taken the old dataset's manifest, and not yet written the new."""
    return bucket.partial.head(REPLACED) is not None and bucket.target.head(manifest.NAME) is None


def recover(bucket: Bucket) -> None:
    if "grows" not in bucket.mark:
        staged = RemotePath(bucket.staged.url)
        if not (bucket.is_staged and is_under_way(bucket) and manifest.is_ours(staged)):
            return
        try:
            check_present(staged)
        except DamageError:  # --resume converts what it has lost.
            return
    elif not bucket.partial.head(REPLACED):
        return
    log.info(f"Completing the interrupted swap at {bucket.shown}.")
    _complete(bucket)


def _begin(bucket: Bucket, content: bytes, staying: set[str]) -> None:
    """REPLACED gets the objects that belong to either dataset. The user's are set aside."""
    target = bucket.target
    bucket.staged.write(manifest.NAME, content, bucket.mark)
    present, new = dict(target.objects()), dict(bucket.staged.objects())
    if replaced := manifest.read(RemotePath(target.url)):
        old = set(filter(OwnFiles.listed_in(replaced).__contains__, present))
    else:
        old = _swapped_names(bucket)
    for name in sorted(present.keys() & new.keys() - old):
        spare = spare_name(name, present.__contains__)
        target.copy(spare, target, present[name].size, name)
        warn_of_renaming(target.show(name), spare)
    bucket.partial.write(REPLACED, json.dumps(sorted({*old, *new} - staying)).encode())


def _complete(bucket: Bucket) -> None:
    target, staged = bucket.target, bucket.staged
    if (content := staged.read(manifest.NAME)) is None:
        raise DamageError(f"{staged.show(manifest.NAME)} is missing.")
    new = {name: own for name, own in staged.objects() if name != manifest.NAME}
    if not (grows := "grows" in bucket.mark):
        target.delete([manifest.NAME])
    in_parallel(lambda name: target.copy(name, staged, new[name].size), new)
    if grows:
        target.write(manifest.NAME, content, bucket.mark)
    present = {name for name, _ in target.objects()}
    delete_in_turn(target, present & _swapped_names(bucket) - new.keys() - {manifest.NAME})
    if not grows:
        _write_manifest(bucket, content)


def _swapped_names(bucket: Bucket) -> set[str]:
    """The names in REPLACED. If that is damaged, no object is deleted."""
    with contextlib.suppress(ValueError, TypeError):
        return set(json.loads(bucket.partial.read(REPLACED) or b"[]"))
    return set()


def _write_manifest(bucket: Bucket, content: bytes) -> None:
    try:
        bucket.target.write(manifest.NAME, content, bucket.mark, IfNoneMatch="*")
    except ConflictError:
        if not is_published(bucket):  # It may be our own, whose answer was lost.
            raise TakenError(foreign(bucket.target.show(manifest.NAME))) from None
