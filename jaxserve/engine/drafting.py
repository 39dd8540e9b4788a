"""Leaves drafts out of a step while they are likely to cost more time than they save.

A step has drafts for all of its streams or for none, since the head and the sampler are as wide for every row. The
choice reads no clock, so the same traffic gives the same steps. No choice changes a token.
"""

import itertools
import operator

from jaxserve.engine.plan import Capacity
from jaxserve.engine.sequence import Sequence

_LEARNING = 0.1  # the weight of one judged draft in a request's acceptance
# What one token without drafts adds to the hope for a draft model. It sets how often that model is tried again.
_DRIFT = 1 / 512
_TOLERATED_LOSS = 0.03  # The estimates are no finer.


class DraftPolicy:
    def __init__(self, capacity: Capacity) -> None:
        self._costs, self._most = capacity.step_costs, capacity.drafts
        # N-grams are proposed in every step, so they are judged even while no step verifies them.
        self._has_model = bool(self._costs and self._costs.draft)
        self._usual = 0.7 if self._has_model else 0.4  # the acceptance that a new request starts with

    def pays(self, streams: list[Sequence], drafts: int) -> bool:
        """Whether that many drafts for each would give more tokens in a second than none."""
        if self._costs is None or not streams:
            return True
        rates = [self._acceptance(sequence) for sequence in streams]
        rows, context = len(streams), sum([len(sequence.tokens) for sequence in streams]) / len(streams)
        self._usual = sum(rates) / rows
        # The k-th draft stands if all k do.
        hopeful = [rate for rate, sequence in zip(rates, streams, strict=True) if sequence.drafts != []]
        gain = sum([rate * (1 - rate**drafts) / (1 - rate) if rate < 1 else drafts for rate in hopeful]) / rows
        slowdown = self._costs.seconds(rows, drafts, context) / self._costs.seconds(rows, 0, context)
        return (1 + gain) * (1 + _TOLERATED_LOSS) >= slowdown + self._most * self._costs.draft

    def learn(self, sequence: Sequence, tokens: list[int], proposed: list[int]) -> None:
        """Judges the request's last drafts by the tokens that a step gave, and takes that step's own."""
        earlier, rate = sequence.drafts or [], self._acceptance(sequence)
        right = len(list(itertools.takewhile(bool, map(operator.eq, earlier, tokens))))
        # A run of n-grams that ends costs one more step with places for drafts, which was planned before it was seen.
        wrong = (right < min(len(earlier), len(tokens))) + bool(earlier and not proposed and not self._has_model)
        rate = (1 - (1 - rate) * (1 - _LEARNING) ** right) * (1 - _LEARNING) ** wrong
        if self._has_model and not proposed:
            sequence.acceptance, sequence.drafts = rate + (1 - rate) * _DRIFT, None
        else:
            sequence.acceptance, sequence.drafts = rate, proposed

    def _acceptance(self, sequence: Sequence) -> float:
        return self._usual if sequence.acceptance is None else sequence.acceptance
