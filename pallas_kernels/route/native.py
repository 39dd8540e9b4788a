"""Routing on CPU: see `native.cc`."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.runtime import native


def route(logits: PartialSums, top_k: int, *, renormalize: bool) -> tuple[Array, Array]:
    results = [jax.ShapeDtypeStruct((logits.shape[0], top_k), dtype) for dtype in (jnp.int32, jnp.float32)]
    experts, weights = native.call(
        "route",
        results,
        logits.array,
        terms=logits.count,
        start=logits.start,
        width=logits.width,
        renormalize=renormalize,
    )
    return experts, weights
