"""A runner that keeps real paged caches and recurrent states, but of token ids: a wrong page changes the reply."""

import dataclasses
import zlib

import numpy as np

from jaxserve.engine.engine import Engine
from jaxserve.engine.pages import pages_at_peak
from jaxserve.engine.plan import NO_DRAFT, ON_DEVICE, Capacity, PoolLayout, Result, Scores

VOCAB, PAGE, LONGEST, END = 11, 4, 48, 0


def next_token(views, seed, banned=()):
    """`views` has what each kind of layer can see."""
    token = zlib.crc32(repr((views, seed)).encode()) % VOCAB
    return next(t % VOCAB for t in range(token, token + VOCAB) if t % VOCAB not in banned)


def views_of(tokens, capacity):
    return [tokens[-(pool.window or LONGEST) :] for pool in capacity.pools] + [tokens] * (
        capacity.snapshots is not None
    )


def embedded(image):
    return 100 * (image.key[0] + 1) + np.arange(image.tokens)


def alone(request, capacity):
    tokens, sampling = list(request.prompt), request.sampling
    for image in request.images:  # A two-way token counts the later ones that it saw.
        ahead = np.arange(image.tokens)[::-1] * capacity.images.two_way
        tokens[image.start : image.end] = (embedded(image) + 10_000 * ahead).tolist()
    for produced in range(sampling.max_tokens):
        banned = [END] if produced < sampling.min_tokens else []
        tokens.append(next_token(views_of(tokens, capacity), sampling.seed, banned))
        if tokens[-1] == END:
            break
    return tokens[len(request.prompt) :]


