"""Steps that hold the MoE and FP8 kernels to their references, and time them."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gpu_check.timing import CACHE_BYTES, LAYERS, median_seconds
from gpu_check.worker import Checker
from pallas_kernels.backend import Backend
from pallas_kernels.fp8_linear import fp8_linear
from pallas_kernels.fp8_linear import reference as linear_reference
from pallas_kernels.moe import Experts, fused_moe, reference, route, why_not_mosaic
from tests.support import moe_cases
from tests.support.moe_cases import PUBLISHED_LINEARS, PUBLISHED_MIXTURES, TOLERANCE, relative_error

BLOCK = (128, 128)
TOKENS = (1, 64, 4096)


def cases(checker: Checker) -> None:
    """The cases of the test suite. That interprets them all, so a rehearsal takes the first of each kind."""
    last = 1 if checker.rehearsal else None
    for name, case in list(moe_cases.LINEAR_CASES.items())[:last]:
        with checker.check(f"FP8 linear, {name}") as notes:
            arrays, options = moe_cases.linear_inputs(**case)
            got = _run(fp8_linear, *arrays, **options, backend=checker.backend)
            _compare(got, _run(linear_reference.fp8_linear, *arrays, **options), got.dtype.name, notes)
    for name, case in list(moe_cases.ROUTE_CASES.items())[:last]:
        with checker.check(f"routing, {name}") as notes:
            logits, options = moe_cases.route_inputs(**case)
            experts, weights = _run(route, logits, **options, backend=checker.backend)
            expected = _run(reference.route, logits, **options)
            np.testing.assert_array_equal(experts, expected[0])
            _compare(weights, expected[1], "float32", notes)
    for name, case in list(moe_cases.MOE_CASES.items())[:last]:
        _check_mixture(checker, f"mixture, {name}", case, checker.backend)


def mosaic_cases(checker: Checker) -> None:
    """The mixture's cases, at sizes that Mosaic takes."""
    for name, case in list(moe_cases.MOE_CASES.items())[: 1 if checker.rehearsal else None]:
        case = moe_cases.sized_for(checker.mosaic, case)
        sizes = {key: case[key] for key in ("dim", "width", "block")}
        if checker.serves(name, why_not_mosaic(**sizes, dtype=case.get("dtype", "float32"), backend=checker.mosaic)):
            _check_mixture(checker, name, case, checker.mosaic)


def linear_speed(checker: Checker) -> None:
    for outputs, inputs in [(160, 256)] if checker.rehearsal else PUBLISHED_LINEARS:
        for tokens in TOKENS[:1] if checker.rehearsal else TOKENS:
            with checker.check(f"{outputs} x {inputs}, {tokens} tokens") as notes:
                _time_linear(checker, tokens, outputs, inputs, notes)


def mixture_speed(checker: Checker) -> None:
    models = {"tiny": (4, 2, 128, 128, "silu")} if checker.rehearsal else PUBLISHED_MIXTURES
    # The first model is published in FP8 too.
    for name, block in [(next(iter(models)), BLOCK), *((name, None) for name in models)]:
        count, top_k, dim, width, activation = models[name]
        projections = _random_experts((count, 2 * width, dim), block), _random_experts((count, dim, width), block)
        label, options = f"{name} in {'FP8' if block else 'bfloat16'}", {"activation": activation, "block": block}
        refusal = why_not_mosaic(dim=dim, width=width, block=block, dtype="bfloat16", backend=checker.mosaic)
        backends = [checker.backend, *[checker.mosaic] * checker.serves(f"{label}, Mosaic", refusal)]
        for tokens, backend in itertools.product([20] if checker.rehearsal else TOKENS, backends):
            with checker.check(f"{label}, {tokens} tokens, {backend.implementation('moe')}") as notes:
                _time_mixture(checker, backend, tokens, top_k, projections, options, notes)


def _check_mixture(checker: Checker, name: str, case: dict[str, Any], backend: Backend) -> None:
    with checker.check(name) as notes:
        inputs, options = moe_cases.moe_inputs(**case)
        got = np.asarray(_run(fused_moe, *inputs, **options, backend=backend))
        expected, live = np.asarray(_run(reference.fused_moe, *inputs[:-1], **options)), int(inputs.live)
        _compare(got[:live], expected[:live], inputs.x.dtype.name, notes)


