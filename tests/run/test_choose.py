"""Finding a GPU, choosing a device, and `convert doctor`.

The driver's library is stood in for by a few lines of C. DALI is always the real one.
"""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import fake_gpu
import pytest
from faults import slow_writes
from listing import entries_of, resolved
from samples import dali_device
from support import TOP, cli

from convert import text
from convert.errors import ConvertError
from convert.metrics import Counts, Seconds, Status
from convert.report import verdict
from convert.report.verdict import Load, RunSetup
from convert.run.begin import choose_strategy
from convert.run.device_trial import Limits, Pace, Tasks, race
from convert.run.sample import Sample
from convert.storage.profile import StorageProfile
from convert.system import gpu, resources
from convert.system.gpu import Dali, Driver, Gpu
from convert.system.resources import usable_memory

CARD = Gpu("Card", 16 << 30, 16 << 30, (8, 0))
DALI_12, DALI_13 = Dali("nvidia-dali-cuda120", "2.4.0", 12), Dali("nvidia-dali-cuda130", "2.10", 13)
PRELUDE = """
import ctypes, sys
from convert.system import gpu
from convert.job import Job
from convert.run.device_trial import DeviceTrial, best_device
from convert.run.imageset import open_job
from convert.run.pools import check_device, devices_for
from convert.run.sample import Sample
"""
SAMPLE_OF = """
from listing import entries_of, resolved
sample_of = lambda name: Sample(resolved(entries_of([name])))
"""


@pytest.fixture(scope="module")
def stub_driver(tmp_path_factory):
    dali_device("dali-cpu")
    found = fake_gpu.environment(tmp_path_factory.mktemp("driver"))
    return lambda status=0, **settings: found | {"FAKE_STATUS": str(status), **settings}


def trial(cpu, gpu, **limits):
    """Each device has a rate, a Pace, or an error."""

    def pace_on(name):
        if isinstance(pace := {"cpu": cpu, "gpu": gpu}[name], Exception):
            raise pace
        return pace if isinstance(pace, Pace) else Pace(pace)

    return SimpleNamespace(pace_on=pace_on, limits=lambda: Limits(**limits))


def evaluate(expression, environment, imports=""):
    command = [sys.executable, "-c", f"{PRELUDE}{imports}print(repr({expression}))"]
    return eval(subprocess.check_output(command, env=environment, text=True))


def no_gpu():
    return {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(TOP / "tests/helpers")}


def driver(cuda, gpus=(CARD,), error=None):
    return Driver(None, cuda, gpus, error)


