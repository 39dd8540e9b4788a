"""How grammars and thinking budgets steer the engine, which knows nothing of text."""

from typing import NamedTuple, Protocol

import numpy as np


class Constraint(NamedTuple):
    """On one token."""

    allowed: np.ndarray | None = None  # uint8, a bit for each token, lowest first; logprobs are renormalised over it
    banned: tuple[int, ...] = ()
    forced: int | None = None
    must_end: bool = False  # Only end tokens are allowed, so `min_tokens` gives way.
    error: str | None = None

    def allows(self, token: int) -> bool:
        if self.forced is not None or self.error:
            return token == self.forced
        return token not in self.banned and (self.allowed is None or bool(self.allowed[token >> 3] >> (token & 7) & 1))


class Guide(Protocol):
    def constraint(self) -> Constraint:
        """For the next token. It is called while the device runs that token's forward pass."""

    def advance(self, token: int) -> None: ...

    def fork(self) -> "Guide":
        """An independent copy, to look ahead along drafts. It may be used until the next is made."""
