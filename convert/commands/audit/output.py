"""An audit's findings as a summary, as JSON, as a list for --exclude, and as a page."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.commands.audit.findings import Findings, Group, Member, Part
from convert.commands.audit.search import Collection
from convert.commands.audit.signature import as_shown
from convert.errors import ConvertError, UsageError, log
from convert.formats.record import Labels
from convert.report import contact_sheet
from convert.report.html_tags import Markup, page, picture, tag
from convert.system import disk

_VERSION = 1
_MOST_GROUPS, _MOST_MEMBERS, _MOST_BLANKS = 300, 12, 60  # On the page.


def _leaks(findings: Findings) -> list[tuple[Part, Part, int]]:
    """Pairs of parts, with how many images of the first have a copy in the second.

    The first is the one that is more likely to be for evaluation.
    """
    counts = Counter[tuple[Part, Part]]()
    for group in findings.groups:
        images = Counter(member.part for member in group.members)
        counts.update({pair: images[pair[0]] for pair in combinations(images, 2)})
    return [(part, other, count) for (part, other), count in counts.most_common()]


def _totals(findings: Findings) -> dict[str, int]:
    groups = findings.groups
    return {
        "records": len(findings.collection),
        "exact_copies": sum(group.exact_copies for group in groups),
        "near_copies": sum(group.near_copies for group in groups),
        "leaking_groups": sum(group.leaks for group in groups),
        "conflicting_groups": sum(group.conflicts for group in groups),
        "blank_images": len(findings.blanks),
    }


def _headline(findings: Findings) -> str:
    parts = ", ".join(f"{len(part.numbers):,} in {part.title}" for part in findings.parts)
    records = text.count(len(findings.collection), "record")
    if len(findings.parts) == 1:
        return f"Audited {records} in {findings.parts[0].title}."
    return f"Audited {records}: {parts}."


def _summary(findings: Findings) -> list[tuple[str, str]]:
    found = _totals(findings)
    copies = (
        f"{found['exact_copies']:,} exact and {found['near_copies']:,} near, "
        f"of {text.count(len(findings.groups), 'image')}"
    )
    rows = [("Copies", copies if findings.groups else "none")]
    leaked = [
        f"{images:,} of the {text.count(len(part.numbers), 'image')} in {part.title} "
        f"({images / len(part.numbers):.1%}) {'has' if images == 1 else 'have'} a copy in "
        f"{other.title}"
        for part, other, images in _leaks(findings)
    ]
    if len(findings.parts) > 1:
        rows += [("" if at else "Leaks", line) for at, line in enumerate(leaked or ["none"])]
    conflicts, blanks = found["conflicting_groups"], found["blank_images"]
    differing = f"the copies of {text.count(conflicts, 'image')} have different labels"
    rows.append(("Conflicts", differing if conflicts else "none"))
    return [*rows, ("Blank", text.count(blanks, "image") if blanks else "none")]


def as_text(findings: Findings) -> str:
    rows = (f"  {title:<11}{value}" for title, value in _summary(findings))
    return "\n".join([_headline(findings), *rows])


def as_json(findings: Findings) -> dict[str, Any]:
    return {
        "format_version": _VERSION,
        **_totals(findings),
        "parts": [_place(part) | {"records": len(part.numbers)} for part in findings.parts],
        "leaks": [
            _place(part) | {"images": images, "copies_in": _place(other)}
            for part, other, images in _leaks(findings)
        ],
        "groups": [
            {
                "exact": not group.near_copies,
                "leaks": group.leaks,
                "conflicts": group.conflicts,
                "records": list(map(_record, group.members)),
            }
            for group in findings.groups
        ],
        "blank": list(map(_record, findings.blanks)),
    }


def _place(part: Part) -> dict[str, Any]:
    return {"dataset": part.dataset, "split": part.split}


def _record(member: Member) -> dict[str, Any]:
    labels = member.labels
    boxes = None if labels.rects is None else [rect.label for rect in labels.rects]
    return _place(member.part) | {
        "index": member.number - member.part.numbers.start,
        "name": labels.name.decode("utf-8", "backslashreplace"),
        "label": boxes if boxes is not None else list(labels.values) or labels.label,
        "class": labels.class_name,
    }


def check_outputs(collection: Collection, report: Path | None, names: Path | None) -> None:
    """A mistake in these paths must not harm a dataset, or show only after an hour of reading."""
    if report and names and report.resolve() == names.resolve():
        raise UsageError("--report and --list name the same file.")
    for option, path in (("--report", report), ("--list", names)):
        if path is None:
            continue
        if any(path.resolve().is_relative_to(one.info.folder) for one in collection.datasets):
            raise UsageError(f"{option} {text.show(path)} is inside the dataset. Name another.")
        if path.is_dir() or not disk.nearest_existing(path.absolute().parent).is_dir():
            raise UsageError(f"{option} {text.show(path)} cannot be a file. Name another.")
    for records in collection.datasets if names else ():
        if len(records) and not records.labels(0).name:
            raise ConvertError(
                f"{text.show(records.info.path)} keeps no names, so --list has none to write. "
                "Audit the same images in another format."
            )


def names_to_drop(findings: Findings) -> list[bytes]:
    """All but one of each group.

    --exclude drops every image that has a name. So a name that a kept record shares is not listed.
    """
    dropped = [member for group in findings.groups for member in group.members[1:]]
    dropped.sort(key=lambda member: member.number)
    hashes, starts = findings.signatures.names, findings.collection.starts
    numbers = np.array([member.number for member in dropped], np.int64)
    kept, listed = np.ones(len(hashes), np.bool_), np.ones(len(dropped), np.bool_)
    kept[numbers] = False
    for start, stop in pairwise(starts):
        own = (start <= numbers) & (numbers < stop)
        listed[own] = ~np.isin(hashes[numbers[own]], hashes[start:stop][kept[start:stop]])
    _warn(dropped, ~listed, "is not listed, since a record that stays has the same name")
    broken = np.array([len(member.labels.name.splitlines()) != 1 for member in dropped], np.bool_)
    _warn(dropped, listed & broken, "is not listed, since its name does not fit on a line")
    listed &= ~broken
    shared = listed & np.isin(hashes[numbers], hashes[kept])
    _warn(dropped, shared, "is listed, but would also drop a record to keep in another dataset")
    return list(dict.fromkeys(dropped[at].labels.name for at in np.flatnonzero(listed)))


def _warn(members: Sequence[Member], which: NDArray[np.bool_], problem: str) -> None:
    if which.any():
        first, count = members[int(which.argmax())], text.count(int(which.sum()), "such record")
        log.warning(
            f"{text.show(first.labels.name)} of {first.part.title} {problem} ({count} in all)."
        )


def as_page(findings: Findings) -> str:
    rows = (tag("tr", tag("th", title), tag("td", value)) for title, value in _summary(findings))
    body = [tag("p", _headline(findings)), tag("table", *rows)]
    if findings.groups:
        body += [tag("h2", "Copies, worst first")]
        body += [_group(findings, group) for group in findings.groups[:_MOST_GROUPS]]
        body += _more(len(findings.groups) - _MOST_GROUPS, "more group")
    if findings.blanks:
        figures = (_figure(findings, member) for member in findings.blanks[:_MOST_BLANKS])
        body += [tag("h2", "Blank images"), tag("div", *figures, class_="row")]
        body += _more(len(findings.blanks) - _MOST_BLANKS, "more blank image")
    datasets = dict.fromkeys(part.dataset for part in findings.parts)
    return page(f"Audit of {', '.join(datasets)}", body)


def _group(findings: Findings, group: Group) -> Markup:
    title = f"{len(group.members):,} {'similar' if group.near_copies else 'identical'} images"
    faults = {"leak": group.leaks, "different labels": group.conflicts}
    marks = (tag("span", fault, class_="fault") for fault, found in faults.items() if found)
    # In a large group, the few from another split or class must still show.
    kinds = {(m.part, contact_sheet.caption(m.labels)): m.number for m in reversed(group.members)}
    distinct = set(kinds.values())
    shown = sorted(group.members, key=lambda member: member.number not in distinct)[:_MOST_MEMBERS]
    figures = (_figure(findings, member, kept=member is shown[0]) for member in shown)
    more = _more(len(group.members) - len(shown), "more image")
    return tag("section", tag("h3", title, *marks), tag("div", *figures, class_="row"), *more)


def _figure(findings: Findings, member: Member, kept: bool = False) -> Markup:
    pixels = findings.collection.read(member.number, as_shown)
    labels = member.labels
    lines = (
        tag("b", member.part.title, ", keep" if kept else ""),
        text.show(labels.name) or f"record {member.number - member.part.numbers.start:,}",
        "" if labels[1:] == Labels(b"")[1:] else f"label: {contact_sheet.caption(labels)}",
        f"{pixels.shape[1]}x{pixels.shape[0]}",
    )
    return picture(pixels, labels, *(tag("div", line) for line in lines if line))


def _more(count: int, noun: str) -> list[Markup]:
    return [tag("p", f"--json lists {text.count(count, noun)}.")] if count > 0 else []
