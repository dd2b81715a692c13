"""One row for each output format: what it can hold, and where its code is.

Only the standard library is imported here, since `--help` and `Job` need this and must be quick.
"""

from dataclasses import dataclass
from typing import Literal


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
    shard_is: Literal["folder", "segment", "split"] = "folder"
    """A folder of its own, a file in its split's folder, or the one file of a whole split."""
    suffix: str = ""
    """Of that one file."""
    encodings: tuple[str, ...] | None = None
    """The image types that it can hold, if not all."""
    encoded_by_default: bool = False
    boxes: bool = False
    one_shape: bool = False
    forgiving: bool = False
    """Its consumer takes any labels and any mix of shapes, so they need no warnings."""
    mergeable: bool = False
    mapped: bool = False
    """A store is mapped whole when it is checked."""
    options: tuple[str, ...] = ()
    """The fields of a Job that are for this format alone."""
    extra: str | None = None
    """The optional package that it needs."""


_ROWS = (
    FormatInfo(
        "lmdb",
        "LMDB",
        "convert.formats.caffe.format:Lmdb",
        "convert.formats.caffe.lmdb_tree:pieces",
        markers=("data.mdb",),
        mergeable=True,
        mapped=True,
    ),
    FormatInfo(
        "leveldb",
        "LevelDB",
        "convert.formats.caffe.format:LevelDb",
        "convert.formats.caffe.leveldb:pieces",
        markers=("CURRENT", "MANIFEST-*"),
        mergeable=True,
        extra="plyvel",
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
FOR_BOXES = " or ".join(row.name for row in _ROWS if row.boxes)


def foreign_options(name: str) -> dict[str, str]:
    """The options that do not apply to this format, each with the format that it is for."""
    return {option: row.name for row in _ROWS if row.name != name for option in row.options}
