"""The residual sum and its norm on CPU: see `native.cc`."""

from collections.abc import Sequence

import jax
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.norm.reference import Update, joined
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.runtime import native


def add_norm(
    x: Array,
    update: Update | None,
    weight: Array,
    update_weight: Array | None,
    scalar: Array | None,
    others: Sequence[Array],
    *,
    eps: float,
    offset: float,
    dtype: DTypeLike,
) -> tuple[Array, ...]:
    if update is not None:
        update = PartialSums.of(joined(update, eps, offset) if isinstance(update, tuple) else update)
    array, terms, start = (None, 0, 0) if update is None else (update.array, update.count, update.start)
    results = [jax.ShapeDtypeStruct(x.shape, dtype), *[x] * (update is not None)]
    normed, *summed = native.call(
        "add_norm",
        results,
        x,
        array,
        weight,
        update_weight,
        scalar,
        terms=terms,
        start=start,
        eps=float(eps),
        offset=float(offset),
    )
    x = summed[0] if summed else x
    more = (add_norm(x, None, each, None, None, (), eps=eps, offset=offset, dtype=dtype)[1] for each in others)
    return x, normed, *more
