"""Each type of field as features of an Example, and as TensorFlow Datasets declares them."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from convert import fields
from convert.decode.filetypes import jpeg
from convert.entries import Entries, Row
from convert.fields import Rect
from convert.formats.base import Codec, Sample
from convert.formats.record import Image
from convert.formats.tfrecord.example import floats, integers, strings
from convert.text import utf8

IMAGE, NAME = "image/encoded", "image/filename"
LABEL, TEXT, LABELS = "image/class/label", "image/class/text", "image/class/labels"
BOX_LABEL, BOX_TEXT = "image/object/class/label", "image/object/class/text"
BOX_EDGES = tuple(f"image/object/bbox/{edge}" for edge in ("xmin", "ymin", "xmax", "ymax"))
_DESCRIPTIVE = ("format", "colorspace", "height", "width", "channels", "source_id", "class/synset")
OWN_FEATURES = (
    *(IMAGE, NAME, LABEL, TEXT, LABELS, BOX_LABEL, BOX_TEXT, *BOX_EDGES),
    *(f"image/{name}" for name in _DESCRIPTIVE),
)
SYNSET = "image/class/synset"
_SYNSET = re.compile(r"n[0-9]{8}")

Features = dict[str, Any]


class Record(NamedTuple):
    """What is being written. A field's features may depend on more than its own value."""

    row: Row
    sample: Sample
    label_offset: int


def feature(kind: str, **content: Any) -> Features:
    return {"pythonClassName": f"tensorflow_datasets.core.features.{kind}", **content}


def tensor(dtype: str, *shape: int) -> Features:
    described = {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, "encoding": "none"}
    return feature("tensor_feature.Tensor", tensor=described)


def _sequence(each: Features) -> Features:
    return feature("sequence_feature.Sequence", sequence={"feature": each, "length": "-1"})


def _class_label(field: fields.Label, entries: Entries, offset: int) -> Features:
    count = offset + (len(field.classes) or int(entries.main_classes.max()) + 1)
    return feature("class_label_feature.ClassLabel", classLabel={"numClasses": str(max(count, 1))})


def strings_in(features: Features, name: str) -> list[Any]:
    if (values := features.get(name, [])) and not isinstance(values[0], memoryview):
        raise ValueError(f"its feature {name!r} holds numbers, not strings")
    return list(values)


def numbers_in(features: Features, name: str) -> list[Any]:
    if (values := features.get(name, [])) and isinstance(values[0], memoryview):
        raise ValueError(f"its feature {name!r} holds strings, not numbers")
    return list(values)


def as_text(value: bytes | memoryview) -> str:
    return str(value, "utf-8", "backslashreplace")


def rects(features: Features, names: Sequence[str], image: Image) -> list[Rect]:
    _, height, width = image.shape()
    boxes = zip(names, *(numbers_in(features, edge) for edge in BOX_EDGES), strict=True)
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
    return {IMAGE: image, NAME: tensor("string")}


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
    (label,) = numbers_in(features, LABEL)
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
    edges = dict.fromkeys(BOX_EDGES, _sequence(tensor("float32")))
    return edges | {BOX_LABEL: _sequence(_class_label(field, entries, offset))}


def _read_boxes(field: fields.Boxes, name: str, features: Features, offset: int) -> list[Rect]:
    names = [field.classes[number - offset] for number in numbers_in(features, BOX_LABEL)]
    return rects(features, names, Image(strings_in(features, IMAGE)[0]))


def _scalar(pack: Callable[..., bytes], dtype: str, parse: Callable[[Any], Any]) -> Codec:
    """A cell that is missing is a feature without values."""

    def write(field: fields.Scalar, name: str, record: Record) -> Features:
        return {name: pack() if (cell := record.sample[name]) is None else pack(cell)}

    def declare(field: fields.Scalar, name: str, entries: Entries, offset: int) -> Features:
        has_gaps = any(c.missing.any() for t, c in entries.columns.items() if utf8(t) == name)
        return {name: _sequence(tensor(dtype)) if has_gaps else tensor(dtype)}

    return Codec(write, declare, lambda f, name, found, _: next(map(parse, found[name]), None))


_VECTOR = Codec(
    lambda field, name, record: {LABELS: floats(*field.numbers(record.sample[name]))},
    lambda field, *_: {LABELS: tensor("float32", field.length)},
    lambda field, name, features, _: numbers_in(features, LABELS),
)
CODECS: dict[type[fields.Field], Codec] = {
    fields.Image: Codec(_write_image, _declare_image, lambda f, n, features, _: features[IMAGE][0]),
    fields.Class: Codec(
        _write_class, lambda field, _, *more: {LABEL: _class_label(field, *more)}, _read_class
    ),
    fields.Vector: _VECTOR,
    fields.Tags: _VECTOR,
    fields.Boxes: Codec(_write_boxes, _declare_boxes, _read_boxes),
    fields.Text: _scalar(lambda *texts: strings(*map(str.encode, texts)), "string", as_text),
    fields.Integer: _scalar(integers, "int64", int),
    fields.Float: _scalar(floats, "float32", float),
    fields.Boolean: _scalar(integers, "bool", bool),
}
