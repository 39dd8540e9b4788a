"""`--otlp-traces-endpoint`: one OpenTelemetry span for each request, with vLLM's name and attributes."""

import os
import time
from collections.abc import Mapping
from typing import Any

from jaxserve.errors import StartupError
from jaxserve.server.context import RequestContext
from jaxserve.version import __version__

_EXPORT_SECONDS = 5  # A collector that is down delays the server's exit by this much.


class Tracer:
    """Spans are sent in batches from a thread of the SDK's, so no request waits for the collector."""

    def __init__(self, endpoint: str, model_name: str) -> None:
        from opentelemetry.sdk.resources import Resource  # Slow to import, and most servers do without.
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create({"service.version": __version__})
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "jaxserve"}))
        provider = TracerProvider(resource=resource)  # It sends what is left when the process exits.
        provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer, self._model_name = provider.get_tracer("jaxserve"), model_name

    def add_span(
        self, request: RequestContext, route: str, method: str, status: int, seconds: float, headers: Mapping[str, str]
    ) -> None:
        """For a request that has just ended. Its `traceparent` header makes the span a child of the client's."""
        from opentelemetry import propagate, trace

        attributes: dict[str, Any] = {
            "http.request.method": method,
            "http.route": route,
            "http.response.status_code": status,
            "gen_ai.request.id": request.request_id,
            "gen_ai.latency.e2e": seconds,
        }
        if (first := request.first_token_seconds) is not None:
            attributes |= {f"gen_ai.request.{name}": value for name, value in request.sampling.items()} | {
                "gen_ai.response.model": self._model_name,
                "gen_ai.response.finish_reasons": sorted(request.finish_reasons),
                "gen_ai.usage.prompt_tokens": request.prompt_tokens,
                "gen_ai.usage.completion_tokens": request.completion_tokens,
                "gen_ai.latency.time_to_first_token": first,
                "gen_ai.latency.time_in_queue": request.queued_seconds,
                "gen_ai.latency.time_in_model_prefill": request.prefill_seconds,
                "gen_ai.latency.time_in_model_decode": seconds - first,
                "gen_ai.latency.time_in_model_inference": request.prefill_seconds + seconds - first,
            }
        name, end = "llm_request" if request.sampling else f"{method} {route}", time.time_ns()
        span = self._tracer.start_span(
            name, propagate.extract(headers), trace.SpanKind.SERVER, attributes, start_time=end - int(seconds * 1e9)
        )
        if request.reason:
            span.set_status(trace.StatusCode.ERROR, request.reason)
        span.end(end)


def export_protocol(endpoint: str) -> str:
    variable = next(filter(os.environ.get, ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")), None)
    protocol = os.environ[variable] if variable else "grpc"
    if protocol not in ("grpc", "http/protobuf"):
        raise StartupError(f"{variable} must be grpc or http/protobuf, not {protocol!r}.")
    if protocol != "grpc" and not endpoint.startswith(("http://", "https://")):
        raise StartupError("With http/protobuf, --otlp-traces-endpoint must be like http://HOST:4318/v1/traces.")
    return protocol


def _exporter(endpoint: str) -> Any:
    if export_protocol(endpoint) == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https:"), timeout=_EXPORT_SECONDS)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    return http.OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
