"""What WebDataset, Parquet and TFRecord share: upright image files, in many shards."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Literal, NamedTuple, Self

from convert.column import Kind
from convert.decode import loaders
from convert.decode.base import ImagePolicy
from convert.decode.header import Header, jpeg_segments
from convert.entries import Entries
from convert.errors import UsageError, log
from convert.formats.base import Format, is_sorted_by_class
from convert.formats.manifest import Manifest, ShardEntry
from convert.job import Job
from convert.picture import Shape
from convert.plan import Shard

DEFAULT_SPLIT = "train"
"""The split name that loaders see when a dataset has no splits."""
_MODES = ("1", "L", "P", "RGB", "RGBA")
_PILLOWS_OTHER_TYPES = ("WEBP", "TIFF", "BMP", "GIF", "PPM")
_PPM_NAMES = (b".ppm", b".pgm", b".pbm", b".pnm")
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)


class Fields(NamedTuple):
    """What each record holds beside its image."""

    labels: Literal["none", "one", "several", "boxes"]
    classes: tuple[str, ...]
    columns: dict[str, Kind]
    number_of: dict[str, int]
    """Each class's number, by the name that a box has for it."""

    @classmethod
    def of(cls, entries: Entries) -> Self:
        classes = tuple(unique_names(list(map(utf8, entries.classes or ()))))
        columns = {utf8(title): column.kind for title, column in entries.columns.items()}
        numbers = {name: number for number, name in enumerate(entries.classes or ())}
        if entries.boxes or entries.values is not None:
            return cls("boxes" if entries.boxes else "several", classes, columns, numbers)
        return cls("one" if entries.labelled else "none", classes, columns, numbers)


class ImageFileFormat(Format):
    """A format whose records are encoded image files, in numbered shards."""

    own_names: str
    """A regular expression for the paths of all that it writes in OUT."""
    image_library: Literal["TensorFlow", "Pillow"] = "Pillow"
    streams = True
    """Its consumer reads each shard in order, and shuffles only within a buffer."""
    has_one_type = False
    """Its consumer needs all the files of a dataset to be of the same type."""

    @abstractmethod
    def file_name(self, shard: Shard) -> str: ...

    def prepare(self, job: Job, entries: Entries) -> Job:
        for name in job.split or ():
            if name == "all" or "-" in name:
                raise UsageError(
                    f"{self.info.title}'s loaders cannot take a split called {name!r}. Choose a "
                    "name other than 'all', without a hyphen."
                )
        job = super().prepare(job, entries)
        return replace(job, encode_type="jpg") if job.quality and not job.encode_type else job

    def advise(self, job: Job, entries: Entries) -> None:
        keeps_order = entries.unit == "record" and not job.shuffle  # A dataset does, by default.
        if self.streams and keeps_order and is_sorted_by_class(entries):
            log.warning(
                f"{entries.origin} is sorted by class, and {self.info.title} is shuffled only "
                "within a buffer as it is read. For a training set, add --shuffle."
            )

    def image_policy(self, job: Job) -> ImagePolicy:
        policy = super().image_policy(job)._replace(lossy_as_jpeg=bool(job.resize))
        return policy._replace(exif_in_any_format=True, keeps=can_keep_file)

    def record_size(self, job: Job, shape: Shape) -> None:
        return None

    def stored_size(self, entries: Entries, record: int) -> float:
        return record

    def is_own_name(self, path: PurePath) -> bool:
        return bool(re.fullmatch(self.own_names, path.as_posix()))


def can_keep_file(policy: ImagePolicy, name: bytes, data: bytes, header: Header) -> bool:
    """Whether a JPEG or a PNG needs no change. Loaders differ on CMYK and arithmetic coding."""
    wanted = policy.encode_type.lower().removeprefix(".")
    if header.kind not in ("JPEG", "PNG") or not _has_wanted_pixels(policy, header):
        return False
    if wanted and wanted.startswith("jp") != (header.kind == "JPEG"):
        return False
    if header.kind == "PNG" or header.baseline:
        return True
    return any(m in _HUFFMAN_FRAMES for m, _, _ in jpeg_segments(data))


def can_keep_for_pillow(policy: ImagePolicy, name: bytes, data: bytes, header: Header) -> bool:
    """The same for all the types that every build of Pillow decodes."""
    if header.kind not in _PILLOWS_OTHER_TYPES or policy.encode_type or policy.size:
        return can_keep_file(policy, name, data, header)
    if header.kind == "PPM" and not name.lower().endswith(_PPM_NAMES):
        return False  # That is how raw pixels come from a dataset.
    if header.bits > 8 or not _has_wanted_pixels(policy, header):
        return False
    return loaders.suits_pillow(policy.as_stored(data, header), header)


def _has_wanted_pixels(policy: ImagePolicy, header: Header) -> bool:
    if header.mode not in _MODES or header.orientation != 1:
        return False
    fixes_channels = policy.gray or policy.size or policy.for_mean
    if fixes_channels and header.channels != (1 if policy.gray else 3):
        return False
    return policy.size in (None, header.size)


def extension(job: Job) -> str:
    return "png" if "png" in job.encode_type.lower() else "jpg"


def pillow_mode(gray: bool) -> str:
    """The mode that a loader must decode to, since a colour dataset may keep gray files."""
    return "L" if gray else "RGB"


def by_split(manifest: Manifest) -> dict[str, list[ShardEntry]]:
    return {shards[0].split or DEFAULT_SPLIT: shards for shards in manifest.by_folder().values()}


def nonempty_splits(manifest: Manifest) -> dict[str, list[ShardEntry]]:
    """Loaders fail on a shard, or a split, whose images were all skipped."""
    splits = {name: [s for s in shards if s.written] for name, shards in by_split(manifest).items()}
    return {name: shards for name, shards in splits.items() if shards}


def utf8(name: str | bytes) -> str:
    """Loaders raise on bytes that are not UTF-8, so those become backslash escapes."""
    raw = name if isinstance(name, bytes) else name.encode("utf-8", "surrogateescape")
    return raw.decode("utf-8", "backslashreplace")


def unique_names(names: Sequence[str]) -> list[str]:
    """Loaders refuse two classes of one name, so the later one gets its number."""
    seen: dict[str, None] = {}
    for number, name in enumerate(names):
        while not name or name in seen:
            name = f"{name} ({number})".lstrip()
        seen[name] = None
    return list(seen)
