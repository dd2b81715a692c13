"""The HTML report of a conversion."""

import contextlib
import csv
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

from convert import text
from convert.dataset.records import open_records
from convert.formats import manifest
from convert.report import contact_sheet
from convert.report.html_tags import Markup, page, picture, tag
from convert.report.result import Result
from convert.report.summary import headline, stage_table

_MOST_CLASSES, _MOST_SKIPPED, _THUMBNAILS = 1000, 1000, 18
_WIDTH, _HEIGHT, _MARGIN = 440, 150, 44


def render(result: Result) -> str:
    out, title = Path(result.out), f"Conversion to {text.show(result.out)}"
    content = manifest.read(out) if result.complete else None
    sections = {
        "Sample records": _thumbnails(out) if content else [],
        "Sizes": _sizes(result, content) if content else [],
        "Skipped files": _skipped(out, result.skipped) if content else [],
        "Warnings": [tag("p", warning) for warning in result.warnings],
        "Classes": _classes(content) if content else [],
        "Speed": _speed(result),
    }
    body = [tag("p", headline(result))]
    for heading, parts in sections.items():
        body += [tag("h2", heading), *parts] if parts else []
    return page(title, body)


def _sizes(result: Result, content: manifest.Manifest) -> list[Markup]:
    rows = [("Records", f"{result.written:,}, of {text.size(result.record_bytes)}")]
    rows += [(f"    {name}", f"{own['written']:,}") for name, own in result.splits.items()]
    for axis, (least, most) in (content.shape or {}).items():
        rows.append((axis.title(), f"{least:,}" + (f" to {most:,}" if most > least else "")))
    counts = {"Enlarged": result.enlarged, "Dropped": result.dropped}
    rows += [(what, f"{count:,}") for what, count in counts.items() if count]
    return [tag("table", *(tag("tr", tag("td", what), tag("td", size)) for what, size in rows))]


def _speed(result: Result) -> list[Markup]:
    parts = [tag("p", "The times and rates are of this run alone.")] if result.resumed else []
    parts += [tag("p", result.verdict, class_="verdict")] if result.verdict else []
    return parts + _charts(result) + _stages(result)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Markup:
    lines = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    table = tag("table", tag("tr", *(tag("th", cell) for cell in header)), *lines)
    return tag("div", table, class_="scroll")


def _charts(result: Result) -> list[Markup]:
    """A resumed run may read nothing, since it has the files in its scratch folder."""
    times = [point["seconds"] for point in result.throughput]
    series = {
        "Images/s converted": [point["images_per_second"] for point in result.throughput],
        "MB/s read": [point["read_bytes_per_second"] / 1e6 for point in result.throughput],
    }
    charts = [_chart(title, times, values) for title, values in series.items() if any(values)]
    return [tag("div", *charts, class_="row")] if charts else []


def _chart(title: str, times: list[float], values: list[float]) -> Markup:
    """Each value holds for the interval that ends at its time."""
    top, end = max(values), times[-1] or 1
    edges = [_MARGIN + t / end * (_WIDTH - _MARGIN) for t in (0, *times)]
    heights = [_HEIGHT - value / top * (_HEIGHT - 10) for value in values]
    steps = zip(itertools.pairwise(edges), heights, strict=True)
    outline = " ".join(f"{left:.1f},{y:.1f} {right:.1f},{y:.1f}" for (left, right), y in steps)
    right_aligned = {"text-anchor": "end"}
    drawing = tag(
        "svg",
        tag("polygon", points=f"{_MARGIN},{_HEIGHT} {outline} {_WIDTH},{_HEIGHT}", fill="#8db4e2"),
        tag("text", f"{top:,.{1 if top < 10 else 0}f}", x=_MARGIN - 4, y=14, **right_aligned),
        tag("text", "0", x=_MARGIN - 4, y=_HEIGHT, **right_aligned),
        tag("text", text.duration(end), x=_WIDTH, y=_HEIGHT + 14, **right_aligned),
        width=_WIDTH,
        viewBox=f"0 0 {_WIDTH} {_HEIGHT + 18}",
        role="img",
    )
    return tag("figure", tag("figcaption", title), drawing)


def _stages(result: Result) -> list[Markup]:
    if not result.capacities:
        return []
    header, *rows = stage_table(result)
    if not any(result.read_latency_ms.values()):  # No file was read on its own.
        return [_table(header, rows)]
    latencies = ", ".join(f"{p} {ms:,.2f} ms" for p, ms in result.read_latency_ms.items())
    return [_table(header, rows), tag("p", f"Read latency: {latencies}.")]


def _classes(content: manifest.Manifest) -> list[Markup]:
    counts = content.class_counts or {}
    names = {str(label): name for label, name in enumerate(content.classes or ())}
    most = max(counts.values(), default=1)
    rows = []
    for label, count in itertools.islice(counts.items(), _MOST_CLASSES):
        bar = tag("div", class_="bar", style=f"width: {count / most:.1%}")
        rows.append((label, text.show(names.get(label, "")), f"{count:,}", bar))
    table = _table(("Label", "Class", "Records", ""), rows)
    return [table, *_more(len(counts) - len(rows), manifest.NAME)] if rows else []


def _thumbnails(out: Path) -> list[Markup]:
    figures = []
    with contextlib.closing(open_records(out)) as records:
        for index in contact_sheet.spread(len(records), _THUMBNAILS):
            labels = records.labels(index)
            caption = tag("b", contact_sheet.caption(labels)), " ", text.show(labels.name)
            figures.append(picture(records.rgb(index), labels, *caption))
    return [tag("div", *figures, class_="row")]


def _skipped(out: Path, count: int) -> list[Markup]:
    if not count:
        return [tag("p", "None.")]
    path = out / manifest.SKIPPED
    with open(path, encoding="utf-8", errors="surrogateescape", newline="") as file:
        header, *rows = itertools.islice(csv.reader(file, "excel-tab"), _MOST_SKIPPED + 1)
    table = _table([cell.title() for cell in header], ([*map(text.show, row)] for row in rows))
    return [table, *_more(count - len(rows), manifest.SKIPPED)]


def _more(count: int, file: str) -> list[Markup]:
    return [tag("p", f"{count:,} more are in {file}.")] if count > 0 else []
