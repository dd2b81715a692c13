"""The lines that end a run."""

import os

from convert import text
from convert.report.result import Forecast, Result


def summary(result: Result) -> str:
    out = text.show(result.out)
    shards = f" in {result.shards:,} shards" if result.shards > 1 else ""
    records = f"{text.count(result.written, 'record')} ({text.size(result.record_bytes)}){shards}"
    if not result.complete:
        lines = [
            f"This shard of {out} is done, with {records}. When all are, run the same command "
            "with --resume in place of --only-shard."
        ]
    elif result.resumed and not result.images_per_second:
        lines = [f"{out} is complete, with {records}."]
    else:
        resumed = (
            f", going on after {text.count(result.resumed, 'image')}" if result.resumed else ""
        )
        lines = [
            f"Wrote {records} to {out} in {text.duration(result.seconds)}: "
            f"{result.images_per_second:,.0f} images/s{resumed}."
        ]
    if result.skipped and result.complete:
        listed = text.show(os.path.join(result.out, "skipped.tsv"))
        lines.append(f"Skipped {text.count(result.skipped, 'image')}; {listed} says why.")
    if result.channel_mean and result.channel_std:
        channels = "B, G, R" if len(result.channel_mean) == 3 else "gray"
        mean, std = (
            ", ".join(f"{v:.2f}" for v in vs) for vs in (result.channel_mean, result.channel_std)
        )
        lines.append(f"Mean ({channels}): {mean}. Standard deviation: {std}.")
    if result.cpu_decoded:
        lines.append(
            f"The CPU decoded {text.count(result.cpu_decoded, 'image')} that DALI does not take."
        )
    if result.verdict:
        lines.append(f"  {'Stage':<10}{'Share':>6}{'Busy':>13}{'Waiting':>13}")
        for name, stage in result.stages.items():
            busy, waiting = (text.duration(stage[f"{s}_seconds"]) for s in ("busy", "waiting"))
            lines.append(f"  {name:<10}{stage['share']:>6.0%}{busy:>13}{waiting:>13}")
        lines.append(result.verdict)
    return "\n".join(lines)


def forecast_summary(forecast: Forecast) -> str:
    rows = {
        "Time": f"{text.duration(forecast.seconds)} "
        f"({forecast.images / forecast.seconds:,.0f} images/s on {forecast.device})",
        "Output": text.size(forecast.output_bytes),
        "Scratch": text.size(forecast.scratch_bytes) if forecast.scratch_bytes else "none",
        "Cost": None if forecast.cost is None else f"{forecast.cost:,.2f}",
        "Bottleneck": forecast.bottleneck,
    }
    lines = [f"Nothing was written. From a sample, the {forecast.images:,} images would take:"]
    lines += [f"  {name:<12}{figure}" for name, figure in rows.items() if figure]
    return "\n".join([*lines, forecast.verdict or ""]).strip()
