"""Adds a block's result to the residual stream, and normalises the stream for the next block."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.backend import Backend
from pallas_kernels.norm import native, reference
from pallas_kernels.norm.check import NormCall
from pallas_kernels.norm.reference import Branch, Update, branches_of
from pallas_kernels.partial_sums import PartialSums

__all__ = ["Branch", "Update", "add_norm"]


def add_norm(
    x: Array,  # [T, D] float32
    update: Update | None,  # [T, D], or up to two branches to sum
    weight: Array,  # [D] float32
    update_weight: Array | None = None,  # [D] float32: of a norm that the update goes through first
    scalar: Array | None = None,  # [1] float32: multiplies the sum
    others: Sequence[Array] = (),  # [D] float32 each: of up to two more norms of the same stream
    *,
    eps: float,
    offset: float = 0.0,  # added to every weight
    dtype: DTypeLike,
    backend: Backend,
) -> tuple[Array, ...]:
    """`x + update` in float32, and its RMS norm in `dtype` for `weight` and for each of `others`."""
    branches = branches_of(update)
    if x.ndim != 2 or x.dtype != jnp.float32:
        raise ValueError(f"the stream must be float32 [tokens, width], not {x.dtype} {x.shape}")
    if not branches and (update_weight is not None or scalar is not None):
        raise ValueError("there is a weight for the update's norm or for the sum, but no update")
    if len(branches) > 2 or len(others) > 2:
        raise ValueError(f"two branches and two other norms are the most, not {len(branches)} and {len(others)}")
    shapes: list[tuple[Array | PartialSums | None, tuple[int, ...]]] = [(scalar, (1,))]
    shapes += [(each, x.shape[1:]) for each in (weight, update_weight, *others)]
    for branch in branches:
        shapes += [(branch.terms, x.shape), (branch.weight, x.shape[1:]), (branch.gate, (len(x), 1))]
    for array, shape in shapes:
        if array is not None and array.shape != shape:
            raise ValueError(f"an array of shape {array.shape} does not fit a stream of shape {x.shape}")
    call = NormCall(
        jnp.dtype(dtype),
        x.shape[1],
        eps,
        offset,
        adds=bool(branches),
        norms_update=update_weight is not None,
        scales=scalar is not None,
        others=len(others),
        branches=tuple(branch.steps for branch in update) if isinstance(update, tuple) else (),
    )
    arrays = weight, update_weight, scalar, tuple(others)
    if (kernel := call.record(backend)) == "native":
        return native.add_norm(x, update, *arrays, eps=eps, offset=offset, dtype=dtype)
    if kernel == "xla":
        return reference.add_norm(x, update, *arrays, eps=eps, offset=offset, dtype=dtype)
    from pallas_kernels.norm import triton  # Triton is optional, so it is imported on first use.

    return triton.add_norm(x, branches, *arrays, eps=eps, offset=offset, dtype=dtype, backend=backend)
