"""NNTrainer's raw files: float32 samples end to end, each an image's planes and then its labels."""

import logging
import math
import os
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.entries import Entries, Row
from convert.errors import ConvertError, UsageError
from convert.formats.appendfile import AppendFile
from convert.formats.planes import copy_planes
from convert.job import Job, fixed_shape
from convert.picture import Pixels, Shape
from convert.system.disk import PinnedFile

INI = "dataset.ini"
_SIZE_LIMIT = 2**32  # NNTrainer cuts a file's size to 32 bits before it counts the samples.
_SECTIONS = {"train_set": ("train",), "valid_set": ("val", "dev"), "test_set": ("test",)}
# NNTrainer drops spaces and brackets from a value and cuts it at = and |. Its INI parser has no
# escapes, and takes lines of up to 1,023 bytes.
_USABLE_PATH = re.compile(rb'[^\s\[\]=|"\\]{1,1000}')
log = logging.getLogger("convert")


def file_name(split: str | None) -> str:
    return f"{split or 'train'}.dat"


def check(job: Job, entries: Entries) -> None:
    if not np.isfinite(levels(job)).all():
        raise UsageError("--scale, --pixel-mean and --pixel-std give more than a float32 holds.")
    if shape := fixed_shape(job):
        values = 0 if entries.values is None else entries.values.shape[1]
        sample = sample_bytes(describe_sample(job, shape, values))
        for split, share in (job.split or {"train": 1}).items():
            warn_if_too_large(file_name(split), round(share * len(entries)), sample)


def warn_if_too_large(name: str, samples: int, sample: int) -> None:
    if samples * sample >= _SIZE_LIMIT:
        log.warning(
            f"{name} takes {text.size(samples * sample)}. NNTrainer builds since March 2024 "
            f"silently lose samples from a file of 4 GiB or more, so only "
            f"{(_SIZE_LIMIT - 1) // sample:,} of these {samples:,} fit. Use a smaller --resize or "
            "fewer images, or train with NNTrainer 0.5.0."
        )


def serialize(job: Job, row: Row, pixels: Pixels, allocate: Callable[[int], memoryview]) -> None:
    height, width, channels = pixels.shape
    floats = pixels.size + (sum(job.num_classes) if job.num_classes else len(row.values))
    sample = np.frombuffer(allocate(4 * floats), "<f4")
    planes = np.empty((channels, height, width), np.uint8)
    copy_planes(pixels, planes.reshape(-1).data)
    inputs, labels = sample[: pixels.size].reshape(planes.shape), sample[pixels.size :]
    ordered = planes[::-1] if job.channel_order == "rgb" else planes
    for plane, table, into in zip(ordered, levels(job), inputs, strict=True):
        cv2.LUT(plane, table, into)
    if not job.num_classes:
        labels[:] = row.values
        return
    labels[:] = start = 0
    for label, classes in zip(row.values or (row.label,), job.num_classes, strict=True):
        labels[start + int(label)] = 1
        start += classes


def levels(job: Job) -> NDArray[np.float32]:
    """For each stored channel, the float that each of the 256 levels becomes."""
    mean, std = tuple(job.pixel_mean or (0,)), tuple(job.pixel_std or (1,))
    return _levels(1 if job.gray else 3, job.scale, mean, std)


@lru_cache(maxsize=4)
def _levels(
    channels: int, scale: float, mean: tuple[float, ...], std: tuple[float, ...]
) -> NDArray[np.float32]:
    scaled = np.tile(np.arange(256.0) * scale, (channels, 1))
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(((scaled.T - mean) / std).T, np.float32)


class NNTrainerWriter:
    def __init__(self, path: Path, state: dict[str, Any] | None) -> None:
        self._file = AppendFile(path, state)

    def has_room(self, values: Sequence[bytes | memoryview]) -> bool:
        return True

    def append(self, rows: Sequence[Row], values: Sequence[bytes | memoryview]) -> None:
        self._file.append(values)

    def checkpoint(self) -> dict[str, Any]:
        return self._file.checkpoint()

    def finish(self) -> dict[str, Any]:
        return self._file.finish()

    def close(self) -> None:
        self._file.close()


def describe_sample(job: Job, shape: Shape, values: int) -> dict[str, Any]:
    """The manifest's "sample". Nothing in the file itself says how to read it."""
    return {
        "input_shape": list(shape),
        "label_lengths": list(job.num_classes or ([values] if values else [])),
        "one_hot": bool(job.num_classes),
        "channel_order": job.channel_order,
        "scale": job.scale,
        "pixel_mean": list(job.pixel_mean or (0,)),
        "pixel_std": list(job.pixel_std or (1,)),
    }


