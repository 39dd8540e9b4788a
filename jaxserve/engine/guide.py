"""How grammars and thinking budgets steer the engine, which knows nothing of text."""

import logging
import traceback
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

logger = logging.getLogger(__name__)
T = TypeVar("T")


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


class GuardedGuide:
    """A guide runs a client's grammar inside the step loop. If it fails, its request does, and the engine goes on."""

    def __init__(self, guide: Guide) -> None:
        self._guide, self._error = guide, ""

    def constraint(self) -> Constraint:
        return self._attempt(self._guide.constraint) or Constraint(error=self._error)

    def advance(self, token: int) -> None:
        self._attempt(self._guide.advance, token)

    def fork(self) -> Guide:
        forked = self._attempt(self._guide.fork)
        return GuardedGuide(forked) if forked else self

    def _attempt(self, method: Callable[..., T], *arguments: int) -> T | None:
        try:
            return None if self._error else method(*arguments)
        except Exception as error:  # Its message may quote the reply, so it is not logged.
            self._error = f"The grammar could not be followed, for a fault in jaxserve ({type(error).__name__})."
            logger.error("%s Traceback:\n%s", self._error, "".join(traceback.format_tb(error.__traceback__)))
            return None
