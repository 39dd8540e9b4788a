"""Joins a small step's programs, so that a GPU runs it as one CUDA graph, unless a mask must come between.

Nothing in such a step is allocated on the device but XLA's own temporary buffer, which therefore keeps its address,
so no graph is recorded again. Steps of more rows last long enough to hide their parts' launches, and run just the
stages that they need.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxserve.engine.plan import Capacity, Plan
from jaxserve.runner.batch import SamplerInput
from jaxserve.runner.download import Download
from jaxserve.runner.forward_pass import GRAPH_OPTIONS, Weights
from jaxserve.runner.placement import Placeholders
from jaxserve.runner.program import Program, inlined
from jaxserve.runner.sampling import EVERY_STAGE, Masks, SamplerState, Stages
from jaxserve.runner.state import DeviceState

if TYPE_CHECKING:
    from jaxserve.runner.catalog import Catalog

MOST_ROWS = 64
# A step takes the first of these that covers its requests. Each costs a compilation of the whole model at every size.
_STAGES = Stages(), Stages(adjust=True, keep_few=True, add_noise=True), EVERY_STAGE
_FREE_TOKENS = 16  # A GPU's products have no smaller tile, so padding up to here costs nothing.


class Joined:
    """The programs' sizes are rows."""

    def __init__(self, parts: "Catalog", capacity: Capacity, shapes: Placeholders) -> None:
        self._parts, self._capacity, self._shapes = parts, capacity, shapes
        self.sizes = tuple(rows for rows in parts.row_ladder.sizes if rows <= MOST_ROWS)
        self.sample = {stages: self._sampling(stages) for stages in _STAGES}
        self.decode = {
            (stages, repeats): self._decoding(stages, repeats)
            for stages in _STAGES
            for repeats in sorted({1, capacity.burst})
        }

    def tokens(self, rows: int) -> int:
        """In the decode step for that many rows, which has room for all of their drafts."""
        capacity = self._capacity
        tokens = min(rows, capacity.max_num_seqs) * (capacity.drafts + 1)
        return self._parts.step_size(min(tokens, capacity.max_num_batched_tokens))

    def sample_for(self, stages: Stages) -> Program:
        return self.sample[_covering(stages)]

    def decode_for(self, plan: Plan, rows: int, stages: Stages) -> Program | None:
        """For a steady plan, unless most of the program's tokens would be places for drafts that are absent."""
        is_tight = self.tokens(rows) <= max(2 * self._parts.step_size(len(plan.tokens)), _FREE_TOKENS)
        fits = plan.repeats > 1 or (rows in self.sizes and is_tight)
        return self.decode[_covering(stages), plan.repeats] if fits else None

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
            options=GRAPH_OPTIONS,
            results_in=self._shapes.staging,
        )

    def _decoding(self, stages: Stages, repeats: int) -> Program:
        parts, forward = self._parts, self._parts.forward

        def step(state: DeviceState, weights: Weights, packed: jax.Array, size: int) -> tuple[DeviceState, Download]:
            upcoming, longest = state.sampler.upcoming, self._capacity.drafts + 1
            cache, forwarded = forward.inlined(state.cache, weights, upcoming, packed, longest=longest)
            sampler, sampled = parts.sample(inlined, size, stages, Masks(), state.sampler, weights, forwarded.to_sample)
            state, drafts = parts.draft(inlined, state._replace(cache=cache, sampler=sampler), weights, forwarded)
            return state, Download.of(sampled._replace(drafts=None if drafts is None else _fitted(drafts, size)))

        def decode(*arguments: Any, size: int) -> tuple[DeviceState, Download]:
            once = functools.partial(step, size=size)
            return once(*arguments) if repeats == 1 else _burst(jax.jit(once), repeats, *arguments)

        return Program(
            decode,
            self.sizes if repeats == 1 else self.sizes[:1],
            lambda rows: (parts.state, parts.weights, forward.upload(self.tokens(rows))),
            updates=True,
            sized=True,
            options=GRAPH_OPTIONS,
            results_in=self._shapes.staging,
        )


def _covering(stages: Stages) -> Stages:
    return next(own for own in _STAGES if own.cover(stages))


def _fitted(drafts: jax.Array, rows: int) -> jax.Array:
    """A step's layout has a row for each token that it may hold, which is not the count that it samples."""
    return jnp.pad(drafts[:rows], [(0, max(rows - len(drafts), 0)), (0, 0)])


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
