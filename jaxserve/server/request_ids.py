"""Gives every request an id, unless it brings one, and puts that on its response."""

import uuid

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADER = b"x-request-id"


class RequestIds:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The HTTP parser has refused control characters, so a client's own id is safe to send back.
        header = _HEADER, dict(scope["headers"]).get(_HEADER) or uuid.uuid4().hex.encode()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), header]
            await send(message)

        await self._app({**scope, "headers": [header, *scope["headers"]]}, receive, send_with_id)
