"""The protocols that coding agents speak, as translations over the chat path.

A `*_body` module turns a request into the chat route's, and a `*_writer` module words the reply.
"""

import functools

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from jaxserve.server.agents.body import AgentBody
from jaxserve.server.agents.messages_body import CountTokensBody, MessagesBody
from jaxserve.server.agents.messages_writer import MessagesWriter, anthropic_error
from jaxserve.server.agents.responses_body import ResponsesBody
from jaxserve.server.agents.responses_writer import ResponsesWriter
from jaxserve.server.agents.truncation import truncated
from jaxserve.server.routes import Route
from jaxserve.server.service import Service


def _responses(service: Service, request: Request, raw: bytes) -> Response:
    """OpenAI's Responses API, with no store."""
    body = ResponsesBody.parse(raw)
    if body.truncation == "auto":
        body = truncated(body, functools.partial(_prompt_length, service), service.frontend.limits.max_model_len)
    return ResponsesWriter(service, body).respond()


def _messages(service: Service, request: Request, raw: bytes) -> Response:
    """Anthropic's Messages API."""
    body = MessagesBody.parse(raw)
    body.max_tokens = min(body.max_tokens, service.frontend.limits.max_model_len)  # Agents ask for more than fits.
    return MessagesWriter(service, body).respond()


def _count_tokens(service: Service, request: Request, raw: bytes) -> Response:
    """The length of the prompt that /v1/messages would use."""
    return JSONResponse({"input_tokens": _prompt_length(service, CountTokensBody.parse(raw))})


def _prompt_length(service: Service, body: AgentBody) -> int:
    service.check_model(body)
    with body.as_chat() as chat:
        prompt = service.chat_prompt(chat, chat.tool_choice, chat.parallel_tool_calls)
        return service.frontend.count_tokens(prompt)


def _hello(service: Service, request: Request, raw: bytes) -> Response:
    """Claude Code opens its connection with this, and ignores the answer."""
    return JSONResponse({"message": "hello"})


ROUTES = [
    Route("POST", "/v1/responses", _responses, ResponsesBody),
    Route("POST", "/v1/messages", _messages, MessagesBody, anthropic_error),
    Route("POST", "/v1/messages/count_tokens", _count_tokens, CountTokensBody, anthropic_error),
    Route("GET", "/api/hello", _hello),
]
