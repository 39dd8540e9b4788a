"""How the gated delta rule and its convolution treat their slots, on every backend."""

import re

import jax
import numpy as np
import pytest

from pallas_kernels.backend import Backend
from pallas_kernels.batch import Drafts
from tests.support.delta_cases import MIXED, assert_close, conv_inputs, delta_inputs, operation, run
from tests.support.kernel_backends import NATIVE, ON_CPU
from tests.support.kernel_cases import ragged_batch

pytestmark = pytest.mark.parametrize("make", [conv_inputs, delta_inputs], ids=["conv", "delta"])

PER_TOKEN = ("x", "qkv", "a", "b")


def map_tokens(function, inputs):
    return inputs._replace(**{name: function(getattr(inputs, name)) for name in inputs._fields if name in PER_TOKEN})


def test_a_prompt_in_pieces_gives_what_it_gives_whole(backend, make):
    whole = make([(120, 120)], tokens=128)
    state, pieces, done = whole.state, [], 0
    for size in (1, 2, 1, 67, 3, 2, 44):
        piece = map_tokens(lambda array, done=done: np.roll(array, -done, axis=0), whole)
        done += size
        out, state = run(piece._replace(state=state, batch=ragged_batch([(size, done)], [0], 8)), backend)
        pieces.append(out[:size])
    got, expected = (np.concatenate([*pieces, out[-8:]]), state), run(whole, backend)
    assert_close(got, expected, whole)
    if backend == NATIVE:
        np.testing.assert_equal(got, expected)


def test_a_used_slot_gives_what_a_clean_one_gives(backend, make):
    inputs = make([(1, 1), (2, 2), (20, 20)], tokens=128)
    slots = np.asarray(inputs.batch.table_rows)[:3]
    clean_out, clean_state = run(inputs._replace(state=np.zeros_like(inputs.state)), backend)
    assert np.isfinite(clean_out[:23]).all()
    out, state = run(inputs._replace(state=np.full_like(inputs.state, np.inf)), backend)
    np.testing.assert_array_equal(out[:23], clean_out[:23])
    np.testing.assert_array_equal(state[slots], clean_state[slots])


def test_nan_in_one_sequence_reaches_no_other(backend, make):
    inputs = make(MIXED, tokens=128)
    starts, _, slots = map(np.asarray, inputs.batch[:3])
    clean_out, clean_state = run(inputs, backend)
    for spoiled in ([0, 2, 4, 6], [1, 3, 5]):
        tokens = np.repeat(np.isin(np.arange(8), spoiled), np.diff(starts))
        mask = np.pad(tokens, (0, 128 - len(tokens)))[:, None]
        state = inputs.state.copy()
        state[slots[spoiled]] = np.nan
        bad = map_tokens(lambda array, mask=mask: np.where(mask, np.nan, array), inputs)
        out, state = run(bad._replace(state=state), backend)
        assert np.isnan(out[: len(tokens)][tokens]).all()
        np.testing.assert_array_equal(out[: len(tokens)][~tokens], clean_out[: len(tokens)][~tokens])
        np.testing.assert_array_equal(np.delete(state, slots[spoiled], 0), np.delete(clean_state, slots[spoiled], 0))


def empty_drafts(inputs, most):
    """The slots hold NaN, which nothing may read."""
    entry = (
        inputs.state.shape[2:] if inputs.state.ndim == 3 else (inputs.state.shape[1], sum(inputs.state.shape[2:]) + 1)
    )
    none = np.zeros(len(inputs.batch.kv_lengths), np.int32)
    return Drafts(none, none, np.full((len(inputs.state), most, *entry), np.nan, np.float32))


def check_drafts(make, backend, **shape):
    """Three sequences decode beside a prompt, each with (drafts, accepted) in a step, or None to sit it out."""
    whole = make([(40, 45), (40, 41), (40, 90)], tokens=128, **shape)
    slots, firsts, done = np.asarray(whole.batch.table_rows)[:3], np.array([5, 1, 50]), np.zeros(3, int)
    script = [
        [(8, 8), (3, 0), (1, 1)],
        [(8, 2), None, (0, 0)],
        [None, (8, 7), (2, 2)],
        [(0, 0), (5, 1), None],
        [(4, 4), (2, 0), (8, 3)],
        [(0, 0), (0, 0), (0, 0)],
    ]
    state, held, owed = whole.state, empty_drafts(whole, 8).held, np.zeros(3, np.int32)
    spare, got = np.setdiff1d(np.arange(len(state)), slots)[0], np.zeros_like(run(whole, backend)[0])
    for turn in script:
        rows = [row for row in range(3) if turn[row]]
        drafts, accepted = np.array([turn[row] for row in rows], np.int32).T
        # Rejected drafts, the prompt and padding are all NaN, as the last of `whole`'s tokens is.
        runs = [
            [*(40 * row + done[row] + np.arange(1 + right)), *[127] * (count - right)]
            for row, count, right in zip(rows, drafts, accepted, strict=True)
        ]
        tokens = np.concatenate([*runs, [127] * 128])[:128]
        sequences = [(len(own), firsts[row] + done[row] + len(own)) for row, own in zip(rows, runs, strict=True)]
        batch = ragged_batch([*sequences, (20, 20)], [*slots[rows], spare], 8)
        step = map_tokens(lambda array, tokens=tokens: array[tokens], whole)._replace(state=state, batch=batch)
        columns = (np.pad(column, (0, 8 - len(rows))) for column in (drafts, owed[rows]))
        out, state, held = run(step, backend, drafts=Drafts(*columns, held))
        got[tokens], owed[rows] = out, accepted
        done[rows] += 1 + accepted
    stood = np.concatenate([40 * row + np.arange(done[row]) for row in range(3)])
    plain = map_tokens(lambda array: array[np.r_[stood, [127] * 128][:128]], whole)
    plain = plain._replace(batch=ragged_batch(list(zip(done, firsts + done, strict=True)), slots, 8))
    state = state.copy()
    state[spare] = whole.state[spare]
    assert_close((got[np.r_[stood, [127] * 128][:128]], state), run(plain, None), plain)
    assert np.isnan(np.delete(held, slots, 0)).all()
    if backend == NATIVE:  # Neither drafts, nor neighbours, nor where the steps end, change a bit.
        out, expected_state = run(plain, backend)
        np.testing.assert_equal((got[stood], state), (out[: len(stood)], expected_state))


