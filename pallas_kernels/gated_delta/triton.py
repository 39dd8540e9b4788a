"""The gated delta rule in Triton: the launches. The kernels are in `triton_kernels.py`.

Sequences with few query tokens are bound by memory: one launch reads each state, takes the tokens in turn, norms their
outputs and writes it back. The others are cut into chunks for tensor cores: one launch solves all chunks in parallel,
and another carries each state through its chunks in order.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from triton import cdiv

from pallas_kernels.backend import Backend
from pallas_kernels.batch import DECODE_TOKENS, Drafts, RaggedBatch
from pallas_kernels.gated_delta.reference import GatedNorm
from pallas_kernels.gated_delta.tiles import MAX_KEY_DIM, tile_sizes
from pallas_kernels.gated_delta.triton_kernels import delta_decode_kernel, delta_scan_kernel, delta_solve_kernel
from pallas_kernels.paged_attention.plan import list_spans
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.runtime.launch import launch, next_power_of_two

MIN_COLUMNS = 16  # the narrowest operand of `tl.dot`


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
    *,
    backend: Backend,
) -> tuple[Array, ...]:
    (tokens, width), (_, heads, key_dim, value_dim) = qkv.shape, state.shape
    size = tile_sizes(backend, qkv.dtype.itemsize)
    if key_dim > MAX_KEY_DIM:
        raise ValueError(f"the Triton gated delta kernels take key sizes up to {MAX_KEY_DIM}, not {key_dim}")
    gate = PartialSums.of(qkv if norm is None else norm.gate)  # unread without a norm
    if max(qkv.size, gate.array.size, tokens * heads * 2 * size.chunk) >= 2**31:
        raise ValueError(f"qkv of shape {qkv.shape} is too large for 32-bit offsets: use fewer tokens in a step")
    shape: dict[str, Any] = {
        "WIDTH": width,
        "KEY_HEADS": (width - heads * value_dim) // (2 * key_dim),
        "HEADS": heads,
        "KEY_DIM": key_dim,
        "PADDED_KEY_DIM": max(next_power_of_two(key_dim), 16),
    }
    gates: dict[str, Any] = {"A_STRIDE": a.array.shape[1], "A_START": a.start}
    gates |= {"B_STRIDE": b.array.shape[1], "B_START": b.start}

    has_homes, homes = homes is not None, batch.table_rows if homes is None else homes  # or unread
    pools = [jax.new_ref(pool) for pool in ([state] if drafts is None else [state, drafts.held])]
    # Sequences take turns on a few lanes. That still fills the card, and few programs are spare in a small batch.
    starts, sequences, lanes = batch.query_starts, len(batch.kv_lengths), backend.multiprocessors // 4
    (out,) = launch(
        delta_decode_kernel,
        *(qkv, a.array, b.array, a_log, dt_bias, starts, batch.kv_lengths, batch.table_rows, homes, pools[0]),
        *(gate.array, a_log if norm is None else norm.weight),
        *((starts, starts, a_log) if drafts is None else (drafts.counts, drafts.accepted, pools[1])),  # or unread
        out_types=(jax.ShapeDtypeStruct((tokens, heads, value_dim), qkv.dtype),),
        grid=(heads, min(sequences, lanes)),
        warps=size.decode_warps,
        backend=backend,
        SEQUENCES=max(sequences, lanes),  # Fewer than the lanes need no bound, so they share a build.
        LANES=lanes,
        VALUE_DIM=value_dim,
        COLUMNS=next_power_of_two(value_dim),
        DRAFTS=0 if drafts is None else drafts.held.shape[1],
        NORMS=norm is not None,
        HAS_HOMES=has_homes,
        EPS=0.0 if norm is None else float(norm.eps),
        GATE_STRIDE=gate.array.shape[1],
        GATE_START=gate.start,
        **gates,
        **shape,
    )
    if not batch.has_prefills(tokens):
        return out, *map(jax.freeze, pools)

    def spans(rows: int) -> tuple[Array, Array]:
        table, count = list_spans(batch, tokens, DECODE_TOKENS + 1, tokens, rows)
        return table, count[None]

    chunks, count = spans(size.chunk)
    mixes, scales = launch(
        delta_solve_kernel,
        *(qkv, a.array, b.array, a_log, dt_bias, chunks, count),
        out_types=(
            jax.ShapeDtypeStruct((tokens, heads, 2, size.chunk), qkv.dtype),
            jax.ShapeDtypeStruct((tokens, heads, 4), jnp.float32),
        ),
        grid=(heads, len(chunks)),
        warps=size.solve_warps,
        backend=backend,
        CHUNK=size.chunk,
        LEVELS=(size.chunk - 1).bit_length(),
        **gates,
        **shape,
    )
    prefills, count = spans(tokens)
    columns = min(size.scan_columns, max(next_power_of_two(value_dim), MIN_COLUMNS))
    if 2 * heads * cdiv(value_dim, columns) <= backend.multiprocessors and not backend.interpreted:
        columns = MIN_COLUMNS  # One prompt would leave half the card idle.
    out_ref = jax.new_ref(out)
    launch(
        delta_scan_kernel,
        *(qkv, mixes, scales, prefills, count, homes, pools[0], out_ref),
        grid=(cdiv(value_dim, columns), heads, lanes := min(len(prefills), backend.multiprocessors // 8)),
        warps=size.scan_warps,
        stages=size.scan_stages,
        backend=backend,
        VALUE_DIM=value_dim,
        COLUMNS=columns,
        LANES=lanes,
        CHUNK=size.chunk,
        STAGES=size.scan_stages,
        HAS_HOMES=has_homes,
        **shape,
    )
    out = jax.freeze(out_ref)
    if norm is not None:  # No program of the scan has a whole head.
        token = jnp.arange(tokens)[:, None]
        is_prefill = ((token >= starts[:-1]) & (token < starts[1:]) & (jnp.diff(starts) > DECODE_TOKENS)).any(1)
        out = jnp.where(is_prefill[:, None, None], norm(out).astype(out.dtype), out)
    return out, *map(jax.freeze, pools)
