"""The start-up check: each kernel that a model will use against its reference.

The host's CPU draws the inputs, computes the reference and compares, so nothing that the device does can hide a fault.
"""

import concurrent.futures
import logging
import math
import re
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxserve.errors import StartupError, one_line
from jaxserve.startup.deadline import within
from jaxserve.startup.device import cpu_devices
from pallas_kernels.backend import Backend, Implementation
from pallas_kernels.call import Call
from pallas_kernels.sample import Noise, Step, row_error

logger = logging.getLogger(__name__)

_CRASHES = re.compile("CUDA_ERROR_(ILLEGAL|MISALIGNED|LAUNCH_FAILED|HARDWARE)")  # Nothing runs after one of these.
_RUNS = 3
_RUN_SECONDS = 60  # for all runs of one kernel, which take a GPU milliseconds
_CPU_RUN_SECONDS = 600
_COMPILE_SECONDS = 600  # for all the kernels
PLEASE_REPORT = "Please report this, with the output of `jaxserve doctor MODEL --json`."


class DeviceLostError(StartupError):
    """A kernel hung or crashed, and nothing more can run."""


class Outcome(NamedTuple):
    call: Call
    step: Step
    kernel: Implementation
    error: float  # the largest in any row, over that row's largest value; NaN if the kernel raised
    raised: str | None = None
    repeats: bool = True  # whether each run gave the same bits

    @property
    def passed(self) -> bool:
        return self.repeats and self.error <= self.call.tolerance

    @property
    def problem(self) -> str:
        if self.raised:
            fault = f"raised {self.raised}"
        elif not self.repeats:
            fault = "gives other results each time that it runs on the same inputs"
        elif math.isfinite(self.error):
            fault = f"differs from its reference by {self.error:.2g}, where {self.call.tolerance:.2g} is allowed"
        else:
            fault = "gives NaN or infinity"
        return self.describe(fault)

    def describe(self, fault: str) -> str:
        where = f"{self.step.name} in {self.call.dtype}, {self.call}"
        return f"The {self.kernel} kernel for {self.call.operation} {fault} ({where})."


_passed: dict[tuple[Call, Step, Backend, jax.Device], Outcome] = {}  # A process's later engines need not repeat these.


def check_kernels(
    calls: Sequence[Call],
    backend: Backend,
    device: jax.Device,
    *,
    may_replace: bool,
    gather: Callable[[Any], list[Any]] = lambda own: [own],
) -> Backend:
    """The backend whose kernels pass on every host. `gather` gives all hosts' values."""
    logger.info("Checking the kernels against their references, which the CPU computes.")
    started = time.monotonic()
    while True:
        outcomes = compare(calls, backend, device)
        failures = {outcome.call.operation: outcome.problem for outcome in outcomes if not outcome.passed}
        if failures and (fault := device_fault(device)):
            count = f"{sum(not outcome.passed for outcome in outcomes)} of {len(outcomes)} kernels are wrong"
            raise StartupError(f"The start-up check failed: {count} ({', '.join(failures)}). {fault}")
        by_host = gather(failures)
        if not any(by_host):
            logger.info("The kernels match their references (%.1f s).", time.monotonic() - started)
            return backend
        for operation in sorted(set().union(*by_host)):
            rank = next(rank for rank, theirs in enumerate(by_host) if operation in theirs)
            problem = f"On host {rank}: " * (len(by_host) > 1) + by_host[rank][operation]
            replaced = backend.demoting(operation)
            if replaced is None or not may_replace:
                raise StartupError(f"The start-up check failed. {problem} {remedy(backend, operation, device)}")
            backend = replaced
            logger.warning(
                "KERNEL REPLACED. %s The %s one is tried in its place, and is likely to be much slower. %s",
                problem,
                backend.implementation(operation),
                PLEASE_REPORT,
            )


def remedy(backend: Backend, operation: str, device: jax.Device) -> str:
    if backend.implementation(operation) == "xla":
        advice = "try another --dtype, or reinstall JAX. --no-check-kernels serves without this check."
        return f"No other kernel can take its place: {advice} {PLEASE_REPORT}"
    if device.platform == "gpu" or backend.name == "native":
        return f"--kernels auto replaces a kernel that fails, and --kernels xla uses no custom ones. {PLEASE_REPORT}"
    return f"Use --kernels xla. {PLEASE_REPORT}"


def device_fault(device: jax.Device) -> str | None:
    """What is wrong, if the device fails at arithmetic that needs no kernel of ours."""
    numbers = np.arange(1, 1025, dtype=np.int32)
    try:
        got = within(_RUN_SECONDS, lambda: np.asarray(jax.device_put(numbers, device) * 3))
        if np.array_equal(got, numbers * 3):
            return None
        fault = "gives wrong numbers" if got.any() else "gives only zeros"
    except (TimeoutError, RuntimeError) as error:
        fault = f"fails with {type(error).__name__} {one_line(error)[-300:]}"
    return (
        f"The {device.device_kind} does not compute: even a plain multiplication {fault}. The driver or the card is at "
        "fault, so no --kernels can help. See what `nvidia-smi` says, restart the machine, or reinstall the driver."
    )


