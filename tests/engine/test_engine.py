"""The engine against a runner whose caches hold token ids, so that a wrong page or state changes the reply."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.engine import forecast, scheduler
from jaxserve.engine.costs import StepCosts
from jaxserve.engine.plan import ON_DEVICE, ImageLayout
from jaxserve.engine.request import Image, Request, Sampling
from tests.support.engines import check_accounts, run
from tests.support.token_runner import END, LONGEST, VOCAB, alone, make_engine

STEMS = [[(at * at + stem) % VOCAB for at in range(24)] for stem in range(2)]


@st.composite
def arrivals(draw):
    """The steps to wait before a request, its fields, and the steps after which it is aborted."""
    shared = draw(st.sampled_from(STEMS))[: draw(st.sampled_from([0, 7, 16, 24]))]
    prompt = shared + draw(st.lists(st.integers(0, VOCAB - 1), min_size=not shared, max_size=9))
    max_tokens = draw(st.integers(0, LONGEST - len(prompt)))
    sampling = Sampling(
        max_tokens,
        seed=draw(st.integers(0, 9)),
        end_ids=frozenset([END]),
        withheld_ids=(END,),
        min_tokens=draw(st.sampled_from([0, max_tokens // 2, max_tokens])),
        prompt_logprobs=draw(st.sampled_from([None, 0])),
    )
    hints = draw(st.integers(0, 1)), None, draw(st.none() | st.integers(1, len(prompt)))
    images, at = [], 0
    for gap, number in draw(st.lists(st.tuples(st.sampled_from([0, 3, 4]), st.integers(0, 3)), max_size=3)):
        images.append(Image(bytes([number]), *[(3, 3), (3, 3), (1, 5), (2, 1)][number], b"", at + gap))
        at = images[-1].end
    hints += (tuple(image for image in images if image.end <= len(prompt)),)
    return (
        draw(st.sampled_from([0, 1, 3, 20])),
        (prompt, sampling, *hints),
        draw(st.sampled_from([None, None, None, 0, 1, 2, 9])),
    )


@mock.patch.object(scheduler, "_LEAST_PADDING_TO_CUT", 1)
@settings(max_examples=300)
@given(
    traffic=st.lists(arrivals(), min_size=1, max_size=10),
    slots=st.integers(1, 6),
    budget=st.integers(1, 24),
    spare_pages=st.integers(0, 6),
    windows=st.sampled_from([(None,), (None,), (None, 5), (8,), (None, 1)]),
    caches_prefixes=st.sampled_from([True, True, False]),
    snapshots=st.sampled_from([None, None, 1, 4]),
    drafts=st.sampled_from([0, 1, 3]),
    step_costs=st.none()
    | st.builds(StepCosts, st.just(0), st.integers(1, 4), st.just(1), draft=st.sampled_from([0, 0.2])),
    pages_per_block=st.sampled_from([0, 1, 3, 5]),
    looks_ahead=st.booleans(),
    burst=st.sampled_from([1, 2, 4]),
    rungs=st.sampled_from([(), (2, 5, 12, 64)]),
    images=st.none() | st.builds(ImageLayout, st.just(9), st.sampled_from([9, 12, 40]), st.booleans()),
    pauses=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 12), st.integers(0, 3)), max_size=8),
)
def test_any_traffic_gives_each_request_its_solo_reply_and_loses_no_page(traffic, pauses, looks_ahead, **limits):
    with mock.patch.object(forecast, "_SHORT", 0 if looks_ahead else LONGEST):
        check_traffic(traffic, pauses, **limits)


def check_traffic(traffic, pauses, **limits):
    engine = make_engine(**limits, lookahead=max(limits["drafts"] - 1, 0))
    requests = [
        Request(number, *fields[: None if limits["images"] else -1]) for number, (_, fields, _) in enumerate(traffic)
    ]
    arrive_at = np.cumsum([wait for wait, *_ in traffic])
    updates, aborted = [[] for _ in requests], set()
    for step in range(5000):
        for request, arrival, (*_, lifetime) in zip(requests, arrive_at, traffic, strict=True):
            if step == arrival:
                engine.add(request)
            if lifetime is not None and step == arrival + lifetime:
                engine.abort(request.id)
                aborted.add(request.id)
        for number, age, length in pauses:
            if step == arrive_at[number % len(requests)] + age:
                engine.pause(number % len(requests))
            if step == arrive_at[number % len(requests)] + age + length:
                engine.resume(number % len(requests))
        for update in engine.step():
            assert update.request_id not in aborted
            updates[update.request_id].append(update)
        check_accounts(engine.scheduler)
        if step >= arrive_at[-1] and not engine.busy and not engine.scheduler.paused:
            break

    assert not engine.busy
    assert (engine.stats().cache_usage, engine.stats().running, engine.stats().waiting) == (0, 0, 0)
    for request, received in zip(requests, updates, strict=True):
        tokens = [token for update in received for token in update.token_ids]
        expected = alone(request, engine.scheduler.capacity)
        if request.id in aborted:
            assert tokens == expected[: len(tokens)]
            continue
        assert tokens == expected
        reasons = [None] * (len(received) - 1) + ["stop" if expected[-1:] == [END] else "length"]
        assert [update.finish_reason for update in received] == reasons
        if request.sampling.prompt_logprobs is not None:
            scored = [(score.logprob, score.rank) for score in received[0].prompt_scores]
            assert scored == list(enumerate(request.prompt))[1:]


def test_the_next_forward_pass_is_launched_before_the_last_tokens_are_read():
    engine = make_engine()
    engine.add(Request(0, [1, 2, 3], Sampling(2)))
    while engine.busy:
        engine.step()
    assert engine.runner.calls == ["forward", "sample", "forward", "wait", "sample", "wait"]
    assert engine.runner.plans[1].tokens.tolist() == [ON_DEVICE]


def test_a_request_that_decodes_alone_runs_in_bursts_until_another_comes_or_it_nears_its_end():
    engine = make_engine(burst=4)
    engine.add(Request(0, [1, 2, 3], Sampling(20)))
    updates = [update for _ in range(3) for update in engine.step()]
    engine.add(Request(1, [4], Sampling(2)))
    first, _ = run(engine, earlier=updates)
    assert [len(update.token_ids) for update in first.updates] == [1, 4, 4, 1, 1, 1, 4, 4]


def test_a_request_is_steady_once_it_has_its_min_tokens():
    engine = make_engine()
    run(engine, Request(0, [1, 2, 3], Sampling(6, min_tokens=2, withheld_ids=(END,))))
    assert [plan.is_steady for plan in engine.runner.plans] == [False] * 3 + [True] * 3


def test_a_long_prompt_shares_each_step_with_a_request_that_is_decoding():
    engine = make_engine(budget=8)
    engine.add(Request(0, [1, 2, 3], Sampling(20)))
    engine.step()
    engine.add(Request(1, [4] * 17, Sampling(2)))
    for _ in range(4):
        engine.step()
    assert [plan.counts.tolist() for plan in engine.runner.plans[1:]] == [[1, 7], [1, 7], [1, 3], [1, 1]]


def test_the_newest_request_is_the_one_preempted():
    engine = make_engine(spare_pages=0)
    for number in range(3):
        engine.add(Request(number, [number + 1] * 8, Sampling(40)))
    finished = []
    while engine.busy:
        finished += [update.request_id for update in engine.step() if update.finish_reason]
    assert engine.stats().preemptions > 0
    assert finished == [0, 1, 2]


def test_a_paused_request_holds_nothing_and_leaves_the_engine_idle():
    engine = make_engine()
    engine.add(Request(0, [1, 2, 3], Sampling(20)))
    engine.step()
    engine.pause(0)
    assert len(engine.step()) == 1  # The token that was in flight.
    assert (engine.busy, engine.stats().cache_usage) == (False, 0)
    engine.resume(0)
    assert engine.busy


def test_a_sliding_pool_holds_only_the_window():
    engine = make_engine(windows=(None, 5))
    engine.add(Request(0, [1], Sampling(47)))
    most = 0
    while engine.busy:
        engine.step()
        most = max([most, *(len(sequence.holdings[1].pages) for sequence in engine.scheduler.running)])
    assert most == 2


def test_a_lower_priority_number_runs_first_and_is_preempted_last():
    engine = make_engine(slots=2, spare_pages=0)
    for number, priority in enumerate([5, 0, -1, 0]):
        engine.add(Request(number, [number + 1] * 8, Sampling(40), priority))
    finished = []
    while engine.busy:
        finished += [update.request_id for update in engine.step() if update.finish_reason]
    assert (finished, engine.stats().preemptions > 0) == ([2, 1, 3, 0], True)


def test_an_urgent_long_prompt_still_leaves_each_stream_its_step():
    engine = make_engine(budget=8)
    engine.add(Request(0, [1, 2, 3], Sampling(20)))
    engine.step()
    engine.add(Request(1, [4] * 30, Sampling(2), priority=-1))
    for _ in range(4):
        engine.step()
    assert [sorted(plan.counts.tolist()) for plan in engine.runner.plans[1:]] == [[1, 7]] * 4


KINDS = {
    "full": {},
    "sliding": {"windows": (None, 5)},
    "only sliding": {"windows": (5,)},
    "recurrent": {"snapshots": 4},
}


@pytest.mark.parametrize("kind", KINDS)
def test_samples_that_arrive_together_compute_their_prompt_once(kind):
    engine = make_engine(budget=64, caches_prefixes=True, **KINDS[kind])
    samples = run(engine, *(Request(n, STEMS[0][:22], Sampling(1, seed=n)) for n in range(3)))
    assert [sample.cached_tokens for sample in samples] == [0, 20, 20]
    assert sum(len(plan.tokens) for plan in engine.runner.plans) == 22 + 2 + 2
    assert (engine.stats().prefix_queries, engine.stats().prefix_hits) == (66, 40)


def test_different_salts_share_nothing():
    engine = make_engine(caches_prefixes=True)
    salts = [None, "a", "b", "None", "a", None]
    cached = [run(engine, Request(0, STEMS[0], Sampling(1), cache_salt=salt))[0].cached_tokens for salt in salts]
    assert cached == [0, 0, 0, 0, 20, 20]


def test_the_prefix_that_was_used_longest_ago_goes_first_from_its_end():
    engine = make_engine(spare_pages=0, caches_prefixes=True)  # twelve pages

    def cached(token):
        return run(engine, Request(0, [token] * 17, Sampling(1)))[0].cached_tokens

    assert [cached(token) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 16, 0, 16, 12]


def test_a_window_before_the_next_turn_outlasts_the_rest_of_a_sliding_pool():
    engine = make_engine(windows=(None, 5), spare_pages=1, budget=4, caches_prefixes=True)
    run(engine, Request(0, STEMS[0][:19], Sampling(28), stable_length=17))
    assert run(engine, Request(0, [*STEMS[0][:17], 1, 2, 3], Sampling(1)))[0].cached_tokens == 16


def test_samples_that_share_a_window_run_side_by_side_in_a_pool_that_fits_one_cold_prompt():
    engine, most = make_engine(windows=(None, 5), budget=32, spare_pages=0, caches_prefixes=True), 0
    for number in range(3):
        engine.add(Request(number, [*STEMS[0], *STEMS[1][:13]], Sampling(3, seed=number)))
    while engine.busy:
        engine.step()
        most = max(most, engine.stats().running)
    assert (most, engine.stats().preemptions) == (3, 0)


def test_a_request_that_lacks_pages_is_not_searched_for_at_every_step(monkeypatch):
    engine, searches = make_engine(spare_pages=0, caches_prefixes=True), []
    find = engine.scheduler.prefixes.find
    monkeypatch.setattr(
        engine.scheduler.prefixes, "find", lambda sequence: searches.append(sequence.id) or find(sequence)
    )
    run(engine, Request(0, [1] * 6, Sampling(40)), Request(1, [2] * 45, Sampling(1)))
    assert searches == [0, 1, 1]


def test_drafts_leave_room_for_a_new_prompt():
    engine = make_engine(budget=12, drafts=3)
    for number in range(3):
        engine.add(Request(number, [number + 1], Sampling(40)))
    engine.step()
    engine.add(Request(3, [4] * 6, Sampling(1)))
    engine.step()
    assert engine.runner.plans[1].counts.tolist() == [2, 2, 2, 6]


def test_admission_counts_the_window_pages_that_drafts_write_ahead():
    engine = make_engine(slots=1, budget=3, windows=(None, 2), drafts=3, lookahead=2, caches_prefixes=True)
    run(engine, Request(0, STEMS[0][:9], Sampling(1)))
    engine.add(Request(1, STEMS[0][:20], Sampling(1)))
    with mock.patch.object(engine.scheduler.budget, "fits", wraps=engine.scheduler.budget.fits) as fits:
        engine.scheduler.schedule()
    (sequence,) = engine.scheduler.running
    assert sequence.first_admission[0] == 8
    assert fits.call_args.args[0][1] >= len(sequence.holdings[1].pages) == 3
