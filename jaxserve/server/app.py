"""The routes."""

from collections.abc import Sequence

from prometheus_client import CONTENT_TYPE_LATEST
from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from jaxserve.errors import RequestError
from jaxserve.server import agents
from jaxserve.server.bodies import ChatBody, CompletionBody, ConversationFields, DetokenizeBody, TokenizeBody
from jaxserve.server.chat import ChatGeneration
from jaxserve.server.completions import CompletionGeneration
from jaxserve.server.errors import error_response
from jaxserve.server.guard import Guarded
from jaxserve.server.routes import Route
from jaxserve.server.service import Service
from jaxserve.text.prompts import Prompt
from jaxserve.version import __version__


def build_app(service: Service, api_keys: Sequence[str]) -> Starlette:
    async def health(request: Request) -> Response:
        return Response(status_code=200 if service.engine.alive else 503)

    async def version(request: Request) -> Response:
        return JSONResponse({"version": __version__})

    async def metrics(request: Request) -> Response:
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def no_such_route(request: Request, error: Exception) -> Response:
        return error_response(error)

    table = [
        Route("POST", "/v1/chat/completions", _chat, ChatBody),
        Route("POST", "/v1/completions", _complete, CompletionBody),
        Route("GET", "/v1/models", _models),
        Route("POST", "/tokenize", _tokenize, TokenizeBody),
        Route("POST", "/detokenize", _detokenize, DetokenizeBody),
        *agents.ROUTES,
    ]
    routes = [
        *(routing.Route(route.path, Guarded(route, service, api_keys), methods=[route.method]) for route in table),
        routing.Route("/health", health),
        routing.Route("/version", version),
        routing.Route("/metrics", metrics),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: no_such_route})


def _chat(service: Service, request: Request, raw: bytes) -> Response:
    body = ChatBody.parse(raw)
    with body.errors_in_its_own_words():
        return ChatGeneration(service, body).respond(request.headers)


def _complete(service: Service, request: Request, raw: bytes) -> Response:
    body = CompletionBody.parse(raw)
    with body.errors_in_its_own_words():
        return CompletionGeneration(service, body).respond(request.headers)


def _models(service: Service, request: Request, raw: bytes) -> Response:
    card = {
        "object": "model",
        "created": service.started,
        "owned_by": "jaxserve",
        "root": service.config.model,
        "parent": None,
        "max_model_len": service.frontend.limits.max_model_len,
        "permission": [],
    }
    return JSONResponse({"object": "list", "data": [{"id": name, **card} for name in service.config.model_names]})


def _tokenize(service: Service, request: Request, raw: bytes) -> Response:
    body, frontend = TokenizeBody.parse(raw), service.frontend
    service.check_model(body)
    if body.prompt is None:
        prompt = service.chat_prompt(body)
    else:
        for name, field in ConversationFields.model_fields.items():
            if name != "add_special_tokens" and getattr(body, name) != field.default:
                raise RequestError(f"{name} belongs to a conversation, and cannot come with prompt.", name)
        prompt = Prompt(body.prompt, body.add_special_tokens is not False)
    tokens = frontend.prompts.token_ids(prompt)
    pieces = [frontend.tokenizer.piece(token) for token in tokens] if body.return_token_strs else None
    limit = frontend.limits.max_model_len
    return JSONResponse({"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": pieces})


def _detokenize(service: Service, request: Request, raw: bytes) -> Response:
    body, frontend = DetokenizeBody.parse(raw), service.frontend
    service.check_model(body)
    return JSONResponse({"prompt": frontend.tokenizer.decode(frontend.check_ids(body.tokens, "tokens"))})
