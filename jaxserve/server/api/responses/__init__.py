"""OpenAI's Responses API."""

import anyio.from_thread
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from jaxserve.errors import RequestError
from jaxserve.server.api.responses.body import ResponsesBody
from jaxserve.server.api.responses.truncation import truncated
from jaxserve.server.api.responses.writer import ResponsesWriter
from jaxserve.server.api.route import Route
from jaxserve.server.context import request_context
from jaxserve.server.service import Service


def _create(service: Service, request: Request, body: ResponsesBody) -> Response:
    """OpenAI's Responses API."""
    if body.store and not service.responses.budget:
        raise RequestError("store is turned off on this server by --max-stored-responses-bytes 0.", "store")
    if body.previous_response_id is not None:
        earlier = service.responses.get(request_context().tenant, body.previous_response_id, "previous_response_id")
        anyio.from_thread.run_sync(request.state.hold, earlier.size)
        body = body.after(earlier)
    if body.truncation == "auto":
        limit = service.frontend.limits.max_model_len
        body = truncated(body, lambda cut: service.count_tokens(cut.model, cut.to_chat()), limit)
    return ResponsesWriter(service, body).respond(body.to_request())


def _retrieve(service: Service, request: Request, raw: bytes) -> Response:
    """A stored response."""
    if request.query_params.get("stream", "false").lower() != "false":
        raise RequestError("stream is not supported for a stored response: it is given whole.", "stream")
    if any(value.endswith("logprobs") for _, value in request.query_params.multi_items()):
        raise RequestError("In include: logprobs are not supported here, only on /v1/chat/completions.", "include")
    stored = service.responses.get(request_context().tenant, request.path_params["response_id"], "response_id")
    return Response(stored.response, media_type="application/json")


def _delete(service: Service, request: Request, raw: bytes) -> Response:
    """Forgets a stored response."""
    response_id = request.path_params["response_id"]
    service.responses.get(request_context().tenant, response_id, "response_id", removes=True)
    return JSONResponse({"id": response_id, "object": "response", "deleted": True})


ROUTES = [
    Route("POST", "/v1/responses", _create, ResponsesBody),
    Route("GET", "/v1/responses/{response_id}", _retrieve),
    Route("DELETE", "/v1/responses/{response_id}", _delete),
]
