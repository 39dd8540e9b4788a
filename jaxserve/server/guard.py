"""What stands in front of every route in the table."""

import hmac
from collections.abc import Sequence

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from jaxserve.server.errors import error_response
from jaxserve.server.routes import Route
from jaxserve.server.service import Service


class Guarded:
    def __init__(self, route: Route, service: Service, api_keys: Sequence[str]) -> None:
        self._route, self._service, self._api_keys = route, service, api_keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, has_begun = Request(scope, receive), False

        async def watched_send(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            _check_key(request, self._api_keys)
            response = await run_in_threadpool(self._route.handler, self._service, request, await request.body())
            await response(scope, receive, watched_send)
        except Exception as error:
            if has_begun:
                raise
            await error_response(error, self._route.error_body)(scope, receive, send)


def _check_key(request: Request, api_keys: Sequence[str]) -> None:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    offered = [request.headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
    matches = [
        hmac.compare_digest(given.encode("latin-1"), key.encode()) for given in offered for key in api_keys if given
    ]
    if api_keys and not any(matches):
        raise HTTPException(401, "The API key is missing or wrong.")
