"""One suite for every backend and layout of the dense product."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from pallas_kernels.backend import Backend
from pallas_kernels.matmul import Matrix, linear, matmul, reference, unpacked, xla
from pallas_kernels.matmul.check import BLOCK_FP8, INT4, NVFP4
from pallas_kernels.sample import totals
from tests.support.kernel_backends import TRITON
from tests.support.moe_cases import (
    LAYOUTS,
    LINEAR_CASES,
    TOLERANCE,
    dequantized,
    fp8,
    linear_inputs,
    packed,
    relative_error,
    shaped,
)

XLA = Backend("xla")
CASES = [pytest.param(name, marks=[pytest.mark.slow] * (name == "prompt")) for name in LINEAR_CASES]


def run(backend, x, matrix):
    return jax.jit(matmul, static_argnames=("dtype", "backend"))(x, matrix, dtype=x.dtype, backend=backend)


def test_the_reference_matches_numpy():
    x, matrix = linear_inputs(tokens=3, outputs=40, inputs=70, layout=fp8(16, 32))
    assert relative_error(jax.jit(reference.matmul)(x, matrix), x @ dequantized(matrix).T) <= TOLERANCE["float32"]


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(backend, name):
    x, matrix = linear_inputs(**LINEAR_CASES[name])
    got, expected = run(backend, x, matrix), jax.jit(reference.matmul)(x, matrix)
    assert (got.shape, got.dtype) == (expected.shape, x.dtype)
    assert relative_error(got, expected) <= TOLERANCE[got.dtype.name]


def test_scales_are_used_as_stored(backend):
    """Kernels that round scales up to powers of two cost Qwen3.5 about 12 points of GSM8K."""
    matrix = packed(np.random.default_rng(0), (256, 256), BLOCK_FP8)
    matrix.scales[:] = [[0.3, 0.7], [1.1, 1.9]]
    np.testing.assert_array_equal(run(backend, np.eye(256, dtype="float32"), matrix), np.float32(dequantized(matrix).T))


@pytest.mark.parametrize("capability", [80, 90])
def test_every_finite_code_is_exact(backend, capability):
    """sm_80 has no e4m3 type, and decodes with shifts."""
    codes = np.arange(256, dtype=np.uint8).reshape(8, 32)
    codes[codes & 0x7F == 0x7F] = 0
    matrix = Matrix(codes, np.ones((1, 1), np.float32), layout=BLOCK_FP8)
    got = run(Backend(backend.name, capability), np.eye(32).astype("bfloat16"), matrix)
    np.testing.assert_array_equal(np.asarray(got, np.float64), dequantized(matrix).T)


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_weight_of_a_layout_comes_out_as_it_is_defined(backend, name):
    """Each token picks one input, so in float32 nothing but a scale's product is rounded."""
    layout, inputs = LAYOUTS[name]
    _, matrix = linear_inputs(tokens=1, outputs=40, inputs=inputs, layout=layout)
    x, expected = np.eye(inputs, dtype=np.float32), dequantized(matrix).T
    np.testing.assert_allclose(run(backend, x, matrix), expected, rtol=2**-23)
    if backend == XLA:
        np.testing.assert_allclose(jax.jit(reference.dequantize)(matrix).T, expected, rtol=2**-23)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        (XLA, "bfloat16"),
        pytest.param(Backend("interpret", 80), "bfloat16", marks=pytest.mark.triton),
        pytest.param(Backend("interpret", 80), "float16", marks=[pytest.mark.triton, pytest.mark.heavy]),
    ],
    ids=lambda each: getattr(each, "name", each),
)
@pytest.mark.parametrize("name", LAYOUTS)
def test_16_bit_activations_round_no_weight(backend, dtype, name):
    """A small step has methods of its own. Its float32 result would show a weight that was rounded to 16 bits."""
    layout, inputs = LAYOUTS[name]
    x, matrix = linear_inputs(tokens=3, outputs=40, inputs=inputs, layout=layout, dtype=dtype)
    got = jax.jit(functools.partial(matmul, backend=backend))(x, matrix)
    assert relative_error(got, np.asarray(x, float) @ dequantized(matrix).T) <= TOLERANCE["float32"]


