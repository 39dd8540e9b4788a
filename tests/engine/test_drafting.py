"""When drafting turns itself down and up again. test_engine.py mixes that with everything else."""

import dataclasses
import itertools

import numpy as np
import pytest

from jaxserve.engine.costs import StepCosts
from jaxserve.engine.engine import Engine
from jaxserve.engine.plan import NO_DRAFT, Capacity, PoolLayout, Result
from jaxserve.engine.request import Request, Sampling

# Four tokens of one request take a quarter longer than one, and those of sixteen nearly four times as long.
NGRAM = StepCosts(overhead=0, weights=5, token=1)
MODEL = dataclasses.replace(NGRAM, draft=0.1)


class Guessing:
    """A runner whose model always gives token 1, and whose drafts are all `guess`."""

    compilations = 0

    def __init__(self, costs):
        self.guess, self.plans, self._drafts, self._is_free = 1, [], np.zeros(16, int), not costs.draft

    def forward(self, plan):
        self.plans.append(plan)

    def sample(self, plan, constraints):
        accepted, tokens = plan.drafts * (self._drafts[plan.slots] == 1), np.ones((len(plan.slots), 4), int)
        self._drafts[plan.slots] = self.guess if plan.proposes or self._is_free else NO_DRAFT
        result = Result(tokens, 0 * tokens, accepted, self._drafts[plan.slots, None].repeat(3, axis=1))
        return lambda: result


class Traffic:
    def __init__(self, costs):
        capacity = Capacity(8192, 16, 256, 16, (PoolLayout(4096),), drafts=3, step_costs=costs)
        self.engine, self._ids = Engine(Guessing(costs), capacity, 10), itertools.count()
        self.add()

    def add(self, prompt=1):
        self.engine.add(Request(next(self._ids), [3] * prompt, Sampling(7000)))

    def drafted(self, steps, guess=1):
        """Whether each step has drafts."""
        self.engine.runner.guess = guess
        for _ in range(steps):
            self.engine.step()
        return [bool(plan.drafts.any()) for plan in self.engine.runner.plans[-steps:]]


def test_ngrams_are_left_out_while_they_are_wrong_and_come_back_as_soon_as_they_are_right():
    traffic = Traffic(NGRAM)
    assert all(traffic.drafted(20)[1:])
    assert not any(traffic.drafted(300, guess=2)[20:])
    assert all(traffic.drafted(20)[6:])


def test_a_draft_model_that_is_wrong_stops_proposing_but_is_tried_now_and_then():
    traffic = Traffic(MODEL)
    assert all(traffic.drafted(20)[1:])
    drafted = traffic.drafted(1000, guess=2)[20:]
    assert 0 < np.mean(drafted) < 0.05
    assert [plan.proposes for plan in traffic.engine.runner.plans[-len(drafted) :]] == drafted
    assert all(traffic.drafted(200)[120:])


@pytest.mark.parametrize("costs", [NGRAM, MODEL], ids=["ngram", "model"])
def test_load_turns_drafts_down_unless_reading_the_caches_outweighs_it(costs):
    def crowded(costs):
        traffic = Traffic(dataclasses.replace(costs, token=2))
        for _ in range(15):
            traffic.add(prompt=10)
        return traffic

    traffic = crowded(costs)
    assert not any(traffic.drafted(10)[3:])
    for number in range(1, 16):
        traffic.engine.abort(number)
    assert all(traffic.drafted(100)[50:])
    assert all(crowded(dataclasses.replace(costs, keys=((None, 2),))).drafted(10)[3:])


def test_a_new_request_starts_from_what_the_last_one_showed():
    traffic = Traffic(MODEL)
    traffic.drafted(20, guess=2)
    traffic.engine.abort(0)
    traffic.add()
    assert not any(traffic.drafted(10, guess=2))
