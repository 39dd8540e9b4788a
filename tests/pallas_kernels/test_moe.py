"""One suite for every backend of routing and of the mixture."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.backend import Backend
from pallas_kernels.matmul import Matrix, fused_moe, reference
from pallas_kernels.matmul.check import BLOCK_FP8
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.route import route, route_beside
from tests.support.kernel_backends import XLA, every_backend, every_backend_and_case
from tests.support.moe_cases import (
    MOE_CASES,
    ROUTE_CASES,
    TOLERANCE,
    dequantized,
    fp8,
    linear_inputs,
    moe_inputs,
    relative_error,
    route_inputs,
    shaped,
    sized_for,
)


def run(backend, inputs, options):
    mix = jax.jit(fused_moe, static_argnames=(*options, "backend"))
    return jax.tree.map(np.asarray, mix(*inputs, **options, backend=backend)).total()


def every_expert(x, experts, weights, gate_up, down, *, activation, added=None):
    """Every expert runs on every token, in float32, and each token keeps the results that it chose."""

    def add(expert, out):
        first, second = jax.tree.map(lambda array: array[expert], (gate_up, down))
        y, chosen = reference.matmul(x, first), experts == expert

        def own(by_pair):
            return jnp.where(chosen[:, :, None], by_pair.reshape(*chosen.shape, -1), 0).sum(1, dtype=jnp.float32)

        hidden = reference.gated(y + own(added.gate_up) if added else y, activation)
        result = reference.matmul(hidden, second) + (
            own(added.down(hidden.repeat(chosen.shape[1], axis=0))) if added else 0
        )
        weight = jnp.where(chosen, weights, 0).sum(1, keepdims=True)
        return out + jnp.where(chosen.any(1, keepdims=True), weight * result, 0)

    return jax.lax.fori_loop(0, down.shape[0], add, jnp.zeros(x.shape, jnp.float32))


def run_reference(inputs, options):
    return np.asarray(jax.jit(functools.partial(every_expert, activation=options["activation"]))(*inputs[:-1]))


def solved(name, backend=XLA):
    return solve(**sized_for(backend, MOE_CASES[name]))


@functools.cache
def solve(**case):
    inputs, options = moe_inputs(**case)
    return inputs, options, run_reference(inputs, options)


def numpy_moe(inputs, activation):
    x, experts, weights, *projections, _ = jax.tree.map(np.asarray, inputs)
    gate_up, down = map(dequantized, projections)
    gate, up = np.split(np.einsum("td,tkfd->tkf", x, gate_up[experts]), 2, axis=2)
    if activation == "silu":
        gate = gate / (1 + np.exp(-gate))
    else:
        gate = gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)))
    return np.einsum("tk,tkf,tkdf->td", weights, gate * up, down[experts])


@pytest.mark.parametrize("name", ROUTE_CASES)
def test_routing_matches_numpy(backend, name):
    """The `xla` backend is the reference."""
    logits, options = route_inputs(**ROUTE_CASES[name])
    experts, weights = jax.jit(functools.partial(route, **options, backend=backend))(logits)
    odds = np.exp(np.asarray(logits, np.float64))
    expected = np.argsort(-odds, kind="stable")[:, : options["top_k"]]
    chosen = np.take_along_axis(odds, expected, 1)
    total = (chosen if options["renormalize"] else odds).sum(1, keepdims=True)
    np.testing.assert_array_equal(experts, expected.astype(np.int32), strict=True)
    np.testing.assert_allclose(weights, chosen / total, rtol=TOLERANCE["float32"])


@pytest.mark.parametrize("tokens", [3, 150])
def test_matches_when_routing_is_scaled_and_has_a_product_beside_it(backend, tokens):
    logits, options = route_inputs(tokens=tokens, count=100, top_k=3, renormalize=True)
    (x, matrix), scales = linear_inputs(tokens=tokens, outputs=70, inputs=512), np.linspace(1, 2, 100, dtype="float32")
    both = jax.jit(functools.partial(route_beside, **options, gain=0.25, backend=backend))
    experts, weights, product = both(x, matrix, PartialSums.of(logits), scales=scales)
    expected, shares = jax.jit(functools.partial(route, **options, backend=XLA))(np.asarray(logits) / 4)
    np.testing.assert_array_equal(experts, expected)
    np.testing.assert_allclose(weights, np.asarray(shares) * scales[expected], rtol=TOLERANCE["float32"])
    product = jax.tree.map(np.asarray, product).total()
    assert relative_error(product, np.asarray(x) @ dequantized(matrix).T) <= TOLERANCE["float32"]


@pytest.mark.filterwarnings("ignore:All-NaN")  # from NumPy, under the interpreter
@pytest.mark.parametrize("renormalize", [False, True])
def test_routing_of_rows_that_are_not_finite(backend, renormalize):
    logits = np.zeros((4, 6), np.float32)
    logits[0], logits[1, 4], logits[2, 2], logits[3, :5] = np.nan, np.nan, np.inf, -np.inf
    experts, weights = jax.jit(functools.partial(route, top_k=3, renormalize=renormalize, backend=backend))(logits)
    assert all(len(set(row) & set(range(6))) == 3 for row in experts.tolist())
    np.testing.assert_array_equal(weights, [[np.nan] * 3] * 3 + [[1, 0, 0]])


@pytest.mark.parametrize("name", ["decodes that share experts", "sorted", "activation order"])
def test_the_reference_matches_numpy(name):
    inputs, options, expected = solved(name)
    live = int(inputs.live)
    assert relative_error(expected[:live], numpy_moe(inputs, **options)[:live]) <= TOLERANCE["float32"]


@every_backend_and_case(
    MOE_CASES,
    quick=["one of several devices", "many scales"],
    slow=[
        "decodes that share experts",
        "more pairs than experts",
        "sorted",
        "one of several devices, listed",
        "deeper than the pipeline",
    ],
    long=["prompt"],
)
def test_matches_the_reference(backend, name):
    inputs, options, expected = solved(name, backend)
    got, live = run(backend, inputs, options), int(inputs.live)
    assert got.shape == expected.shape
    assert relative_error(got[:live], expected[:live]) <= TOLERANCE[inputs.x.dtype.name]


@every_backend_and_case(["one of several devices", "one of several devices, sorted"], quick=["one of several devices"])
def test_another_devices_choices_add_exactly_nothing(backend, name):
    inputs, options, _ = solved(name, backend)
    got = run(backend, inputs._replace(experts=np.full_like(inputs.experts, inputs.down.shape[0])), options)
    np.testing.assert_array_equal(got[: int(inputs.live)], 0)


@every_backend(pytest.mark.slow)
def test_scales_are_used_as_stored(backend):
    """Kernels that round scales up to powers of two cost Qwen3.5 about 12 points of GSM8K."""
    inputs, options = moe_inputs(tokens=2, count=2, dim=256, width=256, layout=BLOCK_FP8)
    scales = np.float32([[0.3, 0.7], [1.1, 1.9]])
    inputs = inputs._replace(
        x=np.asarray(inputs.x) / 1000,
        gate_up=dataclasses.replace(inputs.gate_up, scales=np.tile(scales, (2, 2, 1))),
        down=dataclasses.replace(inputs.down, scales=np.tile(scales, (2, 1, 1))),
    )
    assert relative_error(run(backend, inputs, options), numpy_moe(inputs, **options)) <= TOLERANCE["float32"]


@every_backend_and_case(["decodes that share experts", "sorted"], slow=["decodes that share experts", "sorted"])
def test_a_nan_stays_in_its_token(backend, name):
    inputs, options, expected = solved(name, backend)
    x, weights, live = np.array(inputs.x), np.array(inputs.weights), int(inputs.live)
    x[0] = weights[0] = np.nan
    got = run(backend, inputs._replace(x=x, weights=weights), options)
    assert np.isnan(got[0]).all()
    assert relative_error(got[1:live], expected[1:live]) <= TOLERANCE["float32"]


@pytest.mark.triton
@pytest.mark.parametrize("name", ["decodes that share experts", "listed", "sorted"])
def test_kernels_read_each_chosen_expert_once_and_no_other(monkeypatch, name):
    from pallas_kernels.runtime import triton_interpreter

    case = MOE_CASES[name] | {"dim": 64, "width": 64, "live": 3}  # Tiles divide these.
    inputs, options = moe_inputs(**case)
    reads, stock = np.zeros(inputs.down.shape[0], int), triton_interpreter._Memory._locate

    def locate(*arguments):
        buffer, flat, index = stock(*arguments)
        if buffer == "weight":
            reads[:] += np.bincount(index // (flat.size // len(reads)), minlength=len(reads))
        return buffer, flat, index

    monkeypatch.setattr(triton_interpreter._Memory, "_locate", locate)
    run(Backend("interpret"), inputs, options)
    chosen = np.isin(np.arange(len(reads)), np.asarray(inputs.experts)[: case["live"]])
    np.testing.assert_array_equal(reads, chosen * 3 * 64 * 64)


@pytest.mark.triton
def test_kernels_reach_experts_past_2_31_elements(monkeypatch):
    """Kernels find the test's experts past 4 GiB of others, which are never touched or resident."""
    from pallas_kernels.runtime import triton_interpreter

    inputs, options = moe_inputs(tokens=1, dim=32, width=32, dtype="float16")
    first, stock = 2**31 // (32 * 32), triton_interpreter._run_grid

    def run_grid(kernel, arrays, *rest):
        x, small, *others = arrays
        large = np.empty((first + len(small), *small.shape[1:]), small.dtype)
        large[first:] = small
        stock(kernel, [x, large, *others], *rest)

    monkeypatch.setattr(triton_interpreter, "_run_grid", run_grid)
    got = run(Backend("interpret"), inputs._replace(experts=np.asarray(inputs.experts) + first), options)
    assert relative_error(got, numpy_moe(inputs, **options)) <= TOLERANCE["float16"]


