"""A Hugging Face dataset card, whose YAML header tells `datasets` the splits and the features."""

from typing import Any

import xxhash
import yaml

from convert import fields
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


def path_of(shard: ShardEntry) -> str:
    return f"{shard.path}/{shard.file}".removeprefix("./")


def make(manifest: Manifest, features: list[dict[str, Any]] | None = None) -> bytes:
    splits = nonempty_splits(manifest)
    files = [{"split": name, "path": list(map(path_of, shards))} for name, shards in splits.items()]
    # `datasets` keys its cache by the folder's name and this header, and never looks at the files.
    digest = xxhash.xxh3_64("".join(shard.checksum for shard in manifest.shards).encode())
    description = f"checksum {digest.hexdigest()}"
    config = {"config_name": "default", "description": description, "data_files": files}
    head: dict[str, Any] = {"configs": [config]}
    if features:
        head["dataset_info"] = {"features": features}
    rows = (f"| {name} | {sum(s.written for s in shards):,} |\n" for name, shards in splits.items())
    body = "# Images\n\nMade with `convert`; `manifest.json` says how.\n\n"
    table = "| Split | Images |\n| --- | --- |\n" + "".join(rows)
    return f"---\n{yaml.safe_dump(head, sort_keys=False)}---\n\n{body}{table}".encode()
