import contextlib
import ctypes
import faulthandler
import gc
import os
import re
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import cv2
import pytest
import tqdm
from hypothesis import HealthCheck, settings

from convert.system import process, resources

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # The tests start Python a thousand times.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # No test may look for real credentials there.
os.register_at_fork(after_in_child=faulthandler.disable)  # Some children are made to crash.
tqdm.tqdm.monitor_interval = 0  # Or its thread would outlive the first bar.
cv2.setNumThreads(0)  # Its pool of threads would not survive a fork.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")
_PASSED = os.environ.get("CONVERT_TESTS_PASSED", "")
_LIBC = ctypes.CDLL(None)
_IDLE = re.compile("MainThread|Dummy|fsspecIO|asyncio_|proxy|lease|buckets")


def _memory_folder():
    """Each run syncs dozens of files, which on a virtual disk is a third of the tests' time."""
    with contextlib.suppress(OSError):
        room = os.statvfs("/dev/shm")
        if room.f_bavail * room.f_frsize > 8 << 30 and not room.f_flag & os.ST_NOEXEC:
            return "/dev/shm"
    return tempfile.gettempdir()


os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", _memory_folder())


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the slow matrices")


def pytest_collection_modifyitems(config, items):
    passed = set(Path(_PASSED).read_text().splitlines()) if os.path.exists(_PASSED) else ()

    wanted, others, cases = [], [], Counter()
    for item in items:
        mark = item.get_closest_marker("exhaustive")
        is_quick = not mark or cases[item.path, item.originalname] < mark.kwargs.get("after", 0)
        cases[item.path, item.originalname] += 1
        runs = item.nodeid not in passed and (is_quick or config.getoption("--exhaustive"))
        (wanted if runs else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = wanted


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would go through all the modules and tests.
    gc.set_threshold(resources.GC_THRESHOLD)


def pytest_runtest_logfinish():
    """Every run forks this process, at a cost that grows with its memory. So keep nothing large at
    a module's top level either."""
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)


def pytest_runtest_logreport(report):
    """`.ci/run` runs the tests before and after it installs the outside programs."""
    if _PASSED and report.when == "call" and report.passed and hasattr(report, "node"):
        with open(_PASSED, "a") as file:
            print(report.nodeid, file=file)


@pytest.fixture
def tmp_path(request, tmp_path):
    """In memory where there is room, unless the test is marked `on_disk`."""
    if not request.node.get_closest_marker("on_disk"):
        yield tmp_path
        return
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture
def photos(tmp_path):
    """Twelve JPEGs of different sizes in three classes, with their list."""
    from support import make_set

    return make_set(tmp_path, 12)


@pytest.fixture(scope="session")
def long(tmp_path_factory):
    from faults import LongJob

    return LongJob(tmp_path_factory.mktemp("long"), 2000)


@pytest.fixture(scope="session")
def seaweedfs():
    """It is slow to start, so all modules share it."""
    import seaweed
    from support import needs_module

    needs_module("s3fs", "pip install s3fs")
    # A socket's path must be short.
    with tempfile.TemporaryDirectory() as folder, seaweed.running(Path(folder)) as socket:
        yield socket


@pytest.fixture(autouse=True, scope="session")
def workers_are_forked():
    """As for a plain script. The idle threads of xdist, libraries, a lease, a sweep and the S3
    proxy would have each run spawn its workers, at ten times the cost. A test's own still do."""

    def is_alone():
        return all(map(_IDLE.match, (thread.name for thread in threading.enumerate())))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(process, "may_fork", is_alone)
        yield


@pytest.fixture(autouse=True)
def no_leaked_threads():
    before = set(threading.enumerate())
    yield

    def ours():
        new = set(threading.enumerate()) - before
        return [t for t in new if type(t).__module__.startswith("convert") or not t.daemon]

    deadline = time.monotonic() + 2
    while ours() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not ours()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """`.ci/run` installs every outside program, so there a skip is a fault. A GPU is excused."""
    report = yield
    strict = os.environ.get("CONVERT_TESTS_REQUIRE_ALL") and not item.get_closest_marker("gpu")
    if strict and report.skipped:
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr}"
    return report


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since a test often waits for a process or for the disk."""
    return (os.cpu_count() or 1) + 1
