"""Random traffic through the whole engine: nothing that makes it faster changes a token."""

import dataclasses
import functools
import itertools
import json
import random

import jax
import numpy as np
import pytest

from devtools.server import SMALL
from jaxserve import LLM
from jaxserve.engine.costs import StepCosts
from jaxserve.engine.request import Request, Sampling
from jaxserve.runner import sampling
from jaxserve.runner.sharing import Sharing
from jaxserve.startup import memory
from tests.support.engines import Received, check_accounts, run, tightened
from tests.support.expected import TOLERANCE, golden_cases

LONGEST, NEAR_TIE = 160, 1e-4
METHODS = {"llama": (None, "ngram"), "gemma4_moe": (None, "ngram"), "qwen3_5": (None, "ngram", "mtp")}
IN_CI = {
    ("llama", "ngram", 1): (),
    ("gemma4_moe", "ngram", 1): pytest.mark.slow,
    ("qwen3_5", "mtp", 2): pytest.mark.slow,
}
ENGINES = [
    pytest.param(*mix, marks=IN_CI.get(mix, pytest.mark.heavy))
    for name, methods in METHODS.items()
    for mix in itertools.product([name], methods, (1, 2))
] + [pytest.param("qwen3_5", "mtp", 4, marks=pytest.mark.heavy)]


@dataclasses.dataclass
class Arrival:
    request: Request
    alone: Received
    after: int | None  # the request whose end it waits for
    delay: int
    lifetime: int | None  # the steps after which it is aborted


def random_sampling(rng):
    sampling = Sampling(rng.randint(1, 28), logprobs=0, seed=rng.getrandbits(64))
    features = [
        {"temperature": 0.8},
        {"temperature": 1.2, "top_k": 20, "top_p": 0.9},
        {"frequency_penalty": 0.4, "presence_penalty": 0.3, "repetition_penalty": 1.2},
        {"allowed_token_ids": (7, 8, 9)},  # so that n-grams repeat
        {"allowed_token_ids": (7, 8, 9, 10), "banned_phrases": ((7, 7), (8, 9, 8))},
        {"allowed_token_ids": (7, 8, 9), "end_ids": frozenset([9]), "withheld_ids": (9,), "min_tokens": 9},
    ]
    for feature in rng.sample(features, rng.randint(0, 2)):
        sampling = dataclasses.replace(sampling, **feature)
    return sampling


def make_traffic(solo, known_prompts, seed):
    """Known prompts, ones that branch off them, and further turns of earlier requests."""
    rng, traffic = random.Random(seed), []
    for number in range(16):
        earlier, fresh = rng.choice(traffic or [None]), [rng.randrange(7, 300) for _ in range(rng.randint(1, 20))]
        prompt, sampling, after = rng.choice(known_prompts), random_sampling(rng), None
        if number % 4 == 0:
            sampling = Sampling(24, logprobs=0)  # The tiny MTP head was fitted to these replies.
        elif number % 2 and len(turn := earlier.request.prompt + earlier.alone.tokens + fresh) <= LONGEST - 28:
            prompt, after = turn, earlier.request.id
        else:
            prompt = earlier.request.prompt[: rng.randint(30, 70)] + fresh
        request = Request(number, prompt, sampling, stable_length=rng.choice([None, max(len(prompt) - 5, 1)]))
        lifetime = rng.choice([None, None, None, None, rng.randint(0, 9)])
        traffic.append(Arrival(request, run(solo, request)[0], after, rng.randint(0, 6), lifetime))
    return traffic


def drive(engine, traffic):
    received, pending, deadlines, ended = [Received() for _ in traffic], list(traffic), {}, {}
    step = 0
    while pending or engine.busy:
        for arrival in list(pending):
            if step >= (0 if arrival.after is None else ended.get(arrival.after, np.inf)) + arrival.delay:
                pending.remove(arrival)
                engine.add(arrival.request)
                deadlines[arrival.request.id] = None if arrival.lifetime is None else step + arrival.lifetime
        for number in (number for number, deadline in deadlines.items() if deadline == step):
            engine.abort(number)
            ended.setdefault(number, step)
        for update in engine.step():
            received[update.request_id].add(update)
            if update.finish_reason:
                ended[update.request_id] = step
        check_accounts(engine.scheduler)
        step += 1
    return received


def deciding_margins(solo, request, monkeypatch):
    """For each token of the solo run, how far it led once penalties and noise were applied."""
    programs, margins = solo.runner._programs, []

    class Spy:
        def __init__(self, program):
            self.program = program

        def __getitem__(self, size):
            def record(state, first, logits, rows, *positions):
                state, (*chosen, last) = self.program[size](state, first, logits, rows, *positions)
                if positions:
                    seed = jax.random.wrap_key_data(np.uint32([rows.column(f"seed_{x}")[0] for x in ("high", "low")]))
                    noise = jax.random.gumbel(jax.random.fold_in(seed, positions[0][0]), logits.shape[1:])
                    logits = sampling.sampled_from(logits, rows, last) + noise
                margins.append(np.diff(np.sort(np.asarray(logits)[0])[-2:])[0])
                return state, (*chosen, last)

            return record

    with monkeypatch.context() as patch:
        for name in ("choose", "draw"):
            patch.setattr(programs, name, Spy(getattr(programs, name)))
        (alone,) = run(solo, request)
    return margins[-len(alone.tokens) :]


