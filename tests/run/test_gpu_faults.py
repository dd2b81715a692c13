"""`--device gpu` in real processes, on a stand-in GPU that can be made to fail."""

import json

import fake_gpu
import pytest
from samples import by_opencv, dali_device
from support import all_records, cli, make_set, manifest, photo


@pytest.fixture
def images(tmp_path):
    dali_device("dali-cpu")
    return make_set(tmp_path, 150)


def run(images, out, *flags, **options):
    report = out.with_name("report.json")
    words = "--workers=1", f"--report={report}", *flags, images.root, images.list, out
    said = cli("imageset", *words, **options).stderr
    return (json.loads(report.read_text()) if report.exists() else {}) | {"said": said}


def on_gpu(images, folder, behaviour, *flags, status=0, **settings):
    environment = fake_gpu.environment(folder, FAKE_GPU=behaviour, **settings)
    return run(images, folder / "out", "--device=gpu", *flags, env=environment, status=status)


def mark(images, index, ending):
    with open(images.root / images.names[index], "ab") as file:
        file.write(ending)


def test_the_copy_back_gives_dalis_pixels_and_the_hardware_decoder_is_reported(images, tmp_path):
    """Of many sizes, from six threads in one process."""
    found = on_gpu(images, tmp_path, "hardware", "--workers=5", FAKE_COMPUTE_MODE="3")
    assert "The GPU decoded 150 images, 150 of them with its hardware" in found["said"]
    ((_, arguments),) = fake_gpu.decoders(tmp_path)
    assert {"hw_decoder_load", "preallocate_width_hint"} <= set(arguments)
    run(images, tmp_path / "plain", "--device=dali-cpu")
    assert all_records(tmp_path / "out") == all_records(tmp_path / "plain")


def test_images_that_dali_quietly_decodes_on_the_cpu_are_counted(images, tmp_path):
    (images.root / images.names[3]).write_bytes(by_opencv(".png", photo(0)))
    found = on_gpu(images, tmp_path, "no-nvjpeg")
    assert (found["gpu_decoded"], found["cpu_decoded"], found["dali_fell_back"]) == (0, 150, 149)
    assert any("DALI decoded 149 images on the CPU" in warning for warning in found["warnings"])


def test_an_image_that_poisons_cuda_costs_one_worker_and_goes_to_the_cpu(images, tmp_path):
    images.list.write_text(images.list.read_text() * 4 + "last.jpg 0\n")
    (images.root / "last.jpg").write_bytes(by_opencv(".jpg", photo(0)) + b"poison")
    found = on_gpu(images, tmp_path, "software", "--resize=20")
    assert found["written"] == found["gpu_decoded"] + found["cpu_decoded"] == 601
    assert 1 <= found["cpu_decoded"] <= 2 * 64  # The batches that the worker had in hand.
    assert "GPU 0 failed during the batch of" in found["said"]
    assert "without a hardware JPEG decoder" in found["said"]
    settings = dict(fake_gpu.decoders(tmp_path))
    assert [each["hybrid_huffman_threshold"] for each in settings.values()] == [0] * 2
    run(images, tmp_path / "plain", "--device=cpu", "--resize=20")
    assert all_records(tmp_path / "out")[-1] == all_records(tmp_path / "plain")[-1]


def test_a_gpu_that_starts_but_fails_every_batch_ends_the_run(images, tmp_path):
    for index in range(len(images.names)):
        mark(images, index, b"poison")
    images.list.write_text(images.list.read_text() * 8)
    said = on_gpu(images, tmp_path, "software", "--resize=20", status=1)["said"]
    assert "That happens with batch after batch." in said
    assert "use --device cpu" in said


def test_a_run_that_lost_its_gpu_is_finished_on_the_cpu_only_when_asked(images, tmp_path):
    images.list.write_text(images.list.read_text() * 4 + "last.jpg 0\n")
    (images.root / "last.jpg").write_bytes(by_opencv(".jpg", photo(0)) + b"unplug")
    said = on_gpu(images, tmp_path, "software", "--resize=20", status=1)["said"]
    assert "DALI does not work on GPU 0: CUDA runtime API error" in said
    assert "use --device cpu" in said
    flags = tmp_path / "out", "--resize=20", "--resume"
    hidden = {"prefix": ["env", "CUDA_VISIBLE_DEVICES="], "status": 1}
    assert "use --device cpu" in run(images, *flags, **hidden)["said"]
    found = run(images, *flags, "--device=cpu")
    assert (found["written"], found["resumed"] > 0) == (601, True)
    assert [manifest(tmp_path / "out")[key] for key in ("device", "began_on")] == ["cpu", "gpu"]


@pytest.mark.parametrize(
    ("behaviour", "seconds", "message"),
    [
        ("hangs", "1", "DALI did not start on GPU 0 in 1 s"),
        ("crashes", "60", "DALI crashes as it starts on GPU 0 (SIGABRT)"),
    ],
)
def test_a_start_that_fails_ends_the_run(images, tmp_path, behaviour, seconds, message):
    flags = behaviour, f"--image-timeout={seconds}"
    found = on_gpu(images, tmp_path, *flags, status=1, FAKE_START_SECONDS=seconds)
    assert message in found["said"]


@pytest.mark.parametrize(("extension", "flag"), [("png", "--resize=8"), ("jpg", "--encoded")])
def test_a_job_with_nothing_for_dali_runs_as_on_the_cpu(tmp_path, extension, flag):
    dali_device("dali-cpu")
    images = make_set(tmp_path, 12, extension)
    found = on_gpu(images, tmp_path, "crashes", flag)
    assert (found["device"], found["cpu_decoded"]) == ("gpu", 12)
    run(images, tmp_path / "plain", "--device=cpu", flag)
    assert all_records(tmp_path / "out") == all_records(tmp_path / "plain")


@pytest.mark.parametrize(
    ("behaviour", "status", "line"),
    [
        ("hardware", 0, ", with the hardware decoder"),
        ("software", 0, "libnvcuvid.so.1"),
        ("no-nvjpeg", 1, "on gpu 0 failed: DALI decoded on the CPU instead"),
    ],
)
def test_doctor_says_which_decoder_is_in_use(tmp_path, behaviour, status, line):
    dali_device("dali-cpu")
    environment = fake_gpu.environment(tmp_path, FAKE_GPU=behaviour, FAKE_GPUS="1")
    assert line in cli("doctor", status=status, env=environment).stdout
