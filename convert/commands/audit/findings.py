"""What the copies mean for training: which leak, which disagree, and which one to keep."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from convert import text
from convert.commands.audit import signature
from convert.commands.audit.collection import Collection, caption_of
from convert.commands.audit.search import Signatures, find_copies, read_signatures
from convert.dataset.records import RELEASE_EVERY
from convert.errors import ConvertError
from convert.formats.record import Labels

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
    """A record that is a copy, blank or unreadable."""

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
    captions_differ: bool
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
    unreadable: list[tuple[Member, str]]
    """Each with its reason."""


def examine(collection: Collection, workers: int, show_progress: bool) -> Findings:
    parts = _parts(collection)
    if not parts:
        raise ConvertError(f"{collection.inputs[0].title} holds no records.")
    signatures, reasons = read_signatures(collection, workers, show_progress)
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
    groups.sort(
        key=lambda group: (
            not group.leaks,
            not group.conflicts,
            not group.captions_differ,
            -len(group.members),
        )
    )
    blanks = members(np.flatnonzero(signatures.blank).tolist())
    unreadable = list(zip(members(list(reasons)), reasons.values(), strict=True))
    return Findings(collection, signatures, parts, groups, blanks, unreadable)


def count_leaks(findings: Findings) -> list[tuple[Part, Part, int]]:
    """Pairs of parts, with how many images of the first have a copy in the second.

    The first is the one that is more likely to be for evaluation.
    """
    counts = Counter[tuple[Part, Part]]()
    for group in findings.groups:
        images = Counter(member.part for member in group.members)
        counts.update({pair: images[pair[0]] for pair in combinations(images, 2)})
    return [(part, other, count) for (part, other), count in counts.most_common()]


def _parts(collection: Collection) -> list[Part]:
    parts = []
    for images, start in zip(collection.inputs, collection.starts, strict=False):
        path, dataset, splits = images.path, images.title, images.splits
        for split, own in splits.items() or [(None, range(len(images)))]:
            title = dataset
            if split and len(collection.inputs) == 1:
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
    qualities = dict.fromkeys(numbers, signature.Quality())
    if len(numbers) > 1:
        for digest, number in numbers.items():
            qualities[digest] = collection.read(number, signature.quality)
        collection.release()

    def rank(member: Member) -> tuple[float, ...]:
        """The kind of file decides only within a part."""
        part, (pixels, is_lossless, file_bytes) = member.part, qualities[member.digest]
        return *part.preference, -pixels, part.numbers.start, not is_lossless, -file_bytes

    members.sort(key=rank)
    leaks = len({member.part.numbers for member in members}) > 1
    conflicts = _disagree([member.labels for member in members])
    captions = {caption_of(member.labels) for member in members} - {None}
    exact, near = len(members) - len(numbers), len(numbers) - 1
    return Group(members, leaks, conflicts, len(captions) > 1, exact, near)


def _disagree(labels: list[Labels]) -> bool:
    """Two datasets may number their classes differently, so names count where all have them."""
    boxes = {tuple(sorted(r.label for r in one.rects)) for one in labels if one.rects is not None}
    values = {one.values for one in labels if one.values}
    single = [one for one in labels if one.label is not None or one.class_name is not None]
    named = all(one.class_name is not None for one in single)
    classes = {one.class_name if named else one.label for one in single} - {None}
    return max(len(boxes), len(values), len(classes)) > 1
