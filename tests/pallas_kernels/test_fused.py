"""The kernels that save a step launches: a small step's products, the stream's norm, rotation and write."""

import functools

import jax
import numpy as np
import pytest

from devtools.no_device import build_kernels
from pallas_kernels.backend import Backend
from pallas_kernels.causal_conv import causal_conv
from pallas_kernels.gated_delta import gated_delta
from pallas_kernels.kv_write import Heads, rotate_and_write
from pallas_kernels.matmul import Matrix, linear
from pallas_kernels.matmul.check import BLOCK_FP8
from pallas_kernels.norm import Branch, add_norm
from pallas_kernels.paged_attention import RaggedBatch
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.route import route, route_beside
from tests.support.fused_cases import CASES, OPERATIONS, as_terms, errors, totals
from tests.support.kernel_backends import ON_CPU, TRITON, XLA
from tests.support.moe_cases import TOLERANCE, dequantized, relative_error, shaped
from tests.support.targets import assert_suits, every_target


def case(operation, name):
    """Its arguments, and what its reference gives."""
    _, reference, make = OPERATIONS[operation]
    arrays, options = make(**CASES[operation][name])
    return arrays, options, jax.jit(functools.partial(reference, **options))(*totals(arrays))


def normed(x, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def test_terms_are_columns_of_a_sum():
    _, second = PartialSums.of(np.arange(20).reshape(4, 5), 2).split([1, 3])
    assert (second.shape, second.total().tolist()) == ((2, 3), [[12, 14, 16], [22, 24, 26]])


def test_the_products_reference_matches_numpy():
    (x, matrix, side, side_x), _, (hidden, beside) = case("linear", "FP8, silu and a side")
    gate, up = np.split(x @ dequantized(matrix).T, 2, axis=1)
    assert relative_error(hidden, gate / (1 + np.exp(-gate)) * up) <= TOLERANCE["float32"]
    assert relative_error(beside, side_x @ side.values.T) <= TOLERANCE["float32"]


def test_the_norms_reference_matches_numpy():
    arrays, _, (added, *outs) = case("norm", "normed branches, a scalar and three norms")
    x, (first, second), weight, update_weight, scalar, others = arrays
    update = normed(np.float64(first.terms.total()), 1e-5) * first.weight
    update += normed(np.float64(second.terms.total()), 1e-5) * second.weight / (1 + np.exp(-second.gate.total()))
    expected = (x + normed(update, 1e-5) * update_weight) * scalar
    assert relative_error(added, expected) <= TOLERANCE["float32"]
    for out, each in zip(outs, [weight, *others], strict=True):
        assert relative_error(out, normed(expected, 1e-5) * each) <= TOLERANCE["float32"]


def test_the_rotations_reference_matches_numpy():
    (pool, projected, cos, sin, slots, q_weight, k_weight), _, (queries, written) = case(
        "rotary", "gated, partly rotated"
    )

    def turned(x, weight):
        x = normed(x, 0.1) * (weight + 1)
        pairs = (x[..., :10] + 1j * x[..., 10:20]) * (cos + 1j * sin)
        return np.concatenate([pairs.real, pairs.imag, x[..., 20:]], axis=-1)

    heads, expected = projected.total().reshape(21, 12, 80), pool.copy()
    for slot, key, value in zip(slots, turned(heads[:, 8:10], k_weight), heads[:, 10:], strict=True):
        if slot >= 0:
            expected[slot // 16, :, :, slot % 16] = key, value
    assert relative_error(queries, turned(heads[:, :8:2], q_weight)) <= TOLERANCE["float32"]
    assert relative_error(written, expected) <= TOLERANCE["float32"]


@pytest.mark.parametrize(
    "backend", [*ON_CPU, pytest.param(TRITON, marks=pytest.mark.triton)], ids=lambda each: each.name
)
@pytest.mark.parametrize(("operation", "name"), [(operation, name) for operation in CASES for name in CASES[operation]])
def test_matches_the_reference(operation, name, backend):
    for dtype, error in errors(operation, name, backend):
        assert error <= TOLERANCE[dtype]


@pytest.mark.triton
@pytest.mark.parametrize("name", ["one token, split", "FP8, split", "unequal parts", "INT4 in unequal parts"])
def test_the_cases_named_so_are_split(name):
    arrays, options = OPERATIONS["linear"][2](**CASES["linear"][name])
    assert jax.eval_shape(functools.partial(linear, **options, backend=TRITON), *arrays)[0].count > 1


@pytest.mark.triton
@pytest.mark.slow
def test_routing_and_the_recurrent_kernels_read_terms_as_they_read_arrays():
    rng = np.random.default_rng(0)
    batch = RaggedBatch(*map(jax.numpy.array, ([0, 1, 24], [9, 30], [1, 0])))
    taps, recent, memory = (rng.standard_normal(shape, np.float32) for shape in [(96, 4), (2, 3, 96), (2, 2, 16, 32)])

    @jax.jit
    def run(logits, x, a, b):
        mixed, state = causal_conv(x, taps, recent, batch, backend=TRITON)
        delta = gated_delta(mixed, a, b, *np.zeros((2, 2), np.float32), memory, batch, backend=TRITON)
        return *route(logits, 2, renormalize=True, backend=TRITON), state, *delta

    inputs = [as_terms(rng, 24, width, count) for width, count in [(6, 3), (96, 1), (2, 1), (2, 2)]]
    for got, expected in zip(run(*inputs), run(*totals(inputs)), strict=True):
        assert relative_error(got, expected) == 0


def test_misfits_are_refused():
    x, weight = np.zeros((2, 32), np.float32), np.zeros((5, 32), np.float32)
    pool, turn, slots = np.zeros((1, 2, 1, 16, 8), np.float32), np.zeros((2, 1, 4), np.float32), np.int32([0, 1])
    product, norm = functools.partial(linear, finish="sums"), functools.partial(add_norm, eps=1, dtype="float32")
    for function, arguments, message in [
        (product, (x, Matrix(weight.T)), "do not fit"),
        (product, (x, Matrix(weight), Matrix(np.float16(weight))), "a weight is float16"),
        (product, (x, Matrix(weight), Matrix(weight), x[:1]), "side's inputs"),
        (product, (x, Matrix(np.uint8(weight), weight)), "no layout"),
        (functools.partial(linear, finish="silu"), (x, Matrix(weight)), "gate and up"),
        (functools.partial(linear, finish="relu"), (x, Matrix(weight)), "unknown finish"),
        (norm, (np.float16(x), None, x[0]), "must be float32"),
        (norm, (x, weight, x[0]), "does not fit"),
        (norm, (x, None, x[0], x[0]), "no update"),
        (norm, (x, (Branch(PartialSums.of(x), gate=PartialSums.of(x)),), x[0]), "does not fit"),
        (norm, (x, x, x[0], None, None, [x[0]] * 3), "are the most"),
        (functools.partial(rotate_and_write, heads=Heads(3)), (pool, x, turn, turn, slots), "does not fit"),
        (functools.partial(rotate_and_write, heads=Heads(2)), (pool, x, turn, turn[:1], slots), "sines"),
        (functools.partial(rotate_and_write, heads=Heads(2, eps=1)), (pool, x, turn, turn, slots), "norms' weights"),
    ]:
        with pytest.raises(ValueError, match=message):
            function(*arguments, backend=XLA)


def published_calls(backend, dtype):
    """Each variant of the three kernels at its most demanding published sizes, with both tiles, whole and halved."""
    array = jax.ShapeDtypeStruct

    def product(tokens, outputs, inputs, finish, side=0, layout=None):
        matrices = shaped((outputs, inputs), layout, dtype), shaped((side, inputs), None, dtype) if side else None
        return functools.partial(linear, finish=finish, backend=backend), array((tokens, inputs), dtype), *matrices

    def terms(tokens, width, count):
        return PartialSums.of(array((count * tokens, width), "float32" if count > 1 else dtype), count)

    def routing(tokens, experts, outputs, inputs, layout=None):
        function = functools.partial(route_beside, top_k=8, renormalize=True, backend=backend)
        logits = PartialSums.of(array((tokens, experts + 1), "float32")).split([experts])[0]
        return function, array((tokens, inputs), dtype), shaped((outputs, inputs), layout, dtype), logits

    def norm(tokens, width, count, experts=0):
        stream, weight = array((tokens, width), "float32"), array((width,), "float32")
        function = functools.partial(add_norm, eps=1e-6, dtype=dtype, backend=backend)
        if experts:
            routed = PartialSums.of(array((experts * tokens, width), dtype), experts)
            branches = Branch(terms(tokens, width, count), weight), Branch(routed, weight)
            return function, stream, branches, weight, weight, array((1,), "float32")
        return function, stream, terms(tokens, width, count), weight, weight, None, (weight, weight)

    def rotary(tokens, heads, kv_heads, dim, rotated, count):
        pool, turn = array((99, 2, kv_heads, 16, dim), dtype), array((tokens, 1, rotated // 2), "float32")
        projected, weight = terms(tokens, sum(heads.widths(kv_heads, dim)), count), array((dim,), "float32")
        function = functools.partial(rotate_and_write, heads=heads, backend=backend)
        return function, pool, projected, turn, turn, array((tokens,), "int32"), weight, weight

    yield norm(64, 5376, 8)
    yield norm(16, 2816, 4, experts=8)
    yield rotary(64, Heads(16, True, "kv", 1e-6, 1), 2, 256, 64, 8)
    yield rotary(8192, Heads(32, False, "k", 1e-6, 0, 1e-6), 4, 512, 512, 1)
    for tokens in (1, 64) if dtype != "float32" else ():
        yield product(tokens, 43008, 5376, "gelu_tanh")
        yield product(tokens, 2048, 6144, "sums")
        yield product(tokens, 8192, 2048, "rounded", side=32)
        yield product(tokens, 12288, 2048, "rounded", side=64, layout=BLOCK_FP8)
        yield product(tokens, 1024, 2048, "silu", side=257, layout=BLOCK_FP8)
        yield routing(tokens, 256, 2048, 512, BLOCK_FP8)
    if dtype != "float32":  # Many requests decode.
        yield product(1024, 8192, 2048, "rounded", side=32)
        yield product(256, 1024, 2048, "silu", side=257, layout=BLOCK_FP8)
        yield routing(1024, 128, 2816, 2112)


@pytest.mark.triton
@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param("bfloat16", marks=pytest.mark.slow),
        *(pytest.param(name, marks=pytest.mark.heavy) for name in ("float16", "float32")),
    ],
)
@every_target
def test_they_compile_to_code_that_fits_each_gpu(capability, dtype):
    backend = Backend("triton", capability)
    for call in published_calls(backend, dtype):
        (kernel,) = build_kernels(*call)
        assert_suits(kernel, capability)
        assert kernel.spilled_bytes == 0, (kernel, call)
        if kernel.name in ("linear_kernel", "route_beside_kernel"):
            assert kernel.tensor_core, call
            assert "cp.async" in kernel.ptx, "operands are fetched ahead"
