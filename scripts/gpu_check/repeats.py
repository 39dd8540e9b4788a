"""A race shows as results that differ from run to run, and often only while the card is full."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from gpu_check.delta import layer_inputs
from gpu_check.kernels import attention_options, mosaic_refusal
from gpu_check.steps import ATTENTION_SHAPES
from gpu_check.worker import Checker
from jaxserve.models.calls import Fp8Call, MoeCall
from jaxserve.runner.probes import Form, Noise, probe
from pallas_kernels.paged_attention import paged_attention
from tests.support.delta_cases import operation
from tests.support.kernel_cases import attention_inputs

TOKENS, RUNS = 8192, 20


def long_prefills(checker: Checker) -> None:
    tokens, runs = (64, 2) if checker.rehearsal else (TOKENS, RUNS)
    for name, kernel, arguments in _kernels(checker, tokens):
        with checker.check(name) as notes:
            notes.append(f"{runs} runs of {tokens} tokens")
            run, inputs = jax.jit(kernel), jax.device_put(arguments)
            first = np.asarray(run(*inputs))
            if not (np.isfinite(first).all() and first.any()):
                raise AssertionError("the result is all zeros, or not finite")
            for number in range(2, runs + 1):
                if np.asarray(run(*inputs)).tobytes() != first.tobytes():
                    raise AssertionError(f"run {number} differs from the first")


def _kernels(checker: Checker, tokens: int) -> Iterator[tuple[str, Callable[..., Any], Any]]:
    prompt, backend = [(tokens, tokens)], checker.backend
    for kind in ("delta rule", "convolution"):
        inputs = layer_inputs(checker, kind, prompt, 32)
        yield kind, functools.partial(_live, operation(type(inputs), backend), tokens), inputs
    for model, shape in list(ATTENTION_SHAPES.items())[: 1 if checker.rehearsal else None]:
        arrays = attention_inputs(prompt, dtype="bfloat16", **shape)
        for each in [backend, *[checker.mosaic] * (not checker.rehearsal and not mosaic_refusal(checker, shape))]:
            attend = functools.partial(paged_attention, **attention_options(shape), backend=each)
            yield f"{each.name} attention, {model}", functools.partial(_live, attend, tokens), arrays

    dtype, block = np.dtype("bfloat16"), (128, 128)
    experts, dim, width = (12, 128, 128) if checker.rehearsal else (256, 2048, 512)  # Qwen3.5-35B-A3B's
    for name, call in {
        "FP8 linear": Fp8Call(dtype, dim, dim, block),
        "FP8 experts": MoeCall(dtype, experts, 8, dim, width, "silu", block, (True, True), 0),
        "16-bit experts": MoeCall(dtype, experts, 8, dim, width, "silu", None, (False, False), 0),
    }.items():
        draw, kernel, _, expand = probe(call, Form(tokens), backend)
        yield name, kernel, expand(*draw(Noise(jax.numpy.uint32(0))))


def _live(kernel: Callable[..., Any], tokens: int, *inputs: Any) -> jax.Array:
    """The prompt's own outputs. Padding may hold anything."""
    return jax.tree.leaves(kernel(*inputs))[0][:tokens]
