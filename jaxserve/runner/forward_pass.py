"""Puts a forward pass together from its two ends and its layers.

Each kind of layer is one jitted function. On a GPU they are called inside one program, which becomes one CUDA graph.
So are they with the native kernels. On XLA's own CPU operations each is a program, launched once for each layer: a
launch costs about 0.1 ms there, and compiling thirty unrolled layers costs thirty times as much as compiling one.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxserve.models.base import CausalLM
from jaxserve.runner import batch
from jaxserve.runner.batch import Activations, ForwardOutput, StaticArgs
from jaxserve.runner.caches import CacheState, SlotTables
from jaxserve.runner.device import Device
from jaxserve.runner.placement import Placeholders, small_zeros
from jaxserve.runner.program import Program
from jaxserve.runner.shapes import Decoding, StepSize
from jaxserve.runner.sharing import CacheView
from jaxserve.runner.upload import UploadLayout

Weights = list[jax.Array]  # The model's leaves. Walking the module on every call would cost more than a step.


class ForwardPass:
    def __init__(
        self,
        model: CausalLM,
        static: StaticArgs,
        sizes: tuple[StepSize, ...],
        shapes: Placeholders,
        device: Device,
    ) -> None:
        weights, structure, capacity = shapes.weights(model), jax.tree.structure(model), static.capacity
        self.cache = cache = CacheState.placeholders(model, capacity, static.backend, shapes)
        on_cpu = device.cpu_options(model.dtype)

        def upload(size: StepSize) -> Any:
            return shapes.upload(UploadLayout.of(size, capacity).size)

        def inputs(size: StepSize) -> tuple[Any, Any]:
            return shapes.array(capacity.max_num_seqs, capacity.drafts + 1), upload(size)

        @functools.partial(jax.jit, static_argnames="size")
        def begin(
            tables: SlotTables, weights: Weights, upcoming: jax.Array, packed: jax.Array, size: StepSize
        ) -> tuple[SlotTables, Activations]:
            loaded = jax.tree.unflatten(structure, weights)
            longest = size.width if isinstance(size, Decoding) else None
            return batch.begin(loaded, tables, upcoming, packed, UploadLayout.of(size, capacity), static, longest)

        @jax.jit
        def end(weights: Weights, activations: Activations, tapped: list[Any]) -> ForwardOutput:
            return batch.end(jax.tree.unflatten(structure, weights), activations, tapped, capacity)

        @functools.cache
        def activations(size: StepSize) -> Activations:
            return shapes.copied(self._begin.trace(size).out_info[1])

        def layer_program(structure: Any, weights: tuple[Any, ...], pool: Any) -> Program:
            @jax.jit
            def layer(
                pool: Any, weights: Weights, tables: list[jax.Array], activations: Activations
            ) -> tuple[Any, Any]:
                step = activations.inputs.context(tables, static)
                loaded, following = jax.tree.unflatten(structure, weights)
                x, pool = loaded(activations.x, pool, activations.shared, step, following)
                return pool, x

            def arguments(size: StepSize) -> tuple[Any, ...]:
                return pool, list(weights), cache.tables.pages, activations(size)

            return Program(layer, sizes, arguments, updates=True, options=on_cpu)

        self.activations, self.upload = activations, upload
        self._begin = Program(
            begin, sizes, lambda n: (cache.tables, weights, *inputs(n)), updates=True, sized=True, options=on_cpu
        )
        self._end = Program(end, sizes, lambda n: (weights, activations(n), [activations(n).x] * len(model.taps)))
        self._taps = model.taps
        self._layers: list[tuple[Program, list[int], int]] = []  # each with the places of its weights and its pool
        place = {id(leaf): at for at, leaf in enumerate(jax.tree.leaves(model))}
        program_of_kind = functools.cache(layer_program)
        for *modules, at in zip(model.model.layers, model.model.norms[1:], model.cache_of_layer, strict=True):
            leaves, layer_structure = jax.tree.flatten(modules)
            placeholders = tuple(each for module in modules for each in shapes.weights(module))
            if isinstance(pool := cache.pools[at], CacheView):  # Its place is a value, so one trace serves its kind.
                pool = dataclasses.replace(pool, base=0, part=0)
            program = program_of_kind(layer_structure, placeholders, pool)
            self._layers.append((program, [place[id(leaf)] for leaf in leaves], at))

        def forward_pass(*arguments: Any, size: StepSize) -> tuple[CacheState, ForwardOutput]:
            return self.inlined(size, *arguments[:-1])

        def whole_arguments(size: StepSize) -> tuple[Any, ...]:
            return cache, weights, *inputs(size), shapes.copied(self._end.trace(size).out_info)

        options = on_cpu if device.is_native else None
        whole = Program(forward_pass, sizes, whole_arguments, updates=True, recycles=True, sized=True, options=options)
        self._results: dict[StepSize, ForwardOutput] = {}  # the last of each size
        is_whole = device.joins_programs or device.is_native or capacity.pages_per_block  # Views exist only inside one.
        self.whole = whole if is_whole else None
        parts = dict.fromkeys([self._begin, *(program for program, *_ in self._layers), self._end])
        self.programs = [self.whole] if self.whole else list(parts)

    def __call__(
        self, size: StepSize, cache: CacheState, weights: Weights, upcoming: jax.Array, packed: Any
    ) -> tuple[CacheState, ForwardOutput]:
        """What it returns is valid until the next call."""
        if not self.whole:
            return self._run(lambda program: program[size], cache, weights, upcoming, packed)
        earlier = self._results.pop(size, None) or small_zeros(self.whole.arguments(size)[-1])
        cache, self._results[size] = self.whole[size](cache, weights, upcoming, packed, earlier)
        return cache, self._results[size]

    def forget_results(self) -> None:
        self._results.clear()

    def inlined(self, size: StepSize, *arguments: Any) -> tuple[CacheState, ForwardOutput]:
        """As a part of a program that is being traced."""
        return self._run(lambda program: program.source(size), *arguments)

    def _run(
        self,
        callable_of: Callable[[Program], Any],
        cache: CacheState,
        weights: Weights,
        upcoming: jax.Array,
        packed: Any,
    ) -> tuple[CacheState, ForwardOutput]:
        tables, activations = callable_of(self._begin)(cache.tables, weights, upcoming, packed)
        cache, tapped = cache._replace(tables=tables), [activations.x] * self._taps.count(0)
        for depth, (program, places, at) in enumerate(self._layers, 1):
            own = [weights[place] for place in places]
            pool, x = callable_of(program)(cache.read(at), own, tables.pages, activations)
            cache, activations = cache.write(at, pool), activations._replace(x=x)
            tapped += [x] * self._taps.count(depth)
        return cache, callable_of(self._end)(weights, activations, tapped)
