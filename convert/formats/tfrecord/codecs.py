"""Each type of field as features of an Example, and as TensorFlow Datasets wants it declared."""

import re
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

from convert import fields
from convert.cell_types import as_json
from convert.decode.filetypes import jpeg
from convert.entries import Row
from convert.fields import Rect
from convert.formats.base import Codec, Sample
from convert.formats.card import NESTED
from convert.formats.record import Image, as_stored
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
BOX_PREFIX = "image/object/"
MEMBER_NAMES = {fields.CROWD: "is_crowd"}
"""Where TensorFlow's detectors know a box's member by another name."""
_SYNSET = re.compile(r"n[0-9]{8}")

Features = dict[str, Any]


class Record(NamedTuple):
    """What is being written. A field's features may depend on more than its own value."""

    row: Row
    sample: Sample
    label_offset: int


class Stored(NamedTuple):
    """What a field's declaration depends on, beside its type."""

    last_class: int
    with_nulls: Container[str]


def feature(kind: str, **content: Any) -> Features:
    return {"pythonClassName": f"tensorflow_datasets.core.features.{kind}", **content}


def _tensor(dtype: str, *shape: int) -> Features:
    described = {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, "encoding": "none"}
    return feature("tensor_feature.Tensor", tensor=described)


def _sequence(each: Features) -> Features:
    return feature("sequence_feature.Sequence", sequence={"feature": each, "length": "-1"})


def _class_label(field: fields.Label, stored: Stored, offset: int) -> Features:
    count = offset + (len(field.classes) or stored.last_class + 1)
    return feature("class_label_feature.ClassLabel", classLabel={"numClasses": str(max(count, 1))})


def supervised_keys(declared: Features) -> dict[str, Any]:
    target = next((name for name in (LABEL, LABELS) if name in declared), None)
    return {"supervisedKeys": {"input": IMAGE, "output": target}} if target else {}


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


def rects_in(
    file: memoryview, names: Sequence[str], edges: Iterable[Sequence[float]], more: Features
) -> list[Rect]:
    """`edges` are each box's xmin, ymin, xmax and ymax, from 0 to 1."""
    _, height, width = Image(file).shape()
    rects = []
    for at, (name, (x, y, right, bottom)) in enumerate(zip(names, edges, strict=True)):
        own = tuple((title, values[at]) for title, values in more.items())
        rects.append(
            Rect(name, x * width, y * height, (right - x) * width, (bottom - y) * height, own)
        )
    return rects


def box_edges(features: Features) -> Iterable[Sequence[float]]:
    return zip(*(numbers_in(features, edge) for edge in BOX_EDGES), strict=True)


def _member_name(title: str) -> str:
    return BOX_PREFIX + MEMBER_NAMES.get(title, title)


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
    return {IMAGE: _image_feature(1 if field.policy.gray else 3), NAME: _tensor("string")}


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
        **{
            _member_name(title): _KINDS[type(member)].pack(*(r.more[at][1] for r in sample[name]))
            for at, (title, member) in enumerate(field.members)
        },
    }


def _declare_boxes(field: fields.Boxes, name: str, stored: Stored, offset: int) -> Features:
    edges = dict.fromkeys(BOX_EDGES, _sequence(_tensor("float32")))
    more = {_member_name(t): _sequence(_tensor(_KINDS[type(m)].dtype)) for t, m in field.members}
    return edges | {BOX_LABEL: _sequence(_class_label(field, stored, offset))} | more


def _read_boxes(field: fields.Boxes, name: str, features: Features, offset: int) -> list[Rect]:
    names = [field.classes[number - offset] for number in numbers_in(features, BOX_LABEL)]
    more = {
        t: list(map(_KINDS[type(m)].parse, features[_member_name(t)])) for t, m in field.members
    }
    return rects_in(features[IMAGE][0], names, box_edges(features), more)


