"""One row for each output format: what it can hold, and where its code is.

Nothing heavy is imported here, since `--help` and `Job` need this and must be quick.
"""

import os
import posixpath
from dataclasses import dataclass
from functools import cache
from typing import Any

from convert import text
from convert.errors import UsageError
from convert.paths import PathLike

MAX_SHARDS = 100_000  # Their names have five digits.
DEVICES = {
    "cpu": "Every core.",
    "gpu": "An NVIDIA GPU, through DALI. Pixels differ slightly.",
    "dali-cpu": "DALI's CPU operators, for testing.",
}
ENCODE_TYPES = ("jpg", "jpeg", "jpe", "png", "bmp", "tif", "tiff", "webp", "ppm", "pgm", "pnm")
LOSSY_TYPES = ("jpg", "jpeg", "jpe", "webp")


@dataclass(frozen=True)
class FormatInfo:
    """A format's properties, which are known without importing its code."""

    name: str
    title: str
    purpose: str
    """For the help."""
    implementation: str
    """Its subclass of `formats.base.Format`."""
    checker: str = "convert.formats.checksum:file_check_tasks"
    """Splits a store into pieces for `verify`, without the implementation's heavy imports."""
    markers: tuple[str, ...] = ()
    """Glob patterns of the files that identify a store without a manifest."""
    store_files: str = ""
    """A regular expression for the files in a store that is a folder."""
    shard_folder: str = "."
    """The folder in OUT that holds a shard. It may depend on the {split} and the {shard}."""
    has_shards: bool = True
    """If not, its consumer reads each split from one file."""
    suffix: str = ""
    """The extension of a shard that is a file."""
    other_endings: tuple[str, ...] = ()
    """What else people call a dataset of this format, beside its suffix and its name."""
    largest_file: int | None = None
    """The most bytes of a shard that its consumer reads without loss."""
    shard_names: str = ""
    """A regular expression for the names of shard files, ours or another program's."""
    recognizer: str = ""
    """A function that tells from its content whether a file is a shard."""
    shard_bytes: int | None = None
    """The default size of a shard, for a format that is sharded by default."""
    encodings: tuple[str, ...] | None = None
    """The image types that it can hold, if not all."""
    encoded_by_default: bool = False
    raw_order: str | None = None
    """The channel order of raw records, unless --channel-order sets it."""
    holds_pixels: bool = True
    """If not, it holds only image files."""
    tolerant_consumer: bool = False
    """Its consumer takes any labels and any mix of shapes, so they need no warnings."""
    in_order: bool = False
    """Its records are cheap to read only in sequence."""
    checks_records: bool = False
    """Its reader finds damage by checksums in the shard itself."""
    manifest_keys: tuple[str, ...] = ()
    """The fields of the manifest without which its records cannot be read."""
    checkpoints: bool = True
    """Part of a shard can be saved. If not, the shard is the unit of resume."""
    mapped: bool = False
    """A whole store is memory-mapped when it is checked."""
    package: str | None = None
    """The optional package that it needs. The pip extra that installs it has the format's name."""

    @property
    def has_split_folders(self) -> bool:
        """If not, the names of its files tell their split."""
        return "{split}" in self.shard_folder

    def folder_of(self, split: str | None, number: int | None) -> str:
        """`number` is None for a split that is not cut into shards."""
        shard = "." if number is None else f"shard-{number:05d}"
        return posixpath.normpath(self.shard_folder.format(split=split or ".", shard=shard))


