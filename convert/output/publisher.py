"""What takes finished shards from the workspace, and commits the whole as OUT."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from posixpath import normpath
from typing import Any

from convert import text
from convert.errors import DamageError
from convert.formats import manifest
from convert.formats.base import Format
from convert.formats.manifest import Manifest
from convert.output.bucket import Bucket
from convert.output.checkpoint import Checkpoint
from convert.output.layout import DRAFT, FINISHED
from convert.paths import PathLike
from convert.plan import Shard
from convert.system import disk


class Publisher(ABC):
    """OUT, on a disk or in object storage."""

    bucket: Bucket | None = None
    """Where the machines upload each shard as soon as it is finished."""
    shares_folder = False
    """Whether other runs work in `folder` at the same time."""

    def __init__(self, shown: str, dataset: Path, common: Path, folder: Path) -> None:
        self.shown, self.dataset, self.common = shown, dataset, common
        """OUT and OUT.partial as every machine sees them, which may be at a URL."""
        self.folder = folder
        """The workspace's. On a disk it is OUT.partial itself."""
        self._overwrite, self._inputs, self._has_published = False, list[PathLike](), False

    @cached_property
    def published(self) -> Manifest:
        """Of the dataset that OUT held when this run began."""
        if (content := manifest.read(self.dataset)) is None:
            raise DamageError(f"the manifest of {self.shown} has gone.")
        return content

    def has_dataset(self) -> bool:
        return manifest.is_ours(self.dataset)

    def drafted(self, path: PathLike) -> Path:
        """Where to write a file now so that it ends up at `path`, which may lie inside OUT."""
        real, out = Path(os.path.realpath(path)), self.dataset
        return self.folder / DRAFT / real.relative_to(out) if real.is_relative_to(out) else real

    @property
    def kept_in(self) -> str:
        return " and ".join(map(text.show, dict.fromkeys((self.common, self.folder))))

    def check(self, overwrite: bool, inputs: Sequence[PathLike], begun: bool = False) -> None:
        """Before any work, refuse if the dataset could not be put here. `commit` decides again, on
        the same terms."""
        self._overwrite, self._inputs = overwrite, list(inputs)
        self._check(begun)

    @abstractmethod
    def _check(self, begun: bool) -> None: ...

    @abstractmethod
    def make_folder(self) -> None: ...

    @abstractmethod
    def holding(self) -> contextlib.AbstractContextManager[None]:
        """Around the run, once `folder` is locked. It first completes an interrupted swap."""

    def has_taken_draft(self) -> bool:
        """Whether the work in `folder` has become OUT."""
        return self._has_published

    def keeps_finished_draft(self) -> bool:
        """Whether `folder` has a whole dataset that could not be published."""
        return (self.folder / FINISHED).exists() and (self.folder / DRAFT).exists()

    @abstractmethod
    def add(self, kind: Format, shard: Shard, saved: Checkpoint, folder: Path) -> None:
        """Take the complete store in a shard's working folder. This may be done twice."""

    @abstractmethod
    def carry(self, new_name: Callable[[str], str | None]) -> None:
        """Give the new dataset those of the old one's files that get a name. This may be done
        twice."""

    @abstractmethod
    def commit(
        self, content: Manifest, files: Mapping[str, Iterable[bytes]], mean: PathLike | None = None
    ) -> None:
        """Write the side files and the manifest, and a copy of the mean. The dataset appears."""

    # The rest keep `common` in step with `folder`, where those are two places.

    def begin(self, record: dict[str, Any]) -> None:  # noqa: B027
        """Discard any earlier work, and start this."""

    def amend(self, record: dict[str, Any]) -> None:  # noqa: B027
        """The record has changed."""

    def clear(self) -> None:  # noqa: B027
        """Discard the work."""

    @contextlib.contextmanager
    def turn(self, made: Path) -> Iterator[None]:
        """Around the making of a file that runs on other machines need too."""
        yield


def side_files(
    files: Mapping[str, Iterable[bytes]], content: Manifest
) -> dict[str, Iterable[bytes]]:
    """These files and labels.txt, by their plain paths. The manifest gets their names."""
    labels = {manifest.LABELS: [manifest.labels_file(content.classes)]} if content.classes else {}
    files = {normpath(name): pieces for name, pieces in {**files, **labels}.items()}
    content.side_files = sorted(files)
    return files


def put_file(given: PathLike, content: bytes, overwrite: bool) -> bool:
    """False if another file is there, and must stay."""
    with disk.writing(path := Path(os.path.realpath(given))):
        if path.exists() and not overwrite:
            return path.stat().st_size == len(content) and path.read_bytes() == content
        disk.make_folder(path.parent)
        disk.replace(path, content)
    return True
