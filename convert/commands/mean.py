"""The mean image of a dataset, summed exactly."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.commands import parallel
from convert.dataset.records import Records
from convert.errors import ConvertError, log
from convert.formats.base import Reader
from convert.formats.caffe import datum
from convert.picture import Shape, shape_text
from convert.system import disk

_UINT16_RUN = 256  # This many bytes add up within 16 bits, where adding is quickest.


def compute_mean(
    records: Records, file: Path | None, workers: int, show_progress: bool
) -> tuple[NDArray[np.float64], int]:
    """The mean's planes, which are B, G, R if there are three, and how many records it is of."""
    if file:
        _check_replaceable(file)
    name, chosen = next(iter(records.splits.items()), ("", range(len(records))))
    if len(records.splits) > 1:
        log.info(f"The mean is of the first split, {name}.")
    if not chosen:
        raise ConvertError(f"{text.show(records.info.path)} holds no records.")
    first = records.prepare().read(0, _planes)
    work = partial(_sum, records, first)
    sums = parallel.over_records(records, work, workers, show_progress, len(chosen))
    total: Any = sum(part.astype(np.float64) for part in sums)  # In order, which floats need.
    mean = total / len(chosen)
    if file:
        _check_replaceable(file)  # Again, since hours may have passed.
        with disk.writing(file):
            disk.make_folder(file.absolute().parent)
            disk.replace(file, datum.mean_blob(mean))
    return mean, len(chosen)


def _check_replaceable(path: Path) -> None:
    """Only an earlier mean may be overwritten. Any other file was named by mistake."""
    with disk.writing(path):
        if not path.exists():
            return
        if path.is_file():
            with open(path, "rb") as file:
                head = file.read(len(datum.MEAN_START))
            if head in (b"", datum.MEAN_START) or path.suffix == ".binaryproto":
                return
    raise ConvertError(f"{text.show(path)} already exists, and is not a mean. Name another file.")


def _planes(reader: Reader, index: int) -> NDArray[Any]:
    image = reader.image(index)
    planes = (image.rgb() if image.pixels is None else image.pixels).transpose(2, 0, 1)
    return planes[::-1] if len(planes) == 3 and planes.dtype == np.uint8 else planes


def _sum(records: Records, first: NDArray[Any], indices: Iterator[int]) -> NDArray[Any]:
    """Gray images among colour ones count in every channel."""
    is_bytes = first.dtype == np.uint8
    total_type = np.uint32 if is_bytes and len(records) < 2**24 else np.float64
    total: Any = 0
    for _, run in itertools.groupby(indices, lambda index: index // _UINT16_RUN):
        sums: dict[Shape, NDArray[Any]] = {}
        for index in run:
            planes = records.read(index, _planes)
            if planes.shape not in sums or planes.dtype != first.dtype:
                _check(records, index, planes, first)
                # Laid out as the record is, so that adding runs straight through both.
                sums[planes.shape] = np.zeros_like(planes, np.uint16 if is_bytes else np.float64)
            sums[planes.shape] += planes
        for part in sums.values():
            total = total + part.astype(total_type)
    return np.asarray(total)


def _check(records: Records, index: int, planes: NDArray[Any], first: NDArray[Any]) -> None:
    if planes.dtype != first.dtype:
        raise records.fault(index, "some records hold bytes and some hold floats")
    channels = {len(planes), len(first)}
    if planes.shape[1:] != first.shape[1:] or (len(channels) > 1 and channels != {1, 3}):
        raise records.fault(
            index,
            f"it is {shape_text(planes.shape)}, but the first is {shape_text(first.shape)}. "
            "A mean needs one shape: convert the dataset with --resize first",
        )
