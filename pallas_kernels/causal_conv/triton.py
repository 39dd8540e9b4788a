"""The causal convolution in Triton: one launch, with two kinds of program.

Only a sequence's first W - 1 tokens read its state. One program takes those tokens and then writes the new state, so no
other program can see a slot half updated. The remaining tokens are cut into tiles without regard to sequences.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array
from triton import cdiv

from pallas_kernels.backend import Backend
from pallas_kernels.batch import Drafts, RaggedBatch
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.runtime.launch import launch, next_power_of_two

TILE_TOKENS = 32
TILE_CHANNELS = 256  # a warp's width, at 16 bytes of bfloat16 for each thread
WARPS = 8


def causal_conv(
    x: PartialSums, weight: Array, state: Array, batch: RaggedBatch, drafts: Drafts | None, *, backend: Backend
) -> tuple[Array, ...]:
    (tokens, channels), taps, sequences = x.shape, weight.shape[1], len(batch.kv_lengths)
    if x.array.size >= 2**31:
        raise ValueError(f"inputs of shape {x.shape} are too large for 32-bit offsets: use fewer tokens in a step")
    # This depends on the batch alone, so XLA computes it once per step for all layers.
    token, starts = jnp.arange(tokens)[:, None], batch.query_starts
    inner = ((token >= starts[:-1] + taps - 1) & (token < starts[1:])).any(1).astype(jnp.int32)
    tiles = cdiv(tokens, TILE_TOKENS) if batch.longest(tokens) >= taps else 0
    pools = [jax.new_ref(pool) for pool in ([state] if drafts is None else [state, drafts.held])]
    most_drafts = 0 if drafts is None else drafts.held.shape[1]
    (out,) = launch(
        causal_conv_kernel,
        x.array,
        weight,
        batch.query_starts,
        batch.kv_lengths,
        batch.table_rows,
        inner if tiles else starts,  # Unread without tiles, and then not worth a launch.
        pools[0],
        *((starts, starts, weight) if drafts is None else (drafts.counts, drafts.accepted, pools[1])),  # or unread
        out_types=(jax.ShapeDtypeStruct(x.shape, x.dtype),),
        grid=(cdiv(channels, TILE_CHANNELS), sequences + tiles),
        warps=WARPS if tiles else WARPS // 2,  # For so few rows ptxas would keep 8 warps to 32 registers, and spill.
        backend=backend,
        TOKENS=tokens,
        SEQUENCES=sequences,
        CHANNELS=channels,
        STRIDE=x.array.shape[1],
        START=x.start,
        PAST=taps - 1,
        PADDED_PAST=next_power_of_two(taps - 1),
        ROWS=TILE_TOKENS,
        COLUMNS=TILE_CHANNELS,
        TILED=tiles > 0,
        DRAFTS=most_drafts,
        PADDED_DRAFTS=next_power_of_two(max(most_drafts, 1)),
    )
    return out, *map(jax.freeze, pools)


@triton.jit
def causal_conv_kernel(
    x,  # [T, STRIDE], with the C channels from START on
    weight,  # [C, PAST + 1]
    query_starts,  # [S + 1]
    kv_lengths,  # [S]
    slots,  # [S]
    inner,  # [T]: 1 for a token whose whole window is in x
    state,  # [R, PAST, C]
    draft_counts,  # [S]
    accepted_counts,  # [S]
    held,  # [R, DRAFTS, C]
    out,  # [T, C]
    TOKENS: tl.constexpr,
    SEQUENCES: tl.constexpr,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    START: tl.constexpr,
    PAST: tl.constexpr,
    PADDED_PAST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILED: tl.constexpr,  # whether a sequence may have more than PAST tokens
    DRAFTS: tl.constexpr,  # the most that a slot holds
    PADDED_DRAFTS: tl.constexpr,
) -> None:
    """One program takes COLUMNS channels of one sequence's first tokens and state, or of one tile of inner tokens."""
    channel, job = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1)
    if job < SEQUENCES:
        start, end = tl.load(query_starts + job), tl.load(query_starts + job + 1)
        length, slot = tl.load(kv_lengths + job), tl.load(slots + job).to(tl.int64)  # Pools outgrow 2**31 elements.
        drafts, accepted = 0, 0
        if DRAFTS:
            drafts, accepted = tl.load(draft_counts + job), tl.load(accepted_counts + job)
        if start < end:
            _begin(
                x + START + start * STRIDE, weight, state + slot * (PAST * CHANNELS), held + slot * (DRAFTS * CHANNELS),
                out + start * CHANNELS, channel, end - start, length > end - start, drafts, accepted,
                CHANNELS, STRIDE, PAST, PADDED_PAST, DRAFTS, PADDED_DRAFTS,
            )  # fmt: skip
    elif TILED:
        token = (job - SEQUENCES) * ROWS + tl.arange(0, ROWS)
        chosen = tl.load(inner + token, mask=token < TOKENS, other=0)
        if tl.max(chosen, 0) > 0:
            taps = _load_taps(weight, channel, CHANNELS, PAST)
            offset = token[:, None] * STRIDE + START + channel[None, :]
            live = (chosen > 0)[:, None] & (channel < CHANNELS)[None, :]
            total = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
            for tap in tl.static_range(PAST + 1):
                inputs = tl.load(x + (offset + (tap - PAST) * STRIDE), mask=live, other=0.0)
                total += inputs.to(tl.float32) * taps[tap][None, :]
            target = out + (token[:, None] * CHANNELS + channel[None, :])
            tl.store(target, _silu(total).to(out.dtype.element_ty), mask=live)


