"""Image files of every kind that people have, and ways to damage them."""

import io
import struct
import zipfile
import zlib
from collections import Counter
from typing import NamedTuple

import cv2
import numpy as np
import pytest
from listing import entries_of, resolved
from PIL import Image
from support import needs_module, photo

from convert.decode import boxes
from convert.decode.base import Work
from convert.decode.cpu import CpuDecoder
from convert.decode.kernel import library
from convert.decode.kernel.decoder import KernelDecoder
from convert.errors import BadImageError
from convert.metrics import Metrics
from convert.system import gpu
from convert.system.gpu import Device
from convert.workers import stages
from convert.workers.assembled import Assembled

END = b"\xff\xd9"
NAME = b"image.jpg"
_PLAIN = {
    "fit": "squash",
    "resample": "linear",
    "srgb": False,
    "background": "none",
    "encode_type": "",
}
DALI_DEVICES = ["dali-cpu", pytest.param("gpu", marks=pytest.mark.gpu)]


def dali_device(name):
    """The device, or a skip."""
    if name == "gpu" and (problems := gpu.problems(gpu.driver(), gpu.dali_builds())):
        pytest.skip(f"needs a GPU: {problems[0].cause}")
    needs_module("nvidia.dali", "pip install nvidia-dali-cuda120")
    return Device(name, 0 if name == "gpu" else None, 8)


def policy(**settings):
    """With pixels as OpenCV gives them, unless the settings ask for more."""
    return resolved(entries_of([NAME], [0]), _PLAIN, **settings).settings.schema.policy


class Stored(NamedTuple):
    """A picture, with the boxes on it."""

    shape: tuple
    pixels: object
    file: bytes | None
    rects: tuple
    box_counts: Counter


def planned(decoder, files, name=NAME, **settings):
    rules = policy(**settings)
    return stages.plan([stages.File(rules, name, data) for data in files], decoder, Metrics())


def through(decoder, files, metrics=None, annotation=None, **settings):
    """What a worker's stages make of each file: a Stored, or a BadImageError."""
    metrics, results = metrics or Metrics(), []
    decoded = stages.decode(planned(decoder, files, **settings), decoder, metrics)
    assembled = (Assembled(None, [step]) if isinstance(step, Work) else step for step in decoded)
    for result in stages.encode(assembled, metrics):
        if not isinstance(result, BadImageError):
            (image,), (picture,), counts = result.images, result.pictures, Counter()
            try:
                rects = boxes.moved(annotation, image.plan, counts) if annotation else ()
                result = Stored(*picture, rects, counts)
            except BadImageError as error:
                result = error
        results.append(result)
    return results


def on_cpu(data, **settings):
    (result,) = through(CpuDecoder(), [data], **settings)
    if isinstance(result, BadImageError):
        raise result
    return result


def kernel_decoder():
    return KernelDecoder(needs_kernel())


def by_opencv(extension, pixels, *options):
    return cv2.imencode(extension, pixels, options)[1].tobytes()


def by_pillow(kind, pixels, mode="RGB", **options):
    image = Image.fromarray(pixels[:, :, ::-1]).convert(mode)
    if mode in ("RGBA", "LA"):
        image.putalpha(Image.fromarray(pixels[:, ::-1, 0]))
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turned(kind, pixels, orientation, order="<"):
    exif = Image.Exif()
    exif.endian, exif[0x0112] = order, orientation
    return by_pillow(kind, pixels, exif=exif)


def segment(marker, content):
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content


def chunk(kind, content, spoil=0):
    checksum = zlib.crc32(kind + content) ^ spoil
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum)


def with_stray_bytes(jpeg):
    at = jpeg.index(b"\xff\xdb")
    return jpeg[:at] + b"\x01\x02\x03" + jpeg[at:]


def with_new_jfif(jpeg):
    """Harmless too, but the decoder's warning about it hides any later one."""
    return jpeg.replace(b"JFIF\0\x01", b"JFIF\0\x07", 1)