@pytest.mark.triton
@pytest.mark.parametrize("name", ["FP8 by channel", "INT4 with zero points", "NVFP4 with a padded row"])
def test_a_long_prefill_rounds_each_weight_once_and_a_shorter_one_never(name):
    """Each token picks one input, so the float32 result is the weight as it was multiplied."""
    layout, inputs = LAYOUTS[name]
    _, matrix = linear_inputs(tokens=1, outputs=40, inputs=inputs, layout=layout)
    product = jax.jit(functools.partial(matmul, backend=TRITON, may_unpack=True))
    exact, x = np.float32(dequantized(matrix).T), np.eye(unpacked.LEAST_TOKENS, inputs).astype("bfloat16")
    np.testing.assert_array_equal(product(x, matrix)[:inputs], np.float32(exact.astype("bfloat16")))
    np.testing.assert_allclose(product(x[:inputs], matrix), exact, rtol=2**-23)


@pytest.mark.triton
def test_a_long_prefill_keeps_its_activation_and_its_side():
    x, matrix = linear_inputs(tokens=unpacked.LEAST_TOKENS, outputs=32, inputs=64)
    arrays = x, matrix, Matrix(np.asarray(x)[:5]), np.asarray(x)[::-1]
    got = jax.jit(lambda *arrays: totals(linear(*arrays, finish="silu", backend=TRITON, may_unpack=True)))(*arrays)
    expected = jax.jit(functools.partial(reference.linear, finish="silu"))(*arrays)
    assert max(relative_error(*pair) for pair in zip(got, expected, strict=True)) <= TOLERANCE["float32"]


def test_a_nan_stays_in_its_token(backend):
    x, matrix = linear_inputs(**LINEAR_CASES["ragged blocks"])
    x = np.array(x)
    x[1, 0] = np.nan
    np.testing.assert_array_equal(np.isnan(run(backend, x, matrix)).mean(1), [0, 1, 0, 0])


@pytest.mark.parametrize(("outputs", "layout"), [(160, fp8(16, 32)), (150, fp8(16, 32)), (151, INT4), (160, NVFP4)])
def test_xla_in_bands(monkeypatch, outputs, layout):
    monkeypatch.setattr(xla, "BAND_ELEMENTS", 48 * 70)
    x, matrix = linear_inputs(tokens=2, outputs=outputs, inputs=70, layout=layout)
    assert relative_error(run(XLA, x, matrix), np.asarray(x) @ dequantized(matrix).T) <= TOLERANCE["float32"]


@pytest.mark.slow
@pytest.mark.parametrize("layout", [BLOCK_FP8, INT4, NVFP4], ids=str)
@pytest.mark.optimised
def test_xla_never_widens_a_whole_weight(layout):
    layer = jax.jit(functools.partial(matmul, backend=XLA))
    compiled = layer.lower(jax.ShapeDtypeStruct((1, 2048), "bfloat16"), shaped((12288, 2048), layout)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 << 20  # With a byte for each weight, it would be 24 MiB.


def test_misfits_are_refused():
    x, matrix = linear_inputs(**LINEAR_CASES["ragged blocks"])
    for change, message in [
        ({"inputs": 150}, "do not fit"),
        ({"layout": fp8(64, 128)}, r"needs float32 scales \(3, 4\)"),
        ({"layout": dataclasses.replace(BLOCK_FP8, code="int8", has_zeros=True)}, "needs uint8 zeros"),
        ({"scales": np.asarray(matrix.scales, np.float16)}, "float32 scales"),
    ]:
        with pytest.raises(ValueError, match=message):
            matmul(x, dataclasses.replace(matrix, **change), backend=XLA)