def test_state_follows_just_the_accepted_drafts(backend, make):
    check_drafts(make, backend)


@pytest.mark.skipif(not ON_CPU, reason="the native kernels are for a CPU")
def test_so_it_does_in_whole_strips_of_the_native_kernels(make):
    check_drafts(make, NATIVE, dtype="bfloat16", **{"channels": 520} if make is conv_inputs else {"value_dim": 128})


@pytest.mark.skipif(not ON_CPU, reason="the native kernels are for a CPU")
@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("query_starts", [0, 3, 3], "outside the step's tokens"),
        ("table_rows", [4, 0], "outside the state"),
        ("counts", [2, 0], "more drafts than a slot holds"),
        ("accepted", [3, 0], "more drafts than a slot holds"),
    ],
)
def test_the_native_kernels_refuse_to_leave_their_buffers(make, field, value, message):
    inputs = make([(2, 9)])
    batch, drafts = (
        each._replace(**{field: np.int32(value)}) if field in each._fields else each
        for each in (inputs.batch, empty_drafts(inputs, 2))
    )
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        run(inputs._replace(batch=batch), NATIVE, drafts=drafts)


@pytest.mark.slow
def test_so_it_does_in_the_reference(make):
    check_drafts(make, None)


@pytest.mark.parametrize(
    "change", [{"counts": np.zeros(2, np.int32)}, {"accepted": np.zeros(1, bool)}, {"held": np.zeros((3, 2, 7), "f")}]
)
def test_drafts_that_do_not_fit_are_named(make, change):
    inputs = make([(1, 2)])
    with pytest.raises(ValueError, match=f"the drafts' {next(iter(change))} must be"):
        run(inputs, Backend("xla"), drafts=empty_drafts(inputs, 2)._replace(**change))


@pytest.mark.parametrize(("tokens", "most"), [(1, 0), pytest.param(2, 0, marks=pytest.mark.slow), (64, 0), (8, 3)])
@pytest.mark.optimised
def test_xla_never_copies_the_pool(make, tokens, most):
    inputs = make([(1, 2)], tokens=tokens, dtype="bfloat16")
    pools = [inputs.state, *[empty_drafts(inputs, most).held] * bool(most)]
    pools = [jax.ShapeDtypeStruct((79193, *pool.shape[1:]), np.float32) for pool in pools]  # Nothing else is as long.

    def step(pools, inputs, drafts):
        drafts = drafts._replace(held=pools[1]) if most else None
        return operation(type(inputs), Backend("xla"))(*inputs._replace(state=pools[0]), drafts=drafts)

    compiled = jax.jit(step, donate_argnums=0).lower(pools, inputs, empty_drafts(inputs, 1)).compile()
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == sum(4 * pool.size for pool in pools)
    assert memory.temp_size_in_bytes < pools[0].size // 4
    assert not re.search(r"\[79193,[\d,]*\]\S* copy\(", compiled.as_text())


@pytest.mark.slow
@pytest.mark.triton
def test_slots_past_32_bit_offsets(make, monkeypatch):
    """Kernels find the test's slots at the end of an 8 GiB pool, whose other slots are never touched or resident."""
    from pallas_kernels.runtime import triton_interpreter

    inputs, stock = make([(1, 9), (20, 30)]), triton_interpreter._run_grid
    first = 2**31 // inputs.state[0].size + 1

    def run_grid(kernel, arrays, *rest):
        if "state" not in kernel.arg_names:
            return stock(kernel, arrays, *rest)
        index = kernel.arg_names.index("state")
        small = arrays[index]
        large = np.empty((first + len(small), *small.shape[1:]), small.dtype)
        large[first:] = small
        stock(kernel, [*arrays[:index], large, *arrays[index + 1 :]], *rest)
        small[...] = large[first:]
        return None

    monkeypatch.setattr(triton_interpreter, "_run_grid", run_grid)
    far = inputs._replace(batch=inputs.batch._replace(table_rows=inputs.batch.table_rows + first))
    assert_close(run(far, Backend("interpret")), run(inputs, None), inputs)
