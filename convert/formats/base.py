"""The interface of an output format, with its writer and its reader."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convert import catalog, text
from convert.catalog import FormatInfo
from convert.decode.base import ImagePolicy
from convert.entries import Entries, Row
from convert.errors import ConvertError, UsageError, doubt
from convert.formats.manifest import Manifest, Store
from convert.formats.record import Image, Labels, target
from convert.job import Job, fixed_shape, stores_encoded, target_size
from convert.paths import is_url
from convert.picture import Picture, Pixels, Shape
from convert.plan import Shard

Allocate = Callable[[int], memoryview]
Serializer = Callable[[Row, Picture, Allocate], None]
"""Builds one record in the memory that it allocates. It is pickled, and runs in the workers."""
Framer = Callable[[Row, Shape, Allocate], Pixels]
"""Builds a raw record except for its pixels, and returns a B, G, R view for the decoder to fill."""
State = dict[str, Any]
_LOSSLESS_NAME = re.compile(rb"(?is).*\.(png|bmp|tiff?|gif|p[bgpn]m)")
_NAMES_SAMPLED, _USUAL_QUALITY = 1000, 95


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


UNPACKED = Packed()


class Writer(ABC):
    """Writes one shard. Opened from a checkpoint's state, it drops what was written after that."""

    @property
    def offset(self) -> int | None:
        """Where the next record goes, if they lie end to end in one file."""
        return None

    @abstractmethod
    def append(
        self, rows: Sequence[Row], values: Sequence[memoryview], packed: Packed = UNPACKED
    ) -> None:
        """The values' memory must not change until the next call of any method has returned."""

    @abstractmethod
    def checkpoint(self) -> State | None:
        """Make everything so far durable, and return the state from which to resume.

        None means that the format has no checkpoints, so an unfinished shard is converted again.
        """

    @abstractmethod
    def finish(self) -> State:
        """Complete the store durably, and return its fields of a `ShardEntry`."""

    @abstractmethod
    def close(self) -> None: ...


class Reader(ABC):
    """One store's records. Safe to pickle, to fork and to share between threads.

    A fault of the store or of one record is a ValueError.
    """

    classes: Sequence[str] | None = None
    image_column = ""
    """The field that holds the image, in a format that names its fields."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def labels(self, index: int) -> Labels: ...

    @abstractmethod
    def image(self, index: int) -> Image: ...

    def sample(self, index: int) -> tuple[Image, Any]:
        """The image, and the label as training code gets it."""
        return self.image(index), target(self.labels(index))

    def class_name(self, label: int) -> str | None:
        classes = self.classes or ()
        return classes[label] if 0 <= label < len(classes) else None

    def release(self, close: bool = False) -> None:  # noqa: B027
        """Unmap pages, and with `close` also close the files. The next read opens them again."""


class Format(ABC):
    """A format's behaviour. Its static facts are in `info`, its row in the catalog."""

    packer = Packer()
    image_library: Literal["OpenCV", "Turi Create", "TensorFlow", "Pillow"] = "OpenCV"
    """What its consumer decodes image files with. `verify --decode` is as strict as that."""
    own_columns: tuple[str, ...] = ()
    """The names of its own fields, which a --keep column cannot have."""

    def __init__(self, info: FormatInfo) -> None:
        self.info = info

    def prepare(self, job: Job, entries: Entries) -> Job:
        """Refuse labels that the format cannot hold, and fill in the settings that they decide."""
        if entries.boxes and not self.info.boxes:
            raise ConvertError(
                f"{entries.origin} holds boxes, which --to {job.to} cannot store. "
                f"Use --to {catalog.FOR_BOXES}."
            )
        if taken := sorted(set(entries.columns) & set(self.own_columns)):
            raise UsageError(
                f"--keep {text.show(taken[0])}: {self.info.title} records already have a field of "
                "that name. Rename the column."
            )
        _check_class_numbers(entries)
        _check_options_apply(job, entries)
        return job

    def advise(self, job: Job, entries: Entries) -> None:  # noqa: B027
        """Warn of settings that convert well, but would train badly in this format's consumer."""

    def image_policy(self, job: Job) -> ImagePolicy:
        return ImagePolicy(
            size=target_size(job),
            fit=job.fit,
            resample=job.resample,
            gray=bool(job.gray),
            srgb=bool(job.srgb),
            range=(job.range[0], job.range[1]) if job.range else None,
            background=None if job.background == "none" else job.background,
            box_frame=job.box_frame,
            check_jpegs=job.check_jpegs,
            for_mean=job.mean is not None,
            encoded=stores_encoded(job),
            encode_type=job.encode_type,
            quality=job.quality,
            keep_metadata=job.keep_metadata,
        )

    def known_size(self, job: Job) -> int | None:
        """The size that all records have, if the settings alone decide it."""
        shape = fixed_shape(job)
        return None if shape is None or stores_encoded(job) else self.record_size(job, shape)

    @abstractmethod
    def record_size(self, job: Job, shape: Shape) -> int | None:
        """The size of a raw record, to within a few bytes, if the settings decide it."""

    @abstractmethod
    def stored_size(self, entries: Entries, record: int) -> float:
        """The disk space that a record of this size takes, with its name."""

    def label_size(self, entries: Entries) -> float:
        """The disk space that an image's labels take beyond `stored_size`, on average."""
        return 0

    @abstractmethod
    def is_own_name(self, path: PurePath) -> bool:
        """Whether the format may write at this path inside a split's folder."""

    @abstractmethod
    def serializer(self, job: Job, entries: Entries) -> Serializer: ...

    def framer(self, job: Job) -> Framer | None:
        """Lets a decoder write an image without boxes straight into its raw record."""
        return None

    @abstractmethod
    def open_writer(self, shard: Shard, folder: Path, state: State | None) -> Writer: ...

    @abstractmethod
    def check_unfinished(self, shard: Shard, folder: Path, state: State) -> None:
        """Raise ValueError unless a writer can resume from `state`. This changes nothing."""

    def shard_files(self, shard: Shard, folder: Path) -> dict[str, bytes]:
        """A finished shard's side files, by their path in OUT. `folder` is its working folder."""
        return {}

    @abstractmethod
    def side_files(
        self, job: Job, entries: Entries, manifest: Manifest, out: Path
    ) -> dict[str, bytes]:
        """The files by which the consumer finds and reads the records. May add to the manifest."""

    @abstractmethod
    def open_reader(self, store: Store, manifest: Manifest | None) -> Reader: ...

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


