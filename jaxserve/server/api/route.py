"""What a row in the table of routes is."""

import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from starlette.requests import Request
from starlette.responses import Response

from jaxserve.server import errors
from jaxserve.server.api.body import Body
from jaxserve.server.service import Service


@dataclasses.dataclass(frozen=True)
class Route:
    """The first line of the handler's docstring is the route's summary in /openapi.json."""

    method: Literal["GET", "POST", "DELETE"]
    path: str
    handler: Callable[[Service, Request, Any], Response]  # It gets an instance of `body`, or else the body's bytes.
    body: type[Body] | None = None
    error_body: Callable[[Exception], dict[str, Any]] = errors.error_body  # The status is `errors.status_of`.

    def handle(self, service: Service, request: Request, raw: bytes) -> Response:
        """On a thread, so that tokenising a long prompt does not hold up the streams."""
        if self.body is None:
            return self.handler(service, request, raw)
        body = self.body.parse(raw)
        with body.naming_own_fields():
            return self.handler(service, request, body)


@dataclasses.dataclass(frozen=True)
class Probe:
    """A route that needs no key and takes no body."""

    method: Literal["GET", "POST"]
    path: str
    handler: Callable[[Service], Awaitable[Response]]
