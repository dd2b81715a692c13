"""The fields that readers take from a manifest, checked once so that each may trust them."""

from typing import Any

from convert.job import CHOICES
from convert.schema import (
    Test,
    checksum,
    count,
    fields,
    list_of,
    map_of,
    matching,
    name,
    number,
    positive,
    string,
    switch,
)

_FORMAT = matching("|".join(CHOICES["to"]))
_CLASS_COUNTS = map_of(matching("-?[0-9]{1,10}"), count)
_TOTALS: dict[str, Test] = {"written": count, "skipped": count}
_SHARD = fields(
    {"path": name, "checksum": checksum, **_TOTALS},
    {"split": name, "file": name, "file_bytes": count, "labels_checksum": checksum},
)
_SAMPLE = fields(
    {
        "input_shape": list_of(positive, 3),
        "label_lengths": list_of(positive),
        "one_hot": switch,
        "channel_order": matching("rgb|bgr"),
        "scale": lambda value: number(value) and value,
        "pixel_mean": list_of(number, 1, 3),
        "pixel_std": list_of(number, 1, 3),
    }
)
_MANIFEST = fields(
    {"format": _FORMAT, "checksum": checksum, "shards": list_of(_SHARD), **_TOTALS},
    {
        "shape": fields(dict.fromkeys(("channels", "height", "width"), list_of(count, 2))),
        "classes": list_of(string),
        "class_counts": _CLASS_COUNTS,
        "channel_mean": list_of(number),
        "channel_std": list_of(number),
        "splits": map_of(name, fields({"class_counts": _CLASS_COUNTS, **_TOTALS})),
        "label_values": count,
        "sample": _SAMPLE,
        "index_files": map_of(name, checksum),
        "settings": fields({}, {"encoded": switch}),
    },
)


def check(content: dict[str, Any]) -> None:
    """Raises ValueError with the cause."""
    _MANIFEST(content)
    shards = content["shards"]
    if content["format"] == "nntrainer":
        fields({"sample": _SAMPLE})(content)
    if {s["split"] for s in shards if "split" in s} - set(content.get("splits", ())):
        raise ValueError("a shard belongs to none of its splits")
    if sum(shard["written"] for shard in shards) != content["written"]:
        raise ValueError("its shards' records do not add up to its total")
    if sum(int(shard["checksum"], 16) for shard in shards) % 2**64 != int(content["checksum"], 16):
        raise ValueError("its shards' checksums do not add up to its own")
