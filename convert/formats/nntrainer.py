"""NNTrainer's raw files: float32 samples end to end, each an image's planes and then its labels."""

import math
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from convert import fields, text
from convert.columns import ClassColumn, TagColumn, VectorColumn
from convert.entries import Entries, Row
from convert.errors import ConvertError, UsageError, log
from convert.fields import Schema
from convert.formats.append import AppendFile, FilePacker, check_unchanged
from convert.formats.base import Allocate, Format, Reader, Sample, State, Writer, first_invalid
from convert.formats.manifest import Manifest, Store
from convert.formats.record import Image, Labels
from convert.options import flag
from convert.picture import Shape, copy_planes
from convert.plan import Shard
from convert.settings import MANY_SIZES, ImagePolicy
from convert.storage.pinned import pin

_INI = "dataset.ini"
_SECTIONS = {"train_set": ("train",), "valid_set": ("val", "dev"), "test_set": ("test",)}
# NNTrainer drops spaces and brackets from a value and cuts it at = and |. Its INI parser has no
# escapes, and takes lines of up to 1,023 bytes.
_USABLE_PATH = re.compile(rb'[^\s\[\]=|"\\]{1,1000}')
_MAX_CLASSES = 10**7


@dataclass
class NNTrainer(Format):
    """One file for each split. Only the manifest's "sample" says how to read it."""

    scale: float = 1
    pixel_mean: Sequence[float] | None = None
    pixel_std: Sequence[float] | None = None
    channel_order: str | None = None
    num_classes: Sequence[int] | None = None

    codecs = dict.fromkeys((fields.Image, fields.Class, fields.Vector, fields.Tags))
    """A label is stored as its `numbers`, or one-hot."""
    keeps_names, needs_one_shape, float32_labels = False, True, True
    packer = FilePacker()

    def defaults(self, entries: Entries) -> dict[str, Any]:
        usual = super().defaults(entries)
        if not isinstance(label := entries.label, ClassColumn):
            return usual | {"multi_label": True} if label else usual  # --tags implies it.
        count = len(entries.classes) or int(label.labels.max()) + 1
        return usual | {"num_classes": (min(max(count, 1), _MAX_CLASSES),)}

    def image_policy(self, policy: ImagePolicy) -> ImagePolicy:
        return policy._replace(rgb=self.channel_order != "bgr")

    def check(self, entries: Entries, schema: Schema, splits: Collection[str]) -> None:
        super().check(entries, schema, splits)
        if (fit := schema.policy.fit) in MANY_SIZES:
            raise UsageError(f"NNTrainer reads samples of one shape. Drop --fit {fit}.")
        if self.num_classes:
            _check_one_hot(entries, list(self.num_classes))
        if not np.isfinite(self._tables).all():
            raise UsageError(
                "--scale, --pixel-mean and --pixel-std give more than a float32 holds."
            )

    def advise(self, entries: Entries, is_shuffled: bool) -> None:
        if self.num_classes or not isinstance(label := entries.label, VectorColumn):
            return
        if label.rows.max() > 1 and not (label.rows % 1).any():
            log.warning(
                f"the labels of {entries.origin} are stored as plain numbers. If they are classes, "
                "NNTrainer wants them one-hot: add --num-classes with a count for each label."
            )

    def raw_size(self, schema: Schema, shape: Shape) -> int:
        return 4 * (math.prod(shape) + sum(self._label_lengths(schema)))

    def is_own_name(self, path: PurePath, splits: Collection[str]) -> bool:
        return path.parts[0] in (_INI, *map(self.path_of, splits or ["train"]))

    def open_writer(
        self, schema: Schema, shard: Shard, folder: Path, state: State | None
    ) -> Writer:
        return AppendFile(folder / self.path_of(shard.split or "train"), state)

    def check_unfinished(self, shard: Shard, folder: Path, state: State) -> None:
        check_unchanged(folder / self.path_of(shard.split or "train"), state)

    def serialize(self, schema: Schema, row: Row, sample: Sample, allocate: Allocate) -> None:
        picture, *_ = sample.values()
        floats = np.frombuffer(allocate(self.raw_size(schema, picture.shape)), "<f4")
        planes = np.empty(picture.shape, np.uint8)
        copy_planes(picture.pixels, planes.reshape(-1).data)
        inputs, labels = floats[: planes.size].reshape(planes.shape), floats[planes.size :]
        ordered = planes[::-1] if schema.policy.rgb else planes
        for plane, table, into in zip(ordered, self._tables, inputs, strict=False):
            cv2.LUT(plane, table, into)
        numbers = schema.label.numbers(row.values[0]) if schema.label else ()
        if not self.num_classes:
            labels[:] = numbers
            return
        labels[:] = start = 0
        for label, classes in zip(numbers, self.num_classes, strict=True):
            if not 0 <= label < classes:  # Only a transform's labels were not checked before.
                raise ConvertError(
                    f"{text.show(row.name)}: the label {label:g} is not one of {classes:,} "
                    "classes. Raise --num-classes."
                )
            labels[start + int(label)] = 1
            start += classes

    @cached_property
    def _tables(self) -> NDArray[np.float32]:
        """For each stored channel, the float that each of the 256 levels becomes."""
        scaled = np.tile(np.arange(256.0) * self.scale, (3, 1)).T
        with np.errstate(over="ignore"):
            tables = (scaled - (self.pixel_mean or 0)) / (self.pixel_std or 1)
            return np.ascontiguousarray(tables.T, np.float32)

    def _label_lengths(self, schema: Schema) -> list[int]:
        plain = [schema.label.length] if isinstance(schema.label, fields.Vector) else []
        return list(self.num_classes or plain)

    def side_files(self, entries: Entries, manifest: Manifest, out: Path) -> dict[str, bytes]:
        manifest.sample = {
            "input_shape": [least for least, _ in manifest.shape.values()],
            "label_lengths": self._label_lengths(manifest.schema),
            "one_hot": bool(self.num_classes),
            "channel_order": self.channel_order or "rgb",
            "scale": self.scale,
            "pixel_mean": list(self.pixel_mean or (0,)),
            "pixel_std": list(self.pixel_std or (1,)),
        }
        return {_INI: ini(manifest.sample, [out / str(s.file) for s in manifest.shards])}

    def open_reader(self, store: Store, manifest: Manifest | None) -> Reader:
        assert manifest  # Without one, its files are not taken for a dataset.
        return NNTrainerReader(store.path, manifest)

    def flags_to_remake(self, manifest: Manifest | None) -> list[str]:
        sample = (manifest and manifest.sample) or {}
        names = ("scale", "pixel_mean", "pixel_std", "channel_order")
        options = {name: sample[name] for name in names}
        options |= {"num_classes": sample["label_lengths"]} if sample["one_hot"] else {}
        return [f"{flag(name)}={','.join(map(str, np.ravel(v)))}" for name, v in options.items()]


