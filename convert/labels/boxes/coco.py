"""Boxes in JSON: COCO's, and Create ML's."""

import json
from collections.abc import Callable
from typing import Any

from convert import text
from convert.entries import Entries
from convert.errors import ConvertError, log
from convert.labels.boxes.builder import BoxesBuilder, around, number
from convert.labels.classes import Classes
from convert.labels.lines import LineError
from convert.labels.textfile import as_text

Item = dict[str, Any]
_CREATE_ML_NAMES = ("image", "imagefilename", "imageFilename", "imageFileName", "path")


def parse_json(content: bytes, origin: str, classes: Classes | None) -> Entries:
    document, builder = _load(content, origin), BoxesBuilder(origin, classes)
    if isinstance(document, list):
        _each(document, "item ", origin, lambda item, at: _create_ml(item, at, builder))
    elif isinstance(document, dict) and "images" in document:
        _coco(document, origin, builder)
    else:
        raise ConvertError(
            f'{origin}: this is neither COCO JSON, which has "images", nor Create ML JSON, which '
            "is an array."
        )
    return builder.entries()


def _load(content: bytes, origin: str) -> Any:
    def without_outlines(item: Item) -> Item:  # They are most of COCO, and of its memory.
        item.pop("segmentation", None)
        return item

    try:
        return json.loads(as_text(content), object_hook=without_outlines)
    except json.JSONDecodeError as error:
        raise ConvertError(
            f"{origin}:{error.lineno}: this is not valid JSON: {error.msg.removesuffix(' at')} "
            f"at column {error.colno}."
        ) from None
    except (RecursionError, ValueError):
        raise ConvertError(
            f"{origin}: this JSON is nested too deeply, or has a number of thousands of digits."
        ) from None


def _each(items: object, kind: str, origin: str, read: Callable[[Item, int], None]) -> None:
    """JSON often stands on one line, so an error counts items, from 1."""
    if not isinstance(items, list):
        raise ConvertError(f"{origin}: the {kind.strip()} entries are not an array.")
    for place, item in enumerate(items, 1):
        try:
            read(_object(item, "it"), place)
        except LineError as error:
            raise error.at(origin, f" {kind}{place}") from None


def _object(value: object, what: str) -> Item:
    if not isinstance(value, dict):
        raise LineError(f"{what} is missing, or is not an object")
    return value


def _name(value: object, key: str) -> bytes:
    if not isinstance(value, str):
        raise LineError(f'"{key}" is missing, or is not a string')
    try:
        return value.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise LineError(f'"{key}" is not valid Unicode') from None


def _identity(item: Item, key: str) -> str:
    if not isinstance(value := item.get(key), int | float | str):
        raise LineError(f'"{key}" is missing')
    return ascii(value).strip("'").removesuffix(".0")


def _coco(document: Item, origin: str, builder: BoxesBuilder) -> None:
    images: dict[str, int] = {}
    categories: dict[str, object] = {}
    crowds = []

    def image(item: Item, place: int) -> None:
        if (identity := _identity(item, "id")) in images:
            raise LineError(f"another image has the id {identity} too")
        name = _name(item.get("file_name"), "file_name")
        images[identity] = builder.image(name, place, item.get("width"), item.get("height"))

    def category(item: Item, _: int) -> None:
        identity = _identity(item, "id")
        if categories.setdefault(identity, item.get("name")) != item.get("name"):
            raise LineError(f"another category has the id {identity} too")

    def annotation(item: Item, place: int) -> None:
        owner, kind = _identity(item, "image_id"), _identity(item, "category_id")
        if owner not in images:
            raise LineError(f"no image has the id {owner}")
        if kind not in categories:
            raise LineError(f"no category has the id {kind}")
        if not isinstance(box := item.get("bbox"), list) or len(box) != 4:
            raise LineError('"bbox" is not four numbers: left, top, width and height')
        if item.get("iscrowd") in (1, "1"):
            crowds.append(place)
        else:
            edges = tuple(number(edge, 'a value of "bbox"') for edge in box)
            builder.box(images[owner], categories[kind], edges)

    _each(document["images"], "image ", origin, image)
    _each(document.get("categories") or [], "category ", origin, category)
    _each(document.get("annotations") or [], "annotation ", origin, annotation)
    if crowds:
        log.warning(
            f"{origin}: left out {text.count(len(crowds), 'crowd region')} (iscrowd), first "
            f"annotation {crowds[0]}. A detector would learn each as one object."
        )


def _create_ml(item: Item, place: int, builder: BoxesBuilder) -> None:
    key = next((key for key in _CREATE_ML_NAMES if key in item), "image")
    image = builder.image(_name(item.get(key), key), place)
    if "annotations" not in item and "annotation" not in item and "label" in item:
        raise LineError('it has a "label" but no "annotations". Give class labels as a CSV')
    boxes = item.get("annotations", item.get("annotation")) or []
    for box in boxes if isinstance(boxes, list) else [boxes]:
        where = _object(_object(box, "a box").get("coordinates"), '"coordinates"')
        edges = (number(where.get(key), f'"{key}"') for key in ("x", "y", "width", "height"))
        builder.box(image, box.get("label"), around(*edges))
