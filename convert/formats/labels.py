"""Whether a format can hold a job's labels, settled before any image is read."""

import logging
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.entries import Entries
from convert.errors import ConvertError
from convert.job import Job

_MOST_CLASSES = 10**7
log = logging.getLogger("convert")


def settle(job: Job, entries: Entries) -> Job:
    if entries.boxes and job.to != "sframe":
        raise ConvertError(
            f"{entries.origin} holds boxes, which --to {job.to} cannot store. Use --to sframe."
        )
    if job.to == "sframe":
        return job
    if job.to == "nntrainer":
        job = _with_class_counts(job, entries)
    if job.num_classes:
        _check_one_hot(entries, list(job.num_classes))
    elif entries.values is not None:
        _warn_of_rounding(entries, entries.values)
    return job


def file_content(classes: tuple[str, ...]) -> bytes:
    """labels.txt: the name of class N stands on line N + 1, so a name must keep to one line."""
    lines = (name.replace("\n", "\\n").replace("\r", "\\r") + "\n" for name in classes)
    return "".join(lines).encode("utf-8", "surrogateescape")


def _with_class_counts(job: Job, entries: Entries) -> Job:
    if job.num_classes:
        return job
    if entries.values is not None:
        if entries.values.max() > 1 and not (entries.values % 1).any():
            log.warning(
                f"the labels of {entries.origin} are stored as plain numbers. If they are classes, "
                "NNTrainer wants them one-hot: add --num-classes with a count for each label."
            )
        return job
    if not entries.labelled:
        return job
    count = len(entries.classes) if entries.classes else int(entries.labels.max()) + 1
    return replace(job, num_classes=(min(max(count, 1), _MOST_CLASSES),))


def _check_one_hot(entries: Entries, counts: list[int]) -> None:
    table = entries.labels[:, None] if entries.values is None else entries.values
    held = table.shape[1] if entries.labelled else 0
    if held != len(counts):
        advice = "Give one count for each label." if held else "Drop --num-classes."
        raise ConvertError(
            f"--num-classes has {text.count(len(counts), 'count')}, but {entries.origin} gives "
            f"each image {text.count(held, 'label')}. {advice}"
        )
    if found := _first(entries, ~((table >= 0) & (table < counts) & (table % 1 == 0))):
        where, row, column = found
        label = table[row, column]
        raise ConvertError(
            f"{where}: the label {label:.15g} is not a class from 0 to {counts[column] - 1:,}. "
            f"Correct it{', or raise --num-classes' if label >= counts[column] else ''}."
        )


def _warn_of_rounding(entries: Entries, values: NDArray[np.float64]) -> None:
    stored = values.astype(np.float32)
    if found := _first(entries, (np.abs(stored) >= 2**24) & (stored != values)):
        where, row, column = found
        log.warning(
            f"{where}: labels are stored as 32-bit floats, so {values[row, column]:.15g} becomes "
            f"{stored[row, column]:.15g}."
        )


def _first(entries: Entries, wrong: NDArray[np.bool_]) -> tuple[str, int, int] | None:
    if not wrong.any():
        return None
    row, column = divmod(int(wrong.argmax()), wrong.shape[1])
    return f"{entries.origin}:{entries.lines[row]}: {text.show(entries.name(row))}", row, column
