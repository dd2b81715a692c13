"""Compiles the kernel. It needs only the standard library, as the package's build runs it too.

python convert/decode/kernel/build.py [LIBRARY [FLAG...]]
"""

import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).parent
# No fused multiply-add, which would round the resize's weights otherwise than OpenCV does.
FLAGS = ("-std=gnu11", "-O3", "-mavx2", "-mbmi", "-mbmi2", "-mpopcnt", "-ffp-contract=off")
AVX512 = ("-mavx512bw", "-mavx512vl", "-mavx512vbmi", "-mavx512vbmi2", "-mavx512vnni")
USE_VECTOR = ("antialias", "colour", "encode", "idct", "linear")


def is_for_this_machine() -> bool:
    return sys.platform == "linux" and platform.machine() == "x86_64" and sys.maxsize > 2**32


def library_path() -> Path:
    """It is named for its sources, so that one built from older sources is never loaded."""
    sources = b"".join(path.read_bytes() for path in sorted(FOLDER.glob("*.[ch]")))
    return FOLDER / f"kernel-{hashlib.sha256(sources).hexdigest()[:12]}.so"


def for_avx512(library: Path) -> Path:
    """The second library, which lies beside the one for AVX2."""
    return library.with_stem(f"{library.stem}-avx512")


def build(library: Path, *flags: str) -> None:
    """Both libraries. Raises OSError or CalledProcessError without a compiler that works."""
    compiler = *shlex.split(os.environ.get("CC") or "cc"), *FLAGS, *flags
    sources = [source.stem for source in sorted(FOLDER.glob("*.c"))]

    def compiled(name: str, *more: str) -> str:
        made = f"{folder}/{name}{len(more)}.o"
        own = "-c", "-fPIC", "-fvisibility=hidden", FOLDER / f"{name}.c"
        subprocess.run([*compiler, *more, *own, "-o", made], check=True)
        return made

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        narrow = {name: pool.submit(compiled, name) for name in sources}
        wide = narrow | {name: pool.submit(compiled, name, *AVX512) for name in USE_VECTOR}
        for target, objects in (for_avx512(library), wide), (library, narrow):
            made = [own.result() for own in objects.values()]
            subprocess.run([*compiler, "-shared", "-o", target, *made], check=True)


if __name__ == "__main__":
    build(Path(sys.argv[1]) if sys.argv[1:] else library_path(), *sys.argv[2:])
