"""manifest.json: what a finished dataset holds, how it was made, and where its stores are."""

import contextlib
import dataclasses
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from convert import text, validate
from convert.catalog import FORMATS
from convert.errors import AccessError, ConvertError, ignoring_damage
from convert.fields import Schema, Vector
from convert.formats.checksum import ALGORITHM, to_text
from convert.paths import real_path
from convert.upgrade.manifest import upgrade
from convert.validate import count, fields, list_of, map_of, name, number, positive
from convert.version import VERSION as CONVERT_VERSION

if TYPE_CHECKING:
    from convert.stats import RecordStats

NAME = "manifest.json"
VERSION = 2
MEAN = "mean.binaryproto"
SKIPPED = "skipped.tsv"
DROPPED = "dropped.tsv"
INDEX = "hashes.bin"
LABELS = "labels.txt"
LABEL_STORE = "labels"
"""The subfolder of an image store that holds the store of its multi-label values."""

COPY = "copy"
"""In `dropped_by`, beside the names of options: a later split has the same file."""

_CLASS_COUNTS = map_of(validate.matching("-?[0-9]{1,10}"), count)
_SPLIT = fields({"class_counts": _CLASS_COUNTS, "written": count, "skipped": count})
_SHAPE = fields(dict.fromkeys(("channels", "height", "width"), list_of(count, 2)))
_SAMPLE = fields(
    {
        "input_shape": list_of(positive, 3),
        "label_lengths": list_of(positive),
        "one_hot": validate.switch,
        "channel_order": validate.matching("rgb|bgr"),
        "scale": lambda value: number(value) and value,
        "pixel_mean": list_of(number, 1, 3),
        "pixel_std": list_of(number, 1, 3),
    }
)


def _key(key: str, test: validate.Test = lambda _: True, required: bool = False) -> Any:
    """A field with its key in the JSON, which must never change, and the test of its value."""
    return dataclasses.field(
        default=None, metadata={"key": key, "test": test, "required": required}
    )


class _JsonObject:
    """A dataclass of `_key` fields. One that is None is left out of the JSON."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def to_json(self) -> dict[str, Any]:
        values = ((f.metadata["key"], getattr(self, f.name)) for f in dataclasses.fields(self))
        return {key: value for key, value in values if value is not None}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Raises ValueError, with the field that is wrong."""
        keys = {field.name: field.metadata for field in dataclasses.fields(cls)}
        tests = {spec["key"]: spec["test"] for spec in keys.values()}
        fields({s["key"]: s["test"] for s in keys.values() if s["required"]}, tests)(content)
        return cls(**{field: content.get(spec["key"]) for field, spec in keys.items()})


@dataclasses.dataclass(kw_only=True)
class ShardEntry(_JsonObject):
    """What the manifest says of one shard. docs/reference.md describes the fields."""

    path: str = _key("path", name, required=True)
    written: int = _key("written", count, required=True)
    skipped: int = _key("skipped", count, required=True)
    record_bytes: int | None = _key("record_bytes", count)
    split: str | None = _key("split", name)
    file: str | None = _key("file", name)
    file_bytes: int | None = _key("file_bytes", count)
    checksum: str = _key("checksum", validate.checksum, required=True)
    index_checksum: str | None = _key("index_checksum", validate.checksum)
    labels_checksum: str | None = _key("labels_checksum", validate.checksum)

    @classmethod
    def of(cls, path: str, split: str | None, stats: "RecordStats", store: dict[str, Any]) -> Self:
        counts = {"written": stats.written, "skipped": stats.skipped}
        entry = cls.from_json({"path": path, **counts, **store})
        return dataclasses.replace(entry, record_bytes=stats.record_bytes, split=split)


