"""Finding a GPU, choosing a device, and `convert doctor`.

The driver's library is stood in for by a few lines of C. DALI is always the real one.
"""

import json
import os
import subprocess
import sys

import pytest
from samples import dali_device
from support import cli, program

from convert.errors import ConvertError
from convert.job import Job
from convert.run.devices import choose_device, race
from convert.system import gpu, resources
from convert.system.gpu import Dali, Driver, Gpu
from convert.system.resources import usable_memory

CARD = Gpu("Card", 16 << 30)
DALI_12, DALI_13 = Dali("nvidia-dali-cuda120", "2.4.0", 12), Dali("nvidia-dali-cuda130", "2.10", 13)
STUB = r"""
#include <stdio.h>
#include <stdlib.h>
int cuInit(unsigned flags) { return atoi(getenv("STUB_STATUS")); }
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int n, int device) { snprintf(name, n, "C%d", device); return 0; }
int cuDeviceTotalMem_v2(size_t *size, int device) { *size = (device ? 5UL : 80) << 30; return 0; }
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_UNKNOWN"; return 0; }
"""
PRELUDE = """
import sys
from convert.system import gpu
from convert.job import Job
from convert.run.devices import *
job = lambda **settings: Job("root", "list", "out", **settings)
"""


def job(**settings):
    return Job("root", "list", "out", **settings)


