import subprocess
import sys
from pathlib import Path

import pytest

from pallas_kernels.backend import Backend

WITHOUT_TRITON = """
import sys
sys.modules["triton"] = sys.modules["jax_triton"] = None  # Importing them now raises ImportError.
import pallas_kernels.kv_write, pallas_kernels.paged_attention
from pallas_kernels.backend import Backend
for name in ("xla", "triton", "interpret"):
    try:
        Backend(name).prepare()
        print(name)
    except ImportError:
        pass
"""


def test_only_the_triton_backends_need_triton():
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_TRITON], cwd=Path(__file__).parents[2], text=True)
    assert output.split() == ["xla"]


def test_an_unknown_backend_is_named():
    with pytest.raises(ValueError, match="'tritn'"):
        Backend("tritn")
