"""The generations of GPU that the kernels are compiled for, as test parameters, and what holds for every kernel."""

import pytest

from devtools.cards import shared_memory
from devtools.no_device import CARDS

TARGETS = sorted(CARDS)
_NEAR_ANOTHER = 86, 89, 103  # CI takes one case of each kernel for these, and `scripts/full-check` the rest.


def marks_for(capability):
    return [pytest.mark.heavy] * (capability in _NEAR_ANOTHER)


every_target = pytest.mark.parametrize("capability", [pytest.param(each, marks=marks_for(each)) for each in TARGETS])


def in_ci_only_on(*chosen):
    """For a variant whose faults would show on any card, or first on these."""
    marks = {each: [pytest.mark.heavy] * (each not in chosen) for each in TARGETS}
    return pytest.mark.parametrize("capability", [pytest.param(each, marks=marks[each]) for each in TARGETS])


def wide_tile_instruction(capability):
    """What a product of 64 rows or more compiles to."""
    return {90: "wgmma.mma_async", 100: "tcgen05.mma", 103: "tcgen05.mma"}.get(capability, "mma.sync")


def assert_suits(kernel, capability):
    assert f".target sm_{capability}" in kernel.ptx
    assert kernel.shared_bytes <= shared_memory(capability), kernel
    assert "tf32" not in kernel.ptx
    assert not kernel.races_in_tensor_memory, f"{kernel} races in tensor memory"
