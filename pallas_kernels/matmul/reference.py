"""The products as plainly as they can be written: the truth for tests."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.matmul.matrix import Matrix

Activation = Literal["silu", "gelu_tanh"]
Finish = Literal["sums", "rounded"] | Activation
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


class Added(NamedTuple):
    """What an adapter adds to each pair's two products."""

    gate_up: Array  # [P, 2F]
    # Linear, from hidden values [P, F] to [P, D]. Rows of pairs that no expert here serves may hold anything.
    down: Callable[[Array], Array]


def dequantize(matrix: Matrix) -> Array:
    """[O, I] in float32."""
    (outputs, inputs), layout, codes = matrix.shape, matrix.layout, matrix.values
    if layout is None or matrix.scales is None:
        return codes.astype(jnp.float32)

    def spread(blocks: Array) -> Array:
        return blocks.repeat(layout.block[0], 0).repeat(layout.block[1] or inputs, 1)[:outputs, :inputs]

    def number(array: Array) -> Array:
        return (array.view(jnp.float8_e4m3fn) if array.dtype == jnp.uint8 else array).astype(jnp.float32)

    if layout.bits == 4:
        codes = jnp.hstack([codes & 15, codes >> 4])[:, :inputs]
    if layout.code == "e4m3":
        values = number(codes)
    elif layout.code == "e2m1":
        values = jnp.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * jnp.where(codes & 8, -1, 1)
    else:
        values = codes.astype(jnp.float32) - (layout.middle if matrix.zeros is None else spread(matrix.zeros))
    values *= spread(number(matrix.scales))
    if matrix.factors is not None:
        values *= matrix.factors
    if matrix.order is not None:
        values = jnp.take_along_axis(values, matrix.order.argsort().repeat(outputs // layout.orders, 0), 1)
    return values


def matmul(x: Array, matrix: Matrix) -> Array:
    return jnp.einsum("ti,oi->to", x.astype(jnp.float32), dequantize(matrix), precision="highest")


def gated(y: Array, activation: str) -> Array:
    gate, up = jnp.split(y, 2, axis=1)
    return ACTIVATIONS[activation](gate) * up


def linear(
    x: Array,
    matrix: Matrix,
    side: Matrix | None = None,
    side_x: Array | None = None,
    *,
    finish: Finish,
    product: Callable[..., Array] = matmul,
) -> list[Array]:
    y = gated(product(x, matrix), finish) if finish in ACTIVATIONS else product(x, matrix)
    beside = [] if side is None else [product(x if side_x is None else side_x, side)]
    return [y if finish == "sums" else y.astype(x.dtype), *beside]