def _time_linear(checker: Checker, tokens: int, outputs: int, inputs: int, notes: list[str]) -> None:
    (x, weight, scales), _ = moe_cases.linear_inputs(tokens=tokens, outputs=outputs, inputs=inputs, dtype="bfloat16")
    weights = [jnp.copy(weight) for _ in range(1 if checker.rehearsal else CACHE_BYTES // weight.nbytes)]
    layer = jax.jit(functools.partial(fp8_linear, block=BLOCK, backend=checker.backend))
    layers = jax.jit(lambda x, weights, scales: [layer(x, each, scales) for each in weights])
    run = functools.partial(layers, x, weights, scales)
    _compare(run()[-1], _run(linear_reference.fp8_linear, x, weight, scales, block=BLOCK), "bfloat16", notes)
    notes += _rates(median_seconds(checker, run) / len(weights), weight.nbytes, 2 * tokens * weight.size)


def _time_mixture(
    checker: Checker,
    backend: Backend,
    tokens: int,
    top_k: int,
    projections: tuple[Experts, Experts],
    options: dict[str, Any],
    notes: list[str],
) -> None:
    """Routing is timed too. Each call has logits of its own, so that it finds few of its experts in the L2 cache."""
    (count, dim, width), rng = projections[1].weight.shape, np.random.default_rng(0)
    x = jnp.asarray(rng.standard_normal((tokens, dim), np.float32), jnp.bfloat16)
    logits = jax.device_put(list(rng.standard_normal((1 if checker.rehearsal else LAYERS, tokens, count), np.float32)))

    @jax.jit
    def layer(x: jax.Array, logits: jax.Array, *rest: Any) -> tuple[jax.Array, ...]:
        choices = route(logits, top_k, renormalize=True, backend=backend)
        return fused_moe(x, *choices, *rest, **options, backend=backend), *choices

    layers = jax.jit(lambda x, logits, *rest: [layer(x, each, *rest) for each in logits])
    run = functools.partial(layers, x, logits, *projections, jnp.int32(tokens))
    results = run()
    got, *choices = results[-1]
    _compare(got, _run(reference.fused_moe, x, *choices, *projections, **options), "bfloat16", notes)
    seconds = median_seconds(checker, run) / len(logits)
    np.testing.assert_array_equal(run()[-1][0], got, err_msg="a replay gave another result")
    chosen, size = np.mean([len(np.unique(experts)) for _, experts, _ in results]), 3 * dim * width
    notes += _rates(seconds, chosen * size * projections[1].weight.dtype.itemsize, 2 * tokens * top_k * size)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _random_experts(shape: tuple[int, int, int], block: tuple[int, int] | None) -> Experts:
    """Made on the device, as the host would take seconds over a gigabyte."""
    count, outputs, inputs = shape
    values = jax.random.normal(jax.random.key(outputs), shape, jnp.bfloat16)
    if block is None:
        return Experts(values * inputs**-0.5)
    blocks = count, -(-outputs // block[0]), -(-inputs // block[1])
    scales = jax.random.uniform(jax.random.key(0), blocks, minval=0.5, maxval=1.5) * inputs**-0.5
    return Experts(values.astype(jnp.float8_e4m3fn).view(jnp.uint8), scales)


def _run(function: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
    return jax.jit(functools.partial(function, **options))(*arrays)


def _compare(got: Any, expected: Any, dtype: str, notes: list[str]) -> None:
    error = relative_error(got, expected)
    notes.append(f"error {error:.1e}")
    if not error <= TOLERANCE[dtype]:  # NaN fails too.
        raise AssertionError(f"error {error} is over the {TOLERANCE[dtype]} allowed in {dtype}")


def _rates(seconds: float, weight_bytes: float, flops: float) -> list[str]:
    return [
        f"{seconds * 1e6:.1f} us",
        f"{weight_bytes / seconds / 1e9:.0f} GB/s of weights",
        f"{flops / seconds / 1e12:.1f} TFLOP/s",
    ]
