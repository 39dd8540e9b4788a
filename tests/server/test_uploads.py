import asyncio

import pytest
from starlette.exceptions import HTTPException
from starlette.requests import Request

from jaxserve.server import limits
from jaxserve.server.errors import UnavailableError
from jaxserve.server.uploads import LARGE_BODY_BYTES, Uploads


def request_of(*chunks, ends=True):
    messages = asyncio.Queue()
    for at, chunk in enumerate(chunks, 1):
        messages.put_nowait({"type": "http.request", "body": chunk, "more_body": at < len(chunks) or not ends})
    return Request({"type": "http", "headers": []}, messages.get)


def test_large_bodies_share_a_budget_that_small_ones_ignore(monkeypatch):
    monkeypatch.setattr(limits, "HELD_BODY_BYTES", 3 * LARGE_BODY_BYTES)
    uploads, large = Uploads(), [b"a" * LARGE_BODY_BYTES, b"", b"b" * LARGE_BODY_BYTES]

    async def read(*chunks):
        async with uploads.body_of(request_of(*chunks)) as body:
            return body

    async def scenario():
        async with uploads.body_of(request_of(*large)) as held:
            held.clear()  # It has been parsed, and its request is in the queue.
            with pytest.raises(UnavailableError, match="bodies of unfinished requests"):
                await read(*large)
            assert await read(b"{}") == b"{}"
        assert await read(*large) == b"".join(large)

    asyncio.run(scenario())


def test_an_upload_that_stalls_is_ended(monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_SILENCE_SECONDS", 0.01)
    with pytest.raises(HTTPException, match="408"):
        asyncio.run(Uploads().body_of(request_of(b"{", ends=False)).__aenter__())
