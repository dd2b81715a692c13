"""What a dataset holds: from its manifest, or else from its records."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from convert import text
from convert.commands import parallel
from convert.dataset.find import DatasetInfo
from convert.dataset.named import NamedDataset
from convert.errors import BadImageError, ConvertError, ignoring_damage, log, silenced
from convert.fields import Vector
from convert.formats.manifest import Manifest, class_counts
from convert.job import foreign_options
from convert.options import as_flags
from convert.paths import is_url
from convert.system import resources

if TYPE_CHECKING:
    from convert.dataset.records import Records

_Facts = dict[str, Any]
_AXES = ("channels", "height", "width")
_MOST_CLASSES, _TYPES_SAMPLED = 20, 100
_USUAL = {"box_frame": ("auto", "stored"), "box_format": ("xyxy",), "check_jpegs": (True,)}


@dataclass
class _Counts:
    """Of the records that could be read."""

    labels: Counter[tuple[int | None, str | None]] = field(default_factory=Counter)
    """By label and class name, as they are stored."""
    lengths: Counter[int] = field(default_factory=Counter)
    """By how many values their labels have."""
    boxes: Counter[str] = field(default_factory=Counter)
    images: Counter[tuple[tuple[int, int, int], bool]] = field(default_factory=Counter)
    """By shape, and by whether they are encoded."""


def gather_one(dataset: NamedDataset, show_progress: bool) -> _Facts:
    info = dataset.info
    found = gather(info, show_progress)
    if missing := [store.path for store in info.stores if not store.path.exists()]:
        first = text.show(missing[0])
        log.warning(f"{text.count(len(missing), 'shard')} missing. The first is {first}.")
    elif info.manifest and info.manifest.boxes is not None and not is_url(info.folder):
        try:
            boxes = _count(info, show_progress)[1].boxes  # Not the list's, as a crop drops some.
            found["box_counts"] = dict(sorted(boxes.items())) or None
        except ConvertError as error:
            log.warning(f"the boxes cannot be counted: {error}")
    return found


def gather(info: DatasetInfo, show_progress: bool) -> _Facts:
    """Every field is always there, and is None where it is not known or does not apply."""
    content = info.manifest
    found: _Facts = {
        "format": info.format.name,
        "manifest": content is not None,
        "shards": len(info.stores),
        "bytes": info.size(),
        **dict.fromkeys(("records", "skipped", "shape", "encoded", "classes", "class_counts")),
        **dict.fromkeys(("box_counts", "label_values", "splits", "sample", "settings")),
        **dict.fromkeys(("channel_order", "columns", "buckets")),
    }
    found |= _from_manifest(info, content) if content else _from_records(info, show_progress)
    if found["encoded"] is False and found["shape"] and found["shape"]["channels"][1] == 3:
        order = (found["sample"] or {}).get("channel_order", "rgb")
        found["channel_order"] = info.format.raw_order or order
    return found


def _from_manifest(info: DatasetInfo, content: Manifest) -> _Facts:
    shards = [store.shard for store in info.stores if store.shard]
    chosen = Counter(store.split for store in info.stores)
    every = Counter(shard.split for shard in content.shards)
    splits = {
        name: {"records": split["written"]} | {k: split[k] for k in ("skipped", "class_counts")}
        for name, split in (content.splits or {}).items()
        if chosen[name] == every[name]
    }
    counts, settings = content.class_counts, content.settings
    if not info.is_whole:  # The manifest counts the classes of splits, but not of shards.
        counts = next((split["class_counts"] for split in splits.values()), None)
    return {
        "records": sum(shard.written for shard in shards),
        "skipped": sum(shard.skipped for shard in shards) if not info.is_whole else content.skipped,
        "encoded": (settings or {}).get("encoded"),
        "class_counts": None if isinstance(content.schema.label, Vector) else counts or None,
        "splits": splits or None,
        "shape": content.shape,
        "buckets": content.buckets if info.is_whole else None,
        "sample": content.sample,
        "settings": settings,
        **content.outline(),
    }


def _from_records(info: DatasetInfo, show_progress: bool) -> _Facts:
    from convert.dataset.classes import numbering_of

    records, counts = _count(info, show_progress)
    numbering, classes = numbering_of(records), Counter[int]()
    for (label, name), count in counts.labels.items():
        if (number := numbering.number(label, name)) is not None:
            classes[number] += count
    ranges = zip(_AXES, zip(*(shape for shape, _ in counts.images), strict=True), strict=False)
    return {
        "records": len(records),
        "shape": {axis: [min(sides), max(sides)] for axis, sides in ranges} or None,
        "encoded": any(encoded for _, encoded in counts.images),
        "classes": list(numbering.names) or None,
        "box_counts": dict(sorted(counts.boxes.items())) or None,
        "class_counts": class_counts(classes) or None,
        "label_values": max(counts.lengths, default=0) or None,
        "columns": _types_of_others(records) or None,
        "splits": {name: {"records": len(own)} for name, own in records.splits.items()} or None,
    }


def _types_of_others(records: "Records") -> dict[str, str]:
    """As a sample of the records shows them."""
    import numpy as np

    from convert.dataset.listing import list_records

    some = np.unique(np.linspace(0, len(records) - 1, _TYPES_SAMPLED).astype(np.uint32))
    with ignoring_damage(), silenced():
        others = list_records(records, among=some).entries.others
        return {title: column.field.type_name for title, column in others.items()}
    return {}


def _count(info: DatasetInfo, show_progress: bool) -> tuple["Records", _Counts]:
    """The images are counted only if no manifest describes them."""
    from convert.dataset.records import Records  # A manifest alone needs no NumPy.

    def count(piece: Iterator[int]) -> _Counts:
        counts = _Counts()
        for index in piece:
            with ignoring_damage(BadImageError, ValueError):
                labels = records.labels(index)
                if not info.manifest:
                    image = records.image(index)
                    counts.images[image.shape(), image.pixels is None] += 1
                counts.lengths[len(labels.values)] += 1
                if labels.rects is not None:
                    counts.boxes.update(rect.label for rect in labels.rects)
                elif not labels.values:
                    counts.labels[labels.label, labels.class_name] += 1
        return counts

    records, total = Records(info).prepare(), _Counts()
    for part in parallel.over_records(records, count, resources.usable_cores(), show_progress):
        for name, counter in vars(total).items():
            counter.update(getattr(part, name))
    if unreadable := len(records) - total.lengths.total():
        log.warning(f"{text.count(unreadable, 'record')} cannot be read. convert verify says why.")
    return records, total


def as_text(found: _Facts) -> str:
    skipped = f", and {found['skipped']:,} skipped" if found["skipped"] else ""
    shards = f", in {found['shards']:,} shards" if found["shards"] > 1 else ""
    splits, columns = found["splits"] or {}, found["columns"] or {}
    unlabelled = (found["class_counts"] or {}).get("-1")
    rows = {
        "Format": found["format"] + shards + ("" if found["manifest"] else ", without a manifest"),
        "Records": f"{found['records']:,}{skipped}",
        "Splits": ", ".join(f"{name} {split['records']:,}" for name, split in splits.items()),
        "Shape": _shape(found),
        "Size": text.size(found["bytes"]),
        "Labels": found["label_values"] and f"{found['label_values']:,} values for each image",
        "No label": unlabelled and f"{text.count(unlabelled, 'record')}, stored as -1",
        "Columns": ", ".join(f"{title} ({kind})" for title, kind in columns.items()),
        "Settings": as_flags(_given_settings(found)),
    }
    lines = [f"{title:<9} {text.show(value)}" for title, value in rows.items() if value]
    return "\n".join(lines + _bucket_lines(found["buckets"] or {}) + _class_lines(found))


def _bucket_lines(buckets: dict[str, int]) -> list[str]:
    rows = sorted(buckets.items(), key=lambda bucket: -bucket[1])
    head = [f"Buckets   {len(rows):,}", f"{'records':>18}  width x height"] if rows else []
    return head + [f"{count:>18,}  {text.show(size)}" for size, count in rows]


def _given_settings(found: _Facts) -> dict[str, Any]:
    """Without those that are off, usual, or for another format."""
    silent = {"root", "to", *foreign_options(found["format"])}
    settings = (found["settings"] or {}).items()
    return {k: v for k, v in settings if v and k not in silent and v not in _USUAL.get(k, ())}


def _shape(found: _Facts) -> str:
    if not found["shape"]:
        return ""
    ranges = (found["shape"][axis] for axis in _AXES)
    sides = " x ".join(str(low) if low == high else f"{low}-{high}" for low, high in ranges)
    storage = {True: ", encoded", False: ", raw", None: ""}[found["encoded"]]
    order = found["channel_order"]
    stored = f", stored as {', '.join(order.upper())}" if order else ""
    return f"{sides} (channels x height x width){storage}{stored}"


def _class_lines(found: _Facts) -> list[str]:
    names = dict(enumerate(found["classes"] or ()))
    if found["box_counts"]:
        counts, unit, units = list(found["box_counts"].items()), "box", "boxes"
    elif pairs := [pair for pair in (found["class_counts"] or {}).items() if pair[0] != "-1"]:
        counts = [(f"{n} {names.get(int(n), '')}".strip(), count) for n, count in pairs]
        unit, units = "record", "records"
    else:
        listed = ", ".join(map(text.show, list(names.values())[:_MOST_CLASSES]))
        more = ", ..." if len(names) > _MOST_CLASSES else ""
        return [f"Classes   {len(names):,}: {listed}{more}"] if names else []
    least, most = min(count for _, count in counts), max(count for _, count in counts)
    each = f"{least:,}" if least == most else f"{least:,} to {most:,}"
    lines = [f"Classes   {len(counts):,}, with {each} {unit if most == 1 else units} each"]
    lines.append(f"{units:>18}  class")
    lines += [f"{count:>18,}  {text.show(name)}" for name, count in counts[:_MOST_CLASSES]]
    if len(counts) > _MOST_CLASSES:
        lines.append(f"{'':10}and {len(counts) - _MOST_CLASSES:,} more, which --json lists")
    return lines
