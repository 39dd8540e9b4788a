"""The draw in XLA: the truth for the kernel, and the `xla` path. Its one loop runs as often as the rows need."""

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.random import threefry2x32_p

from pallas_kernels.draw.rules import FEW, GROUP, Cut, Rules, grouped, has_few

_BLOCK = 32  # groups, in each turn of the loop


def draw(logits: Array, peaks: Array, rules: Rules) -> tuple[Array, Cut]:
    groups, rows, peak = grouped(logits), len(logits), peaks.max(1, keepdims=True)
    cut, block = _cut(groups, peaks, rules), min(_BLOCK, peaks.shape[1])
    is_read = (peaks >= cut.floor[:, None]) & (peaks > -jnp.inf)
    is_read &= jnp.arange(peaks.shape[1]) * GROUP <= jnp.where(rules.temperature > 0, 2**30, cut.last)[:, None]
    ends = jnp.cumsum(is_read, axis=1, dtype=jnp.int32)
    key = threefry2x32_p.bind(rules.seed_high, rules.seed_low, *jnp.uint32([0 * rules.position, rules.position]))

    def visit(turn: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        chosen = (ends[:, None] <= (turn * block + jnp.arange(block))[:, None]).sum(2, dtype=jnp.int32)
        values = jnp.take_along_axis(groups, chosen[:, :, None], 1, fill_value=-jnp.inf).reshape(rows, -1)
        tokens = (chosen[:, :, None] * GROUP + jnp.arange(GROUP, dtype=jnp.int32)).reshape(rows, -1)
        scores = jnp.where(cut.keeps(values, tokens), rules.tempered(values, peak) + _gumbel(key, tokens), -jnp.inf)
        score = scores.max(1)
        token = jnp.where(scores == score[:, None], tokens, logits.shape[1] - 1).min(1)
        return jnp.where(score > best[0], score, best[0]), jnp.where(score > best[0], token, best[1])

    start = jnp.full(rows, -jnp.inf, jnp.float32), jnp.zeros(rows, jnp.int32)
    return lax.fori_loop(0, (ends[:, -1].max() + block - 1) // block, visit, start)[1], cut


def top_k(groups: Array, peaks: Array, k: int) -> tuple[Array, Array]:
    """As `lax.top_k`, which on a GPU sorts the whole row. The k best lie in the k groups with the best peaks."""
    if not 0 < k < peaks.shape[1]:
        return lax.top_k(groups.reshape(len(groups), -1), k)
    best = lax.top_k(peaks, k)[1].sort(axis=1)  # In order, so that ties still go to the lower token.
    top, places = lax.top_k(jnp.take_along_axis(groups, best[:, :, None], axis=1).reshape(len(groups), -1), k)
    return top, jnp.take_along_axis(best, places // GROUP, axis=1) * GROUP + places % GROUP


def _cut(groups: Array, peaks: Array, rules: Rules) -> Cut:
    """All that is above the k-th logit is among the FEW best, but any number of tokens may tie with it."""
    is_greedy, (best, _) = rules.temperature == 0, top_k(groups, peaks, FEW)
    k = jnp.where(is_greedy, 1, jnp.clip(rules.top_k, 1, FEW))[:, None]
    mass = jnp.exp(rules.tempered(best, best[:, :1]))

    def level(rank: Array) -> tuple[Array, Array, Array, Array]:
        """At a rank [S, 1]: the logit, its mass, the mass above it, and each group's count of ties with it."""
        logit, own = (jnp.take_along_axis(each, rank, axis=1) for each in (best, mass))
        above = jnp.where(best > logit, mass, 0).sum(1, keepdims=True)
        return logit, own, above, (groups == logit[:, :, None]).sum(2, dtype=jnp.int32)

    _, own, above, ties = level(k - 1)
    wanted = jnp.maximum(rules.top_p[:, None] * (above + own * ties.sum(1, keepdims=True)), 0.5)  # The best weighs 1.
    wanted = jnp.where(is_greedy[:, None], 0.5, jnp.where(rules.top_p[:, None] < 1, wanted, jnp.inf))
    floor, own, above, ties = level(jnp.minimum((jnp.cumsum(mass, axis=1) < wanted).sum(1, keepdims=True), k - 1))

    def is_kept(earlier: Array) -> Array:
        return (earlier == 0) | (above + earlier * own < wanted)

    earlier = jnp.cumsum(ties, axis=1) - ties
    group = jnp.where((ties > 0) & is_kept(earlier), jnp.arange(ties.shape[1]), 0).max(1, keepdims=True)
    tied = jnp.take_along_axis(groups, group[:, :, None], axis=1)[:, 0] == floor
    earlier = jnp.take_along_axis(earlier, group, axis=1) + jnp.cumsum(tied, axis=1) - tied
    last = jnp.where(tied & is_kept(earlier), group * GROUP + jnp.arange(GROUP), 0).max(1).astype(jnp.int32)
    return Cut(jnp.where(is_greedy | has_few(rules.top_k), floor[:, 0], -jnp.inf), last)


def _gumbel(key: tuple[Array, Array], tokens: Array) -> Array:
    high, low = threefry2x32_p.bind(key[0][:, None], key[1][:, None], *jnp.uint32([0 * tokens, tokens]))
    uniform = lax.bitcast_convert_type((high ^ low) >> 9 | 0x3F800000, jnp.float32) - 1
    return -jnp.log(-jnp.log(jnp.maximum(uniform, jnp.finfo(jnp.float32).tiny)))
