"""The gated delta rule on CPU: see `native.cc`."""

import jax
from jax import Array

from pallas_kernels.batch import Drafts, RaggedBatch
from pallas_kernels.gated_delta.reference import GatedNorm
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.runtime.native.runs import call_recurrent


def gated_delta(
    qkv: Array,
    a: PartialSums,
    b: PartialSums,
    a_log: Array,
    dt_bias: Array,
    state: Array,
    batch: RaggedBatch,
    norm: GatedNorm | None,
    drafts: Drafts | None,
    homes: Array | None,
) -> tuple[Array, ...]:
    out = jax.ShapeDtypeStruct((len(qkv), state.shape[1], state.shape[3]), qkv.dtype)
    gate, weight, gate_start, eps = None, None, 0, 0.0
    if norm is not None:
        terms = PartialSums.of(norm.gate)
        gate, weight, gate_start, eps = terms.array, norm.weight, terms.start, float(norm.eps)
    arrays = state, qkv, a.array, b.array, a_log, dt_bias, gate, weight, homes
    return call_recurrent(
        "gated_delta", out, batch, drafts, *arrays, a_start=a.start, b_start=b.start, gate_start=gate_start, eps=eps
    )
