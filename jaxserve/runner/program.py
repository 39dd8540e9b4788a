"""A function that runs on every device's own part of its arguments, compiled once for each size on a ladder."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import psutil

from jaxserve.logs import progress
from jaxserve.runner.placement import PINNED

Size = Any  # a count, or one of the tuples in `shapes.py`
_GPU_OPTIONS = {
    # XLA takes pools that fill the card for a shortage, and would spend seconds looking for values to recompute.
    # It would also split a narrow product's inputs, and sum the float32 parts in a second launch.
    "xla_disable_hlo_passes": "rematerialization,splitk-rewriter",
    # By default each collective ends one CUDA graph and begins another.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,COLLECTIVES",
    "xla_gpu_enable_cub_radix_sort": False,  # So would this sort, which XLA picks for some cards and sizes.
    # And so would XLA's own all-reduce kernel, which it prefers to NCCL's on cards of sm_90 or later with NVLink.
    "xla_gpu_experimental_use_collective_kernels": "",
    # It compiles each of XLA's fusions several times over, and most here are arithmetic on indices.
    "xla_gpu_experimental_enable_fusion_autotuner": False,
    # Large products go to cuBLAS. XLA would build, and on a card time, kernels of its own for each shape and size.
    "xla_gpu_enable_triton_gemm": False,
}


def gpu_options(mesh: jax.sharding.Mesh) -> dict[str, Any] | None:
    return _GPU_OPTIONS if mesh.devices.flat[0].platform == "gpu" else None


@dataclasses.dataclass(eq=False)
class Program:
    """`program[size]` is the executable for that size, compiled on first need.

    With `updates`, the first argument is donated, and the function returns it first and one more value after it.
    Whatever else it returns is the same on every device.
    """

    function: Callable[..., Any]
    sizes: tuple[Size, ...]
    arguments: Callable[[Size], tuple[Any, ...]]  # their placeholders at a size
    updates: bool = False
    recycles: bool = False  # The last argument is an earlier result, whose buffers are donated to the new one.
    sized: bool = False  # The function takes `size` as a keyword.
    options: dict[str, Any] | None = None  # for a CPU's compiler
    results_in: jax.NamedSharding | None = None  # where whatever else it returns goes, if not to the devices
    compiled: dict[Size, jax.stages.Compiled] = dataclasses.field(default_factory=dict)

    def source(self, size: Size) -> Callable[..., Any]:
        """The function at that size, to be called inside another program."""
        if not self.sized:
            return self.function
        return functools.wraps(self.function)(functools.partial(self.function, size=size))

    def trace(self, size: Size) -> jax.stages.Traced:
        arguments, function = self.arguments(size), self.source(size)
        shardings = jax.tree.map(lambda leaf: leaf.sharding, arguments)
        mesh = jax.tree.leaves(shardings)[0].mesh
        results: Any = self.results_in or jax.NamedSharding(mesh, jax.P())
        results = (shardings[0], results) if self.updates else results
        if mesh.size > 1:
            inputs, outputs = jax.tree.map(lambda sharding: sharding.spec, (shardings, results))
            function = jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

        def fetched(array: jax.Array, sharding: jax.NamedSharding) -> jax.Array:
            return jax.device_put(array, jax.memory.Space.Device) if sharding.memory_kind == PINNED else array

        @functools.wraps(function)
        def program(*given: Any) -> Any:
            return function(*jax.tree.map(fetched, given, shardings))

        donated = (0,) * self.updates + (len(arguments) - 1,) * self.recycles
        jitted = jax.jit(
            program,
            donate_argnums=donated,
            keep_unused=self.recycles,
            out_shardings=results,
            compiler_options=gpu_options(mesh) or self.options,
        )
        return jitted.trace(*arguments)

    def lower(self, size: Size) -> jax.stages.Lowered:
        return self.trace(size).lower()

    def __getitem__(self, size: Size) -> jax.stages.Compiled:
        if size not in self.compiled:
            self.compiled[size] = self.lower(size).compile()
        return self.compiled[size]


# How a chain of programs is run: each launched by the host, or all as parts of one program that is being traced.
Caller = Callable[[Program, Size], Callable[..., Any]]


def launched(program: Program, size: Size) -> Callable[..., Any]:
    return program[size]


def inlined(program: Program, size: Size) -> Callable[..., Any]:
    """With the barrier, XLA cannot compute a result twice and round it in two ways, as fusing it into readers would."""
    return lambda *arguments: jax.lax.optimization_barrier(program.source(size)(*arguments))


def compile_all(programs: Sequence[Program]) -> None:
    """Lowering holds the GIL and compiling does not, so this thread lowers while others compile."""
    jobs = [(program, size) for program in programs for size in program.sizes]
    pool = concurrent.futures.ThreadPoolExecutor(min(psutil.cpu_count() or 1, 8))
    try:
        with progress("Compiling", len(jobs), "program") as advance:
            futures = []
            for program, size in jobs:
                futures.append(pool.submit(program.lower(size).compile))
                futures[-1].add_done_callback(lambda _: advance(1))
            for (program, size), future in zip(jobs, futures, strict=True):
                program.compiled[size] = future.result()
    finally:
        pool.shutdown(cancel_futures=True)
