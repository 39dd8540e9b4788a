"""The program behind `scripts/gpu-check`."""

import sys
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# `tests` is a namespace package, so any stray `tests` that a wheel left in site-packages would win over it.
if "tests" not in sys.modules:
    sys.modules["tests"] = types.ModuleType("tests")
    sys.modules["tests"].__path__ = [str(ROOT / "tests")]
