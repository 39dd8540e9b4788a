"""The FP8 linear layer as plainly as it can be written: the truth for tests."""

import jax.numpy as jnp
from jax import Array


def dequantize(weight: Array, scales: Array, block: tuple[int, int]) -> Array:
    """Codes [O, I] to their float32 values."""
    outputs, inputs = weight.shape
    each = scales.repeat(block[0], axis=0).repeat(block[1], axis=1)[:outputs, :inputs]
    return weight.view(jnp.float8_e4m3fn).astype(jnp.float32) * each


def fp8_linear(x: Array, weight: Array, scales: Array, *, block: tuple[int, int]) -> Array:
    values = dequantize(weight, scales, block)
    return jnp.einsum("ti,oi->to", x.astype(jnp.float32), values, precision="highest").astype(x.dtype)
