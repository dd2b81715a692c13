"""What WebDataset, Parquet and TFRecord share: upright image files, in many shards."""

import re
from collections.abc import Collection
from pathlib import PurePath
from typing import ClassVar

from convert import fields
from convert.decode import loaders
from convert.decode.encode import as_stored
from convert.decode.filetypes import jpeg
from convert.decode.header import Header
from convert.entries import Entries
from convert.errors import UsageError, log
from convert.fields import Schema
from convert.formats.base import Format, is_sorted_by_class
from convert.formats.manifest import Manifest, ShardEntry
from convert.plan import Shard
from convert.settings import ImagePolicy

DEFAULT_SPLIT = "train"
"""The split name that loaders see when a dataset has no splits."""
_MODES = ("1", "L", "P", "RGB", "RGBA")
_PILLOWS_OTHER_TYPES = ("WEBP", "TIFF", "BMP", "GIF", "PPM")
_PPM_NAMES = (b".ppm", b".pgm", b".pbm", b".pnm")
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)


class ImageFileFormat(Format):
    """A format whose records are encoded image files, in numbered shards."""

    own_names: ClassVar[str]
    """A regular expression for the paths of all that it writes in OUT."""
    image_library: ClassVar[str] = "Pillow"
    keeps_box_members: ClassVar[bool] = True
    streams: ClassVar[bool] = True
    """Its consumer reads each shard in order, and shuffles only within a buffer."""

    def file_name(self, shard: Shard) -> str:
        return numbered_name(shard.split, shard.number, shard.count)

    def image_policy(self, policy: ImagePolicy) -> ImagePolicy:
        return policy._replace(lossy_as_jpeg=bool(policy.resize), keeps=can_keep_file)

    def check(self, entries: Entries, schema: Schema, splits: Collection[str]) -> None:
        for name in splits:
            if name == "all" or "-" in name:
                raise UsageError(
                    f"{self.info.title}'s loaders cannot take a split called {name!r}. Choose a "
                    "name other than 'all', without a hyphen. If it is the source's, add "
                    "--join-splits."
                )
        super().check(entries, schema, splits)

    def advise(self, entries: Entries, is_shuffled: bool) -> None:
        keeps_order = entries.unit == "record" and not is_shuffled  # A dataset does, by default.
        if self.streams and keeps_order and is_sorted_by_class(entries):
            log.warning(
                f"{entries.origin} is sorted by class, and {self.info.title} is shuffled only "
                "within a buffer as it is read. For a training set, add --shuffle."
            )

    def is_own_name(self, path: PurePath, splits: Collection[str]) -> bool:
        return bool(re.fullmatch(self.own_names, path.as_posix()))


def numbered_name(split: str | None, number: int, count: int) -> str:
    return f"{split or DEFAULT_SPLIT}-{number:05d}-of-{count:05d}"


def can_keep_file(policy: ImagePolicy, name: bytes, data: bytes, header: Header) -> bool:
    """Whether a file needs no change. Loaders differ on CMYK and arithmetic coding."""
    if (wanted := policy.file_type) == "webp":
        return header.kind == "WEBP" and _suits_pillow(policy, data, header)
    if header.kind not in ("JPEG", "PNG") or not _has_wanted_pixels(policy, header):
        return False
    if wanted and wanted.startswith("jp") != (header.kind == "JPEG"):
        return False
    if header.kind == "PNG" or header.by_kernel:
        return True
    return any(m in _HUFFMAN_FRAMES for m, _, _ in jpeg.segments_of(data))


def can_keep_for_pillow(policy: ImagePolicy, name: bytes, data: bytes, header: Header) -> bool:
    """The same for all the types that every build of Pillow decodes."""
    if header.kind not in _PILLOWS_OTHER_TYPES or policy.encode_type or policy.resize:
        return can_keep_file(policy, name, data, header)
    if header.kind == "PPM" and not name.lower().endswith(_PPM_NAMES):
        return False
    return _suits_pillow(policy, data, header)


def _suits_pillow(policy: ImagePolicy, data: bytes, header: Header) -> bool:
    if header.bits > 8 or not _has_wanted_pixels(policy, header):
        return False
    return loaders.suits_pillow(as_stored(policy, data, header), header)


def _has_wanted_pixels(policy: ImagePolicy, header: Header) -> bool:
    if header.mode not in _MODES or header.orientation != 1:
        return False
    fixes_channels = policy.gray or policy.resize or policy.for_mean
    return not fixes_channels or header.channels == (1 if policy.gray else 3)


def pillow_mode(field: fields.Image) -> str:
    """The mode that a loader must decode to, since a colour dataset may keep gray files."""
    return "L" if field.policy.gray else "RGB"


def by_split(manifest: Manifest) -> dict[str, list[ShardEntry]]:
    return {shards[0].split or DEFAULT_SPLIT: shards for shards in manifest.by_folder().values()}


def nonempty_splits(manifest: Manifest) -> dict[str, list[ShardEntry]]:
    """Loaders fail on a shard, or a split, whose images were all skipped."""
    splits = {name: [s for s in shards if s.written] for name, shards in by_split(manifest).items()}
    return {name: shards for name, shards in splits.items() if shards}