class _Kind(NamedTuple):
    """How a feature holds values of one plain type."""

    pack: Callable[..., bytes]
    dtype: str
    parse: Callable[[Any], Any]


_KINDS: dict[type, _Kind] = {
    fields.Text: _Kind(lambda *texts: strings(*map(str.encode, texts)), "string", as_text),
    fields.Bytes: _Kind(strings, "string", bytes),
    fields.Integer: _Kind(integers, "int64", int),
    fields.Float: _Kind(floats, "float32", float),
    fields.Boolean: _Kind(integers, "bool", bool),
}


def _item_kind(field: fields.Scalar) -> _Kind | None:
    """Of a list that a feature can hold as it is. The others, and objects, are their JSON."""
    is_plain = isinstance(field, fields.List) and not field.has_nulls
    return _KINDS.get(type(field.item)) if is_plain and isinstance(field, fields.List) else None


def _write_cell(field: fields.Scalar, name: str, record: Record) -> Features:
    """A cell that is missing has no values, and a list that is missing has no feature."""
    cell = record.sample[name]
    if kind := _item_kind(field):
        return {} if cell is None else {name: kind.pack(*cell)}
    if not (kind := _KINDS.get(type(field))):
        return {name: strings(as_json(cell).encode())}
    return {name: kind.pack() if cell is None else kind.pack(cell)}


def _declare_cell(field: fields.Scalar, name: str, stored: Stored, offset: int) -> Features:
    if kind := _item_kind(field):
        return {name: _sequence(_tensor(kind.dtype))}
    if not (kind := _KINDS.get(type(field))):
        return {name: _tensor("string")}
    return {
        name: _sequence(_tensor(kind.dtype)) if name in stored.with_nulls else _tensor(kind.dtype)
    }


def _read_cell(field: fields.Scalar, name: str, features: Features, offset: int) -> Any:
    if kind := _item_kind(field):
        return list(map(kind.parse, features[name])) if name in features else None
    if not (kind := _KINDS.get(type(field))):
        return field.parse(bytes(features[name][0]))
    return next(map(kind.parse, features[name]), None)


def _image_feature(channels: int, bits: int = 8) -> Features:
    shape = {"dimensions": ["-1", "-1", str(channels)]}
    return feature("image_feature.Image", image={"shape": shape, "dtype": f"uint{bits}"})


def _declare_mask(field: fields.Mask, name: str, *_: object) -> Features:
    """TFDS would scale the values of masks that differ in depth, so it gets their files."""
    is_uniform = field.bits and field.channels
    return {name: _image_feature(field.channels, field.bits) if is_uniform else _tensor("string")}


def _write_file(field: fields.Image, name: str, record: Record) -> Features:
    return {name: strings(record.sample[name].file)}


_VECTOR = Codec(
    lambda field, name, record: {LABELS: floats(*field.numbers(record.sample[name]))},
    lambda field, *_: {LABELS: _tensor("float32", field.length)},
    lambda field, name, features, _: numbers_in(features, LABELS),
)
CODECS: dict[type[fields.Field], Codec] = {
    fields.Image: Codec(_write_image, _declare_image, as_stored),
    fields.Class: Codec(
        _write_class, lambda field, _, *more: {LABEL: _class_label(field, *more)}, _read_class
    ),
    fields.Vector: _VECTOR,
    fields.Tags: _VECTOR,
    fields.Boxes: Codec(_write_boxes, _declare_boxes, _read_boxes),
    fields.Pair: Codec(
        _write_file,
        lambda f, name, *_: {name: _image_feature(1 if f.policy.gray else 3)},
        as_stored,
    ),
    fields.Mask: Codec(_write_file, _declare_mask, as_stored),
    **dict.fromkeys((*_KINDS, *NESTED), Codec(_write_cell, _declare_cell, _read_cell)),
}


def file_name(features: Features) -> bytes:
    return bytes((strings_in(features, NAME) or strings_in(features, "file_name") or [b""])[0])
