"""The native kernels' AMX build on any CPU with AVX2: the headers in this folder are found before the product's."""

import hashlib
from pathlib import Path

from pallas_kernels.runtime.native.build import INSTRUCTION_SETS, Instructions

HERE = Path(__file__).parent


class _Emulated(Instructions):
    @property
    def flags(self):
        # A build is named by its flags and the product's files, so this one tells it of a change here.
        digest = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(HERE.rglob("*.h"))))).hexdigest()
        return [*super().flags, f"-I{HERE}", f"-DHEADERS={digest}", "-Wno-psabi", "-O1"]


_SETS = {each.name: each for each in INSTRUCTION_SETS}
EMULATED_AMX = _Emulated(*_SETS["amx"]._replace(name="emulated", features=_SETS["avx2"].features))
