"""The engine against a runner that keeps a real paged cache, but of token ids: a wrong page changes the reply."""

import zlib

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.engine.engine import Engine
from jaxserve.engine.pages import pages_at_peak
from jaxserve.engine.plan import ON_DEVICE, Capacity, PoolLayout, Result, Scores
from jaxserve.engine.request import Request, Sampling

VOCAB, PAGE, LONGEST, END = 11, 4, 48, 0


def next_token(views, seed, banned=()):
    """`views` has what each kind of layer can see."""
    token = zlib.crc32(repr((views, seed)).encode()) % VOCAB
    return next(t % VOCAB for t in range(token, token + VOCAB) if t % VOCAB not in banned)


def alone(request, windows):
    tokens, sampling = list(request.prompt), request.sampling
    for produced in range(sampling.max_tokens):
        views = [tokens[-window:] if window else tokens for window in windows]
        tokens.append(next_token(views, sampling.seed, [END] if produced < sampling.min_tokens else []))
        if tokens[-1] == END:
            break
    return tokens[len(request.prompt) :]


class TokenRunner:
    compilations = 0

    def __init__(self, capacity):
        self.capacity = capacity
        self.pools = [np.full((pool.num_pages, PAGE), -1) for pool in capacity.pools]
        self.tables = np.zeros((len(capacity.pools), capacity.max_num_seqs, LONGEST // PAGE), int)
        self.lengths, self.last, self.seeds = {}, {}, {}
        self.plans, self.calls = [], []

    def forward(self, plan):
        self.plans.append(plan)
        self.calls.append("forward")
        assert len(plan.tokens) == plan.counts.sum() <= self.capacity.max_num_batched_tokens
        assert len(set(plan.slots)) == len(plan.slots)
        self.seeds |= {admission.slot: admission.seed for admission in plan.admissions}
        for pool, slot, entry, page in plan.new_pages:
            self.tables[pool, slot, entry] = page
        tokens, self.positions = iter(plan.tokens.tolist()), []
        for slot, start, count in zip(plan.slots, plan.starts, plan.counts, strict=True):
            start = self.lengths[slot] if start == ON_DEVICE else start
            self.lengths[slot] = start + count
            for position in range(start, start + count):
                token = next(tokens)
                self.positions.append(position)
                for pool, table in zip(self.pools, self.tables, strict=True):
                    page = table[slot, position // PAGE]
                    pool[page, position % PAGE] = self.last[slot] if token == ON_DEVICE else token

    def sample(self, plan, constraints):
        self.calls.append("sample")
        tokens = np.zeros(len(plan.slots), int)
        for row in np.flatnonzero(plan.samples):
            slot = plan.slots[row]
            views = [
                pool[table[slot]].reshape(-1)[: self.lengths[slot]][-(layout.window or LONGEST) :].tolist()
                for pool, table, layout in zip(self.pools, self.tables, self.capacity.pools, strict=True)
            ]
            banned = constraints[row].banned if row in constraints else ()
            tokens[row] = self.last[slot] = next_token(views, self.seeds[slot], banned)
        # A prompt token's "logprob" is its position, and its "rank" is its id.
        at, targets = plan.to_score.T
        nothing = np.zeros((len(at), 0))
        result = Result(tokens, 0 * tokens, None, Scores(np.array(self.positions)[at] + 1, targets, nothing, nothing))
        return lambda: self.calls.append("wait") or result


def make_engine(*, slots=4, budget=8, spare_pages=100, windows=(None,)):
    pools = tuple(PoolLayout(pages_at_peak(LONGEST, window, budget, PAGE) + spare_pages, window) for window in windows)
    capacity = Capacity(LONGEST, slots, budget, PAGE, pools)
    return Engine(TokenRunner(capacity), capacity, VOCAB)


def check_accounts(scheduler, slots):
    assert sorted(scheduler.free_slots + [sequence.slot for sequence in scheduler.running]) == list(range(slots))
    for number, pool in enumerate(scheduler.pools):
        held = [page for sequence in scheduler.running for page in sequence.holdings[number].pages]
        assert sorted(held + pool.free) == list(range(pool.layout.num_pages))


@st.composite
def arrivals(draw):
    """The steps to wait before a request, its prompt and sampling, and the steps after which it is aborted."""
    prompt = draw(st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=30))
    max_tokens = draw(st.integers(0, LONGEST - len(prompt)))
    sampling = Sampling(
        max_tokens,
        seed=draw(st.integers(0, 9)),
        end_ids=frozenset([END]),
        withheld_ids=(END,),
        min_tokens=draw(st.sampled_from([0, max_tokens // 2, max_tokens])),
        prompt_logprobs=draw(st.sampled_from([None, 0])),
    )
    return draw(st.integers(0, 3)), prompt, sampling, draw(st.sampled_from([None, None, None, 0, 1, 2, 9]))


@settings(max_examples=300)
@given(
    traffic=st.lists(arrivals(), min_size=1, max_size=10),
    slots=st.integers(1, 6),
    budget=st.integers(1, 24),
    spare_pages=st.integers(0, 6),
    windows=st.sampled_from([(None,), (None, 5), (8,), (None, 1)]),
)
def test_any_traffic_gives_each_request_its_solo_reply_and_loses_no_page(traffic, slots, budget, spare_pages, windows):
    engine = make_engine(slots=slots, budget=budget, spare_pages=spare_pages, windows=windows)
    requests = [Request(number, prompt, sampling) for number, (_, prompt, sampling, _) in enumerate(traffic)]
    arrive_at = np.cumsum([wait for wait, *_ in traffic])
    updates, aborted = [[] for _ in requests], set()
    for step in range(5000):
        for request, arrival, (*_, lifetime) in zip(requests, arrive_at, traffic, strict=True):
            if step == arrival:
                engine.add(request)
            if lifetime is not None and step == arrival + lifetime:
                engine.abort(request.id)
                aborted.add(request.id)
        for update in engine.step():
            assert update.request_id not in aborted
            updates[update.request_id].append(update)
        check_accounts(engine.scheduler, slots)
        if step >= arrive_at[-1] and not engine.busy:
            break

    assert not engine.busy
    assert (engine.stats().cache_usage, engine.stats().running, engine.stats().waiting) == (0, 0, 0)
    for request, received in zip(requests, updates, strict=True):
        tokens, expected = [token for update in received for token in update.token_ids], alone(request, windows)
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


def test_a_sliding_pool_holds_only_the_window():
    engine = make_engine(windows=(None, 5))
    engine.add(Request(0, [1], Sampling(47)))
    most = 0
    while engine.busy:
        engine.step()
        most = max([most, *(len(sequence.holdings[1].pages) for sequence in engine.scheduler.running)])
    assert most == 2
