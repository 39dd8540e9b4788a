"""A router's choice of experts. Axes: T tokens, E experts, k of them per token."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.backend import Backend
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.route import native, reference
from pallas_kernels.route.check import RouteCall

__all__ = ["route"]


def route(
    logits: Array | PartialSums,  # [T, E] float32
    top_k: int,
    *,
    renormalize: bool,
    backend: Backend,
) -> tuple[Array, Array]:  # experts [T, k] int32, weights [T, k] float32
    """A softmax over all experts, then the top k, largest first and the lowest index on ties.

    A row with a NaN gets NaN weights, and experts that are still in range and all different.
    """
    if len(logits.shape) != 2 or logits.dtype != jnp.float32:
        raise ValueError(f"router logits must be float32 [tokens, experts], not {logits.dtype} {logits.shape}")
    if not 1 <= top_k <= logits.shape[1]:
        raise ValueError(f"cannot choose {top_k} of {logits.shape[1]} experts")
    if (kernel := RouteCall(logits.dtype, logits.shape[1], top_k, renormalize).record(backend)) == "native":
        return native.route(PartialSums.of(logits), top_k, renormalize=renormalize)
    if kernel == "xla":
        return reference.route(PartialSums.of(logits).total(), top_k, renormalize=renormalize)
    from pallas_kernels.route import triton  # Triton is optional, so it is imported on first use.

    return triton.route(PartialSums.of(logits), top_k, renormalize=renormalize, backend=backend)
