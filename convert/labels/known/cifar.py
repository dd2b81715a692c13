"""CIFAR-100's binary version as a root. Its Python version is a pickle, which can run code."""

import os
import tempfile
import weakref
from pathlib import Path

import numpy as np

from convert import text
from convert.columns import ClassColumn, VectorColumn
from convert.entries import Entries, Row
from convert.errors import ConvertError, UsageError
from convert.labels.rules import Rules
from convert.labels.textfile import without_query
from convert.paths import PathLike
from convert.storage.locations import open_input
from convert.storage.root import Root
from convert.system import disk

_RECORD_BYTES = 2 + 3 * 32 * 32  # The coarse label, the fine one, then planes of R, G and B.
_CLASSES = (20, 100)
_MAX_BYTES = 60_000 * _RECORD_BYTES
_OPEN_FILES = "/proc/self/fd"
_PPM = b"P6 32 32 255\n"


def is_cifar(path: PathLike) -> bool:
    return without_query(path).endswith(".bin") and not os.path.isdir(path)


def refuse_download(entries: Entries) -> None:
    """The whole download, given as a folder of classes, would only be two damaged images."""
    names = (os.path.basename(entries.name(index)) for index in range(len(entries)))
    if len(entries) <= 2 and set(names) <= {b"train.bin", b"test.bin"}:
        raise UsageError(
            f"{entries.origin} holds CIFAR-100's files, and no images. Use the recipe, convert run "
            "cifar100, or give train.bin or test.bin itself as ROOT."
        )


class _Cifar(Root):
    def __init__(self, path: str) -> None:
        self._path = path

    def read(self, row: Row) -> bytes:
        try:
            with open(self._path, "rb", buffering=0) as file:
                record = os.pread(file.fileno(), _RECORD_BYTES, int(row.name[:5]) * _RECORD_BYTES)
        except OSError as error:
            raise ConvertError(f"cannot read {text.show(self._path)}: {error.strerror}.") from None
        if len(record) < _RECORD_BYTES:
            raise ConvertError(f"{text.show(self._path)} has shrunk since the run began.")
        return _PPM + np.frombuffer(record, np.uint8, offset=2).reshape(3, -1).T.tobytes()


def load_cifar(
    path: PathLike, rules: Rules, scratch: PathLike | None, on_cluster: bool
) -> tuple[Entries, _Cifar]:
    """The label is the fine one, and under --multi-label the coarse and then the fine one."""
    origin, packed = text.show(path), not os.path.isfile(path)
    if packed and (on_cluster or not os.path.isdir(_OPEN_FILES)):
        raise UsageError(
            f"{origin} is not a plain file, so the workers cannot all read it. Unpack or download "
            "it to where they can, and give that path."
        )
    with open_input(path) as file:
        content = file.read(_MAX_BYTES + 1)
    count, spare = divmod(len(content), _RECORD_BYTES)
    if spare or not count:
        raise ConvertError(
            f"{origin} is not train.bin or test.bin of CIFAR-100's binary version, which hold up "
            f"to 60,000 records of {_RECORD_BYTES:,} bytes. Is it cut short?"
        )
    both = np.frombuffer(content, np.uint8).reshape(count, _RECORD_BYTES)[:, :2].astype(np.int32)
    if len(wrong := np.flatnonzero((both >= _CLASSES).any(axis=1))):
        raise ConvertError(f"{origin}: record {wrong[0] + 1} has a label that CIFAR-100 lacks.")
    root = _unpacked(content, scratch) if packed else _Cifar(os.path.abspath(path))
    names = b"".join(b"%05d.ppm\0" % index for index in range(count))
    if rules.multi_label:
        return Entries.pack(origin, names, VectorColumn.of(both), unit="record"), root
    label = ClassColumn(both[:, 1].copy()).named(rules.classes.names if rules.classes else ())
    return Entries.pack(origin, names, label, unit="record"), root


def _unpacked(content: bytes, scratch: PathLike | None) -> _Cifar:
    """One copy for all workers. It has no name, so it goes with this process however that ends."""
    place = Path(scratch or tempfile.gettempdir())
    with disk.writing(place):
        disk.make_folder(place)
        with tempfile.TemporaryFile(dir=place) as file:
            file.write(content)
            file.flush()
            descriptor = os.dup(file.fileno())
    root = _Cifar(f"{os.path.realpath(_OPEN_FILES)}/{descriptor}")
    weakref.finalize(root, os.close, descriptor)
    return root