def compare(calls: Sequence[Call], backend: Backend, device: jax.Device) -> list[Outcome]:
    """Runs one program at a time, so that only one call's inputs are ever in memory."""
    is_gpu = device.platform == "gpu"
    keys = [
        (call, step, backend, device)
        for call in calls
        for step in call.steps(backend, is_gpu)
        if is_gpu or call.kernel(backend) != "xla" or not call.xla_is_reference
    ]
    outcomes = {key: _passed[key] for key in keys if key in _passed}
    compilers = concurrent.futures.ThreadPoolExecutor(8)

    def compile_all() -> dict[tuple[Call, Step, Backend, jax.Device], Any]:
        programs = {key: _compiling(*key, compilers) for key in keys if key not in outcomes}
        # A compiler that is still at work when a kernel hangs may wait for the device, and hold up the exit.
        concurrent.futures.wait([future for pair in programs.values() for future in pair])
        return programs

    try:
        programs = within(_COMPILE_SECONDS, compile_all)
    except TimeoutError:
        advice = f"Use --kernels xla. {PLEASE_REPORT}"
        raise StartupError(f"The kernels did not compile in {_COMPILE_SECONDS} s. {advice}") from None
    finally:
        compilers.shutdown(wait=False, cancel_futures=True)
    for key, (on_host, on_device) in programs.items():
        outcomes[key] = _judge(Outcome(*key[:2], key[0].kernel(backend), math.nan), on_host.result(), on_device, device)
        if outcomes[key].passed:
            _passed[key] = outcomes[key]
    return [outcomes[key] for key in keys]


def host_program(call: Call, step: Step, backend: Backend) -> Any:
    """From a seed to the inputs, and the results that they should give."""
    sample = call.sample(step, backend)

    def inputs_and_reference(seed: jax.Array) -> tuple[Any, Any]:
        inputs = jax.lax.optimization_barrier(sample.draw(Noise(seed)))  # The reference must see them as rounded.
        return inputs, sample.reference(*inputs)

    return jax.jit(inputs_and_reference, keep_unused=True)  # The seed says which device.


def device_program(call: Call, step: Step, backend: Backend) -> Any:
    """From those inputs to the kernel's results. It hardly runs, so tuning it would not pay."""
    sample = call.sample(step, backend)

    def checked_kernel(inputs: Any) -> Any:
        return sample.rows(sample.kernel(*jax.lax.optimization_barrier(sample.expand(*inputs))))

    untuned = "xla_backend_optimization_level" if backend.interpreted else "xla_gpu_autotune_level"
    return jax.jit(checked_kernel, compiler_options={untuned: 0})


def host_seed() -> jax.Array:
    """On a CPU client of its own, which exists whatever JAX_PLATFORMS says, and is this host's alone."""
    return jax.device_put(np.uint32(0), cpu_devices(1)[0])


def _compiling(
    call: Call, step: Step, backend: Backend, device: jax.Device, compilers: concurrent.futures.Executor
) -> tuple[concurrent.futures.Future[Any], concurrent.futures.Future[Any]]:
    """Lowering holds the GIL and compiling does not. Either may be where a kernel fails."""
    lowered, there = host_program(call, step, backend).lower(host_seed()), jax.sharding.SingleDeviceSharding(device)
    on_host = compilers.submit(lowered.compile)
    inputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), lowered.out_info[0])
    try:
        return on_host, compilers.submit(device_program(call, step, backend).lower(inputs).compile)
    except Exception as error:
        failed: concurrent.futures.Future[Any] = concurrent.futures.Future()
        failed.set_exception(error)
        return on_host, failed


def _judge(outcome: Outcome, on_host: Any, on_device: concurrent.futures.Future[Any], device: jax.Device) -> Outcome:
    inputs, expected = jax.tree.map(np.asarray, on_host(host_seed()))
    # A race shows as results that differ. XLA's own sums may rightly do so, and an interpreter cannot race.
    runs = 1 if outcome.kernel == "xla" or outcome.step.is_light else _RUNS
    seconds = _RUN_SECONDS if device.platform == "gpu" else _CPU_RUN_SECONDS

    def run() -> list[list[np.ndarray]]:
        placed = jax.device_put(inputs, device)
        return [list(map(np.asarray, jax.tree.leaves(on_device.result()(placed)))) for _ in range(runs)]

    try:
        got, *again = within(seconds, run)
    except TimeoutError:
        problem = outcome.describe(f"did not finish in {seconds:g} s")
        raise DeviceLostError(f"A kernel hung. {problem} {_after_a_loss(outcome)}") from None
    except Exception as error:
        if isinstance(error, MemoryError) or "out of memory" in str(error).lower():
            raise  # That is no fault of the kernel's.
        outcome = outcome._replace(raised=f"{type(error).__name__}: {one_line(error)[-300:]}")
        if _CRASHES.search(str(error)):
            raise DeviceLostError(f"A kernel crashed the GPU. {outcome.problem} {_after_a_loss(outcome)}") from None
        return outcome
    return outcome._replace(
        error=row_error(got, expected),
        repeats=all(x.tobytes() == y.tobytes() for later in again for x, y in zip(got, later, strict=True)),
    )


def _after_a_loss(outcome: Outcome) -> str:
    advice = "See what `nvidia-smi` says of the card." if outcome.kernel == "xla" else "Use --kernels xla."
    return f"{advice} {PLEASE_REPORT}"
