"""Reading every image, and finding which are copies or blank."""

import functools
from typing import NamedTuple

import cv2
import numpy as np
import xxhash
from numpy.typing import NDArray

from convert.commands import parallel
from convert.commands.audit import signature
from convert.commands.audit.collection import BadFileError, Collection
from convert.errors import ConvertError
from convert.formats.record import Image
from convert.names import plain_name
from convert.report.progress import Progress
from convert.system import resources

Numbers = NDArray[np.int64]
"""Positions among all the records of an audit."""
Pairs = NDArray[np.int64]
"""Rows of two such positions."""
Reasons = dict[int, str]
"""By position, why a file cannot be read."""
_THUMBNAILS_KEPT = 1024
_MOST_DIFFERING_BITS = 40
_NEIGHBOURS = 4
_AT_ONCE = 1 << 14


class Signatures(NamedTuple):
    """All that is kept in memory of each record."""

    names: NDArray[np.uint64]
    """A hash of each name, the same for all spellings that --exclude takes as one."""
    digests: NDArray[np.uint64]
    fingerprints: NDArray[np.uint64]
    blank: NDArray[np.bool_]
    is_file: NDArray[np.bool_]
    unreadable: NDArray[np.bool_]

    @classmethod
    def zeros(cls, count: int) -> "Signatures":
        names, digests = np.zeros((2, count), np.uint64)
        fingerprints = np.zeros((count, signature.WORDS), np.uint64)
        return cls(names, digests, fingerprints, *np.zeros((3, count), np.bool_))


