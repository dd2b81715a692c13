"""An older manifest's JSON, as this release would have written it."""

from typing import Any

from convert import fields, text, validate
from convert.catalog import FORMATS
from convert.fields import Schema
from convert.settings import ImagePolicy
from convert.upgrade import OLD_RELEASE

_DEFAULTS = {
    "fit": "squash",
    "resample": "linear",
    "shuffle": False,
    "srgb": False,
    "split_stable": False,
    "background": "none",
    "box_frame": "stored",
    "box_format": "xyxy",
    "gray": False,
    "max_skipped": "100%",
    "keep_metadata": True,
}
_UNSTORED = ("srgb", "keep_metadata", "background", "split_stable", "box_format")
# What 0.1.0 could write for each split, or for the whole, beside the stores and their indexes.
_SIDE_FILES = {
    "lmdb": ("{}/data.prototxt",),
    "leveldb": ("{}/data.prototxt",),
    "nntrainer": ("dataset.ini",),
    "parquet": ("README.md",),
    "webdataset": ("README.md", "_info.json", "wids-{}.json"),
    "tfrecord": (
        *("dataset_info.json", "features.json", "label_map.pbtxt"),
        *("image.class.label.labels.txt", "image.object.class.label.labels.txt"),
    ),
}


_OUTLINE = validate.fields(
    {},
    {
        "classes": validate.list_of(validate.string),
        "label_values": validate.count,
        "columns": validate.map_of(validate.string, validate.matching("str|int|float|bool")),
    },
)


def upgrade(content: dict[str, Any]) -> dict[str, Any]:
    """`content` has passed the manifest's checks. Raises ValueError."""
    if content["format_version"] > 1:
        return content
    added: dict[str, Any] = OLD_RELEASE | {"side_files": _side_files(content)}
    if "settings" in content:
        added |= upgrade_settings(content["settings"])
    return content | added | {"schema": _schema(content).to_json()}


def _schema(content: dict[str, Any]) -> Schema:
    _OUTLINE(content)
    classes = tuple(content.get("classes", ()))
    label: fields.Label | None = fields.Class(classes)
    if "boxes" in content:
        label = fields.Boxes(classes)
    elif content.get("label_values"):
        label = fields.Vector(classes, content["label_values"])
    elif content.get("class_counts") == {}:
        label = None
    columns = {title: fields.TYPES[kind]() for title, kind in content.get("columns", {}).items()}
    return Schema.of(ImagePolicy(), label, columns)


def upgrade_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings, and the choices that were the defaults then."""
    unstored = {name: _DEFAULTS[name] for name in _UNSTORED} | {"label_offset": 0}
    settings = unstored | settings | {"root": text.without_secrets(str(settings.get("root")))}
    info = FORMATS.get(str(settings.get("to")))
    if info and info.raw_order and not settings.get("encoded"):
        settings["channel_order"] = info.raw_order  # The first release called it rgb.
    if "png" in str(settings.get("encode_type")).lower():
        settings["quality"] = None  # It had no effect, and is refused.
    # In the formats of image files, the files' names decided the type if none was given.
    kind = settings.get("encode_type") if info and not info.holds_pixels else ""
    chosen = _DEFAULTS | {"encode_type": kind if kind in ("jpg", "png") else ""}
    return {"settings": settings, "chosen": chosen}


def _side_files(content: dict[str, Any]) -> list[str]:
    names = {"skipped.tsv"}
    names |= {"labels.txt"} if content.get("classes") else set()
    names |= {"mean.binaryproto"} if content.get("channel_mean") else set()
    for pattern in _SIDE_FILES.get(content["format"], ()):
        unsplit = "." if "/" in pattern else "train"
        names.update(pattern.format(split) for split in content.get("splits") or [unsplit])
    return sorted(name.removeprefix("./") for name in names)
