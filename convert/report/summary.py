"""The lines that end a run."""

import os
import shlex
from collections.abc import Iterator

from convert import text
from convert.options import flag
from convert.report.result import Forecast, Result
from convert.system import gpu

_STAGES = {
    "read": "reading",
    "scratch": "scratch disk",
    "decode": "workers",
    "gpu": "GPU",
    "write": "disk",
    "main": "main process",
}
_WORKER_STAGES = {
    "plan": "planning",
    "decode": "decoding",
    "resize": "resizing",
    "transform": "transform",
    "encode": "encoding",
    "serialize": "serializing",
}
_DROPPED = {
    "copy": "that another split has too",
    "bucket_step": "with a side under --bucket-step",
}


def headline(result: Result) -> str:
    out = text.show(result.out)
    shards = f" in {result.shards:,} shards" if result.shards > max(1, len(result.splits)) else ""
    records = f"{text.count(result.written, 'record')} ({text.size(result.record_bytes)}){shards}"
    if not result.complete:
        return (
            f"This shard of {out} is done, with {records}. When all are, run the same command "
            "with --resume in place of --only-shard."
        )
    if result.added is not None:
        changes = [f"Added {text.count(result.added, 'record')}"]
        changes += [f"relabelled {result.relabelled:,}"] if result.relabelled else []
        if not (result.added or result.relabelled):
            return f"Nothing is new, so {out} stays as it is, with {records}."
        return f"{' and '.join(changes)} in {text.duration(result.seconds)}. {out} has {records}."
    if result.resumed and not result.images_per_second:
        return f"{out} is complete, with {records}."
    resumed = f", resumed after {text.count(result.resumed, 'image')}" if result.resumed else ""
    return (
        f"Wrote {records} to {out} in {text.duration(result.seconds)}: "
        f"{result.images_per_second:,.0f} images/s{resumed}."
    )


def summary(result: Result) -> str:
    lines = [headline(result)]
    for name, split in result.splits.items():
        records = text.count(split["written"], "record")
        lines.append(f"  {name}: {records} in {text.show(split['path'])}")
    if result.skipped and result.complete:
        listed = text.show(os.path.join(result.out, "skipped.tsv"))
        lines.append(f"Skipped {text.count(result.skipped, 'image')}; {listed} says why.")
    if result.dropped and result.complete:
        listed = text.show(os.path.join(result.out, "dropped.tsv"))
        causes = (
            f"{text.count(count, 'image')} {_DROPPED.get(cause) or f'by {flag(cause)}'}"
            for cause, count in result.dropped_by.items()
        )
        lines.append(f"Dropped {' and '.join(causes)}; {listed} lists them.")
    if result.gone:
        lines.append(f"Kept {text.count(result.gone, 'record')} that the source no longer has.")
    if result.enlarged:
        lines.append(f"Enlarged {text.count(result.enlarged, 'image')}.")
    if result.channel_mean and result.channel_std:
        channels = "B, G, R" if len(result.channel_mean) == 3 else "gray"
        mean, std = (
            ", ".join(f"{v:.2f}" for v in vs) for vs in (result.channel_mean, result.channel_std)
        )
        lines.append(f"Mean ({channels}): {mean}. Standard deviation: {std}.")
    lines += _decoder_lines(result)
    if result.capacities and result.verdict:
        rows = stage_table(result)
        width = max(18, *(len(rate) + 2 for _, _, rate, _ in rows))
        lines += [f"  {a:<14}{b:>5}{c:>{width}}  {d}".rstrip() for a, b, c, d in rows]
        lines.append(result.verdict)
    if result.complete and result._load_with:
        lines += ["Load it with:", f"  {result._load_with}"]
    elif result.complete:
        out = shlex.quote(text.show(result.out))
        lines.append(f"See what it holds with: convert inspect {out}")
    return "\n".join(lines)


def _decoder_lines(result: Result) -> Iterator[str]:
    on_gpu = f"The GPU decoded {text.count(result.gpu_decoded, 'image')}"
    if result.hardware_decoded:
        yield f"{on_gpu}, {result.hardware_decoded:,} of them with its hardware JPEG decoder."
    elif result.gpu_decoded:
        yield f"{on_gpu}, without a hardware JPEG decoder. {gpu.HARDWARE_ADVICE}"
    if declined := result.cpu_decoded - result.dali_fell_back:
        yield f"The CPU decoded {text.count(declined, 'image')} that DALI does not take."


def stage_table(result: Result) -> list[tuple[str, str, str, str]]:
    """The rows of the table of stages, after a header row."""
    median = result.read_latency_ms["p50"]  # It is 0 if an earlier run read all the files.
    latency = f"{median:,.2f} ms a file" if median else ""
    notes = {"read": latency, "decode": text.count(result.workers, "process")}
    rows = [("Stage", "Busy", "Could handle", "")]
    if median and "read" not in result.capacities:
        rows.append((_STAGES["read"], "", "kept up", latency))
    for stage, found in result.capacities.items():
        moved = f"{text.size(found['bytes_per_second'])}/s" if "bytes_per_second" in found else ""
        note = ", ".join(filter(None, [moved, notes.get(stage)]))
        rate = f"{found['images_per_second']:,.0f} images/s"
        rows.append((_STAGES[stage], f"{found['busy']:.0%}", rate, note))
        rows += _worker_rows(result, found["busy"]) if stage == "decode" else []
    return rows


def _worker_rows(result: Result, busy: float) -> list[tuple[str, str, str, str]]:
    """The workers' busy time, divided among their stages."""
    spent = {s: own["busy_seconds"] for s, own in result.stages.items() if s in _WORKER_STAGES}
    shares = {stage: busy * time / sum(spent.values()) for stage, time in spent.items() if time}
    return [(f"  {_WORKER_STAGES[s]}", f"{share:.0%}", "", "") for s, share in shares.items()]


def forecast_summary(forecast: Forecast) -> str:
    rows = {
        "Time": f"{text.duration(forecast.seconds)} "
        f"({forecast.images / forecast.seconds:,.0f} images/s on {forecast.device})",
        "Output": text.size(forecast.output_bytes),
        "Scratch": text.size(forecast.scratch_bytes) if forecast.scratch_bytes else "none",
        "Cost": None if forecast.cost is None else f"{forecast.cost:,.2f}",
        "Bottleneck": forecast.bottleneck,
    }
    images = text.count(forecast.images, "image")
    lines = [f"Nothing was written. From a sample, the {images} would take:"]
    lines += [f"  {name:<12}{figure}" for name, figure in rows.items() if figure]
    return "\n".join([*lines, forecast.verdict or ""]).strip()


def total_summary(forecasts: list[Forecast]) -> str:
    """Of a recipe's splits. They run one after another, so they share the scratch space."""
    parts = [
        text.count(sum(each.images for each in forecasts), "image"),
        text.duration(sum(each.seconds for each in forecasts)),
        f"{text.size(sum(each.output_bytes for each in forecasts))} of output",
    ]
    if scratch := max(each.scratch_bytes for each in forecasts):
        parts.append(f"{text.size(scratch)} of scratch space")
    if forecasts[0].cost is not None:
        parts.append(f"a cost of {sum(each.cost or 0 for each in forecasts):,.2f}")
    return f"Total for all splits: {', '.join(parts)}."
