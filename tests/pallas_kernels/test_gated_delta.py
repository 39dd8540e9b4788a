"""One suite for every backend of the gated delta rule. `test_gated_delta_state.py` covers its slots."""

import jax
import numpy as np
import pytest

from pallas_kernels.backend import Backend
from pallas_kernels.gated_delta import GatedNorm, gated_delta, tiles
from tests.support.delta_cases import DELTA_CASES, MIXED, assert_close, assert_matches_reference, delta_inputs, run


def test_reference_matches_numpy():
    inputs = delta_inputs(MIXED, tokens=128)
    qkv, a, b, a_log, dt_bias, state = (array.astype(np.float64) for array in inputs[:-1])
    starts, lengths, slots = map(np.asarray, inputs.batch[:3])
    q, k, v = qkv[:, :64].reshape(-1, 2, 32), qkv[:, 64:128].reshape(-1, 2, 32), qkv[:, 128:].reshape(-1, 6, 16)
    q, k = (x / np.sqrt((x**2).sum(2, keepdims=True) + 1e-6) for x in (q, k))
    out = np.zeros(v.shape)
    for start, end, length, slot in zip(starts, starts[1:], lengths[: len(MIXED)], slots, strict=False):
        if length == end - start:
            state[slot] = 0
        for head, memory in enumerate(state[slot]):
            for token in range(start, end):
                key, beta = k[token, head // 3], 1 / (1 + np.exp(-b[token, head]))
                memory *= np.exp(-np.exp(a_log[head]) * np.log1p(np.exp(a[token, head] + dt_bias[head])))
                memory += np.outer(key, beta * (v[token, head] - key @ memory))
                out[token, head] = q[token, head // 3] @ memory / np.sqrt(32)
    assert_close(run(inputs, None), (out, state), inputs)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] if "float16" in name else []) for name in DELTA_CASES]
)
def test_matches_reference(backend, name):
    """The 16-bit cases have shapes of their own, which take seconds to compile."""
    assert_matches_reference(delta_inputs(**DELTA_CASES[name]), backend)


def test_the_gated_norm_follows_in_decodes_and_prefills_alike(backend):
    inputs, rng = delta_inputs(MIXED, tokens=128), np.random.default_rng(1)
    gate, weight = rng.standard_normal((128, 6, 16), np.float32), rng.standard_normal(16, np.float32)
    y, state = run(inputs, None)
    expected = y / np.sqrt((y * y).mean(2, keepdims=True) + 1e-4) * weight * gate / (1 + np.exp(-gate))
    assert_close(run(inputs, backend, norm=GatedNorm(gate.reshape(128, -1), weight, 1e-4)), (expected, state), inputs)


@pytest.mark.slow
def test_more_prefills_than_lanes(backend):
    assert_matches_reference(delta_inputs([(17, 17), (18, 30), (19, 19), (40, 41), (17, 18)], tokens=128), backend)


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.parametrize("capability", [80, 100, 120])
def test_tiles_of_other_gpus(capability):
    assert_matches_reference(delta_inputs(MIXED, heads=2, value_dim=64), Backend("interpret", capability))


@pytest.mark.slow
@pytest.mark.triton
def test_float32_tiles_of_a_gpu(monkeypatch):
    """The interpreter otherwise keeps the 16-bit tiles."""
    monkeypatch.setitem(tiles.SIXTEEN_BIT, 90, tiles.FLOAT32._replace(scan_columns=16))
    inputs = delta_inputs(MIXED, heads=2, value_dim=32)
    got = jax.jit(lambda *arguments: gated_delta(*arguments, backend=Backend("interpret")))(*inputs)
    assert_close(got, run(inputs, None), inputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"qkv": np.zeros((2, 225), np.float32)}, "does not fit"),
        ({"qkv": np.zeros((2, 2 * 4 * 32 + 96), np.float32)}, "does not fit"),
        ({"b": np.zeros((2, 2), np.float32)}, r"b must be float32 of shape \(2, 6\)"),
        ({"a_log": np.zeros(6, np.float16)}, "a_log must be float32"),
        ({"state": np.zeros((2, 6, 32, 16), np.float16)}, "state must be float32"),
        ({"norm": GatedNorm(np.zeros((2, 96)), np.zeros(96), 1)}, r"do not fit outputs of shape \(2, 6, 16\)"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        gated_delta(**delta_inputs([(2, 2)])._asdict() | change, backend=Backend("xla"))


@pytest.mark.triton
def test_keys_too_large_for_the_kernels_are_named():
    with pytest.raises(ValueError, match="key sizes up to 128, not 256"):
        gated_delta(*delta_inputs([(1, 1)], key_dim=256), backend=Backend("interpret"))
