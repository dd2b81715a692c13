"""What every decoder is told, and what it gives back."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from convert.decode import geometry, loaders, metadata
from convert.decode.header import Header
from convert.entries import Row
from convert.errors import BadImageError
from convert.picture import Picture, Pixels, Shape
from convert.stats import Metrics


class ImagePolicy(NamedTuple):
    """What is to become of each image: the job's settings, as its format reads them."""

    size: tuple[int, int] | None = None
    fit: str = "squash"
    resample: str = "linear"
    gray: bool = False
    srgb: bool = False
    """Decoded pixels are converted by the file's colour profile."""
    range: tuple[float, float] | None = None
    """The samples of a deep, signed or floating-point image that become 0 and 255."""
    box_frame: str = "stored"
    check_jpegs: bool = True
    for_mean: bool = False
    """The pixels are needed even where a file is stored."""
    encoded: bool = False
    encode_type: str = ""
    quality: int | None = None
    keep_metadata: bool = False
    lossy_as_jpeg: bool = False
    """Without an `encode_type`, a lossy WebP or an AVIF becomes a JPEG, and not a PNG."""
    type_from_name: bool = False
    """Without an `encode_type`, a file's extension tells, and not its content."""
    exif_in_any_format: bool = False
    """The orientation must be known outside JPEG too, as boxes or kept files depend on it."""
    planar: bool = True
    rgb: bool = False
    """The order in which raw pixels are stored, for a decoder that can make it at no cost."""
    background: str | None = None
    """The colour that shows through transparency. Without one, alpha is dropped."""
    keeps: "Callable[[ImagePolicy, bytes, bytes, Header], bool] | None" = None
    """Whether a file with this name, content and header may be stored as it is."""

    def reduction(self, upright: geometry.Size) -> int:
        """The factor by which a JPEG of this size is reduced as it is decoded."""
        return geometry.reduction(upright, self.size, self.fit) if self.resample == "fast" else 1

    def keeps_file(self, name: bytes, data: bytes, header: Header) -> bool:
        if not self.encoded or self.quality is not None or self.keeps is None:
            return False
        if header.bits > 16 or header.only_opencv or header.misread or _is_animated_webp(data):
            return False
        if (page := header.page) and (page.rare_compression or page.in_front(data) is not data):
            return False
        if header.transparent and self.background:
            return False
        is_safe = self.keep_metadata or metadata.can_strip(data, header)
        return is_safe and self.keeps(self, name, data, header)

    def as_stored(self, data: bytes, header: Header) -> bytes:
        """A file that is kept. Types come from names only for Caffe, which reads no metadata."""
        if not self.keep_metadata:
            data = metadata.stripped(data, header)
            if header.kind == "JPEG":  # Nothing is left that a loader could trip on.
                return data
        return loaders.mended(data, header, for_pillow=not self.type_from_name)


def _is_animated_webp(data: bytes) -> bool:
    """Caffe's OpenCV cannot read one."""
    return data.startswith(b"WEBPVP8X", 8) and bool(data[20] & 0x02)


Room = Callable[[Row, Shape], Pixels | None]
"""Gives the place of a row's raw pixels inside its record, while the ring's slot has room."""


class Decoder(Protocol):
    """Turns files into pictures, under an image policy."""

    bytes_at_once: int
    """It is given files up to this size together. With 0, one at a time."""

    def pictures(
        self, items: list[tuple[Row, bytes]], metrics: Metrics, room: Room | None = None
    ) -> Iterator[Picture | BadImageError]:
        """One result for each item, in order."""