@pytest.fixture(scope="module")
def plain(request, seeded):
    @functools.cache
    def start(name):
        folder, cases = seeded(name), golden_cases(name)
        if name == "qwen3_5":
            folder = request.getfixturevalue("shared_models") / "tiny" / name
            cases = json.loads((folder / "expected.json").read_text())["completions"]
        solo = tightened(LLM(folder, **SMALL)._local.engine, longest=LONGEST, caches_prefixes=False)
        prompts = [case["prompt_token_ids"] for case in cases if 20 < len(case["prompt_token_ids"]) <= LONGEST - 28]
        return folder, solo, [make_traffic(solo, prompts, seed) for seed in range(3)]

    return start


@pytest.mark.parametrize(("name", "method", "size"), ENGINES)
def test_every_request_gets_its_solo_reply_and_nothing_is_lost(plain, monkeypatch, name, method, size):
    folder, solo, traffics = plain(name)
    speculation = {"method": method, "num_speculative_tokens": 3} if method else None
    started = LLM(folder, speculative_config=speculation, tensor_parallel_size=size, **SMALL)._local.engine
    totals = []
    for caches_prefixes, (chunk, traffic) in itertools.product((True, False), zip((7, 19, 32), traffics, strict=True)):
        limits = {"longest": LONGEST, "chunk": chunk, "slots": 4, "spare_pages": 2, "caches_prefixes": caches_prefixes}
        if method and chunk == 19:  # Drafting turns down and up with the load and the acceptance.
            limits["step_costs"] = StepCosts(overhead=0, weights=5, token=1, draft=0.05 * (method == "mtp"))
        engine = tightened(started, **limits, snapshots=started.scheduler.capacity.snapshots and 3)
        for arrival, got in zip(traffic, drive(engine, traffic), strict=True):
            expected = arrival.alone.tokens[: None if arrival.lifetime is None else len(got.tokens)]
            same = len(list(itertools.takewhile(bool, map(int.__eq__, got.tokens, expected))))
            assert got.logprobs[:same] == pytest.approx(arrival.alone.logprobs[:same], abs=TOLERANCE)
            if got.tokens != expected:
                assert deciding_margins(solo, arrival.request, monkeypatch)[same] < NEAR_TIE
        stats = engine.stats()
        assert (stats.running, stats.waiting, stats.cache_usage, stats.prefix_hits > 0) == (0, 0, 0, caches_prefixes)
        totals.append((stats.preemptions, sum(stats.accepted_by_position), stats.draft_tokens))

    preemptions, accepted, drafted = np.sum(totals, axis=0)
    print(f"{preemptions} preemptions; {accepted} of {drafted} drafts accepted")
    assert preemptions > 0
    assert 0 < accepted < drafted if method else drafted == 0


@pytest.mark.parametrize(
    ("name", "method", "options"),
    [
        pytest.param("gemma4_moe", None, {}, marks=pytest.mark.slow),
        pytest.param("qwen3_5", None, {}, marks=pytest.mark.slow),
        pytest.param("qwen3_5", "mtp", {"tensor_parallel_size": 2, "kernels": "xla"}, marks=pytest.mark.heavy),
        pytest.param("gemma4_moe", None, {"kernels": "interpret"}, marks=[pytest.mark.heavy, pytest.mark.triton]),
    ],
)
def test_so_it_does_when_two_kinds_of_cache_share_blocks_as_on_a_gpu(plain, monkeypatch, name, method, options):
    folder, _, (traffic, *_) = plain(name)
    monkeypatch.setattr(memory, "_choose_sharing", lambda config, model, _: Sharing.of(model, config.block_size))
    sizes = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 16, "max_model_len": LONGEST}
    speculation = {"method": method, "num_speculative_tokens": 3} if method else None
    started = LLM(folder, speculative_config=speculation, check_kernels=False, **sizes, **options)._local.engine
    traffic = traffic[: 4 if options.get("kernels") == "interpret" else None]
    engine = tightened(started, longest=LONGEST, chunk=16, slots=4, spare_pages=3)
    assert engine.scheduler.capacity.pages_per_block
    for arrival, got in zip(traffic, drive(engine, traffic), strict=True):
        assert got.tokens == arrival.alone.tokens[: None if arrival.lifetime is None else len(got.tokens)]
        assert got.logprobs == pytest.approx(arrival.alone.logprobs[: len(got.tokens)], abs=TOLERANCE)
    assert engine.stats().prefix_hits > 0


def test_the_margin_that_excuses_a_divergence_is_the_real_one(plain, monkeypatch):
    _, solo, _ = plain("llama")
    request = Request(0, [5] * 40, Sampling(4, logprobs=2))
    gaps = [-np.diff(score.top_logprobs)[0] for update in run(solo, request)[0].updates for score in update.scores]
    assert deciding_margins(solo, request, monkeypatch) == pytest.approx(gaps, abs=1e-5)
