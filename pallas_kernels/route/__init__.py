"""A router's choice of experts. Axes: T tokens, E experts, k of them per token."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from pallas_kernels.backend import Backend
from pallas_kernels.matmul import Finish, Matrix, is_small, linear
from pallas_kernels.matmul.check import LinearCall
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.route import native, reference
from pallas_kernels.route.check import RouteCall


def route(
    logits: Array | PartialSums,  # [T, E] float32
    top_k: int,
    scales: Array | None = None,  # [E] float32: each multiplies its expert's weight, last of all
    *,
    renormalize: bool,
    gain: float = 1.0,  # multiplies the logits
    backend: Backend,
) -> tuple[Array, Array]:  # experts [T, k] int32, weights [T, k] float32
    """A softmax over all experts, then the top k, largest first and the lowest index on ties.

    A row with a NaN gets NaN weights, and experts that are still in range and all different.
    """
    logits = PartialSums.of(logits)
    if (kernel := _described(logits, top_k, scales, renormalize, gain).record(backend)) == "native":
        logits = logits if gain == 1 else PartialSums.of(logits.total() * gain)
        experts, weights = native.route(logits, top_k, renormalize=renormalize)
        return experts, weights if scales is None else weights * scales[experts]
    if kernel == "xla":
        return reference.route(logits.total(), top_k, scales, renormalize=renormalize, gain=gain)
    from pallas_kernels.route import triton  # Triton is optional, so it is imported on first use.

    return triton.route(logits, top_k, scales, renormalize=renormalize, gain=gain, backend=backend)


def route_beside(
    x: Array,  # [T, I]
    matrix: Matrix,  # [O, I]
    logits: PartialSums,
    top_k: int,
    scales: Array | None = None,
    *,
    renormalize: bool,
    gain: float = 1.0,
    backend: Backend,
) -> tuple[Array, Array, PartialSums]:
    """`route`, and an unrelated dense product. Routing leaves most of a GPU idle, so the two share a launch."""
    finish: Finish = "sums" if is_small(len(x), x.dtype, backend) else "rounded"
    if x.shape != (logits.shape[0], *matrix.shape[1:]):
        raise ValueError(f"inputs of shape {x.shape} do not fit a weight {matrix.shape} and logits {logits.shape}")
    matrix.check(x)
    if backend.implementation("route") == backend.implementation("linear") == "triton":
        product = LinearCall(x.dtype, matrix.shape[0], x.shape[1], matrix.layout, "sums")
        call = dataclasses.replace(_described(logits, top_k, scales, renormalize, gain), beside=product)
        if call.record(backend) == "triton":
            from pallas_kernels.route import triton

            return triton.route_beside(
                x, matrix, logits, top_k, scales, finish=finish, renormalize=renormalize, gain=gain, backend=backend
            )
        backend = Backend("xla")  # It stands in while a step is recorded.
    chosen = route(logits, top_k, scales, renormalize=renormalize, gain=gain, backend=backend)
    return *chosen, linear(x, matrix, finish=finish, backend=backend)[0]


def _described(logits: PartialSums, top_k: int, scales: Array | None, renormalize: bool, gain: float) -> RouteCall:
    if logits.array.ndim != 2 or logits.dtype != jnp.float32:
        raise ValueError(f"router logits must be float32 [tokens, experts], not {logits.dtype} {logits.array.shape}")
    if not 1 <= top_k <= logits.shape[1]:
        raise ValueError(f"cannot choose {top_k} of {logits.shape[1]} experts")
    if scales is not None and scales.shape != logits.shape[1:]:
        raise ValueError(f"scales of shape {scales.shape} do not fit {logits.shape[1]} experts")
    return RouteCall(logits.dtype, logits.shape[1], top_k, renormalize, scales is not None, gain)
