"""Spends each step's token budget: running requests first, in order of rank, then the queue.

There are no phases. A request has some tokens computed and some not, so a decode is a chunk of one token, a prefix hit
is a later start, and drafts are a longer chunk.
"""

import bisect
import operator
import time

from jaxserve.engine.adapters import AdapterSlots
from jaxserve.engine.blocks import Budget
from jaxserve.engine.drafting import DraftPolicy
from jaxserve.engine.forecast import Forecast
from jaxserve.engine.images import ImageCache
from jaxserve.engine.pages import PagePool, pages_at_peak
from jaxserve.engine.plan import ON_DEVICE, Admission, Capacity
from jaxserve.engine.prefix import Hit, PrefixCache
from jaxserve.engine.sequence import Sequence
from jaxserve.engine.step import Step

_rank = operator.attrgetter("rank")
_LEAST_PADDING_TO_CUT = 64  # tokens


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.budget = Budget(capacity)
        self.pools = self.budget.pools
        self.prefixes = PrefixCache(capacity, self.budget)
        self.forecast = Forecast(capacity, self.budget)
        self.drafting = DraftPolicy(capacity)
        self.images = ImageCache(capacity.images) if capacity.images else None
        self.adapters = AdapterSlots(capacity.adapter_slots)
        self.free_slots = list(reversed(range(capacity.max_num_seqs)))
        self.running: list[Sequence] = []  # Both are in order of rank.
        self.waiting: list[Sequence] = []
        self.paused: set[Sequence] = set()  # They hold no slot or page, and resume as after a preemption.
        self._pausing: set[Sequence] = set()
        self.preemptions = self.prefix_queries = self.prefix_hits = 0

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=_rank)
        self.adapters.arrive(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._pausing.discard(sequence)
        self.adapters.leave(sequence)
        if sequence.finished:
            self.forecast.learn(sequence)
        if sequence in self.paused:
            self.paused.remove(sequence)
        elif sequence.slot is None:
            del self.waiting[bisect.bisect_left(self.waiting, sequence.rank, key=_rank)]
        else:
            self._evict(sequence)

    def pause(self, sequence: Sequence) -> None:
        """With the next step, which also brings the token in flight that it must see before it starts again."""
        self._pausing.add(sequence)

    def resume(self, sequence: Sequence) -> None:
        self._pausing.discard(sequence)
        if sequence in self.paused:
            self.paused.remove(sequence)
            self.add(sequence)

    def forget_cached(self) -> None:
        """With no request left, for when the device's caches are lost or were computed by other weights."""
        self.prefixes.clear()
        self.images = ImageCache(self.capacity.images) if self.capacity.images else None

    def schedule(self) -> Step | None:
        while self._pausing:
            self.remove(sequence := self._pausing.pop())
            self.paused.add(sequence)
        step, preemptions = Step(self.capacity.max_num_batched_tokens), self.preemptions
        if self.images:
            self.images.begin_step()
        self.adapters.begin_step()
        self.forecast.begin_step()
        self._continue_running(step)
        # A request preempted just now may have a token in flight, which it must see before it starts again.
        if self.preemptions == preemptions:
            self._admit_waiting(step)
        self._cut_to_rung(step)
        return step.finish(self.prefixes.save(step.at_stops)) if step.rows else None

    def _continue_running(self, step: Step) -> None:
        self.prefixes.publish(self.running)
        decoding = [sequence for sequence in self.running if sequence.decoding]
        streams = len(decoding)
        # Drafts leave half of what is spare to prompts, and a prompt leaves each stream after it its share.
        has_prompts = streams < len(self.running) or bool(self.waiting and self.free_slots)
        share = 1 + min(self.capacity.drafts, max(step.budget - streams, 0) // (1 + has_prompts) // max(streams, 1))
        if not self.drafting.pays(decoding, share - 1):
            share, step.proposes = 1, False
        burst = self.capacity.burst if len(self.running) == 1 and not self.waiting else 1
        for sequence in self.running:  # Preemption shortens the list from its end.
            if sequence.decoding:
                streams -= 1
                # An n-gram is seldom found right after none was, and a place for drafts costs as much empty as full.
                count = min(sequence.unplanned, 1 if sequence.drafts == [] else share, step.budget)
                bursts = burst > 1 and count * burst <= sequence.unplanned and not sequence.is_constrained
                repeats = burst if bursts else 1
                has_room = sequence.computed + count * repeats <= sequence.paged  # Most steps turn no page.
                if count > 0 and (has_room or self._make_room(sequence, count * repeats, step)):
                    self._describe_images(sequence, count, step)
                    step.add_stream(sequence, count, repeats)
            else:
                count = min(self._next_chunk(sequence), max(step.budget - streams * share, 1), step.budget)
                count = self._fit_images(sequence, sequence.computed, count, step, reserved=streams * share)
                if count > 0 and self._make_room(sequence, count, step):
                    self._add_chunk(sequence, count, ON_DEVICE, step)

    def _admit_waiting(self, step: Step) -> None:
        at = 0  # Those passed over have first claim on the slots, which also keeps a long queue from being searched.
        while at < min(len(self.waiting), len(self.free_slots)) and step.budget:
            sequence = self.waiting[at]
            if sequence.pages_wanted and self.running and not self._has_room(sequence):
                break  # It lacked room before, and searching a long prompt takes milliseconds.
            if not self.adapters.has_room(sequence) or (hit := self.prefixes.find(sequence)) is None:
                at += 1
                continue
            self._want(sequence, hit)
            if not self._has_room(sequence):
                if self.running:
                    break
                self._want(sequence, hit := Hit())  # Its cached pages lie in so many blocks that too few are left.
            start = hit.pages * self.capacity.page_size
            if not (count := self._fit_images(sequence, start, min(len(sequence.tokens) - start, step.budget), step)):
                break
            self._admit(self.waiting.pop(at), hit, step)
            count = min(self._next_chunk(sequence), count)
            self._give_pages(sequence, count, step)
            self._add_chunk(sequence, count, start, step)
            self.forecast.add(sequence)

    def _cut_to_rung(self, step: Step) -> None:
        """Where the padding would cost more than the wait for another step."""
        rungs = self.capacity.rungs
        if 0 < (above := bisect.bisect_left(rungs, step.size)) < len(rungs):
            padding = rungs[above] - step.size
            if padding >= max(_LEAST_PADDING_TO_CUT, rungs[above] // 8):
                step.cut_to(rungs[above - 1])

    def _next_chunk(self, sequence: Sequence) -> int:
        return (self.prefixes.next_stop(sequence) or len(sequence.tokens)) - sequence.computed

    def _fit_images(self, sequence: Sequence, start: int, count: int, step: Step, reserved: int = 0) -> int:
        """The chunk of about `count` tokens that its images allow. `reserved` is for the streams after it."""
        if not (sequence.images and count):
            return count
        assert self.images is not None
        assert self.capacity.images is not None
        end = start + count
        if self.capacity.images.two_way and (image := sequence.image_across(end)):
            fits = step.size + image.tokens + reserved <= self.capacity.largest_step
            end = image.end if image.start == start and fits else image.start
        end = self.images.reach(sequence, start, end)
        if end > start + count:
            step.budget = max(step.budget, end - start + reserved)
        return end - start

    def _reach(self, length: int) -> int:
        """How far a request needs pages when `length` tokens are computed."""
        return min(length + self.capacity.lookahead, self.capacity.max_model_len)

    def _make_room(self, sequence: Sequence, count: int, step: Step) -> bool:
        """Gives pages for `count` more tokens, preempting the last requests. False if that took `sequence` itself."""
        reach = self._reach(sequence.computed + count)
        wanted = []
        for pool, holding in zip(self.pools, sequence.holdings, strict=True):
            pool.slide(holding, sequence.settled, sequence.marks)
            wanted.append(max(pool.lacks(holding, reach), 0))
        while not self.budget.fits(wanted):
            victim = self.running[-1]
            self._evict(victim)
            self.add(victim)
            self.preemptions += 1
            victim.preemptions += 1
            if victim is sequence:
                return False
        self._give_pages(sequence, count, step)
        if sequence.decoding:  # A chunk leaves `paged` alone, so that the window slides in the step after it.
            sequence.paged = reach + -reach % self.capacity.page_size - self.capacity.lookahead
        return True

    def _give_pages(self, sequence: Sequence, count: int, step: Step) -> None:
        assert sequence.slot is not None
        reach = self._reach(sequence.computed + count)
        for number in reversed(range(len(self.pools))):  # Whole blocks first: full attention can make do with gaps.
            pool, holding = self.pools[number], sequence.holdings[number]
            for _ in range(pool.lacks(holding, reach)):
                step.new_pages.append((number, sequence.slot, *pool.extend(holding)))

    def _has_room(self, sequence: Sequence) -> bool:
        return self.budget.fits(sequence.pages_wanted) and self.forecast.admits(sequence, self.running)

    def _want(self, sequence: Sequence, hit: Hit) -> None:
        pages = [self._pages_to_finish_prefill(sequence, hit, pool) for pool in self.pools]
        sequence.pages_wanted = self.budget.to_start(pages, sequence.keys[: hit.pages])
        sequence.borrowed = -(-self._reach(len(sequence.tokens)) // self.capacity.page_size) - pages[0]

    def _pages_to_finish_prefill(self, sequence: Sequence, hit: Hit, pool: PagePool) -> int:
        """Starting a prompt that has no room to end would only get it preempted, over and over."""
        chunk, page_size = self.capacity.largest_step + self.capacity.lookahead, self.capacity.page_size
        reach = self._reach(len(sequence.tokens))
        shared = sequence.keys[pool.first_visible(hit.pages * page_size) : hit.pages]
        idle = sum(pool.holders[pool.by_key[key]] == 0 for key in shared)
        peak = pages_at_peak(reach, pool.layout.window, chunk, page_size)
        return min(-(-reach // page_size) - hit.pages + idle, peak)

    def _admit(self, sequence: Sequence, hit: Hit, step: Step) -> None:
        bisect.insort(self.running, sequence, key=_rank)
        sequence.slot, sequence.pages_wanted = self.free_slots.pop(), []
        snapshot = self.prefixes.attach(sequence, hit)
        sequence.block = self.budget.states.take() if self.budget.states else None
        if sequence.first_admission is None:
            sequence.first_admission = sequence.computed, time.monotonic() - sequence.arrived
            self.prefix_queries += sequence.prompt_length * self.capacity.caches_prefixes
            self.prefix_hits += sequence.computed
        prompt, output = sequence.tokens[: sequence.prompt_length], sequence.tokens[sequence.prompt_length :]
        pages = [(holding.first, list(holding.pages)) for holding in sequence.holdings] if hit.pages else []
        adapter_slot = self.adapters.hold(sequence, step.adapter_loads)
        slot, sampling, seed, block = sequence.slot, sequence.sampling, sequence.seed, sequence.block
        step.admissions.append(Admission(slot, sampling, seed, prompt, output, pages, snapshot, adapter_slot, block))

    def _evict(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.running.remove(sequence)
        self.free_slots.append(sequence.slot)
        self.prefixes.withdraw(sequence)
        self.adapters.release(sequence)
        if self.images:
            self.images.release(sequence)
        for pool, holding in zip(self.pools, sequence.holdings, strict=True):
            pool.release(holding)
        if self.budget.states and sequence.block is not None:
            self.budget.states.drop(sequence.block)
        sequence.slot, sequence.block, sequence.decoding, sequence.paged = None, None, False, 0

    def _add_chunk(self, sequence: Sequence, count: int, start: int, step: Step) -> None:
        if sequence.computed + count == self.prefixes.next_stop(sequence):
            step.at_stops.append(sequence)
        self._describe_images(sequence, count, step)
        step.add_chunk(sequence, count, start)

    def _describe_images(self, sequence: Sequence, count: int, step: Step) -> None:
        if sequence.images and self.images:
            described = self.images.describe(sequence, sequence.computed, sequence.computed + count, step.encodings)
            step.image_tokens.append((step.size, described))
