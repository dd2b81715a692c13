"""Opening a file with Pillow, whose settings belong to the program that imports us.

`Image.open` would apply Pillow's limit on pixels, which is below ours, and only a global lifts it.
So each format's class is called directly.
"""

import importlib
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from convert.decode import memory
from convert.decode.filetypes import png
from convert.decode.geometry import Size
from convert.errors import BadImageError

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

# Pillow knows more, but some start outside programs, as EPS does.
_PLUGINS = re.compile(
    rb"(?P<Png>\x89PNG)|(?P<Jpeg>\xff\xd8\xff)|(?P<Bmp>BM)|(?P<Ppm>P[0-6fy])|(?P<Gif>GIF8[79]a)"
    rb"|(?P<Tiff>(?:II|MM)(?:[*+]\0|\0[*+]))|(?P<WebP>RIFF....WEBPVP8)"
    rb"|(?P<Jpeg2K>\xff\x4f\xff\x51|\0\0\0\x0cjP  )|(?P<Avif>....ftyp(?:avi[fs]|m[is]f1))",
    re.DOTALL,
)
_TIFF_WIDTH, _TIFF_HEIGHT = 256, 257


def opened(data: bytes) -> "ImageFile":
    """Raises SyntaxError if Pillow does not know the file, and all kinds of errors on damage."""
    if not (match := _PLUGINS.match(data)):
        raise SyntaxError("it is in no format that Pillow reads")
    try:
        plugin = importlib.import_module(f"PIL.{match.lastgroup}ImagePlugin")
    except ModuleNotFoundError:
        raise SyntaxError("this version of Pillow does not read its format") from None
    image: ImageFile = getattr(plugin, f"{match.lastgroup}ImageFile")(io.BytesIO(data))
    return image


def load(image: Any) -> None:
    if image.format == "TIFF":  # It checks the limit again, unless it has its memory already.
        from PIL import Image

        size = image.tag_v2[_TIFF_WIDTH], image.tag_v2[_TIFF_HEIGHT]
        image.im = Image.new(image.mode, size, None).im
    image.load()


@contextmanager
def loaded(data: bytes, kind: str, size: Size) -> Iterator["ImageFile"]:
    """The decoded image, or BadImageError. Pillow turns a TIFF upright, and no other format."""
    try:
        if kind == "PNG":  # Decoding alone would not look at the checksums.
            opened(data := png.without_metadata(data)).verify()
        with opened(data) as image:
            image.info.pop("xmp", None)  # Only EXIF turns an image, as in OpenCV.
            load(image)
            yield image
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise all kinds on damaged input.
        memory.check_room(size)
        raise BadImageError(f"the {kind} is truncated or damaged: {error}") from None
