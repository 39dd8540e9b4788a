"""The residual sum and its norm on CPU: see `native.cc`."""

import jax
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.runtime import native


def add_norm(
    x: Array,
    update: PartialSums | None,
    weight: Array,
    update_weight: Array | None,
    *,
    eps: float,
    offset: float,
    dtype: DTypeLike,
) -> tuple[Array, Array]:
    array, terms, start = (None, 0, 0) if update is None else (update.array, update.count, update.start)
    results = [jax.ShapeDtypeStruct(x.shape, dtype), *[x] * (update is not None)]
    normed, *summed = native.call(
        "add_norm",
        results,
        x,
        array,
        weight,
        update_weight,
        terms=terms,
        start=start,
        eps=float(eps),
        offset=float(offset),
    )
    return summed[0] if summed else x, normed