class TokenRunner:
    compilations = 0

    def __init__(self, capacity):
        self.capacity, self.width = capacity, capacity.drafts + 1
        self.pools = [np.full((pool.num_pages, PAGE), -1) for pool in capacity.pools]
        self.tables = np.zeros((len(capacity.pools), capacity.max_num_seqs, LONGEST // PAGE), int)
        self.lengths, self.upcoming, self.seeds, self.states, self.snapshots, self.known = {}, {}, {}, {}, {}, {}
        self.plans, self.calls, self.blocks, self.occupants = [], [], {}, {}
        self.embeddings = np.zeros(capacity.images.rows if capacity.images else 0, int)

    def write(self, slot, position, token):
        for pool, table in zip(self.pools, self.tables, strict=True):
            pool[table[slot, position // PAGE], position % PAGE] = token
        if per_block := self.capacity.pages_per_block:  # Each kind destroys what the other had in that block.
            full, *sliding = self.tables[:, slot, position // PAGE]
            self.occupants.pop(full // per_block, None)
            for page in sliding:
                self.pools[1][full // per_block] = self.pools[0][page * per_block : (page + 1) * per_block] = -2

    def occupy(self, block, occupant):
        """A slot's or a snapshot's state is written."""
        if per_block := self.capacity.pages_per_block * (self.capacity.snapshots is not None):
            self.pools[0][block * per_block : (block + 1) * per_block] = -2
            self.occupants[block], self.blocks[occupant] = occupant, block

    def check_intact(self, occupant):
        assert occupant not in self.blocks or self.occupants.get(self.blocks[occupant]) == occupant

    def forward(self, plan):
        self.plans.append(plan)
        self.calls.append("forward")
        assert len(plan.tokens) == plan.counts.sum() <= self.capacity.largest_step
        assert plan.image_tokens or len(plan.tokens) <= self.capacity.max_num_batched_tokens
        assert len(set(plan.slots)) == len(plan.slots)
        for admission in plan.admissions:
            slot = admission.slot
            self.seeds[slot], self.known[slot] = admission.seed, [*admission.prompt, *admission.output]
            self.states[slot] = [] if admission.snapshot is None else self.snapshots[admission.snapshot]
            self.check_intact(("snapshot", admission.snapshot))
            self.occupy(admission.block, slot)
            for table, (first, pages) in zip(self.tables, admission.pages, strict=False):
                table[slot, first : first + len(pages)] = pages
        for pool, slot, entry, page in plan.new_pages:
            self.tables[pool, slot, entry] = page
        tokens, self.positions = iter(self.with_images(plan).tolist()), []
        for slot, start, count, drafts in zip(plan.slots, plan.starts, plan.counts, plan.drafts, strict=True):
            start = self.lengths[slot] if start == ON_DEVICE else start
            row = [self.upcoming[slot][at] if (token := next(tokens)) == ON_DEVICE else token for at in range(count)]
            for position, token in enumerate(row, start):
                self.positions.append(position)
                self.write(slot, position, token)
            self.lengths[slot], self.states[slot] = start + count, self.states[slot] + row[: count - drafts]
        for slot, snapshot, block in plan.saves:
            self.snapshots[snapshot] = self.states[slot]
            self.occupy(block, ("snapshot", snapshot))

    def with_images(self, plan):
        for image, rows in plan.encodings:
            self.embeddings[rows] = embedded(image)
        tokens = plan.tokens.copy()
        for start, described in plan.image_tokens:
            for at, (row, ahead, *_) in enumerate(described):
                assert at + ahead < len(described)
                if row:
                    tokens[start + at] = self.embeddings[row - 1] + 10_000 * ahead
        return tokens

    def sample(self, plan, constraints):
        assert not (plan.is_steady and constraints)
        results = [self.sample_once(plan, constraints)]
        for _ in range(plan.repeats - 1):
            assert plan.is_steady
            assert len(plan.slots) == 1
            self.forward(plan)
            results.append(self.sample_once(plan, constraints))
        by_row = (None if field[0] is None else np.concatenate(field) for field in list(zip(*results, strict=True))[:4])
        result = Result(*by_row, None, results[0].prompt_scores)
        return lambda: self.calls.append("wait") or result

    def sample_once(self, plan, constraints):
        self.calls.append("sample")
        tokens, accepted = np.zeros((len(plan.slots), self.width), int), np.zeros(len(plan.slots), int)
        drafts = np.zeros((len(plan.slots), self.width - 1), int)
        for row in np.flatnonzero(plan.samples):
            slot = plan.slots[row]
            self.lengths[slot] -= plan.drafts[row]
            for at in range(self.width):
                constraint = constraints.get(row * self.width + at)
                token = next_token(self.views(slot), self.seeds[slot], constraint.banned if constraint else ())
                tokens[row, at], accepted[row], self.known[slot] = token, at, [*self.known[slot], token]
                if at == plan.drafts[row] or token != self.upcoming[slot][at + 1]:
                    break
                self.lengths[slot], self.states[slot] = self.lengths[slot] + 1, [*self.states[slot], token]
            is_asked = plan.proposes or not self.capacity.step_costs.draft
            drafts[row] = self.draft(slot) if is_asked else NO_DRAFT
            self.upcoming[slot] = [token, *drafts[row].tolist()]
        # A prompt token's "logprob" is its position, and its "rank" is its id.
        at, targets = plan.to_score.T
        nothing = np.zeros((len(at), 0))
        scores = Scores(np.array(self.positions)[at] + 1, targets, nothing, nothing)
        return Result(tokens, 0 * tokens, accepted, drafts if self.width > 1 else None, None, scores)

    def views(self, slot):
        self.check_intact(slot)
        paged = [
            pool[table[slot]].reshape(-1)[: self.lengths[slot]][-(layout.window or LONGEST) :].tolist()
            for pool, table, layout in zip(self.pools, self.tables, self.capacity.pools, strict=True)
        ]
        return paged + [self.states[slot]] * (self.capacity.snapshots is not None)

    def draft(self, slot):
        """Mostly right, sometimes wrong and sometimes absent. It scribbles on the positions that it may use."""
        tokens, length = list(self.known[slot]), self.lengths[slot]
        for position in range(length, min(length + self.capacity.lookahead, LONGEST)):
            self.write(slot, position, -1)
        for _ in range(self.width - 1):
            right = next_token(views_of(tokens, self.capacity), self.seeds[slot])
            tokens.append((right + (sum(tokens) % 4 == 0)) % VOCAB)
        return NO_DRAFT if sum(tokens) % 7 == 0 else tokens[len(self.known[slot]) :]


def make_engine(*, slots=4, budget=8, spare_pages=100, windows=(None,), pages_per_block=0, **more):
    capacity = Capacity(LONGEST, slots, budget, PAGE, (), **more)
    if 2 * capacity.burst * (capacity.drafts + 1) > budget:  # as the sizing does
        capacity = dataclasses.replace(capacity, burst=1)
    chunk = capacity.largest_step + capacity.drafts
    pools = tuple(PoolLayout(pages_at_peak(LONGEST, window, chunk, PAGE) + spare_pages, window) for window in windows)
    capacity = dataclasses.replace(capacity, pools=pools)
    if pages_per_block and windows[0] is None and len(windows) + (capacity.snapshots is not None) == 2:
        blocks = -(-LONGEST // PAGE // pages_per_block) + (pools[1].num_pages if windows[1:] else 1 + spare_pages)
        pools = PoolLayout(blocks * pages_per_block), *(PoolLayout(blocks, window) for window in windows[1:])
        capacity = dataclasses.replace(capacity, pools=pools, pages_per_block=pages_per_block)
    return Engine(TokenRunner(capacity), capacity, VOCAB)
