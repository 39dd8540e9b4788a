"""Gives each HTTP request its line in the log, its counts in /metrics and its span. Probes get none of them."""

import http
import json
import logging
import time
import urllib.parse

from prometheus_client import Counter, Histogram, ProcessCollector
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxserve.server import context
from jaxserve.server.context import RequestContext
from jaxserve.server.service import Service
from jaxserve.server.tracing import Tracer

logger = logging.getLogger(__name__)

_CLIENT_LEFT = 499  # nginx's status for a request that got no response
_LONGEST_LABEL = 200
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Monitor:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        config, registry = service.config, service.metrics.registry
        self._app, endpoint = app, config.otlp_traces_endpoint
        self._tracer = Tracer(endpoint, config.model_names[0]) if endpoint else None
        self._logs = config.logs_requests
        self._unlogged = {path.strip() for path in config.disable_access_log_for_endpoints.split(",")}
        # vLLM's names and labels, whose status is a class such as 4xx. `code` adds the number itself.
        labels = ["handler", "method"]
        self._count = Counter("http_requests", "HTTP requests.", [*labels, "status", "code"], registry=registry)
        self._seconds = Histogram(
            "http_request_duration_seconds", "Until the response's end.", labels, registry=registry, buckets=_SECONDS
        )
        ProcessCollector(registry=registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, has_ended = Headers(scope=scope), False
        token = context.current.set(request := RequestContext(headers["x-request-id"][:_LONGEST_LABEL]))

        async def watched_send(message: Message) -> None:
            nonlocal has_ended
            await send(message)
            if message["type"] == "http.response.start":
                request.status = message["status"]
            else:
                has_ended = not message.get("more_body")

        try:
            await self._app(scope, receive, watched_send)
        except Exception as error:
            request.status, request.reason = request.status or 500, type(error).__name__
            raise
        finally:
            context.current.reset(token)
            if not has_ended:
                request.reason = request.reason or "The client left."
            if not request.is_probe:
                self._report(request, scope, headers)

    def _report(self, request: RequestContext, scope: Scope, headers: Headers) -> None:
        seconds, status = time.monotonic() - request.arrived, request.status or _CLIENT_LEFT
        # A client chooses its path and its method, and must not be able to make series without end.
        labels = request.route or "none", scope["method"] if scope["method"] in http.HTTPMethod.__members__ else "other"
        self._count.labels(*labels, f"{status // 100}xx", status).inc()
        self._seconds.labels(*labels).observe(seconds)
        if self._logs and scope["path"] not in self._unlogged:
            client, path = (scope.get("client") or ["-"])[0], urllib.parse.quote(scope["path"][:_LONGEST_LABEL])
            asked = f"{scope['method']} {path} HTTP/{scope['http_version']}"
            logger.info('%s "%s" %d %s', client, asked, status, _details(request, seconds))
        if self._tracer:
            self._tracer.add_span(request, *labels, status, seconds, headers)


def _details(request: RequestContext, seconds: float) -> str:
    fields: dict[str, object] = {
        "id": urllib.parse.quote(request.request_id, safe="/:@+="),
        "latency": f"{seconds:.3f}s",
    }
    if request.replicas:
        fields["replica"] = ",".join(map(str, sorted(request.replicas)))
    if request.first_token_seconds is not None:
        fields["first_token"] = f"{request.first_token_seconds:.3f}s"
        fields |= {name: getattr(request, name) for name in ("prompt_tokens", "cached_tokens", "completion_tokens")}
    if request.finish_reasons:
        fields["finish"] = ",".join(sorted(request.finish_reasons))
    if request.reason:
        fields["reason"] = json.dumps(request.reason)
    return " ".join(f"{name}={value}" for name, value in fields.items())
