"""Running a script in real Turi Create, which lives in a Python of its own."""

import json
import os
import subprocess
import textwrap

from support import peer

_PREAMBLE = "import json, sys, numpy as np, turicreate as tc\nresult = {}\n"
_ENDING = "\nprint('\\n' + json.dumps(result))"


def in_turi(script, folder):
    """What the script, run in `folder`, leaves in its dict `result`."""
    done = subprocess.run(
        [peer("turi") / "python", "-c", _PREAMBLE + textwrap.dedent(script) + _ENDING],
        cwd=folder,
        env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])
