"""An older manifest's JSON, as this release would have written it."""

from typing import Any

from convert import text
from convert.catalog import FORMATS
from convert.upgrade import OLD_RELEASE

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


def upgrade(content: dict[str, Any]) -> dict[str, Any]:
    """`content` has passed the manifest's checks."""
    if "convert_version" in content:
        return content
    added: dict[str, Any] = OLD_RELEASE | {"side_files": _side_files(content)}
    if "settings" in content:
        added["settings"] = upgrade_settings(content["settings"])
    return content | added


def upgrade_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The first release kept a URL's user name, and called Caffe's raw records rgb."""
    unstored: dict[str, Any] = {
        "srgb": False,
        "keep_metadata": True,
        "background": "none",
        "split_stable": False,
    }
    unstored |= {"box_format": "xyxy", "label_offset": 0}
    settings = unstored | settings | {"root": text.without_secrets(str(settings.get("root")))}
    info = FORMATS.get(str(settings.get("to")))
    if info and info.raw_order and not settings.get("encoded"):
        settings["channel_order"] = info.raw_order
    if "png" in str(settings.get("encode_type")).lower():
        settings["quality"] = None  # It had no effect, and is refused.
    return settings


def _side_files(content: dict[str, Any]) -> list[str]:
    names = {"skipped.tsv"}
    names |= {"labels.txt"} if content.get("classes") else set()
    names |= {"mean.binaryproto"} if content.get("channel_mean") else set()
    for pattern in _SIDE_FILES.get(content["format"], ()):
        unsplit = "." if "/" in pattern else "train"
        names.update(pattern.format(split) for split in content.get("splits") or [unsplit])
    return sorted(name.removeprefix("./") for name in names)
