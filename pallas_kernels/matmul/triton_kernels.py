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
    side_x,  # [T, INPUTS]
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
    SIDE_TILE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    HAS_E4M3: tl.constexpr,
) -> None:
    """Of each tile of tokens, the first programs take the side matrix, and each other is a `dense_job`."""
    token = first_token(T, GROUP, TILE_TOKENS) + tl.arange(0, TILE_TOKENS)
    job, live = tl.program_id(1) - (SIDE_OUTPUTS + SIDE_TILE - 1) // SIDE_TILE, token < T
    if SIDE_OUTPUTS:  # noqa: SIM102  This test is made when compiling, and the next when running.
        if job < 0:
            row = tl.program_id(1) * SIDE_TILE + tl.arange(0, SIDE_TILE)
            values = product(side_x, token, live, (side,), 0, row, 0, SIDE_OUTPUTS, INPUTS, 1, DEPTH, None, HAS_E4M3)
            store_tile(side_out, token, live, row, values, SIDE_OUTPUTS)
            return
    dense_job(
        x, (weight, scales, zeros, factors, order, x_scales), out, token, job,
        T, OUTPUTS, INPUTS, SPLITS, GATED, GELU, TILE_OUTPUTS, DEPTH, LAYOUT, HAS_E4M3,
    )  # fmt: skip


@triton.jit
def first_token(T: tl.constexpr, GROUP: tl.constexpr, TILE_TOKENS: tl.constexpr) -> tl.tensor:
    """Of this program's tile, in a grid of [GROUP tiles, jobs, groups]."""
    return (tl.program_id(2) * GROUP + tl.program_id(0)) * TILE_TOKENS if T > TILE_TOKENS else 0


@triton.jit
def dense_job(
    x,
    arrays,  # as `product` takes them
    out,
    token: tl.tensor,
    job,
    T: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    HAS_E4M3: tl.constexpr,
) -> None:
    """A band of outputs, over one of SPLITS parts of the inputs."""
    band, split, live = job // SPLITS, job % SPLITS, token < T
    output = band * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    weight_row = gate_then_up(output, OUTPUTS) if GATED else output
    result = product(x, token, live, arrays, 0, weight_row, split, OUTPUTS, INPUTS, SPLITS, DEPTH, LAYOUT, HAS_E4M3)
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
    choices,  # each pair's expert [P]; but "sorted": the sort's `order`; and "listed", unless GATED: the `lists`
    extents,  # the count of live tokens [1]; but "sorted": the sort's `tiles`
    added,  # [P, OUTPUTS]
    out,  # GATED: [P, OUTPUTS / 2]; otherwise [K * T, OUTPUTS], by choice and then token
    lists,  # "listed" and GATED: [E, 1 + T], each expert's count of pairs and then those pairs
    T: tl.constexpr,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PLAN: tl.constexpr,  # how a program finds its pairs: see `Plan`
    SCAN: tl.constexpr,  # tokens per turn, when it lists them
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
    """One program takes some pairs through TILE_OUTPUTS rows of their expert: of gate and up if GATED, or of down."""
    BANDS: tl.constexpr = (OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS
    tile, band, lane = tl.program_id(0) // BANDS, tl.program_id(0) % BANDS, tl.arange(0, TILE_TOKENS)
    pointers = x, (weight, scales, zeros, factors, order, x_scales), router_weights, added, out
    if PLAN == "listed":
        if GATED:  # Every band writes the same list, so none waits for another.
            own, count = lists + tile * (1 + T), 0
            for first in range(0, T, SCAN):
                found = _pairs_of(tile, choices, first + tl.arange(0, SCAN), tl.load(extents), T, K, PADDED_K)
                is_own = (found < T * K).to(tl.int32)
                tl.store(own + count + tl.cumsum(is_own, 0), found, mask=found < T * K)
                count += tl.sum(is_own, 0)
            tl.store(own, count)
        else:
            own = choices + tile * (1 + T)
            count = tl.load(own)
        for first in range(0, count, TILE_TOKENS):
            tl.debug_barrier()  # The list must be written, and the last tile read from tensor memory.
            live = first + lane < count
            _expert_tile(
                pointers, tile, tl.load(own + 1 + first + lane, mask=live, other=0), live, band,
                T, K, OUTPUTS, INPUTS, GATED, GELU, ADDS, TILE_OUTPUTS, DEPTH, LAYOUT, HAS_E4M3,
            )  # fmt: skip
    else:
        if PLAN == "sorted":
            expert, begin = tl.load(extents + tile * 3), tl.load(extents + tile * 3 + 1)
            end = tl.load(extents + tile * 3 + 2)
            if begin >= end:
                return
            live = begin + lane < end
            pair = tl.load(choices + begin + lane, mask=live, other=0)
        else:
            expert = tl.load(choices + tile) if PLAN == "by pair" else tile
            pair = _pairs_of(expert, choices, lane, tl.load(extents), T, K, PADDED_K)
            if ELSEWHERE:
                pair = tl.where(expert == ELSEWHERE, T * K, pair)
            live, first_pair = pair < T * K, tl.min(pair, 0)
            if first_pair != tile if PLAN == "by pair" else first_pair == T * K:
                return
        _expert_tile(
            pointers, expert, pair, live, band,
            T, K, OUTPUTS, INPUTS, GATED, GELU, ADDS, TILE_OUTPUTS, DEPTH, LAYOUT, HAS_E4M3,
        )  # fmt: skip


@triton.jit
def _pairs_of(
    expert, choices, token: tl.tensor, live_tokens, T: tl.constexpr, K: tl.constexpr, PADDED_K: tl.constexpr
) -> tl.tensor:
    """The pair in which each token chose the expert, or T * K if it did not."""
    choice = tl.arange(0, PADDED_K)[None, :]
    pair, real = token[:, None] * K + choice, (token[:, None] < live_tokens) & (choice < K)
    return tl.min(tl.where(real & (tl.load(choices + pair, mask=real, other=0) == expert), pair, T * K), 1)


@triton.jit
def _expert_tile(
    pointers,
    expert,
    pair: tl.tensor,
    live: tl.tensor,
    band,
    T: tl.constexpr,
    K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ADDS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    HAS_E4M3: tl.constexpr,
) -> None:
    x, arrays, router_weights, added, out = pointers
    output = band * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    x_row, weight_row = pair // K if GATED else pair, gate_then_up(output, OUTPUTS) if GATED else output
    result = product(x, x_row, live, arrays, expert, weight_row, 0, OUTPUTS, INPUTS, 1, DEPTH, LAYOUT, HAS_E4M3)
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
