"""Sampling, as stages over `[S, V]` float32 logits, in the order in which they apply.

A stage leaves alone the rows that do not ask for it. So the host picks the stages that some row needs, with no branch
on the device, and a row's result does not depend on its neighbours.
With drafts, a request has W rows in turn: each is for the token that would follow that many drafts.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.engine.guide import Constraint
from jaxserve.engine.plan import ON_DEVICE, Capacity, Fault
from jaxserve.runner.placement import Placeholders
from jaxserve.runner.upload import RowTable
from pallas_kernels import draw as drawing
from pallas_kernels.backend import Backend
from pallas_kernels.cpu import row_argmax
from pallas_kernels.draw import FEW, Cut, Rules, grouped, has_few, top_k

_LARGEST_LOGIT = 1e30  # An extreme penalty must not overflow, even once divided by the lowest temperature.


class Stages(NamedTuple):
    """Those that run after the head. With no `draw`, every row is greedy and `choose` takes the argmax."""

    adjust: bool = False
    keep_top_k: bool = False
    keep_top_p: bool = False
    draw: bool = False
    score: bool = False

    @classmethod
    def asked_by(cls, settings: np.ndarray) -> "Stages":
        """From the SETTINGS records of the rows that sample."""
        k, p = settings["top_k"], settings["top_p"]
        few = has_few(k)
        needs = settings["adjusts"], k[~few], p[~few] < 1, settings["temperature"], settings["scores"]
        return cls(*(bool(by_row.any()) for by_row in needs))

    def cover(self, others: "Stages") -> bool:
        return all(own >= theirs for own, theirs in zip(self, others, strict=True))


EVERY_STAGE = Stages(*[True] * len(Stages._fields))


class Masks(NamedTuple):
    """What the host's constraints say of each row's token. A set is [S, V/8]: a bit for each token, lowest first."""

    outside_grammar: Any = None
    forced: Any = None  # [S] a token, or -1
    banned: Any = None

    @classmethod
    def blank(cls, rows: int, vocab_size: int) -> "Masks":
        shape = rows, -(-vocab_size // 8)
        return cls(np.zeros(shape, np.uint8), np.full(rows, -1, np.int32), np.zeros(shape, np.uint8))

    @classmethod
    def of(cls, constraints: Mapping[int, Constraint], rows: int, vocab_size: int) -> "Masks":
        """Those that no row has a use for are None."""
        if not constraints:
            return cls()
        blank = cls.blank(rows, vocab_size)._asdict()
        used: dict[str, np.ndarray] = {}
        for row, constraint in constraints.items():
            if constraint.allowed is not None:
                outside = used["outside_grammar"] = blank["outside_grammar"]
                outside[row] = ~constraint.allowed[: outside.shape[1]]
            if constraint.forced is not None:
                used.setdefault("forced", blank["forced"])[row] = constraint.forced
                continue
            for token in constraint.banned:
                used.setdefault("banned", blank["banned"])[row, token >> 3] |= 1 << (token & 7)
        return cls(**used)


class SamplerState(NamedTuple):
    upcoming: jax.Array  # [R, W] the last sampled token, then drafts of those after it
    accepted: jax.Array  # [R] drafts, in the last step
    seen: jax.Array  # [R, V] twice a token's count in the output, plus one if it is in the prompt
    bias: jax.Array  # [R, V] logit_bias, and -inf outside allowed_token_ids

    @classmethod
    def placeholders(cls, capacity: Capacity, vocab_size: int, shapes: Placeholders) -> "SamplerState":
        by_slot = functools.partial(shapes.array, capacity.max_num_seqs)
        return cls(by_slot(capacity.drafts + 1), by_slot(), by_slot(vocab_size), by_slot(vocab_size, dtype=jnp.float32))


class GroupStats(NamedTuple):
    """What one pass finds in each group of tokens, as [S, G]. A draw then reads only the groups that it needs."""

    peaks: jax.Array
    is_finite: jax.Array


def install(state: SamplerState, slot: jax.Array, seen: jax.Array, bias: jax.Array) -> tuple[SamplerState, None]:
    return state._replace(seen=state.seen.at[slot].set(seen), bias=state.bias.at[slot].set(bias)), None


def forbid(logits: jax.Array, forbidden: jax.Array) -> jax.Array:
    return jnp.where(jnp.unpackbits(forbidden, axis=1, count=logits.shape[1], bitorder="little") != 0, -jnp.inf, logits)


def survey(logits: jax.Array, raw: jax.Array | None = None) -> GroupStats:
    """The peaks of `logits`, and whether the `raw` ones that they come from are finite."""
    return GroupStats(grouped(logits).max(axis=2), jnp.isfinite(grouped(logits if raw is None else raw, 0)).all(axis=2))


def adjust(logits: jax.Array, rows: RowTable, state: SamplerState, forced: jax.Array) -> jax.Array:
    """Biases and penalties. A row whose `forced` [S] is a token, not -1, gets that token regardless."""
    adjusts = _per_row(rows, "adjusts") != 0
    slots = jnp.where(adjusts[:, 0], rows.column("slot"), 0)  # The other rows all read one slot, which stays in cache.
    seen, width = state.seen[slots], state.upcoming.shape[1]
    for draft in range(1, width):
        follows_it = (jnp.arange(len(slots)) % width >= draft)[:, None]
        seen += 2 * (follows_it & (jnp.arange(logits.shape[1]) == state.upcoming[slots, draft, None]))
    seen, bias = jnp.where(adjusts, seen, 0), jnp.where(adjusts, state.bias[slots], 0)
    logits += bias
    is_masked = logits == -jnp.inf
    penalty = jnp.where(seen > 0, _per_row(rows, "repetition_penalty"), 1)
    logits = jnp.clip(jnp.where(logits > 0, logits / penalty, logits * penalty), -_LARGEST_LOGIT, _LARGEST_LOGIT)
    counts = seen >> 1
    logits -= _per_row(rows, "frequency_penalty") * counts + _per_row(rows, "presence_penalty") * (counts > 0)
    logits = jnp.where(is_masked, -jnp.inf, logits)
    only_forced = jnp.where(jnp.arange(logits.shape[1]) == forced[:, None], 0, -jnp.inf)
    return jnp.where(forced[:, None] >= 0, only_forced, logits)


def keep_top_k(logits: jax.Array, rows: RowTable, bits_per_pass: int) -> jax.Array:
    """Keeps the k highest, and ties with the k-th. Temperature and min_p keep the order, so they may follow.

    This stage and the next leave a top_k of up to `FEW`, as models' defaults are, to `draw`, which needs no search.
    """
    keys, k = _ordered(logits), _per_row(rows, "top_k")
    threshold = _threshold(keys, jnp.ones_like(logits), k.astype(jnp.float32), bits_per_pass)
    return jnp.where((k <= FEW) | (keys >= threshold), logits, -jnp.inf)


def keep_top_p(logits: jax.Array, rows: RowTable, bits_per_pass: int) -> jax.Array:
    """Keeps the fewest tokens whose mass reaches p. Among equals, lower ids come first."""
    keys, p, mass = _ordered(logits), _per_row(rows, "top_p"), jnp.exp(_tempered(logits, rows))
    wanted = jnp.maximum(p * mass.sum(axis=1, keepdims=True), 0.5)  # The likeliest token has a mass of 1.
    threshold = _threshold(keys, mass, wanted, bits_per_pass)
    above, level = keys > threshold, keys == threshold
    earlier = jnp.cumsum(level, axis=1, dtype=jnp.int32) - 1
    before = jnp.where(above, mass, 0).sum(axis=1, keepdims=True) + earlier * mass
    is_kept = above | (level & ((earlier == 0) | (before < wanted)))
    return jnp.where((p >= 1) | has_few(_per_row(rows, "top_k")) | is_kept, logits, -jnp.inf)


def draw(
    state: SamplerState, surveyed: GroupStats, logits: jax.Array, rows: RowTable, positions: jax.Array, backend: Backend
) -> tuple[SamplerState, tuple[jax.Array, jax.Array, Cut]]:
    """As `choose`, after temperature, min_p, a small top_k with its top_p, and noise. It also gives what those kept.

    The noise depends on the seed, the position and the token alone.
    """
    tokens, cut = drawing.draw(logits, surveyed.peaks, _rules(rows, positions), backend=backend)
    state, download = _accept(state, tokens, surveyed.peaks.max(axis=1), surveyed.is_finite.all(axis=1), rows)
    return state, (tokens, download, cut)


def choose(
    state: SamplerState, raw: jax.Array, logits: jax.Array, rows: RowTable
) -> tuple[SamplerState, tuple[jax.Array, jax.Array]]:
    """Takes the argmax, accepts the drafts that agree with it, and records that in the slot.

    Gives the tokens [S * W], and one download [S, 2 * W + 1] of tokens, faults and the count of accepted drafts.
    """
    tokens = jax.lax.platform_dependent(logits, cpu=row_argmax, default=lambda x: x.argmax(axis=1)).astype(jnp.int32)
    peak = jnp.take_along_axis(logits, tokens[:, None], axis=1)[:, 0]
    state, download = _accept(state, tokens, peak, jnp.isfinite(raw).all(axis=1), rows)
    return state, (tokens, download)


def _accept(
    state: SamplerState, tokens: jax.Array, peak: jax.Array, is_finite: jax.Array, rows: RowTable
) -> tuple[SamplerState, jax.Array]:
    faults = jnp.where(jnp.isfinite(peak), Fault.NONE.value, Fault.NO_TOKEN_ALLOWED.value)
    faults = jnp.where(is_finite, faults, Fault.NON_FINITE_LOGITS.value)

    nowhere, width = state.upcoming.shape
    requests, by_request, place = RowTable(rows.table[::width]), tokens.reshape(-1, width), jnp.arange(width)
    slots = jnp.where(requests.column("next_token") == ON_DEVICE, requests.column("slot"), nowhere)
    agrees = (by_request == jnp.roll(state.upcoming[slots], -1, axis=1)) & (place < _per_row(requests, "drafts"))
    accepted = jnp.where(agrees, width, place).min(axis=1, keepdims=True)
    state = state._replace(
        upcoming=state.upcoming.at[slots, 0].set(jnp.take_along_axis(by_request, accepted, 1)[:, 0], mode="drop"),
        accepted=state.accepted.at[slots].set(accepted[:, 0], mode="drop"),
        seen=state.seen.at[slots[:, None], by_request].add(2 * (place <= accepted), mode="drop"),
    )
    return state, jnp.concatenate([by_request, faults.reshape(-1, width), accepted], axis=1)


def sampled_from(logits: jax.Array, rows: RowTable, cut: Cut) -> jax.Array:
    """The logits whose softmax `draw` took its token from. A greedy row's stay as they are."""
    temperature = _per_row(rows, "temperature")
    is_kept = cut.keeps(logits, jnp.arange(logits.shape[1])) & (_tempered(logits, rows) > -jnp.inf)
    return jnp.where(temperature > 0, jnp.where(is_kept, logits / temperature, -jnp.inf), logits)


