"""Builds the JPEG kernel along with the package. Without a compiler, the package goes without."""

import runpy
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        kernel = runpy.run_path(str(Path(self.root, "convert/decode/kernel/build.py")))
        if not kernel["is_for_this_machine"]():
            return
        try:
            kernel["build"](library := kernel["library_path"]())
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The JPEG kernel is not built, so JPEGs are slower: {error}")
            return
        if version != "editable":
            for own in library, kernel["for_avx512"](library):
                build_data["artifacts"].append(f"/{own.relative_to(self.root)}")
            build_data.update(pure_python=False, tag="py3-none-linux_x86_64")