@pytest.mark.parametrize(
    ("found", "builds", "advice"),
    [
        (driver((12, 4)), [], "Install it with: pip install nvidia-dali-cuda120"),
        (driver((12, 8)), [DALI_13], "-y nvidia-dali-cuda130 && pip install nvidia-dali-cuda120"),
        (driver((13, 0)), [DALI_12, DALI_13], "two builds of DALI"),
        (driver((12, 0)), [DALI_12._replace(version="1.50.0")], "--upgrade nvidia-dali-cuda120"),
        (driver((11, 8)), [DALI_12], "CUDA up to 11.8, and DALI needs driver 525.60"),
        (driver((12, 0), ()), [DALI_12], "CUDA_VISIBLE_DEVICES"),
        (driver((12, 0), (), "CUDA_ERROR_UNKNOWN"), [DALI_12], "(CUDA_ERROR_UNKNOWN)"),
        (None, [DALI_12], "--gpus all -e NVIDIA_DRIVER_CAPABILITIES=compute,utility,video"),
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


def test_an_old_gpu_on_a_new_driver_needs_the_build_for_cuda_12():
    found = driver((13, 0), (CARD._replace(name="V100", capability=(7, 0)),))
    assert not gpu.problems(found, [DALI_12])
    assert "pip install nvidia-dali-cuda120" in str(*gpu.problems(found, []))
    assert re.search("a T4 or a later GPU.*install .*cuda120", str(*gpu.problems(found, [DALI_13])))


def test_the_driver_is_read_without_starting_cuda_in_this_process(stub_driver):
    started = "ctypes.c_int.in_dll(ctypes.CDLL('libcuda.so.1'), 'started').value"
    found, has_started = evaluate(f"(gpu.driver(), {started})", stub_driver())
    cards = Gpu("C0", 80 << 30, 79 << 30, (8, 6)), Gpu("C1", 80 << 30, 5 << 30, (8, 6))
    assert (found[1:4], has_started) == (((12, 4), cards, None), 0)
    assert evaluate("gpu.driver()", stub_driver(100))[2:4] == ((), None)
    assert evaluate("gpu.driver()", stub_driver(999))[2:4] == ((), "CUDA_ERROR_UNKNOWN")


def test_a_driver_that_hangs_is_given_up(stub_driver):
    environment = stub_driver(FAKE_INIT_SECONDS="100", FAKE_START_SECONDS="1")
    assert evaluate("gpu.driver().error", environment) == "no answer in 1 s"


def test_a_few_workers_share_each_gpu_by_its_free_memory_and_use_all_cores(stub_driver):
    """Ray sets `workers` to a task's cores."""
    cases = "[({}, 30), ({'gpus': [1, 0]}, 6), ({'gpus': [0, 1]}, 1), ({'workers': 64}, 64)]"
    spread = (
        f"[[(d.gpu, d.threads) for d in devices_for('gpu', s.get('gpus'), n)] for s, n in {cases}]"
    )
    assert evaluate(spread, stub_driver()) == [
        [(0, 7), (0, 7), (0, 8), (0, 8)],
        [(1, 1), (0, 1), (1, 1), (0, 1), (0, 1), (0, 1)],
        [(0, 1), (1, 1)],
        [(0, 16)] * 4,
    ]
    assert evaluate(spread, stub_driver(FAKE_COMPUTE_MODE="3"))[0] == [(0, 30)]


def test_auto_times_nothing_for_a_small_job_or_one_without_jpegs(stub_driver):
    choices = "[best_device(sample_of('a.png'), n) for n in (50, 10**6)]"
    assert evaluate(choices, stub_driver(), SAMPLE_OF) == [
        ("cpu", "Using the CPU: starting a GPU would not pay for 50 images."),
        ("cpu", "Using the CPU: a GPU decodes only JPEGs, and this job has none to decode."),
    ]


def test_auto_says_why_it_cannot_use_a_gpu_that_is_there(stub_driver):
    name, reason = evaluate("best_device(sample_of('a.jpg'), 10**6)", stub_driver(999), SAMPLE_OF)
    assert name == "cpu"
    assert reason.startswith("Using the CPU: the NVIDIA driver does not start")


def test_without_a_gpu_auto_times_nothing_and_does_not_import_dali():
    choice = "(check_device('auto'), best_device(sample_of('a.jpg'), 10**6), list(sys.modules))"
    _, chosen, modules = evaluate(choice, no_gpu(), SAMPLE_OF)
    assert chosen == ("cpu", "")
    assert "nvidia" not in modules


def test_a_named_device_is_not_timed(tmp_path):
    sample = Sample(resolved(entries_of("a"), device="dali-cpu"))
    assert choose_strategy(sample, tmp_path).device == "dali-cpu"


@pytest.mark.parametrize(
    ("measured", "winner", "reason"),
    [
        (trial(900, 2500), "gpu", "Using the GPU: 2,500 images/s on a sample, the CPU 900."),
        (trial(900, 2500, output=1500), "gpu", f"should take {text.duration(10**6 / 1500)}"),
        (trial(900, 450), "cpu", "Using the CPU: 900 images/s on a sample, the GPU 450."),
        (trial(900, 950), "cpu", "the GPU 950, which gains too little."),
        (trial(10**5, 10**6), "cpu", "it needs 10.0 s, so starting the GPU would not pay."),
        (trial(10**4, Pace(20_000, start_seconds=50)), "cpu", "which gains too little."),
        (trial(900, 2500, output=800), "cpu", "the disk of OUT takes only 800."),
        (trial(900, 2500, first_pass=100), "cpu", "reading ROOT is the limit"),
        (trial(900, Pace(910, waits_for_source=True)), "cpu", "reading ROOT is the limit"),
        (trial(900, ConvertError("it is\ngone.")), "cpu", "since the GPU failed: it is gone."),
    ],
)
def test_the_gpu_is_chosen_only_if_the_whole_job_gets_faster(measured, winner, reason):
    name, line = race(10**6, measured)
    assert (name, reason in line, "\n" in line) == (winner, True, False), line


def test_a_gpu_has_to_beat_the_nodes_that_it_would_leave_idle():
    assert race(10**7, trial(900, 2500), Tasks(cpu=8, gpu=2))[0] == "cpu"
    assert race(10**7, trial(900, 2500), Tasks(cpu=8, gpu=4))[0] == "gpu"


@pytest.mark.exhaustive
def test_the_outputs_limit_is_measured_on_its_disk(photos, tmp_path):
    paths = ", ".join(repr(str(path)) for path in (photos.root, photos.list, tmp_path / "out"))
    trial = f"DeviceTrial(Sample(open_job(Job({paths}, resize=256))[0]))"
    _, preload = slow_writes(tmp_path, 20_000_000)
    rate = evaluate(f"{trial}.limits().output", os.environ | dict([preload.split("=", 1)]))
    assert 0 < rate <= 20_000_000 / (3 * 256 * 256)
    assert not list(tmp_path.glob(".convert*"))


def test_usable_memory_is_the_tightest_limit_above_us(tmp_path):
    for path, content in {
        "proc/self/cgroup": "0::/outer/inner\n",
        "sys/fs/cgroup/outer/memory.max": "5000000\n",
        "sys/fs/cgroup/outer/inner/memory.max": "max\n",
    }.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(content)
    assert usable_memory(tmp_path) == 5_000_000
    (tmp_path / "sys/fs/cgroup/outer/inner/memory.high").write_text("4000000\n")
    assert usable_memory(tmp_path) == 4_000_000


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
        "GPU 1     C1, 85.9 GB, of which 5.4 GB are free",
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


@pytest.mark.parametrize(
    ("seconds", "said"),
    [
        ({"worker_cpu": 8, "dali": 19}, r"The GPU limits this run.*more GPUs?, named with --gpus"),
        (
            {"worker_cpu": 19, "dali": 20, "check": 10},
            r"Decoding.*more cores.*53%.*--nocheck-jpegs",
        ),
    ],
)
def test_the_verdict_tells_a_busy_gpu_from_busy_cores(seconds, said):
    status = Status(workers=2, writers=1)
    status.metrics.seconds = Seconds(converting=10, decode=20, **seconds)
    status.metrics.counts = Counts(images=10_000)
    settings = resolved(entries_of("a"), resize=8).settings
    info, policy = settings.format.info, settings.schema.policy
    setup = RunSetup(settings.runtime, info, policy, "gpu", "list", StorageProfile(5e6), cores=2)
    sentence = verdict.figures(Load(status, setup))["verdict"]
    assert re.match(said, sentence)
    assert "--resample" not in sentence
