"""An audit's HTML page: the copies of each image side by side, worst first."""

from convert import text
from convert.commands.audit.findings import Findings, Group, Member
from convert.commands.audit.output import headline, summary_rows
from convert.commands.audit.signature import as_shown
from convert.formats.record import Labels
from convert.report import contact_sheet
from convert.report.html_tags import Markup, page, picture, tag

_MOST_GROUPS, _MOST_MEMBERS, _MOST_BLANKS = 300, 12, 60


def render(findings: Findings) -> str:
    rows = (
        tag("tr", tag("th", title), tag("td", value)) for title, value in summary_rows(findings)
    )
    body = [tag("p", headline(findings)), tag("table", *rows)]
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
    pixels = findings.collection.read(member.number, lambda reader, at: as_shown(reader.image(at)))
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
