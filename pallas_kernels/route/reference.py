"""Routing as plainly as it can be written: the truth for tests, and the `xla` path."""

import jax
from jax import Array


def route(
    logits: Array, top_k: int, scales: Array | None = None, *, renormalize: bool, gain: float = 1.0
) -> tuple[Array, Array]:
    weights, experts = jax.lax.top_k(jax.nn.softmax(logits * gain), top_k)
    weights = weights / weights.sum(1, keepdims=True) if renormalize else weights
    return experts, weights if scales is None else weights * scales[experts]
