"""The draw in Triton: one launch, in which each row does only what its rules need.

XLA would need a loop or a branch for that, and either would split a step's graph.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array
from triton import cdiv

from pallas_kernels.backend import Backend
from pallas_kernels.draw import rules as sizes
from pallas_kernels.draw.rules import Cut, Rules
from pallas_kernels.runtime.launch import launch, next_power_of_two

FEW, GROUP = tl.constexpr(sizes.FEW), tl.constexpr(sizes.GROUP)
BLOCK = tl.constexpr(16)  # groups, in each turn of a loop


def draw(logits: Array, peaks: Array, rules: Rules, *, backend: Backend) -> tuple[Array, Cut]:
    (rows, vocab), groups = logits.shape, peaks.shape[1]
    lanes = min(cdiv(4 * backend.multiprocessors, rows), cdiv(groups, BLOCK.value))
    # The count of lanes is a value, so that one compilation serves every count of rows.
    table = jnp.stack([*(field.view(jnp.int32) for field in rules), jnp.full(rows, lanes, jnp.int32)], axis=1)
    results = ((rows, lanes), jnp.float32), ((rows, lanes), jnp.int32), ((rows,), jnp.float32), ((rows,), jnp.int32)
    scores, tokens, floor, last, _ = launch(
        draw_kernel,
        logits,
        peaks,
        table,
        out_types=tuple(jax.ShapeDtypeStruct(*each) for each in (*results, (peaks.shape, jnp.int32))),
        grid=(rows, lanes),
        warps=8,
        backend=backend,
        VOCAB=vocab,
        GROUPS=groups,
        PADDED_GROUPS=next_power_of_two(groups),
    )
    return jnp.where(scores == scores.max(1, keepdims=True), tokens, vocab - 1).min(1), Cut(floor, last)


@triton.jit
def draw_kernel(
    logits,  # [S, VOCAB]
    peaks,  # [S, GROUPS]
    table,  # [S, 8] int32: the bits of `Rules`, then the count of lanes
    scores,  # [S, lanes]: the best that each program found
    tokens,
    floors,  # [S]: the fields of `Cut`
    lasts,
    lists,  # [S, GROUPS], for a program's own use
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
) -> None:
    """A row that is greedy or has a top_k takes one program, which lists its groups. Another's lanes share them all."""
    row, lane = tl.program_id(0), tl.program_id(1)
    rule, own, listed = table + row * 8, logits + row.to(tl.int64) * VOCAB, lists + row * GROUPS
    temperature, k, lanes = _load_float(rule), tl.load(rule + 2), tl.load(rule + 7)
    is_greedy = temperature == 0
    is_cut, result = is_greedy | ((k > 0) & (k <= FEW)), row * lanes + lane
    if is_cut & (lane > 0):
        tl.store(scores + result, float("-inf"))
        tl.store(tokens + result, 0)
        return
    group = tl.arange(0, PADDED_GROUPS)
    tops = tl.load(peaks + row * GROUPS + group, mask=group < GROUPS, other=float("-inf"))
    how = tl.max(tops, 0), tl.where(is_greedy, 1.0, temperature), tl.minimum(tl.log(_load_float(rule + 1)), 0.0)

    # Tokens at the floor are kept in order, until their mass and that above it reach what is wanted.
    floor, above, wanted, count = float("-inf"), 0.0, float("inf"), GROUPS
    if is_greedy:
        floor, wanted = how[0], 0.0
        count = tl.minimum(_list(listed, tops, floor), 1)
    elif is_cut:
        floor, above, wanted = _cut(own, listed, tops, k, _load_float(rule + 3), how, VOCAB)
        count = _list(listed, tops, floor)

    seed_high, seed_low = tl.load(rule + 4).to(tl.uint32), tl.load(rule + 5).to(tl.uint32)
    key_high, key_low = _threefry(seed_high, seed_low, tl.load(rule + 6).to(tl.uint32))
    best, winner = tl.full([BLOCK, GROUP], float("-inf"), tl.float32), tl.zeros([BLOCK, GROUP], tl.int32)
    mass_of_tie, ties, last = tl.exp(_tempered(floor, how)), 0, 0
    for first in range(lane * BLOCK, count, tl.where(is_cut, 1, lanes) * BLOCK):
        values, token = _gather(own, listed, is_cut, first, count, BLOCK, VOCAB)
        is_kept = values > floor
        if is_cut:
            tied = (values == floor).to(tl.int32)
            in_group = tl.sum(tied, 1)
            earlier = ties + (tl.cumsum(in_group, 0) - in_group)[:, None] + tl.cumsum(tied, 1) - tied
            is_tie_kept = (tied > 0) & ((earlier == 0) | (above + earlier * mass_of_tie < wanted))
            is_kept |= is_tie_kept
            ties, last = ties + tl.sum(in_group, 0), tl.max(tl.max(tl.where(is_tie_kept, token, last), 1), 0)
        high, low = _threefry(key_high, key_low, token.to(tl.uint32))
        uniform = ((high ^ low) >> 9 | 0x3F800000).to(tl.float32, bitcast=True) - 1
        score = _tempered(values, how) - tl.log(-tl.log(tl.maximum(uniform, 1.1754943508222875e-38)))
        is_better = is_kept & (score > best)
        best, winner = tl.where(is_better, score, best), tl.where(is_better, token, winner)

    highest = tl.max(tl.max(best, 1), 0)
    tl.store(scores + result, highest)
    tl.store(tokens + result, tl.min(tl.min(tl.where(best == highest, winner, VOCAB - 1), 1), 0))
    tl.store(floors + row, floor, mask=lane == 0)
    tl.store(lasts + row, last, mask=lane == 0)


