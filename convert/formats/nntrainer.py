"""NNTrainer's raw files: float32 samples end to end, each an image's planes and then its labels."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.decode.base import ImagePolicy
from convert.entries import Entries, Row
from convert.errors import ConvertError, UsageError, log
from convert.formats.append import AppendFormat
from convert.formats.base import Allocate, Reader, Serializer, check_float32_labels, first_invalid
from convert.formats.manifest import Manifest, Store
from convert.formats.record import Image, Labels
from convert.job import Job
from convert.options import flag
from convert.picture import Picture, Shape, copy_planes
from convert.plan import Shard
from convert.system.disk import PinnedFile

_INI = "dataset.ini"
_SECTIONS = {"train_set": ("train",), "valid_set": ("val", "dev"), "test_set": ("test",)}
# NNTrainer drops spaces and brackets from a value and cuts it at = and |. Its INI parser has no
# escapes, and takes lines of up to 1,023 bytes.
_USABLE_PATH = re.compile(rb'[^\s\[\]=|"\\]{1,1000}')
_MAX_CLASSES = 10**7


class NNTrainer(AppendFormat):
    """One file for each split. Only the manifest's "sample" says how to read it."""

    def prepare(self, job: Job, entries: Entries) -> Job:
        job = replace(job, multi_label=entries.values is not None)  # --tags implies it.
        job = _with_class_counts(super().prepare(job, entries), entries)
        if job.num_classes:
            _check_one_hot(entries, list(job.num_classes))
        else:
            check_float32_labels(entries)
        if not np.isfinite(_lookup_tables(job)).all():
            raise UsageError(
                "--scale, --pixel-mean and --pixel-std give more than a float32 holds."
            )
        return job

    def image_policy(self, job: Job) -> ImagePolicy:
        return super().image_policy(job)._replace(rgb=job.channel_order != "bgr")

    def record_size(self, job: Job, shape: Shape) -> int | None:
        unknown = job.multi_label and not job.num_classes
        return None if unknown else 4 * (math.prod(shape) + sum(job.num_classes or ()))

    def stored_size(self, entries: Entries, record: int) -> float:
        return record

    def is_own_name(self, path: PurePath) -> bool:
        return path.as_posix() == _INI

    def file_name(self, shard: Shard) -> str:
        return f"{shard.split or 'train'}.dat"

    def serializer(self, job: Job, entries: Entries) -> Serializer:
        return partial(_serialize, _lookup_tables(job), job.channel_order != "bgr", job.num_classes)

    def side_files(
        self, job: Job, entries: Entries, manifest: Manifest, out: Path
    ) -> dict[str, bytes]:
        channels, height, width = (least for least, _ in manifest.shape.values())
        manifest.sample = _describe_sample(job, (channels, height, width), entries.label_values)
        return {_INI: ini(manifest.sample, [out / str(shard.file) for shard in manifest.shards])}

    def open_reader(self, store: Store, manifest: Manifest | None) -> Reader:
        assert manifest
        return NNTrainerReader(store.path, manifest)

    def flags_to_remake(self, manifest: Manifest | None) -> list[str]:
        sample = (manifest and manifest.sample) or {}
        options = {
            name: sample[name] for name in ("scale", "pixel_mean", "pixel_std", "channel_order")
        }
        options |= {"num_classes": sample["label_lengths"]} if sample["one_hot"] else {}
        return [f"{flag(name)}={','.join(map(str, np.ravel(v)))}" for name, v in options.items()]


