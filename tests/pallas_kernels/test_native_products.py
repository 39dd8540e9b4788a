"""What the native products promise beyond the shared suites, at shapes that reach each method and each ragged edge."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from pallas_kernels.matmul import Matrix, fused_moe, linear
from pallas_kernels.matmul.check import BLOCK_FP8, INT4, NVFP4
from pallas_kernels.matmul.matrix import Layout
from pallas_kernels.runtime import native
from tests.support.kernel_backends import NATIVE, ON_GPU
from tests.support.moe_cases import TOLERANCE, dequantized, moe_inputs, packed, relative_error

pytestmark = pytest.mark.skipif(ON_GPU, reason="the native kernels are for the CPU")

INT4_128 = Layout("int4", (1, 128), "float16")
WEIGHTS = {  # outputs, inputs, layout, dtype
    "bfloat16 in whole tiles": (160, 96, None, "bfloat16"),
    "bfloat16 in several chunks": (38, 1184, None, "bfloat16"),
    "bfloat16, ragged": (202, 41, None, "bfloat16"),
    "float16": (34, 64, None, "float16"),
    "float32": (6, 1056, None, "float32"),
    "FP8 in blocks": (150, 288, BLOCK_FP8, "bfloat16"),
    "INT8": (22, 128, Layout("int8", (1, 64), "float16", has_zeros=True), "float16"),
    "INT4 in float32": (22, 288, INT4, "float32"),
    "INT4 in long runs": (106, 1280, INT4_128, "bfloat16"),
    "INT4 with a group in both halves": (22, 384, INT4_128, "float16"),
    "INT4 in narrow groups": (22, 608, INT4, "bfloat16"),
    "INT4 by channel": (10, 301, Layout("int4", (1, 0), has_zeros=True), "bfloat16"),
    "INT4 with two orders": (22, 256, dataclasses.replace(INT4, orders=2), "bfloat16"),
    "NVFP4": (22, 304, NVFP4, "bfloat16"),
    "NVFP4, widened": (22, 24, Layout("e2m1", (1, 8), "uint8"), "bfloat16"),
}


def operands(name, tokens):
    outputs, inputs, layout, dtype = WEIGHTS[name]
    rng = np.random.default_rng(0)
    x, plain = rng.standard_normal((tokens, inputs)).astype(dtype), rng.standard_normal((outputs, inputs)).astype(dtype)
    return x, packed(rng, (outputs, inputs), layout) if layout else Matrix(plain)


@functools.partial(jax.jit, static_argnames="finish")
def product(x, matrix, finish="sums"):
    return linear(x, matrix, finish=finish, backend=NATIVE)[0].array


@jax.jit
def first_rows(x, matrix, count):
    """One program serves every count, which the kernel treats as it would a step of that size."""
    return linear(x, matrix, finish="sums", backend=NATIVE, live=count)[0].array


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_row_is_right_and_has_the_same_bits_in_any_company(name):
    x, matrix = operands(name, 150)
    whole = np.asarray(first_rows(x, matrix, len(x)))
    assert relative_error(whole, x.astype(float) @ dequantized(matrix).T) <= TOLERANCE["float32"]
    for count in (*range(19), 33):
        got = np.asarray(first_rows(np.roll(x, -100, axis=0), matrix, count))
        np.testing.assert_array_equal(got[:count], whole[100 : 100 + count])
        np.testing.assert_array_equal(got[count:], 0)


def test_nor_does_the_count_of_threads_change_a_bit():
    cases = [(*operands(name, 150), count) for name in ("bfloat16, ragged", "INT4 in long runs") for count in (1, 150)]
    expected = [np.asarray(first_rows(*case)) for case in cases]
    try:
        for threads in (1, 7):
            native.library().start_threads(threads)
            for case, rows in zip(cases, expected, strict=True):
                np.testing.assert_array_equal(first_rows(*case), rows)
    finally:
        native.library().start_threads(native.threads())


@pytest.mark.parametrize("name", ["bfloat16 in whole tiles", "INT4 with two orders", "NVFP4"])
def test_an_activation_pairs_each_gate_with_its_up_row(name):
    x, matrix = operands(name, 3)
    gate, up = np.split(x.astype(float) @ dequantized(matrix).T, 2, axis=1)
    expected = gate * (1 + np.tanh(gate / 2)) / 2 * up
    assert relative_error(product(x, matrix, "silu"), expected) <= TOLERANCE["bfloat16"]


@pytest.mark.parametrize("name", ["FP8 in blocks", "INT4 in long runs", "NVFP4"])
def test_codes_meet_inputs_of_any_likely_size_without_rounding_them(name):
    x, matrix = operands(name, 1)
    sizes = np.float32([[2**-30], [1], [2**30]])
    got = product((x * sizes).astype(x.dtype), matrix) / sizes
    np.testing.assert_array_equal(got, np.tile(got[1], (3, 1)))


@pytest.mark.parametrize("name", ["bfloat16 in whole tiles", "INT4 in narrow groups"])
def test_what_is_not_finite_spoils_its_own_token_alone(name):
    x, matrix = operands(name, 4)
    x[0], x[1, 5], x[2, -1] = 0, np.nan, np.inf
    got = np.asarray(product(x, matrix))
    np.testing.assert_array_equal(np.isfinite(got).mean(1), [1, 0, 0, 1])
    np.testing.assert_array_equal(got[0], 0)


def test_a_mixtures_row_has_the_same_bits_in_any_company():
    inputs, options = moe_inputs(tokens=200, count=3, dim=288, width=32, layout=INT4, dtype="bfloat16")
    run = jax.jit(lambda inputs: fused_moe(*inputs, **options, backend=NATIVE).total())
    np.testing.assert_array_equal(run(inputs._replace(live=np.int32(2)))[:2], run(inputs)[:2])


@pytest.mark.optimised
def test_no_weight_is_copied():
    x, head = (jax.ShapeDtypeStruct((count, 2048), "bfloat16") for count in (1, 248320))
    assert product.lower(x, Matrix(head)).compile().memory_analysis().temp_size_in_bytes < 1 << 20
