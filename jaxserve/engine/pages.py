"""Who holds which page of a pool, and which pages are kept for their contents."""

import collections
import dataclasses
from collections.abc import Callable, Iterable

from jaxserve.engine.plan import Capacity, PoolLayout


def pages_at_peak(length: int, window: int | None, chunk: int, page_size: int) -> int:
    """The most pages that a request holds at once on its way to `length` tokens, `chunk` at a time."""
    whole = -(-length // page_size)
    if window is None:
        return whole
    return min(whole, -(-(window - 1 + chunk) // page_size) + 1)  # The span may straddle a page at each end.


def pages_while_decoding(capacity: Capacity, window: int | None) -> int:
    """The most that a request of the full length holds once its prompt is done, with two steps' drafts in flight."""
    return pages_at_peak(capacity.max_model_len, window, 1 + 2 * capacity.drafts, capacity.page_size)


class LruPool:
    """Numbered places with any count of holders. One that has a key is kept after its last holder, until it is needed.

    A place may be given out while a step that reads it is in flight: its next holder's steps are queued later.
    """

    def __init__(self, size: int) -> None:
        self.holders = [0] * size
        self.empty = list(reversed(range(size)))
        self.idle: collections.OrderedDict[int, None] = collections.OrderedDict()  # the first is the next to go
        self.by_key: dict[bytes, int] = {}
        self.on_forget: Callable[[int], None] | None = None  # given each place that loses its key
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self.empty) + len(self.idle)

    def take(self) -> int:
        if not self.empty:
            self._forget(next(iter(self.idle)))
        place = self.empty.pop()
        self.holders[place] = 1
        return place

    def share(self, key: bytes) -> int:
        place = self.by_key[key]
        self.holders[place] += 1
        self.idle.pop(place, None)
        return place

    def drop(self, place: int, *, valued: bool = True) -> None:
        self.holders[place] -= 1
        if self.holders[place]:
            return
        if place in self._keys:
            self.idle[place] = None
            self.idle.move_to_end(place, last=valued)
        else:
            self.empty.append(place)

    def label(self, place: int, key: bytes) -> None:
        """Of two places with the same contents the newer is kept, since it stays at least as long as its holder."""
        self.forget(key)
        self.by_key[key], self._keys[place] = place, key

    def forget(self, key: bytes) -> None:
        if key in self.by_key:
            self._forget(self.by_key[key])

    def forget_all(self) -> None:
        for place in list(self._keys):
            self._forget(place)

    def _forget(self, place: int) -> None:
        del self.by_key[self._keys.pop(place)]
        if place in self.idle:
            del self.idle[place]
            self.empty.append(place)
        if self.on_forget:
            self.on_forget(place)


@dataclasses.dataclass(slots=True)
class RequestPages:
    """One request's pages in one pool: the entries of its page table from `first` on."""

    first: int = 0
    pages: collections.deque[int] = dataclasses.field(default_factory=collections.deque)


class PagePool(LruPool):
    def __init__(self, layout: PoolLayout, page_size: int) -> None:
        super().__init__(layout.num_pages)
        self.layout = layout
        self._page_size = page_size

    @property
    def usage(self) -> float:
        return 1 - self.available / self.layout.num_pages

    def first_visible(self, position: int) -> int:
        """The first entry of a page table that a query at `position` can see."""
        return max(position - self.layout.window + 1, 0) // self._page_size if self.layout.window else 0

    def lacks(self, holding: RequestPages, length: int) -> int:
        """How many more pages `holding` needs to reach `length` tokens."""
        return -(-length // self._page_size) - holding.first - len(holding.pages)

    def take_for(self, holding: RequestPages) -> int:
        return self.take()

    def extend(self, holding: RequestPages) -> tuple[int, int]:
        """Adds one page; returns its index in the page table, and the page."""
        holding.pages.append(self.take_for(holding))
        return holding.first + len(holding.pages) - 1, holding.pages[-1]

    def slide(self, holding: RequestPages, position: int, marks: Iterable[int]) -> None:
        """Drops the pages that no query from `position` on can see. Those that a query at a mark sees are valued."""
        while holding.first < self.first_visible(position):
            valued = any(self.first_visible(mark) <= holding.first < mark // self._page_size for mark in marks)
            self.drop(holding.pages.popleft(), valued=valued)
            holding.first += 1

    def release(self, holding: RequestPages) -> None:
        while holding.pages:
            self.drop(holding.pages.pop())  # The last page goes first: it is of no use without the others.
        holding.first = 0
