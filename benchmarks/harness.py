"""What the suites share: copies of the images, races between whole processes, and the table."""

import contextlib
import itertools
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import psutil

TOP = Path(__file__).parent.parent
Command = Sequence[str | Path]
CONVERT: Command = (sys.executable, "-m", "convert")
PEERS = TOP / "benchmarks/peers"
ONE_THREAD: Command = ("env", "OPENBLAS_NUM_THREADS=1", sys.executable)
"""A Python that forks its workers, so that they keep what a script has patched."""
RESIZE = ("--resize_width=256", "--resize_height=256")
AS_CAFFE = ("--fit=squash", "--resample=linear", "--nosrgb")
"""For the other formats, so that they make the same pixels as their rivals."""


class ImageSet(NamedTuple):
    root: Path
    list_file: Path
    images: int

    @property
    def paths(self) -> tuple[str, Path]:
        """ROOT and LIST, as Caffe needs them."""
        return f"{self.root}/", self.list_file


class Contender(NamedTuple):
    command: Command
    images: int


class Target(NamedTuple):
    name: str
    measured: float
    wanted: float
    unit: str
    at_most: bool

    @property
    def holds(self) -> bool:
        return self.measured <= self.wanted if self.at_most else self.measured >= self.wanted


@dataclass
class Bench:
    photos: list[Path]
    folder: Path
    count: int
    repeats: int
    baseline: Path | None = None
    targets: list[Target] = field(default_factory=list)

    @property
    def out(self) -> Path:
        """Where contenders write. All that starts with this name is deleted after each run."""
        return self.folder / "out"

    @property
    def checkouts(self) -> dict[str, Path]:
        """This one, and the baseline if there is one."""
        return {"This checkout": TOP} | ({"The baseline": self.baseline} if self.baseline else {})

    def image_set(self, images: int | None = None, photos: Sequence[Path] = ()) -> ImageSet:
        """Real copies, 200 to a folder: links would share the cache and flatter every reader."""
        images, photos = images or self.count, photos or self.photos
        root = self.folder / f"copies-{photos[0].parent.name}-{images}"
        if not (list_file := Path(f"{root}.txt")).exists():
            lines = []
            for number in range(images):
                name = f"{number // 200:04d}/{number:08d}.jpg"
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(photos[number % len(photos)], root / name)
                lines.append(f"{name} {number % len(photos)}\n")
            list_file.write_text("".join(lines))
        return ImageSet(root, list_file, images)

    def like_places(self, square: bool) -> list[Path]:
        """As Places365 has them, at quality 75: with a short side of 512, or 256x256."""
        (folder := self.folder / ("places-small" if square else "places-large")).mkdir(
            exist_ok=True
        )
        for number, path in enumerate(self.photos[:200]):
            if (image := cv2.imread(str(path))) is not None:
                scale = 512 / min(image.shape[:2])
                size = round(image.shape[1] * scale), round(image.shape[0] * scale)
                resized = cv2.resize(image, (256, 256) if square else size)
                cv2.imwrite(str(folder / f"{number}.jpg"), resized, [cv2.IMWRITE_JPEG_QUALITY, 75])
        return sorted(folder.iterdir())

    def large_photos(self, count: int) -> ImageSet:
        """Mosaics of the photos, enlarged twice, for about a phone camera's bytes per pixel."""
        root, list_file = self.folder / f"large-{count}", self.folder / f"large-{count}.txt"
        root.mkdir()
        decoded = (cv2.imread(str(path)) for path in self.photos[:200])
        tiles = [cv2.resize(image, (1000, 750)) for image in decoded if image is not None]
        for number in range(count):
            picks = [tiles[(number * 7 + place) % len(tiles)] for place in range(16)]
            mosaic = np.vstack([np.hstack(picks[row : row + 4]) for row in range(0, 16, 4)])
            cv2.imwrite(str(root / f"{number}.jpg"), mosaic, [cv2.IMWRITE_JPEG_QUALITY, 92])
        list_file.write_text("".join(f"{number}.jpg 0\n" for number in range(count)))
        return ImageSet(root, list_file, count)

    def tiny_images(self) -> Path:
        """A folder of 0.jpg to 999.jpg, each of 8x8 pixels."""
        if not (root := self.folder / "tiny").exists():
            root.mkdir()
            for number, noise in enumerate(
                np.random.RandomState(0).randint(0, 256, (1000, 8, 8, 3))
            ):
                cv2.imwrite(str(root / f"{number}.jpg"), noise.astype(np.uint8))
        return root

    def tar(self, images: ImageSet) -> Path:
        if not (path := Path(f"{images.root}.tar")).exists():
            with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as archive:
                archive.add(images.root, ".")
        return path

    def relisted(self, images: ImageSet, lines: int) -> ImageSet:
        """The same files in a shorter list, drawn from all over, or a longer one that repeats."""
        listed = images.list_file.read_text().splitlines(keepends=True)
        random.Random(0).shuffle(listed)
        path = self.folder / f"relisted-{images.images}-{lines}.txt"
        path.write_text("".join(itertools.islice(itertools.cycle(listed), lines)))
        return ImageSet(images.root, path, lines)

    def ours(self, images: ImageSet, *flags: str | Path, prefix: Command = ()) -> Contender:
        """The main job on the CPU: shuffled 256x256 raw records in an LMDB."""
        words = ("imageset", "--device=cpu", *RESIZE, "--shuffle", *flags, *images.paths, self.out)
        return Contender((*prefix, *CONVERT, *words), images.images)

    def checkout(self, checkout: Path, images: ImageSet, *flags: str) -> Contender:
        """A shuffled dataset, by the code in that folder."""
        words: Command = "imageset", *flags, "--shuffle", *images.paths, self.out
        return Contender((*program_of(checkout), *words), images.images)

    def cpu_time(self, checkout: Path) -> tuple[float, float]:
        """The main job's median microseconds for an image: in the main process, and in all."""
        images, runs = self.image_set(), []
        python = "env", f"PYTHONPATH={checkout}", sys.executable, "-P", PEERS / "cpu_time.py"
        for _ in range(self.repeats):
            self.prepare([images.root])
            main, workers = map(
                float, subprocess.check_output([*python, *images.paths, self.out]).split()
            )
            runs.append((main, main + workers))
        self.clear()
        main, whole = np.median(runs, axis=0) * 1e6 / images.images
        return main, whole

    def caffe(self, images: ImageSet, prefix: Command = ()) -> Contender:
        program = peer("caffe") / "convert_imageset"
        words = (*RESIZE, "--shuffle", *images.paths, self.out)
        return Contender((*prefix, program, *words), images.images)

    def minute_long(self) -> ImageSet:
        """A list that takes the main job over a minute, even if its rate varies."""
        images = self.image_set()
        self.prepare([images.root])
        rate = images.images / timed(self.ours(images).command)
        return self.relisted(images, round(rate * 78))

    def race(
        self, title: str, contenders: dict[str, Contender], cached: Sequence[Path] = ()
    ) -> dict[str, float]:
        """Each one's median images a second, whole process, taking turns.

        The files under `cached` are read into the page cache before every run.
        """
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(self.repeats):
            for name, (command, images) in contenders.items():
                self.prepare(cached)
                rates[name].append(images / timed(command))
        self.clear()
        print(f"\n{title}\n\n| Contender | Images/s, median of {self.repeats} | Range |")
        print("|---|---|---|")
        for name, runs in rates.items():
            spread = f"{min(runs):,.0f} to {max(runs):,.0f}"
            print(f"| {name} | {statistics.median(runs):,.0f} | {spread} |", flush=True)
        return {name: statistics.median(runs) for name, runs in rates.items()}

    def prepare(self, cached: Sequence[Path] = ()) -> None:
        self.clear()
        os.sync()
        for path in cached:
            for file in filter(Path.is_file, (path, *path.rglob("*"))):
                with open(file, "rb", buffering=0) as source:
                    while source.read(1 << 20):
                        pass

    def clear(self) -> None:
        for path in self.folder.glob("out*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def target(
        self, name: str, measured: float, wanted: float, unit: str = "x", at_most: bool = False
    ) -> None:
        """With the unit %, give ratios: 0.65 for 65%."""
        self.targets.append(Target(name, measured, wanted, unit, at_most))

    def print_targets(self) -> None:
        print("\n| Target | Wanted | Measured | Holds |\n|---|---|---|---|")
        for target in self.targets:
            scale = 100 if target.unit == "%" else 1
            wanted = f"{'at most' if target.at_most else 'at least'} {target.wanted * scale:g}"
            measured = target.measured * scale
            print(
                f"| {target.name} | {wanted}{target.unit} | "
                f"{measured:.{2 if abs(measured) < 10 else 1}f}{target.unit} | "
                f"{'yes' if target.holds else 'NO'} |"
            )


