"""Drives an engine directly, below the text."""

import collections
import dataclasses

import numpy as np

from jaxserve.engine.engine import Engine
from jaxserve.engine.pages import pages_at_peak
from jaxserve.engine.plan import NO_DRAFT, PoolLayout


def tightened(engine, *, longest=128, chunk=32, slots=8, spare_pages=100, step_costs=None, **changes):
    """A new scheduler with tighter limits, over a runner whose slots and pages earlier tests have dirtied.

    Without `step_costs`, it always drafts.
    """
    capacity = dataclasses.replace(engine.scheduler.capacity, step_costs=step_costs)
    step = dataclasses.replace(capacity, max_num_batched_tokens=chunk, max_num_seqs=slots).largest_step
    peaks = (pages_at_peak(longest, pool.window, step + capacity.drafts, 16) for pool in capacity.pools)
    pools = tuple(
        dataclasses.replace(pool, num_pages=min(pool.num_pages, peak + spare_pages))
        for pool, peak in zip(capacity.pools, peaks, strict=True)
    )
    if per_block := capacity.pages_per_block:
        others = pools[1].num_pages if pools[1:] else 1 + spare_pages
        blocks = min(capacity.blocks, -(-longest // 16 // per_block) + others)
        pools = PoolLayout(blocks * per_block), *(PoolLayout(blocks, pool.window) for pool in pools[1:])
    tighter = dataclasses.replace(capacity, max_num_batched_tokens=chunk, max_num_seqs=slots, pools=pools, **changes)
    return Engine(engine.runner, tighter, engine.limits.vocab_size)


@dataclasses.dataclass
class Received:
    tokens: list = dataclasses.field(default_factory=list)
    logprobs: list = dataclasses.field(default_factory=list)
    updates: list = dataclasses.field(default_factory=list)

    def add(self, update):
        self.tokens += update.token_ids
        self.logprobs += [score.logprob for score in update.scores or ()]
        self.updates.append(update)

    @property
    def cached_tokens(self):
        return self.updates[0].cached_tokens


def run(engine, *requests, earlier=()):
    """Adds the requests and runs until the engine is idle. Gives what each one received, in order of id."""
    for request in requests:
        engine.add(request)
    updates, by_request = list(earlier), collections.defaultdict(Received)
    while engine.busy:
        updates += engine.step()
    for update in updates:
        by_request[update.request_id].add(update)
    return [by_request[number] for number in sorted(by_request)]


def check_accounts(scheduler):
    """Every slot, page and snapshot is held by just those who count, or else is idle or empty."""
    slots = scheduler.free_slots + [sequence.slot for sequence in scheduler.running]
    assert sorted(slots) == list(range(scheduler.capacity.max_num_seqs))
    held = {
        pool: [page for sequence in scheduler.running for page in sequence.holdings[number].pages]
        for number, pool in enumerate(scheduler.pools)
    }
    if scheduler.capacity.snapshots:
        held[scheduler.prefixes.snapshots] = []
    if scheduler.budget.states:
        held[scheduler.budget.states] = [sequence.block for sequence in scheduler.running]
    if scheduler.capacity.pages_per_block:
        carved = scheduler.pools[0]
        held[carved.blocks] += check_carved(carved, held.pop(carved))
    for pool, places in held.items():
        assert {place: count for place, count in enumerate(pool.holders) if count} == collections.Counter(places)
        assert sorted([*set(places), *pool.idle, *pool.empty]) == list(range(len(pool.holders)))
        assert set(pool.idle) <= set(pool.by_key.values()) <= {*places, *pool.idle}


def check_carved(pool, pages):
    """Gives the blocks that it should hold. In each of its blocks, a page is held or cached, or else is empty."""
    assert {page: count for page, count in enumerate(pool.holders) if count} == collections.Counter(pages)
    blocks = {page // pool.per_block for page in pages}
    assert pool.gaps == len(blocks) * pool.per_block - len(set(pages))
    own = blocks | {block for key, block in pool.blocks.by_key.items() if key.startswith(b"block ")}
    empty = [page for block in own for page in pool._empty[block]]
    assert sorted([*{*pages, *pool.by_key.values()}, *empty]) == [page for b in sorted(own) for page in pool._pages(b)]
    return blocks


class ScriptedDrafts:
    """A runner for one request at a time, whose drafts are `script(tokens sampled so far)`, or none if that is None."""

    def __init__(self, runner, script):
        self.runner, self.script, self.compilations = runner, script, 0
        self.steps, self.proposed = [], {}  # each step's drafts and how many were accepted; the runner's own drafts

    def forward(self, plan):
        self.sampled = 0 if plan.admissions else self.sampled
        self.runner.forward(plan)

    def sample(self, plan, constraints):
        result = self.runner.sample(plan, constraints)()
        if plan.samples[0]:
            self.sampled += int(result.accepted[0]) + 1
            self.steps.append((int(plan.drafts[0]), int(result.accepted[0])))
            self.proposed[self.sampled] = result.drafts[0].tolist()
            drafts = np.array(
                [*(self.script(self.sampled) or ()), *[NO_DRAFT] * 15][: result.drafts.shape[1]], np.int32
            )
            sampler = self.runner.state.sampler
            sampler = sampler._replace(upcoming=sampler.upcoming.at[plan.slots[0], 1:].set(drafts))
            self.runner.state = self.runner.state._replace(sampler=sampler)
            result = result._replace(drafts=drafts[None])
        return lambda: result
