"""An audit's findings for a reader: as a summary, and as a page."""

from convert import text
from convert.commands.audit.collection import caption_of
from convert.commands.audit.findings import Findings, Group, Member, count_leaks
from convert.report import contact_sheet
from convert.report.html_tags import Markup, page, picture, tag

_MOST_GROUPS, _MOST_MEMBERS, _MOST_BLANKS, _MOST_UNREADABLE = 300, 12, 60, 60  # On the page.
_MOST_LETTERS = 300  # Of a caption.


def _headline(findings: Findings) -> str:
    parts = ", ".join(f"{len(part.numbers):,} in {part.title}" for part in findings.parts)
    records = text.count(len(findings.collection), findings.collection.inputs[0].noun)
    if len(findings.parts) == 1:
        return f"Audited {records} in {findings.parts[0].title}."
    return f"Audited {records}: {parts}."


def _summary(findings: Findings) -> list[tuple[str, str]]:
    groups = findings.groups
    exact, near = sum(g.exact_copies for g in groups), sum(g.near_copies for g in groups)
    copies = f"{exact:,} exact and {near:,} near, of {text.count(len(groups), 'image')}"
    rows = [("Copies", copies if groups else "none")]
    leaked = [
        f"{images:,} of the {text.count(len(part.numbers), 'image')} in {part.title} "
        f"({images / len(part.numbers):.1%}) {'has' if images == 1 else 'have'} a copy in "
        f"{other.title}"
        for part, other, images in count_leaks(findings)
    ]
    if len(findings.parts) > 1:
        rows += [("" if at else "Leaks", line) for at, line in enumerate(leaked or ["none"])]
    conflicts, blanks = sum(group.conflicts for group in groups), len(findings.blanks)
    differing = f"the copies of {text.count(conflicts, 'image')} have different labels"
    rows.append(("Conflicts", differing if conflicts else "none"))
    if captions := sum(group.captions_differ for group in groups):
        images = text.count(captions, "image")
        rows.append(("Captions", f"the copies of {images} have different captions"))
    rows.append(("Blank", text.count(blanks, "image") if blanks else "none"))
    if findings.unreadable:
        files, (first, reason) = (
            text.count(len(findings.unreadable), "file"),
            findings.unreadable[0],
        )
        rows.append(("Unreadable", f"{files}, such as {text.show(first.labels.name)}: {reason}"))
    return rows


def as_text(findings: Findings) -> str:
    rows = (f"  {title:<11}{value}" for title, value in _summary(findings))
    return "\n".join([_headline(findings), *rows])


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
    if findings.unreadable:
        rows = (
            tag("tr", *(tag("td", cell) for cell in (m.part.title, text.show(m.labels.name), why)))
            for m, why in findings.unreadable[:_MOST_UNREADABLE]
        )
        body += [tag("h2", "Unreadable files"), tag("table", *rows)]
        body += _more(len(findings.unreadable) - _MOST_UNREADABLE, "more unreadable file")
    datasets = dict.fromkeys(part.dataset for part in findings.parts)
    return page(f"Audit of {', '.join(datasets)}", body)


def _group(findings: Findings, group: Group) -> Markup:
    title = f"{len(group.members):,} {'similar' if group.near_copies else 'identical'} images"
    faults = {
        "leak": group.leaks,
        "different labels": group.conflicts,
        "different captions": group.captions_differ,
    }
    marks = (tag("span", fault, class_="fault") for fault, found in faults.items() if found)
    # In a large group, the few from another split, class or caption must still show.
    last_first = group.members[::-1]
    by_label = {(m.part, _label(m)): m.number for m in last_first}
    by_caption = {caption_of(m.labels): m.number for m in last_first}
    labels, captions = set(by_label.values()), set(by_caption.values())
    shown = sorted(group.members, key=lambda m: (m.number not in labels, m.number not in captions))
    del shown[_MOST_MEMBERS:]
    figures = (_figure(findings, member, kept=member is shown[0]) for member in shown)
    more = _more(len(group.members) - len(shown), "more image")
    return tag("section", tag("h3", title, *marks), tag("div", *figures, class_="row"), *more)


def _figure(findings: Findings, member: Member, kept: bool = False) -> Markup:
    images, index = findings.collection.locate(member.number)
    pixels, labels = images.shown(index), member.labels
    caption = " ".join((caption_of(labels) or "").split())
    if len(caption) > _MOST_LETTERS:
        caption = caption[:_MOST_LETTERS] + "..."
    lines = (
        tag("b", member.part.title, ", keep" if kept else ""),
        text.show(labels.name) or f"record {member.number - member.part.numbers.start:,}",
        _label(member),
        caption and tag("i", text.utf8(caption)),
        f"{pixels.shape[1]}x{pixels.shape[0]}",
    )
    drawn = labels if images.boxes_fit_pixels else labels._replace(rects=None)
    return picture(pixels, drawn, *(tag("div", line) for line in lines if line))


def _label(member: Member) -> str:
    labels = member.labels
    if not labels.values and (labels.label, labels.class_name, labels.rects) == (None, None, None):
        return ""
    return f"label: {contact_sheet.caption(labels)}"


def _more(count: int, noun: str) -> list[Markup]:
    return [tag("p", f"--json lists {text.count(count, noun)}.")] if count > 0 else []
