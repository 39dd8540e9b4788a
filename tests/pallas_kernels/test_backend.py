import subprocess
import sys
from pathlib import Path

import pytest

from pallas_kernels.backend import OPERATIONS, Backend

WITHOUT_TRITON = """
import sys
sys.modules["triton"] = sys.modules["jax_triton"] = None  # Importing them now raises ImportError.
import pallas_kernels.kv_write, pallas_kernels.paged_attention
from pallas_kernels.backend import Backend
for name in ("xla", "triton", "interpret", "mosaic", "interpret-mosaic"):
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


def test_one_operation_is_demoted_in_turn():
    backend, seen = Backend("interpret-mosaic"), []
    while backend:
        seen.append(backend.implementation("attention"))
        others = {
            backend.implementation(operation) for operation in OPERATIONS if operation not in ("attention", "moe")
        }
        assert (backend.implementation("moe"), others, backend.interpreted) == ("mosaic", {"triton"}, True)
        backend = backend.demoting("attention")
    assert seen == ["mosaic", "triton", "xla"]


@pytest.mark.parametrize(("capability", "row"), [(89, 89), (87, 120), (121, 120), (110, 100)])
def test_a_gpu_with_no_tiles_of_its_own_takes_some_that_are_safe_on_it(capability, row):
    assert Backend("triton", capability).row_of({each: each for each in (80, 89, 100, 120)}) == row


def test_the_order_of_replacements_does_not_change_the_jit_key():
    backend = Backend("triton")
    one = backend.replacing("moe", "xla").replacing("attention", "mosaic")
    assert len({one, backend.replacing("attention", "mosaic").replacing("moe", "xla"), backend}) == 2


@pytest.mark.parametrize(("operation", "message"), [("route", "route has no 'mosaic'"), ("softmax", "'softmax'")])
def test_a_kernel_that_does_not_exist_is_named(operation, message):
    with pytest.raises(ValueError, match=message):
        Backend("triton").replacing(operation, "mosaic")
