"""Every program that a runner can launch, with the shapes of its arguments."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.config import EngineConfig
from jaxserve.engine.plan import Capacity
from jaxserve.models.base import CausalLM
from jaxserve.runner import caches, drafting, sampling
from jaxserve.runner.device import Device
from jaxserve.runner.forward import Forwarded, Inputs, Setting, ToSample
from jaxserve.runner.forward_pass import WITH_POOLS, ForwardPass, Weights
from jaxserve.runner.placement import Placeholders
from jaxserve.runner.program import Linker, Program, inlined
from jaxserve.runner.sampling import Masks, Stages
from jaxserve.runner.download import Download, Sampled
from jaxserve.runner.shapes import SCORING_ROWS, ladders, row_capacity
from jaxserve.runner.tower_pass import TowerPass
from jaxserve.runner.upload import ROW_WIDTH, Rows
from jaxserve.speculation import Speculation, read_speculation
from pallas_kernels.cpu import compiler_options

# A decode step takes the first of these that covers its requests. Each costs a compilation of the whole model.
_DECODE_STAGES = Stages(), Stages(adjust=True, keep_few=True, add_noise=True), Stages(*[True] * len(Stages._fields))
_MOST_DECODE_ROWS = 64  # Beyond this a step lasts long enough to hide the launches of its parts.
_FREE_TOKENS = 16  # A GPU's products have no smaller tile, so padding up to here costs nothing.


class Programs:
    """Needs only shapes, so the model may be unloaded. A program that these options never launch has no sizes."""

    def __init__(
        self, config: EngineConfig, model: CausalLM, capacity: Capacity, device: Device, mesh: jax.sharding.Mesh
    ) -> None:
        shapes, speculation = Placeholders(mesh, model.split), read_speculation(config.speculative_config)
        tower, model = model.tower, model.without_tower()
        self._shapes, self._weights, self._structure = shapes, shapes.weights(model), jax.tree.structure(model)
        self._hidden_size, self._dtype = model.hidden_size, model.dtype
        self._options = None if device.is_gpu else compiler_options(model.dtype)  # for those with matrix products
        self.token_ladder, self.row_ladder = ladders(capacity, model, device.is_gpu)
        setting = Setting(capacity, device.backend, model.split)
        one_program, self._capacity, self.staging = device.joins_programs, capacity, shapes.staging
        self.forward = ForwardPass(model, setting, self.token_ladder.sizes, shapes, one_program=one_program)
        embeddings = self.forward.cache.tables.embeddings
        self.tower = TowerPass(tower, setting, embeddings, shapes, self._options) if tower else None
        sampler = sampling.SamplerState.placeholders(capacity, model.vocab_size, shapes)
        wants_history = speculation is not None and speculation.method == "ngram"
        history = shapes.array(capacity.max_num_seqs, capacity.max_model_len) if wants_history else None
        self.state = drafting.DraftState(self.forward.cache, sampler, history)
        self._add_sampling(capacity, model.vocab_size, config.max_logprobs, device.is_gpu)
        self._add_prefix_hits(capacity)
        self._add_drafting(speculation, setting, device.is_gpu)
        self.decode = {stages: self._decode_program(stages) for stages in _DECODE_STAGES if one_program}

    def all(self) -> list[Program]:
        """Those that text needs."""
        others = [program for program in vars(self).values() if isinstance(program, Program)]
        return [*self.forward.programs, *self.decode.values(), *others]

    def step_size(self, tokens: int) -> int:
        ladder = self.token_ladder
        return ladder.fit(tokens) if tokens <= ladder.sizes[-1] else self._capacity.largest_step

    def decode_size(self, rows: int) -> int:
        """The tokens in the decode step for that many rows, which has room for all of their drafts."""
        capacity = self._capacity
        tokens = min(rows, capacity.max_num_seqs) * (capacity.drafts + 1)
        return self.token_ladder.fit(min(tokens, capacity.max_num_batched_tokens))

    def decode_for(self, stages: Stages, rows: int, tokens: int) -> Program | None:
        """The one program for a step of `rows`, padded, unless that would be mostly places for absent drafts."""
        covering = next((program for own, program in self.decode.items() if own.cover(stages)), None)
        is_tight = self.decode_size(rows) <= max(2 * self.step_size(tokens), _FREE_TOKENS)
        return covering if covering and rows in covering.sizes and is_tight else None

    def sample(
        self,
        link: Linker,
        size: int,
        stages: Stages,
        masks: Masks,
        state: drafting.DraftState,
        weights: Weights,
        forwarded: Forwarded,
    ) -> tuple[drafting.DraftState, Sampled]:
        """All that follows a forward pass, for `size` rows."""
        raw, rows, positions = link(self.head, size)(weights, forwarded.to_sample)
        logits = raw if masks.outside_grammar is None else link(self.forbid, size)(raw, masks.outside_grammar)
        reported = logits
        if stages.adjust or masks.forced is not None:
            forced = np.full(len(raw), -1, np.int32) if masks.forced is None else masks.forced
            logits = link(self.adjust, size)(logits, rows, state.sampler, forced)
        if masks.banned is not None:
            logits = link(self.forbid, size)(logits, masks.banned)
        if stages.keep_few:
            logits = link(self.keep_few, size)(logits, rows)
        if stages.keep_top_k:
            logits = link(self.keep_top_k, size)(logits, rows)
        if stages.keep_top_p:
            logits = link(self.keep_top_p, size)(logits, rows)
        if stages.add_noise:
            logits = link(self.add_noise, size)(logits, rows, positions)
        sampler, (tokens, chosen) = link(self.choose, size)(state.sampler, raw, logits, rows)
        scores = link(self.score, size)(reported, tokens) if stages.score else None
        state, drafts = state._replace(sampler=sampler), None
        if forwarded.inputs is not None:
            propose = link(self.propose, len(forwarded.hidden))
            state, drafts = propose(state, weights, forwarded.hidden, forwarded.inputs)
        return state, Sampled(chosen, drafts, scores)

    def _decode_program(self, stages: Stages) -> Program:
        """A whole step for requests that only decode: one upload, one CUDA graph and one download."""
        whole = self.forward.whole
        assert whole is not None

        def decode(state: drafting.DraftState, weights: Weights, packed: jax.Array, size: int) -> Any:
            cache, forwarded = whole.function(state.cache, weights, state.sampler.upcoming, packed)
            state, sampled = self.sample(
                inlined, size, stages, Masks(), state._replace(cache=cache), weights, forwarded
            )
            return state, Download.of(sampled)

        return Program(
            decode,
            tuple(rows for rows in self.row_ladder.sizes if rows <= _MOST_DECODE_ROWS),
            lambda rows: (self.state, self._weights, whole.arguments(self.decode_size(rows))[-1]),
            updates=True,
            sized=True,
            options=WITH_POOLS,
            results_in=self.staging,
        )

    def _hidden(self, count: int) -> Any:
        return self._shapes.array(count, self._hidden_size, dtype=self._dtype)

    def _add_sampling(self, capacity: Capacity, vocab: int, max_logprobs: int, is_gpu: bool) -> None:
        """Each stage has W entries for each of its `n` rows."""
        array, sampler, structure, width = self._shapes.array, self.state.sampler, self._structure, capacity.drafts + 1
        by_rows, most_rows = self.row_ladder.sizes, row_capacity(capacity.max_num_seqs)
        bits_per_pass = 4 if is_gpu else 1  # A GPU's passes are bound by memory, a CPU's by arithmetic.

        def ints(n: int) -> Any:
            return array(n * width)

        def logits(n: int) -> Any:
            return array(n * width, vocab, dtype=jnp.float32)

        def bits(n: int) -> Any:
            return array(n * width, -(-vocab // 8), dtype=jnp.uint8)

        def rows(n: int) -> Rows:
            return Rows(array(n * width, ROW_WIDTH))

        def head(weights: Weights, padded: ToSample, size: int) -> tuple[jax.Array, Rows, jax.Array]:
            hidden, rows, positions = jax.tree.map(lambda entries: entries[: size * width], padded)
            return jax.tree.unflatten(structure, weights).logits(hidden), rows, positions

        def pick_for_scoring(hidden: jax.Array, indices: jax.Array) -> jax.Array:
            return jnp.pad(hidden[indices], [(0, most_rows * width - len(indices)), (0, 0)])

        to_sample = ToSample(self._hidden(most_rows * width), rows(most_rows), ints(most_rows))
        # The stages do without these options, which would sum a vocabulary less exactly.
        self.head = Program(head, by_rows, lambda _: (self._weights, to_sample), sized=True, options=self._options)
        self.pick_for_scoring = Program(
            pick_for_scoring, self.token_ladder.sizes, lambda n: (self._hidden(n), ints(SCORING_ROWS))
        )
        tables = array(vocab), array(vocab, dtype=jnp.float32)
        self.install = Program(sampling.install, (1,), lambda _: (sampler, array(), *tables), updates=True)
        self.forbid = Program(sampling.forbid, by_rows, lambda n: (logits(n), bits(n)))
        self.adjust = Program(sampling.adjust, by_rows, lambda n: (logits(n), rows(n), sampler, ints(n)))
        self.keep_few = Program(sampling.keep_few, by_rows, lambda n: (logits(n), rows(n)))
        self.keep_top_k, self.keep_top_p = (
            Program(functools.partial(stage, bits_per_pass=bits_per_pass), by_rows, lambda n: (logits(n), rows(n)))
            for stage in (sampling.keep_top_k, sampling.keep_top_p)
        )
        self.add_noise = Program(sampling.add_noise, by_rows, lambda n: (logits(n), rows(n), ints(n)))
        self.choose = Program(
            sampling.choose, by_rows, lambda n: (sampler, logits(n), logits(n), rows(n)), updates=True
        )
        score = functools.partial(sampling.score, alternatives=min(max_logprobs, vocab))
        self.score = Program(score, by_rows, lambda n: (logits(n), ints(n)))

    def _add_prefix_hits(self, capacity: Capacity) -> None:
        array, cache = self._shapes.array, self.state.cache
        rows = array(len(capacity.pools), cache.tables.pages[0].shape[1])
        self.set_page_tables = Program(
            caches.set_page_tables,
            (1,) * capacity.caches_prefixes,
            lambda _: (cache.tables, array(), rows),
            updates=True,
        )
        self.copy_state = Program(
            caches.copy_state,
            (1,) * bool(capacity.snapshots),
            lambda _: (cache, array(), array()),
            updates=True,
            options=WITH_POOLS,
        )

    def _add_drafting(self, speculation: Speculation | None, setting: Setting, is_gpu: bool) -> None:
        array, state, structure = self._shapes.array, self.state, self._structure

        def propose(state: drafting.DraftState, weights: Weights, hidden: jax.Array, inputs: Inputs) -> Any:
            assert speculation is not None
            return drafting.propose(jax.tree.unflatten(structure, weights), state, hidden, inputs, speculation, setting)

        self.propose = Program(
            propose,
            self.token_ladder.sizes if speculation else (),
            lambda n: (state, self._weights, self._hidden(n), self.forward.begun(n).inputs),
            updates=True,
            options=WITH_POOLS if is_gpu else self._options,
        )
        self.remember = Program(
            drafting.remember,
            () if state.history is None else (1,),
            lambda _: (state.history, array(), array(setting.capacity.max_model_len)),
            updates=True,
        )
