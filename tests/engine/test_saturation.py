"""The planned pools and the real scheduler, under more requests than fit, on a runner that answers at once."""

import functools
import random
from typing import NamedTuple

import pytest

from devtools.instant_runner import VOCAB, InstantRunner
from devtools.shapes import published_config
from jaxserve.commands.plan import describe_gpu
from jaxserve.config import EngineConfig
from jaxserve.engine import forecast
from jaxserve.engine.engine import Engine
from jaxserve.engine.plan import Capacity, PoolLayout
from jaxserve.engine.request import Request, Sampling
from jaxserve.startup.memory import page_bytes, plan_capacity, pool_bytes, state_bytes_per_slot
from jaxserve.startup.resolve import describe_model
from tests.support.engines import check_accounts

QWEN, GEMMA = ("Qwen3.5-35B-A3B-FP8", "h100"), ("gemma-4-31B-it", "b200")
SMALL_POOL = Capacity(32768, 256, 2048, 16, (PoolLayout(2048),), caches_prefixes=True)


class Outcome(NamedTuple):
    running: list[int]  # in each step at which requests were waiting
    usage: float  # the mean over those steps
    preemptions: int


class Served:
    def __init__(self, capacity):
        self.engine, self._left = Engine(InstantRunner(capacity), capacity, VOCAB), []

    def __call__(self, requests):
        """Until the last has started. Each is a prompt's length, its reply's, as at a stop string, and max_tokens."""
        engine, left, running, usage = self.engine, self._left, [], []
        for prompt, reply, max_tokens in requests:
            engine.add(Request(len(left), [len(left), *[7] * (prompt - 1)], Sampling(max_tokens)))
            left.append(reply)
        while engine.scheduler.waiting:
            for update in engine.step():
                left[update.request_id] -= len(update.token_ids)
                if not left[update.request_id]:
                    engine.abort(update.request_id)
            running.append(len(engine.scheduler.running))
            usage.append(engine.scheduler.budget.usage)
        check_accounts(engine.scheduler)
        return Outcome(running, sum(usage) / len(usage), engine.scheduler.preemptions)


@functools.cache
def planned(shared_models, name, gpu):
    config = EngineConfig(max_model_len="auto")
    model = describe_model(config, published_config(shared_models, name))
    return model, plan_capacity(config, model, describe_gpu(config, gpu))


def bytes_could_hold(model, capacity, length):
    sizes = page_bytes(model, 1).items()
    each = state_bytes_per_slot(model) + sum(size * min(length, window or length) for window, size in sizes)
    return min(sum(pool_bytes(model, capacity).values()) // each, capacity.max_num_seqs)


@pytest.mark.parametrize("setup", [QWEN, GEMMA])
def test_requests_of_9216_tokens_run_to_their_end_in_nine_tenths_of_what_the_bytes_could_hold(shared_models, setup):
    model, capacity = planned(shared_models, *setup)
    could = bytes_could_hold(model, capacity, 9216)
    outcome = Served(capacity)([(8192, 1024, 1024)] * (could + 5))
    assert outcome.preemptions == 0
    assert outcome.running[1000] >= 0.9 * could >= 0.9 * {QWEN: 129, GEMMA: 61}[setup]


@pytest.mark.parametrize("setup", [QWEN, GEMMA])
def test_memory_moves_from_long_requests_to_short_ones_and_back(shared_models, setup):
    model, capacity = planned(shared_models, *setup)
    serve, chance = Served(capacity), random.Random(0)
    chats = [(chance.randint(300, 500), chance.randint(30, 70), 30_000) for _ in range(700)]
    documents = [(50_000, 250, 250)] * (bytes_could_hold(model, capacity, 50_000) + 1)
    for requests, length in (documents, 50_250), (chats, 450), (documents, 50_250):
        outcome = serve(requests)
        assert outcome.running[-1] >= 0.9 * bytes_could_hold(model, capacity, length)
    assert outcome.preemptions <= 7


def test_gemma_has_a_long_context_on_one_h100(shared_models):
    _, capacity = planned(shared_models, "gemma-4-31B-it", "h100")
    assert capacity.max_model_len >= 65_536
    serve = Served(capacity)
    assert serve([(capacity.max_model_len - 20, 20, 20), (capacity.max_model_len - 1, 1, 1)]).preemptions == 0


def test_replies_of_unknown_length_fill_the_pool_and_seldom_preempt(monkeypatch):
    chance = random.Random(0)
    lengths = [(chance.lognormvariate(5.5, 0.8), chance.lognormvariate(4.8, 0.9)) for _ in range(300)]
    requests = [(int(prompt) + 1, int(reply) + 1, 20_000) for prompt, reply in lengths]
    outcome = Served(SMALL_POOL)(requests)
    monkeypatch.setattr(forecast.Forecast, "admits", lambda *_: True)
    by_prompt_alone = Served(SMALL_POOL)(requests)
    assert outcome.usage > 0.85
    assert outcome.preemptions < by_prompt_alone.preemptions / 5


def test_a_reply_that_was_cut_short_says_nothing_of_how_long_the_next_will_be():
    serve = Served(SMALL_POOL)
    serve([(5, 1, 1)] * 300)
    outcome = serve([(200, 600, 600)] * 42)
    assert (max(outcome.running), outcome.preemptions) == (2048 * 16 // 800 + 1, 0)
