"""The draw against a sort and JAX's own noise for the whole vocabulary."""

import functools
import itertools

import jax
import numpy as np
import pytest

from devtools.no_device import build_kernels
from pallas_kernels.backend import Backend
from pallas_kernels.draw import Rules, draw, grouped
from tests.support.kernel_backends import TRITON, XLA
from tests.support.sorting import kept_by_sorting
from tests.support.targets import assert_suits, in_ci_only_on

each_backend = pytest.mark.parametrize(
    "backend", [XLA, pytest.param(TRITON, marks=pytest.mark.triton)], ids=lambda backend: backend.name
)
# temperature, min_p, top_k, top_p
RULES = [(0, 0, 0, 1), (1, 0, 0, 1), (0.7, 0.0713, 0, 1), (2, 0, 1, 1), (2, 0, 20, 1), (1, 0, 64, 1e-9)]
RULES += [(0.7, 0, 20, 0.81371), (1, 0, 64, 0.99013), (0.3, 0.0713, 7, 0.61131)]


@functools.partial(jax.jit, static_argnums=2)
def run(logits, rules, backend):
    tokens, cut = draw(logits, grouped(logits).max(2), rules, backend=backend)
    return tokens, cut.keeps(logits, np.arange(logits.shape[1]))


@functools.partial(jax.jit, static_argnums=1)
def noise(rules, vocab):
    def one(high, low, position):
        key = jax.random.fold_in(jax.random.wrap_key_data(jax.numpy.stack([high, low])), position)
        return jax.random.gumbel(key, (vocab,))

    return jax.vmap(one)(rules.seed_high, rules.seed_low, rules.position)


def hard_rows(vocab):
    """Logits with no ties, some, ties in every group, the best side by side, and fewer allowed tokens than top_k."""
    rng, ids = np.random.default_rng(0), np.arange(vocab)
    normal = rng.normal(-3, 2, vocab)
    kinds = normal, normal.round(), 0 * normal, np.where(ids % 3000 == 7, 9, normal.clip(None, -2)), ids / 300
    kinds += (np.where(ids % 2999 == 17, normal, -np.inf),)
    logits, settings = (np.float32(each) for each in zip(*itertools.product(kinds, RULES), strict=True))
    temperature, min_p, top_k, top_p = settings.T
    seeds, positions = rng.integers(2**32, size=(2, len(logits)), dtype=np.uint32), np.int32(ids[: len(logits)])
    return logits, Rules(temperature, min_p, np.int32(top_k), top_p, *seeds, np.resize(positions, len(logits)))


@each_backend
@pytest.mark.parametrize("vocab", [9001, pytest.param(40, marks=pytest.mark.slow)])
def test_matches_a_sort_and_noise_for_every_token(backend, vocab):
    logits, rules = hard_rows(vocab)
    (tokens, keeps), gumbel = jax.device_get(run(logits, rules, backend)), np.asarray(noise(rules, vocab))
    for row, (own, temperature, min_p, top_k, top_p) in enumerate(zip(logits, *rules[:4], strict=True)):
        if temperature == 0:
            assert tokens[row] == own.argmax()
            continue
        kept = kept_by_sorting(own, temperature, min_p, min(top_k, vocab), top_p)
        assert tokens[row] == np.where(kept, own / temperature + gumbel[row], -np.inf).argmax(), row
        np.testing.assert_array_equal(keeps[row] & kept_by_sorting(own, temperature, min_p, 0, 1), kept)


@each_backend
def test_matches_itself_beside_rows_that_are_not_finite(backend):
    logits, rules = hard_rows(9001)
    spoiled, count = logits.copy(), len(RULES)
    spoiled[:count, 300], spoiled[count : 2 * count, 300] = np.nan, np.inf
    spoiled[2 * count : 3 * count], spoiled[3 * count : 4 * count] = np.nan, -np.inf
    tokens = np.asarray(run(spoiled, rules, backend)[0])
    assert 0 <= tokens.min() <= tokens.max() < 9001
    np.testing.assert_array_equal(tokens[4 * count :], np.asarray(run(logits, rules, backend)[0])[4 * count :])


@pytest.mark.triton
def test_the_kernel_reads_only_the_groups_that_can_hold_a_top_k(monkeypatch):
    from pallas_kernels.runtime.triton_interpreter import _Memory

    def counted(memory, addresses, locate=_Memory._locate):
        name, flat, index = locate(memory, addresses)
        read.update(index.tolist() if name == "logits" else ())
        return name, flat, index

    monkeypatch.setattr(_Memory, "_locate", counted)
    (logits, rules), read = hard_rows(9001), set()
    jax.block_until_ready(run(logits, rules, Backend("interpret")))
    by_row = np.bincount(np.array(list(read)) // 9001)
    for count, (temperature, _, top_k, _) in zip(by_row, RULES, strict=False):  # the rows with no ties
        assert 0 < count <= (128 * max(top_k, 1) if top_k or not temperature else 9001)


@pytest.mark.triton
@pytest.mark.slow
@in_ci_only_on(90)
def test_it_compiles_to_code_that_fits_each_gpu(capability):
    logits, rules = jax.ShapeDtypeStruct((len(RULES) * 6, 248320), "float32"), hard_rows(40)[1]
    (kernel,) = build_kernels(functools.partial(run, backend=Backend("triton", capability)), logits, rules)
    assert_suits(kernel, capability)
    assert kernel.spilled_bytes == 0, kernel
