"""The step loop: keeps the device one step ahead of the host."""

import bisect
import dataclasses
import itertools
import math
import random
from collections.abc import Callable

import numpy as np

from jaxserve.engine.guide import Constraint, Guide
from jaxserve.engine.plan import NO_DRAFT, Capacity, Fault, Result, Runner
from jaxserve.engine.request import (
    ONLY_TEXT,
    STEP_SIZES,
    Adapter,
    AdapterFormat,
    ImageFormat,
    Limits,
    Request,
    Stats,
    Update,
)
from jaxserve.engine.scheduler import Scheduler
from jaxserve.engine.sequence import Sequence
from jaxserve.engine.step import Row, Step
from jaxserve.errors import RequestError

_NON_FINITE = (
    "The model produced non-finite logits (NaN or infinity), so this request was stopped. "
    "Damaged weights can cause this, and so can an overflow in float16: try bfloat16."
)
_DEAD_END = "The request's constraints (allowed_token_ids, bad_words, end tokens, grammar) left no token to choose."


class Engine:
    def __init__(
        self,
        runner: Runner,
        capacity: Capacity,
        vocab_size: int,
        seed: int | None = None,
        replaced_kernels: tuple[str, ...] = (),
        images: ImageFormat | str = ONLY_TEXT,
        adapters: AdapterFormat | None = None,
    ) -> None:
        pages = capacity.pools[0].num_pages
        self.limits = Limits(
            capacity.max_model_len, vocab_size, capacity.page_size, pages, replaced_kernels, images, adapters
        )
        self.runner = runner
        self.scheduler = Scheduler(capacity)
        self._sequences: dict[int, Sequence] = {}
        self._adapters: dict[int, Adapter] = {}
        self._seeds = random.Random(seed)
        self._in_flight: tuple[Step, Callable[[], Result]] | None = None
        self._arrivals = itertools.count()
        self._width = capacity.drafts + 1
        self._corrupted = self._verifications = self._draft_tokens = 0
        self._accepted = [0] * capacity.drafts  # by position
        self._step_tokens, self._steps_by_size = 0, [0] * (len(STEP_SIZES) + 1)

    @property
    def busy(self) -> bool:
        return len(self._sequences) > len(self.scheduler.paused) or self._in_flight is not None

    @property
    def has_requests(self) -> bool:
        return bool(self._sequences)

    def reset_prefix_cache(self) -> None:
        self.scheduler.prefixes.clear()

    def add(self, request: Request, guide: Guide | None = None) -> None:
        """The caller has checked the request against `limits`, and its id is new."""
        if (adapter := request.adapter) and adapter.factors is None:
            if adapter.id not in self._adapters:
                raise RequestError(f"The adapter {adapter.name} has been unloaded.", "model")
            request = dataclasses.replace(request, adapter=self._adapters[adapter.id])
        seed = self._seeds.getrandbits(64) if request.sampling.seed is None else request.sampling.seed
        rank = request.priority, next(self._arrivals)
        self._sequences[request.id] = Sequence.of(request, rank, seed, len(self.scheduler.pools), guide)
        self.scheduler.add(self._sequences[request.id])

    def add_adapter(self, adapter: Adapter) -> None:
        """For requests that come without its factors. It reaches the device when the first of them runs."""
        self._adapters[adapter.id] = adapter

    def remove_adapter(self, adapter_id: int) -> None:
        """Requests that have been added keep it."""
        self._adapters.pop(adapter_id, None)

    def abort(self, request_id: int) -> None:
        if sequence := self._sequences.pop(request_id, None):
            sequence.finished = True
            self.scheduler.remove(sequence)

    def pause(self, request_id: int) -> None:
        if sequence := self._sequences.get(request_id):
            self.scheduler.pause(sequence)

    def resume(self, request_id: int) -> None:
        if sequence := self._sequences.get(request_id):
            self.scheduler.resume(sequence)

    def step(self) -> list[Update]:
        """Launches forward pass n+1, reads the tokens of step n, then launches sampling n+1, which needs them."""
        step = self.scheduler.schedule()
        if step:
            self.runner.forward(step.plan)
            self._step_tokens += step.size * step.plan.repeats
            self._steps_by_size[bisect.bisect_left(STEP_SIZES, step.size)] += step.plan.repeats
        updates = []
        if self._in_flight:
            (previous, wait), self._in_flight = self._in_flight, None
            updates = self._commit(previous.rows, wait())
        if step:
            self._in_flight = step, self.runner.sample(step.plan, self._constraints(step.rows))
        return updates

    def stats(self) -> Stats:
        images = self.scheduler.images
        return Stats(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            cache_usage=self.scheduler.budget.usage,
            preemptions=self.scheduler.preemptions,
            corrupted=self._corrupted,
            compilations=self.runner.compilations,
            prefix_queries=self.scheduler.prefix_queries,
            prefix_hits=self.scheduler.prefix_hits,
            drafts=self._verifications,
            draft_tokens=self._draft_tokens,
            accepted_by_position=tuple(self._accepted),
            image_queries=images.queries if images else 0,
            image_hits=images.hits if images else 0,
            step_tokens=self._step_tokens,
            steps_by_size=tuple(self._steps_by_size),
            running_adapters=self.scheduler.adapters.names(self.scheduler.running),
            waiting_adapters=self.scheduler.adapters.names(self.scheduler.waiting),
        )

    def _constraints(self, rows: list[Row]) -> dict[int, Constraint]:
        return {
            place: constraint
            for at, row in enumerate(rows)
            if row.sequence.is_constrained and row.samples and not row.sequence.finished
            for place, constraint in enumerate(row.sequence.constraints(row.drafts), at * self._width)
        }

    def _commit(self, rows: list[Row], result: Result) -> list[Update]:
        updates: list[Update] = []
        tokens, faults, accepted = result.tokens.tolist(), result.faults.tolist(), result.accepted.tolist()
        drafts, width = None if result.drafts is None else result.drafts.tolist(), result.tokens.shape[1]
        for at, row in enumerate(rows):
            sequence = row.sequence
            if sequence.finished:  # It ended while this step was in flight.
                if row.samples and faults[at][0] == Fault.NON_FINITE_LOGITS:
                    self.scheduler.prefixes.clear()
                continue
            if (row.scored and not self._score_prompt(row, result)) or not self._pool(row, result):
                update = self._failure(sequence, Fault.NON_FINITE_LOGITS)
            elif row.samples:
                sequence.in_flight -= 1
                if drafts:
                    self._verify(row, tokens[at][: accepted[at] + 1], drafts[at])
                update = self._accept(sequence, tokens[at][: accepted[at] + 1], faults[at], result, at * width)
            else:
                continue
            if update.finish_reason:
                self.abort(sequence.id)
            if updates and updates[-1].request_id == sequence.id:  # A burst's tokens go out together.
                updates[-1].extend(update)
            else:
                updates.append(update)
        return updates

    @staticmethod
    def _score_prompt(row: Row, result: Result) -> bool:
        assert result.prompt_scores is not None
        scores = [result.prompt_scores.at(index, row.sequence.sampling.prompt_logprobs or 0) for index in row.scored]
        row.sequence.prompt_scores += scores
        return all(math.isfinite(score.logprob) for score in scores)

    @staticmethod
    def _pool(row: Row, result: Result) -> bool:
        if row.pooled is None:
            return True
        assert result.pooled is not None
        sequence, chunk = row.sequence, result.pooled[row.pooled].astype(np.float64)
        sequence.pooled = chunk if row.is_first or sequence.pooled is None else sequence.pooled + chunk
        return bool(np.isfinite(chunk).all())

    def _verify(self, row: Row, tokens: list[int], next_drafts: list[int]) -> None:
        sequence, accepted = row.sequence, len(tokens) - 1
        sequence.unverified -= row.drafts
        sequence.computed -= row.drafts - accepted
        if proposed := min(row.drafts, len(sequence.drafts or ())):
            self._verifications += 1
            self._draft_tokens += proposed
            for position in range(accepted):
                self._accepted[position] += 1
        self.scheduler.drafting.learn(sequence, tokens, [draft for draft in next_drafts if draft != NO_DRAFT])

    def _accept(self, sequence: Sequence, tokens: list[int], faults: list[int], result: Result, place: int) -> Update:
        sampling, update = sequence.sampling, Update(sequence.id, [], preemptions=sequence.preemptions)
        if len(sequence.tokens) == sequence.prompt_length:
            assert sequence.first_admission is not None
            update.cached_tokens, update.queued_seconds = sequence.first_admission
            update.prompt_scores = None if sampling.prompt_logprobs is None else sequence.prompt_scores
            if sequence.pooled is not None:
                count = sequence.prompt_length if sampling.pool == "mean" else 1
                update.pooled = (sequence.pooled / count).astype(np.float32).tobytes()
        for at, token in enumerate(tokens):
            guide_error = sequence.guide_errors.get(at)
            if faults[at] or guide_error:
                return self._failure(sequence, faults[at], guide_error)
            if sampling.max_tokens == 0:
                update.finish_reason = "length"
                return update
            update.token_ids.append(token)
            update.finish_reason = sequence.append(token)
            if update.finish_reason:
                break
        if sampling.logprobs is not None:
            assert result.scores is not None
            update.scores = [result.scores.at(place + at, sampling.logprobs) for at in range(len(update.token_ids))]
        return update

    def _failure(self, sequence: Sequence, fault: int, guide_error: str | None = None) -> Update:
        if fault == Fault.NON_FINITE_LOGITS:
            self._corrupted += 1
            self.scheduler.prefixes.clear()  # Which of its pages are at fault is not known, nor who shares them.
            return Update(sequence.id, [], finish_reason="error", error=_NON_FINITE)
        param = "structured_outputs" if sequence.guide else "allowed_token_ids"
        return Update(sequence.id, [], None, None, "error", guide_error or _DEAD_END, param)
