"""Errors whose message is meant for the user. Anything else that is raised is a bug."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any


class JaxserveError(Exception):
    """The base of jaxserve's own errors."""


class StartupError(JaxserveError, ValueError):
    """The options, the checkpoint or the machine do not allow the engine to start."""


class RequestError(JaxserveError, ValueError):
    """A request is invalid. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class GenerationError(JaxserveError, RuntimeError):
    """A valid request failed while it ran. Offline, `outputs` keeps the results of the whole call."""

    def __init__(self, message: str, outputs: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.outputs = list(outputs)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to the message about a misspelt name, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.75)
    return f" Did you mean {close[0]}?" if close else ""
