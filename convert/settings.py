"""The parts of a job's settings. A field gets the value of the option that has its name."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from convert.catalog import plain_type

MANY_SIZES = ("shorter", "longer", "bucket")
"""The fits under which a record's size depends on its image."""
SIZE_FIELDS = ("width", "height", "original_width", "original_height")


class ImagePolicy(NamedTuple):
    """What is to become of each image. The last five fields are for the format to set."""

    resize: tuple[int, int] | None = None
    """Width, height."""
    fit: str = "squash"
    upscale: bool = True
    bucket_step: int = 64
    bucket_sides: tuple[int, int] = (0, 0)
    min_size: int | None = None
    max_aspect: float | None = None
    size_fields: tuple[str, ...] = ()
    """Those of SIZE_FIELDS that a worker fills in."""
    resample: str = "linear"
    gray: bool = False
    srgb: bool = False
    range: tuple[float, float] | None = None
    background: str | None = None
    """Without one, alpha is dropped."""
    box_frame: str = "stored"
    check_jpegs: bool = True
    encoded: bool = False
    encode_type: str = ""
    quality: int | None = None
    keep_metadata: bool = False
    for_mean: bool = False
    for_transform: bool = False
    """For each of these two, the pixels are needed even where a file is stored."""
    pad_value: int | None = None
    """Only a mask has one."""

    lossy_as_jpeg: bool = False
    """Without an `encode_type`, a lossy WebP or an AVIF becomes a JPEG, and not a PNG."""
    type_from_name: bool = False
    """Without an `encode_type`, a file's extension tells, and not its content."""
    planar: bool = True
    """Raw pixels are stored one channel after another."""
    rgb: bool = False
    """The order in which raw pixels are stored, for a decoder that can make it at no cost."""
    keeps: Callable[[Any, bytes, bytes, Any], bool] | None = None
    """Whether a file may be stored as it is, from this policy and its name, content and header."""

    @property
    def shape(self) -> tuple[int, int, int] | None:
        """Channels, height and width, if they are the same for every image."""
        if self.resize is None or self.fit in MANY_SIZES or self.for_transform:
            return None
        return 1 if self.gray else 3, self.resize[1], self.resize[0]

    @property
    def usual_values(self) -> int | None:
        """The samples of an image, to within a small factor, if the size tells."""
        if self.resize is None or self.fit == "shorter":
            return None
        return (1 if self.gray else 3) * self.resize[0] * self.resize[1]

    @property
    def needs_pixels(self) -> bool:
        return self.for_mean or self.for_transform

    @property
    def reduces(self) -> bool:
        """Whether a large JPEG is decoded at a smaller scale."""
        return self.resample in ("draft", "fast")

    @property
    def antialiases(self) -> bool:
        return self.resample in ("antialias", "draft")

    @property
    def keeps_files(self) -> bool:
        """Whether nearly every file is stored as it is, and only checked."""
        return self.encoded and not self.resize and self.quality is None

    @property
    def file_type(self) -> str:
        """`encode_type` as a plain extension."""
        return plain_type(self.encode_type)


class Sharding(NamedTuple):
    """Where each record goes."""

    split: Mapping[str, float] | None = None
    divides_train: Mapping[str, float] | None = None
    """Where `split` has the source's own splits: the shares of those that come of its first."""
    split_stable: bool = True
    seed: int = 0
    shuffle: bool = False
    shards: int | None = None
    shard_size: int | str | None = None


class Transform(NamedTuple):
    """The user's function, in a form that any process can take."""

    pickled: bytes
    seed: int


class Runtime(NamedTuple):
    """How a job is carried out. None of this changes a record, so a resume may change it."""

    device: str
    gpus: tuple[int, ...] | None
    workers: int | None
    readers: int | None
    read_order: str
    cluster: str | None
    on_error: str
    max_skipped: int | str | None
    check_size: bool
    check_space: bool
    checkpoint_seconds: float
    image_timeout: float
