"""Puts the native kernels into a wheel, built for each instruction set of this kind of machine."""

import platform
import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NATIVE = "pallas_kernels/runtime/native"


class NativeKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        if version == "editable":  # A checkout builds them on first use, and again when their source changes.
            return
        build = runpy.run_path(str(Path(self.root, NATIVE, "build.py")))  # Its package would import JAX.
        for instructions in build["INSTRUCTION_SETS"]:
            if platform.machine() not in instructions.machines:
                continue
            try:
                library = build["Build"](instructions).into(Path(self._folder.name))
            except build["UnavailableError"] as error:
                self.app.display_warning(f"The native kernels for {instructions.name} are left out: {error}")
                continue
            build_data["force_include"][str(library)] = f"{NATIVE}/prebuilt/{library.name}"
            system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{system}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
