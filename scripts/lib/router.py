"""The router of `scripts/serve-replicas`. It parses no body, so it can change none, and it has no routes."""

import collections
import hashlib
import itertools
import socket
from collections.abc import Iterator, Sequence
from typing import Literal

import aiohttp
import uvicorn
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send
from yarl import URL

from jaxserve.config import ServerConfig
from jaxserve.server.errors import UnavailableError, error_response
from jaxserve.server.origins import Origins
from jaxserve.server.request_ids import RequestIds
from jaxserve.server.streaming import while_connected, with_send_timeout
from jaxserve.server.uploads import Uploads

Policy = Literal["round_robin", "cache_aware"]

_OF_ONE_REPLICA = ("/metrics", "/load", "/start_profile", "/stop_profile")
# Those of one connection, and those that the router has checked or adds itself.
_OWN_HEADERS = {
    *(b"connection", b"keep-alive", b"transfer-encoding", b"te", b"upgrade", b"expect", b"date", b"server"),
    *(b"host", b"origin", b"sec-fetch-site"),
}
_MOST_LEAD = 8  # requests by which the replica that has a prefix may be busier than the idlest
_REMEMBERED_PREFIXES = 1 << 18


class Balancer:
    def __init__(self, urls: Sequence[str], policy: Policy) -> None:
        self.loads = dict.fromkeys(urls, 0)
        self._turns, self._follows_prefixes = collections.deque(urls), policy == "cache_aware"
        self._homes = collections.OrderedDict[bytes, str]()  # where each prefix went last; the first is next to go

    def choices(self, tenant: bytes, body: bytearray) -> Iterator[str]:
        """Every replica, the best first. The one that is taken last gets the request."""
        self._turns.rotate()
        order, prefixes = list(self._turns), _prefixes(tenant, body) if self._follows_prefixes else []
        if prefixes:
            home = next(filter(None, map(self._homes.get, reversed(prefixes))), None)
            order.sort(key=lambda url: self.loads[url] - _MOST_LEAD * (url == home))
        for url in order:
            for prefix in prefixes:
                self._homes[prefix] = url
                self._homes.move_to_end(prefix)
            while len(self._homes) > _REMEMBERED_PREFIXES:
                self._homes.popitem(last=False)
            yield url


def _prefixes(tenant: bytes, body: bytearray) -> list[bytes]:
    """Hashes of the body's starts, each a tenth longer than the last."""
    ends = itertools.takewhile(lambda end: end <= len(body), (int(256 * 1.1**power) for power in itertools.count()))
    hashed, prefixes = hashlib.sha256(hashlib.sha256(tenant).digest()), []
    for start, end in itertools.pairwise([0, *ends]):
        hashed.update(body[start:end])
        prefixes.append(hashed.digest())
    return prefixes


class Router:
    def __init__(self, config: ServerConfig, urls: Sequence[str], policy: Policy) -> None:
        self._balancer, self._uploads = Balancer(urls, policy), Uploads()
        app = RequestIds(Origins(self._serve, config))
        # The replicas log each request.
        settings = uvicorn.Config(
            app,
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=2,
        )
        self._server = uvicorn.Server(settings)

    async def run(self, listener: socket.socket) -> None:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # A replica keeps an idle connection for 5 s.
            timeout=aiohttp.ClientTimeout(sock_connect=5),
            cookie_jar=aiohttp.DummyCookieJar(),
        ) as self._session:
            await self._server.serve([listener])

    def stop(self) -> None:
        self._server.should_exit = True

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            if scope["path"].rstrip("/").endswith(_OF_ONE_REPLICA):
                raise HTTPException(404, "Each replica has this route for itself, on the ports after the router's.")
            async with self._uploads.body_of(request) as body:
                await while_connected(self._forward(request, body, with_send_timeout(send)), receive)
        except HTTPException as error:
            await error_response(error)(scope, receive, send)
        except (ClientDisconnect, aiohttp.ClientError):
            pass  # uvicorn closes the connection in mid-reply, so the client sees that the reply is not whole.

    async def _forward(self, request: Request, body: bytearray, send: Send) -> None:
        """A replica that is gone, full or draining has run nothing, so the next one is tried."""
        scope, balancer = request.scope, self._balancer
        if not scope["raw_path"].startswith(b"/"):
            raise HTTPException(400, "The request's target must be a path.")
        target = b"?".join(filter(None, (scope["raw_path"], scope["query_string"]))).decode()
        passed = {name: value for name, value in scope["headers"] if name not in _OWN_HEADERS}
        headers = {name.decode(): value.decode(errors="replace") for name, value in passed.items()}
        tenant = repr((passed.get(b"authorization"), passed.get(b"x-api-key"))).encode()
        for url in balancer.choices(tenant, body):
            balancer.loads[url] += 1
            try:
                if reply := await self._ask(request.method, URL(url + target, encoded=True), headers, body):
                    async with reply:
                        if reply.status != 503:
                            return await _relay(reply, send)
            finally:
                balancer.loads[url] -= 1
        raise UnavailableError("Every replica is full or has stopped. Try again later.")

    async def _ask(
        self, method: str, url: URL, headers: dict[str, str], body: bytearray
    ) -> aiohttp.ClientResponse | None:
        try:
            return await self._session.request(method, url, headers=headers, data=body or None, allow_redirects=False)
        except aiohttp.ClientConnectionError:
            return None


async def _relay(reply: aiohttp.ClientResponse, send: Send) -> None:
    dropped = _OWN_HEADERS | {b"x-request-id"}
    headers = [(name.lower(), value) for name, value in reply.raw_headers if name.lower() not in dropped]
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    async for piece in reply.content.iter_any():
        await send({"type": "http.response.body", "body": piece, "more_body": True})
    await send({"type": "http.response.body"})
