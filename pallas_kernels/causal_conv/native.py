"""The causal convolution on CPU: see `native.cc`."""

import jax
from jax import Array

from pallas_kernels.batch import Drafts, RaggedBatch
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.runtime.native.runs import call_recurrent


def causal_conv(
    x: PartialSums, weight: Array, state: Array, batch: RaggedBatch, drafts: Drafts | None
) -> tuple[Array, ...]:
    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return call_recurrent("causal_conv", out, batch, drafts, state, x.array, weight, terms=x.count, start=x.start)
