"""The types of a sample's fields, and the schema that names them.

A type says what a field's values are. `columns` holds those of a whole source, and each format has
a table of the types that it can store. NumPy is not imported, as reading a manifest must be quick.
"""

import base64
import dataclasses
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

from convert import text, validate
from convert.settings import ImagePolicy

TYPES: dict[str, type["Field"]] = {}
"""By their names in a manifest, which must never change."""
_PARAMETERS = {
    "classes": validate.list_of(validate.string),
    "length": validate.positive,
    "starts_with_class": validate.switch,
    "image": validate.string,
    "bits": validate.positive,
    "channels": validate.positive,
    "item": validate.of_type(dict),
    "has_nulls": validate.switch,
    "members": validate.of_type(dict),
}
"""The attributes that a manifest stores, each with the test of its value."""
_MASK_TITLE = re.compile(
    r"(?i)mask(?!ed)|trimap|(?<![a-z])(seg|annot|label|semantic|panoptic|instance|pars(e|ing)|gt(?![a-z]))"
)
CAPTION, MASK = "caption", "mask"
"""The names of the fields that --captions and --masks give."""
CAPTIONS = "captions"
"""All of them, where an image has several."""
CROWD, AREA = "iscrowd", "area"
"""Members of a box that mean something to us."""


@dataclass(frozen=True)
class Field:
    """The base of all types."""

    noun: ClassVar[str]
    """What a source with such a field holds, in a message."""
    type_name: ClassVar[str]

    def __init_subclass__(cls, name: str = "") -> None:
        if name:
            cls.type_name, TYPES[name] = name, cls

    def to_json(self) -> dict[str, Any]:
        described: dict[str, Any] = {"type": self.type_name}
        for name, value in vars(self).items():
            if name == "members" and value:
                described[name] = {title: member.to_json() for title, member in value}
            elif name in _PARAMETERS and (value or (isinstance(self, Label) and name != "members")):
                value = value.to_json() if isinstance(value, Field) else value
                described[name] = list(value) if isinstance(value, tuple) else value
        return described

    @staticmethod
    def from_json(name: str, described: Any) -> "Field":
        """Raises ValueError."""
        if not validate.fields({"type": validate.string}, _PARAMETERS)(described):
            raise ValueError(f"the field {name!r} has no type")
        given = {k: tuple(v) if isinstance(v, list) else v for k, v in described.items()}
        if "item" in given:
            given["item"] = _cell_type(name, described["item"])
        if "members" in given:
            given["members"] = tuple((k, _cell_type(k, v)) for k, v in described["members"].items())
        try:
            return TYPES[str(given.pop("type"))](**given)
        except (KeyError, TypeError):
            raise ValueError(f"the field {name!r} has an unknown type") from None


@dataclass(frozen=True)
class Image(Field, name="image"):
    """A source gives the name of a file, and a format gets the Picture that is made of it."""

    noun = "images"
    policy: ImagePolicy = dataclasses.field(default_factory=ImagePolicy, compare=False)


class Pair(Image, name="pair"):
    """A second image, which is turned, resized, cropped and padded as the first is."""

    noun = "pairs of images"


@dataclass(frozen=True)
class Mask(Image, name="mask"):
    """A class for each pixel of the first image. It follows that image, and keeps its values."""

    noun = "masks"
    bits: int = 0
    channels: int = 0
    """Each is known once a dataset is finished, if all its masks agree."""


@dataclass(frozen=True)
class Label(Field):
    """What training code gets beside the image. A sample has at most one."""

    usual_name: ClassVar[str]
    classes: tuple[str, ...] = ()
    """The name of each class, where the source has names."""

    @cached_property
    def number_of(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes)}

    @cached_property
    def titles(self) -> list[str]:
        """The classes as loaders take them: distinct, and in UTF-8."""
        return text.unique_names(list(map(text.utf8, self.classes)))

    def numbers(self, value: Any) -> Sequence[float]:
        """A value as it stands on a line of a list."""
        return ()

    def classes_of(self, value: Any) -> Collection[int]:
        return ()


