"""The start-up check's comparisons, each with its error and the kernel's speed."""

import dataclasses
import math
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.commands.doctor.report import Report, rounded
from jaxserve.config import EngineConfig
from jaxserve.startup.kernel_check import Outcome, compare, device_fault, host_program, host_seed, remedy
from jaxserve.startup.sized import SizedModel
from pallas_kernels.backend import Backend
from pallas_kernels.call import Call, typical_calls

_TIMING_SECONDS = 0.05


def calls_to_check(sized: SizedModel | None, config: EngineConfig) -> list[Call]:
    """A model's are at the lengths that `config` serves, which `sized` has cut short."""
    if sized is None:
        return typical_calls(jnp.dtype({"auto": "bfloat16", "float": "float32"}.get(config.dtype, config.dtype)))
    given = config.max_model_len if isinstance(config.max_model_len, int) and config.max_model_len > 0 else None
    length, tokens = given or sized.model.max_positions, config.max_num_batched_tokens or 2048
    capacity = dataclasses.replace(sized.capacity, max_model_len=length, max_num_batched_tokens=tokens)
    return dataclasses.replace(sized, capacity=capacity).calls


def report_kernels(report: Report, calls: Sequence[Call], backend: Backend, device: jax.Device) -> None:
    outcomes = compare(calls, backend, device)
    failed = [outcome for outcome in outcomes if not outcome.passed]
    if failed and (fault := device_fault(device)):
        report.fail("kernels", f"{len(failed)} of {len(outcomes)} kernels are wrong. {fault}")
    else:
        for outcome in failed:
            report.fail("kernels", f"{outcome.problem} {remedy(backend, outcome.call.operation, device)}")
    report.sections["kernels"] = [
        {
            "operation": outcome.call.operation,
            "kernel": outcome.kernel,
            "tokens": outcome.step.tokens,
            "ok": outcome.passed,
            "error": rounded(outcome.error),
            "tolerance": rounded(outcome.call.tolerance),
            "ms": rounded(_seconds(outcome, backend, device) * 1e3),
            "sizes": f"{outcome.call.dtype} {outcome.call}",
        }
        for outcome in outcomes
    ]


def _seconds(outcome: Outcome, backend: Backend, device: jax.Device) -> float:
    """For one call on the check's inputs, launch included. An interpreter's speed says nothing about a kernel."""
    if backend.interpreted or not outcome.passed:
        return math.nan
    sample = outcome.call.sample(outcome.step, backend)
    drawn, _ = host_program(outcome.call, outcome.step, backend)(host_seed())
    inputs = jax.jit(sample.expand)(*jax.device_put(jax.tree.map(np.asarray, drawn), device))
    run = jax.jit(sample.kernel)
    jax.block_until_ready(run(*inputs))
    times: list[float] = []
    while sum(times) < _TIMING_SECONDS:
        started = time.perf_counter()
        jax.block_until_ready(run(*inputs))
        times.append(time.perf_counter() - started)
    return min(times)
