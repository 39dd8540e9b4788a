"""Finds the longest start of a request from which every kind of layer can resume.

A page's key is a hash of its tokens, of the images that start in it, and of the key before it, back to the request's
salt and adapter. Only tokens that the host has seen are hashed, so a draft never is. Recurrent state is too large to
keep for every page, so it is saved only at a request's marks: the last page boundary that its next turn will repeat,
and the one where it parts from an earlier prompt.
"""

import array
import hashlib
from typing import NamedTuple

from jaxserve.engine.blocks import Budget
from jaxserve.engine.pages import LruPool
from jaxserve.engine.plan import Capacity, Save
from jaxserve.engine.sequence import Sequence


class Hit(NamedTuple):
    pages: int = 0  # that every kind of layer has
    known: int = 0  # that an earlier request began with too


class PrefixCache:
    def __init__(self, capacity: Capacity, budget: Budget) -> None:
        self.snapshots = None if capacity.snapshots is None else LruPool(capacity.snapshots)
        self._enabled = capacity.caches_prefixes and capacity.snapshots != 0
        self._pools, self._states, self._page_size = budget.pools, budget.states, capacity.page_size
        self._saved_in = [pool for pool in (self.snapshots, self._states) if pool]  # A snapshot is in each of these.
        self._two_way = bool(capacity.images and capacity.images.two_way)
        self._awaited: dict[bytes, Sequence] = {}  # by the key of the last page that each prefill will share

    def find(self, sequence: Sequence) -> Hit | None:
        """None if a running request is about to compute more of it, as the first of `n` samples is."""
        if not self._enabled:
            return Hit()
        # The last token gives the next one, and a prompt token that is to be scored needs its logits too.
        usable = sequence.scored if sequence.is_scoring else len(sequence.tokens) - 1
        if sequence.sampling.pool == "mean":  # It needs every final state, and those are not cached.
            usable = 0
        keys = self._hash(sequence, usable // self._page_size)[: usable // self._page_size]
        pages = known = 0
        gaps = [0] * len(self._pools)  # in each pool, the end of the last page that it lacks
        for end, key in enumerate(keys, 1):
            gaps = [gap if key in pool.by_key else end for gap, pool in zip(gaps, self._pools, strict=True)]
            if gaps[0] and self._pools[0].layout.window is None:
                break
            known = end if gaps[0] < end else known
            in_view = (pool.first_visible(end * self._page_size) for pool in self._pools)
            has_pages = all(gap <= first for gap, first in zip(gaps, in_view, strict=True))
            if has_pages and all(key in pool.by_key for pool in self._saved_in) and self._may_resume(sequence, end):
                pages = end
        return Hit(pages, known) if self._awaited.keys().isdisjoint(keys[pages:]) else None

    def attach(self, sequence: Sequence, hit: Hit) -> int | None:
        """Gives it the pages, and returns the snapshot that its recurrent state starts from."""
        sequence.published, sequence.computed = hit.pages, hit.pages * self._page_size
        if not self._enabled:
            return None
        for pool, holding in zip(self._pools, sequence.holdings, strict=True):
            holding.first = pool.first_visible(sequence.computed)
            holding.pages.extend(map(pool.share, sequence.keys[holding.first : hit.pages]))
        stable = sequence.stable_length // self._page_size
        marks = {pages for pages in (hit.pages, hit.known, stable) if self._may_resume(sequence, pages)}
        sequence.marks = sorted(pages * self._page_size for pages in marks)
        if stable > hit.pages:
            sequence.promise = self._hash(sequence, stable)[stable - 1]
            self._awaited[sequence.promise] = sequence
        if self.snapshots is None or not hit.pages:
            return None
        key = sequence.keys[hit.pages - 1]
        for saved in self._saved_in:  # Restoring comes before any writing in a step, so it need not be held.
            saved.drop(saved.share(key))
        return self.snapshots.by_key[key]

    def next_stop(self, sequence: Sequence) -> int | None:
        """The length at which a chunk must end, for its recurrent state to be saved."""
        if self.snapshots is None:
            return None
        return next((mark for mark in sequence.marks if mark > sequence.computed), None)

    def save(self, sequences: list[Sequence]) -> list[Save]:
        """For those that this step takes to a stop. None is saved while the running requests hold every block."""
        saves = []
        for sequence in sequences if all(pool.available for pool in self._saved_in) else ():
            assert sequence.slot is not None
            key, places = sequence.keys[sequence.computed // self._page_size - 1], []
            for pool in self._saved_in:
                places.append(pool.take())
                pool.label(places[-1], key)
                pool.drop(places[-1])
            saves.append(Save(sequence.slot, places[0], places[1] if self._states else None))
        return saves

    def publish(self, sequences: list[Sequence]) -> None:
        """Offers the pages that the steps queued so far will have filled."""
        for sequence in sequences if self._enabled else ():
            if sequence.computed // self._page_size > sequence.published:
                self._publish(sequence)

    def _publish(self, sequence: Sequence) -> None:
        full = min(sequence.settled, len(sequence.tokens)) // self._page_size
        if full == sequence.published:
            return
        keys = self._hash(sequence, full)
        for pool, holding in zip(self._pools, sequence.holdings, strict=True):
            for entry in range(max(sequence.published, holding.first), full):
                pool.label(holding.pages[entry - holding.first], keys[entry])
        sequence.published = full
        if full >= sequence.stable_length // self._page_size:
            self.withdraw(sequence)

    def withdraw(self, sequence: Sequence) -> None:
        """Nobody should wait for it any longer."""
        if sequence.promise and self._awaited.get(sequence.promise) is sequence:
            del self._awaited[sequence.promise]

    def clear(self) -> None:
        for pool in (*self._pools, *self._saved_in):
            pool.forget_all()

    def _may_resume(self, sequence: Sequence, pages: int) -> bool:
        return not (self._two_way and sequence.image_across(pages * self._page_size))

    def _hash(self, sequence: Sequence, pages: int) -> list[bytes]:
        """The keys of at least that many pages."""
        keys, size = sequence.keys, self._page_size
        while len(keys) < pages:
            before = keys[-1] if keys else _root_key(sequence)
            tokens = array.array("I", sequence.tokens[len(keys) * size : (len(keys) + 1) * size])
            images = [(image.start, image.key) for image in sequence.images if image.start // size == len(keys)]
            keys.append(hashlib.sha256(before + tokens.tobytes() + (repr(images).encode() if images else b"")).digest())
        return keys


def _root_key(sequence: Sequence) -> bytes:
    return hashlib.sha256(ascii((sequence.cache_salt, sequence.adapter and sequence.adapter.id)).encode()).digest()
