"""Responses whose work stops when the client goes away, whether they stream or not."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from jaxserve.server import limits
from jaxserve.server.errors import error_body, note_error

Json = dict[str, Any]
Batches = AsyncGenerator[Iterable[Json], None]
_SLICE_BYTES = 1 << 16
# JSON may hold these as they are, but httpx's `iter_lines` and `str.splitlines` would cut an event at them.
_LINE_BREAKS = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]


class WholeResponse(Response):
    """It goes out in slices, so that a request counts against the server's bounds until its reply has been read."""

    def __init__(self, make_body: Callable[[], Awaitable[Json]]) -> None:
        self._make_body = make_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (body := await while_connected(self._make_body(), receive)) is not None:
            content = msgspec.json.encode(body)
            headers = Response(content, media_type="application/json").raw_headers
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            for end in range(_SLICE_BYTES, len(content) + _SLICE_BYTES, _SLICE_BYTES):
                piece = content[end - _SLICE_BYTES : end]
                await send({"type": "http.response.body", "body": piece, "more_body": end < len(content)})


class EventStream(Response):
    """Each batch goes out in one write."""

    ending = b"data: [DONE]\n\n"

    def __init__(self, batches: Batches, on_error: Callable[[Exception], Iterable[Json]] | None = None) -> None:
        self._batches, self._on_error = batches, on_error or (lambda error: [error_body(error)])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._writes()) as writes:
            response = StreamingResponse(writes, media_type="text/event-stream", headers={"cache-control": "no-cache"})
            await while_connected(response.stream_response(send), receive)

    @staticmethod
    def frame(event: Json) -> bytes:
        line = msgspec.json.encode(event)
        if not line.isascii():
            for raw, escaped in _LINE_BREAKS:
                line = line.replace(raw, escaped)
        return b"data: %b\n\n" % line

    async def _writes(self) -> AsyncGenerator[bytes, None]:
        unsent: list[bytes] = []
        try:
            async with contextlib.aclosing(self._batches):
                async for events in self._batches:
                    unsent += map(self.frame, events)  # What precedes an error in a batch stays in the list.
                    if unsent:
                        yield b"".join(unsent)
                        unsent.clear()
        except Exception as error:  # The status line has gone, so the error becomes the last event.
            note_error(error)
            unsent += map(self.frame, self._on_error(error))
        yield b"".join(unsent) + self.ending


def with_send_timeout(send: Send) -> Send:
    """A client that takes nothing for minutes counts as gone."""

    async def send_in_time(message: Message) -> None:
        try:
            async with asyncio.timeout(limits.UNREAD_SECONDS):
                await send(message)
        except TimeoutError:
            raise ClientDisconnect from None

    return send_in_time


async def while_connected(work: Awaitable[Any], receive: Receive) -> Any:
    """The result of `work`, or None if the client left first. The request's body has been read already."""

    async def disconnection() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, listening = asyncio.ensure_future(work), asyncio.ensure_future(disconnection())
    try:
        await asyncio.wait([working, listening], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        listening.cancel()
        await asyncio.wait([working, listening])
    return None if working.cancelled() else working.result()