@dataclass(frozen=True)
class Class(Label, name="class"):
    """The number of one class, or -1 for none."""

    noun, usual_name = "classes", "label"

    def numbers(self, value: int) -> Sequence[float]:
        return (value,)

    def classes_of(self, value: int) -> Collection[int]:
        return (value,)


@dataclass(frozen=True)
class Vector(Label, name="vector"):
    """Several numbers, or fractions."""

    noun, usual_name = "several labels", "labels"
    length: int = 1
    starts_with_class: bool = False
    """Every first number is whole, so it can stand in where only one class has room."""

    def numbers(self, value: Sequence[float]) -> Sequence[float]:
        return value


@dataclass(frozen=True)
class Tags(Vector, name="tags"):
    """The numbers of any of `length` classes. Formats store them as a 0 or 1 for each class."""

    noun = "tags"
    starts_with_class: bool = True

    def numbers(self, value: Sequence[float]) -> Sequence[float]:
        flags = [0.0] * self.length
        for tag in value:
            flags[int(tag)] = 1.0
        return flags

    def classes_of(self, value: Sequence[int]) -> Collection[int]:
        return value


class Rect(NamedTuple):
    """An annotated box, in pixels from the image's top left corner."""

    label: str
    left: float
    top: float
    width: float
    height: float
    more: tuple[tuple[str, Any], ...] = ()
    """What else is known of it, such as COCO's `iscrowd`, by name."""

    @property
    def edges(self) -> tuple[float, float, float, float]:
        return self.left, self.top, self.width, self.height


class Annotation(NamedTuple):
    """One image's boxes, as its source gives them."""

    rects: tuple[Rect, ...]
    frame: tuple[int, int] | None
    """The width and height that the annotation file gives for the image, if it gives them."""


@dataclass(frozen=True)
class Boxes(Label, name="boxes"):
    """A source gives an Annotation, and a format gets the Rects where they lie on the record."""

    noun, usual_name = "boxes", "objects"
    image: str = "image"
    """The field that they are drawn on."""
    members: tuple[tuple[str, "Scalar"], ...] = ()
    """The types of what each box has in `Rect.more`."""

    def classes_of(self, value: Annotation) -> Collection[int]:
        return {self.number_of[rect.label] for rect in value.rects}


class Scalar(Field):
    """One cell of a table. It may be None."""

    noun = "more columns"

    def parse(self, cell: bytes) -> Any:
        """From the text that a column keeps."""
        return self.restore(json.loads(cell))

    def restore(self, value: Any) -> Any:
        """From a value in JSON, where bytes are Base64."""
        return value


class Text(Scalar, name="str"):
    """Such as a caption."""

    def parse(self, cell: bytes) -> str:
        return cell.decode("utf-8", "backslashreplace")


@dataclass(frozen=True)
class Integer(Scalar, name="int"):
    """Of up to 64 bits."""

    classes: tuple[str, ...] = ()
    """The name of each value, if it is a class beside the label."""

    def parse(self, cell: bytes) -> int:
        return int(cell)


class Float(Scalar, name="float"):
    """Of 64 bits."""

    def parse(self, cell: bytes) -> float:
        return float(cell)

    def restore(self, value: Any) -> float | None:
        return value if value is None else float(value)


class Boolean(Scalar, name="bool"):
    """True or false."""

    def parse(self, cell: bytes) -> bool:
        return cell.lower() == b"true"


class Bytes(Scalar, name="bytes"):
    """Such as a NumPy file."""

    noun = "binary data"

    def parse(self, cell: bytes) -> bytes:
        return cell

    def restore(self, value: Any) -> bytes | None:
        return value if value is None else base64.b64decode(value)


@dataclass(frozen=True)
class List(Scalar, name="list"):
    """Any number of values of one type."""

    item: Scalar = dataclasses.field(default_factory=Text)
    has_nulls: bool = False

    def restore(self, value: Any) -> list[Any] | None:
        return value if value is None else list(map(self.item.restore, value))


