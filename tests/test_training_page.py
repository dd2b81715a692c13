"""docs/training.md, run as it stands."""

import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from frameworks import in_frameworks
from support import TOP, needs_module, peer


def test_from_photos_to_a_training_step_in_each_framework(tmp_path):
    needs_module("pyarrow", "pip install pyarrow")
    peer("frameworks")
    page = (TOP / "docs/training.md").read_text()
    shell, python = (re.findall(rf"(?s)```{kind}\n(.*?)```", page) for kind in ("sh", "python"))
    shutil.copytree(TOP / "pipelines/example/images", tmp_path / "photos")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(["sh", "-ec", *shell], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
    script = f"import sys; sys.path.insert(0, {str(TOP)!r})\n{''.join(python)}result = losses"
    losses = in_frameworks(script, tmp_path)
    assert len(losses) >= 4
    assert all(0 < loss < math.inf for loss in losses)
