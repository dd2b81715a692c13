"""tools/gpu-check: the GPU's tests and its race, in one table.

It is meant for a borrowed machine, so unlike the suites it needs only convert's own dependencies.
"""

import contextlib
import importlib.util
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import cv2
import numpy as np

import convert
from convert.system import resources

_TOP = Path(__file__).parent.parent
_ALL_SECONDS, _TEST_SECONDS = 465, 240
_TESTS = ("tests/decode/test_dali.py", "tests/run/test_devices.py", "tests/run/test_choose.py")
_TEST_PACKAGES = ("pytest", "hypothesis", "psutil", "google.protobuf")
_RECORD_BYTES = 3 * 256 * 256
_TARGET = 0.85
Folder = click.Path(exists=True, file_okay=False, path_type=Path)


class Finding(NamedTuple):
    """A row of the table. `holds` is None where nothing is required."""

    result: str
    holds: bool | None = None
    rate: float | None = None
    details: Any = None


class StepError(Exception):
    """A step has no result. The others still run."""


@dataclass
class Check:
    """The steps, which share a working folder and a deadline."""

    device: str
    folder: Path
    seconds: float
    deadline: float

    def doctor(self) -> Finding:
        found = json.loads(self._call("-m", "convert", "doctor", "--json", may_fail=True).stdout)
        trials = [trial for trial in found["decodes"] if trial["device"] == self.device]
        if not (trials and trials[0]["works"]):
            causes = "; ".join(problem["cause"] for problem in found["problems"])
            return Finding(causes or f"there is no {self.device} here", False, details=found)
        result = f"DALI {found['dali']['version']}, {found['cores']} cores"
        if self.device == "gpu":
            hardware = "with" if trials[0]["hardware_decoder"] else "without"
            result += f", {found['gpus'][0]['name']} {hardware} a hardware decoder"
        return Finding(result, True, details=found)

    def tests(self, only: str | None) -> Finding:
        if missing := [name for name in _TEST_PACKAGES if not _is_installed(name)]:
            return Finding(f"not run, for lack of {', '.join(missing)}")
        chosen = ["-m", "gpu"] if self.device == "gpu" else ["-m", "not gpu"]
        words = " and ".join(f"({word})" for word in (self.device, only) if word)
        options = "-q", "--tb=short", "-o", "addopts=", "-p", "no:cacheprovider", "-k", words
        chosen += ["--numprocesses=auto", "--maxprocesses=6"] if _is_installed("xdist") else []
        done = self._call(
            "-m", "pytest", *options, *chosen, *_TESTS, limit=_TEST_SECONDS, may_fail=True
        )
        summary = (done.stdout or done.stderr).strip().splitlines()[-1]
        passed = not done.returncode and "skipped" not in summary
        return Finding(summary, passed, details=done.stdout[-20_000:])

    def compare(self, photos: list[Path]) -> Finding:
        """The photographs, and two damaged ones, beside the CPU path."""
        data, damaged = photos[0].read_bytes(), [self.folder / "cut.jpg", self.folder / "gap.jpg"]
        damaged[0].write_bytes(data[: len(data) * 3 // 4])
        damaged[1].write_bytes(data[: len(data) * 3 // 4] + b"\xff\xd9")
        files, outs = [*photos, *damaged], (self.folder / "ours", self.folder / "cpu")
        report = self._convert(files, len(files), outs[0], f"--device={self.device}")
        self._convert(files, len(files), outs[1], "--device=cpu")
        if len({(out / "skipped.tsv").read_bytes() for out in outs}) > 1:
            return Finding("other images are skipped than on the CPU", False, details=report)
        pairs = zip(*map(convert.open_dataset, outs), strict=True)
        worst = max(cv2.absdiff(ours, theirs).mean() for (ours, _), (theirs, _) in pairs)
        result = f"same skips; the worst image is {worst:.2f} levels from the CPU's"
        return Finding(result, bool(worst < 1) and not report["dali_fell_back"], details=report)

    def bare(self, photos: list[Path]) -> Finding:
        words = self.device, resources.usable_cores(), "/", self._list(photos, len(photos))
        rate = float(
            self._call(_TOP / "benchmarks/peers/bare_dali.py", *words, self.seconds).stdout
        )
        return Finding("nothing is copied back or written", rate=rate)

    def race(self, photos: list[Path], flags: list[str], bare: float | None) -> Finding:
        """Ever longer runs, until one is long enough to time, or fills half of the disk."""
        most = shutil.disk_usage(self.folder).free // 2 // _RECORD_BYTES
        count = min(most, max(len(photos), round(self.seconds * (bare or 0) / 8)))
        out = self.folder / "out"
        while True:
            report = self._convert(photos, count, out, *flags)
            shutil.rmtree(out)
            rate = _steady_rate(report["throughput"])
            if count / rate >= self.seconds * 0.7 or count == most:
                break
            count = min(most, 8 * count, round(rate * self.seconds))
        limit = report["bottleneck"]
        result = f"{count:,} images, limit: {limit}"
        if not bare:
            return Finding(result, rate=rate, details=report)
        has_target = "--device=gpu" in flags and limit != "write"
        holds = rate >= _TARGET * bare if has_target else None
        return Finding(f"{rate / bare:.0%} of bare DALI; {result}", holds, rate, report)

    def _convert(self, photos: list[Path], count: int, out: Path, *flags: str) -> Any:
        report = self.folder / "report.json"
        words = "--resize=256", f"--report={report}", *flags, "/", self._list(photos, count), out
        self._call("-m", "convert", "imageset", "--overwrite", *words)
        return json.loads(report.read_text())

    def _list(self, photos: list[Path], count: int) -> Path:
        lines = (f"{path.relative_to('/')} 0\n" for path in itertools.cycle(photos))
        (path := self.folder / "list.txt").write_text("".join(itertools.islice(lines, count)))
        return path

    def _call(
        self, *words: object, limit: float = 90, may_fail: bool = False
    ) -> subprocess.CompletedProcess[str]:
        if (limit := min(limit, self.deadline - time.monotonic())) <= 0:
            raise StepError("no time was left")
        command, pipe = [sys.executable, *map(str, words)], subprocess.PIPE
        child = subprocess.Popen(
            command, cwd=_TOP, stdout=pipe, stderr=pipe, text=True, start_new_session=True
        )
        try:
            output, errors = child.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            raise StepError(f"stopped after {limit:.0f} s") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        if child.returncode and not (may_fail and output):
            raise StepError(errors.strip()[-2000:] or f"status {child.returncode}")
        return subprocess.CompletedProcess(command, child.returncode, output, errors)


@click.command()
@click.argument("images", type=Folder)
@click.option("--device", type=click.Choice(["gpu", "dali-cpu"]), default="gpu", show_default=True)
@click.option("--save", type=Path, default="gpu-check.json", show_default=True)
@click.option("--work", type=Folder, help="A folder on the fastest disk. Default: temporary.")
@click.option("--seconds", default=8.0, show_default=True, help="For each contender.")
@click.option("--tests", metavar="WORDS", help="Only the tests that match, as for pytest -k.")
def main(
    images: Path, device: str, save: Path, work: Path | None, seconds: float, tests: str | None
) -> None:
    """Test the GPU path, and race it on IMAGES, a folder of ImageNet-size JPEG photographs."""
    photos = sorted(p.resolve() for p in images.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
    if not photos:
        raise click.UsageError(f"{images} has no JPEG files.")
    started, rows = time.monotonic(), dict[str, Finding]()
    with tempfile.TemporaryDirectory(prefix="gpu-check-", dir=work) as folder:
        check = Check(device, Path(folder).resolve(), seconds, started + _ALL_SECONDS)
        for name, finding in _findings(check, photos[:200], tests):
            rows[name], spent = finding, time.monotonic() - started
            print(f"{spent:4.0f} s  {name}", file=sys.stderr)
            found = {name: row._asdict() for name, row in rows.items()}
            content = {"version": 1, "device": device, "seconds": spent, "rows": found}
            save.write_text(json.dumps(content, indent=1) + "\n")
    print("| Step | Images/s | Result | Holds |\n|---|---|---|---|")
    for name, row in rows.items():
        rate, holds = f"{row.rate:,.0f}" if row.rate else "", {True: "yes", False: "NO", None: ""}
        print(f"| {name} | {rate} | {row.result} | {holds[row.holds]} |")
    sys.exit(any(row.holds is False for row in rows.values()))


def _findings(check: Check, photos: list[Path], tests: str | None) -> Iterator[tuple[str, Finding]]:
    yield "doctor", (doctor := _attempt(check.doctor))
    if not doctor.holds:
        return
    yield "tests", _attempt(partial(check.tests, tests))
    yield "output", _attempt(partial(check.compare, photos))
    contenders = check.device, f"{check.device} --nocheck-jpegs", "cpu"
    for kind, files in (("photographs", photos), ("12 MP", _mosaics(photos, check.folder))):
        yield f"{kind}, bare DALI", (bare := _attempt(partial(check.bare, files)))
        for name in contenders:
            flags = f"--device={name}".split()
            yield f"{kind}, {name}", _attempt(partial(check.race, files, flags, bare.rate))


def _attempt(step: Callable[[], Finding]) -> Finding:
    try:
        return step()
    except StepError as error:
        return Finding(" ".join(str(error).split())[-200:], False, details=str(error))


def _mosaics(photos: list[Path], folder: Path) -> list[Path]:
    """Of 16 photographs each, with about as many bytes as a phone's camera makes."""
    decoded = (cv2.imread(str(path)) for path in photos[:128])
    tiles = [cv2.resize(image, (1000, 750)) for image in decoded if image is not None]
    paths, supply = [folder / f"large-{number}.jpg" for number in range(8)], itertools.cycle(tiles)
    for path in paths:
        mosaic = np.vstack([np.hstack(list(itertools.islice(supply, 4))) for _ in range(4)])
        cv2.imwrite(str(path), mosaic, [cv2.IMWRITE_JPEG_QUALITY, 92])
    return paths


def _steady_rate(throughput: list[dict[str, float]]) -> float:
    """Without a run's first and last fifth, in which its workers start and run dry."""
    times = np.array([0, *(point["seconds"] for point in throughput)])
    done = np.cumsum([0, *(np.diff(times) * [point["images_per_second"] for point in throughput])])
    start, end = np.interp([0.2 * done[-1], 0.8 * done[-1]], done, times)
    return float(0.6 * done[-1] / (end - start))


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


if __name__ == "__main__":
    main(prog_name="tools/gpu-check")
