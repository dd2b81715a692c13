"""What an Example's features mean: ours by their field's type, another program's by their names.

Each type is also declared as TensorFlow Datasets wants it.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from convert import fields
from convert.decode.filetypes import jpeg
from convert.entries import Entries, Row
from convert.fields import Rect
from convert.formats import cells
from convert.formats.base import Codec, Sample
from convert.formats.record import Image, Labels
from convert.formats.tfrecord.example import floats, integers, strings
from convert.text import utf8

IMAGE, NAME = "image/encoded", "image/filename"
LABEL, TEXT, LABELS = "image/class/label", "image/class/text", "image/class/labels"
SYNSET = "image/class/synset"
BOX_LABEL, BOX_TEXT = "image/object/class/label", "image/object/class/text"
BOX_EDGES = tuple(f"image/object/bbox/{edge}" for edge in ("xmin", "ymin", "xmax", "ymax"))
_DESCRIPTIVE = ("format", "colorspace", "height", "width", "channels", "source_id", "class/synset")
OWN_FEATURES = (
    *(IMAGE, NAME, LABEL, TEXT, LABELS, BOX_LABEL, BOX_TEXT, *BOX_EDGES),
    *(f"image/{name}" for name in _DESCRIPTIVE),
)
_BOXES = (BOX_LABEL, BOX_TEXT, *BOX_EDGES)
_NO_COLUMNS = frozenset(OWN_FEATURES) - {LABEL, *_BOXES}
"""The features that never count as columns. A label or boxes do, if they cannot be used."""
_IMAGES = (IMAGE, "image", "image_raw", "img")
_SYNSET = re.compile(r"n[0-9]{8}")

Features = dict[str, Any]


class Record(NamedTuple):
    """What is being written. A field's features may depend on more than its own value."""

    row: Row
    sample: Sample
    label_offset: int


def feature(kind: str, **content: Any) -> Features:
    return {"pythonClassName": f"tensorflow_datasets.core.features.{kind}", **content}


def _tensor(dtype: str, *shape: int) -> Features:
    described = {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, "encoding": "none"}
    return feature("tensor_feature.Tensor", tensor=described)


def _sequence(each: Features) -> Features:
    return feature("sequence_feature.Sequence", sequence={"feature": each, "length": "-1"})


def _class_label(field: fields.Label, entries: Entries, offset: int) -> Features:
    count = offset + (len(field.classes) or int(entries.main_classes.max()) + 1)
    return feature("class_label_feature.ClassLabel", classLabel={"numClasses": str(max(count, 1))})


def supervised_keys(declared: Features) -> dict[str, Any]:
    target = next((name for name in (LABEL, LABELS) if name in declared), None)
    return {"supervisedKeys": {"input": IMAGE, "output": target}} if target else {}


def _strings_in(features: Features, name: str) -> list[Any]:
    if (values := features.get(name, [])) and not isinstance(values[0], memoryview):
        raise ValueError(f"its feature {name!r} holds numbers, not strings")
    return list(values)


def _numbers_in(features: Features, name: str) -> list[Any]:
    if (values := features.get(name, [])) and isinstance(values[0], memoryview):
        raise ValueError(f"its feature {name!r} holds strings, not numbers")
    return list(values)


def _as_text(value: bytes | memoryview) -> str:
    return str(value, "utf-8", "backslashreplace")


def _rects(features: Features, names: Sequence[str]) -> list[Rect]:
    _, height, width = image_of(features).shape()
    boxes = zip(names, *(_numbers_in(features, edge) for edge in BOX_EDGES), strict=True)
    return [
        Rect(name, x * width, y * height, (right - x) * width, (bottom - y) * height)
        for name, x, y, right, bottom in boxes
    ]


def _write_image(field: fields.Image, name: str, record: Record) -> Features:
    picture = record.sample[name]
    channels, height, width = picture.shape
    return {
        IMAGE: strings(picture.file),
        NAME: strings(utf8(record.row.name).encode()),
        "image/format": strings(b"JPEG" if picture.file.startswith(jpeg.START) else b"PNG"),
        "image/colorspace": strings(b"GRAY" if channels == 1 else b"RGB"),
        "image/height": integers(height),
        "image/width": integers(width),
        "image/channels": integers(channels),
    }


def _declare_image(field: fields.Image, *_: object) -> Features:
    shape = {"dimensions": ["-1", "-1", "1" if field.policy.gray else "3"]}
    image = feature("image_feature.Image", image={"shape": shape, "dtype": "uint8"})
    return {IMAGE: image, NAME: _tensor("string")}


def _write_class(field: fields.Class, name: str, record: Record) -> Features:
    label = record.sample[name]
    has_class = label >= 0  # With the offset, -1 would turn into a class.
    features = {LABEL: integers(label + record.label_offset if has_class else label)}
    if field.classes:
        title = field.titles[label] if has_class else ""
        features[TEXT] = strings(title.encode())
        if _SYNSET.fullmatch(title or field.titles[0]):
            features[SYNSET] = features[TEXT]
    return features


def _read_class(field: fields.Class, name: str, features: Features, offset: int) -> int:
    (label,) = _numbers_in(features, LABEL)
    return int(label - offset if label >= 0 else label)


