"""Reading the datasets, and finding which of their records are copies or blank."""

import functools
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

import cv2
import numpy as np
import xxhash
from numpy.typing import NDArray

from convert import text
from convert.commands import parallel
from convert.commands.audit import matching, signature
from convert.commands.audit.matching import Numbers, Pairs
from convert.dataset.find import DatasetInfo
from convert.dataset.records import Records
from convert.dataset.survey import numbering_of
from convert.errors import ConvertError, UsageError
from convert.formats.base import Reader
from convert.formats.record import Labels
from convert.report.progress import Progress
from convert.system import resources

T = TypeVar("T")
_THUMBNAILS_KEPT = 1024


class Collection:
    """The records of several datasets, numbered consecutively."""

    def __init__(self, datasets: Sequence[DatasetInfo]) -> None:
        paths = Counter(store.path for info in datasets for store in info.stores)
        if repeated := [path for path, uses in paths.items() if uses > 1]:
            raise UsageError(f"{text.show(repeated[0])} is given twice. Name each dataset once.")
        self.datasets = [Records(info).prepare() for info in datasets]
        self.starts = [0, *accumulate(map(len, self.datasets))]
        self._numbering_of = functools.cache(numbering_of)

    def __len__(self) -> int:
        return self.starts[-1]

    def locate(self, number: int) -> tuple[Records, int]:
        at = bisect_right(self.starts, number) - 1
        return self.datasets[at], number - self.starts[at]

    def read(self, number: int, how: Callable[[Reader, int], T]) -> T:
        records, index = self.locate(number)
        return records.read(index, how)

    def labels(self, number: int) -> Labels:
        """With the class's name, even where only a side file has it."""
        records, index = self.locate(number)
        labels, names = records.labels(index), self._numbering_of(records).names
        if labels.class_name is None and labels.label in range(len(names)) and not labels.values:
            return labels._replace(class_name=names[labels.label or 0])
        return labels

    def release(self) -> None:
        for records in self.datasets:
            records.release()


class Signatures(NamedTuple):
    """All that is kept in memory of each record."""

    names: NDArray[np.uint64]
    """A hash of each name."""
    digests: NDArray[np.uint64]
    fingerprints: NDArray[np.uint64]
    blank: NDArray[np.bool_]
    is_file: NDArray[np.bool_]

    @classmethod
    def zeros(cls, count: int) -> "Signatures":
        names, digests = np.zeros((2, count), np.uint64)
        fingerprints = np.zeros((count, signature.WORDS), np.uint64)
        return cls(names, digests, fingerprints, *np.zeros((2, count), np.bool_))


def read_signatures(collection: Collection, workers: int, show_progress: bool) -> Signatures:
    cv2.setNumThreads(1)  # Its pool of threads would not survive a fork.
    whole, done = Signatures.zeros(len(collection)), 0
    for records in filter(len, collection.datasets):
        work = functools.partial(_signatures_of, records)
        for part in parallel.over_records(records, work, workers, show_progress):
            for array, values in zip(whole, part, strict=True):
                array[done : done + len(values)] = values
            done += len(part.names)
    return whole


def _signatures_of(records: Records, indices: Iterator[int]) -> Signatures:
    def sign(reader: Reader, at: int) -> tuple[int, int, bytes | None, bool]:
        name, image = reader.labels(at).name, reader.image(at)
        name_hash, digest = xxhash.xxh3_64_intdigest(name), signature.digest(image)
        return name_hash, digest, signature.fingerprint(image), image.file is not None

    names, digests, prints, is_file = zip(
        *(records.read(index, sign) for index in indices), strict=True
    )
    joined = b"".join(bits or bytes(8 * signature.WORDS) for bits in prints)
    return Signatures(
        np.array(names, np.uint64),
        np.array(digests, np.uint64),
        np.frombuffer(joined, np.uint64).reshape(len(names), -1),
        np.array([bits is None for bits in prints]),
        np.array(is_file),
    )


def propose(signatures: Signatures) -> tuple[Numbers, Pairs]:
    """Each record's first exact copy, and the pairs among those firsts that may be near copies."""
    numbers = np.arange(len(signatures.digests))
    # Different files can give the same blank pixels, but files with the same bytes are copies.
    stands_alone = signatures.blank & ~signatures.is_file
    originals = np.where(stands_alone, numbers, matching.originals(signatures.digests))
    distinct = numbers[(originals == numbers) & ~signatures.blank]
    pairs = matching.close_pairs(signatures.fingerprints, distinct)
    # One worker then gets all the pairs of a group, and decodes each of its images once.
    by_group = np.argsort(matching.components(len(numbers), pairs)[pairs[:, 0]], kind="stable")
    return originals, pairs[by_group]


def find_copies(
    collection: Collection, signatures: Signatures, workers: int, show_progress: bool
) -> Numbers:
    """For each record, the first of its group of copies, which is itself if it has none."""
    originals, proposed = propose(signatures)
    confirmed, done = [proposed[:0]], 0
    size = len(proposed) * sum(r.info.size() for r in collection.datasets) // len(originals)
    pieces = resources.cut_work(len(proposed), size, workers)
    work = functools.partial(_confirm, collection, proposed)
    with Progress(len(proposed), 0, show_progress, "comparing") as bar:
        for piece, answer in parallel.run(work, pieces, workers):
            if isinstance(answer, parallel.Failure):
                records, _ = collection.locate(proposed.item(piece.start, 0))
                raise ConvertError(f"{text.show(records.info.path)}: {answer.cause}.")
            confirmed.append(answer)
            bar.update(done := done + len(piece), 0, 0)
    return matching.components(len(originals), np.concatenate(confirmed))[originals]


def _confirm(collection: Collection, proposed: Pairs, piece: range, beat: parallel.Beat) -> Pairs:
    @functools.lru_cache(_THUMBNAILS_KEPT)
    def thumbnail(number: int) -> signature.Thumbnail:
        return collection.read(number, lambda reader, at: signature.thumbnail(reader.image(at)))

    joined_to: dict[int, int] = {}

    def root(number: int) -> int:
        while (parent := joined_to.get(number)) is not None:
            joined_to[number] = joined_to.get(parent, parent)  # Halves the path for next time.
            number = joined_to[number]
        return number

    for one, other in proposed[piece.start : piece.stop].tolist():
        if root(one) != root(other) and signature.are_copies(thumbnail(one), thumbnail(other)):
            joined_to[root(other)] = root(one)
        beat()
    collection.release()
    return np.array(list(joined_to.items()), np.int64).reshape(-1, 2)
