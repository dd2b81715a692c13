"""The interface of an output format, with its writer and its reader."""

import contextlib
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from convert import formats, text
from convert.catalog import FormatInfo
from convert.columns import BoxColumn, ClassColumn, VectorColumn
from convert.entries import Entries, Row
from convert.errors import ConvertError, UsageError, doubt
from convert.fields import Field, Mask, Scalar, Schema
from convert.formats.manifest import Manifest, ShardEntry, Store
from convert.formats.record import Image, Labels, target
from convert.paths import is_url
from convert.picture import Pixels, Shape
from convert.plan import Shard
from convert.settings import ImagePolicy

Allocate = Callable[[int], memoryview]
"""Gives the memory for one record."""
Sample = dict[str, Any]
"""The values of a record, by the names in its schema."""
State = dict[str, Any]
_Part = TypeVar("_Part", bound="Writer")


class Codec(NamedTuple):
    """How a format stores one type of field. Each function takes the field first."""

    write: Callable[..., Any]
    declare: Callable[..., Any]
    """Describes it to the format's consumer."""
    read: Callable[..., Any]


class Packer:
    """Pads and hashes records in a worker's slot, so that the writer need not touch them.

    It is pickled, and runs in the workers.
    """

    def margins(self, size: int) -> tuple[int, int]:
        """The padding before and after a record. A padded record is aligned to a disk block."""
        return 0, 0

    def checksum(
        self, rows: Sequence[Row], values: Sequence[memoryview], offset: int | None
    ) -> int | None:
        """As much of the records' checksum as can be known, if they go to `offset` in the file."""
        return None


class Packed(NamedTuple):
    """What a worker has done for the writer of some records. The writer does the rest."""

    padded: Sequence[memoryview] = ()
    """The batch's leading records, with their margins."""
    checksum: int | None = None
    offset: int | None = None
    """The position in the file that `checksum` assumes."""


class Writer(ABC):
    """Writes one shard. Opened from a checkpoint's state, it drops what was written after that."""

    @property
    def offset(self) -> int | None:
        """Where the next record goes, if they lie end to end in one file."""
        return None

    @abstractmethod
    def append(self, rows: Sequence[Row], values: Sequence[memoryview], packed: Packed) -> None:
        """The values' memory must not change until the next call of any method has returned."""

    def checkpoint(self) -> State | None:
        """Make everything so far durable, and return the state from which to resume.

        None means that the format has no checkpoints, so an unfinished shard is converted again.
        """
        return None

    @abstractmethod
    def finish(self) -> State:
        """Complete the store durably, and return its fields of a `ShardEntry`."""

    @abstractmethod
    def close(self) -> None: ...


class TwoPartWriter(Writer, Generic[_Part]):
    """The records, and a second file or store beside them. The two share their checkpoints, so
    they stay in step through any skip or resume."""

    def __init__(
        self, opener: Callable[[Path, Any], _Part], paths: dict[str, Path], state: State | None
    ) -> None:
        """`paths` has the two parts, by their keys in a checkpoint."""
        self._parts: dict[str, _Part] = {}
        with contextlib.ExitStack() as stack:
            for key, path in paths.items():
                self._parts[key] = opener(path, state and state[key])
                stack.callback(self._parts[key].close)
            self._closing = stack.pop_all()

    def checkpoint(self) -> State:
        return {key: part.checkpoint() for key, part in self._parts.items()}

    def close(self) -> None:
        self._closing.close()


