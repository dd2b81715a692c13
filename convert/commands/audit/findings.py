"""What the copies mean for training: which leak, which disagree, and which one to keep."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convert import text
from convert.commands.audit.search import Collection, Signatures, find_copies, read_signatures
from convert.dataset.records import RELEASE_EVERY
from convert.errors import ConvertError
from convert.formats.record import Image, Labels

# The words in a split's name, or else in a dataset's, in the order in which their copies are kept.
_PURPOSES = ("test", "val|dev|eval|hold", "train")
_UNKNOWN_PURPOSE = 1.5


class Part(NamedTuple):
    """A split, or a dataset that has none. Copies in two parts are a leak."""

    title: str
    dataset: str
    split: str | None
    numbers: range
    preference: tuple[float, int]
    """Of several copies, the one in the part with the lowest value is kept."""


class Member(NamedTuple):
    """A record that is a copy, or blank."""

    number: int
    part: Part
    labels: Labels
    digest: int


class Group(NamedTuple):
    """Copies of one image."""

    members: list[Member]
    """The first is the one to keep."""
    leaks: bool
    conflicts: bool
    """Their labels differ."""
    exact_copies: int
    near_copies: int


class Findings(NamedTuple):
    """The result of an audit."""

    collection: Collection
    signatures: Signatures
    parts: list[Part]
    groups: list[Group]
    """The worst come first."""
    blanks: list[Member]


def audit(collection: Collection, workers: int, show_progress: bool) -> Findings:
    parts = _parts(collection)
    if not parts:
        raise ConvertError(f"{text.show(collection.datasets[0].info.path)} holds no records.")
    signatures = read_signatures(collection, workers, show_progress)
    firsts = find_copies(collection, signatures, workers, show_progress)

    def members(numbers: Sequence[int]) -> list[Member]:
        found = []
        for number in numbers:
            part = parts[bisect_right(parts, number, key=lambda part: part.numbers.start) - 1]
            digest = signatures.digests.item(number)
            found.append(Member(number, part, collection.labels(number), digest))
            if len(found) % RELEASE_EVERY == 0:
                collection.release()
        return found

    by_first: dict[int, list[Member]] = {}
    for member in members(np.flatnonzero(np.bincount(firsts)[firsts] > 1).tolist()):
        by_first.setdefault(firsts.item(member.number), []).append(member)
    groups = [_group(collection, members) for members in by_first.values()]
    groups.sort(key=lambda group: (not group.leaks, not group.conflicts, -len(group.members)))
    blanks = members(np.flatnonzero(signatures.blank).tolist())
    return Findings(collection, signatures, parts, groups, blanks)


def _parts(collection: Collection) -> list[Part]:
    parts = []
    for records, start in zip(collection.datasets, collection.starts, strict=False):
        path, splits = records.info.path, records.splits
        dataset = text.show(path)
        for split, own in splits.items() or [(None, range(len(records)))]:
            title = dataset
            if split and len(collection.datasets) == 1:
                title = text.show(split)
            elif split and len(splits) > 1:
                title = f"{dataset} ({text.show(split)})"
            numbers = range(start + own.start, start + own.stop)
            preference = _purpose(split or path.absolute().name), len(own)
            parts += [Part(title, dataset, split, numbers, preference)] if own else []
    return parts


def _purpose(name: str) -> float:
    found = (re.search(f"(?<![a-z])({words})", name.lower()) for words in _PURPOSES)
    return max((rank for rank, match in enumerate(found) if match), default=_UNKNOWN_PURPOSE)


def _group(collection: Collection, members: list[Member]) -> Group:
    numbers = {member.digest: member.number for member in members}
    areas = dict.fromkeys(numbers, 0)
    if len(numbers) > 1:
        for digest, number in numbers.items():
            _, height, width = collection.read(number, Image.shape)
            areas[digest] = height * width
        collection.release()
    members.sort(key=lambda member: (member.part.preference, -areas[member.digest]))
    leaks = len({member.part.numbers for member in members}) > 1
    conflicts = _disagree([member.labels for member in members])
    return Group(members, leaks, conflicts, len(members) - len(numbers), len(numbers) - 1)


def _disagree(labels: list[Labels]) -> bool:
    """Two datasets may number their classes differently, so names count where all have them."""
    boxes = {tuple(sorted(r.label for r in one.rects)) for one in labels if one.rects is not None}
    values = {one.values for one in labels if one.values}
    single = [one for one in labels if one.label is not None or one.class_name is not None]
    named = all(one.class_name is not None for one in single)
    classes = {one.class_name if named else one.label for one in single} - {None}
    return max(len(boxes), len(values), len(classes)) > 1
