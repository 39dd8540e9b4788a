"""What stands in front of every route in the table: the key, the bounds, the drain and the shape of errors."""

import functools
import hashlib
import hmac
import os

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from jaxserve.server import limits
from jaxserve.server.api.route import Route
from jaxserve.server.errors import UnavailableError, error_response
from jaxserve.server.service import Service
from jaxserve.server.streaming import with_send_timeout
from jaxserve.server.uploads import LARGE_BODY_BYTES, Uploads


class Guard:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._key_digests = [hashlib.sha256(os.fsencode(key)).digest() for key in service.config.api_keys]
        self._uploads = Uploads()

    async def serve(self, route: Route, scope: Scope, receive: Receive, send: Send) -> None:
        request, has_begun = Request(scope, receive), False

        async def watched_send(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            tenant = self._tenant(request)
            if refusal := self._service.refusal:
                raise UnavailableError(refusal)
            limits.check_count(
                len(request.headers["x-request-id"]), limits.LABEL_CHARACTERS, "X-Request-Id", "characters"
            )
            with self._service.serving(tenant):
                async with self._uploads.body_of(request) as body:
                    response = await self._handle(route, request, body)
                    await response(scope, receive, with_send_timeout(watched_send))
        except Exception as error:
            if not has_begun:
                await error_response(error, route.error_body)(scope, receive, send)
            elif not isinstance(error, ClientDisconnect):  # Then uvicorn closes the connection, in mid-reply.
                raise

    async def _handle(self, route: Route, request: Request, body: bytearray) -> Response:
        raw = bytes(body)
        body.clear()
        handler = functools.partial(route.handle, self._service, request, raw)
        return await self._service.handlers.run(handler, is_large=len(raw) > LARGE_BODY_BYTES)

    def _tenant(self, request: Request) -> tuple[bool, ...]:
        """Which of the keys it has. Digests are compared, and all of them, so that the time tells nothing of a key."""
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        offered = [request.headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
        digests = [hashlib.sha256(given.encode("latin-1")).digest() for given in offered]
        has = tuple(sum(hmac.compare_digest(digest, known) for digest in digests) > 0 for known in self._key_digests)
        if has and not any(has):
            raise HTTPException(401, "The API key is missing or wrong.", {"www-authenticate": "Bearer"})
        return has
