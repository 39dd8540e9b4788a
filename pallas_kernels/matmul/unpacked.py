"""A long prefill's product with a packed weight: unpacked once, then multiplied by the GPU's library.

The kernel would decode the weight again for each tile of tokens. Here each weight is its code times its stored scale in
float32, rounded once to the activations' type: what a checkpoint saved in that type would hold.
"""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.backend import Backend
from pallas_kernels.matmul import fp8_inputs, xla
from pallas_kernels.matmul.matrix import Layout, Matrix
from pallas_kernels.matmul.reference import ACTIVATIONS, Finish, dequantize, gated
from pallas_kernels.partial_sums import PartialSums

LEAST_TOKENS = 1024  # From about here, writing the weight out costs less than the faster product saves. Not timed.


def takes(layout: Layout | None, backend: Backend) -> bool:
    """FP8 activations need the codes as they are."""
    is_triton = backend.implementation("linear") == "triton"
    return is_triton and layout is not None and not fp8_inputs.applies(LEAST_TOKENS, layout, backend)


def linear(x: Array, matrix: Matrix, side: Matrix | None, side_x: Array, *, finish: Finish) -> list[PartialSums]:
    # The first barrier keeps XLA from unpacking every layer's weights ahead, and the second from doing so in each tile.
    x, matrix = lax.optimization_barrier((x, matrix))
    plain = Matrix(lax.optimization_barrier(dequantize(matrix).astype(x.dtype)))
    y = xla.matmul(x, plain, jnp.float32 if finish == "sums" else x.dtype)
    if finish in ACTIVATIONS:
        y = gated(y.astype(jnp.float32), finish).astype(x.dtype)
    return [PartialSums.of(y), *([PartialSums.of(xla.matmul(side_x, side))] if side else [])]
