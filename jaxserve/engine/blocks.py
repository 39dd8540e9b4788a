"""One budget for two kinds of cache.

Memory is a pool of blocks. A block is a sliding-window page, a recurrent state, or a run of full-attention pages, and
goes to whichever kind needs it next. Nothing is ever moved, so a block with one page in use is lost to the other kind:
each request fills blocks of its own while there are many, and the gaps in other requests' blocks when there are few.
"""

from collections.abc import Sequence

from jaxserve.engine.pages import LruPool, PagePool, RequestPages
from jaxserve.engine.plan import Capacity, PoolLayout

_NO_GAP, _HAS_EMPTY, _HAS_IDLE = range(3)
_BLOCKS_PER_GAP = 4  # Gaps are filled first once they add up to this fraction of the free blocks.


class CarvedPool(PagePool):
    """Pages cut from blocks. It holds a block while any page of it is held, and then leaves it to be evicted whole."""

    def __init__(self, layout: PoolLayout, page_size: int, blocks: LruPool) -> None:
        super().__init__(layout, page_size)
        self.blocks, self.per_block, self.empty = blocks, layout.num_pages // len(blocks.holders), []
        self.gaps = 0  # pages that nobody holds, in blocks that are held
        self._held = [0] * len(blocks.holders)
        self._empty: dict[int, list[int]] = {}  # by block, for each of its own
        self._gap_kinds = bytearray(len(blocks.holders))
        blocks.on_forget = self._evict

    @property
    def available(self) -> int:
        return self.gaps + self.blocks.available * self.per_block

    def blocks_to_share(self, pages: Sequence[int]) -> int:
        """How many more blocks it would hold with these pages."""
        return sum(not self._held[block] for block in {page // self.per_block for page in pages})

    def take_for(self, holding: RequestPages) -> int:
        block = holding.pages[-1] // self.per_block if holding.pages else None
        if block is None or not self._empty[block]:
            block = self._next_block()
        page = self._empty[block].pop()
        self.holders[page] = 1
        self._count(block, 1)
        return page

    def share(self, key: bytes) -> int:
        page = self.by_key[key]
        self.holders[page] += 1
        if self.holders[page] == 1:
            if not self._held[block := page // self.per_block]:
                self.blocks.share(_key(block))
            self._count(block, 1)
        return page

    def drop(self, place: int, *, valued: bool = True) -> None:
        self.holders[place] -= 1
        if self.holders[place]:
            return
        block = place // self.per_block
        if place not in self._keys:
            self._empty[block].append(place)
        self._count(block, -1)
        if not self._held[block]:
            is_cached = len(self._empty[block]) < self.per_block
            if not is_cached:
                self.blocks.forget(_key(block))
                self._empty.pop(block, None)
            elif _key(block) not in self.blocks.by_key:
                self.blocks.label(block, _key(block))
            self.blocks.drop(block)

    def _next_block(self) -> int:
        if self.gaps * _BLOCKS_PER_GAP <= self.blocks.available * self.per_block:
            block = self.blocks.take()
            self._empty[block] = list(reversed(self._pages(block)))
        elif (block := self._gap_kinds.find(_HAS_EMPTY)) < 0:  # Always the first, so that the last ones drain.
            self._forget_idle(block := self._gap_kinds.find(_HAS_IDLE))
        return block

    def _count(self, block: int, change: int) -> None:
        before = self._held[block]
        held = self._held[block] = before + change
        self.gaps += (bool(held) - bool(before)) * self.per_block - change
        has_gap = 0 < held < self.per_block
        self._gap_kinds[block] = _NO_GAP if not has_gap else _HAS_EMPTY if self._empty[block] else _HAS_IDLE

    def _evict(self, block: int) -> None:
        if block in self._empty and not self._held[block]:
            self._forget_idle(block)
            del self._empty[block]

    def _forget_idle(self, block: int) -> None:
        for page in reversed(self._pages(block)):
            if page in self._keys and not self.holders[page]:
                self._forget(page)

    def _forget(self, place: int) -> None:
        del self.by_key[self._keys.pop(place)]
        if not self.holders[place]:
            self._empty[place // self.per_block].append(place)
            self._count(place // self.per_block, 0)

    def _pages(self, block: int) -> range:
        return range(block * self.per_block, (block + 1) * self.per_block)


def _key(block: int) -> bytes:
    return b"block %d" % block


class Budget:
    """All the pools. What a request wants of them is a count for each, with that of `states` last."""

    def __init__(self, capacity: Capacity) -> None:
        full, *others = capacity.pools
        self.pools = [PagePool(layout, capacity.page_size) for layout in others]
        self.states: LruPool | None = None  # where a request's recurrent state takes a block, as a snapshot does
        self._carved: CarvedPool | None = None
        if capacity.pages_per_block:
            self.states = None if others else LruPool(capacity.blocks)
            self._carved = CarvedPool(full, capacity.page_size, self.states or self.pools[0])
        self.pools.insert(0, self._carved or PagePool(full, capacity.page_size))

    @property
    def usage(self) -> float:
        return self._carved.usage if self._carved else max(pool.usage for pool in self.pools)

    def fits(self, wanted: list[int]) -> bool:
        """A negative count is given back."""
        if carved := self._carved:
            blocks = max(-((carved.gaps - wanted[0]) // carved.per_block), 0)
            return blocks + sum(wanted[1:]) <= carved.blocks.available
        return all(count <= pool.available for count, pool in zip(wanted, self.pools, strict=True))

    def to_start(self, pages: list[int], shared: Sequence[bytes]) -> list[int]:
        """What a new request wants, for so many `pages` of each pool. Full attention's pages `shared` are cached."""
        wanted = pages + [1] * bool(self.states)
        if carved := self._carved:
            blocks = carved.blocks_to_share([carved.by_key[key] for key in shared])
            wanted[0] -= blocks * carved.per_block
            wanted[1] += blocks
        return wanted
