"""A plan while it is put together, and which request each of its rows is for."""

import msgspec
import numpy as np

from jaxserve.engine.plan import ON_DEVICE, Admission, Encoding, Plan, Save
from jaxserve.engine.request import Adapter
from jaxserve.engine.sequence import Sequence


class Row(msgspec.Struct):
    sequence: Sequence
    samples: bool
    drafts: int = 0
    scored: range = range(0)  # its entries in `Plan.to_score`
    pooled: int | None = None  # its entry in `Plan.to_pool`
    is_first: bool = False  # whether it begins the prompt, perhaps again after a preemption


class Step:
    plan: Plan

    def __init__(self, budget: int) -> None:
        self.budget = budget  # the tokens that are left
        self.rows: list[Row] = []
        self.admissions: list[Admission] = []
        self.new_pages: list[tuple[int, int, int, int]] = []
        self.at_stops: list[Sequence] = []
        self.encodings: list[Encoding] = []
        self.adapter_loads: list[tuple[int, Adapter]] = []
        self.image_tokens: list[tuple[int, np.ndarray]] = []
        self._columns: list[int] = []  # five for each row
        self._tokens: list[int] = []
        self._to_score: list[tuple[int, int]] = []
        self._to_pool: list[tuple[int, int]] = []
        self._is_steady, self._repeats = True, 1

    @property
    def size(self) -> int:
        return len(self._tokens)

    def add_chunk(self, sequence: Sequence, count: int, start: int) -> None:
        """A row of tokens that the host knows."""
        assert sequence.slot is not None
        tokens, begin, end = sequence.tokens, sequence.computed, sequence.computed + count
        first_scored, samples = len(self._to_score), end == len(tokens)
        if sequence.is_scoring:
            positions = range(sequence.scored, min(end, sequence.prompt_length - 1))
            self._to_score += [(len(self._tokens) + at - begin, tokens[at + 1]) for at in positions]
            sequence.scored += len(positions)
        pool, pooled = sequence.sampling.pool, None
        if pool == "mean" or (pool and samples):
            pooled = len(self._to_pool)
            self._to_pool.append((self.size + (0 if pool == "mean" else count - 1), self.size + count))
        self.rows.append(Row(sequence, samples, 0, range(first_scored, len(self._to_score)), pooled, begin == 0))
        self._columns += sequence.slot, start, count, 0, ON_DEVICE if samples else tokens[end]
        self._tokens += tokens[begin:end]
        self._is_steady = False
        self.budget -= count
        sequence.computed, sequence.decoding = end, samples
        sequence.in_flight += samples

    def add_stream(self, sequence: Sequence, count: int, repeats: int) -> None:
        """A row of tokens that the device holds: the last that it sampled, then drafts."""
        assert sequence.slot is not None
        self.rows += [Row(sequence, True, count - 1)] * repeats
        self._repeats = repeats
        self._columns += sequence.slot, ON_DEVICE, count, count - 1, ON_DEVICE
        self._tokens += [ON_DEVICE] * count
        if sequence.is_constrained:
            self._is_steady = False
        self.budget -= count
        sequence.computed += count * repeats
        sequence.in_flight += repeats
        sequence.unverified += (count - 1) * repeats

    def finish(self, saves: list[Save]) -> "Step":
        slots, starts, counts, drafts, next_tokens = np.array(self._columns, np.int32).reshape(-1, 5).T
        self.plan = Plan(
            admissions=self.admissions,
            slots=slots,
            starts=starts,
            counts=counts,
            drafts=drafts,
            next_tokens=next_tokens,
            tokens=np.array(self._tokens, np.int32),
            new_pages=np.array(self.new_pages, np.int32).reshape(-1, 4),
            to_score=np.array(self._to_score, np.int32).reshape(-1, 2),
            saves=saves,
            encodings=self.encodings,
            image_tokens=self.image_tokens,
            is_steady=self._is_steady,
            repeats=self._repeats,
            adapter_loads=self.adapter_loads,
            to_pool=self._to_pool,
        )
        return self
