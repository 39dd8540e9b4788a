"""Routing in Triton, alone or in the launch of a dense product."""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.backend import Backend
from pallas_kernels.matmul import Finish, Matrix
from pallas_kernels.matmul.triton import Dense
from pallas_kernels.matmul.triton_kernels import dense_job, first_token
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.runtime.launch import launch, next_power_of_two
from pallas_kernels.triton_partial_sums import load_sum

WARP_ELEMENTS = 256  # logits per warp


def route(
    logits: PartialSums, top_k: int, scales: Array | None, *, renormalize: bool, gain: float, backend: Backend
) -> tuple[Array, Array]:
    rows = _rows(logits, warps=4)
    experts, weights = launch(
        route_kernel,
        logits.array,
        logits.array if scales is None else scales,  # or unread
        out_types=_out_types(logits, top_k),
        grid=(triton.cdiv(logits.shape[0], rows),),
        warps=min(rows, 4),  # A row within one warp is reduced without shared memory.
        backend=backend,
        T=logits.shape[0],
        **_options(logits, top_k, scales, renormalize, gain, rows),
    )
    return experts, weights


def route_beside(
    x: Array,
    matrix: Matrix,
    logits: PartialSums,
    top_k: int,
    scales: Array | None,
    *,
    finish: Finish,
    renormalize: bool,
    gain: float,
    backend: Backend,
) -> tuple[Array, Array, PartialSums]:
    dense = Dense.of(x, matrix, finish, backend)
    rows = min(_rows(logits, dense.tile.warps), dense.tile.tokens)
    routers = triton.cdiv(min(len(x), dense.tile.tokens), rows)
    experts, weights, out = launch(
        route_beside_kernel,
        *dense.operands,
        logits.array,
        logits.array if scales is None else scales,  # or unread
        out_types=(*_out_types(logits, top_k), dense.out_type),
        grid=dense.grid(routers),
        ROUTERS=routers,
        **dense.options,
        **_options(logits, top_k, scales, renormalize, gain, rows),
    )
    return experts, weights, PartialSums.of(out, dense.splits)


def _rows(logits: PartialSums, warps: int) -> int:
    """The tokens that one program routes."""
    tokens, count = map(next_power_of_two, logits.shape)
    return min(max(warps * WARP_ELEMENTS // count, 1), tokens)


def _out_types(logits: PartialSums, top_k: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct((logits.shape[0], top_k), dtype) for dtype in (jnp.int32, jnp.float32))


def _options(
    logits: PartialSums, top_k: int, scales: Array | None, renormalize: bool, gain: float, rows: int
) -> dict[str, Any]:
    return {
        "E": logits.shape[1],
        "K": top_k,
        "PADDED_E": next_power_of_two(logits.shape[1]),
        "PADDED_K": next_power_of_two(top_k),
        "ROWS": rows,
        "RENORMALIZE": bool(renormalize),
        "GAIN": float(gain),
        "SCALED": scales is not None,
        "TERMS": logits.count,
        "STRIDE": logits.array.shape[1],
        "START": logits.start,
    }


@triton.jit
def route_kernel(
    logits,  # terms of [T, E]
    expert_scales,  # [E]
    experts,  # [T, K]
    weights,  # [T, K]
    T: tl.constexpr,
    E: tl.constexpr,
    K: tl.constexpr,
    PADDED_E: tl.constexpr,
    PADDED_K: tl.constexpr,
    ROWS: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GAIN: tl.constexpr,
    SCALED: tl.constexpr,
    TERMS: tl.constexpr,
    STRIDE: tl.constexpr,
    START: tl.constexpr,
) -> None:
    _route_rows(
        logits + START, expert_scales, experts, weights, tl.program_id(0) * ROWS,
        T, E, K, PADDED_E, PADDED_K, ROWS, RENORMALIZE, GAIN, SCALED, TERMS, STRIDE,
    )  # fmt: skip


@triton.jit
def route_beside_kernel(
    x,  # The arguments are those of `linear_kernel` and of `route_kernel`.
    weight,
    scales,
    zeros,
    factors,
    order,
    x_scales,
    logits,
    expert_scales,
    experts,
    weights,
    out,
    T: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    HAS_E4M3: tl.constexpr,
    ROUTERS: tl.constexpr,
    E: tl.constexpr,
    K: tl.constexpr,
    PADDED_E: tl.constexpr,
    PADDED_K: tl.constexpr,
    ROWS: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GAIN: tl.constexpr,
    SCALED: tl.constexpr,
    TERMS: tl.constexpr,
    STRIDE: tl.constexpr,
    START: tl.constexpr,
) -> None:
    """Of each tile of tokens, the first ROUTERS programs route it, and each other is a `dense_job`."""
    first, job = first_token(T, GROUP, TILE_TOKENS), tl.program_id(1) - ROUTERS
    if job < 0:
        _route_rows(
            logits + START, expert_scales, experts, weights, first + tl.program_id(1) * ROWS,
            T, E, K, PADDED_E, PADDED_K, ROWS, RENORMALIZE, GAIN, SCALED, TERMS, STRIDE,
        )  # fmt: skip
        return
    dense_job(
        x, (weight, scales, zeros, factors, order, x_scales), out, first + tl.arange(0, TILE_TOKENS), job,
        T, OUTPUTS, INPUTS, SPLITS, False, False, TILE_OUTPUTS, DEPTH, LAYOUT, HAS_E4M3,
    )  # fmt: skip


@triton.jit
def _route_rows(
    logits,
    expert_scales,
    experts,
    weights,
    first,
    T: tl.constexpr,
    E: tl.constexpr,
    K: tl.constexpr,
    PADDED_E: tl.constexpr,
    PADDED_K: tl.constexpr,
    ROWS: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GAIN: tl.constexpr,
    SCALED: tl.constexpr,
    TERMS: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    """Routes ROWS tokens from `first` on."""
    token = first + tl.arange(0, ROWS)[:, None]
    expert, choice = tl.arange(0, PADDED_E)[None, :], tl.arange(0, PADDED_K)[None, :]
    scores = load_sum(logits, tl.minimum(token, T - 1), expert, expert < E, TERMS, T, STRIDE) * GAIN
    scores = tl.where(expert < E, scores, float("-inf"))
    odds = tl.exp(scores - tl.max(scores, 1)[:, None])
    total = tl.sum(odds, 1)[:, None]  # A NaN reaches the weights through this, and is kept out of the choosing.
    odds = tl.where(odds > 0, odds, 0.0)

    chosen, chosen_odds = tl.full([ROWS, PADDED_K], 0, tl.int32), tl.full([ROWS, PADDED_K], 0.0, tl.float32)
    for rank in range(K):
        best = tl.max(odds, 1)[:, None]
        winner = tl.min(tl.where(odds == best, expert, PADDED_E), 1)[:, None]
        chosen, chosen_odds = tl.where(choice == rank, winner, chosen), tl.where(choice == rank, best, chosen_odds)
        odds = tl.where(expert == winner, -1.0, odds)
    shares = chosen_odds / total
    if RENORMALIZE:
        shares /= tl.sum(shares, 1)[:, None]
    if SCALED:
        shares *= tl.load(expert_scales + chosen)
    tl.store(experts + token * K + choice, chosen, mask=(token < T) & (choice < K))
    tl.store(weights + token * K + choice, shares, mask=(token < T) & (choice < K))
