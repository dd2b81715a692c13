"""The lines that end a run."""

import os

from convert import text
from convert.report.result import Result


def summary(result: Result) -> str:
    out = text.show(result.out)
    shards = f" in {result.shards:,} shards" if result.shards > 1 else ""
    records = f"{text.count(result.written, 'record')} ({text.size(result.record_bytes)}){shards}"
    if result.resumed and not result.images_per_second:
        lines = [f"{out} is complete, with {records}."]
    else:
        resumed = (
            f", going on after {text.count(result.resumed, 'image')}" if result.resumed else ""
        )
        lines = [
            f"Wrote {records} to {out} in {text.duration(result.seconds)}: "
            f"{result.images_per_second:,.0f} images/s{resumed}."
        ]
    if result.skipped:
        listed = text.show(os.path.join(result.out, "skipped.tsv"))
        lines.append(f"Skipped {text.count(result.skipped, 'image')}; {listed} says why.")
    if result.channel_mean and result.channel_std:
        channels = "B, G, R" if len(result.channel_mean) == 3 else "gray"
        mean, std = (
            ", ".join(f"{v:.2f}" for v in vs) for vs in (result.channel_mean, result.channel_std)
        )
        lines.append(f"Mean ({channels}): {mean}. Standard deviation: {std}.")
    return "\n".join(lines)
