"""The real scheduler under chat traffic, with no model: what each step held, and its size on a GPU."""

import itertools
import random
from typing import NamedTuple

import numpy as np

from jaxserve.engine.engine import Engine
from jaxserve.engine.plan import NO_DRAFT, ON_DEVICE, Result
from jaxserve.engine.request import Request, Sampling
from jaxserve.runner.shapes import Decoding, StepSize, tokens_in

VOCAB = 1000
ACCEPTANCE = 0.85  # of each draft whose forerunners stood, which makes 3.2 tokens of three drafts
SMALL_STEP = 16  # tokens. No product has a smaller tile, so such a step's padding is free.


class Recorded(NamedTuple):
    size: StepSize
    is_joined: bool
    only_decodes: bool
    has_drafts: bool
    proposes: bool
    counts: np.ndarray  # [S] each row's tokens
    lengths: np.ndarray  # [S] its context, with them
    streams: int  # the rows that decode
    prompt_tokens: int  # in the others
    sampled: int  # tokens that the step gave


def chat_lengths(seed=0):
    """Prompts of 215 tokens and replies of 200 on average, both with a long tail, as in benchmarks on ShareGPT."""
    rng = random.Random(seed)
    while True:
        prompt, reply = round(rng.lognormvariate(5.0, 1.3)), round(rng.lognormvariate(4.9, 1.2))
        if 4 <= prompt <= 1024 and 4 <= reply <= 1024:
            yield prompt, reply


class RecordingRunner:
    compilations = 0

    def __init__(self, capacity, sizes):
        self.steps, self._sizes, self._drafts = [], sizes, capacity.drafts
        self._lengths, self._has_drafts = np.zeros(capacity.max_num_seqs, int), np.zeros(capacity.max_num_seqs, bool)
        self._rng = np.random.default_rng(0)

    def forward(self, plan):
        pass

    def sample(self, plan, constraints):
        accepted = np.concatenate([self._run(plan) for _ in range(plan.repeats)])
        tokens = np.ones((len(accepted), self._drafts + 1), np.int32)
        tokens[np.arange(len(accepted)), accepted] = 2  # No draft is that.
        drafts = np.full_like(tokens[:, 1:], 1 if plan.proposes else NO_DRAFT) if self._drafts else None
        return lambda: Result(tokens, 0 * tokens, accepted, drafts)

    def _run(self, plan):
        slots, joined = plan.slots, self._sizes.joined_for(plan)
        lengths = np.where(plan.starts == ON_DEVICE, self._lengths[slots], plan.starts) + plan.counts
        accepted = np.minimum(
            self._rng.geometric(1 - ACCEPTANCE, len(slots)) - 1, plan.drafts * self._has_drafts[slots]
        )
        self._lengths[slots], self._has_drafts[slots] = lengths - plan.drafts + accepted, plan.proposes
        size, sampled = joined or self._sizes.forward_for(plan), int((accepted + plan.samples).sum())
        is_stream = plan.tokens[plan.counts.cumsum() - 1] == ON_DEVICE
        kind = bool(joined), plan.is_steady, bool(plan.drafts.any()), plan.proposes
        totals = int(is_stream.sum()), int(plan.counts[~is_stream].sum()), sampled
        self.steps.append(Recorded(size, *kind, plan.counts, lengths, *totals))
        return accepted


def record(capacity, sizes, streams, requests, lengths=None):
    """Each stream sends its next request when its last has ended. The run stops when no request is left to send."""
    runner, rng = RecordingRunner(capacity, sizes), np.random.default_rng(0)
    engine, waiting = Engine(runner, capacity, VOCAB), itertools.islice(enumerate(lengths or chat_lengths()), requests)
    idle = streams
    while len(arrivals := list(itertools.islice(waiting, idle))) == idle:
        for number, (prompt, reply) in arrivals:
            engine.add(Request(number, rng.integers(VOCAB, size=prompt).tolist(), Sampling(reply)))
        idle = sum(update.finish_reason is not None for update in engine.step())
    return runner.steps


def padding(steps):
    """Its share of the tokens that are computed in steps of more than `SMALL_STEP`."""
    large = [step for step in steps if tokens_in(step.size) > SMALL_STEP]
    computed = sum(tokens_in(step.size) for step in large)
    return computed and 1 - sum(int(step.counts.sum()) for step in large) / computed


def may_prefill(step):
    """Whether its program has prefill kernels."""
    return not isinstance(step.size, Decoding) and step.size > SMALL_STEP
