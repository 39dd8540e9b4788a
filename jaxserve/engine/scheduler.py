"""Spends each step's token budget: running requests first, oldest first, then the queue.

There are no phases. A request has some tokens computed and some not, so a decode is a chunk of one token.
"""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np

from jaxserve.engine.pages import PagePool, pages_at_peak
from jaxserve.engine.plan import ON_DEVICE, Admission, Capacity, Plan
from jaxserve.engine.sequence import Sequence


class Row(NamedTuple):
    sequence: Sequence
    samples: bool
    scored: range  # its entries in `Plan.to_score`


class Step(NamedTuple):
    plan: Plan
    rows: list[Row]


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.pools = [PagePool(layout, capacity.page_size) for layout in capacity.pools]
        self.free_slots = list(reversed(range(capacity.max_num_seqs)))
        self.running: list[Sequence] = []
        self.waiting: collections.OrderedDict[int, Sequence] = collections.OrderedDict()
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.id] = sequence

    def remove(self, sequence: Sequence) -> None:
        if self.waiting.pop(sequence.id, None) is None:
            self._evict(sequence)

    def schedule(self) -> Step | None:
        draft = _Draft(budget=self.capacity.max_num_batched_tokens)
        preemptions = self.preemptions
        for sequence in self.running:  # Preemption shortens the list from its end.
            count = min(sequence.uncomputed, draft.budget)
            if count and self._make_room(sequence, count):
                self._compute(sequence, count, ON_DEVICE, draft)
        # A request preempted just now may have a token in flight, which it must see before it starts again.
        while self.waiting and self.free_slots and draft.budget and self.preemptions == preemptions:
            sequence = next(iter(self.waiting.values()))
            if not self._could_finish_prefill(sequence):
                break
            self._admit(sequence, draft)
            self._compute(sequence, min(sequence.uncomputed, draft.budget), 0, draft)
        return draft.finish() if draft.rows else None

    def _make_room(self, sequence: Sequence, count: int) -> bool:
        """Preempts the newest requests until `count` more tokens fit. False if that took `sequence` itself."""
        for pool, holding in zip(self.pools, sequence.holdings, strict=True):
            pool.slide(holding, sequence.computed)
            while pool.lacks(holding, sequence.computed + count) > len(pool.free):
                victim = self.running[-1]
                self._evict(victim)
                self.waiting[victim.id] = victim
                self.waiting.move_to_end(victim.id, last=False)
                self.preemptions += 1
                if victim is sequence:
                    return False
        return True

    def _could_finish_prefill(self, sequence: Sequence) -> bool:
        """Starting a prompt that has no room to end would only get it preempted, over and over."""
        chunk, page_size = self.capacity.max_num_batched_tokens, self.capacity.page_size
        return all(
            pages_at_peak(len(sequence.tokens), pool.layout.window, chunk, page_size) <= len(pool.free)
            for pool in self.pools
        )

    def _admit(self, sequence: Sequence, draft: "_Draft") -> None:
        del self.waiting[sequence.id]
        self.running.append(sequence)
        sequence.slot = self.free_slots.pop()
        prompt, output = sequence.tokens[: sequence.prompt_length], sequence.tokens[sequence.prompt_length :]
        draft.admissions.append(Admission(sequence.slot, sequence.sampling, sequence.seed, prompt, output))

    def _evict(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.running.remove(sequence)
        self.free_slots.append(sequence.slot)
        for pool, holding in zip(self.pools, sequence.holdings, strict=True):
            pool.release(holding)
        sequence.slot, sequence.computed = None, 0

    def _compute(self, sequence: Sequence, count: int, start: int, draft: "_Draft") -> None:
        """Adds a row of `count` tokens to the step, with the pages for them."""
        assert sequence.slot is not None
        begin, end = sequence.computed, sequence.computed + count
        for number, (pool, holding) in enumerate(zip(self.pools, sequence.holdings, strict=True)):
            for _ in range(pool.lacks(holding, end)):
                draft.new_pages.append((number, sequence.slot, *pool.extend(holding)))

        first_scored = len(draft.to_score)
        if sequence.sampling.prompt_logprobs is not None:
            positions = range(sequence.scored, min(end, sequence.prompt_length - 1))
            draft.to_score += [(len(draft.tokens) + at - begin, sequence.tokens[at + 1]) for at in positions]
            sequence.scored += len(positions)

        samples = count == sequence.uncomputed
        draft.rows.append(Row(sequence, samples, range(first_scored, len(draft.to_score))))
        draft.columns.append((sequence.slot, start, count, samples))
        draft.tokens += [ON_DEVICE] if sequence.in_flight else sequence.tokens[begin:end]
        draft.budget -= count
        sequence.computed = end
        sequence.in_flight += samples


@dataclasses.dataclass
class _Draft:
    """A plan while it is being put together."""

    budget: int
    rows: list[Row] = dataclasses.field(default_factory=list)
    admissions: list[Admission] = dataclasses.field(default_factory=list)
    columns: list[tuple[int, int, int, bool]] = dataclasses.field(default_factory=list)
    tokens: list[int] = dataclasses.field(default_factory=list)
    new_pages: list[tuple[int, int, int, int]] = dataclasses.field(default_factory=list)
    to_score: list[tuple[int, int]] = dataclasses.field(default_factory=list)

    def finish(self) -> Step:
        slots, starts, counts, samples = np.array(self.columns, np.int32).T
        plan = Plan(
            admissions=self.admissions,
            slots=slots,
            starts=starts,
            counts=counts,
            samples=samples.astype(bool),
            tokens=np.array(self.tokens, np.int32),
            new_pages=np.array(self.new_pages, np.int32).reshape(-1, 4),
            to_score=np.array(self.to_score, np.int32).reshape(-1, 2),
        )
        return Step(plan, self.rows)