@pytest.mark.parametrize(("tokens", "layout"), [(1, None), pytest.param(64, BLOCK_FP8, marks=pytest.mark.slow)])
@pytest.mark.optimised
def test_xla_copies_one_expert_at_a_time(tokens, layout):
    array = jax.ShapeDtypeStruct
    gate_up, down = shaped((256, 1024, 2048), layout), shaped((256, 2048, 512), layout)
    choices = array((tokens, 8), "int32"), array((tokens, 8), "float32")
    layer = jax.jit(functools.partial(fused_moe, activation="silu", backend=XLA))
    compiled = layer.lower(array((tokens, 2048), "bfloat16"), *choices, gate_up, down, array((), "int32")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16 << 20  # One expert has 12 MiB in float32.


def test_misfits_are_refused():
    inputs, options = moe_inputs(tokens=2, layout=fp8(16, 32))
    for arrays, changes, message in [
        ({"down": inputs.gate_up}, {}, "do not fit"),
        ({"weights": inputs.x}, {}, "do not fit"),
        ({"down": Matrix(inputs.down.values)}, {}, "no layout"),
        ({"down": dataclasses.replace(inputs.down, scales=None)}, {}, "needs float32 scales"),
        ({"down": dataclasses.replace(inputs.down, layout=fp8(32, 32))}, {}, "needs float32 scales"),
        ({}, {"activation": "relu"}, "'relu'"),
    ]:
        with pytest.raises(ValueError, match=message):
            fused_moe(*inputs._replace(**arrays), **options | changes, backend=XLA)
    with pytest.raises(ValueError, match="cannot choose 5 of 4"):
        route(np.zeros((1, 4), np.float32), 5, renormalize=True, backend=XLA)
    with pytest.raises(ValueError, match="do not fit 4 experts"):
        route(np.zeros((1, 4), np.float32), 2, np.ones(3, np.float32), renormalize=True, backend=XLA)