class NNTrainerReader(Reader):
    """One file's samples, turned back into the pixels and labels that they came from."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self._file, self._sample = pin(path), manifest.sample or {}
        self.classes, self._schema = manifest.classes, manifest.schema
        self._inputs = math.prod(self._sample["input_shape"])
        self._size = 4 * (self._inputs + sum(self._sample["label_lengths"]))
        self._count, spare = divmod(self._file.size, self._size)
        if spare:
            raise ValueError(f"it is truncated, {spare:,} bytes into a sample")

    def __len__(self) -> int:
        return int(self._count)

    def labels(self, index: int) -> Labels:
        lengths = self._sample["label_lengths"]
        floats = self._floats(index, self._inputs, sum(lengths))
        if self._sample["one_hot"]:
            floats = np.array([part.argmax() for part in np.split(floats, np.cumsum(lengths)[:-1])])
        is_class = isinstance(self._schema.label, fields.Class)
        value = int(floats[0]) if is_class else floats.astype(float).tolist()
        return Labels.of(b"", self._schema, lambda *_: value)

    def image(self, index: int) -> Image:
        sample = self._sample
        planes = self._floats(index, 0, self._inputs).reshape(sample["input_shape"])
        scaled = planes.transpose(1, 2, 0) * sample["pixel_std"] + sample["pixel_mean"]
        pixels = np.nan_to_num(scaled / sample["scale"]).round().clip(0, 255).astype("u1")
        return Image(None, pixels if sample["channel_order"] == "rgb" else pixels[..., ::-1])

    def _floats(self, index: int, start: int, count: int) -> NDArray[np.float32]:
        content = self._file.read(index * self._size + 4 * start, 4 * count)
        return np.frombuffer(content, "<f4", count)


def _check_one_hot(entries: Entries, counts: list[int]) -> None:
    field = entries.label_field
    held = field.length if isinstance(field, fields.Vector) else int(bool(field))
    if held != len(counts):
        advice = "Give one count for each label." if held else "Drop --num-classes."
        raise ConvertError(
            f"--num-classes has {text.count(len(counts), 'count')}, but {entries.origin} gives "
            f"each image {text.count(held, 'label')}. {advice}"
        )
    table: NDArray[Any] = entries.main_classes[:, None]
    if isinstance(entries.label, VectorColumn | TagColumn):
        table = entries.label.rows
    invalid = ~((table >= 0) & (table < counts) & (table % 1 == 0))
    if entries.faults:
        invalid[entries.faults.mask] = False  # These are skipped.
    if found := first_invalid(entries, invalid):
        where, row, column = found
        raise ConvertError(
            f"{where}: the label {table[row, column]:.15g} is not a class from 0 to "
            f"{counts[column] - 1:,}. Correct the label, or --num-classes."
        )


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
            value = f'"{file}"' if set(str(file)) & set(";#") else file  # These start a comment.
            lines += ["", f"[{section}]", "type = file", f"path = {value}"]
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
