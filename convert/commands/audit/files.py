"""The image files of a ROOT, as a conversion would find and read them."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from convert import captions, fields, text
from convert.commands.audit import signature
from convert.commands.audit.collection import CAPTION, BadFileError, Images
from convert.decode import levels
from convert.decode.header import read_header
from convert.entries import Entries, Row
from convert.errors import BadImageError, UsageError, log
from convert.formats.record import Image, Labels, class_name
from convert.job import Job
from convert.labels.files.names import ENDS_AS_IMAGE
from convert.metrics import Metrics
from convert.paths import PathLike
from convert.plan import listed_splits
from convert.run import source
from convert.storage.locations import open_root
from convert.storage.remote_path import as_path
from convert.storage.root import Root, Sweep
from convert.system import disk

T = TypeVar("T")
_LONGEST_LINE = 4096


class FileImages(Images):
    """A folder or an archive, with or without a LIST."""

    noun, may_be_unreadable, boxes_fit_pixels = "image", True, False

    def __init__(
        self, path: PathLike, list_file: PathLike | None, options: Mapping[str, Any]
    ) -> None:
        # Nothing is converted, so the job needs no OUT, and no limit on bad files. Its format
        # is one that holds every field.
        job = Job(path, list_file, os.devnull, to="webdataset", max_skipped="100%", **options)
        entries, root = source.load(job)
        root.check(entries)
        entries, self.splits = _by_split(entries)
        self.path = as_path("ROOT", path)
        self._given = [Path(one).resolve() for one in source.inputs(job)]
        self._temporary = contextlib.ExitStack()
        self._root, self._entries = self._readable(root, replace(entries, attached={}))
        self._captions = None
        if own := entries.attached.get(CAPTION):
            self._captions = self._readable(open_root(own.location or path), own.files)

    def _readable(self, root: Root, entries: Entries) -> tuple[Root, Entries]:
        """The same files, so that they can be read in any order."""
        entries = root.locate(entries, "list")
        if root.read_order("auto") == "list":
            return root, entries
        log.info(f"Unpacking {self.title} into a temporary file, as it can only be read in order.")
        unpacked = _Unpacked(root, entries)
        self._temporary.enter_context(unpacked.file)
        return unpacked, entries

    def __len__(self) -> int:
        return len(self._entries)

    def name(self, index: int) -> bytes:
        return self._entries.name(index)

    def labels(self, index: int) -> Labels:
        entries, at = self._entries, np.array([index], np.uint32)
        cells = {CAPTION: column.values(at)[0]} if (column := entries.columns.get(CAPTION)) else {}
        if self._captions:
            with contextlib.suppress(BadImageError):  # The image can be compared without it.
                cells[CAPTION] = captions.read(_content(*self._captions, index))
        labels = Labels(self.name(index), cells=cells)
        if not entries.label:
            return labels
        field, value = entries.label.field, entries.label.values(at)[0]
        if isinstance(field, fields.Class):
            return labels._replace(label=value, class_name=class_name(field.classes, value))
        if isinstance(field, fields.Boxes):
            return labels._replace(rects=value.rects)
        return labels._replace(values=tuple(field.numbers(value)))

    def read(self, index: int, how: Callable[[Image], T]) -> T:
        try:
            data = _content(self._root, self._entries, index)
            _check_samples(data)
            return how(Image(data))
        except BadImageError as cause:
            error = BadFileError(f"{self._entries.describe(index)}: {cause}.")
            error.reason = str(cause)
            raise error from None

    def shown(self, index: int) -> NDArray[Any]:
        return self.read(index, signature.upright)

    def why_not_write(self, path: Path) -> str | None:
        return "is one of the audit's inputs" if path.resolve() in self._given else None

    def check_list(self, path: Path) -> None:
        """--list is easily taken for the way to give LIST, whose labels would then be lost."""
        if not path.is_file() or path.parent == Path("/dev"):
            return
        with path.open("rb") as file:
            line = file.readline(_LONGEST_LINE).strip()
        if line and not (ENDS_AS_IMAGE.search(line) or line + b"\0" in self._entries.names):
            raise UsageError(
                f"--list would replace {text.show(path)}, which holds more than names. If it is "
                "the LIST to read, give it after ROOT. Otherwise name another file."
            )

    def close(self) -> None:
        self._temporary.close()


class _Unpacked(Root):
    """The files of a compressed tar, end to end in a file that has no name to leave behind."""

    def __init__(self, archive: Root, entries: Entries) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self._spans = np.zeros((len(entries), 2), np.int64)
        self._reasons: dict[int, str] = {}
        sweep = Sweep.of(entries, np.arange(len(entries), dtype=np.uint32))
        with contextlib.closing(archive.sweep(sweep, Metrics())) as found:
            for places, content in found:
                sweep.have[places] = True
                if isinstance(content, str):
                    self._spans[places] = -1
                    self._reasons |= dict.fromkeys(places, content)
                elif places:
                    self._spans[places] = self.file.tell(), len(content)
                    with disk.writing(Path(tempfile.gettempdir())):
                        self.file.write(content)
                        self.file.flush()

    def read(self, row: Row) -> bytes:
        offset, size = self._spans[row.number].tolist()
        if offset < 0:
            raise BadImageError(self._reasons[row.number])
        return os.pread(self.file.fileno(), size, offset)


def _content(root: Root, entries: Entries, index: int) -> bytes:
    """Raises BadImageError."""
    (row,) = entries.rows(np.array([index], np.uint32), index)
    if row.fault:
        raise BadImageError(row.fault)
    return bytes(root.read(row))


def _by_split(entries: Entries) -> tuple[Entries, dict[str, range]]:
    """The entries with each split's together, and where those lie."""
    if not entries.folds:
        return entries, {}
    names, assigned = listed_splits(entries, entries.folds)
    starts = [0, *accumulate(np.bincount(assigned).tolist())]
    order = np.argsort(assigned, kind="stable").astype(np.uint32)
    return entries.take(order), dict(zip(names, map(range, starts, starts[1:]), strict=True))


def _check_samples(data: bytes) -> None:
    """Raises BadImageError for a file that decodes, but not to the picture that it holds."""
    header = read_header(data)
    if header.refusal:
        raise BadImageError(header.refusal)
    levels.check_kind(data, header)
    levels.check_brightness(data, header)
