"""A plan while it is put together, and which request each of its rows is for."""

import itertools

import msgspec
import numpy as np

from jaxserve.engine.plan import ON_DEVICE, Admission, Encoding, Plan, Save
from jaxserve.engine.request import Adapter
from jaxserve.engine.sequence import Sequence

# Of the tokens in the chunks that are cut. Beside streams that nearly fill a rung, a prompt would otherwise trickle.
_LEAST_KEPT = 1 / 4


class Row(msgspec.Struct):
    sequence: Sequence
    samples: bool
    drafts: int = 0
    scored: range = range(0)  # its entries in `Plan.to_score`
    pooled: int | None = None  # its entry in `Plan.to_pool`
    is_first: bool = False  # whether it begins the prompt, perhaps again after a preemption
    is_chunk: bool = False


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
        self.proposes = True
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
        scored = range(first_scored, len(self._to_score))
        self.rows.append(Row(sequence, samples, 0, scored, pooled, begin == 0, is_chunk=True))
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

    def cut_to(self, size: int) -> None:
        """Leaves the ends of its last chunks for the next step, if they are of plain text and have enough to give."""
        plain = list(itertools.takewhile(self._can_cut, reversed(range(len(self.rows)))))
        tokens, excess = sum(self._columns[5 * at + 2] for at in plain), self.size - size
        if tokens - excess < max(len(plain), tokens * _LEAST_KEPT):
            return
        end = self.size
        for at in plain:
            row, count = self.rows[at], self._columns[5 * at + 2]
            if cut := min(excess, count - 1):
                sequence = row.sequence
                sequence.computed -= cut
                sequence.in_flight -= row.samples
                sequence.decoding = row.samples = False
                self._columns[5 * at + 2], self._columns[5 * at + 4] = count - cut, sequence.tokens[sequence.computed]
                del self._tokens[end - cut : end]
                self.at_stops = [each for each in self.at_stops if each is not sequence]
            end, excess = end - count, excess - cut

    def _can_cut(self, at: int) -> bool:
        row = self.rows[at]
        return row.is_chunk and not (row.scored or row.sequence.images or row.sequence.sampling.pool)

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
            proposes=self.proposes,
        )
        return self
