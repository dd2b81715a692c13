"""Dividing a job's images among its splits, with every class in the same shares."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import xxhash
from numpy.typing import NDArray

from convert import text
from convert.entries import Entries
from convert.errors import ConvertError

_NAMES_AT_ONCE = 1 << 16


def assign(entries: Entries, shares: Mapping[str, float], seed: int) -> NDArray[np.uint16]:
    """Each entry's split, by its place in `shares`.

    The images stand in a row, class by class and at random within a class. Each split in turn
    takes evenly spaced ones of those left, which gives it its share of each class and of the whole.
    """
    firsts, copies = _distinct(entries)
    np.random.RandomState([seed, 1]).shuffle(firsts)  # A stream apart from that of --shuffle.
    # Several times quicker than a stable argsort.
    keyed = entries.labels[firsts].astype(np.uint64) << 32 | np.arange(len(firsts), dtype=np.uint64)
    keyed.sort()
    left = firsts[keyed.astype(np.uint32)]
    splits = np.zeros(len(entries), np.uint16)
    for number, size in enumerate(_sizes(len(firsts), shares)):
        taken = (2 * np.arange(size) + 1) * len(left) // (2 * size)
        splits[left[taken]] = number
        left = np.delete(left, taken)
    return splits if copies is None else splits[copies]


def _sizes(images: int, shares: Mapping[str, float]) -> list[int]:
    ends = np.cumsum([0, *shares.values()])
    sizes = np.diff(np.round(ends / ends[-1] * images)).astype(int).tolist()
    for (name, share), size in zip(shares.items(), sizes, strict=True):
        if not size:
            raise ConvertError(
                f"--split {name}={share:g} would get none of the {text.count(images, 'image')}. "
                "Give it a larger share."
            )
    return list(sizes)


def _distinct(entries: Entries) -> tuple[NDArray[np.uint32], NDArray[np.intp] | None]:
    """The first entry of each name and, if names repeat, the first with each entry's name.

    People repeat lines to weigh a class up, and such an image must not land in two splits.
    """
    hashes = np.empty(len(entries), np.uint64)
    for start, stop in pairwise([*range(0, len(entries), _NAMES_AT_ONCE), len(entries)]):
        names = bytes(entries.names[entries.offsets[start] : entries.offsets[stop] - 1]).split(
            b"\0"
        )
        if len(names) != stop - start:  # A store's keys may hold a NUL.
            names = [entries.name(index) for index in range(start, stop)]
        hashes[start:stop] = np.fromiter(map(xxhash.xxh3_64_intdigest, names), np.uint64)
    if np.diff(np.sort(hashes)).all():
        return np.arange(len(entries), dtype=np.uint32), None
    _, firsts, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return np.sort(firsts).astype(np.uint32), firsts[inverse]
