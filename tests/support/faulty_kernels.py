"""Triton kernels that misbehave or meet edge cases. Import this only where Triton is installed."""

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


@triton.jit
def integer_kernel(x, out, SCALAR: tl.constexpr):  # noqa: N803
    """Rows of `x * 65536` (widened only afterwards), `x // 4` and `x % 4`, for four numbers."""
    index = tl.program_id(0) if SCALAR else tl.arange(0, 4)
    value = tl.load(x + index)
    tl.store(out + index, ((value * 65536).to(tl.int64) >> 16).to(tl.int32))
    tl.store(out + 4 + index, value // 4)
    tl.store(out + 8 + index, value % 4)


@triton.jit
def rounding_kernel(x, out):
    """Rows of four float32 numbers, rounded to bfloat16, float16 and FP8."""
    index = tl.arange(0, 4)
    value = tl.load(x + index)
    tl.store(out + index, value.to(tl.bfloat16))
    tl.store(out + 4 + index, value.to(tl.float16))
    tl.store(out + 8 + index, value.to(tl.float8e4nv).to(tl.float32))


@triton.jit
def refused_kernel(x, out, USES: tl.constexpr):  # noqa: N803
    """Uses an atomic (0), a reduction of pairs (1), rounding towards zero (2) or a reversed scan (3)."""
    index = tl.arange(0, 4)
    value = tl.load(x + index)
    if USES == 0:
        tl.atomic_add(out + index, value)
    elif USES == 1:
        tl.store(out, tl.argmax(value, 0))
    elif USES == 2:
        tl.store(out + index, value.to(tl.float16, fp_downcast_rounding="rtz"))
    else:
        tl.store(out + index, tl.cumsum(value, 0, reverse=True))
