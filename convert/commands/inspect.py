"""What a dataset holds: from its manifest, or else from its records."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from convert import text
from convert.commands import parallel
from convert.dataset.find import DatasetInfo
from convert.dataset.named import NamedDataset
from convert.errors import ConvertError, log
from convert.fields import Vector
from convert.formats.manifest import Manifest, class_counts
from convert.job import foreign_options
from convert.options import as_flags
from convert.system import resources

if TYPE_CHECKING:
    from convert.formats.base import Reader

_Facts = dict[str, Any]
_AXES = ("channels", "height", "width")
_MOST_CLASSES = 20
_USUAL_SETTINGS = (
    ("box_frame", "auto"),
    ("box_frame", "stored"),
    ("box_format", "xyxy"),
    ("check_jpegs", True),
)


@dataclass
class _Survey:
    """What the records of a dataset without a manifest hold. It adds up across workers."""

    classes: Counter[Any] = field(default_factory=Counter)
    """Records for each pair of a label and a class name, as they are stored."""
    boxes: Counter[str] = field(default_factory=Counter)
    shapes: set[tuple[int, int, int]] = field(default_factory=set)
    unreadable: int = 0
    encoded: bool = False
    label_values: int = 0

    def add(self, other: "_Survey") -> None:
        self.classes.update(other.classes)
        self.boxes.update(other.boxes)
        self.shapes |= other.shapes
        self.unreadable += other.unreadable
        self.encoded |= other.encoded
        self.label_values = max(self.label_values, other.label_values)


def gather_one(dataset: NamedDataset, show_progress: bool) -> _Facts:
    info = dataset.info
    found = gather(info, show_progress)
    spelled = dataset.remote.with_urls if dataset.remote else str
    if missing := [store.path for store in info.stores if not store.path.exists()]:
        first = spelled(text.show(missing[0]))
        log.warning(f"{text.count(len(missing), 'shard')} missing. The first is {first}.")
    elif info.manifest and info.manifest.boxes is not None and not dataset.remote:
        try:
            found["box_counts"] = _count_boxes(info, show_progress)
        except ConvertError as error:
            log.warning(f"the boxes cannot be counted: {error}")
    return found


def gather(info: DatasetInfo, show_progress: bool) -> _Facts:
    """Every field is always there, and is None where it is not known or does not apply."""
    found: _Facts = {
        "format": info.format.name,
        "manifest": info.manifest is not None,
        "shards": len(info.stores),
        "bytes": info.size(),
        **dict.fromkeys(("records", "skipped", "shape", "encoded", "classes", "class_counts")),
        **dict.fromkeys(("box_counts", "label_values", "splits", "sample", "settings")),
        **dict.fromkeys(("channel_order", "columns")),
    }
    if not info.manifest:
        found |= _from_records(info, show_progress)
    else:
        found |= _from_manifest(info, info.manifest)
    if found["encoded"] is False:
        order = info.format.raw_order or (found["sample"] or {}).get("channel_order", "rgb")
        if found["shape"] and found["shape"]["channels"][1] == 3:
            found["channel_order"] = order
    return found


def _count_boxes(info: DatasetInfo, show_progress: bool) -> dict[str, int] | None:
    """From the records and not the list, since a crop drops some boxes."""
    from convert.dataset.records import Records

    records = Records(info).prepare()

    def count(piece: Iterator[int]) -> Counter[str]:
        return Counter(rect.label for index in piece for rect in records.labels(index).rects or ())

    work = len(records), info.size(), resources.usable_cores(), show_progress
    counts = Counter[str]()
    for part in parallel.over_records(records, count, *work):
        counts.update(part)
    return dict(sorted(counts.items())) or None


def _from_manifest(info: DatasetInfo, content: Manifest) -> _Facts:
    shards = [store.shard for store in info.stores if store.shard]
    chosen = Counter(store.split for store in info.stores)
    every = Counter(shard.split for shard in content.shards)
    splits = {
        name: {
            "records": split["written"],
            "skipped": split["skipped"],
            "class_counts": split["class_counts"],
        }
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
        "sample": content.sample,
        "settings": settings,
        **content.outline(),
    }


def _from_records(info: DatasetInfo, show_progress: bool) -> _Facts:
    from convert.dataset.records import Records

    records = Records(info).prepare()

    def survey(piece: Iterator[int]) -> _Survey:
        found = _Survey()
        for index in piece:
            try:
                labels = records.labels(index)
                shape, encoded = records.read(index, _shape_and_encoded)
            except ConvertError:
                found.unreadable += 1
                continue
            found.shapes.add(shape)
            found.encoded |= encoded
            found.label_values = max(found.label_values, len(labels.values))
            if labels.rects is not None:
                found.boxes.update(rect.label for rect in labels.rects)
            elif not labels.values:
                found.classes[labels.label, labels.class_name] += 1
        return found

    total, cores = _Survey(), resources.usable_cores()
    for part in parallel.over_records(
        records, survey, len(records), info.size(), cores, show_progress
    ):
        total.add(part)
    if total.unreadable:
        unreadable = text.count(total.unreadable, "record")
        log.warning(f"{unreadable} cannot be read. convert verify says why.")
    counts = Counter[int]()
    for (label, name), count in total.classes.items():
        if (number := records.numbering.number(label, name)) is not None:
            counts[number] += count
    ranges = zip(_AXES, zip(*total.shapes, strict=True), strict=False)
    return {
        "records": len(records),
        "shape": {axis: [min(sides), max(sides)] for axis, sides in ranges} or None,
        "encoded": total.encoded,
        "classes": records.classes and list(records.classes),
        "box_counts": dict(sorted(total.boxes.items())) or None,
        "class_counts": class_counts(counts) or None,
        "label_values": total.label_values or None,
    }


def _shape_and_encoded(reader: "Reader", index: int) -> tuple[tuple[int, int, int], bool]:
    image = reader.image(index)
    return image.shape(), image.pixels is None


def as_text(found: _Facts) -> str:
    skipped = f", and {found['skipped']:,} skipped" if found["skipped"] else ""
    shards = f", in {found['shards']:,} shards" if found["shards"] > 1 else ""
    splits = found["splits"] or {}
    rows = {
        "Format": found["format"] + shards + ("" if found["manifest"] else ", without a manifest"),
        "Records": f"{found['records']:,}{skipped}",
        "Splits": ", ".join(f"{name} {split['records']:,}" for name, split in splits.items()),
        "Shape": _shape(found),
        "Size": text.size(found["bytes"]),
        "Labels": found["label_values"] and f"{found['label_values']:,} values for each image",
        "No label": (unlabelled := (found["class_counts"] or {}).get("-1"))
        and f"{text.count(unlabelled, 'record')}, stored as -1",
        "Columns": ", ".join(
            f"{title} ({kind})" for title, kind in (found["columns"] or {}).items()
        ),
        "Settings": as_flags(_given_settings(found)),
    }
    lines = [f"{title:<9} {text.show(value)}" for title, value in rows.items() if value]
    return "\n".join(lines + _class_lines(found))


def _given_settings(found: _Facts) -> dict[str, Any]:
    """Those that say something, and that the lines above do not show."""
    silent = {"root", "to", *foreign_options(found["format"])}
    return {
        name: value
        for name, value in (found["settings"] or {}).items()
        if value and name not in silent and (name, value) not in _USUAL_SETTINGS
    }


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
