"""Routing and the mixture as plainly as they can be written: the truth for tests. Routing is also the `xla` path."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.fp8_linear.reference import dequantize
from pallas_kernels.moe.experts import Activation, Experts

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


def route(logits: Array, top_k: int, *, renormalize: bool) -> tuple[Array, Array]:
    weights, experts = jax.lax.top_k(jax.nn.softmax(logits), top_k)
    return experts, weights / weights.sum(1, keepdims=True) if renormalize else weights


def fused_moe(
    x: Array,
    experts: Array,
    weights: Array,
    gate_up: Experts,
    down: Experts,
    *,
    activation: Activation,
    block: tuple[int, int] | None,
    partial: bool = False,
) -> Array:
    """Every expert runs on every token, in float32, and each token keeps the results that it chose."""
    del partial  # A choice of E matches no expert.

    def project(inputs: Array, projection: Experts, expert: Array) -> Array:
        matrix = projection.weight[expert]
        if projection.scales is not None and block is not None:
            matrix = dequantize(matrix, projection.scales[expert], block)
        return jnp.einsum("ti,oi->to", inputs.astype(jnp.float32), matrix.astype(jnp.float32), precision="highest")

    def add(expert: Array, out: Array) -> Array:
        gate, up = jnp.split(project(x, gate_up, expert), 2, axis=1)
        result = project(ACTIVATIONS[activation](gate) * up, down, expert)
        chosen = experts == expert
        weight = jnp.where(chosen, weights, 0).sum(1, keepdims=True)
        return out + jnp.where(chosen.any(1, keepdims=True), weight * result, 0)

    return jax.lax.fori_loop(0, len(down.weight), add, jnp.zeros(x.shape, jnp.float32))
