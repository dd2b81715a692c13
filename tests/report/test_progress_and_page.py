"""The progress bar on a narrow terminal, the stage table, and a resumed run's HTML report."""

import os
import pty
import re
import sys
import termios
import time
from dataclasses import replace

import pytest

from convert import Job, Result, convert_imageset
from convert.report.html_report import render
from convert.report.progress import Progress
from convert.report.summary import summary


@pytest.mark.parametrize("columns", [60, 80, 120])
def test_the_bar_has_room_and_no_figure_is_cut(monkeypatch, columns):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, columns))
    with open(theirs, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        with Progress(8_026_628, 3_612_000, True, "converting") as progress:
            time.sleep(0.11)
            progress.update(3_612_345, 12_345, 10**8, "read-bandwidth")
        screen = b""
        while b"left" not in screen:
            screen += os.read(ours, 4096)
    os.close(ours)
    lines = [line.strip() for line in re.split(r"[\r\n]|\x1b\[A", screen.decode())]
    assert max(map(len, lines)) < columns
    bar = r"converting  45% \|.{20,}\| 3,612,345/8,026,628"
    assert any(re.fullmatch(bar, line) for line in lines)
    (figures,) = (line for line in lines if "left" in line)
    whole = r"\S+ images/s, .* left, 12,345 skipped(, limit: read-bandwidth)?(, \S+ MB/s)?"
    assert re.fullmatch(whole, figures)
    assert ("limit" in figures, "MB/s" in figures) == (columns > 60, columns > 80)


def test_a_resumed_run_says_so_and_shows_no_empty_figures():
    fresh = Result(
        **{"out": "out", "format": "lmdb", "written": 900, "skipped": 0, "shards": 1},
        **{"record_bytes": 10**6, "seconds": 3, "images_per_second": 200, "complete": False},
        capacities={"decode": {"busy": 0.9, "images_per_second": 220}},
        read_latency_ms={"p50": 0.25},
        throughput=[{"seconds": 3, "images_per_second": 200, "read_bytes_per_second": 10**6}],
    )
    unread = [fresh.throughput[0] | {"read_bytes_per_second": 0}]
    resumed = replace(fresh, resumed=300, read_latency_ms={"p50": 0}, throughput=unread)
    parts = "MB/s read", " ms", "of this run alone", "Images/s converted", "220 images/s"
    assert [part in render(fresh) for part in parts] == [True, True, False, True, True]
    assert [part in render(resumed) for part in parts] == [False, False, True, True, True]


def test_a_rate_in_the_millions_stays_apart_from_the_column_before_it():
    result = Result(
        **{"out": "out", "format": "lmdb", "written": 10**6, "skipped": 0, "shards": 1},
        **{"record_bytes": 10**8, "seconds": 35, "images_per_second": 28_524},
        capacities={
            "decode": {"busy": 0.99, "images_per_second": 29_420},
            "write": {"busy": 0.01, "images_per_second": 4_530_627},
        },
        read_latency_ms={"p50": 0},
        verdict="Decoding limits this run.",
        workers=2,
    )
    assert summary(result).splitlines()[1:4] == [
        "  Stage          Busy        Could handle",
        "  workers         99%     29,420 images/s  2 processes",
        "  disk             1%  4,530,627 images/s",
    ]


def test_encoding_is_a_stage_of_its_own(photos, tmp_path):
    job = Job(photos.root, photos.list, tmp_path / "out", encode_type="png", workers=1)
    result = convert_imageset(job)
    assert result.stages["encode"]["busy_seconds"] > 0
    busy = {"read": 9, "decode": 1, "resize": 0, "encode": 3}
    longer = replace(
        result,
        capacities={"decode": {"busy": 0.8, "images_per_second": 220}},
        stages={stage: result.stages[stage] | {"busy_seconds": busy[stage]} for stage in busy},
    )
    assert "\n    decoding      20%\n    encoding      60%\n" in summary(longer)
    assert "encoding</td><td>60%" in render(longer)


def test_the_page_opens_with_the_samples_their_sizes_and_the_skips(photos, tmp_path):
    (photos.root / photos.names[0]).write_bytes(b"")
    page = render(convert_imageset(Job(photos.root, photos.list, tmp_path / "out", resize=(9, 7))))
    assert re.findall("<h2>(.*?)<", page)[:3] == ["Sample records", "Sizes", "Skipped files"]
    assert "Height</td><td>7</td></tr><tr><td>Width</td><td>9<" in page
