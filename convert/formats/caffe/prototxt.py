"""The layers with which Caffe trains on shards. One Data layer reads only one store."""

import os
from pathlib import Path

from convert import text
from convert.errors import log
from convert.fields import Vector
from convert.formats import manifest
from convert.formats.manifest import Manifest

NAME = "data.prototxt"
_BATCH = 64


def files(content: Manifest, out: Path) -> dict[str, bytes]:
    """A data.prototxt for each split that has several shards, or separate label stores."""
    found, mean = {}, out / manifest.MEAN if content.channel_mean else None
    has_label_stores = isinstance(content.schema.label, Vector)
    for folder, shards in content.by_folder().items():
        stores = {out / shard.path: shard.written for shard in shards if shard.written}
        if not stores or (shards[0].path == folder and not has_label_stores):
            continue
        if empty := [shard.path for shard in shards if not shard.written]:
            log.warning(
                f"every image of {text.count(len(empty), 'shard')} was skipped, first {empty[0]}. "
                f"Caffe crashes on an empty store, so {NAME} leaves those out."
            )
        found[f"{folder}/{NAME}"] = _layers(stores, content.format, mean, has_label_stores)
    return found


def _layers(stores: dict[Path, int], backend: str, mean: Path | None, label_stores: bool) -> bytes:
    """Each store gives a batch its share, or a small one would be seen far more often."""
    largest = max(stores.values())
    most = max(1, _BATCH * largest // sum(stores.values()))
    batches = [max(1, round(most * records / largest)) for records in stores.values()]
    transform = f"  transform_param {{ mean_file: {_quoted(mean)} }}\n" if mean else ""
    layers = [
        f'# Put your net after these layers. They give "data" and "label", in batches of '
        f"{sum(batches)}.\n"
    ]
    for index, (store, batch) in enumerate(zip(stores, batches, strict=True)):
        data, label = f"data{index}", f"label{index}"
        tops = [data] if label_stores else [data, label]
        layers.append(_data_layer(f"shard{index}", tops, transform, store, backend, batch))
        if label_stores:
            labels = store / manifest.LABEL_STORE
            layers.append(_data_layer(f"labels{index}", [label], "", labels, backend, batch))
    for top in ("data", "label"):
        bottoms = "".join(f'  bottom: "{top}{index}"\n' for index in range(len(stores)))
        layers.append(
            f'layer {{\n  name: "{top}"\n  type: "Concat"\n{bottoms}  top: "{top}"\n'
            "  concat_param { axis: 0 }\n}\n"
        )
    return "".join(layers).encode()


def _data_layer(
    name: str, tops: list[str], transform: str, store: Path, backend: str, batch: int
) -> str:
    outputs = "".join(f'  top: "{top}"\n' for top in tops)
    return (
        f'layer {{\n  name: "{name}"\n  type: "Data"\n{outputs}{transform}'
        f"  data_param {{ source: {_quoted(store)} backend: {backend.upper()} "
        f"batch_size: {batch} }}\n}}\n"
    )


def _quoted(path: Path) -> str:
    plain = set(range(0x20, 0x7F)) - set(b'"\\')
    return '"' + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in os.fsencode(path)) + '"'
