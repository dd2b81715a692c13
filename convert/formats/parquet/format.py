"""Parquet as a format: its shards, and its dataset card."""

import os
import re
from pathlib import Path

from convert.entries import Entries, Row
from convert.fields import Schema
from convert.formats import card
from convert.formats.base import Allocate, Reader, Sample, State, Writer
from convert.formats.image_files import ImageFileFormat, can_keep_for_pillow, nonempty_splits
from convert.formats.manifest import Manifest, Store
from convert.formats.parquet import transfer
from convert.formats.parquet.codecs import CODECS, for_card
from convert.options import SPLIT_NAME
from convert.paths import is_url
from convert.plan import Shard
from convert.settings import ImagePolicy
from convert.storage.pinned import first_bytes


class Parquet(ImageFileFormat):
    """A file cannot be read without its footer, so the shard is the unit of resume."""

    codecs, streams = CODECS, False
    own_names = rf"data(/{SPLIT_NAME}-\d{{5}}-of-\d{{5,6}}\.parquet)?|{re.escape(card.NAME)}"
    own_columns = ("image", "label", "labels", "objects")

    def file_name(self, shard: Shard) -> str:
        return super().file_name(shard) + self.info.suffix

    def path_of(self, split: str) -> str:
        return f"{self.info.shard_folder}/{split}-*.parquet"

    def image_policy(self, policy: ImagePolicy) -> ImagePolicy:
        return super().image_policy(policy)._replace(keeps=can_keep_for_pillow)

    def stored_size(self, entries: Entries, record: int) -> float:
        return record + entries.name_bytes

    def serialize(self, schema: Schema, row: Row, sample: Sample, allocate: Allocate) -> None:
        transfer.pack(schema, sample, allocate)

    def open_writer(
        self, schema: Schema, shard: Shard, folder: Path, state: State | None
    ) -> Writer:
        from convert.formats.parquet.writer import ParquetWriter

        return ParquetWriter(folder / self.file_name(shard), schema)

    def side_files(self, entries: Entries, manifest: Manifest, out: Path) -> dict[str, bytes]:
        declared = {name: CODECS[type(own)].declare(own) for name, own in manifest.schema.items()}
        return {card.NAME: card.make(manifest, for_card(declared)["struct"])}

    def load_with(self, out: str, manifest: Manifest) -> str:
        if is_url(out):
            source = f"{self.info.name!r}, data_files={self._data_files(out, manifest)!r}"
        else:  # A bare name such as parquet or imagefolder would mean a loader, not the folder.
            source = repr(out if "/" in out else os.path.join(".", out))
        return f"import datasets; dataset = datasets.load_dataset({source})"

    def _data_files(self, out: str, manifest: Manifest) -> dict[str, str | list[str]]:
        """Some releases of `datasets` fail on a shard without rows, so no pattern may match one."""
        has_empty = not all(shard.written for shard in manifest.shards)
        return {
            name: [os.path.join(out, card.path_of(shard)) for shard in shards]
            if has_empty
            else os.path.join(out, self.path_of(name))
            for name, shards in nonempty_splits(manifest).items()
        }

    def open_reader(self, store: Store, manifest: Manifest | None) -> Reader:
        from convert.formats.parquet.reader import ParquetReader

        return ParquetReader(store, manifest)


def is_shard(path: Path) -> bool:
    """A metadata.parquet holds the labels of an image folder, not images."""
    return first_bytes(path, 4) == b"PAR1" and path.stem != "metadata"
