"""From millions of fingerprints to the pairs that are close, by sorting and not by trying all."""

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]
"""Positions among all the records of an audit."""
Pairs = NDArray[np.int64]
"""Rows of two such positions."""

_MOST_DIFFERING_BITS = 40
_NEIGHBOURS = 4
_AT_ONCE = 1 << 14


def originals(digests: NDArray[np.uint64]) -> Numbers:
    """For each record, the first that has its digest."""
    _, firsts, inverse = np.unique(digests, return_index=True, return_inverse=True)
    return firsts[inverse]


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
