"""A Hugging Face dataset card, whose YAML header tells `datasets` the splits and the features."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import xxhash

from convert import fields, text
from convert.formats.image_files import nonempty_splits
from convert.formats.manifest import Manifest, ShardEntry

NAME = "README.md"
DTYPES: dict[type[fields.Field], str] = {
    fields.Text: "string",
    fields.Integer: "int64",
    fields.Float: "float64",
    fields.Boolean: "bool",
}
NESTED = (fields.List, fields.Struct)


MOST_CLASSES = 30_000  # ImageNet-21k fits. The Hub refuses a card with 50,000.
_CLASSES_SHOWN = 50
_START = "<!-- convert writes from here on. What you add above and below stays. -->"
_END = "<!-- convert writes up to here. -->"
_OURS = re.compile(
    f"(?s){_START}.*{_END}\n?"
    r"|Made with `convert`; `manifest.json` says how.\s+(\|[^\n]*\n?)+"  # As 0.1.0 wrote it.
)
_PARTS = re.compile(r"(?s)(?:\s*---[ \t]*\n(.*?\n)---[ \t]*(?:\n|$))?(.*)")


def class_type(classes: Sequence[str]) -> Any:
    if not 0 < len(classes) <= MOST_CLASSES:
        return "int64"
    return {"class_label": {"names": {str(n): title for n, title in enumerate(classes)}}}


def path_of(shard: ShardEntry) -> str:
    return f"{shard.path}/{shard.file}".removeprefix("./")


def make(manifest: Manifest, features: list[dict[str, Any]] | None = None) -> bytes:
    splits = nonempty_splits(manifest)
    files = [{"split": name, "path": list(map(path_of, shards))} for name, shards in splits.items()]
    # `datasets` keys its cache by the folder's name and this header, and never looks at the files.
    digest = xxhash.xxh3_64("".join(shard.checksum for shard in manifest.shards).encode())
    description = f"checksum {digest.hexdigest()}"
    config = {"config_name": "default", "description": description, "data_files": files}
    info: dict[str, Any] = {"features": features} if features else {}
    info["splits"] = [
        {
            "name": name,
            "num_bytes": sum(shard.record_bytes or 0 for shard in shards),
            "num_examples": sum(shard.written for shard in shards),
        }
        for name, shards in splits.items()
    ]
    info["download_size"] = sum(shard.file_bytes or 0 for shard in manifest.shards)
    info["dataset_size"] = manifest.record_bytes
    body = "\n\n".join([_START, *_sections(manifest, info["splits"]), _END])
    return _joined({"configs": [config], "dataset_info": info}, f"\n# Images\n\n{body}\n")


def with_users_text(new: bytes, earlier: bytes) -> bytes:
    """The earlier card, with our part of its header and of its text renewed."""
    (head, body), (own_head, own_body) = _parsed(new), _parsed(earlier)
    ours = next(_OURS.finditer(body))[0]
    kept, replaced = _OURS.subn(lambda _: ours, own_body, 1)
    if isinstance(configs := own_head.get("configs"), list):
        others = (c for c in configs if isinstance(c, dict) and c.get("config_name") != "default")
        head["configs"] += others
    return _joined(own_head | head, kept if replaced else f"{own_body.rstrip()}\n\n{ours}")


def _parsed(card: bytes) -> tuple[dict[str, Any], str]:
    """A header that cannot be read stays as text."""
    import yaml  # Late, as most runs need none.

    whole = card.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")
    head, body = next(_PARTS.finditer(whole)).groups("")
    with contextlib.suppress(yaml.YAMLError):
        if isinstance(parsed := yaml.safe_load(head), dict):
            return parsed, body
    return {}, f"\n{whole}"


def _joined(head: dict[str, Any], body: str) -> bytes:
    import yaml

    header = yaml.safe_dump(head, sort_keys=False)
    return f"---\n{header}---\n{body}".encode("utf-8", "surrogateescape")


def _sections(manifest: Manifest, splits: list[dict[str, Any]]) -> Iterator[str]:
    yield "Made with `convert`; `manifest.json` says how."
    yield _table(("Split", "Images"), [(s["name"], f"{s['num_examples']:,}") for s in splits])
    yield _table(
        ("Field", "Type"), [(name, own.type_name) for name, own in manifest.schema.items()]
    )
    if classes := manifest.classes:
        more = f", and {len(classes) - _CLASSES_SHOWN:,} more" if classes[_CLASSES_SHOWN:] else ""
        yield f"Classes, from 0 on: {', '.join(map(_plain, classes[:_CLASSES_SHOWN]))}{more}."


def _table(titles: tuple[str, str], rows: list[tuple[str, str]]) -> str:
    lines = titles, ("---", "---"), *((_plain(name), value) for name, value in rows)
    return "\n".join(f"| {left} | {right} |" for left, right in lines)


def _plain(name: str) -> str:
    """So that it is neither Markdown nor HTML, nor becomes a link."""
    return re.sub(r"[^\w -]|(?<!\w)_|_(?!\w)|__", _entities, text.utf8(name))


def _entities(found: re.Match[str]) -> str:
    return "".join(f"&#{ord(letter)};" for letter in found[0])
