"""Whose one HTTP request is, and what became of it, for its line in the log and its span. It holds none of its text."""

import contextvars
import dataclasses
import time
from collections.abc import Container


@dataclasses.dataclass(slots=True)
class RequestContext:
    request_id: str = ""
    arrived: float = dataclasses.field(default_factory=time.monotonic)
    route: str | None = None  # its path in the table of routes
    fields: Container[str] = ()  # the names that the route's body has
    is_probe: bool = False
    tenant: tuple[bool, ...] = ()  # which of the server's keys it came with
    admitted: list[int] = dataclasses.field(default_factory=list)  # its places in the backlog
    status: int | None = None
    reason: str | None = None  # why it was refused, or failed
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    finish_reasons: set[str] = dataclasses.field(default_factory=set)
    replicas: set[int] = dataclasses.field(default_factory=set)  # that ran it, if there are several
    sampling: dict[str, float] = dataclasses.field(default_factory=dict)
    queued_seconds: float = 0.0  # this and the next two: of the reply that began first
    prefill_seconds: float = 0.0
    first_token_seconds: float | None = None  # from its arrival


current = contextvars.ContextVar[RequestContext]("request")


def request_context() -> RequestContext:
    """A route's thread and its response's tasks all see the same one. Outside an HTTP request, nobody reads it."""
    return current.get(None) or RequestContext()