def with_thumbnail(jpeg):
    return jpeg[:2] + segment(0xE2, by_opencv(".jpg", photo(9, 8, 8))) + jpeg[2:]


def variants(width=61, height=45):
    bgr = photo(1, width, height)
    deep = bgr.astype(np.uint16) * 256 + photo(2, width, height)
    jpeg = by_opencv(".jpg", bgr)
    sampling = {"411": 0x411111, "422": 0x211111, "440": 0x121111, "444": 0x111111}
    more = {"save_all": True, "append_images": [Image.fromarray(photo(3, width, height))]}
    return {
        "jpeg": jpeg,
        **{
            f"jpeg-{name}": by_opencv(".jpg", bgr, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factors)
            for name, factors in sampling.items()
        },
        "jpeg-restarts": by_opencv(".jpg", bgr, cv2.IMWRITE_JPEG_RST_INTERVAL, 2),
        "jpeg-progressive": by_pillow("JPEG", bgr, progressive=True),
        "jpeg-gray": by_pillow("JPEG", bgr, "L"),
        "jpeg-cmyk": by_pillow("JPEG", bgr, "CMYK"),
        "jpeg-rgb": by_pillow("JPEG", bgr, keep_rgb=True),
        "jpeg-two-frames": by_pillow("MPO", bgr, **more),
        "jpeg-thumbnail": with_thumbnail(jpeg),
        "jpeg-stray-bytes": with_stray_bytes(jpeg),
        "jpeg-stray-bytes-at-end": jpeg[:-2] + b"\x11" * 20 + END,
        "jpeg-trailer": jpeg + b"from a camera",
        "jpeg-new-jfif": with_new_jfif(jpeg),
        **{
            f"png-{mode}": by_pillow("PNG", bgr, mode)
            for mode in ("RGB", "RGBA", "L", "LA", "P", "1")
        },
        "png-transparent-palette": by_pillow("PNG", bgr, "P", transparency=3),
        "png-16": by_opencv(".png", deep),
        "png-16-gray": by_opencv(".png", deep[:, :, 0]),
        "png-animated": by_pillow("PNG", bgr, **more),
        **{f"bmp-{mode}": by_pillow("BMP", bgr, mode) for mode in ("RGB", "RGBA", "P", "1")},
        **{f"ppm-{mode}": by_pillow("PPM", bgr, mode) for mode in ("RGB", "L", "1")},
        "ppm-16": by_opencv(".ppm", deep),
        "ppm-text": by_opencv(".ppm", bgr, cv2.IMWRITE_PXM_BINARY, 0),
        **{f"tiff-{m}": by_pillow("TIFF", bgr, m) for m in ("RGB", "RGBA", "L", "P", "CMYK")},
        "tiff-lzw": by_opencv(".tif", bgr),
        "tiff-16": by_opencv(".tif", deep),
        "tiff-16-gray": by_opencv(".tif", deep[:, :, 0]),
        "webp": by_pillow("WEBP", bgr),
        "webp-lossless": by_pillow("WEBP", bgr, lossless=True),
        "webp-alpha": by_pillow("WEBP", bgr, "RGBA"),
        "gif": by_pillow("GIF", bgr, "P"),
        "gif-animated": by_pillow("GIF", bgr, "P", **more),
    }


def zip_with_unicode_path():
    """As 7-Zip writes it on a Russian Windows."""
    raw, unicode = "a/кот.jpg".encode("cp866"), "a/кот.jpg".encode()
    info = zipfile.ZipInfo("a/xxx.jpg")
    info.extra = struct.pack("<HHBI", 0x7075, 5 + len(unicode), 1, zlib.crc32(raw)) + unicode
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(info, by_opencv(".jpg", photo(0)))
    return file.getvalue().replace(b"a/xxx.jpg", raw)


def needs_kernel():
    """The JPEG kernel, or a skip."""
    return library.load() or pytest.skip(f"needs the JPEG kernel: {library.why_not()}")
