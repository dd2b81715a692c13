"""A Hugging Face dataset card, whose YAML header tells `datasets` the splits and the features."""

from typing import Any

import yaml

from convert.formats.image_files import nonempty_splits
from convert.formats.manifest import Manifest

NAME = "README.md"
DTYPES = {"str": "string", "int": "int64", "float": "float64", "bool": "bool"}


def make(manifest: Manifest, features: list[dict[str, Any]] | None = None) -> bytes:
    splits = nonempty_splits(manifest)
    files = [
        {"split": name, "path": [f"{s.path}/{s.file}".removeprefix("./") for s in shards]}
        for name, shards in splits.items()
    ]
    head: dict[str, Any] = {"configs": [{"config_name": "default", "data_files": files}]}
    if features:
        head["dataset_info"] = {"features": features}
    rows = (f"| {name} | {sum(s.written for s in shards):,} |\n" for name, shards in splits.items())
    body = "# Images\n\nMade with `convert`; `manifest.json` says how.\n\n"
    table = "| Split | Images |\n| --- | --- |\n" + "".join(rows)
    return f"---\n{yaml.safe_dump(head, sort_keys=False)}---\n\n{body}{table}".encode()
