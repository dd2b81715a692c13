"""Putting a staged dataset in the place of an old one, in object storage.

It takes many requests, and OUT is no dataset in between. So the staged one first gets its manifest,
and stays whole until OUT is. If the swap is interrupted, the next run completes it before all else.
"""

import contextlib
import json
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from convert import text
from convert.dataset import remote
from convert.errors import ConvertError, DamageError, log
from convert.formats import manifest
from convert.formats.manifest import Manifest
from convert.output.destination import TakenError
from convert.output.replace import OwnFiles, spare_name, warn_of_renaming
from convert.output.workspace import REPLACED
from convert.storage.s3 import ConflictError, Prefix, in_parallel

Mark = Mapping[str, str]


class Swap:
    """While it lasts, REPLACED lists the objects in OUT that belong to either dataset."""

    def __init__(self, target: Prefix, partial: Prefix, staged: str) -> None:
        self._target, self._partial, self._staged = target, partial, partial / staged

    def has_begun(self) -> bool:
        return self._partial.head(REPLACED) is not None

    def begin(self, content: bytes, mark: Mark) -> None:
        """`content` is the staged dataset's manifest. An object of the user's is never replaced."""
        self._staged.write(manifest.NAME, content, mark)
        present, new = dict(self._target.objects()), dict(self._staged.objects())
        if replaced := read_manifest(self._target):
            old = set(filter(OwnFiles.listed_in(replaced).__contains__, present))
        else:
            old = self._listed()
        for name in sorted(present.keys() & new.keys() - old):
            spare = spare_name(name, present.__contains__)
            self._target.copy(spare, self._target, present[name].size, name)
            warn_of_renaming(self._target.show(name), spare)
        self._partial.write(REPLACED, json.dumps(sorted({*old, *new})).encode())

    def complete(self, mark: Mark) -> None:
        content, new = self._staged.read(manifest.NAME), dict(self._staged.objects())
        if content is None:
            raise DamageError(f"{self._staged.show(manifest.NAME)} is missing.")
        del new[manifest.NAME]
        self._target.delete([manifest.NAME])
        in_parallel(lambda name: self._target.copy(name, self._staged, new[name].size), new)
        present = {name for name, _ in self._target.objects()}
        delete_in_turn(self._target, present & self._listed() - new.keys() - {manifest.NAME})
        publish(self._target, content, mark)

    def recover(self, mark: Mark) -> None:
        """Complete an interrupted swap, if the staged dataset is still whole."""
        if self._is_interrupted() and remote.is_ours(self._staged):
            with contextlib.suppress(DamageError):  # --resume converts what it has lost.
                with remote.opened(self._staged) as dataset:
                    dataset.check_present()
                log.info(f"Completing the interrupted swap at {self._target.show()}.")
                self.complete(mark)

    def check_dispensable(self) -> None:
        """Before the staged shards are discarded: they may be all that is left of a dataset."""
        if self._is_interrupted() and any(self._staged.objects()):
            raise ConvertError(
                f"an earlier run had begun to replace {self._target.show()}, and its shards are in "
                f"{self._staged.show()}. Run that command with --resume, or delete those shards."
            )

    def _listed(self) -> set[str]:
        """The names in REPLACED. If that is damaged, no object is deleted."""
        with contextlib.suppress(ValueError, TypeError):
            return set(json.loads(self._partial.read(REPLACED) or b"[]"))
        return set()

    def _is_interrupted(self) -> bool:
        return self.has_begun() and self._target.head(manifest.NAME) is None


def read_manifest(place: Prefix) -> Manifest | None:
    """None if it has no manifest of ours."""
    with tempfile.TemporaryDirectory(prefix="convert-") as folder:
        Path(folder, manifest.NAME).write_bytes(place.read(manifest.NAME) or b"{}")
        try:
            return manifest.read(Path(folder))
        except ConvertError as error:
            raise ConvertError(str(error).replace(text.show(folder), place.show())) from None


def publish(target: Prefix, content: bytes, mark: Mark) -> None:
    """Write the manifest, by which the dataset appears."""
    try:
        target.write(manifest.NAME, content, mark, IfNoneMatch="*")
    except ConflictError:  # It may be our own, whose answer was lost.
        head = target.head(manifest.NAME)
        if not head or head.metadata.get("run") != mark["run"]:
            raise TakenError(foreign(target.show(manifest.NAME))) from None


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
