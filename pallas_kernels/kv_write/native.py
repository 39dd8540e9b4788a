"""The norms, the rotation and the cache write on CPU: see `native.cc`."""

import math

import jax
import numpy as np
from jax import Array

from pallas_kernels.kv_write.heads import Heads
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.pool import CacheScales, saturation, value_dtype
from pallas_kernels.runtime import native


def rotate_and_write(
    pool: Array,
    projected: PartialSums,
    cos: Array,
    sin: Array,
    slots: Array,
    q_weight: Array | None,
    k_weight: Array | None,
    scales: CacheScales | None,
    *,
    heads: Heads,
    dtype: np.dtype,
) -> tuple[Array, Array]:
    queries, pool = native.call(
        "rotate_and_write",
        [jax.ShapeDtypeStruct((len(slots), heads.queries, pool.shape[-1]), dtype), pool],
        *(pool, projected.array, cos, sin, slots, q_weight, k_weight),
        *([each.ravel() for each in scales] if scales else [None, None]),
        in_place={0: 1},
        terms=projected.count,
        start=projected.start,
        gated=heads.gated,
        projections=len(heads.projects),
        eps=float(heads.eps or 0),
        offset=float(heads.offset),
        norms_values=heads.value_eps is not None,
        value_eps=float(heads.value_eps or 0),
        limit=saturation(value_dtype(pool), dtype) or math.inf,
    )
    return queries, pool