def program_of(checkout: Path) -> Command:
    return "env", f"PYTHONPATH={checkout}", sys.executable, "-P", "-m", "convert"


def peer(name: str) -> Path:
    """The folder with the programs that `tools/peers NAME` installs."""
    folder = Path(os.environ.get("PEERS", Path.home() / ".cache/convert-peers")) / name
    if not (folder / ".ready").exists():
        sys.exit(f"This suite needs real {name}: run `tools/peers {name}`.")
    return folder / "bin"


def on_cores(count: int) -> Command:
    """A prefix that holds a command to so many cores, which share no real one while others idle."""

    def place_among_siblings(cpu: int) -> int:
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return re.findall(r"\d+", topology.read_text()).index(str(cpu))

    return on_cpus(sorted(os.sched_getaffinity(0), key=place_among_siblings)[:count])


def on_cpus(cpus: list[int]) -> list[str]:
    return ["taskset", "-c", ",".join(map(str, cpus))]


def slowdisk(kind: str, folder: Path) -> Command:
    """A prefix under which the folder's files seem to lie on `network` or `spinning` storage."""
    return TOP / "tools/slowdisk", kind, folder


def slow_writes(folder: Path, bytes_per_second: float) -> Command:
    """A prefix that holds a command's writes to that rate. Its library is built in `folder`."""
    library, source = folder / "slow_writes.so", TOP / "benchmarks/slow_writes.c"
    rate = f"-DBYTES_PER_SECOND={bytes_per_second}"
    subprocess.run(["cc", "-shared", "-fPIC", rate, "-o", library, source], check=True)
    return "env", f"LD_PRELOAD={library}"


def timed(command: Command, watch: Callable[[psutil.Process], bool] | None = None) -> float:
    """A command's seconds. `watch` is called as it runs, and may end it by returning False."""
    started = time.perf_counter()
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        while watch and process.poll() is None:
            if not watch(psutil.Process(process.pid)):
                seconds = time.perf_counter() - started
                process.terminate()
                return seconds
            time.sleep(0.1)
        if process.wait():
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode(errors='replace')[-3000:]}")
    return time.perf_counter() - started


def peak_memory(command: Command) -> float:
    """In MB."""
    seen = [0]

    def watch(process: psutil.Process) -> bool:
        seen.append(memory(process))
        return True

    timed(command, watch)
    return max(seen) / 1e6


def memory(process: psutil.Process) -> int:
    """Of a process and its children, with shared pages counted once and mapped output left out."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += sum(m.pss for m in member.memory_maps() if not m.path.endswith(".mdb"))
    return total
