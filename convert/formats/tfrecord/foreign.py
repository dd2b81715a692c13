"""What the features of another program's Example mean, going by their names."""

import math
from typing import Any

from convert.fields import CROWD, Rect, is_mask_title
from convert.formats import cells
from convert.formats.record import Image, Labels
from convert.formats.tfrecord.codecs import (
    BOX_EDGES,
    BOX_LABEL,
    BOX_PREFIX,
    BOX_TEXT,
    IMAGE,
    LABEL,
    LABELS,
    MEMBER_NAMES,
    OWN_FEATURES,
    SYNSET,
    TEXT,
    Features,
    as_text,
    box_edges,
    numbers_in,
    rects_in,
    strings_in,
)

_BOXES = (BOX_LABEL, BOX_TEXT, *BOX_EDGES)
_NO_COLUMNS = frozenset(OWN_FEATURES) - {LABEL, *_BOXES}
"""The features that never count as columns. A label or boxes do, if they cannot be used."""
_IMAGES = (IMAGE, "image", "image_raw", "img", "jpg", "jpeg", "png", "webp")
_TFDS_PREFIX, _TFDS_BOXES, _TFDS_LABEL = "objects/", "objects/bbox", "objects/label"


def guess_labels(name: bytes, features: Features, wanted: str | None) -> Labels:
    """Another program's labels keep their numbers, as nothing says where those start."""
    own = image_feature(features, wanted)
    others = {
        title: _cell(values)
        for title, values in features.items()
        if title != own and title not in _NO_COLUMNS
    }
    if own and (more := features[own][1:]):
        others[f"{own}[1:]"] = _values(more)
    labels = Labels(name, cells=others)
    if values := numbers_in(features, LABELS):
        others.pop(LABEL, None)
        return labels._replace(values=tuple(values))
    # ImageNet's records also have boxes, for some images, but are for classification.
    if own and LABEL not in features and features.keys() & {BOX_EDGES[0], _TFDS_BOXES}:
        rects = _take_boxes(features[own][0], features, others)
        if "image/source_id" in features:
            others.setdefault("image_id", _cell(features["image/source_id"]))
        return labels._replace(rects=tuple(rects))
    title = LABEL if LABEL in features else "label"
    if type(number := others.get(title)) is int or number is None:
        others.pop(title, None)
    elif title == LABEL and isinstance(number, list):
        raise ValueError(f"it has {len(number):,} values in {LABEL!r}, and not one")
    titles = strings_in(features, SYNSET) or strings_in(features, TEXT) or [b""]
    label = number if type(number) is int else None
    has_name = titles[0] and (label is None or label >= 0)
    return labels._replace(label=label, class_name=as_text(titles[0]) if has_name else None)


def _take_boxes(file: memoryview, features: Features, others: dict[str, Any]) -> list[Rect]:
    """As TensorFlow's detectors have them, or TFDS. They, and their members, leave `others`."""
    if BOX_EDGES[0] in features:
        prefix, edges = BOX_PREFIX, list(box_edges(features))
        names = list(map(as_text, strings_in(features, BOX_TEXT)))
        names = names or list(map(str, numbers_in(features, BOX_LABEL)))
    else:
        prefix, flat = _TFDS_PREFIX, numbers_in(features, _TFDS_BOXES)
        edges = list(zip(flat[1::4], flat[::4], flat[3::4], flat[2::4], strict=True))
        names = list(map(str, numbers_in(features, _TFDS_LABEL))) or ["object"] * len(edges)
    for title in (*_BOXES, _TFDS_BOXES, _TFDS_LABEL):
        others.pop(title, None)
    more = {}
    for title in [title for title in others if title.startswith(prefix)]:
        if len(values := _values(features[title])) == len(edges) and bytes not in map(type, values):
            name = title.removeprefix(prefix)
            more[CROWD if name == MEMBER_NAMES[CROWD] else name] = values
            del others[title]
    return rects_in(file, names, edges, more)


def _values(values: list[Any]) -> list[Any]:
    return [cells.text_or_bytes(v) if isinstance(v, memoryview) else v for v in values]


def _cell(values: list[Any]) -> Any:
    return _values(values)[0] if len(values) == 1 else _values(values) or None


def image_feature(features: Features, wanted: str | None) -> str | None:
    files = {n: own[0] for n, own in features.items() if own and isinstance(own[0], memoryview)}
    if wanted:
        return wanted if wanted in files else None
    if usual := next((name for name in _IMAGES if name in files), None):
        return usual
    images = (name for name in files if cells.is_image(files[name]) and not is_mask_title(name))
    return min(images, default=None)


def image_of(features: Features, wanted: str | None) -> Image:
    name = image_feature(features, wanted)
    name = name or next((n for n in _IMAGES if features.get(n, [])[1:]), None)
    if name is None:
        raise ValueError(f"none of its features is an image: {', '.join(map(repr, features))}")
    if _is_raw(name, features):
        raise ValueError(
            f"its feature {name!r} holds raw pixels, and not an image file. Store each as a PNG "
            "or a JPEG"
        )
    return Image(features[name][0])


def _is_raw(name: str, features: Features) -> bool:
    """Nothing says in which order, type and shape such pixels lie, so they are not read."""
    if not isinstance(content := features[name][0], memoryview):
        return True
    if cells.is_image(content):
        return False
    sides = [features.get(side) or features.get(f"image/{side}") for side in ("height", "width")]
    area = math.prod(side[0] if side and type(side[0]) is int else 0 for side in sides)
    return name == "image_raw" or (0 < area <= len(content) and len(content) % area == 0)
