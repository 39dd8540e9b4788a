"""Every program that a runner can launch, with the shapes of its arguments."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.config import EngineConfig
from jaxserve.engine.plan import Capacity
from jaxserve.models.base import CausalLM
from jaxserve.runner import caches, sampling
from jaxserve.runner.adapters import AdapterWriter
from jaxserve.runner.batch import ForwardOutput, Inputs, SamplerInput, StaticArgs
from jaxserve.runner.device import Device
from jaxserve.runner.download import Sampled
from jaxserve.runner.drafters import choose_drafter, verify
from jaxserve.runner.forward_pass import ForwardPass, Weights
from jaxserve.runner.joined import Joined
from jaxserve.runner.placement import Placeholders
from jaxserve.runner.pooling import PoolingPass
from jaxserve.runner.program import Caller, Program
from jaxserve.runner.sampling import Masks, Stages
from jaxserve.runner.shapes import (
    MOST_JOINED_ROWS,
    SCORING_ROWS,
    Narrow,
    SamplingSize,
    SizeChooser,
    StepSize,
    ladders,
    row_capacity,
    tokens_in,
)
from jaxserve.runner.state import DeviceState, remember
from jaxserve.runner.tower_pass import TowerPass
from jaxserve.runner.upload import ROW_WIDTH, RowTable
from pallas_kernels.draw import Cut


class Catalog:
    """Needs only shapes, so the model may be unloaded. A program that these options never launch has no sizes."""

    def __init__(
        self, config: EngineConfig, model: CausalLM, capacity: Capacity, device: Device, mesh: jax.sharding.Mesh
    ) -> None:
        shapes, drafter = Placeholders(mesh, model.split), choose_drafter(config)
        tower, model = model.tower, model.without_tower()
        self.shapes, self.weights, self._structure = shapes, shapes.weights(model), jax.tree.structure(model)
        self._hidden_size, self._dtype = model.hidden_size, model.dtype
        self._options, self._is_native = device.cpu_options(model.dtype), device.is_native
        tokens, self.row_ladder = ladders(capacity, model, device)
        always_proposes = not drafter or drafter.is_free
        self.sizes = SizeChooser(
            capacity, tokens, joins_programs=device.joins_programs, always_proposes=always_proposes
        )
        self.token_ladder = self.sizes.tokens
        static = StaticArgs(capacity, device.backend, model.split)
        self._capacity, self.vocab_size = capacity, model.vocab_size
        self.forward = ForwardPass(model, static, self.sizes.forward, shapes, device)
        embeddings = self.forward.cache.tables.embeddings
        self.tower = TowerPass(tower, static, embeddings, shapes, self._options) if tower else None
        sampler = sampling.SamplerState.placeholders(capacity, model.vocab_size, shapes)
        history = (
            shapes.array(capacity.max_num_seqs, capacity.max_model_len) if drafter and drafter.keeps_history else None
        )
        self.state = DeviceState(self.forward.cache, sampler, history)
        self._add_sampling(capacity, model.vocab_size, config, device)
        self._add_prefix_hits(capacity)
        self._add_drafting(drafter, len(model.taps), static)
        self.adapters = AdapterWriter(model, shapes)
        self.generates, sizes = model.generates, (self.token_ladder, self.row_ladder)
        self.pooling = PoolingPass(model, *sizes, shapes, device.backend, self._options) if model.pools else None
        self.joined = Joined(self, capacity, shapes) if device.joins_programs else None

    def all(self) -> list[Program]:
        passes = [program for each in (self.forward, self.pooling, self.tower) if each for program in each.programs]
        if not self.generates:
            return [*passes, *self.adapters.programs, self.set_page_tables, self.set_home, self.copy_state]
        others = [program for program in vars(self).values() if isinstance(program, Program)]
        joined = [*self.joined.decode.values(), *self.joined.sample.values()] if self.joined else []
        return [*passes, *joined, *others, *self.adapters.programs]

    def trace_model(self) -> None:
        """Traces the draw, and all that reads weights at the smallest and the largest size. They call every kernel."""
        tower = self.tower.programs if self.tower else []
        smallest = 0 if self._is_native else 1  # Those kernels take every size alike.
        for program in (*self.forward.programs, self.propose, *tower):
            for size in {*program.sizes[:smallest], *program.sizes[-1:]}:
                program.trace(size)
        for size in {self.row_ladder.sizes[0], self.head.sizes[-1]}:
            self.head.trace(size)
        if self.generates and not self._is_native:
            self.draw.trace(self.row_ladder.sizes[0])

    def sampling_size(self, rows: int, *, has_drafts: bool) -> SamplingSize:
        return Narrow(rows) if self._capacity.drafts and not has_drafts else rows

    def entries(self, size: SamplingSize) -> int:
        return size.rows if isinstance(size, Narrow) else size * (self._capacity.drafts + 1)

    def sample(
        self,
        call: Caller,
        size: SamplingSize,
        stages: Stages,
        masks: Masks,
        state: sampling.SamplerState,
        weights: Weights,
        to_sample: SamplerInput,
    ) -> tuple[sampling.SamplerState, Sampled]:
        """From the head to the tokens, for `size` rows."""
        raw, rows, positions = call(self.head, size)(weights, to_sample)
        logits = raw if masks.outside_grammar is None else call(self.forbid, size)(raw, masks.outside_grammar)
        reported, surveyed = logits, None
        if masks.banned is not None:
            logits = call(self.forbid, size)(logits, masks.banned)
        is_masked = logits is not raw
        if stages.adjust or masks.forced is not None:
            forced = np.full(len(raw), -1, np.int32) if masks.forced is None else masks.forced
            logits, surveyed = call(self.adjust, size)(logits, rows, state, forced)
        if stages.draw:
            surveyed = surveyed or call(self.survey, size)(logits)
            if is_masked:
                surveyed = surveyed._replace(is_finite=call(self.survey, size)(raw).is_finite)
            if stages.keep_top_k:
                logits = call(self.keep_top_k, size)(logits, rows)
            if stages.keep_top_p:
                logits = call(self.keep_top_p, size)(logits, rows)
            state, (tokens, chosen, cut) = call(self.draw, size)(state, surveyed, logits, rows, positions)
        else:
            state, (tokens, chosen) = call(self.choose, size)(state, raw, logits, rows)
        if stages.score and self._scores_processed:
            reported = call(self.sampled_from, size)(logits, rows, cut) if stages.draw else logits
        return state, Sampled(chosen, call(self.score, size)(reported, tokens) if stages.score else None)

    def draft(
        self,
        call: Caller,
        size: StepSize,
        state: DeviceState,
        weights: Weights,
        forwarded: ForwardOutput,
        *,
        proposes: bool,
    ) -> tuple[DeviceState, jax.Array | None]:
        if forwarded.inputs is None:
            return state, None
        hidden = forwarded.hidden if forwarded.features is None else forwarded.features
        return call(self.drafting(proposes=proposes), size)(state, weights, hidden, forwarded.inputs)

    def drafting(self, *, proposes: bool) -> Program:
        return self.propose if proposes or not self.follow.sizes else self.follow

    def _hidden(self, count: int, taps: int = 0) -> Any:
        return self.shapes.array(count, max(taps, 1) * self._hidden_size, dtype=self._dtype)

    def _add_sampling(self, capacity: Capacity, vocab: int, config: EngineConfig, device: Device) -> None:
        """Each stage has W entries for each row, or one at a `Narrow` size."""
        array, sampler, structure, width = self.shapes.array, self.state.sampler, self._structure, capacity.drafts + 1
        counts = [rows for rows in self.row_ladder.sizes if rows > MOST_JOINED_ROWS or not device.joins_programs]
        narrow = tuple(map(Narrow, counts)) if capacity.drafts else ()
        by_rows, with_scoring = (*narrow, *counts), (*narrow, *sorted({*counts, SCORING_ROWS}))
        most_rows, entries = row_capacity(capacity.max_num_seqs), self.entries
        bits_per_pass = 4 if device.is_gpu else 1  # A GPU's passes are bound by memory, a CPU's by arithmetic.

        def ints(n: SamplingSize) -> Any:
            return array(entries(n))

        def logits(n: SamplingSize) -> Any:
            return array(entries(n), vocab, dtype=jnp.float32)

        def bits(n: SamplingSize) -> Any:
            return array(entries(n), -(-vocab // 8), dtype=jnp.uint8)

        def rows(n: SamplingSize) -> RowTable:
            return RowTable(array(entries(n), ROW_WIDTH))

        def head(weights: Weights, padded: SamplerInput, size: SamplingSize) -> tuple[jax.Array, RowTable, jax.Array]:
            stride = width if isinstance(size, Narrow) else 1
            hidden, rows, positions = jax.tree.map(lambda each: each[: entries(size) * stride : stride], padded)
            hidden = jax.lax.optimization_barrier(hidden)  # XLA would fold the slice into its call of cuBLAS.
            return jax.tree.unflatten(structure, weights).logits(hidden, device.backend), rows, positions

        def pick_for_scoring(hidden: jax.Array, indices: jax.Array) -> jax.Array:
            return jnp.pad(hidden[indices], [(0, most_rows * width - len(indices)), (0, 0)])

        def narrowed(state: sampling.SamplerState, size: SamplingSize) -> sampling.SamplerState:
            """The stages take a row's entries to be as many as its upcoming tokens."""
            return state._replace(upcoming=state.upcoming[:, :1]) if isinstance(size, Narrow) else state

        def adjust(logits: jax.Array, rows: RowTable, state: Any, forced: jax.Array, size: SamplingSize) -> Any:
            adjusted = sampling.adjust(logits, rows, narrowed(state, size), forced)
            return adjusted, sampling.survey(adjusted, logits)  # in the same pass

        def ending(stage: Any, arguments: Any, **options: Any) -> Program:
            def choose(state: Any, *given: Any, size: SamplingSize) -> Any:
                after, chosen = stage(narrowed(state, size), *given, **options)
                upcoming = jax.lax.dynamic_update_slice(state.upcoming, after.upcoming, (0, 0))
                return after._replace(upcoming=upcoming), chosen

            return Program(choose, by_rows, lambda n: (sampler, *arguments(n)), updates=True, sized=True)

        def surveyed(n: SamplingSize) -> sampling.GroupStats:
            return self.shapes.copied(jax.eval_shape(sampling.survey, logits(n)))

        def cut(n: SamplingSize) -> Cut:
            return Cut(array(entries(n), dtype=jnp.float32), ints(n))

        to_sample = SamplerInput(self._hidden(most_rows * width), rows(most_rows), ints(most_rows))
        # The stages do without these options, which would sum a vocabulary less exactly.
        self.head = Program(head, with_scoring, lambda _: (self.weights, to_sample), sized=True, options=self._options)
        self.pick_for_scoring = Program(
            pick_for_scoring, self.token_ladder.sizes, lambda n: (self._hidden(n), ints(SCORING_ROWS))
        )
        uploads = self.shapes.upload(), self.shapes.upload(vocab), self.shapes.upload(vocab, dtype=jnp.float32)
        self.install = Program(sampling.install, (1,), lambda _: (sampler, *uploads), updates=True)
        self.forbid = Program(sampling.forbid, by_rows, lambda n: (logits(n), bits(n)))
        self.adjust = Program(adjust, by_rows, lambda n: (logits(n), rows(n), sampler, ints(n)), sized=True)
        self.survey = Program(sampling.survey, by_rows, lambda n: (logits(n),))
        self.keep_top_k, self.keep_top_p = (
            Program(functools.partial(stage, bits_per_pass=bits_per_pass), by_rows, lambda n: (logits(n), rows(n)))
            for stage in (sampling.keep_top_k, sampling.keep_top_p)
        )
        self.draw = ending(sampling.draw, lambda n: (surveyed(n), logits(n), rows(n), ints(n)), backend=device.backend)
        self.choose = ending(sampling.choose, lambda n: (logits(n), logits(n), rows(n)))
        self._scores_processed = config.logprobs_mode.startswith("processed")
        self.sampled_from = Program(
            sampling.sampled_from, by_rows * self._scores_processed, lambda n: (logits(n), rows(n), cut(n))
        )
        alternatives, normalise = min(config.max_logprobs, vocab), config.logprobs_mode.endswith("logprobs")
        score = functools.partial(sampling.score, alternatives=alternatives, normalise=normalise)
        self.score = Program(score, with_scoring, lambda n: (logits(n), ints(n)))

    def _add_prefix_hits(self, capacity: Capacity) -> None:
        upload, cache = self.shapes.upload, self.state.cache
        rows = upload(len(capacity.pools), cache.tables.pages[0].shape[1])
        self.set_page_tables = Program(
            caches.set_page_tables,
            (1,) * capacity.caches_prefixes,
            lambda _: (cache.tables, upload(), rows),
            updates=True,
        )
        homes, stride = cache.tables.homes, capacity.stride
        self.set_home = Program(
            functools.partial(caches.set_home, stride=stride),
            (1,) * bool(homes),
            lambda _: (cache.tables, upload(), upload()),
            updates=True,
        )
        self.copy_state = Program(
            functools.partial(caches.copy_state, stride=stride),
            (1,) * bool(capacity.snapshots),
            lambda _: (cache, upload(2), upload(2)),
            updates=True,
        )

    def _add_drafting(self, drafter: verify.Drafter | None, taps: int, static: StaticArgs) -> None:
        upload, state, structure = self.shapes.upload, self.state, self._structure

        def drafting(*, proposes: bool, is_needed: bool) -> Program:
            def propose(state: DeviceState, weights: Weights, hidden: jax.Array, inputs: Inputs) -> Any:
                assert drafter is not None
                model = jax.tree.unflatten(structure, weights)
                return verify.propose(model, state, hidden, inputs, drafter, static, proposes=proposes)

            return Program(
                propose,
                self.sizes.forward if is_needed else (),
                lambda n: (state, self.weights, self._hidden(tokens_in(n), taps), self.forward.activations(n).inputs),
                updates=True,
                options=self._options,
                results_in=self.shapes.staging,
            )

        self.propose = drafting(proposes=True, is_needed=drafter is not None)
        self.follow = drafting(proposes=False, is_needed=drafter is not None and not drafter.is_free)
        self.remember = Program(
            remember,
            () if state.history is None else (1,),
            lambda _: (state.history, upload(), upload(static.capacity.max_model_len)),
            updates=True,
        )
