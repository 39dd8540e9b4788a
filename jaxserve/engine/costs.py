"""Estimates how long a decode step takes, from what it reads and computes. Only ratios of these times are used."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class StepCosts:
    """Times are in seconds, on one device."""

    overhead: float  # launches and the host
    weights: float  # to read those that every token uses
    token: float  # one token's arithmetic
    experts: float = 0  # to read all of them
    chosen: float = 0  # the share of those that one token uses
    state: float = 0  # to read and write a request's recurrent state
    keys: tuple[tuple[int | None, float], ...] = ()  # for each kind of cache: its window, and the time to read a token
    shares_caches: bool = True  # whether a request's tokens read its caches in the time of one
    draft: float = 0  # one pass of the draft model, as a share of a step without drafts; 0 if proposing is free

    def seconds(self, rows: int, drafts: int, context: float) -> float:
        """For requests of that mean length, each with that many drafts. It leaves out proposing."""
        tokens = rows * (1 + drafts)
        reading = self.weights + self.experts * (1 - (1 - self.chosen) ** tokens)
        products = math.hypot(reading, tokens * self.token)  # The two overlap, but not wholly.
        caches = self.state + sum(min(context, window or context) * key for window, key in self.keys)
        return self.overhead + products + caches * (rows if self.shares_caches else tokens)
