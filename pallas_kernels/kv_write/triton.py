"""Norms, rotation and the cache write in Triton: one launch, with programs for queries, for keys and for values.

A step that only decodes does without it: the attention kernel calls the same functions itself.
"""

import dataclasses

import jax
import numpy as np
import triton
import triton.language as tl
from jax import Array
from triton import cdiv

from pallas_kernels.backend import Backend
from pallas_kernels.kv_write.heads import Heads
from pallas_kernels.norm.triton import inverse_rms
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.pool import CacheScales, or_zero, saturation, value_dtype
from pallas_kernels.runtime.launch import launch, next_power_of_two
from pallas_kernels.triton_partial_sums import load_sum
from pallas_kernels.triton_pool import encode

BLOCK_ELEMENTS = 1024  # per program, at most: eight for each thread of four warps


@dataclasses.dataclass(frozen=True)
class Projection:
    """A kernel's constants: where the heads lie in a projection's terms, and what is done to them."""

    terms: int
    stride: int
    queries: int  # the first column of each
    keys: int
    values: int
    query_stride: int  # from one head to the next
    writes: bool
    gated: bool
    kv_heads: int
    dim: int
    half: int  # of the channels that are rotated
    page: int
    norms: bool
    eps: float
    offset: float
    norms_values: bool
    value_eps: float
    scales: int  # 0, 1 or `kv_heads`
    limit: float  # as `encode` takes it

    @classmethod
    def of(
        cls, pool: Array, projected: PartialSums, cos: Array, scales: CacheScales | None, heads: Heads, dtype: np.dtype
    ) -> "Projection":
        _, _, kv_heads, page_size, dim = pool.shape
        widths = heads.widths(kv_heads, dim)
        return cls(
            terms=projected.count,
            stride=projected.array.shape[1],
            queries=projected.start,
            keys=projected.start + widths[0],
            values=projected.start + sum(widths[:-1]),
            query_stride=widths[0] // heads.queries,
            writes=bool(heads.projects),
            gated=heads.gated,
            kv_heads=kv_heads,
            dim=dim,
            half=cos.shape[-1],
            page=page_size,
            norms=heads.eps is not None,
            eps=float(heads.eps or 0),
            offset=float(heads.offset),
            norms_values=heads.value_eps is not None,
            value_eps=float(heads.value_eps or 0),
            scales=scales.keys.size if scales else 0,
            limit=saturation(value_dtype(pool), dtype) or 0.0,
        )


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
    first_page: Array | None,
    backend: Backend,
) -> tuple[Array, Array]:
    (_, _, kv_heads, _, dim), tokens = pool.shape, len(slots)
    padded = next_power_of_two(dim)
    rows = min(max(BLOCK_ELEMENTS // padded, 1), next_power_of_two(tokens * heads.queries))
    if not backend.interpreted:  # A small step is spread over the card.
        rows = min(rows, next_power_of_two(cdiv(tokens * heads.queries, 2 * backend.multiprocessors)))
    q_programs, kv_programs = cdiv(tokens * heads.queries, rows), cdiv(tokens * kv_heads, rows) * bool(heads.projects)
    pool_ref = jax.new_ref(pool) if heads.projects else None
    (queries,) = launch(
        rotary_kernel,
        projected.array,
        cos,
        sin,
        slots,
        *(cos if unread is None else unread for unread in (q_weight, k_weight, *(scales or (None, None)), pool_ref)),
        or_zero(first_page),
        out_types=(jax.ShapeDtypeStruct((tokens, heads.queries, dim), dtype),),
        grid=(q_programs + 2 * kv_programs,),
        warps=min(max(rows * padded // 256, 1), 4),
        backend=backend,
        tokens=tokens,
        P=Projection.of(pool, projected, cos, scales, heads, dtype),
        HEADS=heads.queries,
        PADDED_DIM=padded,
        ROWS=rows,
    )
    return queries, pool if pool_ref is None else jax.freeze(pool_ref)


@triton.jit
def rotary_kernel(
    projected,  # terms of [T, any]
    cos,  # [T, P.half]
    sin,
    slots,  # [T]
    q_weight,  # [K]
    k_weight,
    k_scale,  # [P.scales]
    v_scale,
    pool,  # [pages, 2, N, P.page, K]
    first_page,  # [1], from which the slots count
    queries,  # [T, HEADS, K]
    tokens,
    P: tl.constexpr,  # a `Projection`
    HEADS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program takes ROWS consecutive (token, head) pairs."""
    job, rank, d = tl.program_id(0), tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED_DIM)[None, :]
    q_programs, kv_programs = tl.cdiv(tokens * HEADS, ROWS), tl.cdiv(tokens * P.kv_heads, ROWS)
    if job < q_programs:
        row = job * ROWS + rank
        live = row < tokens * HEADS
        q = load_queries(projected, cos, sin, q_weight, row // HEADS, row % HEADS, d, live, tokens, P)
        tl.store(queries + row.to(tl.int64) * P.dim + d, q.to(queries.dtype.element_ty), mask=live & (d < P.dim))
    elif P.writes:
        row = (job - q_programs) % kv_programs * ROWS + rank
        token, head = row // P.kv_heads, row % P.kv_heads
        pages = pool + tl.load(first_page).to(tl.int64) * (2 * P.kv_heads * P.page * P.dim)
        if job < q_programs + kv_programs:
            new = load_keys(projected, cos, sin, k_weight, token, head, d, token < tokens, tokens, P)
            store_heads(new, pages, slots, k_scale, 0, token, head, d, token < tokens, P)
        else:
            new = load_values(projected, token, head, d, token < tokens, tokens, P)
            store_heads(new, pages, slots, v_scale, 1, token, head, d, token < tokens, P)


# In these, `token`, `head` and `live` are [rows, 1], `d` is [1, a power of two], and `tokens` counts the step's.


@triton.jit
def load_queries(projected, cos, sin, weight, token, head, d, live, tokens, P: tl.constexpr) -> tl.tensor:
    return _turned(projected + P.queries + head * P.query_stride, cos, sin, weight, token, d, live, tokens, P)


@triton.jit
def load_gates(projected, token, head, d, live, tokens, P: tl.constexpr) -> tl.tensor:
    first = projected + P.queries + head * P.query_stride + P.dim
    return tl.sigmoid(_load(first, token, d, live & (d < P.dim), tokens, P))


@triton.jit
def load_keys(projected, cos, sin, weight, token, head, d, live, tokens, P: tl.constexpr) -> tl.tensor:
    return _turned(projected + P.keys + head * P.dim, cos, sin, weight, token, d, live, tokens, P)


@triton.jit
def load_values(projected, token, head, d, live, tokens, P: tl.constexpr) -> tl.tensor:
    values = _load(projected + P.values + head * P.dim, token, d, live & (d < P.dim), tokens, P)
    if P.norms_values:
        values *= inverse_rms(values, P.dim, P.value_eps)
    return values


@triton.jit
def store_heads(new, pool, slots, scale, PLANE: tl.constexpr, token, head, d, live, P: tl.constexpr) -> None:
    slot = tl.load(slots + token, mask=live, other=-1)
    if P.scales:
        new /= tl.load(scale + head % P.scales)
    page = (slot // P.page).to(tl.int64)  # Pools outgrow 2**31 elements.
    target = pool + (((page * 2 + PLANE) * P.kv_heads + head) * P.page + slot % P.page) * P.dim + d
    tl.store(target, encode(new, pool, P.limit), mask=(slot >= 0) & (d < P.dim))


@triton.jit
def _turned(first, cos, sin, weight, token, d, live, tokens, P: tl.constexpr) -> tl.tensor:
    """The heads at `first`, after their norm and rotation. A channel's partner is a second load, from the cache."""
    turns, partner, angle = live & (d < 2 * P.half), (d + P.half) % (2 * P.half), token * P.half + d % P.half
    own = _load(first, token, d, live & (d < P.dim), tokens, P)
    other = _load(first, token, partner, turns, tokens, P)
    cosine, sine = tl.load(cos + angle, mask=turns, other=1.0), tl.load(sin + angle, mask=turns, other=0.0)
    if P.norms:
        own_scale, other_scale = tl.load(weight + d, mask=d < P.dim, other=0.0), tl.load(weight + partner)
        inverse = inverse_rms(own, P.dim, P.eps)
        own, other = own * inverse * (own_scale + P.offset), other * inverse * (other_scale + P.offset)
    return own * cosine + tl.where(d < P.half, -other, other) * sine


@triton.jit
def _load(first, token, column, mask, tokens, P: tl.constexpr) -> tl.tensor:
    """The terms' sum. ptxas would begin all of their loads at once, and attention has registers for only four."""
    FIRST_TERMS: tl.constexpr = (P.terms - 1) % 4 + 1
    total = load_sum(first, token, column, mask, FIRST_TERMS, tokens, P.stride)
    if P.terms > 4:
        for before in range(FIRST_TERMS * tokens, P.terms * tokens, 4 * tokens):
            total += load_sum(first, token + before, column, mask, 4, tokens, P.stride)
    return total
