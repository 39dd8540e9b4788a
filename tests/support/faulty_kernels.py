"""A Triton kernel that can be told to misbehave. Import it only where Triton is installed."""

import triton
import triton.language as tl


@triton.jit
def double_kernel(x, out, FAULT: tl.constexpr):  # noqa: N803
    """Doubles 16 numbers, unless FAULT is 1 (overrun), 2 (writes its input), 3 (masked load) or 4 (masked store)."""
    index = tl.arange(0, 16)
    value = tl.load(x + index + (FAULT == 1), mask=(index < 8) | (FAULT != 3))
    if FAULT == 2:
        tl.store(x + index, value)
    tl.store(out + index, value + value, mask=(index < 8) | (FAULT != 4))
