"""COCO's annotations, with boxes, with classes alone, or with captions."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from convert import text
from convert.columns import ScalarColumn, ScalarsBuilder
from convert.entries import NO_LABEL, Entries, Faults
from convert.errors import ConvertError, log
from convert.fields import AREA, CAPTION, CAPTIONS, CROWD
from convert.labels.boxes.builder import BoxError, BoxesBuilder, json_object, label_name, number
from convert.labels.builder import WHOLE_CELLS, EntriesBuilder
from convert.labels.classes import sorted_classes
from convert.labels.errors import LineError
from convert.labels.groups import titled_as_groups, with_groups
from convert.labels.rules import Rules
from convert.labels.textfile import is_encodable, raw
from convert.names import plain_name

_Item = dict[str, Any]
_TELL_IMAGES_APART = ("width", "height", "path", "coco_url", "video_id")
_TELL_CLASSES_APART = ("supercategory", "synset")


def _each(items: object, kind: str, origin: str, read: Callable[[_Item, int], None]) -> None:
    """JSON often stands on one line, so an error counts items, from 1."""
    if not isinstance(items, list):
        raise ConvertError(f"{origin}: the {kind} entries are not an array.")
    for place, item in enumerate(items, 1):
        try:
            read(json_object(item, "it"), place)
        except LineError as error:
            raise error.at(origin, place, kind) from None


def _id(item: _Item, key: str) -> str:
    if not isinstance(value := item.get(key), int | float | str):
        raise BoxError(f'"{key}" is missing')
    return ascii(value).strip("'").removesuffix(".0")


def _difference(first: _Item, second: _Item, keys: Iterable[str]) -> str | None:
    """A key to which both give a value, and not the same one."""
    return next((k for k in keys if first.get(k) and second.get(k) and first[k] != second[k]), None)


class Coco:
    """A document's images and categories, and the annotations that join them."""

    def __init__(self, document: _Item, origin: str, rules: Rules) -> None:
        self._origin, self._annotations = origin, document.get("annotations") or []
        self._rules = rules
        self._images: dict[str, tuple[bytes, _Item]] = {}
        self._files: dict[bytes, _Item] = {}
        """The first image that names each file."""
        self._categories: dict[str, _Item] = {}
        self._class_names: dict[str, str] = {}
        self._used: dict[str, _Item] = {}
        """The first category of each name that an annotation has."""
        self._listed = document["images"]
        _each(self._listed, "image", origin, self._add_image)
        _each(document.get("categories") or [], "category", origin, self._add_category)
        self._declared = set(self._class_names.values()) - {""}
        """Every file of a set has these, so its splits get the same numbers."""

    def _add_image(self, item: _Item, _: int) -> None:
        if (identity := _id(item, "id")) in self._images:
            raise LineError(f"another image has the id {identity} too")
        given = item.get("file_name")
        if not (given and isinstance(given, str) and is_encodable(given)) or "\0" in given:
            raise LineError('"file_name" is missing, or is not valid text')
        name = raw(given)
        self._images[identity] = name, item
        first = self._files.setdefault(plain_name(name), item)
        if first is not item and (key := _difference(first, item, _TELL_IMAGES_APART)):
            raise LineError(
                f"the image with the id {_id(first, 'id')} is called {text.show(name)} too, but "
                f'has another "{key}". Give each its own "file_name"'
            )

    def _add_category(self, item: _Item, _: int) -> None:
        identity = _id(item, "id")
        if self._categories.setdefault(identity, item).get("name") != item.get("name"):
            raise LineError(f"another category has the id {identity} too")
        self._class_names[identity] = label_name(item.get("name"))

    def _complete(self, entries: Entries, images: list[_Item]) -> Entries:
        """With the ids of these images, and their keys to keep or to group by."""
        rules, keys = self._rules, sorted(set().union(*images))

        def column(key: str) -> ScalarColumn:
            return ScalarsBuilder().extend(image.get(key) for image in images).build()

        columns = {}
        if any(image["id"] != image["file_name"] for image in images):
            ids = (image["id"] for image in images)
            whole = (int(n) if type(n) is float and n.is_integer() else n for n in ids)
            columns["image_id"] = ScalarsBuilder().extend(whole).build()
        every = [key for key in keys if key not in ("id", "file_name")]
        kept = {"all": every, "none": [], None: rules.titles("--keep")}
        for key in [
            *kept[rules.keep_word(keys.__contains__)],
            *filter(keys.count, rules.sources.values()),
        ]:
            if key in keys:
                columns[key] = column(key)
            elif key not in (*columns, CAPTION, CAPTIONS):
                raise ConvertError(f'--keep: no image in {self._origin} has "{text.show(key)}".')
        wanted = [keys[at] for at in titled_as_groups(keys) if rules.draws_splits]
        wanted += map(str, rules.columns.get("--group-column", ()))
        groups = {key: column(key) for key in wanted if key in keys}
        return with_groups(dataclasses.replace(entries, columns=columns), groups, rules)

    def _resolve(self, annotation: _Item) -> tuple[str, str]:
        """The annotation's image id and category name."""
        owner, kind = _id(annotation, "image_id"), _id(annotation, "category_id")
        if owner not in self._images:
            raise BoxError(f"no image has the id {owner}")
        if kind not in self._categories:
            raise BoxError(f"no category has the id {kind}")
        category, name = self._categories[kind], self._class_names[kind]
        first = self._used.setdefault(name, category)
        if first is not category and (key := _difference(first, category, _TELL_CLASSES_APART)):
            raise LineError(
                f"the categories {_id(first, 'id')} and {kind} are both named '{text.show(name)}', "
                f'but differ in "{key}". Give each a name of its own'
            )
        return owner, name

    def boxes(self) -> Entries:
        builder, indices = BoxesBuilder(self._origin, self._rules.classes), {}
        strays: list[int] = []
        listed = self._annotations if isinstance(self._annotations, list) else ()
        has_crowds = any(isinstance(item, dict) and CROWD in item for item in listed)

        def image(item: _Item, place: int) -> None:
            name = self._images[identity := _id(item, "id")][0]
            indices[identity] = builder.image(name, place, item.get("width"), item.get("height"))

        def annotation(item: _Item, place: int) -> None:
            if item.get("image_id") is None or (owner := _id(item, "image_id")) not in indices:
                strays.append(place)
                return
            with builder.one_box(indices[owner], f"{self._origin}: annotation {place}"):
                label = self._resolve(item)[1]
                if not isinstance(box := item.get("bbox"), list) or len(box) != 4:
                    raise BoxError('"bbox" is not four numbers: left, top, width and height')
                left, top, width, height = (number(edge, 'a value of "bbox"') for edge in box)
                members = {key: _whole(item.get(key)) for key in ("id", "category_id")}
                members[AREA] = item.get(AREA)
                if has_crowds:
                    members[CROWD] = int(item.get(CROWD) in (1, "1"))
                edges = left, top, width, height
                builder.box(indices[owner], label, edges, _rotation(item), members)

        _each(self._listed, "image", self._origin, image)
        _each(self._annotations, "annotation", self._origin, annotation)
        if strays:
            problem = f'{self._origin}: annotation {strays[0]}: no image has its "image_id".'
            if len(strays) == len(self._annotations):
                raise ConvertError(f"{problem} No box can be read.")
            log.warning(f"{problem} Annotations without an image: {len(strays):,}.")
        entries = builder.entries("image", self._declared)
        return self._complete(entries, list(self._files.values()))

    def captions(self) -> Entries:
        """Each image with all its captions, in the column `captions`."""
        found: dict[str, list[str]] = {identity: [] for identity in self._images}

        def annotation(item: _Item, _: int) -> None:
            if (owner := _id(item, "image_id")) not in found:
                raise LineError(f"no image has the id {owner}")
            if not isinstance(caption := item.get("caption"), str):
                raise LineError('"caption" is missing, or is not text')
            found[owner] += filter(None, [caption.strip()])

        _each(self._annotations, "annotation", self._origin, annotation)
        names = b"".join(name + b"\0" for name, _ in self._images.values())
        entries = Entries.pack(self._origin, names, None, unit="image")
        entries = self._complete(entries, [item for _, item in self._images.values()])
        captions = ScalarsBuilder().extend(found.values()).build()
        return dataclasses.replace(entries, columns={**entries.columns, CAPTIONS: captions})

    def labels(self) -> Entries:
        """Each image's class, or under --tags its classes."""
        rules = self._rules
        found: dict[str, dict[bytes, None]] = {identity: {} for identity in self._images}

        def annotation(item: _Item, _: int) -> None:
            owner, label = self._resolve(item)
            if not label:
                raise LineError('its category has no "name"')
            found[owner][label.encode()] = None
            if len(found[owner]) > 1 and not rules.tags:
                raise LineError("its image has another class too. To keep all, add --tags ','")

        _each(self._annotations, "annotation", self._origin, annotation)
        classes = rules.classes or sorted_classes(self._declared, self._origin)
        rules = dataclasses.replace(rules, classes=classes, tags=rules.tags and WHOLE_CELLS)
        builder = EntriesBuilder(self._origin, rules, "image")
        bare = np.array([not (own or rules.tags) for own in found.values()], np.bool_)
        for place, (identity, (name, _)) in enumerate(self._images.items()):
            builder.add(name, [b"-1"] if bare[place] else list(found[identity]), place + 1)
        entries = dataclasses.replace(builder.entries(), faults=Faults.where(bare, NO_LABEL))
        return self._complete(entries, [item for _, item in self._images.values()])


def _whole(identity: object) -> int | None:
    """Scoring takes no other ids."""
    if isinstance(identity, float) and identity.is_integer():
        return int(identity)
    return identity if type(identity) is int else None


def _rotation(annotation: _Item) -> float:
    """In degrees, as CVAT writes it."""
    attributes = annotation.get("attributes")
    holder = attributes if isinstance(attributes, dict) and "rotation" in attributes else annotation
    return number(holder.get("rotation") or 0, '"rotation"')