class NNTrainerReader(Reader):
    """One file's samples, turned back into the pixels and labels that they came from."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self._file, self._sample = PinnedFile(path), manifest.sample or {}
        self.classes, self._multi_label = manifest.classes, bool(manifest.label_values)
        self._count, spare = divmod(self._file.size, _sample_bytes(self._sample))
        if spare:
            raise ValueError(f"it is truncated, {spare:,} bytes into a sample")

    def __len__(self) -> int:
        return self._count

    def labels(self, index: int) -> Labels:
        lengths = self._sample["label_lengths"]
        floats = self._floats(index, math.prod(self._sample["input_shape"]), sum(lengths))
        if self._sample["one_hot"]:
            floats = np.array([part.argmax() for part in np.split(floats, np.cumsum(lengths)[:-1])])
        if self._multi_label or not lengths:
            return Labels(b"", values=tuple(map(float, floats)))
        label = int(floats[0])
        return Labels(b"", label, self.class_name(label))

    def image(self, index: int) -> Image:
        sample, shape = self._sample, self._sample["input_shape"]
        planes = self._floats(index, 0, math.prod(shape)).reshape(shape)
        scaled = planes.transpose(1, 2, 0) * sample["pixel_std"] + sample["pixel_mean"]
        pixels = np.nan_to_num(scaled / sample["scale"]).round().clip(0, 255).astype("u1")
        return Image(None, pixels if sample["channel_order"] == "rgb" else pixels[..., ::-1])

    def _floats(self, index: int, start: int, count: int) -> NDArray[np.float32]:
        with self._file.open(0) as file:
            at = index * _sample_bytes(self._sample) + 4 * start
            return np.frombuffer(os.pread(file.fileno(), 4 * count, at), "<f4", count)


def _serialize(
    tables: NDArray[np.float32],
    rgb: bool,
    class_counts: Sequence[int] | None,
    row: Row,
    picture: Picture,
    allocate: Allocate,
) -> None:
    assert picture.pixels is not None
    size = picture.pixels.size
    label_floats = sum(class_counts) if class_counts else len(row.values)
    sample = np.frombuffer(allocate(4 * (size + label_floats)), "<f4")
    planes = np.empty(picture.shape, np.uint8)
    copy_planes(picture.pixels, planes.reshape(-1).data)
    inputs, labels = sample[:size].reshape(planes.shape), sample[size:]
    for plane, table, into in zip(planes[::-1] if rgb else planes, tables, inputs, strict=True):
        cv2.LUT(plane, table, into)
    if not class_counts:
        labels[:] = row.values
        return
    labels[:] = start = 0
    for label, classes in zip(row.values or (row.label,), class_counts, strict=True):
        labels[start + int(label)] = 1
        start += classes


def _lookup_tables(job: Job) -> NDArray[np.float32]:
    """For each stored channel, the float that each of the 256 levels becomes."""
    scaled = np.tile(np.arange(256.0) * job.scale, (1 if job.gray else 3, 1)).T
    with np.errstate(over="ignore"):
        tables = (scaled - (job.pixel_mean or 0)) / (job.pixel_std or 1)
        return np.ascontiguousarray(tables.T, np.float32)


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
    return replace(job, num_classes=(min(max(count, 1), _MAX_CLASSES),))


def _check_one_hot(entries: Entries, counts: list[int]) -> None:
    table = entries.labels[:, None] if entries.values is None else entries.values
    held = table.shape[1] if entries.labelled else 0
    if held != len(counts):
        advice = "Give one count for each label." if held else "Drop --num-classes."
        raise ConvertError(
            f"--num-classes has {text.count(len(counts), 'count')}, but {entries.origin} gives "
            f"each image {text.count(held, 'label')}. {advice}"
        )
    invalid = ~((table >= 0) & (table < counts) & (table % 1 == 0))
    if entries.faults:
        invalid[entries.faults.mask] = False  # These are skipped.
    if found := first_invalid(entries, invalid):
        where, row, column = found
        label = table[row, column]
        more_would_help = counts[column] <= label < _MAX_CLASSES
        raise ConvertError(
            f"{where}: the label {label:.15g} is not a class from 0 to {counts[column] - 1:,}. "
            f"Correct it{', or raise --num-classes' if more_would_help else ''}."
        )


def _describe_sample(job: Job, shape: Shape, values: int) -> dict[str, Any]:
    """The manifest's "sample". Nothing in the file itself says how to read it."""
    return {
        "input_shape": list(shape),
        "label_lengths": list(job.num_classes or ([values] if values else [])),
        "one_hot": bool(job.num_classes),
        "channel_order": job.channel_order or "rgb",
        "scale": job.scale,
        "pixel_mean": list(job.pixel_mean or (0,)),
        "pixel_std": list(job.pixel_std or (1,)),
    }


def _sample_bytes(sample: dict[str, Any]) -> int:
    return int(4 * (math.prod(sample["input_shape"]) + sum(sample["label_lengths"])))


def ini(sample: dict[str, Any], files: Sequence[Path]) -> bytes:
    """The sections that a model's INI needs to train on these files."""
    lengths = " + ".join(map(str, sample["label_lengths"])) or "no"
    shape = ":".join(map(str, sample["input_shape"]))
    lines = [f"# Add these sections to your model. Each sample ends in {lengths} label values."]
    if not all(_USABLE_PATH.fullmatch(bytes(file)) for file in files):
        log.warning(
            f"NNTrainer cannot take the path {text.show(files[0].parent)}, for its length or for "
            f'a space or one of [ ] = | " \\ in it. {_INI} has bare names: train from that folder.'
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
    """Files named like a section get that section, and the others get the rest in order."""
    found: dict[Path, str] = {}
    for section, starts in _SECTIONS.items():
        if named := [file for file in files if file.name.lower().startswith(starts)]:
            found[named[0]] = section
    free = [section for section in _SECTIONS if section not in found.values()]
    return found | dict(zip([file for file in files if file not in found], free, strict=False))


def _ini_value(path: Path) -> str:
    name = os.fspath(path)
    return f'"{name}"' if set(name) & set(";#") else name
