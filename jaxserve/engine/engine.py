"""The step loop: keeps the device one step ahead of the host."""

import math
import random
from collections.abc import Callable

from jaxserve.engine.guide import Guide
from jaxserve.engine.plan import Capacity, Fault, Result, Runner
from jaxserve.engine.request import Limits, Request, Stats, Update
from jaxserve.engine.scheduler import Row, Scheduler, Step
from jaxserve.engine.sequence import Sequence

_NON_FINITE = (
    "The model produced non-finite logits (NaN or infinity), so this request was stopped. "
    "Damaged weights can cause this, and so can an overflow in float16: try bfloat16."
)
_DEAD_END = "The request's constraints (allowed_token_ids, bad_words, end tokens, grammar) left no token to choose."


class Engine:
    def __init__(self, runner: Runner, capacity: Capacity, vocab_size: int, seed: int | None = None) -> None:
        self.limits = Limits(capacity.max_model_len, vocab_size, capacity.page_size, capacity.pools[0].num_pages)
        self.runner = runner
        self.scheduler = Scheduler(capacity)
        self._sequences: dict[int, Sequence] = {}
        self._seeds = random.Random(seed)
        self._in_flight: tuple[Step, Callable[[], Result]] | None = None
        self._corrupted = 0

    @property
    def busy(self) -> bool:
        return bool(self._sequences) or self._in_flight is not None

    def add(self, request: Request, guide: Guide | None = None) -> None:
        """The caller has checked the request against `limits`, and its id is new."""
        seed = self._seeds.getrandbits(64) if request.sampling.seed is None else request.sampling.seed
        self._sequences[request.id] = Sequence(request, seed, len(self.scheduler.pools), guide)
        self.scheduler.add(self._sequences[request.id])

    def abort(self, request_id: int) -> None:
        if sequence := self._sequences.pop(request_id, None):
            sequence.finished = True
            self.scheduler.remove(sequence)

    def step(self) -> list[Update]:
        """Launches forward pass n+1, reads the tokens of step n, then launches sampling n+1, which needs them."""
        step = self.scheduler.schedule()
        if step:
            self.runner.forward(step.plan)
        updates = []
        if self._in_flight:
            (previous, wait), self._in_flight = self._in_flight, None
            updates = self._commit(previous.rows, wait())
        if step:
            sampling = ((at, row.sequence) for at, row in enumerate(step.rows) if row.samples)
            constraints = {at: found for at, sequence in sampling if (found := sequence.constraint())}
            self._in_flight = step, self.runner.sample(step.plan, constraints)
        return updates

    def stats(self) -> Stats:
        return Stats(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            cache_usage=max(pool.usage for pool in self.scheduler.pools),
            preemptions=self.scheduler.preemptions,
            corrupted=self._corrupted,
            compilations=self.runner.compilations,
        )

    def _commit(self, rows: list[Row], result: Result) -> list[Update]:
        updates = []
        tokens, faults = result.tokens.tolist(), result.faults.tolist()
        for at, (sequence, samples, scored) in enumerate(rows):
            if sequence.finished:  # It ended while this step was in flight.
                continue
            fault = faults[at] if samples else Fault.NONE
            if scored:
                assert result.prompt_scores is not None
                scores = [result.prompt_scores.at(index, sequence.sampling.prompt_logprobs or 0) for index in scored]
                sequence.prompt_scores += scores
                if not all(math.isfinite(score.logprob) for score in scores):
                    fault = Fault.NON_FINITE_LOGITS
            if fault == Fault.NON_FINITE_LOGITS:
                self._corrupted += 1
                update = Update(sequence.id, [], finish_reason="error", error=_NON_FINITE)
            elif fault or sequence.error:
                param = "structured_outputs" if sequence.guide else "allowed_token_ids"
                update = Update(sequence.id, [], None, None, "error", sequence.error or _DEAD_END, param)
            elif samples:
                update = self._accept(sequence, tokens[at], result, at)
            else:
                continue
            if update.finish_reason:
                self.abort(sequence.id)
            updates.append(update)
        return updates

    @staticmethod
    def _accept(sequence: Sequence, token: int, result: Result, row: int) -> Update:
        sampling, update = sequence.sampling, Update(sequence.id, [])
        sequence.in_flight -= 1
        if sampling.prompt_logprobs is not None and not sequence.output_length:
            update.prompt_scores = sequence.prompt_scores
        if sampling.max_tokens == 0:
            update.finish_reason = "length"
            return update
        update.token_ids.append(token)
        update.finish_reason = sequence.append(token)
        if sampling.logprobs is not None:
            assert result.scores is not None
            update.scores = [result.scores.at(row, sampling.logprobs)]
        return update