@dataclasses.dataclass(kw_only=True)
class Manifest(_JsonObject):
    """The whole of manifest.json. docs/reference.md describes the fields."""

    convert_version: str = _key("convert_version", name)
    format: str = _key("format", name, required=True)
    written: int = _key("written", count, required=True)
    skipped: int = _key("skipped", count, required=True)
    dropped: int | None = _key("dropped", count)
    dropped_by: dict[str, int] | None = _key("dropped_by", map_of(name, count))
    enlarged: int | None = _key("enlarged", count)
    buckets: dict[str, int] | None = _key("buckets", map_of(name, count))
    with_nulls: list[str] | None = _key("with_nulls", list_of(validate.string))
    record_bytes: int = _key("record_bytes", count)
    shape: dict[str, list[int]] = _key("shape", _SHAPE)
    checksum_algorithm: str = _key("checksum_algorithm")
    checksum: str = _key("checksum", validate.checksum, required=True)
    shards: list[ShardEntry] = _key("shards", list_of(validate.of_type(dict)), required=True)
    class_counts: dict[str, int] | None = _key("class_counts", _CLASS_COUNTS)
    channel_mean: list[float] | None = _key("channel_mean", list_of(number))
    channel_std: list[float] | None = _key("channel_std", list_of(number))
    splits: dict[str, dict[str, Any]] | None = _key("splits", map_of(name, _SPLIT))
    schema: Schema = _key("schema", validate.of_type(dict), required=True)
    boxes: dict[str, int] | None = _key("boxes")
    sample: dict[str, Any] | None = _key("sample", _SAMPLE)
    index_files: dict[str, str] | None = _key("index_files", map_of(name, validate.checksum))
    side_files: list[str] = _key("side_files", list_of(name))
    settings: dict[str, Any] | None = _key("settings", fields({}, {"encoded": validate.switch}))
    chosen: dict[str, Any] | None = _key("chosen", validate.of_type(dict))
    guessed: dict[str, Any] | None = _key("guessed", validate.of_type(dict))
    defaults_of: str | None = _key("defaults_of", name)
    source: dict[str, Any] | None = _key("list", fields({"images": count, "checksum": name}))
    device: str | None = _key("device")
    began_on: str | None = _key("began_on")
    next_numbers: dict[str, int] | None = _key("next_numbers", map_of(name, count))
    merged_from: list[str] | None = _key("merged_from")

    @classmethod
    def of(
        cls,
        to: str,
        schema: Schema,
        stats: "RecordStats",
        labels: Counter[int],
        shards: list[ShardEntry],
    ) -> Self:
        from convert.stats import DROPPED_BY, ENLARGED, IN_BUCKET, WITHOUT  # It imports NumPy.

        dropped_by = Counter(stats.counted(DROPPED_BY))
        dropped_by[COPY] = stats.dropped - dropped_by.total()
        return cls(
            convert_version=CONVERT_VERSION,
            format=to,
            schema=schema,
            written=stats.written,
            skipped=stats.skipped,
            dropped=stats.dropped or None,
            dropped_by=dict(+dropped_by) or None,
            enlarged=stats.counts[ENLARGED] or None,
            buckets=stats.counted(IN_BUCKET) or None,
            with_nulls=list(stats.counted(WITHOUT)) or None,
            record_bytes=stats.record_bytes,
            shape=stats.shape_ranges(),
            checksum_algorithm=ALGORITHM,
            checksum=_sum_of(shards),
            shards=shards,
            class_counts=class_counts(labels),
        )

    @property
    def classes(self) -> tuple[str, ...]:
        return self.schema.label.classes if self.schema.label else ()

    def outline(self) -> dict[str, Any]:
        """The schema in short, for people and for other programs."""
        label, others = self.schema.label, self.schema.others
        return {
            "classes": list(self.classes) or None,
            "label_values": label.length if isinstance(label, Vector) else None,
            "columns": {title: field.type_name for title, field in others.items()} or None,
        }

    def stored_run(self) -> dict[str, Any]:
        """What a resume compares, under the keys that job.json has for it."""
        return self.to_json() | {key: value for key, value in self.outline().items() if value}

    def by_folder(self) -> dict[str, list[ShardEntry]]:
        """The shards of each split, or all of them under ".", in order."""
        groups: dict[str, list[ShardEntry]] = {}
        for shard in self.shards:
            groups.setdefault(shard.split or ".", []).append(shard)
        return groups

    def encode(self) -> bytes:
        content = self.stored_run() | {
            "schema": self.schema.to_json(),
            "shards": [s.to_json() for s in self.shards],
        }
        versioned = {"made_by": "convert", "format_version": VERSION, **content}
        return json.dumps(versioned, indent=1).encode() + b"\n"


