"""Joins a small step's programs, so that a GPU runs it as one CUDA graph, unless a mask must come between.

Nothing in such a step is allocated on the device but XLA's own temporary buffer, which therefore keeps its address,
so no graph is recorded again.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxserve.engine.plan import Capacity
from jaxserve.runner.batch import SamplerInput
from jaxserve.runner.download import Download
from jaxserve.runner.forward_pass import Weights
from jaxserve.runner.placement import Placeholders
from jaxserve.runner.program import Program, inlined
from jaxserve.runner.sampling import EVERY_STAGE, Masks, SamplerState, Stages
from jaxserve.runner.shapes import MOST_JOINED_ROWS, Decoding
from jaxserve.runner.state import DeviceState

if TYPE_CHECKING:
    from jaxserve.runner.catalog import Catalog

# A step takes the first of these that covers its requests. Each costs a compilation of the whole model at every size.
_STAGES = Stages(adjust=True, draw=True), EVERY_STAGE


class Joined:
    """`sample` goes from the head to the tokens, by rows. `decode` is a whole steady step."""

    def __init__(self, parts: "Catalog", capacity: Capacity, shapes: Placeholders) -> None:
        self._parts, self._capacity, self._shapes = parts, capacity, shapes
        self.sizes = tuple(rows for rows in parts.row_ladder.sizes if rows <= MOST_JOINED_ROWS)
        self.sample = {stages: self._sampling(stages) for stages in _STAGES}
        self.decode = {
            (stages, repeats): self._decoding(stages, repeats)
            for stages in _STAGES
            for repeats in sorted({1, capacity.burst})
        }

    def sample_for(self, stages: Stages) -> Program:
        return self.sample[_covering(stages)]

    def decode_for(self, stages: Stages, repeats: int) -> Program:
        return self.decode[_covering(stages), repeats]

    def _sampling(self, stages: Stages) -> Program:
        parts = self._parts

        def sample(state: SamplerState, weights: Weights, to_sample: SamplerInput, masks: Masks, size: int) -> Any:
            state, sampled = parts.sample(inlined, size, stages, masks, state, weights, to_sample)
            return state, Download.of(sampled)

        def arguments(rows: int) -> tuple[Any, ...]:
            masks = Masks.blank(rows * (self._capacity.drafts + 1), parts.vocab_size)
            uploads = jax.tree.map(lambda mask: self._shapes.upload(*mask.shape, dtype=mask.dtype), masks)
            return parts.state.sampler, *parts.head.arguments(rows), uploads

        return Program(
            sample,
            self.sizes,
            arguments,
            updates=True,
            sized=True,
            results_in=self._shapes.staging,
        )

    def _decoding(self, stages: Stages, repeats: int) -> Program:
        parts, forward = self._parts, self._parts.forward

        def step(
            state: DeviceState, weights: Weights, packed: jax.Array, size: Decoding
        ) -> tuple[DeviceState, Download]:
            cache, forwarded = forward.inlined(size, state.cache, weights, state.sampler.upcoming, packed)
            rows = parts.sampling_size(size.rows, has_drafts=size.width > 1)
            sampler, sampled = parts.sample(inlined, rows, stages, Masks(), state.sampler, weights, forwarded.to_sample)
            state = state._replace(cache=cache, sampler=sampler)
            state, drafts = parts.draft(inlined, size, state, weights, forwarded, proposes=size.width > 1)
            return state, Download.of(sampled._replace(drafts=drafts))

        def decode(*arguments: Any, size: Decoding) -> tuple[DeviceState, Download]:
            once = functools.partial(step, size=size)
            return once(*arguments) if repeats == 1 else _burst(jax.jit(once), repeats, *arguments)

        return Program(
            decode,
            tuple(size for sizes in parts.sizes.joined.values() for size in sizes if repeats == 1 or size.rows == 1),
            lambda size: (parts.state, parts.weights, forward.upload(size)),
            updates=True,
            sized=True,
            results_in=self._shapes.staging,
        )


def _covering(stages: Stages) -> Stages:
    return next(own for own in _STAGES if own.cover(stages))


def _burst(step: Any, repeats: int, state: DeviceState, weights: Weights, packed: jax.Array) -> tuple[Any, Download]:
    """Repeats a step of one live row. XLA's runtime replays the graph, without passing the arguments again."""

    def once(_: int, carried: Any) -> Any:
        state, packed, earlier = jax.lax.optimization_barrier(carried)  # What XLA hoisted would be a second graph.
        state, download = step(state, weights, packed)
        # A write at the loop's index would become a node of the graph that changes with every turn.
        return state, packed, jnp.concatenate([earlier[1:], download.packed[:1]])

    _, layout = step.eval_shape(state, weights, packed)
    blank = jnp.zeros((repeats, layout.packed.shape[1]), jnp.int32)
    state, _, rows = jax.lax.fori_loop(0, repeats, once, (state, packed, blank))
    return state, dataclasses.replace(layout, packed=rows)