def read_signatures(
    collection: Collection, workers: int, show_progress: bool
) -> tuple[Signatures, Reasons]:
    """Also returns why each unreadable file is so."""
    cv2.setNumThreads(1)  # Its pool of threads would not survive a fork.
    whole, reasons, done = Signatures.zeros(len(collection)), Reasons(), 0
    work, pieces = functools.partial(_signatures_of, collection), collection.pieces(workers)
    with Progress(len(collection), 0, show_progress) as progress:
        while pieces:
            singly: list[range] = []  # To find the file that made a decoder crash or hang.
            for piece, answer in parallel.run(work, pieces, workers):
                if not isinstance(answer, parallel.Failure):
                    for array, values in zip(whole, answer[0], strict=True):
                        array[piece.start : piece.stop] = values
                    reasons |= answer[1]
                elif not (images := collection.locate(piece.start)[0]).may_be_unreadable:
                    raise ConvertError(f"{images.title}: {answer.cause}. Try convert verify on it.")
                elif len(piece) > 1:
                    singly += (range(number, number + 1) for number in piece)
                    continue
                else:
                    reasons[piece.start] = answer.cause
                done += len(piece)
                progress.update(done, len(reasons), collection.size * done // len(collection))
            pieces = singly
    whole.unreadable[list(reasons)] = True
    return whole, dict(sorted(reasons.items()))


def _signatures_of(
    collection: Collection, piece: range, beat: parallel.Beat
) -> tuple[Signatures, Reasons]:
    found, reasons = Signatures.zeros(len(piece)), Reasons()
    for at, number in enumerate(piece):
        images, index = collection.locate(number)
        try:
            found.digests[at], bits, found.is_file[at] = images.read(index, _sign)
        except BadFileError as error:
            reasons[number] = error.reason
        else:
            found.names[at] = xxhash.xxh3_64_intdigest(plain_name(images.name(index)))
            if bits is None:
                found.blank[at] = True
            else:
                found.fingerprints[at] = np.frombuffer(bits, np.uint64)
        beat()
    collection.release()
    return found, reasons


def _sign(image: Image) -> tuple[int, bytes | None, bool]:
    return signature.digest(image), signature.fingerprint(image), image.file is not None


def propose(signatures: Signatures) -> tuple[Numbers, Pairs]:
    """Each record's first exact copy, and the pairs among those firsts that may be near copies."""
    numbers = np.arange(len(signatures.digests))
    firsts, inverse = np.unique(signatures.digests, return_index=True, return_inverse=True)[1:]
    # Different files can give the same blank pixels, but files with the same bytes are copies.
    stands_alone = signatures.unreadable | (signatures.blank & ~signatures.is_file)
    originals = np.where(stands_alone, numbers, firsts[inverse])
    del firsts, inverse  # The matching needs their memory.
    distinct = numbers[(originals == numbers) & ~signatures.blank & ~signatures.unreadable]
    pairs = close_pairs(signatures.fingerprints, distinct)
    # One worker then gets all the pairs of a group, and decodes each of its images once.
    by_group = np.argsort(components(len(numbers), pairs)[pairs[:, 0]], kind="stable")
    return originals, pairs[by_group]


def find_copies(
    collection: Collection, signatures: Signatures, workers: int, show_progress: bool
) -> Numbers:
    """For each record, the first of its group of copies, which is itself if it has none."""
    originals, proposed = propose(signatures)
    confirmed, done = [proposed[:0]], 0
    size = len(proposed) * collection.size // len(originals)
    pieces = resources.cut_work(len(proposed), size, workers)
    work = functools.partial(_confirm, collection, proposed)
    with Progress(len(proposed), 0, show_progress, "comparing") as bar:
        for piece, answer in parallel.run(work, pieces, workers):
            if isinstance(answer, parallel.Failure):
                images, _ = collection.locate(proposed.item(piece.start, 0))
                raise ConvertError(f"{images.title}: {answer.cause}.")
            confirmed.append(answer)
            bar.update(done := done + len(piece), 0, 0)
    return components(len(originals), np.concatenate(confirmed))[originals]


def _confirm(collection: Collection, proposed: Pairs, piece: range, beat: parallel.Beat) -> Pairs:
    @functools.lru_cache(_THUMBNAILS_KEPT)
    def thumbnail(number: int) -> signature.Thumbnail:
        return collection.read(number, signature.thumbnail)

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


def close_pairs(fingerprints: NDArray[np.uint64], among: Numbers) -> Pairs:
    """Enough of the pairs with close fingerprints to connect each set of them.

    The records are sorted by each 32 bits in turn. Close ones all but surely become neighbours in
    one of those orders, and since only neighbours are compared, many equal ones cost no more.
    """
    found = np.empty(0, np.uint64)
    for key in fingerprints.view(np.uint32).T:
        keyed = np.empty(len(among), np.uint64)
        halves = keyed.view(np.uint32).reshape(-1, 2)
        halves[:, 0], halves[:, 1] = among, key[among]
        keyed.sort()
        starts = range(0, len(among), _AT_ONCE)
        runs = (halves[start : start + _AT_ONCE + _NEIGHBOURS, 0] for start in starts)
        packed = np.concatenate([found, *(_close_neighbours(fingerprints, run) for run in runs)])
        packed.sort()
        found = np.delete(packed, np.flatnonzero(packed[1:] == packed[:-1]))
    return found.view(np.uint32).reshape(-1, 2).astype(np.int64)


def _close_neighbours(
    fingerprints: NDArray[np.uint64], run: NDArray[np.uint32]
) -> NDArray[np.uint64]:
    """Each pair as one number, by which it is easy to sort."""
    words, pairs = np.ascontiguousarray(fingerprints.take(run, axis=0).T), []
    for step in range(1, _NEIGHBOURS + 1):
        differing = _bits_set(words[:, step:] ^ words[:, :-step])
        close = np.flatnonzero(differing <= _MOST_DIFFERING_BITS)
        pairs.append(np.stack([run[close], run[close + step]], axis=1))
    return np.sort(np.concatenate(pairs)).view(np.uint64).ravel()


def _bits_set(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The population count of each column. NumPy has one only from version 2 on."""
    ones = np.uint64(0x0101010101010101)
    words -= words >> np.uint64(1) & ones * np.uint64(0x55)
    words = (words & ones * np.uint64(0x33)) + (words >> np.uint64(2) & ones * np.uint64(0x33))
    in_each_byte = (words + (words >> np.uint64(4))) & ones * np.uint64(0x0F)
    counts: NDArray[np.uint64] = (in_each_byte * ones >> np.uint64(56)).sum(0)
    return counts


def components(count: int, pairs: Pairs) -> Numbers:
    """For each record, the first of those to which the pairs connect it."""
    firsts, paired = np.arange(count), np.unique(pairs)
    while len(pairs := pairs[pairs[:, 0] != pairs[:, 1]]):
        np.minimum.at(firsts, pairs.max(axis=1), pairs.min(axis=1))
        while not np.array_equal(further := firsts[firsts[paired]], firsts[paired]):
            firsts[paired] = further
        pairs = firsts[pairs]
    return firsts
