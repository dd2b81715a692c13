"""One row for each output format: what it can hold, and where its code is.

Nothing heavy is imported here, since `--help` and `Job` need this and must be quick.
"""

from dataclasses import dataclass
from typing import Any, Literal

from convert import text


@dataclass(frozen=True)
class FormatInfo:
    """What can be said of a format without importing it."""

    name: str
    title: str
    implementation: str
    """Its subclass of `formats.base.Format`."""
    checker: str = "convert.formats.checksum:file_pieces"
    """Cuts a store into pieces to check, without the heavy imports of the implementation."""
    markers: tuple[str, ...] = ()
    """Patterns of the files by which a store is known without a manifest."""
    shard_is: Literal["folder", "segment", "split", "file"] = "folder"
    """A folder of its own, a file in its split's folder, the one file of a whole split, or a
    file that is named for its split and its number."""
    suffix: str = ""
    """Of such a file."""
    subfolder: str = "."
    """Where such files lie in OUT."""
    shard_names: str = ""
    """A pattern of such files' names, whoever wrote them."""
    recognizer: str = ""
    """Tells by its content whether a file is such a shard."""
    shard_bytes: int | None = None
    """The largest shard, if it has shards unasked."""
    encodings: tuple[str, ...] | None = None
    """The image types that it can hold, if not all."""
    encoded_by_default: bool = False
    raw_order: str | None = None
    """Of the channels in a raw record, unless that is an option."""
    boxes: bool = False
    columns: bool = False
    """It can hold a list's other columns."""
    one_shape: bool = False
    forgiving: bool = False
    """Its consumer takes any labels and any mix of shapes, so they need no warnings."""
    in_order: bool = False
    """Reading its records is cheap only in the order in which they lie."""
    mergeable: bool = False
    mapped: bool = False
    """A store is mapped whole when it is checked."""
    options: tuple[str, ...] = ()
    """The fields of a Job that are for this format alone."""
    extra: str | None = None
    """The optional package that it needs. Our extra for that has the format's name."""


_IMAGE_FILES: dict[str, Any] = {
    "shard_is": "file",
    "shard_bytes": 256_000_000,
    "encodings": ("jpg", "jpeg", "jpe", "png"),
    **dict.fromkeys(("encoded_by_default", "boxes", "columns", "forgiving"), True),
}
_ROWS = (
    FormatInfo(
        "lmdb",
        "LMDB",
        "convert.formats.caffe.format:Lmdb",
        "convert.formats.caffe.lmdb_tree:pieces",
        markers=("data.mdb",),
        raw_order="bgr",
        mergeable=True,
        mapped=True,
    ),
    FormatInfo(
        "leveldb",
        "LevelDB",
        "convert.formats.caffe.format:LevelDb",
        "convert.formats.caffe.leveldb:pieces",
        markers=("CURRENT", "MANIFEST-*"),
        raw_order="bgr",
        mergeable=True,
        extra="plyvel",
    ),
    FormatInfo(
        "webdataset",
        "WebDataset",
        "convert.formats.webdataset.format:WebDataset",
        suffix=".tar",
        shard_names=r".*\.tar",
        recognizer="convert.formats.webdataset.reader:is_shard",
        **_IMAGE_FILES,
    ),
    FormatInfo(
        "parquet",
        "Parquet",
        "convert.formats.parquet.format:Parquet",
        suffix=".parquet",
        subfolder="data",
        shard_names=r".*\.parquet",
        recognizer="convert.formats.parquet.format:is_shard",
        in_order=True,
        extra="pyarrow",
        **_IMAGE_FILES,
    ),
    FormatInfo(
        "tfrecord",
        "TFRecord",
        "convert.formats.tfrecord.format:TFRecord",
        suffix=".tfrecord",
        shard_names=r".*(\.(tfrecords?|tfrec|record)|-[0-9]+-of-[0-9]+)",
        recognizer="convert.formats.tfrecord.reader:is_shard",
        options=("label_offset",),
        **_IMAGE_FILES,
    ),
    FormatInfo(
        "sframe",
        "SFrame",
        "convert.formats.sframe.format:SFrame",
        markers=("dir_archive.ini",),
        shard_is="segment",
        encodings=("jpg", "jpeg", "jpe", "png"),
        encoded_by_default=True,
        boxes=True,
        columns=True,
        forgiving=True,
    ),
    FormatInfo(
        "nntrainer",
        "NNTrainer",
        "convert.formats.nntrainer:NNTrainer",
        shard_is="split",
        suffix=".dat",
        encodings=(),
        one_shape=True,
        options=("scale", "pixel_mean", "pixel_std", "channel_order", "num_classes"),
    ),
)
FORMATS = {row.name: row for row in _ROWS}
DEFAULT = _ROWS[0].name
MERGEABLE = [row.name for row in _ROWS if row.mergeable]
FOR_BOXES = text.either(row.name for row in _ROWS if row.boxes)
FOR_COLUMNS = text.either(row.name for row in _ROWS if row.columns)


def foreign_options(name: str) -> dict[str, str]:
    """The options that do not apply to this format, each with the format that it is for."""
    return {option: row.name for row in _ROWS if row.name != name for option in row.options}
