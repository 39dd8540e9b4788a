"""The gated delta rule, for prefills and decodes mixed in one flat batch.

Axes: Hk key heads of size K, Hv value heads of size V, R state slots. With q and k of unit length and q scaled by
`K**-0.5`, each token does this to each value head's state S [K, V]:

    S *= exp(-exp(a_log) * softplus(a + dt_bias));  S += outer(k, sigmoid(b) * (v - k @ S));  out = q @ S
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from pallas_kernels.backend import Backend
from pallas_kernels.batch import Drafts, RaggedBatch
from pallas_kernels.gated_delta import native, xla
from pallas_kernels.gated_delta.check import DeltaCall
from pallas_kernels.gated_delta.reference import GatedNorm
from pallas_kernels.partial_sums import PartialSums


def gated_delta(
    qkv: Array,  # [T, 2 * Hk * K + Hv * V]: all q, all k, then all v; value head h uses key head h // (Hv // Hk)
    a: Array | PartialSums,  # [T, Hv] float32
    b: Array | PartialSums,  # [T, Hv] float32
    a_log: Array,  # [Hv] float32
    dt_bias: Array,  # [Hv] float32
    state: Array,  # [R, Hv, K, V] float32
    batch: RaggedBatch,
    *,
    backend: Backend,
    norm: GatedNorm | None = None,  # for the outputs
    drafts: Drafts | None = None,  # It holds their unit keys, updates and decays, [R, most drafts, Hv, K + V + 1].
    homes: Array | None = None,  # [R] int32: each slot's entry of `state`, which may then have any count of them
) -> tuple[Array, ...]:  # [T, Hv, V] in qkv's dtype, the state, and with drafts what is now held
    """Sequence s continues from slot `table_rows[s]`, or from zeros if this step holds all of its tokens.

    Slots are updated in place when the caller's jit donates them. Padding sequences touch no slot, and the rows of
    padding tokens are unspecified.
    """
    _check(qkv, a, b, a_log, dt_bias, state)
    a, b = PartialSums.of(a).summed(), PartialSums.of(b).summed()
    _, heads, key_size, value_size = state.shape
    if norm is not None:
        norm.check(len(qkv), heads, value_size)
        norm = dataclasses.replace(norm, gate=PartialSums.of(norm.gate).summed())
    if drafts is not None:
        drafts.check(batch, (heads, key_size + value_size + 1))
    most_drafts, eps = 0 if drafts is None else drafts.held.shape[1], None if norm is None else norm.eps
    call = DeltaCall(qkv.dtype, qkv.shape[1], heads, key_size, value_size, most_drafts, eps, homes is not None)
    if (kernel := call.record(backend)) == "native":
        return native.gated_delta(qkv, a, b, a_log, dt_bias, state, batch, norm, drafts, homes)
    if kernel == "xla":
        return xla.gated_delta(qkv, a.total(), b.total(), a_log, dt_bias, state, batch, norm, drafts, homes)
    from pallas_kernels.gated_delta import triton  # Triton is optional, so it is imported on first use.

    return triton.gated_delta(qkv, a, b, a_log, dt_bias, state, batch, norm, drafts, homes, backend=backend)


def _check(
    qkv: Array, a: Array | PartialSums, b: Array | PartialSums, a_log: Array, dt_bias: Array, state: Array
) -> None:
    (tokens, width), (_, heads, key_dim, value_dim) = qkv.shape, state.shape
    key_heads, rest = divmod(width - heads * value_dim, 2 * key_dim)
    if rest or key_heads < 1 or heads % key_heads:
        raise ValueError(f"qkv of shape {qkv.shape} does not fit a state of shape {state.shape}")
    for name, array, shape in (
        ("a", a, (tokens, heads)),
        ("b", b, (tokens, heads)),
        ("a_log", a_log, (heads,)),
        ("dt_bias", dt_bias, (heads,)),
        ("the state", state, state.shape),
    ):
        if array.shape != shape or array.dtype != jnp.float32:
            raise ValueError(f"{name} must be float32 of shape {shape}, not {array.dtype} of shape {array.shape}")