class Reader(ABC):
    """One store's records. Safe to pickle, to fork and to share between threads.

    A fault of the store or of one record is a ValueError.
    """

    classes: Sequence[str] | None = None
    image_column = ""
    """The field that holds the image, in a format that names its fields."""
    label_column = "label"
    declared: Mapping[str, Scalar] = {}
    """The types of another program's fields, where the store gives them."""
    has_keys = False
    has_bare_items = False
    """A list of one item cannot be told from that item."""
    skims = False
    """If so, `labels` need not check a record where that would mean reading its image."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def labels(self, index: int) -> Labels: ...

    @abstractmethod
    def image(self, index: int) -> Image: ...

    def name(self, index: int) -> bytes:
        return self.labels(index).name

    def key(self, index: int) -> bytes:
        """In a WebDataset."""
        return b""

    def number(self, index: int) -> int | None:
        """The `Row.number` that it was written with, where the record holds that."""
        return None

    def attachment(self, index: int, title: str) -> bytes | None:
        """The content of a mask, a second image or a binary field."""
        return None

    def sample(self, index: int) -> tuple[Image, Any]:
        """The image, and the label as training code gets it."""
        return self.image(index), target(self.labels(index))

    def release(self, close: bool = False) -> None:  # noqa: B027
        """Unmap pages, and with `close` also close the files. The next read opens them again."""


@dataclass
class Format(ABC):
    """A format's behaviour. It is pickled, and builds records in the workers.

    Its static facts are in `info`, its row in the catalog. A subclass's other fields are the
    options that are for it alone.
    """

    info: FormatInfo
    codecs: ClassVar[Mapping[type[Field], Any]]
    """How it stores each type of field that it has a place for."""
    packer: ClassVar[Packer] = Packer()
    image_library: ClassVar[str] = "OpenCV"
    """What its consumer decodes image files with. `verify --decode` is as strict as that."""
    own_columns: ClassVar[tuple[str, ...]] = ()
    """The names of its own fields, which a --keep column cannot have."""
    float32_labels: ClassVar[bool] = False
    """It stores several labels as 32-bit floats."""
    keeps_names: ClassVar[bool] = True
    keeps_box_members: ClassVar[bool] = False
    """It stores what else is known of a box, such as that it is a crowd."""
    needs_one_shape: ClassVar[bool] = False
    needs_one_type: ClassVar[bool] = False
    """Its consumer needs all the files of a dataset to be of the same type."""

    def defaults(self, entries: Entries) -> dict[str, Any]:
        """What it would choose for options that are left open."""
        has_masks = any(isinstance(own.field, Mask) for own in entries.attached.values())
        fit = "pad" if has_masks or isinstance(entries.label, BoxColumn) else "crop"
        return {"fit": fit, "resample": "antialias", "shuffle": True, "srgb": True}

    def image_policy(self, policy: ImagePolicy) -> ImagePolicy:
        """The user's policy, with what the format needs."""
        return policy

    def holds(self, field: Field) -> bool:
        return type(field) in self.codecs

    def check(self, entries: Entries, schema: Schema, splits: Collection[str]) -> None:
        """Refuse what the format cannot hold."""
        for title, field in schema.items():
            if not self.holds(field):
                is_guess = "box_columns" in entries.guessed
                named = "" if field is schema.label else f" ({text.show(title)})"
                raise ConvertError(
                    f"{entries.origin} holds {field.noun}{named}, and {self.info.title} records "
                    f"have no place for {field.noun}. Use --to {formats.that_hold(field)}."
                    + (" For labels alone, add --box-format none." if is_guess else "")
                    + (" To go without them, add --keep none." if named else "")
                )
        if taken := sorted(set(schema.others) & set(self.own_columns)):
            raise UsageError(
                f"{self.info.title} records already have a field called {text.show(taken[0])}. "
                "Rename yours, or add --keep all, which puts a _ after such a column's title."
            )
        if self.float32_labels and isinstance(entries.label, VectorColumn):
            _check_float32(entries, entries.label.rows)

    def takes_keys(self, entries: Entries) -> bool:
        """Whether the records can keep the keys that they have in their source."""
        return False

    def advise(self, entries: Entries, is_shuffled: bool) -> None:  # noqa: B027
        """Warn of settings that convert well, but would train badly in this format's consumer."""

    def known_size(self, schema: Schema) -> int | None:
        """The size that all records have, to within a few bytes, if the settings decide it."""
        shape = None if schema.policy.encoded else schema.policy.shape
        return shape and self.raw_size(schema, shape)

    def raw_size(self, schema: Schema, shape: Shape) -> int:
        raise NotImplementedError

    def stored_size(self, entries: Entries, record: int) -> float:
        """The disk space that a record of this size takes, with its name."""
        return record

    def label_size(self, entries: Entries) -> float:
        """The disk space that an image's labels take beyond `stored_size`, on average."""
        return 0

    @abstractmethod
    def is_own_name(self, path: PurePath, splits: Collection[str]) -> bool:
        """Whether it may write at this path in a split's folder, or in OUT if there are none."""

    @abstractmethod
    def serialize(self, schema: Schema, row: Row, sample: Sample, allocate: Allocate) -> None:
        """Build one record."""

    def frame(self, schema: Schema, row: Row, shape: Shape, allocate: Allocate) -> Pixels | None:
        """Build a raw record but for its pixels, and return a B, G, R view for a decoder to fill.

        None if the record cannot be built before its pixels.
        """
        return None

    @abstractmethod
    def open_writer(
        self, schema: Schema, shard: Shard, folder: Path, state: State | None
    ) -> Writer: ...

    def check_unfinished(self, shard: Shard, folder: Path, state: State) -> None:
        """Raise ValueError unless a writer can resume from `state`. This changes nothing."""
        raise ValueError("its format has no checkpoints")

    def shard_files(self, shard: Shard, folder: Path, finished: State | None) -> dict[str, bytes]:
        """A finished shard's side files, by their path in OUT. `finished` is from its writer."""
        return {}

    @abstractmethod
    def side_files(self, entries: Entries, manifest: Manifest, out: Path) -> dict[str, bytes]:
        """The files by which the consumer finds and reads the records. May add to the manifest."""

    @abstractmethod
    def open_reader(self, store: Store, manifest: Manifest | None) -> Reader: ...

    def renamed(self, shard: ShardEntry, number: int, count: int) -> ShardEntry:
        """A shard as it is called once its split has grown to `count` shards."""
        return shard

    def files_of(self, shard: ShardEntry) -> list[str]:
        """Its paths in OUT, unless it is a folder."""
        return [posixpath.normpath(f"{shard.path}/{shard.file}")] if shard.file else []

    def path_of(self, split: str) -> str:
        """Where a split's records lie in OUT."""
        return split + self.info.suffix

    def load_with(self, out: str, manifest: Manifest) -> str | None:
        """A line of Python that loads the dataset, or its first split."""
        if is_url(out):
            return None
        split = f", split={manifest.shards[0].split!r}" if manifest.splits else ""
        return f"import convert; dataset = convert.open_dataset({out!r}{split})"

    def flags_to_remake(self, manifest: Manifest | None) -> list[str]:
        """The format's own flags with which exported images give the same records."""
        return []