@pytest.fixture(scope="module")
def stub_driver(tmp_path_factory):
    dali_device("dali-cpu")
    folder = tmp_path_factory.mktemp("driver")
    compiler = [program("cc", "gcc"), "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(compiler, input=STUB, text=True, check=True)
    return lambda status=0: {
        **os.environ,
        "LD_LIBRARY_PATH": str(folder),
        "STUB_STATUS": str(status),
    }


def evaluate(expression, environment):
    command = [sys.executable, "-c", f"{PRELUDE}print(repr({expression}))"]
    return eval(subprocess.check_output(command, env=environment, text=True))


def no_gpu():
    return {**os.environ, "CUDA_VISIBLE_DEVICES": ""}


def driver(cuda, gpus=(CARD,), error=None):
    return Driver(None, cuda, gpus, error)


@pytest.mark.parametrize(
    ("found", "builds", "advice"),
    [
        (driver((12, 4)), [], "Install it with: pip install nvidia-dali-cuda120"),
        (driver((13, 0)), [], "Install it with: pip install nvidia-dali-cuda130"),
        (driver((12, 8)), [DALI_13], "-y nvidia-dali-cuda130 && pip install nvidia-dali-cuda120"),
        (driver((13, 0)), [DALI_12, DALI_13], "two builds of DALI"),
        (driver((12, 0)), [DALI_12._replace(version="1.50.0")], "--upgrade nvidia-dali-cuda120"),
        (driver((11, 8)), [DALI_12], "CUDA up to 11.8, and DALI needs driver 525.60"),
        (driver((12, 0), ()), [DALI_12], "CUDA_VISIBLE_DEVICES"),
        (driver((12, 0), (), "CUDA_ERROR_UNKNOWN"), [DALI_12], "(CUDA_ERROR_UNKNOWN)"),
        (None, [DALI_12], "docker run --gpus all"),
    ],
)
def test_each_problem_has_its_fix(found, builds, advice):
    (problem,) = gpu.problems(found, builds)
    assert advice in str(problem)


def test_versions_that_fit_and_a_gpu_that_is_not_there():
    for cuda, build in (((12, 0), DALI_12), ((13, 1), DALI_12), ((13, 0), DALI_13)):
        assert not gpu.problems(driver(cuda), [build], [0])
    (problem,) = gpu.problems(driver((12, 0), (CARD, CARD)), [DALI_12], [1, 2])
    assert str(problem) == "there is no GPU 2. Choose from --gpus 0,1"


def test_the_driver_is_read(stub_driver):
    found = evaluate("gpu.driver()", stub_driver())
    assert found[1:] == ((12, 4), (Gpu("C0", 80 << 30), Gpu("C1", 5 << 30)), None)
    assert evaluate("gpu.driver()", stub_driver(100))[2:] == ((), None)
    assert evaluate("gpu.driver()", stub_driver(999))[2:] == ((), "CUDA_ERROR_UNKNOWN")


def test_workers_are_spread_over_the_gpus(stub_driver):
    cases = "[({}, 32), ({'gpus': [1, 0]}, 32), ({'gpus': [0, 1]}, 1), ({'workers': 6}, 6)]"
    spread = f"[[d.gpu for d in devices_for(job(**s), 'gpu', n)] for s, n in {cases}]"
    assert evaluate(spread, stub_driver()) == [[0] * 4, [1, 0, 1, 0], [0, 1], [0] * 6]


def test_auto_times_a_gpu_only_for_a_large_job(stub_driver):
    choices = "[choose_device(job(), n, {'cpu': 900, 'gpu': 2500}.get) for n in (50, 9000, 10**6)]"
    assert evaluate(choices, stub_driver()) == [
        ("cpu", "Using the CPU: starting a GPU would not pay for 50 images."),
        (
            "cpu",
            "Using the CPU: at 900 images/s it needs 10.0 s, so starting the GPU would not pay.",
        ),
        ("gpu", "Using the GPU: 2,500 images/s on a sample, the CPU 900."),
    ]


def test_auto_says_why_it_cannot_use_a_gpu_that_is_there(stub_driver):
    name, reason = evaluate("choose_device(job(), 10**6, None)", stub_driver(999))
    assert name == "cpu"
    assert reason.startswith("Using the CPU: the NVIDIA driver does not start")


def test_without_a_gpu_auto_times_nothing_and_imports_nothing_heavy():
    choice = "(check_device('auto'), choose_device(job(), 10**6, None), list(sys.modules))"
    _, chosen, modules = evaluate(choice, no_gpu())
    assert chosen == ("cpu", "")
    assert not {"nvidia", "cv2", "numpy"} & set(modules)


def test_a_named_device_is_not_timed():
    assert choose_device(job(device="dali-cpu"), 10**6, None) == ("dali-cpu", "")


def test_the_cpu_is_kept_when_the_gpu_is_slower_or_fails():
    reason = "Using the CPU: 900 images/s on a sample, the GPU 450."
    assert race("gpu", 10**6, {"cpu": 900, "gpu": 450}.get) == ("cpu", reason)

    def rate_of(name):
        if name == "gpu":
            raise ConvertError("it is\ngone.")
        return 900

    assert race("gpu", 10**6, rate_of) == (
        "cpu",
        "Using the CPU, since the GPU failed: it is gone.",
    )


def test_usable_memory_is_the_tightest_limit_above_us(tmp_path):
    for path, content in {
        "proc/self/cgroup": "0::/outer/inner\n",
        "sys/fs/cgroup/outer/memory.max": "5000000\n",
        "sys/fs/cgroup/outer/inner/memory.max": "max\n",
    }.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(content)
    assert usable_memory(tmp_path) == 5_000_000


def test_doctor_decodes_on_each_path():
    dali_device("dali-cpu")
    done = subprocess.run(
        [sys.executable, "-m", "convert", "doctor", "--json"], capture_output=True
    )
    found = json.loads(done.stdout)
    assert done.returncode == bool(found["problems"])
    assert found["cores"] == resources.usable_cores()
    assert found["jpeg"]["simd"]
    assert found["jpeg"]["version"].startswith("3.")
    cpu, dali = found["decodes"][:2]
    assert (cpu["device"], cpu["works"], cpu["difference"]) == ("cpu", True, 0)
    assert (dali["device"], dali["works"]) == ("dali-cpu", True)
    assert 0 < dali["difference"] < 1


def test_doctor_shows_each_problem_with_its_fix(stub_driver):
    """The stub looks fine until DALI tries to use it."""
    screen = cli("doctor", status=1, env={**stub_driver(), "JSIMD_FORCENONE": "1"}).stdout
    for part in (
        "without SIMD",
        "unset JSIMD_FORCENONE",
        "for CUDA up to 12.4",
        "GPU 1     C1, 5.4 GB",
        "cpu: works",
        "gpu 1: FAILS",
        "Problem: the test decode on gpu 0 failed: ",
    ):
        assert part in screen
    assert screen.count("\n") <= 24


@pytest.mark.gpu
def test_doctor_finds_the_gpu_sound():
    dali_device("gpu")
    found = json.loads(cli("doctor", "--json").stdout)
    assert found["compatible"]
    assert [d["gpu"] for d in found["decodes"][2:] if d["works"]] == [*range(len(found["gpus"]))]
