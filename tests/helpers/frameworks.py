"""Running a script beside TensorFlow, `datasets` and PyTorch, with no network."""

import json
import os
import subprocess
import textwrap

from faults import own_network
from support import peer

_OFFLINE = {"HF_HUB_OFFLINE": "1", "NO_GCE_CHECK": "true", "TF_CPP_MIN_LOG_LEVEL": "2"}
_PREAMBLE = """
import gc, hashlib, json, numpy as np
gc.set_threshold(200_000)  # Collecting is a quarter of the frameworks' imports.
result = {}
def digest(image):
    pixels = np.asarray(image)
    return [list(pixels.shape), hashlib.sha256(pixels.tobytes()).hexdigest()]
"""
_ENDING = "\nprint('\\n' + json.dumps(result)); gc.freeze()"


def in_frameworks(script, folder, python=None):
    """What the script, run in `folder`, leaves in its dict `result`."""
    places = {"HF_HOME": f"{folder}/.hf", "WIDS_CACHE": f"{folder}/.wids", "HOME": str(folder)}
    python, code = python or peer("frameworks") / "python", textwrap.dedent(script)
    with own_network() as inside:
        done = subprocess.run(
            [*inside, "env", "-C", folder, python, "-c", _PREAMBLE + code + _ENDING],
            env=os.environ | _OFFLINE | places,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])
