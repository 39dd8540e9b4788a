"""Low-rank products, in which each row takes the two factors of its own group: an adapter, or one of its experts.

Axes: M rows, K inputs, N outputs, G groups, R the rank. The outputs are P parts side by side, as in a merged q, k and
v, and each part has an A of its own.
"""

from jax import Array

from pallas_kernels.backend import Backend
from pallas_kernels.lora import xla
from pallas_kernels.lora.check import LoraCall

NO_GROUP = -1
MOST_PARTS = 3


def low_rank(
    x: Array,  # [M / repeats, K]: row m reads x[m // repeats]
    a: Array,  # [G, P * R, K]
    b: Array,  # [G, R, N]: B transposed
    groups: Array,  # [M] int32, in any order
    *,
    widths: tuple[int, ...],  # of the parts
    backend: Backend,
) -> Array:  # [M, N]
    """`B A x` for each row, rounded to the type of `x` after each product. With NO_GROUP, zeros, whatever `x` holds."""
    count, rank, outputs = b.shape
    if not 1 <= len(widths) <= MOST_PARTS or sum(widths) != outputs:
        raise ValueError(f"{outputs} outputs are not up to {MOST_PARTS} parts of the widths {widths}")
    if a.shape != (count, len(widths) * rank, x.shape[1]) or len(groups) % len(x):
        raise ValueError(f"inputs {x.shape}, A {a.shape}, B {b.shape} and groups {groups.shape} do not fit")
    if not x.dtype == a.dtype == b.dtype:
        raise ValueError(f"inputs are {x.dtype}, but A is {a.dtype} and B is {b.dtype}")
    if LoraCall(x.dtype, x.shape[1], widths, rank, count, len(groups) // len(x)).record(backend) == "xla":
        return xla.low_rank(x, a, b, groups, widths=widths)
    from pallas_kernels.lora import triton  # Triton is optional, so it is imported on first use.

    return triton.low_rank(x, a, b, groups, widths=widths, backend=backend)
