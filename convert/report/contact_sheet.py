"""A contact sheet: images from all over a dataset, with their labels, boxes and masks."""

import contextlib
import functools
import io
import random
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from convert import text
from convert.dataset.find import DatasetInfo
from convert.dataset.records import RecordError, Records
from convert.errors import ConvertError, log
from convert.fields import CAPTION
from convert.formats.record import Labels
from convert.system import disk

_IMAGES, _COLUMNS, SIDE, _CAPTION, GAP = 48, 8, 160, 18, 6
_BACKGROUND, _TEXT, _BOX = (32, 32, 32), (235, 235, 235), (255, 214, 0)
_MOST_LETTERS = 80
_HUES = np.array([233, 67, 151])  # Each class gets its multiple of these.


def spread(length: int, most: int) -> list[int]:
    """Positions from all over a dataset, and the same on every call."""
    return sorted(random.Random(0).sample(range(length), min(most, length)))


def caption(labels: Labels) -> str:
    texts = {title: cell for title, cell in labels.cells.items() if cell and isinstance(cell, str)}
    if said := texts.get(CAPTION) or texts.get("text"):
        start = f"{labels.class_name}: " if labels.class_name else ""
        return text.show(" ".join((start + said).split()))
    if labels.rects is not None:
        return text.count(len(labels.rects), "box")
    if labels.values:
        return " ".join(f"{value:g}" for value in labels.values[:20])
    if labels.class_name is not None:
        return text.show(labels.class_name)
    return text.show(labels.name.rpartition(b"/")[2]) if labels.label is None else str(labels.label)


def eight_bit(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    """Floats have no fixed range, so theirs is stretched."""
    if pixels.dtype == np.uint8:
        return pixels
    finite = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
    stretched: NDArray[np.float64] = (finite - finite.min()) * (255 / (np.ptp(finite) or 1))
    return stretched.round().astype(np.uint8)


def thumbnail(pixels: NDArray[Any], labels: Labels, side: int) -> Image.Image:
    """The image with its boxes drawn, its longer edge `side` pixels long."""
    image = _colour(pixels)
    width, height = image.size
    scale = side / max(width, height)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    image = image.resize(size, Image.Resampling.NEAREST if scale > 2 else Image.Resampling.BILINEAR)
    pen, font = ImageDraw.Draw(image), _font(11)
    for rect in labels.rects or ():
        edges = np.nan_to_num([rect.left, rect.top, rect.left + rect.width, rect.top + rect.height])
        left, top, right, bottom = np.clip(edges * scale, 0, [size[0] - 1, size[1] - 1] * 2)
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=_BOX, width=2)
        at, title = (left + 2, max(0, top - 13)), text.show(rect.label)[:_MOST_LETTERS]
        pen.text(at, title, _BOX, font, stroke_width=1, stroke_fill=_BACKGROUND)
    return image


def draw_sheet(info: DatasetInfo, path: Path) -> None:
    records = Records(info)
    if not (chosen := spread(len(records), _IMAGES)):
        raise ConvertError(f"{text.show(records.info.path)} holds no records to draw.")
    across, down = SIDE + GAP, SIDE + _CAPTION + GAP
    columns, rows = min(_COLUMNS, len(chosen)), -(-len(chosen) // _COLUMNS)
    sheet = Image.new("RGB", (GAP + columns * across, GAP + rows * down), _BACKGROUND)
    for at, index in enumerate(chosen):
        row, column = divmod(at, _COLUMNS)
        sheet.paste(_cell(records, index), (GAP + column * across, GAP + row * down))
    content = io.BytesIO()
    sheet.save(content, "PNG", compress_level=3)
    with disk.writing(path):
        disk.make_folder(path.absolute().parent)
        disk.replace(path, content.getvalue())


def _cell(records: Records, index: int) -> Image.Image:
    """An image above its caption, which ends at the cell's edge."""
    cell = Image.new("RGB", (SIDE, SIDE + _CAPTION), _BACKGROUND)
    try:
        labels = records.labels(index)
        image, title = thumbnail(_with_files(records, index), labels, SIDE), caption(labels)
        cell.paste(image, ((SIDE - image.width) // 2, (SIDE - image.height) // 2))
    except RecordError as error:
        log.warning(error)
        title = "cannot be read"
    ImageDraw.Draw(cell).text((0, SIDE + 2), title[:_MOST_LETTERS], _TEXT, _font(13))
    return cell


def _with_files(records: Records, index: int) -> NDArray[Any]:
    """The image with its masks laid over it in colours, and its pairs to its right."""
    files = (records.decoded(index, *file) for file in records.files_of(index).items())
    if not (others := [pixels for pixels in files if isinstance(pixels, np.ndarray)]):
        return records.rgb(index)
    image, pairs = _colour(records.rgb(index)), []
    for pixels in others:
        if pixels.ndim == 2:
            tint = Image.fromarray((pixels[..., None] * _HUES % 256).astype(np.uint8))
            shown = Image.fromarray(np.where(pixels, 150, 0).astype(np.uint8))
            image.paste(tint.resize(image.size, 0), mask=shown.resize(image.size, 0))
        else:
            pairs.append(np.asarray(_colour(pixels).resize(image.size)))
    return np.hstack([np.asarray(image), *pairs])


def _colour(pixels: NDArray[Any]) -> Image.Image:
    pixels = eight_bit(pixels)
    colours = pixels[:, :, :3] if pixels.shape[2] >= 3 else pixels[:, :, 0]
    return Image.fromarray(colours).convert("RGB")


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's own font has little beyond ASCII, so the system's come first."""
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf"):
        with contextlib.suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)
