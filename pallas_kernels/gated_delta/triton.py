"""The gated delta rule in Triton: the launches. The kernels are in `triton_kernels.py`.

Sequences with few query tokens are bound by memory: one launch reads each state, takes the tokens in turn and writes it
back. The others are cut into chunks for tensor cores: one launch solves all chunks in parallel, and another carries
each state through its chunks in order.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.backend import Backend
from pallas_kernels.batch import DECODE_TOKENS, RaggedBatch
from pallas_kernels.gated_delta.tiles import MAX_KEY_DIM, tile_sizes
from pallas_kernels.gated_delta.triton_kernels import delta_decode_kernel, delta_scan_kernel, delta_solve_kernel
from pallas_kernels.paged_attention.plan import cdiv, list_spans
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.runtime.launch import launch, next_power_of_two

MIN_COLUMNS = 16  # the narrowest operand of `tl.dot`
TENTATIVE_MARK = 2**30  # Added to a tentative sequence's position, of which kernels only ask whether it is 0.


def gated_delta(
    qkv: Array,
    a: PartialSums,
    b: PartialSums,
    a_log: Array,
    dt_bias: Array,
    state: Array,
    batch: RaggedBatch,
    tentative: Array | None,
    *,
    backend: Backend,
) -> tuple[Array, Array]:
    (tokens, width), (_, heads, key_dim, value_dim) = qkv.shape, state.shape
    size = tile_sizes(backend, qkv.dtype.itemsize)
    if key_dim > MAX_KEY_DIM:
        raise ValueError(f"the Triton gated delta kernels take key sizes up to {MAX_KEY_DIM}, not {key_dim}")
    if tokens * max(width, heads * 2 * size.chunk) >= 2**31:
        raise ValueError(f"qkv of shape {qkv.shape} is too large for 32-bit offsets: use fewer tokens in a step")
    if tentative is not None:
        batch = batch._replace(kv_lengths=batch.kv_lengths + tentative * TENTATIVE_MARK)
    shape: dict[str, Any] = {
        "WIDTH": width,
        "KEY_HEADS": (width - heads * value_dim) // (2 * key_dim),
        "HEADS": heads,
        "KEY_DIM": key_dim,
        "PADDED_KEY_DIM": max(next_power_of_two(key_dim), 16),
    }
    gates: dict[str, Any] = {"A_STRIDE": a.array.shape[1], "A_START": a.start}
    gates |= {"B_STRIDE": b.array.shape[1], "B_START": b.start}

    def spans(shortest: int, longest: int, rows: int) -> tuple[Array, Array]:
        table, count = list_spans(batch, tokens, shortest, longest, rows)
        return table, count[None]

    def over_states(columns: int, lanes: int, sequences: int) -> dict[str, Any]:
        """A grid of (block of columns, head, lane), with narrower blocks if `sequences` leave half the card idle."""
        columns = min(columns, max(next_power_of_two(value_dim), MIN_COLUMNS))
        idle = 2 * sequences * heads * cdiv(value_dim, columns) <= backend.multiprocessors
        if idle and not backend.interpreted:
            columns = MIN_COLUMNS
        grid = cdiv(value_dim, columns), heads, lanes
        return {"grid": grid, "backend": backend, "VALUE_DIM": value_dim, "COLUMNS": columns, "LANES": lanes, **shape}

    # Sequences take turns on a few lanes. That is still thousands of programs, and few are spare in a small batch.
    state_ref = jax.new_ref(state)
    decodes, count = spans(1, DECODE_TOKENS, DECODE_TOKENS)
    (out,) = launch(
        delta_decode_kernel,
        *(qkv, a.array, b.array, a_log, dt_bias, decodes, count, state_ref),
        out_types=(jax.ShapeDtypeStruct((tokens, heads, value_dim), qkv.dtype),),
        warps=size.decode_warps,
        TENTATIVE_MARK=0 if tentative is None else TENTATIVE_MARK,
        **gates,
        **over_states(size.decode_columns, min(len(decodes), backend.multiprocessors // 4), len(decodes)),
    )
    if not batch.has_prefills(tokens):
        return out, jax.freeze(state_ref)

    chunks, count = spans(DECODE_TOKENS + 1, tokens, size.chunk)
    mixes, scales = launch(
        delta_solve_kernel,
        *(qkv, a.array, b.array, a_log, dt_bias, chunks, count),
        out_types=(
            jax.ShapeDtypeStruct((heads, tokens, 2, size.chunk), qkv.dtype),
            jax.ShapeDtypeStruct((heads, 4, tokens), jnp.float32),
        ),
        grid=(heads, len(chunks)),
        warps=size.solve_warps,
        backend=backend,
        TOKENS=tokens,
        CHUNK=size.chunk,
        LEVELS=(size.chunk - 1).bit_length(),
        **gates,
        **shape,
    )
    prefills, count = spans(DECODE_TOKENS + 1, tokens, tokens)
    out_ref = jax.new_ref(out)
    launch(
        delta_scan_kernel,
        *(qkv, mixes, scales, prefills, count, state_ref, out_ref),
        warps=size.scan_warps,
        stages=size.scan_stages,
        TOKENS=tokens,
        CHUNK=size.chunk,
        STAGES=size.scan_stages,
        **over_states(size.scan_columns, min(len(prefills), backend.multiprocessors // 8), 1),
    )
    return jax.freeze(out_ref), jax.freeze(state_ref)
