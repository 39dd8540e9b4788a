"""The routes."""

import hmac
from collections.abc import Awaitable, Callable, Sequence

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from jaxserve.errors import JaxserveError, RequestError
from jaxserve.server.bodies import ChatBody, CompletionBody, ConversationFields, DetokenizeBody, TokenizeBody
from jaxserve.server.chat import ChatGeneration
from jaxserve.server.completions import CompletionGeneration
from jaxserve.server.errors import error_response
from jaxserve.server.service import Service
from jaxserve.text.prompts import Prompt
from jaxserve.version import __version__

Handler = Callable[[Service, Request, bytes], Response]


def build_app(service: Service, api_keys: Sequence[str]) -> Starlette:
    def guarded(handler: Handler) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            _check_key(request, api_keys)
            # In a thread, so that rendering and tokenising a long prompt do not hold up the streams.
            return await run_in_threadpool(handler, service, request, await request.body())

        return endpoint

    async def health(request: Request) -> Response:
        return Response(status_code=200 if service.engine.alive else 503)

    async def version(request: Request) -> Response:
        return JSONResponse({"version": __version__})

    async def metrics(request: Request) -> Response:
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    routes = [
        Route("/v1/chat/completions", guarded(_chat), methods=["POST"]),
        Route("/v1/completions", guarded(_complete), methods=["POST"]),
        Route("/v1/models", guarded(_models)),
        Route("/tokenize", guarded(_tokenize), methods=["POST"]),
        Route("/detokenize", guarded(_detokenize), methods=["POST"]),
        Route("/health", health),
        Route("/version", version),
        Route("/metrics", metrics),
    ]
    errors = (JaxserveError, HTTPException, ClientDisconnect, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, error_response))


def _check_key(request: Request, api_keys: Sequence[str]) -> None:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    offered = [request.headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
    matches = [
        hmac.compare_digest(given.encode("latin-1"), key.encode()) for given in offered for key in api_keys if given
    ]
    if api_keys and not any(matches):
        raise HTTPException(401, "The API key is missing or wrong.")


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
