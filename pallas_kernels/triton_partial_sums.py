"""How a Triton kernel reads `PartialSums`."""

import triton
import triton.language as tl


@triton.jit
def load_sum(
    first,  # the first term's pointer, plus START
    token: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    TERMS: tl.constexpr,
    tokens,  # a constant, or a scalar
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """The matrix's values in float32, with zeros for what is masked."""
    at = first + token.to(tl.int64) * STRIDE + column
    total = tl.load(at, mask=mask, other=0.0).to(tl.float32)
    for term in tl.static_range(1, TERMS):
        total += tl.load(at + term * tokens * STRIDE, mask=mask, other=0.0).to(tl.float32)
    return total
