"""An audit's findings as plain data, for Python and as JSON."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from convert import text
from convert.commands.audit.collection import caption_of
from convert.commands.audit.findings import Findings, Member, count_leaks

_VERSION = 1


@dataclass(frozen=True)
class Place:
    """A split, or a dataset or a ROOT that has none."""

    dataset: str
    split: str | None


@dataclass(frozen=True)
class Part(Place):
    """A place, with its size."""

    records: int


@dataclass(frozen=True)
class Leak(Place):
    """How many of a place's images have a copy in another."""

    images: int
    copies_in: Place


@dataclass(frozen=True)
class Record(Place):
    """One image."""

    index: int
    name: str
    label: int | tuple[float, ...] | tuple[str, ...] | None
    """Its class's number, its several labels, or the classes of its boxes."""
    class_name: str | None
    """`class` in the JSON."""
    caption: str | None


@dataclass(frozen=True)
class Unreadable(Place):
    """A file that a conversion would skip."""

    index: int
    name: str
    reason: str


@dataclass(frozen=True)
class Group:
    """Copies of one image."""

    exact: bool
    leaks: bool
    conflicts: bool
    captions_differ: bool
    records: tuple[Record, ...]
    """The first is the one to keep."""


@dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` found: the fields of its JSON, and the names to drop."""

    records: int
    exact_copies: int
    near_copies: int
    leaking_groups: int
    conflicting_groups: int
    caption_conflicts: int
    blank_images: int
    unreadable_images: int
    parts: tuple[Part, ...]
    leaks: tuple[Leak, ...]
    groups: tuple[Group, ...]
    """The worst come first."""
    blank: tuple[Record, ...]
    unreadable: tuple[Unreadable, ...]
    drop: tuple[str, ...]
    """What --list writes, spelled as `os.listdir` would."""

    def __repr__(self) -> str:
        """Only the counts, since there may be a million groups."""
        counts = (f"{name}={value}" for name, value in vars(self).items() if isinstance(value, int))
        return f"Audit({', '.join(counts)}, ...)"


def make_result(findings: Findings, drop: Iterable[bytes]) -> Audit:
    groups = findings.groups
    return Audit(
        records=len(findings.collection),
        exact_copies=sum(group.exact_copies for group in groups),
        near_copies=sum(group.near_copies for group in groups),
        leaking_groups=sum(group.leaks for group in groups),
        conflicting_groups=sum(group.conflicts for group in groups),
        caption_conflicts=sum(group.captions_differ for group in groups),
        blank_images=len(findings.blanks),
        unreadable_images=len(findings.unreadable),
        parts=tuple(Part(part.dataset, part.split, len(part.numbers)) for part in findings.parts),
        leaks=tuple(
            Leak(part.dataset, part.split, images, Place(other.dataset, other.split))
            for part, other, images in count_leaks(findings)
        ),
        groups=tuple(
            Group(
                exact=not group.near_copies,
                leaks=group.leaks,
                conflicts=group.conflicts,
                captions_differ=group.captions_differ,
                records=tuple(map(_record, group.members)),
            )
            for group in groups
        ),
        blank=tuple(map(_record, findings.blanks)),
        unreadable=tuple(Unreadable(*_where(member), why) for member, why in findings.unreadable),
        drop=tuple(map(os.fsdecode, drop)),
    )


def as_json(findings: Findings) -> str:
    content = {"format_version": _VERSION, **vars(make_result(findings, ()))}
    del content["drop"]
    return json.dumps(content, indent=1, default=_json_fields)


def _json_fields(part: Place | Group) -> dict[str, Any]:
    return {"class" if key == "class_name" else key: value for key, value in vars(part).items()}


def _where(member: Member) -> tuple[str, str | None, int, str]:
    part = member.part
    return (
        part.dataset,
        part.split,
        member.number - part.numbers.start,
        text.utf8(member.labels.name),
    )


def _record(member: Member) -> Record:
    labels = member.labels
    boxes = None if labels.rects is None else tuple(rect.label for rect in labels.rects)
    label = boxes if boxes is not None else labels.values or labels.label
    return Record(*_where(member), label, labels.class_name, caption_of(labels))
