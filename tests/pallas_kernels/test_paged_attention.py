"""One suite for every attention backend."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import cpu
from pallas_kernels.backend import Backend
from pallas_kernels.kv_write import Heads
from pallas_kernels.kv_write.reference import rotate_and_write
from pallas_kernels.paged_attention import paged_attention, reference, self_attention, xla_decode
from pallas_kernels.partial_sums import PartialSums
from tests.support.kernel_backends import NATIVE, TRITON, every_backend, every_backend_and_case
from tests.support.kernel_cases import ATTENTION_CASES, MIXED, TOLERANCE, attention_inputs, sized_for


@functools.cache
def compiled(backend, scale, window):
    """`backend` None is the reference."""
    function = functools.partial(paged_attention, backend=backend) if backend else reference.paged_attention
    return jax.jit(functools.partial(function, scale=scale, window=window))


def attend(inputs, backend, window=None):
    """The live rows, in float32."""
    out = compiled(backend, inputs.q.shape[2] ** -0.5, window)(*inputs)
    assert (out.shape, out.dtype) == (inputs.q.shape, inputs.q.dtype)
    return np.asarray(out).astype(np.float32)[: np.asarray(inputs.batch.query_starts)[-1]]


def assert_matches_reference(inputs, backend, window=None):
    got, expected = attend(inputs, backend, window), attend(inputs, None, window)
    np.testing.assert_allclose(got, expected, rtol=0, atol=TOLERANCE[inputs.q.dtype.name], equal_nan=False)


@pytest.mark.parametrize(("window", "images"), [(None, []), (1, []), (40, [(5, 60)])])
def test_reference_matches_dense_attention(window, images):
    inputs = attention_inputs(MIXED, tokens=128, window=window, images=images)
    q, pool, table, (starts, lengths, rows, *_) = jax.tree.map(np.asarray, inputs)
    expected = np.zeros(q.shape)[: starts[-1]]
    for start, end, length, row in zip(starts, starts[1:], lengths, rows, strict=False):
        cache = np.concatenate(pool[table[row]], axis=2).astype(np.float64)  # [2, N, slots, K]
        for token in range(start, end):
            stop = length - (end - token) + 1
            ahead = next((after - token - 1 for first, after in images if first <= token < after), 0)
            for head in range(4):
                keys, values = cache[:, head // 2, max(stop - (window or stop), 0) : stop + ahead]
                weights = np.exp(keys @ q[token, head] / 4)
                expected[token, head] = weights @ values / weights.sum()
    np.testing.assert_allclose(attend(inputs, None, window), expected, rtol=0, atol=2e-6, equal_nan=False)


@every_backend_and_case(
    ATTENTION_CASES,
    quick=["window of 40"],
    slow=[
        "mixed",
        "drafts across parts",
        "drafts over two tiles",
        "chunk of a prompt",
        "window of 300",
        "large pages",
        "head size 256",
        "images in a window",
    ],
)
def test_matches_reference(backend, name):
    case = sized_for(backend, ATTENTION_CASES[name])
    assert_matches_reference(attention_inputs(**case), backend, case.get("window"))


DECODE_STEPS = {
    "gated drafts, over two tiles and across parts": (
        {"sequences": [(5, 258), (1, 1), (3, 700), *[(4, 18)] * 3], "tokens": 24, "heads": 7, "kv_heads": 1, "dim": 24},
        Heads(7, gated=True, eps=0.1, offset=1),
    ),
    "keys as values, in a window with an image": (
        {"sequences": [(12, 140), (1, 30)], "images": [(2, 11)], "window": 3, "heads": 8},
        Heads(8, projects="k", eps=0.1, value_eps=0.1),
    ),
    "another layer's cache, and no merge": (
        {"sequences": [(1, 200 + n) for n in range(16)], "window": 190},
        Heads(4, projects=""),
    ),
}


@pytest.mark.triton
@pytest.mark.parametrize("name", DECODE_STEPS)
def test_matches_reference_when_a_decode_rotates_writes_and_gates(name):
    (case, heads), rng = DECODE_STEPS[name], np.random.default_rng(0)
    q, pool, table, batch = attention_inputs(**case)
    (tokens, _, dim), live, longest = q.shape, int(batch.query_starts[-1]), max(n for n, _ in case["sequences"])
    row, position = jax.jit(jax.vmap(batch.locate))(np.arange(live))
    pool, pages, offsets = np.array(pool), np.asarray(table)[row, np.asarray(position) // 16], np.asarray(position) % 16
    if heads.projects:
        pool[pages, :, :, offsets] = np.nan
    slots = np.pad(pages * 16 + offsets, (0, tokens - live), constant_values=-1)
    width = sum(heads.widths(pool.shape[2], dim))
    projected = PartialSums(rng.standard_normal((5 * tokens, width + 8), np.float32) / 3, 5, 8, width)
    angles, weights = rng.uniform(0, 7, (tokens, 1, 4)).astype(np.float32), rng.random((2, dim), np.float32)
    written = np.cos(angles), np.sin(angles), slots, *((None, None) if heads.eps is None else weights), None
    how = {"scale": dim**-0.5, "window": case.get("window")}

    @jax.jit
    def plainly(pool):
        q, pool = rotate_and_write(pool, projected.total(), *written, heads=heads)
        out = reference.paged_attention(q, pool, table, batch, **how)
        gates = projected.total()[:, : 2 * q[0].size].reshape(tokens, -1, 2, dim)[:, :, 1] if heads.gated else np.inf
        return out / (1 + jnp.exp(-gates)), pool

    fused = jax.jit(functools.partial(self_attention, heads=heads, dtype="float32", **how, backend=TRITON))
    (out, got), (expected_out, expected) = (
        fused(pool, projected, *written, table, batch.at_most(longest)),
        plainly(pool),
    )
    np.testing.assert_allclose(out[:live], expected_out[:live], rtol=0, atol=TOLERANCE["float32"], equal_nan=False)
    np.testing.assert_allclose(got, expected, rtol=0, atol=TOLERANCE["float32"])


def test_a_gpus_way_to_sum_pieces_keeps_sequences_apart():
    sequence, parts = np.array([0, 0, 2, 3, 3, 3]), np.arange(24, dtype=np.float32).reshape(6, 2, 2)
    parts[2, 0, 0], expected = np.nan, np.ones((5, 2, 2), np.float32)
    got = jax.jit(xla_decode.add_without_atomics)(expected.copy(), sequence, parts)
    np.add.at(expected, sequence, parts)
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("has_instructions", [False, True])
def test_xla_matches_reference_on_either_kind_of_cpu(has_instructions, monkeypatch):
    monkeypatch.setattr(cpu, "has_bfloat16_products", lambda: has_instructions)
    inputs = attention_inputs(MIXED, dtype="bfloat16")
    attention = functools.partial(paged_attention, backend=Backend("xla"), scale=inputs.q.shape[2] ** -0.5, window=None)
    got, expected = jax.jit(attention, compiler_options=cpu.compiler_options("bfloat16"))(*inputs), attend(inputs, None)
    got = np.asarray(got, np.float32)[: len(expected)]
    np.testing.assert_allclose(got, expected, rtol=0, atol=TOLERANCE["bfloat16"], equal_nan=False)


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@every_backend(pytest.mark.slow)
def test_nan_in_one_sequence_reaches_no_other(backend):
    inputs = attention_inputs(**sized_for(backend, ATTENTION_CASES["mixed"]))
    clean = attend(inputs, backend)
    starts, _, rows = map(np.asarray, inputs.batch[:3])
    q, pool = np.array(inputs.q), np.array(inputs.pool)
    spoiled = np.zeros(len(clean), bool)
    for sequence in (1, 4):  # a prefill whose last tile is not full, and a split decode
        spoiled[starts[sequence] : starts[sequence + 1]] = True
        q[starts[sequence]] = np.nan
        pool[np.asarray(inputs.page_table)[rows[sequence], 0]] = np.nan
    got = attend(inputs._replace(q=jnp.asarray(q), pool=jnp.asarray(pool)), backend)
    assert np.isnan(got[spoiled]).all()
    np.testing.assert_array_equal(got[~spoiled], clean[~spoiled])


@pytest.mark.parametrize("window", [None, 150])
def test_a_native_result_has_the_same_bits_in_any_chunk(window):
    """Down to a decode, whose keys are split over the threads."""
    inputs = attention_inputs([(400, 400)], heads=3, kv_heads=1, dim=40, window=window)
    whole = attend(inputs, NATIVE, window)
    for start, end in [(399, 400), (255, 256), (120, 137), (3, 390)]:
        starts, lengths = np.minimum(inputs.batch.query_starts, end - start), np.minimum(inputs.batch.kv_lengths, end)
        batch = inputs.batch._replace(query_starts=starts, kv_lengths=lengths)
        chunk = inputs._replace(q=np.roll(inputs.q, -start, axis=0), batch=batch)
        np.testing.assert_array_equal(attend(chunk, NATIVE, window), whole[start:end])


@every_backend(pytest.mark.slow)
def test_scores_far_beyond_the_range_of_exp(backend):
    inputs = attention_inputs(**sized_for(backend, ATTENTION_CASES["mixed"]))
    # Whole numbers make the scores exact, up to some thousands, so that only the softmax is under test.
    inputs = inputs._replace(q=jnp.round(inputs.q) * 1024, pool=jnp.round(inputs.pool))
    np.testing.assert_allclose(attend(inputs, backend), attend(inputs, None), rtol=0, atol=2e-5, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 130])
@every_backend(pytest.mark.heavy)
def test_random_batches(backend, window):
    rng, shape = np.random.default_rng(0), sized_for(backend, {"heads": 3, "kv_heads": 1})
    for seed in range(10):
        queries = rng.choice([1, 1, 1, 2, 5, 16, 17, 43, 64], rng.integers(1, 4))
        sequences = [(int(n), int(n + rng.integers(600))) for n in queries]
        inputs = attention_inputs(sequences, tokens=192, **shape, window=window, seed=seed)
        # One shape for all seeds, so that each backend compiles once.
        pool = jnp.pad(inputs.pool, [(0, 128 - len(inputs.pool))] + [(0, 0)] * 4)
        table = jnp.pad(inputs.page_table, [(0, n - m) for n, m in zip((5, 42), inputs.page_table.shape, strict=True)])
        assert_matches_reference(inputs._replace(pool=pool, page_table=table), backend, window)


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.parametrize(("capability", "dim"), [(80, 128), (80, 256), (100, 128), (100, 512), (120, 512)])
def test_tiles_of_other_gpus(capability, dim):
    inputs = attention_inputs([(1, 700), (80, 300)], dim=dim, window=200)
    assert_matches_reference(inputs, Backend("interpret", capability), window=200)


@pytest.mark.slow
@pytest.mark.triton
def test_split_as_finely_as_on_a_gpu(monkeypatch):
    """More parts than the merge takes in one turn."""
    monkeypatch.setattr(Backend, "multiprocessors", 132)
    assert_matches_reference(attention_inputs([(2, 8200), (1, 90)], kv_heads=1, dim=128), Backend("interpret"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.zeros((2, 3, 16), np.float32)}, "do not fit"),
        ({"q": np.zeros((2, 4, 16), np.float16)}, "float16 but the pool is float32"),
        ({"pool": np.zeros((2, 2, 2, 24, 16), np.float32)}, "power of two"),
        ({"window": 0}, "window"),
        ({"scale": 0.0}, "scale"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = attention_inputs([(2, 2)])._asdict() | {"scale": 1.0, "window": None} | change
    with pytest.raises(ValueError, match=message):
        paged_attention(**arguments, backend=Backend("xla"))