@dataclass(frozen=True)
class Struct(Scalar, name="struct"):
    """Values by name, as in a JSON object."""

    members: tuple[tuple[str, Scalar], ...] = ()

    def restore(self, value: Any) -> dict[str, Any] | None:
        if value is None:
            return None
        return {name: member.restore(value.get(name)) for name, member in self.members}


def _cell_type(name: str, described: Any) -> Scalar:
    if not isinstance(field := Field.from_json(name, described), Scalar):
        raise ValueError(f"the field {name!r} cannot hold {field.noun}")
    return field


class Schema(dict[str, Field]):
    """A sample's fields by name: its main image, its label if it has one, and then the others."""

    late: tuple[str, ...] = ()
    """The fields, images and boxes apart, whose values only a worker comes to know."""

    @cached_property
    def given(self) -> "Schema":
        """As the source has it, before the workers change or add fields."""
        return Schema(self)

    @property
    def policy(self) -> ImagePolicy:
        """That of the main image."""
        image = next(iter(self.values()))
        assert isinstance(image, Image)
        return image.policy

    @cached_property
    def places(self) -> dict[str, int]:
        """Among a row's values, which begin after the main image."""
        return {name: place for place, name in enumerate(self, -1)}

    @cached_property
    def images(self) -> list[str]:
        return [name for name, field in self.items() if isinstance(field, Image)]

    @cached_property
    def label(self) -> Label | None:
        return next((field for field in self.values() if isinstance(field, Label)), None)

    @cached_property
    def others(self) -> dict[str, Field]:
        """The fields after the main image and the label."""
        return dict(list(self.items())[2 if self.label else 1 :])

    @cached_property
    def scalars(self) -> dict[str, Scalar]:
        return {name: field for name, field in self.items() if isinstance(field, Scalar)}

    @classmethod
    def of(cls, policy: ImagePolicy, label: Label | None, others: dict[str, Field]) -> Self:
        image = free_name("image", others)
        if isinstance(label, Boxes):
            label = dataclasses.replace(label, image=image)
        labels = {free_name(label.usual_name, others): label} if label else {}
        kept = {text.utf8(title): field for title, field in others.items()}
        return cls({image: Image(policy), **labels, **kept})

    def difference(self, other: "Schema") -> tuple[str, str, str] | None:
        """Why the records of the two cannot be one dataset: a field, and what it is in each."""
        ours, theirs = (
            {"the label": own.label}
            | {f"the field {t!r}": field for t, field in own.others.items()}
            for own in (self, other)
        )
        kinds = ((what, _kind(ours.get(what)), _kind(theirs.get(what))) for what in ours | theirs)
        return next((own for own in kinds if own[1] != own[2]), None)

    def to_json(self) -> dict[str, Any]:
        return {name: field.to_json() for name, field in self.items()}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Raises ValueError."""
        schema = cls({name: Field.from_json(name, own) for name, own in content.items()})
        if not isinstance(next(iter(schema.values()), None), Image):
            raise ValueError("its first field is no image")
        if any(isinstance(field, Label) for field in list(schema.values())[2:]):
            raise ValueError("only its second field may be a label")
        if isinstance(schema.label, Boxes) and schema.label.image not in schema.images:
            raise ValueError("its boxes are on none of its images")
        return schema


def _kind(field: Field | None) -> str:
    """All that its records depend on, but for the classes, which can be joined by name."""
    if isinstance(field, Vector):
        names = text.show(", ".join(field.classes))
        return f"{field.length:,} numbers" + (names and f" ({names})")
    if isinstance(field, Label):
        members = (f", with {name}" for name, _ in getattr(field, "members", ()))
        return f"{'named' if field.classes else 'numbered'} {field.noun}{''.join(members)}"
    if isinstance(field, List | Struct) or (isinstance(field, Integer) and field.classes):
        return json.dumps(field.to_json())
    return field.type_name if field else "absent"


def is_mask_title(title: str) -> bool:
    return bool(_MASK_TITLE.search(title))


def free_name(name: str, taken: Collection[str]) -> str:
    """A user's column keeps its title, so our own name gives way."""
    while name in taken:
        name += "_"
    return name
