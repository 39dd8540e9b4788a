"""A jitted function that is compiled ahead of time, once for each size on a ladder."""

import concurrent.futures
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from tqdm import tqdm


@dataclasses.dataclass(eq=False)
class Program:
    """`program[size]` is the executable for that size, compiled on first need."""

    function: Any  # jitted
    sizes: tuple[int, ...]
    arguments: Callable[[int], tuple[Any, ...]]  # their shapes at a size; a call leaves the static ones out
    compiled: dict[int, jax.stages.Compiled] = dataclasses.field(default_factory=dict)

    def lower(self, size: int) -> jax.stages.Lowered:
        return self.function.lower(*self.arguments(size))

    def __getitem__(self, size: int) -> jax.stages.Compiled:
        if size not in self.compiled:
            self.compiled[size] = self.lower(size).compile()
        return self.compiled[size]


@dataclasses.dataclass(frozen=True)
class Placeholders:
    """Makes arguments that have a shape and no data. `sharding` may name a GPU that is not here."""

    sharding: jax.sharding.Sharding | None = None

    def array(self, *shape: int, dtype: Any = jnp.int32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.sharding)

    def like(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: self.array(*leaf.shape, dtype=leaf.dtype), tree)


def compile_all(programs: Sequence[Program]) -> None:
    """Lowering holds the GIL and compiling does not, so this thread lowers while others compile."""
    jobs = [(program, size) for program in programs for size in program.sizes]
    pool = concurrent.futures.ThreadPoolExecutor(min(psutil.cpu_count() or 1, 8))
    try:
        with tqdm(desc="Compiling", total=len(jobs), unit="program", mininterval=1) as progress:
            futures = []
            for program, size in jobs:
                futures.append(pool.submit(program.lower(size).compile))
                futures[-1].add_done_callback(lambda _: progress.update())
            for (program, size), future in zip(jobs, futures, strict=True):
                program.compiled[size] = future.result()
    finally:
        pool.shutdown(cancel_futures=True)