@triton.jit
def _begin(
    x,
    weight,
    history,
    held,
    out,
    channel: tl.tensor,
    count: tl.tensor,
    resumed: tl.tensor,
    drafts: tl.tensor,
    accepted: tl.tensor,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    PAST: tl.constexpr,
    PADDED_PAST: tl.constexpr,
    DRAFTS: tl.constexpr,
    PADDED_DRAFTS: tl.constexpr,
) -> None:
    """The first PAST of a sequence's `count` tokens, and its new state. `x` and `out` point at its first token."""
    taps = _load_taps(weight, channel, CHANNELS, PAST)
    row, channel = tl.arange(0, PADDED_PAST)[:, None], channel[None, :]
    kept = (row < PAST) & (channel < CHANNELS)
    live = kept & (row < count)
    sources = x, history, held, resumed, accepted
    last = _inputs(sources, count - drafts - PAST + row, channel, kept, CHANNELS, STRIDE, PAST, DRAFTS)
    total = tl.full(last.shape, 0.0, tl.float32)
    for tap in tl.static_range(PAST + 1):
        total += (
            _inputs(sources, row + (tap - PAST), channel, live, CHANNELS, STRIDE, PAST, DRAFTS) * taps[tap][None, :]
        )
    if DRAFTS:
        draft = tl.arange(0, PADDED_DRAFTS)[:, None]
        proposed = (draft < drafts) & (channel < CHANNELS)
        inputs = tl.load(x + ((count - drafts + draft) * STRIDE + channel), mask=proposed, other=0.0)
    tl.store(out + row * CHANNELS + channel, _silu(total).to(out.dtype.element_ty), mask=live)
    tl.debug_barrier()  # A row of the state is read by one warp and overwritten by another.
    tl.store(history + row * CHANNELS + channel, last, mask=kept)
    if DRAFTS:
        tl.store(held + draft * CHANNELS + channel, inputs.to(tl.float32), mask=proposed)


@triton.jit
def _inputs(
    sources,
    rank: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    PAST: tl.constexpr,
    DRAFTS: tl.constexpr,
) -> tl.tensor:
    """A sequence's inputs at `rank` in this step, as float32. Below 0 are accepted drafts, then its history."""
    x, history, held, resumed, accepted = sources
    found = tl.load(x + (rank * STRIDE + channel), mask=mask & (rank >= 0), other=0.0).to(tl.float32)
    earlier, draft = mask & (rank < 0) & resumed, rank + accepted
    if DRAFTS:
        found += tl.load(held + (draft * CHANNELS + channel), mask=earlier & (draft >= 0), other=0.0)
    return found + tl.load(history + ((draft + PAST) * CHANNELS + channel), mask=earlier & (draft < 0), other=0.0)


@triton.jit
def _load_taps(weight, channel: tl.tensor, CHANNELS: tl.constexpr, PAST: tl.constexpr):
    """A tuple of float32 [COLUMNS]. Loaded between the inputs, each would make those wait at a barrier."""
    taps = ()
    for tap in tl.static_range(PAST + 1):
        column = tl.load(weight + channel * (PAST + 1) + tap, mask=channel < CHANNELS, other=0.0)
        taps += (column.to(tl.float32),)  # type: ignore[assignment]
    return taps


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))