_JPEG_OR_PNG = ("jpg", "jpeg", "jpe", "png")
_IMAGE_FILES: dict[str, Any] = {
    "holds_pixels": False,
    "shard_bytes": 256_000_000,
    "encoded_by_default": True,
    "tolerant_consumer": True,
}
_ROWS = (
    FormatInfo(
        "lmdb",
        "LMDB",
        "One memory-mapped store of Datums, for Caffe.",
        "convert.formats.caffe.format:Lmdb",
        "convert.formats.caffe.lmdb_tree:check_tasks",
        markers=("data.mdb",),
        other_endings=(".mdb",),
        store_files=r"data\.mdb|lock\.mdb",
        shard_folder="{split}/{shard}",
        raw_order="bgr",
        mapped=True,
    ),
    FormatInfo(
        "leveldb",
        "LevelDB",
        "The same records in Caffe's other store.",
        "convert.formats.caffe.format:LevelDb",
        "convert.formats.caffe.leveldb:check_tasks",
        markers=("CURRENT", "MANIFEST-*"),
        store_files=r"CURRENT|LOCK|LOG(\.old)?|MANIFEST-\d+|\d{6,7}\.(ldb|sst|log|dbtmp)",
        shard_folder="{split}/{shard}",
        raw_order="bgr",
        package="plyvel",
    ),
    FormatInfo(
        "webdataset",
        "WebDataset",
        "Tars of image files, for streaming to PyTorch.",
        "convert.formats.webdataset.format:WebDataset",
        suffix=".tar",
        shard_names=r".*\.tar",
        recognizer="convert.formats.webdataset.reader:is_shard",
        encodings=(*_JPEG_OR_PNG, "webp"),
        **_IMAGE_FILES,
    ),
    FormatInfo(
        "parquet",
        "Parquet",
        "Tables of image files, for Hugging Face datasets.",
        "convert.formats.parquet.format:Parquet",
        suffix=".parquet",
        shard_folder="data",
        shard_names=r".*\.parquet",
        recognizer="convert.formats.parquet.format:is_shard",
        in_order=True,
        checks_records=True,
        checkpoints=False,
        package="pyarrow",
        encodings=(*_JPEG_OR_PNG, "webp"),
        **_IMAGE_FILES,
    ),
    FormatInfo(
        "tfrecord",
        "TFRecord",
        "Examples with image files, for TensorFlow.",
        "convert.formats.tfrecord.format:TFRecord",
        suffix=".tfrecord",
        other_endings=(".tfrecords", ".tfrec", ".record"),
        shard_names=r".*(\.(tfrecords?|tfrec|record)|-[0-9]+-of-[0-9]+)",
        recognizer="convert.formats.tfrecord.reader:is_shard",
        checks_records=True,
        encodings=_JPEG_OR_PNG,
        **_IMAGE_FILES,
    ),
    FormatInfo(
        "sframe",
        "SFrame",
        "A table of images, for Turi Create.",
        "convert.formats.sframe.format:SFrame",
        markers=("dir_archive.ini",),
        shard_folder="{split}",
        encodings=_JPEG_OR_PNG,
        encoded_by_default=True,
        tolerant_consumer=True,
    ),
    FormatInfo(
        "nntrainer",
        "NNTrainer",
        "Samples of float32, for NNTrainer.",
        "convert.formats.nntrainer:NNTrainer",
        has_shards=False,
        manifest_keys=("sample",),
        suffix=".dat",
        largest_file=2**32 - 1,  # It cuts a file's size to 32 bits before it counts the samples.
        encodings=(),
    ),
)
FORMATS = {row.name: row for row in _ROWS}
DEFAULT = _ROWS[0].name


@cache
def plain_type(encode_type: str) -> str:
    """Caffe takes an image type in any case, and with or without its dot."""
    return encode_type.lower().removeprefix(".")


def check_ending(out: PathLike, to: str) -> None:
    """Refuse an output that is named like a dataset of another format."""
    name = os.fspath(out).rstrip("/").lower()
    for row in _ROWS:
        endings = filter(None, (row.suffix, f".{row.name}", *row.other_endings))
        if row.name != to and name.endswith(tuple(endings)):
            raise UsageError(
                f"{text.show(out)} is named like {row.title}, but the format is {to}. Give "
                f"--to {row.name}, or another name."
            )