def _write_boxes(field: fields.Boxes, name: str, record: Record) -> Features:
    sample, (_, height, width) = record.sample, record.sample[field.image].shape
    numbers = [field.number_of[rect.label] for rect in sample[name]]
    edges = [
        (r.left / width, r.top / height, (r.left + r.width) / width, (r.top + r.height) / height)
        for r in sample[name]
    ]
    source_id = sample.get("image_id", record.row.number)
    return {
        "image/source_id": strings(b"" if source_id is None else str(source_id).encode()),
        BOX_LABEL: integers(*(number + record.label_offset for number in numbers)),
        BOX_TEXT: strings(*(field.titles[number].encode() for number in numbers)),
        **{edge: floats(*(box[at] for box in edges)) for at, edge in enumerate(BOX_EDGES)},
    }


def _declare_boxes(field: fields.Boxes, name: str, entries: Entries, offset: int) -> Features:
    edges = dict.fromkeys(BOX_EDGES, _sequence(_tensor("float32")))
    return edges | {BOX_LABEL: _sequence(_class_label(field, entries, offset))}


def _read_boxes(field: fields.Boxes, name: str, features: Features, offset: int) -> list[Rect]:
    names = [field.classes[number - offset] for number in _numbers_in(features, BOX_LABEL)]
    return _rects(features, names)


def _scalar(pack: Callable[..., bytes], dtype: str, parse: Callable[[Any], Any]) -> Codec:
    """A cell that is missing is a feature without values."""

    def write(field: fields.Scalar, name: str, record: Record) -> Features:
        return {name: pack() if (cell := record.sample[name]) is None else pack(cell)}

    def declare(field: fields.Scalar, name: str, entries: Entries, offset: int) -> Features:
        has_gaps = any(c.missing.any() for t, c in entries.columns.items() if utf8(t) == name)
        return {name: _sequence(_tensor(dtype)) if has_gaps else _tensor(dtype)}

    return Codec(write, declare, lambda f, name, found, _: next(map(parse, found[name]), None))


_VECTOR = Codec(
    lambda field, name, record: {LABELS: floats(*field.numbers(record.sample[name]))},
    lambda field, *_: {LABELS: _tensor("float32", field.length)},
    lambda field, name, features, _: _numbers_in(features, LABELS),
)
CODECS: dict[type[fields.Field], Codec] = {
    fields.Image: Codec(_write_image, _declare_image, lambda f, n, features, _: features[IMAGE][0]),
    fields.Class: Codec(
        _write_class, lambda field, _, *more: {LABEL: _class_label(field, *more)}, _read_class
    ),
    fields.Vector: _VECTOR,
    fields.Tags: _VECTOR,
    fields.Boxes: Codec(_write_boxes, _declare_boxes, _read_boxes),
    fields.Text: _scalar(lambda *texts: strings(*map(str.encode, texts)), "string", _as_text),
    fields.Integer: _scalar(integers, "int64", int),
    fields.Float: _scalar(floats, "float32", float),
    fields.Boolean: _scalar(integers, "bool", bool),
}


def file_name(features: Features) -> bytes:
    return bytes((_strings_in(features, NAME) or _strings_in(features, "file_name") or [b""])[0])


def guess_labels(name: bytes, features: Features) -> Labels:
    """Another program's labels keep their numbers, as nothing says where those start."""
    own = image_feature(features)
    others = {
        title: _cell(values)
        for title, values in features.items()
        if title != own and title not in _NO_COLUMNS
    }
    if own and (more := features[own][1:]):
        others[f"{own}[1:]"] = _cell(more)
    labels = Labels(name, cells=others)
    if values := _numbers_in(features, LABELS):
        others.pop(LABEL, None)
        return labels._replace(values=tuple(values))
    # ImageNet's records also have boxes, for some images, but are for classification.
    if BOX_EDGES[0] in features and LABEL not in features:
        for title in _BOXES:
            others.pop(title, None)
        names = list(map(_as_text, _strings_in(features, BOX_TEXT)))
        names = names or list(map(str, _numbers_in(features, BOX_LABEL)))
        return labels._replace(rects=tuple(_rects(features, names)))
    title = LABEL if LABEL in features else "label"
    if type(number := others.get(title)) is int or number is None:
        others.pop(title, None)
    elif title == LABEL and isinstance(number, list):
        raise ValueError(f"it has {len(number):,} values in {LABEL!r}, and not one")
    titles = _strings_in(features, SYNSET) or _strings_in(features, TEXT) or [b""]
    label = number if type(number) is int else None
    has_name = titles[0] and (label is None or label >= 0)
    return labels._replace(label=label, class_name=_as_text(titles[0]) if has_name else None)


def _cell(values: list[Any]) -> Any:
    values = [cells.text_or_bytes(v) if isinstance(v, memoryview) else v for v in values]
    return values[0] if len(values) == 1 else values or None


def image_feature(features: Features) -> str | None:
    filled = (name for name in _IMAGES if features.get(name))
    return next((name for name in filled if isinstance(features[name][0], memoryview)), None)


def image_of(features: Features) -> Image:
    name = image_feature(features) or next((n for n in _IMAGES if features.get(n, [])[1:]), None)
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
