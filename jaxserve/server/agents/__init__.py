"""The protocols that coding agents speak, as translations over the chat path.

An entry of `ROUTES` is a `Route`: a method, a path, a handler, the body's model for /openapi.json, and optionally the
shape of its errors. Every entry gets the key check, the limits, a request id and the drain on shutdown.
"""

from jaxserve.server.routes import Route

ROUTES: list[Route] = []
