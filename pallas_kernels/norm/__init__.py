"""Adds a block's result to the residual stream, and normalises the stream for the next block."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.backend import Backend
from pallas_kernels.norm import native, reference
from pallas_kernels.norm.check import NormCall
from pallas_kernels.partial_sums import PartialSums

__all__ = ["add_norm"]


def add_norm(
    x: Array,  # [T, D] float32
    update: Array | PartialSums | None,  # [T, D]
    weight: Array,  # [D] float32
    update_weight: Array | None = None,  # [D] float32: of a norm that the update goes through first
    *,
    eps: float,
    offset: float = 0.0,  # added to both weights
    dtype: DTypeLike,
    backend: Backend,
) -> tuple[Array, Array]:
    """`x + update` in float32, and the RMS norm of that in `dtype`."""
    if x.ndim != 2 or x.dtype != jnp.float32:
        raise ValueError(f"the stream must be float32 [tokens, width], not {x.dtype} {x.shape}")
    if update is None and update_weight is not None:
        raise ValueError("there is a weight for the update's norm, but no update")
    for array, shape in ((update, x.shape), (weight, x.shape[1:]), (update_weight, x.shape[1:])):
        if array is not None and array.shape != shape:
            raise ValueError(f"an array of shape {array.shape} does not fit a stream of shape {x.shape}")
    terms = None if update is None else PartialSums.of(update)
    call = NormCall(jnp.dtype(dtype), x.shape[1], eps, offset, update is not None, update_weight is not None)
    if (kernel := call.record(backend)) == "native":
        return native.add_norm(x, terms, weight, update_weight, eps=eps, offset=offset, dtype=dtype)
    if kernel == "xla":
        total = None if terms is None else terms.total()
        return reference.add_norm(x, total, weight, update_weight, eps=eps, offset=offset, dtype=dtype)
    from pallas_kernels.norm import triton  # Triton is optional, so it is imported on first use.

    return triton.add_norm(x, terms, weight, update_weight, eps=eps, offset=offset, dtype=dtype, backend=backend)
