"""The table of routes, and the application that serves it."""

import dataclasses

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxserve.server.api import (
    adapters,
    chat,
    completions,
    health,
    messages,
    models,
    pooling,
    profile,
    responses,
    sleep,
    tokenize,
)
from jaxserve.server.api.missing import why_missing
from jaxserve.server.api.openapi import documentation_routes
from jaxserve.server.api.route import Probe, Route
from jaxserve.server.context import request_context
from jaxserve.server.errors import error_response, status_of
from jaxserve.server.guard import Guard
from jaxserve.server.monitor import Monitor
from jaxserve.server.origins import Origins
from jaxserve.server.request_ids import RequestIds
from jaxserve.server.service import Service


def build_app(service: Service) -> ASGIApp:
    config, root_path = service.config, service.config.root_path.rstrip("/")
    formats = [chat, completions, responses, messages, models, tokenize, health]
    if service.frontend.pooling:
        formats.append(pooling)
    if config.profile_dir:
        formats.append(profile)
    if config.enable_lora and config.allow_runtime_lora_updating:
        formats.append(adapters)
    if config.enable_sleep_mode:
        formats.append(sleep)
    table: list[Route | Probe] = [route for module in formats for route in module.ROUTES]
    pages = [] if config.disable_fastapi_docs else documentation_routes(table, root_path)
    guard = Guard(service)
    routes = [routing.Route(row.path, _Endpoint(row, service, guard), methods=[row.method]) for row in table + pages]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})

    async def under_root_path(scope: Scope, receive: Receive, send: Send) -> None:
        """Routes match with or without the prefix, so a proxy may strip it or not."""
        has_prefix = root_path and not any(route.path_regex.match(scope["path"]) for route in routes)
        await app({**scope, "root_path": root_path if has_prefix else ""}, receive, send)

    return RequestIds(Monitor(Origins(under_root_path, config), service))


@dataclasses.dataclass
class _Endpoint:
    row: Route | Probe
    service: Service
    guard: Guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = request_context()
        context.route, context.is_probe = self.row.path, isinstance(self.row, Probe)
        if isinstance(self.row, Route):
            context.fields = self.row.body.model_fields if self.row.body else ()
            await self.guard.serve(self.row, scope, receive, send)
        else:
            await (await self.row.handler(self.service))(scope, receive, send)


async def _no_such_route(request: Request, error: Exception) -> Response:
    if status_of(error) == 404:
        error = HTTPException(404, why_missing(request.scope["path"].removeprefix(request.scope["root_path"])))
    return error_response(error)