def score(raw: jax.Array, tokens: jax.Array, alternatives: int, normalise: bool = True) -> tuple[jax.Array, ...]:
    """The fields of `Scores` for `tokens` [S]."""
    normaliser = jax.nn.logsumexp(raw, axis=1, keepdims=True) if normalise else 0
    chosen = jnp.take_along_axis(raw, tokens[:, None], axis=1)
    top, top_ids = top_k(grouped(raw), grouped(raw).max(axis=2), alternatives)
    return (chosen - normaliser)[:, 0], 1 + jnp.sum(raw > chosen, axis=1), top_ids, top - normaliser


def _per_row(rows: RowTable, name: str) -> jax.Array:
    return rows.column(name)[:, None]


def _rules(rows: RowTable, positions: Any = None) -> Rules:
    return Rules(**{name: positions if name == "position" else rows.column(name) for name in Rules._fields})


def _tempered(logits: jax.Array, rows: RowTable) -> jax.Array:
    return _rules(rows).tempered(logits, logits.max(axis=1, keepdims=True))


def _ordered(x: jax.Array) -> jax.Array:
    """Maps float32 to uint32 so that order is kept."""
    bits = jax.lax.bitcast_convert_type(jnp.where(x == 0, 0, x), jnp.uint32)  # -0 ties with 0
    return jnp.where(x < 0, ~bits, bits | jnp.uint32(1 << 31))


def _threshold(keys: jax.Array, mass: jax.Array, wanted: jax.Array, bits_per_pass: int) -> jax.Array:
    """The largest t, [S, 1], for which the keys from t up hold `wanted` mass: a search over its bits, not a sort."""
    digits = jnp.arange(1, 1 << bits_per_pass, dtype=jnp.uint32)

    def refine(done: jax.Array, found: jax.Array) -> jax.Array:
        shift = (32 - bits_per_pass * (done + 1)).astype(jnp.uint32)
        if bits_per_pass > 1:  # With its own shift folded in, each unrolled pass would be compiled anew.
            shift = jax.lax.optimization_barrier(shift)
        candidates = found | (digits << shift)  # [S, digits]
        held = jnp.where(keys[:, None, :] >= candidates[:, :, None], mass[:, None, :], 0).sum(axis=2)
        return jnp.where(held >= wanted, candidates, found).max(axis=1, keepdims=True)

    start = jnp.zeros((len(keys), 1), jnp.uint32)
    return jax.lax.fori_loop(0, 32 // bits_per_pass, refine, start, unroll=bits_per_pass > 1)  # A loop splits a graph.
