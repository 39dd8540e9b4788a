"""The Triton source of the dense product, the sort by expert, and the experts' products."""

import triton
import triton.language as tl

from pallas_kernels.matmul.triton_product import activate, gate_then_up, product, store_tile


@triton.jit
def linear_kernel(
    x,  # [T, INPUTS]
    weight,  # [OUTPUTS, INPUTS]
    scales,
    zeros,
    factors,
    order,
    x_scales,
    side,  # [SIDE_OUTPUTS, INPUTS]
    out,  # GATED: [T, OUTPUTS / 2]; otherwise [SPLITS * T, OUTPUTS]
    side_out,  # [T, SIDE_OUTPUTS]
    T: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SPLITS: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    SIDE_OUTPUTS: tl.constexpr,
    SIDE_TILE: tl.constexpr,  # as many bytes as TILE_OUTPUTS rows of the weight
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    HAS_E4M3: tl.constexpr,
) -> None:
    """Of each tile of tokens, the first programs take the side matrix.

    Each other takes a band of outputs, over one of SPLITS equal parts of the inputs.
    """
    token = tl.arange(0, TILE_TOKENS)
    if T > TILE_TOKENS:
        token += (tl.program_id(2) * GROUP + tl.program_id(0)) * TILE_TOKENS
    job, live = tl.program_id(1) - (SIDE_OUTPUTS + SIDE_TILE - 1) // SIDE_TILE, token < T
    if SIDE_OUTPUTS:  # noqa: SIM102  This test is made when compiling, and the next when running.
        if job < 0:
            row = tl.program_id(1) * SIDE_TILE + tl.arange(0, SIDE_TILE)
            values = product(x, token, live, (side,), 0, row, 0, SIDE_OUTPUTS, INPUTS, 1, DEPTH, None, HAS_E4M3)
            store_tile(side_out, token, live, row, values, SIDE_OUTPUTS)
            return
    band, split = job // SPLITS, job % SPLITS
    output = band * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    weight_row = gate_then_up(output, OUTPUTS) if GATED else output
    result = product(
        x, token, live, (weight, scales, zeros, factors, order, x_scales), 0, weight_row, split,
        OUTPUTS, INPUTS, SPLITS, DEPTH, LAYOUT, HAS_E4M3,
    )  # fmt: skip
    if GATED:
        column = band * (TILE_OUTPUTS // 2) + tl.arange(0, TILE_OUTPUTS // 2)
        store_tile(out, token, live, column, activate(result, GELU), OUTPUTS // 2)
    else:
        store_tile(out, split * T + token, live, output, result, OUTPUTS)


@triton.jit
def sort_kernel(
    experts,  # [P]
    live_tokens,  # [1]
    order,  # [P]
    tiles,  # [TILES, 3]: expert, begin and end in `order`; begin >= end in a spare tile
    E: tl.constexpr,
    K: tl.constexpr,
    TILES: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    """One program lists one expert's pairs and tiles. It counts the lower experts' pairs itself, so none waits."""
    expert, pairs, lane = tl.program_id(0), tl.load(live_tokens) * K, tl.arange(0, ELEMENTS)
    lower = tl.full([ELEMENTS], 0, tl.int32)
    for first in range(0, pairs, ELEMENTS):
        lower += (tl.load(experts + first + lane, mask=first + lane < pairs, other=E) < expert).to(tl.int32)
    begin = tl.sum(lower, 0)
    end = begin
    for first in range(0, pairs, ELEMENTS):
        owned = tl.load(experts + first + lane, mask=first + lane < pairs, other=E) == expert
        tl.store(order + end + tl.cumsum(owned.to(tl.int32), 0) - 1, first + lane, mask=owned)
        end += tl.sum(owned.to(tl.int32), 0)

    # Each lower expert is allowed one partial tile, which leaves room for all with no need to know their counts.
    first_tile = begin // TILE_TOKENS + expert
    end_tile = tl.where(expert == E - 1, TILES, end // TILE_TOKENS + expert + 1)
    for first in range(first_tile, end_tile, 128):
        tile = first + tl.arange(0, 128)
        tl.store(tiles + tile * 3, expert, mask=tile < end_tile)
        tl.store(tiles + tile * 3 + 1, begin + (tile - first_tile) * TILE_TOKENS, mask=tile < end_tile)
        tl.store(tiles + tile * 3 + 2, end, mask=tile < end_tile)


@triton.jit
def experts_kernel(
    x,  # GATED: [T, INPUTS]; otherwise [P, INPUTS]
    weight,  # [E, OUTPUTS, INPUTS]
    scales,
    zeros,
    factors,
    order,
    x_scales,
    router_weights,  # [P]
    choices,  # SORTED: the sort's `order`; otherwise each pair's expert [P]
    extents,  # SORTED: the sort's `tiles`; otherwise the count of live tokens [1]
    added,  # [P, OUTPUTS]
    out,  # GATED: [P, OUTPUTS / 2]; otherwise [K * T, OUTPUTS], by choice and then token
    T: tl.constexpr,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SORTED: tl.constexpr,
    TILE_PER_PAIR: tl.constexpr,
    ELSEWHERE: tl.constexpr,  # the choice that no tile serves, or 0 if there is none
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ADDS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    HAS_E4M3: tl.constexpr,
) -> None:
    """One program takes one tile through TILE_OUTPUTS rows of its expert: of gate and up if GATED, or else of down."""
    BANDS: tl.constexpr = (OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS
    tile, band = tl.program_id(0) // BANDS, tl.program_id(0) % BANDS
    if SORTED:
        expert, begin, end = (
            tl.load(extents + tile * 3),
            tl.load(extents + tile * 3 + 1),
            tl.load(extents + tile * 3 + 2),
        )
        if begin >= end:
            return
        place = begin + tl.arange(0, TILE_TOKENS)
        live = place < end
        pair = tl.load(choices + place, mask=live, other=0)
    else:
        # A tile has a row for every token. There is one tile for each expert or, if that is fewer, for each pair;
        # then an expert's first pair serves the others too.
        expert = tl.load(choices + tile) if TILE_PER_PAIR else tile
        token, choice = tl.arange(0, TILE_TOKENS)[:, None], tl.arange(0, PADDED_K)[None, :]
        real = (token < tl.load(extents)) & (choice < K)
        owned = real & (tl.load(choices + token * K + choice, mask=real, other=0) == expert)
        pair = tl.min(tl.where(owned, token * K + choice, TILE_TOKENS * K), 1)
        if ELSEWHERE:
            pair = tl.where(expert == ELSEWHERE, TILE_TOKENS * K, pair)
        live, first_pair = pair < TILE_TOKENS * K, tl.min(pair, 0)
        if first_pair != tile if TILE_PER_PAIR else first_pair == TILE_TOKENS * K:
            return

    output = band * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    weight_row = gate_then_up(output, OUTPUTS) if GATED else output
    result = product(
        x, pair // K if GATED else pair, live, (weight, scales, zeros, factors, order, x_scales), expert, weight_row, 0,
        OUTPUTS, INPUTS, 1, DEPTH, LAYOUT, HAS_E4M3,
    )  # fmt: skip
    if ADDS:
        at = added + (pair.to(tl.int64) * OUTPUTS)[:, None] + weight_row[None, :]
        result += tl.load(at, mask=live[:, None] & (output < OUTPUTS)[None, :], other=0.0).to(tl.float32)
    if GATED:
        column = band * (TILE_OUTPUTS // 2) + tl.arange(0, TILE_OUTPUTS // 2)
        # Down is linear, so the router's weight can go in here, where the tile is half as large.
        hidden = activate(result, GELU) * tl.load(router_weights + pair, mask=live)[:, None]
        store_tile(out, pair, live, column, hidden, OUTPUTS // 2)
    else:
        store_tile(out, pair % K * T + pair // K, live, output, result, OUTPUTS)
