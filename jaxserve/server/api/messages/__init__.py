"""Anthropic's Messages API."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from jaxserve.server.api.messages.body import CountTokensBody, MessagesBody
from jaxserve.server.api.messages.writer import MessagesWriter, anthropic_error
from jaxserve.server.api.route import Route
from jaxserve.server.service import Service


def _create(service: Service, request: Request, body: MessagesBody) -> Response:
    """Anthropic's Messages API."""
    body.max_tokens = min(body.max_tokens, service.frontend.limits.max_model_len)  # Agents ask for more than fits.
    return MessagesWriter(service, body).respond(body.to_request())


def _count_tokens(service: Service, request: Request, body: CountTokensBody) -> Response:
    """The length of the prompt that /v1/messages would use."""
    return JSONResponse({"input_tokens": service.count_tokens(body.model, body.chat_to_count())})


def _hello(service: Service, request: Request, raw: bytes) -> Response:
    """Claude Code opens its connection with this, and ignores the answer."""
    return JSONResponse({"message": "hello"})


ROUTES = [
    Route("POST", "/v1/messages", _create, MessagesBody, anthropic_error),
    Route("POST", "/v1/messages/count_tokens", _count_tokens, CountTokensBody, anthropic_error),
    Route("GET", "/api/hello", _hello),
]