class Store(NamedTuple):
    """Where one shard's records lie."""

    path: Path
    """A folder, or the one file of a format that appends."""
    labels: Path | None = None
    shard: ShardEntry | None = None
    first_row: int = 0
    """The number of records in the earlier shards of the same folder."""
    named_split: str | None = None
    """The split according to its file name, if there is no manifest."""
    image_column: str | None = None
    """The field to take for the image, if there is no manifest and the user has named one."""

    @classmethod
    def of(cls, folder: Path, shard: ShardEntry, first_row: int = 0) -> "Store":
        labels = folder / LABEL_STORE if shard.labels_checksum else None
        return cls(folder / (shard.file or ""), labels, shard, first_row)

    @property
    def written(self) -> int | None:
        return self.shard.written if self.shard else None

    @property
    def split(self) -> str | None:
        return self.shard.split if self.shard else self.named_split


def class_counts(labels: Counter[int]) -> dict[str, int]:
    return {str(label): records for label, records in sorted(labels.items())}


def labels_file(classes: Sequence[str]) -> bytes:
    """The name of class N is on line N + 1, so a name must keep to one line."""
    lines = (title.replace("\n", "\\n").replace("\r", "\\r") + "\n" for title in classes)
    return "".join(lines).encode("utf-8", "surrogateescape")


def read(folder: Path) -> Manifest | None:
    """None if the folder has no manifest of ours."""
    if not (content := _load(folder / NAME)):
        return None
    check_version(folder / NAME, content, VERSION)
    try:
        Manifest.from_json({"schema": {}} | content)  # An upgrade needs fields of the right types.
        found = Manifest.from_json(upgrade(content))
        found.schema = Schema.from_json(found.schema)
        shards = found.shards = list(map(ShardEntry.from_json, content["shards"]))
        if found.format not in FORMATS:
            raise ConvertError(
                f"{text.show(folder)} has the format {found.format!r:.40}, which this release does "
                "not know. Upgrade convert."
            )
        fields(dict.fromkeys(FORMATS[found.format].manifest_keys, bool))(content)
        if {shard.split for shard in shards} - {None, *(found.splits or ())}:
            raise ValueError("a shard belongs to none of its splits")
        if sum(shard.written for shard in shards) != found.written:
            raise ValueError("its shards' records do not add up to its total")
        if _sum_of(shards) != found.checksum:
            raise ValueError("its shards' checksums do not add up to its own")
    except ValueError as error:
        raise ConvertError(f"the manifest of {text.show(folder)} is damaged: {error}.") from None
    return found


def is_ours(folder: Path) -> bool:
    """Whether the folder has a manifest of ours, of any version."""
    with ignoring_damage():
        return bool(_load(folder / NAME))
    return False


def check_version(path: Path, content: dict[str, Any], newest: int) -> None:
    version = content.get("format_version")
    if not isinstance(version, int) or not 1 <= version <= newest:
        raise ConvertError(
            f"{text.show(path)} has format version {version!r}, and this release reads up to "
            f"version {newest}. Upgrade convert."
        )


def locate(path: Path) -> tuple[Path, Manifest, list[Store]] | None:
    """The dataset that `path` is, or is a part of: its folder, its manifest, and those stores."""
    place = real_path(path)
    for folder in (place, *place.parents[:2]):
        # Above a store, a broken manifest may be some other program's.
        if (folder == place or _is_readable(folder)) and (found := read(folder)):
            stores, rows = [], Counter[str]()
            for shard in found.shards:
                stores.append(Store.of(folder / shard.path, shard, rows[shard.path]))
                rows[shard.path] += shard.written
            chosen = [
                store
                for store in stores
                if store.path.is_relative_to(place) or folder / (store.split or "") == place
            ]
            return (folder, found, chosen) if chosen else None
    return None


def _is_readable(folder: Path) -> bool:
    with contextlib.suppress(AccessError):  # A policy may allow nothing above the path.
        return is_ours(folder)
    return False


def _load(path: Path) -> dict[str, Any] | None:
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConvertError(f"cannot read {text.show(path)}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ConvertError(f"{text.show(path)} is damaged: {error}.") from None
    return content if isinstance(content, dict) and content.get("made_by") == "convert" else None


def _sum_of(shards: list[ShardEntry]) -> str:
    return to_text(sum(int(shard.checksum, 16) for shard in shards))
