"""Each stage against plain NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxserve.engine.plan import ON_DEVICE
from jaxserve.engine.request import Sampling
from jaxserve.runner import sampling
from jaxserve.runner.upload import SETTINGS, RowTable, settings_record
from tests.support.kernel_backends import XLA
from tests.support.sorting import kept_by_sorting, softmax

VOCAB = 500
keep_top_k, keep_top_p = (jax.jit(stage, static_argnums=2) for stage in (sampling.keep_top_k, sampling.keep_top_p))


def rows_of(*samplings):
    settings = np.array([settings_record(each, each.seed or 0) for each in samplings], SETTINGS)
    plan = np.array([(slot, 0, 1, 0, ON_DEVICE) for slot in range(len(samplings))], np.int32)
    return RowTable(np.concatenate([plan, settings.view(np.int32).reshape(len(samplings), -1)], axis=1))


def empty_state(slots, vocab):
    by_slot = jnp.zeros((slots, 1), int), jnp.zeros(slots, int)
    return sampling.SamplerState(*by_slot, jnp.zeros((slots, vocab), int), jnp.zeros((slots, vocab)))


@jax.jit
def drawn(logits, rows, positions, surveyed=None):
    """The tokens, the download, and which tokens could have been drawn."""
    surveyed, state = surveyed or sampling.survey(logits), empty_state(*logits.shape)
    _, (tokens, download, cut) = sampling.draw(state, surveyed, logits, rows, positions, XLA)
    return tokens, download, jnp.isfinite(sampling.sampled_from(logits, rows, cut))


@pytest.mark.parametrize("bits_per_pass", [1, 4])
@given(
    seed=st.integers(0, 1000),
    spread=st.sampled_from([0.01, 1, 5]),
    ties=st.booleans(),
    temperature=st.sampled_from([0.3, 1, 2]),
    min_p=st.sampled_from([0, 0, 0.07, 1]),
    top_k=st.sampled_from([0, 0, 1, 7, 20, 64, 65, 499]),
    top_p=st.sampled_from([1, 1e-300, 0.31371, 0.90137, 0.99013]),
)
def test_truncation_keeps_what_sorting_keeps(bits_per_pass, seed, spread, ties, temperature, min_p, top_k, top_p):
    logits = np.random.default_rng(seed).normal(0, spread, VOCAB).astype(np.float32)
    logits = logits.round() if ties else logits
    logits[:5] = -np.inf
    rows = rows_of(
        Sampling(1, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p), Sampling(1, temperature=1)
    )
    both = keep_top_p(keep_top_k(np.stack([logits, logits]), rows, bits_per_pass), rows, bits_per_pass)
    tokens, _, kept = drawn(both, rows, np.zeros(2, np.int32), jax.jit(sampling.survey)(np.stack([logits, logits])))
    np.testing.assert_array_equal(kept[0], kept_by_sorting(logits, temperature, min_p, top_k, top_p))
    assert kept[0, tokens[0]]
    np.testing.assert_array_equal(both[1], logits)  # The neighbour asked for nothing.
    np.testing.assert_array_equal(kept[1], np.isfinite(logits))


@pytest.mark.parametrize(("vocab", "top_k"), [(9000, 20), (9000, 64), (40, 64)])
@pytest.mark.parametrize("ties", [False, True])
def test_a_small_top_k_needs_no_other_stage(vocab, top_k, ties):
    logits = np.random.default_rng(0).normal(0, 2, vocab).astype(np.float32)
    logits, all_p = logits.round() if ties else logits, [1e-9, 0.51, 0.9501, 0.9999, 1]
    rows = rows_of(*(Sampling(1, temperature=0.7, top_k=top_k, top_p=top_p) for top_p in all_p))
    expected = [kept_by_sorting(logits, 0.7, 0, min(top_k, vocab), top_p) for top_p in all_p]
    np.testing.assert_array_equal(drawn(np.tile(logits, (5, 1)), rows, np.zeros(5, np.int32))[2], expected)


@pytest.mark.parametrize("vary", ["seed", "position"])
def test_draws_follow_the_tempered_distribution(vary):
    draws, logits = 20_000, np.array([2, 1, 0, -1, 1.5, -np.inf], np.float32)
    rows = rows_of(*(Sampling(1, temperature=0.7, seed=at << 20 if vary == "seed" else 5) for at in range(draws)))
    positions = np.arange(draws, dtype=np.int32) * (vary == "position")
    tokens = np.asarray(drawn(np.tile(logits, (draws, 1)), rows, positions)[0])
    counts, expected = np.bincount(tokens, minlength=6), draws * softmax(logits / 0.7)
    assert counts[5] == 0
    assert ((counts[:5] - expected[:5]) ** 2 / expected[:5]).sum() < 18.5  # chi-squared, 4 degrees, p = 0.001


def test_bias_comes_before_repetition_and_repetition_before_frequency():
    logits = np.array([[1, -1, 1, 1, -4, 1, 1, 1]] * 2, np.float32)
    in_prompt, in_output = np.array([1, 1, 0, 1, 1, 0, 0, 0]), np.array([0, 0, 3, 1, 0, 0, 0, 0])
    bias = np.array([0, 0, 0, 0, 10, -np.inf, 0, 0], np.float32)
    state = empty_state(2, 8)
    for slot in (0, 1):  # The second slot holds an earlier request's tables.
        state, _ = sampling.install(state, slot, 2 * in_output + in_prompt, bias)
    rows = rows_of(Sampling(1, repetition_penalty=2, frequency_penalty=0.25, presence_penalty=1), Sampling(1))
    adjusted = sampling.adjust(logits, rows, state, np.array([-1, -1]))
    adjusted = sampling.forbid(adjusted, np.array([[1 << 6], [0]], np.uint8))
    np.testing.assert_array_equal(adjusted[0], [0.5, -2, -1.25, -0.75, 3, -np.inf, -np.inf, 1])
    np.testing.assert_array_equal(adjusted[1], logits[1])
    forced = sampling.adjust(logits, rows, state, np.array([5, -1]))
    assert np.flatnonzero(np.isfinite(forced[0])).tolist() == [5]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_logit_or_an_empty_row_is_flagged(bad):
    raw = np.array([[0, 1, bad], [0, 1, 2], [0, 1, 2]], np.float32)
    masked = np.where([[True], [False], [True]], raw, -np.inf)
    _, (_, download) = sampling.choose(empty_state(3, 3), raw, masked, rows_of(*[Sampling(1)] * 3))
    assert download[:, 1].tolist() == [1, 2, 0]
    rows = rows_of(*[Sampling(1, temperature=1, top_k=2)] * 3)
    assert drawn(masked, rows, np.zeros(3, np.int32), sampling.survey(masked, raw))[1][:, 1].tolist() == [1, 2, 0]


@pytest.mark.parametrize("alternatives", [1, 5, 20])
def test_the_alternatives_are_those_of_a_stable_sort(alternatives):
    """The rows have ties, their best all together at the end, or fewer allowed tokens than alternatives."""
    noise, ids = np.random.default_rng(0).standard_normal(2001), np.arange(2001)
    raw = np.float32([noise, noise.round() + 9, ids / 100, np.where(ids % 1000, -np.inf, noise)])
    *_, top_ids, top = jax.jit(sampling.score, static_argnums=2)(raw, np.zeros(4, np.int32), alternatives)
    for row, got_ids, got in zip(raw, top_ids, top, strict=True):
        expected = np.argsort(-row, kind="stable")[:alternatives]
        np.testing.assert_array_equal(got_ids, expected)
        np.testing.assert_allclose(np.exp(got), softmax(row)[expected], rtol=1e-5)
