import os
import threading
import time

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")


@pytest.fixture
def photos(tmp_path):
    """Twelve JPEGs of different sizes in three classes, with their list."""
    from support import make_set

    return make_set(tmp_path, 12)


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
