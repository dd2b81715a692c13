"""Compiles the kernel. It needs only the standard library, as the package's build runs it too.

python convert/decode/kernel/build.py [LIBRARY [FLAG...]]
"""

import hashlib
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent
# No fused multiply-add, which would round the resize's weights otherwise than OpenCV does.
FLAGS = ("-std=gnu11", "-O3", "-mavx2", "-mbmi", "-mbmi2", "-mpopcnt", "-ffp-contract=off")


def is_for_this_machine() -> bool:
    return sys.platform == "linux" and platform.machine() == "x86_64" and sys.maxsize > 2**32


def library_path() -> Path:
    """It is named for its sources, so that one built from older sources is never loaded."""
    sources = b"".join(path.read_bytes() for path in sorted(FOLDER.glob("*.[ch]")))
    return FOLDER / f"kernel-{hashlib.sha256(sources).hexdigest()[:12]}.so"


def build(library: Path, *flags: str) -> None:
    """Raises OSError or CalledProcessError without a compiler that works."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    shared = "-shared", "-fPIC", "-fvisibility=hidden", "-o", str(library)
    sources = map(str, sorted(FOLDER.glob("*.c")))
    subprocess.run([*compiler, *FLAGS, *flags, *shared, *sources], check=True)


if __name__ == "__main__":
    build(Path(sys.argv[1]) if sys.argv[1:] else library_path(), *sys.argv[2:])