def first_invalid(entries: Entries, invalid: NDArray[np.bool_]) -> tuple[str, int, int] | None:
    """The source line, row and column of the first true cell. The table has a row per entry."""
    if not invalid.any():
        return None
    row, column = divmod(int(invalid.argmax()), invalid.shape[1])
    return entries.describe(row), row, column


def _check_options_apply(job: Job, entries: Entries) -> None:
    """Refuse what this source would make us ignore."""
    if job.multi_label and entries.boxes:
        raise UsageError(f"{entries.origin} holds boxes, which have one class. Drop --multi-label.")
    if job.label_offset and entries.values is not None:
        raise UsageError(
            f"{entries.origin} has several labels or fractions, which are stored as they are. "
            "Drop --label-offset."
        )
    # The usual quality only asks that files are encoded again.
    type_follows_source = not job.encode_type and catalog.FORMATS[job.to].shard_is != "file"
    if type_follows_source and job.quality not in (None, _USUAL_QUALITY):
        names = map(entries.name, entries.spread(_NAMES_SAMPLED).tolist())
        if all(map(_LOSSLESS_NAME.fullmatch, names)):
            raise UsageError(
                f"the images of {entries.origin} would stay lossless, and have no quality. Add "
                "--encode-type jpg, or drop --quality."
            )


def _check_class_numbers(entries: Entries) -> None:
    """Beside class names, a label is one of the classes, or -1 for none."""
    if not entries.classes or entries.values is not None or not entries.labelled:
        return
    labels, count = entries.labels, len(entries.classes)
    if labels.min() < -1 or labels.max() >= count:
        row = int(((labels < -1) | (labels >= count)).argmax())
        raise ConvertError(
            f"{entries.describe(row)}: the label {labels[row]} is neither -1 nor one of the "
            f"classes 0 to {count - 1:,}."
        )


def is_sorted_by_class(entries: Entries) -> bool:
    """Whether the class changes far less often than in a shuffled list."""
    if entries.values is not None or entries.boxes:
        return False
    labels = entries.labels
    counts = np.unique(labels, return_counts=True)[1]
    changes = int(np.count_nonzero(labels[1:] != labels[:-1]))
    changes_if_shuffled = len(labels) * (1 - float(np.square(counts / len(labels)).sum()))
    in_blocks = changes == len(counts) - 1 and len(labels) >= 2 * len(counts)
    return len(counts) > 1 and (in_blocks or changes < changes_if_shuffled / 10)


def check_float32_labels(entries: Entries) -> None:
    """For a format that stores several labels as 32-bit floats. Only fractions may be rounded."""
    if (values := entries.values) is None:
        return
    stored = values.astype(np.float32)
    if found := first_invalid(entries, (stored != values) & (values == np.trunc(values))):
        where, row, column = found
        doubt(
            f"{where}: labels are stored as 32-bit floats, so {values[row, column]:.15g} would "
            f"become {stored[row, column]:.15g}. Scale such labels down, or use --to parquet."
        )
