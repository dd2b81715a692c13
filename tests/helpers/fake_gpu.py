"""A GPU for real worker processes: a stand-in driver, and real DALI moved to its CPU operators.

FAKE_GPU says how it behaves. A JPEG that ends in `poison` spoils CUDA for its process, and one that
ends in `unplug` for all later ones too.
"""

import json
import os
import subprocess
import time
from pathlib import Path

_SITE = """
import os, sys
from convert.system import gpu
gpu.START_SECONDS = int(os.environ.get("FAKE_START_SECONDS", gpu.START_SECONDS))
if "spawn_main" in " ".join(sys.orig_argv) and "FAKE_GPU" in os.environ:
    import fake_gpu
    fake_gpu.install(os.environ["FAKE_GPU"], fake_gpu.Path(__file__).parents[1])
"""
_STICKY = "CUDA runtime API error cudaErrorIllegalAddress (700)"


def environment(folder, **settings):
    from faults import with_site
    from support import TOP, program

    library, source = folder / "libcuda.so.1", Path(__file__).with_name("fake_driver.c")
    subprocess.run([program("cc", "gcc"), "-shared", "-fPIC", "-o", library, source], check=True)
    (folder / "libnvidia-ml.so.1").symlink_to(library)
    found = with_site(folder, _SITE)
    path = os.pathsep.join([found["PYTHONPATH"], str(TOP), str(source.parent)])
    return found | {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": path, **settings}


def decoders(folder):
    """For each decoder that was made, its process and its arguments."""
    path = folder / "decoders"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def install(behaviour, folder):
    """`hardware`, `software`, `no-nvjpeg` (with DALI's real log), `hangs` or `crashes`."""
    from nvidia import dali

    real_decoder = dali.fn.decoders.image

    def decoder(files, device="cpu", **arguments):
        real_decoder(files, device=device, **arguments)  # DALI checks the arguments' names.
        output_type = arguments.pop("output_type")
        with open(folder / "decoders", "a") as file:
            print(json.dumps([os.getpid(), arguments]), file=file)
        return real_decoder(files, output_type=output_type)

    class Pipeline(dali.Pipeline):
        poisoned = False

        def __init__(self, rows, threads, gpu, **options):
            if Pipeline.poisoned or (folder / "unplugged").exists():
                raise RuntimeError(_STICKY)
            if behaviour == "hangs":
                time.sleep(1000)
            if behaviour == "crashes":
                os.abort()
            if behaviour != "no-nvjpeg":
                os.environ.pop("DALI_NVIMGCODEC_LOG_LEVEL", None)
            if behaviour == "hardware":
                os.write(2, b"HW decoder available num_hw_engines=1 num_cores_per_hw_engine=5\n")
            super().__init__(rows, threads, None, **options)

        def run(self, files, **inputs):
            endings = {file[-6:].tobytes() for file in files}
            if b"unplug" in endings:
                (folder / "unplugged").touch()
            if endings & {b"poison", b"unplug"}:
                Pipeline.poisoned = True
                raise RuntimeError(_STICKY)
            return super().run(files=files, **inputs)

    dali.Pipeline, dali.fn.decoders.image = Pipeline, decoder
