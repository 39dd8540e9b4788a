"""Every program that a runner can launch, each compiled once for each size on its ladder."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from tqdm import tqdm

from jaxserve.engine.plan import Capacity
from jaxserve.models.base import CausalLM
from jaxserve.runner import sampling
from jaxserve.runner.device import Device
from jaxserve.runner.forward import CacheState, Forwarded, forward
from jaxserve.runner.shapes import SCORING_ROWS, ladders, row_capacity
from jaxserve.runner.upload import ROW_WIDTH, Rows, UploadLayout


@dataclasses.dataclass
class Program:
    """`program[size]` is the executable for that size, compiled on first need."""

    function: Any  # jitted
    sizes: tuple[int, ...]
    arguments: Callable[[int], tuple[Any, ...]]  # their shapes at a size; static ones are left out when calling
    compiled: dict[int, jax.stages.Compiled] = dataclasses.field(default_factory=dict)

    def lower(self, size: int) -> jax.stages.Lowered:
        return self.function.lower(*self.arguments(size))

    def __getitem__(self, size: int) -> jax.stages.Compiled:
        if size not in self.compiled:
            self.compiled[size] = self.lower(size).compile()
        return self.compiled[size]


class Programs:
    """Needs only shapes, so the model may be unloaded, and `sharding` may name a GPU that is not here."""

    def __init__(
        self,
        model: CausalLM,
        capacity: Capacity,
        device: Device,
        max_logprobs: int,
        sharding: jax.sharding.Sharding | None = None,
    ) -> None:
        def shaped(*shape: int, dtype: Any = jnp.int32) -> Any:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

        def abstract(tree: Any) -> Any:
            return jax.tree.map(lambda leaf: shaped(*leaf.shape, dtype=leaf.dtype), tree)

        def hidden(count: int) -> jax.ShapeDtypeStruct:
            return shaped(count, model.hidden_size, dtype=model.dtype)

        def logits(count: int) -> jax.ShapeDtypeStruct:
            return shaped(count, vocab, dtype=jnp.float32)

        def rows(count: int) -> Rows:
            return Rows(shaped(count, ROW_WIDTH))

        # Programs take the weights as a flat list: walking the module on every call would cost more than a step.
        weights, structure = jax.tree.flatten(abstract(model))
        vocab, most_rows = model.vocab_size, row_capacity(capacity.max_num_seqs)
        cache = abstract(jax.eval_shape(lambda: CacheState.empty(model, capacity, device.backend)))
        sampler = abstract(jax.eval_shape(lambda: sampling.SamplerState.empty(capacity.max_num_seqs, vocab)))
        bits_per_pass = 4 if device.is_gpu else 1  # A GPU's passes are bound by memory, a CPU's by arithmetic.

        @functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
        def forward_pass(layout: UploadLayout, weights: list[jax.Array], *state: Any) -> tuple[CacheState, Forwarded]:
            cache, last_tokens, packed = state
            return forward(
                jax.tree.unflatten(structure, weights), cache, last_tokens, packed, layout, capacity, device.backend
            )

        def forward_arguments(size: int) -> tuple[Any, ...]:
            layout = UploadLayout.of(size, capacity)
            return layout, weights, cache, sampler.last_tokens, shaped(layout.size)

        @functools.partial(jax.jit, static_argnums=0)
        def head(size: int, weights: list[jax.Array], *padded: Any) -> tuple[jax.Array, Rows, jax.Array]:
            last_hidden, rows, positions = jax.tree.map(lambda array: array[:size], padded)
            return jax.tree.unflatten(structure, weights).logits(last_hidden), rows, positions

        @jax.jit
        def pick_for_scoring(hidden: jax.Array, indices: jax.Array) -> jax.Array:
            return jnp.pad(hidden[indices], [(0, most_rows - SCORING_ROWS), (0, 0)])

        self.token_ladder, self.row_ladder = ladders(capacity, model.dtype, device.is_gpu)
        by_tokens, by_rows = self.token_ladder.sizes, self.row_ladder.sizes
        self.forward = Program(forward_pass, by_tokens, forward_arguments)
        self.pick_for_scoring = Program(pick_for_scoring, by_tokens, lambda n: (hidden(n), shaped(SCORING_ROWS)))
        self.head = Program(
            head, by_rows, lambda n: (n, weights, hidden(most_rows), rows(most_rows), shaped(most_rows))
        )
        self.install = Program(
            jax.jit(sampling.install, donate_argnums=0),
            (1,),
            lambda _: (sampler, shaped(), shaped(vocab), shaped(vocab, dtype=jnp.float32)),
        )
        self.adjust = Program(
            jax.jit(sampling.adjust),
            by_rows,
            lambda n: (logits(n), rows(n), sampler, shaped(n, -(-vocab // 8), dtype=jnp.uint8)),
        )
        self.keep_top_k, self.keep_top_p = (
            Program(jax.jit(stage, static_argnums=2), by_rows, lambda n: (logits(n), rows(n), bits_per_pass))
            for stage in (sampling.keep_top_k, sampling.keep_top_p)
        )
        self.add_noise = Program(jax.jit(sampling.add_noise), by_rows, lambda n: (logits(n), rows(n), shaped(n)))
        self.choose = Program(
            jax.jit(sampling.choose, donate_argnums=0), by_rows, lambda n: (sampler, logits(n), logits(n), rows(n))
        )
        self.score = Program(
            jax.jit(sampling.score, static_argnums=2),
            by_rows,
            lambda n: (logits(n), shaped(n), min(max_logprobs, vocab)),
        )

    def compile_all(self) -> None:
        """Lowering holds the GIL and compiling does not, so this thread lowers while others compile."""
        programs = [program for program in vars(self).values() if isinstance(program, Program)]
        jobs = [(program, size) for program in programs for size in program.sizes]
        pool = concurrent.futures.ThreadPoolExecutor(min(psutil.cpu_count() or 1, 8))
        try:
            with tqdm(desc="Compiling", total=len(jobs), unit="program") as progress:
                futures = []
                for program, size in jobs:
                    futures.append(pool.submit(program.lower(size).compile))
                    futures[-1].add_done_callback(lambda _: progress.update())
                for (program, size), future in zip(jobs, futures, strict=True):
                    program.compiled[size] = future.result()
        finally:
            pool.shutdown(cancel_futures=True)
