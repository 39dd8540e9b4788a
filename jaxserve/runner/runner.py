"""Launches the programs that a plan needs, and holds the state that lives on the device between steps."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxserve.engine.guide import Constraint
from jaxserve.engine.plan import Admission, Capacity, Encoding, Plan, Result, Scores
from jaxserve.engine.request import Adapter, Sampling
from jaxserve.engine.step import Step
from jaxserve.models.base import CausalLM
from jaxserve.runner.batch import ForwardOutput
from jaxserve.runner.caches import SlotTables
from jaxserve.runner.catalog import Catalog
from jaxserve.runner.download import Download
from jaxserve.runner.program import Program, launched
from jaxserve.runner.sampling import Masks, Stages
from jaxserve.runner.shapes import SCORING_ROWS, Decoding, Narrow, SamplingSize, StepSize
from jaxserve.runner.state import DeviceState
from jaxserve.runner.upload import SETTINGS, UploadLayout, settings_record
from jaxserve.weights.weight import zeros


class _CompileCounter:
    """Counts every XLA compilation in the process, so that a stray eager operation shows too."""

    def __init__(self) -> None:
        self.count = 0
        jax.monitoring.register_event_duration_secs_listener(self._on_event)

    def _on_event(self, event: str, duration_secs: float, **_: str | int) -> None:
        self.count += event == "/jax/core/compile/backend_compile_duration"


class _Forwarded(NamedTuple):
    size: StepSize
    output: ForwardOutput


T = TypeVar("T")
_compiles = _CompileCounter()
_IDLE = Step(0).finish([]).plan
_FOLLOWING = dataclasses.replace(_IDLE, proposes=False)
_EVERY_MASK = {0: Constraint(banned=(0,))}


class DeviceRunner:
    def __init__(self, model: CausalLM, capacity: Capacity, programs: Catalog) -> None:
        programs.adapters.allocate()
        self._model = model
        self.vocab_size = model.vocab_size
        self.tower_loading: Future[None] | None = None
        self._capacity = capacity
        self._programs = programs
        self._width = capacity.drafts + 1
        self.bind()
        self._settings = np.zeros(capacity.max_num_seqs, SETTINGS)  # by slot
        self._adapter_slots = np.zeros(capacity.max_num_seqs, np.int32)  # likewise
        self._is_pooled = np.zeros(capacity.max_num_seqs, bool)  # by slot
        self._blocks = np.zeros(capacity.max_num_seqs + (capacity.snapshots or 0), np.int32)  # by slot, then snapshot
        self._forwarded: _Forwarded | None = None
        self._decoded: Download | None = None
        self._uploaded: tuple[bytes, Any] = b"", None
        self._blank_masks: dict[int, Masks] = {}  # by rows
        self._queued: list[Any] = []  # the uploads of the step that is being launched
        self.allocate_state()
        self._compiles_at_start = _compiles.count

    @property
    def compilations(self) -> int:
        return _compiles.count - self._compiles_at_start

    def bind(self) -> None:
        """Takes the model's arrays as they now are."""
        self._weights = jax.tree.leaves(self._model.without_tower())
        if self._programs.tower:
            self._programs.tower.forget_weights()

    def allocate_state(self) -> None:
        self.state: DeviceState = jax.block_until_ready(zeros(self._programs.state))  # Running out shows here.

    def free_state(self) -> None:
        self.state = self._programs.state
        self._programs.forward.forget_results()
        self._uploaded, self._blank_masks = (b"", None), {}

    def forward(self, plan: Plan) -> None:
        for slot, adapter in plan.adapter_loads:
            self._load_adapter(slot, adapter)
        for admission in plan.admissions:
            self._admit(admission)
        for encoding in plan.encodings:
            self._encode(encoding)
        programs = self._programs
        if programs.joined and (size := programs.sizes.joined_for(plan)):
            decode = programs.joined.decode_for(Stages.asked_by(self._settings[plan.slots]), plan.repeats)
            self._decoded = self._decode(decode, size, plan)
            return
        self._forwarded = self._forward(programs.sizes.forward_for(plan), plan)
        for slot, snapshot, block in plan.saves:
            self._blocks[self._capacity.max_num_seqs + snapshot] = block or 0
            self._copy_state(slot, self._capacity.max_num_seqs + snapshot)

    def sample(self, plan: Plan, constraints: Mapping[int, Constraint]) -> Callable[[], Result]:
        (forwarded, decoded), self._forwarded, self._decoded = (self._forwarded, self._decoded), None, None
        if decoded:
            assert not constraints
            return self._awaiting(decoded, lambda: decoded.fetch().result())
        assert forwarded is not None
        rows = self._programs.row_ladder.fit(len(plan.slots))
        stages = Stages.asked_by(self._settings[plan.slots[plan.samples]])
        sample = functools.partial(self._sample, forwarded, rows, stages, constraints, plan)
        if self._programs.pooling and self._is_pooled[plan.slots].any():
            return self._pool(forwarded.output, plan, sample)
        return sample()

    def warm_up(self) -> None:
        """Runs every program at every size, on steps of nothing but padding, beside the full pools.

        Whatever a first launch does then belongs to start-up: loading modules, recording graphs, running out of memory.
        """
        programs, capacity = self._programs, self._capacity
        assert programs.joined is not None
        hit = [(0, [0])] * len(capacity.pools) * capacity.caches_prefixes
        sampling = Sampling(1, presence_penalty=int(programs.generates))
        snapshot, block = 0 if capacity.snapshots else None, 0 if programs.set_home.sizes else None
        admission = Admission(0, sampling, 0, [0], [], hit, snapshot, block=block)
        ladder, smallest = programs.row_ladder, programs.sizes.forward[0]
        scoring = dataclasses.replace(_IDLE, to_score=np.zeros((1, 2), np.int32))
        with_drafts = dataclasses.replace(_IDLE, drafts=np.array([capacity.drafts]))
        each_way = Stages(), *programs.joined.sample  # Many rows that are all greedy have a stage of their own.
        for _ in range(2):  # XLA runs a program once before it records the graph.
            programs.adapters.mark_written(0)
            self._load_adapter(0, Adapter(0, "", factors={}))
            self._admit(admission)
            if programs.tower and (embeddings := self.state.cache.tables.embeddings) is not None:
                self._set_tables(self.state.cache.tables._replace(embeddings=programs.tower.warm_up(embeddings)))
            if pooling := programs.pooling:
                for size, rows in itertools.zip_longest(programs.token_ladder.sizes, ladder.sizes):
                    hidden, rows = self._forward(size or smallest, _IDLE).output.hidden, rows or 1
                    self._awaiting(pooling(self._weights, hidden, [(0, 0)] * rows, self._staged), lambda: None)()
            if not programs.generates:
                continue
            for size, plan in itertools.product(programs.sizes.forward, (scoring, _FOLLOWING)):
                self._sample(self._forward(size, _IDLE), ladder.sizes[0], Stages(), {}, plan)()
            for rows, stages, plan in itertools.product(ladder.sizes, each_way, (_IDLE, with_drafts)):
                self._sample(self._forward(smallest, _IDLE), rows, stages, _EVERY_MASK, plan)()
            for decode in programs.joined.decode.values():
                for size in decode.sizes:
                    self._decoded = self._decode(decode, size, _IDLE)
                    self.sample(_IDLE, {})()
        self._compiles_at_start = _compiles.count

    def _decode(self, program: Program, size: Decoding, plan: Plan) -> Download:
        self.state, download = program[size](self.state, self._weights, self._upload(size, plan))
        return download

    def _forward(self, size: StepSize, plan: Plan) -> _Forwarded:
        packed, upcoming = self._upload(size, plan), self.state.sampler.upcoming
        cache, forwarded = self._programs.forward(size, self.state.cache, self._weights, upcoming, packed)
        self.state = self.state._replace(cache=cache)
        return _Forwarded(size, forwarded)

    def _upload(self, size: StepSize, plan: Plan) -> Any:
        packed = UploadLayout.of(size, self._capacity).pack(plan, self._settings[plan.slots], self._adapter_slots)
        if (content := packed.tobytes()) != self._uploaded[0]:  # Between turns of a page, decode steps are all alike.
            self._uploaded = content, self._staged(packed)[0]
        self._queued.append(self._uploaded[1])
        return self._uploaded[1]

    def _sample(
        self, forwarded: _Forwarded, rows: int, stages: Stages, constraints: Mapping[int, Constraint], plan: Plan
    ) -> Callable[[], Result]:
        programs, inputs = self._programs, (self.state.sampler, self._weights, forwarded.output.to_sample)
        if programs.joined and rows in programs.joined.sizes:
            masks = self._staged_masks(self._masks(constraints, rows), rows)
            sampler, sampled = programs.joined.sample_for(stages)[rows](*inputs, masks)
        else:
            size = programs.sampling_size(rows, has_drafts=bool(plan.drafts.any()))
            sampler, sampled = programs.sample(launched, size, stages, self._masks(constraints, size), *inputs)
        prompt_scores = self._score_prompts(forwarded.output, plan.to_score)
        state = self.state._replace(sampler=sampler)
        self.state, drafts = programs.draft(
            launched, forwarded.size, state, self._weights, forwarded.output, proposes=plan.proposes
        )
        for array in jax.tree.leaves((sampled, drafts, prompt_scores)):
            array.copy_to_host_async()  # Now, or the copy would queue behind the next forward pass.

        def read() -> Result:
            fields = zip(*jax.device_get(prompt_scores), strict=True)
            whole = sampled.fetch()._replace(drafts=None if drafts is None else np.asarray(drafts))
            return whole.result(Scores(*map(np.concatenate, fields)) if prompt_scores else None)

        return self._awaiting((sampled, drafts), read)

    def _pool(
        self, forwarded: ForwardOutput, plan: Plan, sample: Callable[[], Callable[[], Result]]
    ) -> Callable[[], Result]:
        """`sample` is launched only for a step that holds a request for text."""
        assert self._programs.pooling is not None
        pooled = self._programs.pooling(self._weights, forwarded.hidden, plan.to_pool, self._staged)
        if not self._is_pooled[plan.slots].all():
            wait = sample()
            return self._awaiting(pooled, lambda: wait()._replace(pooled=np.asarray(pooled)))
        nothing = np.zeros((len(plan.slots), 1), np.int32)
        return self._awaiting(pooled, lambda: Result(nothing, nothing, nothing[:, 0], pooled=np.asarray(pooled)))

    def _awaiting(self, downloads: Any, read: Callable[[], T]) -> Callable[[], T]:
        """Keeps a step's uploads and downloads until every device has finished it.

        XLA frees a buffer as soon as it is dropped, since a device reuses its memory in the order of its queue. The
        host does not: it would write the next upload over one that the device has yet to read.
        """
        uploads, self._queued = self._queued, []

        def wait() -> T:
            for array in jax.tree.leaves(downloads):
                array.block_until_ready()
            uploads.clear()
            return read()

        return wait

    def _staged(self, *values: int | np.ndarray) -> list[Any]:
        arrays = (np.array(value, np.int32) if isinstance(value, int) else value for value in values)
        staged = list(map(self._programs.shapes.stage, arrays))
        self._queued += staged
        return staged

    def _masks(self, constraints: Mapping[int, Constraint], size: SamplingSize) -> Masks:
        if isinstance(size, Narrow):
            constraints = {place // self._width: constraint for place, constraint in constraints.items()}
        return Masks.of(constraints, self._programs.entries(size), self.vocab_size)

    def _staged_masks(self, masks: Masks, rows: int) -> Masks:
        if rows not in self._blank_masks:
            self._blank_masks[rows] = Masks(*self._staged(*Masks.blank(rows * self._width, self.vocab_size)))
        pairs = zip(masks, self._blank_masks[rows], strict=True)
        return Masks(*(blank if mask is None else self._staged(mask)[0] for mask, blank in pairs))

    def _admit(self, admission: Admission) -> None:
        slot, programs = admission.slot, self._programs
        self._settings[slot] = settings_record(admission.sampling, admission.seed)
        self._adapter_slots[slot] = admission.adapter_slot
        self._is_pooled[slot] = admission.sampling.pool is not None
        if self._settings[slot]["adjusts"]:
            self._install_adjustments(admission)
        if admission.pages:
            rows = np.zeros((len(admission.pages), self.state.cache.tables.pages[0].shape[1]), np.int32)
            for row, (first, pages) in zip(rows, admission.pages, strict=True):
                row[first : first + len(pages)] = pages
            rows *= np.array(self._capacity.strides, np.int32)[:, None]
            tables, _ = programs.set_page_tables[1](self.state.cache.tables, *self._staged(slot, rows))
            self._set_tables(tables)
        if admission.block is not None:
            self._blocks[slot] = admission.block
            self._set_tables(programs.set_home[1](self.state.cache.tables, *self._staged(slot, admission.block))[0])
        if admission.snapshot is not None:
            self._copy_state(self._capacity.max_num_seqs + admission.snapshot, slot)
        if self.state.history is not None:
            tokens = np.zeros(self._capacity.max_model_len, np.int32)
            tokens[: len(admission.prompt) + len(admission.output)] = [*admission.prompt, *admission.output]
            history, _ = programs.remember[1](self.state.history, *self._staged(slot, tokens))
            self.state = self.state._replace(history=history)

    def _load_adapter(self, slot: int, adapter: Adapter) -> None:
        self._programs.adapters.write(slot, self._staged(slot)[0], adapter)
        self.bind()

    def _encode(self, encoding: Encoding) -> None:
        tower, tables = self._programs.tower, self.state.cache.tables
        assert tower is not None
        assert tables.embeddings is not None
        if self.tower_loading:
            self.tower_loading.result()
        self._set_tables(tables._replace(embeddings=tower(tables.embeddings, encoding)))

    def _set_tables(self, tables: SlotTables) -> None:
        self.state = self.state._replace(cache=self.state.cache._replace(tables=tables))

    def _copy_state(self, source: int, target: int) -> None:
        ends = (np.array([end, self._blocks[end]], np.int32) for end in (source, target))
        cache, _ = self._programs.copy_state[1](self.state.cache, *self._staged(*ends))
        self.state = self.state._replace(cache=cache)

    def _install_adjustments(self, admission: Admission) -> None:
        slot, sampling = admission.slot, admission.sampling
        seen = 2 * np.bincount(np.array(admission.output, np.int64), minlength=self.vocab_size).astype(np.int32)
        seen[np.array(admission.prompt)] |= 1
        bias = np.zeros(self.vocab_size, np.float32)
        if sampling.allowed_token_ids is not None:
            bias[:] = -np.inf
            bias[list(sampling.allowed_token_ids)] = 0
        bias[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        sampler, _ = self._programs.install[1](self.state.sampler, *self._staged(slot, seen, bias))
        self.state = self.state._replace(sampler=sampler)

    def _score_prompts(self, forwarded: ForwardOutput, to_score: np.ndarray) -> list[tuple[jax.Array, ...]]:
        """Only the requested logprobs leave the device, and never a position's logits."""
        programs, at_once, scores = self._programs, SCORING_ROWS * self._width, []
        for start in range(0, len(to_score), at_once):
            indices, targets = np.resize(to_score[start : start + at_once], (at_once, 2)).T
            hidden = programs.pick_for_scoring[len(forwarded.hidden)](forwarded.hidden, indices)
            raw, *_ = programs.head[SCORING_ROWS](self._weights, forwarded.to_sample._replace(hidden=hidden))
            scores.append(programs.score[SCORING_ROWS](raw, targets))
        return scores
