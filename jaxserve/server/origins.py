"""Keeps out the web pages that the operator has not allowed.

CORS only hides replies: a page can still send a simple POST, and one whose name has been rebound to this machine counts
as the server's own. So such requests are refused, by the headers that a page can neither set nor leave out.
"""

import re

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxserve.config import ServerConfig
from jaxserve.server.errors import error_response
from jaxserve.server.listening import is_loopback

# No public DNS serves these, so no site can rebind them: addresses, single labels, and names of this machine.
_LOCAL_NAME = re.compile(r"\[.*\]|[^.]*|[\d.]+|.*\.localhost|localhost\.|host\.(docker|containers)\.internal")
_PRIVATE_NAME = re.compile(r".*\.(local|internal|svc|home\.arpa)\.?")  # Nor these, which a network's own DNS serves.
_DEFAULT_PORT = re.compile(r"^(http:.*):80$|^(https:.*):443$")  # Browsers leave it out.


class Origins:
    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._origins = {_DEFAULT_PORT.sub(r"\1\2", origin.lower()) for origin in config.allowed_origins}
        self._names = {name.lower() for name in (config.host, *config.allowed_hosts)}
        # On a network, programs know the server by names that it cannot guess, such as a Kubernetes service's.
        self._checks_every_name = is_loopback(config.host) or bool(config.allowed_hosts)
        self._app = CORSMiddleware(
            app,
            allow_origins=list(self._origins),
            allow_methods=[method.upper() for method in config.allowed_methods],
            allow_headers=config.allowed_headers,
            allow_credentials=config.allow_credentials,
            expose_headers=["x-request-id", "retry-after"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["method"], Headers(scope=scope))
        await (error_response(HTTPException(403, refusal)) if refusal else self._app)(scope, receive, send)

    def _refusal(self, method: str, headers: Headers) -> str | None:
        origin, host = headers.get("origin", "").lower(), headers.get("host", "").lower()
        if origin and not self._origins.isdisjoint({origin, "*"}):
            return None
        if origin and origin.partition("://")[2] != host:
            return f"Pages from {origin} may not use this server. To allow them, name it in --allowed-origins."
        # An image or a script's tag sends no origin. A link to the server is harmless.
        is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if is_foreign and headers.get("sec-fetch-dest") != "document" and "*" not in self._origins:
            return "Pages from other origins may not use this server, unless --allowed-origins names them."
        name = re.sub(r":\d*$", "", host)
        if _LOCAL_NAME.fullmatch(name) or not self._names.isdisjoint({name, "*"}):
            return None
        if (
            self._checks_every_name
            or origin
            or (_may_be_a_pages_get(method, headers) and not _PRIVATE_NAME.fullmatch(name))
        ):
            return f"This server does not know the host name {name}. If that name is yours, add it to --allowed-hosts."
        return None


def _may_be_a_pages_get(method: str, headers: Headers) -> bool:
    """A page's other methods all carry its origin. It can change its user agent and its language, but drop neither."""
    is_node = "sec-fetch-mode" in headers and "sec-fetch-site" not in headers  # Browsers send both, or neither.
    has_language = "accept-language" in headers and not is_node
    return method in ("GET", "HEAD") and (has_language or "Gecko" in headers.get("user-agent", ""))