@triton.jit
def _cut(own, listed, tops: tl.tensor, k: tl.tensor, p: tl.tensor, how, VOCAB: tl.constexpr):
    """The floor of a row with a top_k, the mass above it, and the mass that is wanted."""
    # Fewer than k groups have a peak above the k-th peak, and they hold every logit that is above it.
    floor = _search(tops, 1.0, k)
    higher = _list(listed, tl.where(tops > floor, tops, float("-inf")), floor)
    values, _ = _gather(own, listed, True, 0, higher, FEW, VOCAB)
    floor, above, wanted = tl.maximum(_search(values, 1.0, k), floor), 0.0, float("inf")
    if p < 1:
        count, ties = _list(listed, tops, floor), 0
        for first in range(0, count, BLOCK):  # Any number of tokens may tie with the k-th.
            others, _token = _gather(own, listed, True, first, count, BLOCK, VOCAB)
            ties += tl.sum((others == floor).to(tl.int32))
        mass = tl.where(values > floor, tl.exp(_tempered(values, how)), 0.0)
        wanted = tl.maximum(p * (tl.sum(mass) + ties * tl.exp(_tempered(floor, how))), 0.5)  # The best weighs 1.
        floor = tl.maximum(_search(values, mass, wanted), floor)
        above = tl.sum(tl.where(values > floor, mass, 0.0))
    return floor, above, wanted


@triton.jit
def _search(values: tl.tensor, mass, wanted: tl.tensor) -> tl.tensor:
    """The largest t for which the values from t up hold `wanted` mass, or -inf: a search over its bits, not a sort."""
    found = tl.full([], -(2**31), tl.int32)
    for step in range(32):
        candidate = found ^ (1 << (31 - step))
        found = tl.where(tl.sum(tl.where(values >= _in_order(candidate), mass, 0.0)) >= wanted, candidate, found)
    return _in_order(tl.maximum(found, -0x7F800001))


@triton.jit
def _in_order(rank: tl.tensor) -> tl.tensor:
    """Maps int32 to float32 so that order is kept."""
    return (rank ^ ((rank >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _list(listed, tops: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Writes down the groups whose peak reaches the floor, in order, and gives their count."""
    reaches = ((tops >= floor) & (tops > float("-inf"))).to(tl.int32)
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(reaches, 0) - 1, tl.arange(0, tops.shape[0]), mask=reaches > 0)
    tl.debug_barrier()
    return tl.sum(reaches, 0)


@triton.jit
def _gather(own, listed, is_listed, first, count, SIZE: tl.constexpr, VOCAB: tl.constexpr):
    """The logits and tokens [SIZE, GROUP] of the groups from `first` on, of `count`."""
    place = first + tl.arange(0, SIZE)
    group = tl.where(is_listed, tl.load(listed + place, mask=is_listed & (place < count), other=0), place)
    token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return tl.load(own + token, mask=(place < count)[:, None] & (token < VOCAB), other=float("-inf")), token


@triton.jit
def _tempered(values: tl.tensor, how) -> tl.tensor:
    peak, temperature, least = how
    scaled = (values - peak) / temperature
    return tl.where(scaled >= least, scaled, float("-inf"))


@triton.jit
def _threefry(key_high: tl.tensor, key_low: tl.tensor, counter: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """JAX's generator, Threefry-2x32 with 20 rounds, at (0, counter)."""
    keys = key_high, key_low, key_high ^ key_low ^ 0x1BD11BDA
    x, y = counter * 0 + key_high, counter + key_low
    for four in tl.static_range(5):
        for each in tl.static_range(4):
            x += y
            y = x ^ _rotated(y, (13, 15, 26, 6, 17, 29, 16, 24)[four % 2 * 4 + each])
        x, y = x + keys[(four + 1) % 3], y + keys[(four + 2) % 3] + (four + 1)
    return x, y


@triton.jit
def _rotated(bits: tl.tensor, BY: tl.constexpr) -> tl.tensor:
    return bits << BY | bits >> (32 - BY)


@triton.jit
def _load_float(bits) -> tl.tensor:
    return tl.load(bits).to(tl.float32, bitcast=True)
