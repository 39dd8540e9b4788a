"""Looks beyond the prompt: would the pools run out before enough requests have ended?

`max_tokens` is only a bound, and is often absent. So a reply is expected to be as long as the recent ones that got as
far as it has. A wrong guess costs a preemption or a wait, and never a token.
"""

import collections

import numpy as np

from jaxserve.engine.blocks import Budget
from jaxserve.engine.pages import pages_while_decoding
from jaxserve.engine.plan import Capacity
from jaxserve.engine.sequence import Sequence

_RECENT = 256
_QUANTILE = 1 / 3  # With the median, a long tail of replies leaves a seventh of the pool idle.
_UNKNOWN = 1024  # tokens, for a reply of which the recent ones say nothing
_SHORT = 256  # A request that ends by this length is quicker to compute again than to keep waiting.
_PATIENCE = 16  # steps for which a refusal stands, unless a request ends
_HORIZONS = np.unique(np.geomspace(16, 1 << 18, 48).astype(int))  # in tokens from now
_BEFORE = np.array([-1, *_HORIZONS[:-1]])


class Forecast:
    def __init__(self, capacity: Capacity, budget: Budget) -> None:
        self._capacity, self._budget = capacity, budget
        self._replies: collections.deque[int] = collections.deque(maxlen=_RECENT)
        self._sorted = np.zeros(1, int)  # those, and one more entry that is never used
        self._change: np.ndarray | None = None  # [pools, horizons] in what the running requests hold
        self._refused: Sequence | None = None
        self._steps_refused = 0

    def learn(self, sequence: Sequence) -> None:
        """From a request that has ended."""
        self._refused = None
        if sequence.output_length:
            is_cut = len(sequence.tokens) >= sequence.last_length
            self._replies.append(max(sequence.output_length, _UNKNOWN * is_cut))

    def begin_step(self) -> None:
        self._change = None
        self._steps_refused += 1

    def admits(self, sequence: Sequence, running: list[Sequence]) -> bool:
        """Whether there will be room for it, beside `running`."""
        if not running:
            return True
        if sequence is self._refused and self._steps_refused < _PATIENCE:
            return False
        if self._change is None:
            self._sorted = np.array([*sorted(self._replies), 0])
            self._change = self._changes(running)
        if len(sequence.tokens) + self._remaining([sequence])[0] <= _SHORT:
            return True
        has_room = all(map(self._budget.fits, (self._change + self._changes([sequence])).T.tolist()))
        self._refused, self._steps_refused = None if has_room else sequence, 0
        return has_room

    def add(self, sequence: Sequence) -> None:
        """A request that was admitted in this step, once it has its pages."""
        if self._change is not None:
            self._change += self._changes([sequence])

    def _remaining(self, sequences: list[Sequence]) -> np.ndarray:
        so_far, most = np.array([(each.output_length, each.last_length - len(each.tokens)) for each in sequences]).T
        known = len(self._sorted) - 1
        shorter = np.searchsorted(self._sorted[:known], so_far, "right")
        usual = self._sorted[shorter + ((known - shorter) * _QUANTILE).astype(int)] - so_far
        return np.minimum(np.where(shorter < known, usual, np.maximum(so_far, _UNKNOWN)), most)

    def _changes(self, sequences: list[Sequence]) -> np.ndarray:
        """[pools, horizons] the most that they will hold up to each horizon from the one before, less what they do."""
        capacity, page_size = self._capacity, self._capacity.page_size
        remaining = self._remaining(sequences)[:, None]
        lengths = np.array([len(each.tokens) for each in sequences])[:, None]
        reach = np.minimum(lengths + np.minimum(remaining, _HORIZONS) + capacity.lookahead, capacity.max_model_len)
        pages, is_running, changes = -(-reach // page_size), remaining > _BEFORE, []
        for number, pool in enumerate(self._budget.pools):
            window = pool.layout.window
            most = pages_while_decoding(capacity, window)
            kept = np.array([0 if window else each.borrowed for each in sequences])  # by others, after its end
            held = np.maximum([len(each.holdings[number].pages) for each in sequences], kept)
            changes.append(np.where(is_running, np.minimum(pages, most), kept[:, None]).sum(0) - held.sum())
        if self._budget.states:
            changes.append(is_running.sum(0) - sum(each.block is not None for each in sequences))
        return np.array(changes)
