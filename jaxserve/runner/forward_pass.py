"""Puts a forward pass together from its two ends and its layers.

Each kind of layer is one jitted function. On a GPU they are called inside one program, which becomes one CUDA graph.
On CPU each is a program of its own, launched once for each layer: a launch costs microseconds there, and compiling
thirty unrolled layers costs thirty times as much as compiling one.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxserve.engine.plan import Capacity
from jaxserve.models.base import CausalLM
from jaxserve.runner import forward
from jaxserve.runner.forward import Begun, CacheState, Forwarded, SlotTables
from jaxserve.runner.program import Placeholders, Program
from jaxserve.runner.upload import UploadLayout
from pallas_kernels.backend import Backend

Weights = list[jax.Array]  # The model's leaves. Walking the module on every call would cost more than a step.


class ForwardPass:
    def __init__(
        self,
        model: CausalLM,
        capacity: Capacity,
        backend: Backend,
        sizes: tuple[int, ...],
        shapes: Placeholders,
        *,
        one_program: bool,
    ) -> None:
        model = shapes.like(model)
        weights, structure = jax.tree.flatten(model)
        cache = shapes.like(jax.eval_shape(lambda: CacheState.empty(model, capacity, backend)))
        layouts = {UploadLayout.of(size, capacity).size: UploadLayout.of(size, capacity) for size in sizes}

        def inputs(size: int) -> tuple[Any, Any]:
            return shapes.array(capacity.max_num_seqs), shapes.array(UploadLayout.of(size, capacity).size)

        @functools.partial(jax.jit, donate_argnums=1)
        def begin(weights: Weights, tables: SlotTables, last_tokens: jax.Array, packed: jax.Array) -> Begun:
            loaded = jax.tree.unflatten(structure, weights)
            return forward.begin(loaded, tables, last_tokens, packed, layouts[len(packed)], capacity, backend)

        @jax.jit
        def end(weights: Weights, *outputs: Any) -> Forwarded:
            x, batch, rows = outputs
            return forward.end(jax.tree.unflatten(structure, weights), x, batch, rows, capacity)

        @functools.cache
        def begun(size: int) -> Begun:
            return shapes.like(begin.eval_shape(weights, cache.tables, *inputs(size)))

        def layer_program(structure: Any, weights: tuple[Any, ...], pool: Any) -> Program:
            @functools.partial(jax.jit, donate_argnums=2)
            def layer(weights: Weights, *arguments: Any) -> tuple[Any, Any]:
                return jax.tree.unflatten(structure, weights)(*arguments)

            return Program(layer, sizes, lambda n: (list(weights), begun(n).x, pool, begun(n).shared, begun(n).step))

        self._begin = Program(begin, sizes, lambda n: (weights, cache.tables, *inputs(n)))
        self._end = Program(end, sizes, lambda n: (weights, begun(n).x, begun(n).step.batch, begun(n).rows))
        self._layers: list[tuple[Program, list[int], int]] = []  # each with the places of its weights and its pool
        place = {id(leaf): at for at, leaf in enumerate(weights)}
        program_of_kind = functools.cache(layer_program)
        for layer, at in zip(model.model.layers, model.cache_of_layer, strict=True):
            leaves, layer_structure = jax.tree.flatten(layer)
            program = program_of_kind(layer_structure, tuple(leaves), cache.pools[at])
            self._layers.append((program, [place[id(leaf)] for leaf in leaves], at))

        # XLA takes pools that fill the card for a shortage, and would spend seconds looking for values to recompute.
        options = {"xla_disable_hlo_passes": "rematerialization"}
        traced = functools.partial(self._run, lambda program: program.function)
        whole = jax.jit(traced, donate_argnums=1, compiler_options=options)
        self.whole = Program(whole, sizes, lambda n: (weights, cache, *inputs(n))) if one_program else None
        parts = dict.fromkeys([self._begin, *(program for program, *_ in self._layers), self._end])
        self.programs = [self.whole] if self.whole else list(parts)

    def __call__(
        self, size: int, weights: Weights, cache: CacheState, last_tokens: jax.Array, packed: Any
    ) -> tuple[CacheState, Forwarded]:
        if self.whole:
            return self.whole[size](weights, cache, last_tokens, packed)
        return self._run(lambda program: program[size], weights, cache, last_tokens, packed)

    def _run(
        self,
        callable_of: Callable[[Program], Any],
        weights: Weights,
        cache: CacheState,
        last_tokens: jax.Array,
        packed: Any,
    ) -> tuple[CacheState, Forwarded]:
        x, shared, step, lengths, rows = callable_of(self._begin)(weights, cache.tables, last_tokens, packed)
        pools = list(cache.pools)
        for program, places, at in self._layers:
            x, pools[at] = callable_of(program)([weights[place] for place in places], x, pools[at], shared, step)
        tables = SlotTables([table for table, _ in step.paging], lengths)
        return CacheState(pools, tables), callable_of(self._end)(weights, x, step.batch, rows)
