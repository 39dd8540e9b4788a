"""Who holds which page of a pool."""

import collections
import dataclasses

from jaxserve.engine.plan import PoolLayout


def pages_at_peak(length: int, window: int | None, chunk: int, page_size: int) -> int:
    """The most pages that a request holds at once on its way to `length` tokens, `chunk` at a time."""
    whole = -(-length // page_size)
    if window is None:
        return whole
    return min(whole, -(-(window - 1 + chunk) // page_size) + 1)  # The span may straddle a page at each end.


@dataclasses.dataclass(slots=True)
class Holding:
    """One request's pages in one pool: the entries of its page table from `first` on."""

    first: int = 0
    pages: collections.deque[int] = dataclasses.field(default_factory=collections.deque)


class PagePool:
    """A page may be freed while a step that reads it is in flight: its next owner's steps are queued later."""

    def __init__(self, layout: PoolLayout, page_size: int) -> None:
        self.layout = layout
        self._page_size = page_size
        self.free = list(reversed(range(layout.num_pages)))

    @property
    def usage(self) -> float:
        return 1 - len(self.free) / self.layout.num_pages

    def lacks(self, holding: Holding, length: int) -> int:
        """How many more pages `holding` needs to reach `length` tokens."""
        return -(-length // self._page_size) - holding.first - len(holding.pages)

    def extend(self, holding: Holding) -> tuple[int, int]:
        """Adds one page; returns its index in the page table, and the page."""
        holding.pages.append(self.free.pop())
        return holding.first + len(holding.pages) - 1, holding.pages[-1]

    def slide(self, holding: Holding, position: int) -> None:
        """Frees the pages that no query from `position` on can see."""
        if self.layout.window is not None:
            while holding.first < (position - self.layout.window + 1) // self._page_size:
                self.free.append(holding.pages.popleft())
                holding.first += 1

    def release(self, holding: Holding) -> None:
        self.free.extend(holding.pages)
        holding.pages.clear()
        holding.first = 0