def join(pieces: Sequence[bytes], allocate: Allocate) -> None:
    """Make a record of these pieces, each of which is copied only once."""
    record, at = allocate(sum(map(len, pieces))), 0
    for piece in pieces:
        record[at : at + len(piece)] = piece
        at += len(piece)


def first_invalid(entries: Entries, invalid: NDArray[np.bool_]) -> tuple[str, int, int] | None:
    """The source line, row and column of the first true cell. The table has a row per entry."""
    if not invalid.any():
        return None
    row, column = divmod(int(invalid.argmax()), invalid.shape[1])
    return entries.describe(row), row, column


def is_sorted_by_class(entries: Entries) -> bool:
    """Whether the class changes far less often than in a shuffled list."""
    if not isinstance(entries.label, ClassColumn):
        return False
    labels = entries.label.labels
    counts = np.unique(labels, return_counts=True)[1]
    changes = int(np.count_nonzero(labels[1:] != labels[:-1]))
    changes_if_shuffled = len(labels) * (1 - float(np.square(counts / len(labels)).sum()))
    in_blocks = changes == len(counts) - 1 and len(labels) >= 2 * len(counts)
    return len(counts) > 1 and (in_blocks or changes < changes_if_shuffled / 10)


def _check_float32(entries: Entries, values: NDArray[np.float64]) -> None:
    """Only fractions may be rounded."""
    stored = values.astype(np.float32)
    if found := first_invalid(entries, (stored != values) & (values == np.trunc(values))):
        where, row, column = found
        doubt(
            f"{where}: labels are stored as 32-bit floats, so {values[row, column]:.15g} would "
            f"become {stored[row, column]:.15g}. Scale such labels down, or use --to parquet."
        )