def sample_bytes(sample: dict[str, Any]) -> int:
    return int(4 * (math.prod(sample["input_shape"]) + sum(sample["label_lengths"])))


def ini(sample: dict[str, Any], files: Sequence[Path]) -> bytes:
    """The sections that a model's INI needs to train on these files."""
    lengths = " + ".join(map(str, sample["label_lengths"])) or "no"
    shape = ":".join(map(str, sample["input_shape"]))
    lines = [f"# Add these sections to your model. Each sample ends in {lengths} label values."]
    if not all(_USABLE_PATH.fullmatch(bytes(file)) for file in files):
        log.warning(
            f"NNTrainer cannot take the path {text.show(files[0].parent)}, for its length or for "
            f'a space or one of [ ] = | " \\ in it. {INI} has bare names: train from that folder.'
        )
        lines.append("# NNTrainer cannot take this folder's path, so start it in this folder.")
        files = [Path(file.name) for file in files]
    sections = _sections(files)
    for file in files:
        if section := sections.get(file):
            lines += ["", f"[{section}]", "type = file", f"path = {_ini_value(file)}"]
        else:
            lines += ["", f"# NNTrainer has only three sets, so none is left for {file.name}."]
    lines += ["", "[input]", "type = input", f"input_shape = {shape}", ""]
    return os.fsencode("\n".join(lines))


def _sections(files: Sequence[Path]) -> dict[Path, str]:
    """By name where the name tells, and the others in order."""
    found: dict[Path, str] = {}
    for section, starts in _SECTIONS.items():
        if named := [file for file in files if file.name.lower().startswith(starts)]:
            found[named[0]] = section
    free = [section for section in _SECTIONS if section not in found.values()]
    return found | dict(zip([file for file in files if file not in found], free, strict=False))


def _ini_value(path: Path) -> str:
    name = os.fspath(path)
    return f'"{name}"' if set(name) & set(";#") else name


class NNTrainerReader:
    """One file, read as the manifest's "sample" says. It holds nothing open."""

    def __init__(self, path: Path, sample: dict[str, Any]) -> None:
        self._path, self._sample = path, sample
        channels, height, width = sample["input_shape"]
        self.shape: Shape = channels, height, width
        self.sample_bytes = sample_bytes(sample)
        try:
            self._file = PinnedFile(path)
        except OSError as error:
            raise self._unreadable(error.strerror) from None
        self._count, spare = divmod(self._file.size, self.sample_bytes)
        if spare:
            raise self._unreadable(f"it is truncated, {spare:,} bytes into a sample")

    def __len__(self) -> int:
        return self._count

    def sample(self, index: int) -> tuple[NDArray[np.float32], list[NDArray[np.float32]]]:
        """The input as it is stored, channels first, and each label's vector."""
        if not 0 <= index < self._count:
            raise IndexError(f"sample {index} of {self._count}")
        floats = np.empty(self.sample_bytes // 4, "<f4")
        try:
            with self._file.open() as file:
                file.seek(index * self.sample_bytes)
                if file.readinto(floats.data) != self.sample_bytes:
                    raise self._unreadable("it is truncated")
        except OSError as error:
            raise self._unreadable(error.strerror) from None
        ends = np.cumsum([math.prod(self.shape), *self._sample["label_lengths"]])
        inputs, *labels = np.split(floats, ends[:-1])
        return inputs.reshape(self.shape), labels

    def pixels(self, inputs: NDArray[np.float32]) -> Pixels:
        """The B, G, R image that an input was made from."""
        sample = self._sample
        scaled = inputs.transpose(1, 2, 0) * sample["pixel_std"] + sample["pixel_mean"]
        image: Pixels = np.nan_to_num(scaled / sample["scale"]).round().clip(0, 255).astype("u1")
        return np.ascontiguousarray(image[..., ::-1] if sample["channel_order"] == "rgb" else image)

    def labels(self, vectors: list[NDArray[np.float32]]) -> list[int] | list[float]:
        """The class that each one-hot vector names, or else the values as they are."""
        if self._sample["one_hot"]:
            return [int(vector.argmax()) for vector in vectors]
        return [float(value) for vector in vectors for value in vector]

    def _unreadable(self, cause: str | None) -> ConvertError:
        return ConvertError(f"cannot read {text.show(self._path)}: {cause}.")
