"""`POST /v1/embeddings`, and vLLM's `/score` and `/rerank`."""

import asyncio
import base64
import contextlib
import dataclasses
import math
import time
import uuid
from collections.abc import Callable, Iterable
from typing import Annotated, Any, ClassVar, Literal

import pydantic
from starlette.requests import Request
from starlette.responses import Response

from jaxserve.errors import RequestError
from jaxserve.server import limits
from jaxserve.server.api.body import ANY, Body, RawPrompts, as_batch
from jaxserve.server.api.route import Route
from jaxserve.server.request import GenerationRequest
from jaxserve.server.service import Service
from jaxserve.server.streaming import Json, WholeResponse
from jaxserve.text.params import SamplingParams
from jaxserve.text.pooling import Pooler, PoolingParams
from jaxserve.text.reply import Reply

Texts = str | Annotated[list[str], pydantic.Field(fail_fast=True)]
_TEXTS = "a string or a list of strings"
_NEVER = object()


class PoolingBody(Body):
    tolerated: ClassVar[dict[str, Any]] = {
        "user": ANY,
        "request_id": ANY,
        "truncation_side": "right",
        **dict.fromkeys(("mm_processor_kwargs", "chat_template", "chat_template_kwargs"), _NEVER),
    }

    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
    prompt_name: str | None = None
    instruction: str | None = None
    cache_salt: str | None = None
    priority: int = 0

    @property
    def params(self) -> PoolingParams:
        names = (field.name for field in dataclasses.fields(PoolingParams))
        return PoolingParams(**{name: getattr(self, name) for name in names if hasattr(self, name)})


class EmbeddingsBody(PoolingBody):
    most_json_values: ClassVar[float] = math.inf
    tolerated: ClassVar[dict[str, Any]] = PoolingBody.tolerated | {
        "embed_dtype": "float32",
        "endianness": "native",
        "messages": _NEVER,
    }

    input: RawPrompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None
    add_special_tokens: bool = True


class PairsBody(PoolingBody):
    max_tokens_per_query: int = 0
    max_tokens_per_doc: int = 0


class ScoreBody(PairsBody):
    """vLLM has called the two sides by each of these names."""

    text_1: Texts | None = pydantic.Field(None, description=_TEXTS)
    text_2: Texts | None = pydantic.Field(None, description=_TEXTS)
    data_1: Texts | None = pydantic.Field(None, description=_TEXTS)
    data_2: Texts | None = pydantic.Field(None, description=_TEXTS)
    queries: Texts | None = pydantic.Field(None, description=_TEXTS)
    documents: Texts | None = pydantic.Field(None, description=_TEXTS)
    items: Texts | None = pydantic.Field(None, description=_TEXTS)
    encoding_format: Literal["float"] = "float"

    def side(self, *names: str) -> list[str]:
        given = [texts for name in names if (texts := getattr(self, name)) is not None]
        if len(given) != 1:
            raise RequestError(f"Give one of {', '.join(names)}.", names[0])
        return [given[0]] if isinstance(given[0], str) else given[0]


class Document(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid")

    text: str


class RerankBody(PairsBody):
    query: str
    documents: str | Annotated[list[str | Document], pydantic.Field(fail_fast=True)] = pydantic.Field(
        description='a list of strings, or of {"text": string}'
    )
    top_n: int = pydantic.Field(0, ge=0)  # 0 is all
    return_documents: bool = True


def _embed(service: Service, request: Request, body: EmbeddingsBody) -> Response:
    """OpenAI's embeddings."""
    pooler, params = _pooler(service, body), body.params
    if (inputs := as_batch(body.input)) == [[]]:
        raise RequestError("input must not be empty.", "input")

    def write(replies: list[Reply]) -> Json:
        vectors = (pooler.embedding(reply, params) for reply in replies)
        if body.encoding_format == "base64":
            shown = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
        else:
            shown = [vector.tolist() for vector in vectors]
        return {"data": [{"object": "embedding", "index": at, "embedding": each} for at, each in enumerate(shown)]}

    return _respond(service, body, (pooler.to_embed(given, params, "input") for given in inputs), "input", write)


def _score(service: Service, request: Request, body: ScoreBody) -> Response:
    """A score for each pair of texts: a reranker's, or the cosine of their embeddings."""
    pooler, params = _pooler(service, body), body.params
    queries, documents = body.side("text_1", "data_1", "queries"), body.side("text_2", "data_2", "documents", "items")

    def write(replies: list[Reply]) -> Json:
        scores = pooler.scores(replies, len(documents), params)
        return {"data": [{"object": "score", "index": at, "score": score} for at, score in enumerate(scores)]}

    return _respond(service, body, pooler.to_score(queries, documents, params), "documents", write)


def _rerank(service: Service, request: Request, body: RerankBody) -> Response:
    """Documents in order of their relevance to a query, as Jina's and Cohere's APIs give them."""
    pooler, params = _pooler(service, body), body.params
    listed = [body.documents] if isinstance(body.documents, str) else body.documents
    documents = [each if isinstance(each, str) else each.text for each in listed]

    def write(replies: list[Reply]) -> Json:
        scores = pooler.scores(replies, len(documents), params)
        best = sorted(range(len(scores)), key=lambda at: -scores[at])[: body.top_n or None]
        shown = [{"document": {"text": documents[at]}} if body.return_documents else {} for at in best]
        return {
            "results": [
                {"index": at, "relevance_score": scores[at]} | text for at, text in zip(best, shown, strict=True)
            ]
        }

    return _respond(service, body, pooler.to_score([body.query], documents, params), "documents", write)


def _pooler(service: Service, body: PoolingBody) -> Pooler:
    service.adapter_for(body.model)
    service.engine.backlog.check_room()  # Before the work of tokenising.
    return service.frontend.pooler


def _respond(
    service: Service, body: PoolingBody, prompts: Iterable[list[int]], param: str, write: Callable[[list[Reply]], Json]
) -> Response:
    listed, tokens = [], 0
    for ids in prompts:  # A query is repeated for each document, so a small body can hold many tokens.
        listed.append(ids)
        limits.check_count(tokens := tokens + len(ids), limits.TOKEN_IDS, param, "tokens")
        limits.check_count(len(listed), limits.CHOICES, param, "items")
    request = GenerationRequest(body.model, listed, SamplingParams(), body.cache_salt, body.priority, is_pooled=True)
    replies = service.start(request)

    async def finish() -> Json:
        async with contextlib.aclosing(service.run(replies, 1)) as batches:
            async for batch in batches:
                list(batch)
        return {
            "id": f"pool-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": service.name_in_replies(body.model),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        } | await asyncio.to_thread(write, replies)  # Thousands of vectors would hold up the other requests.

    return WholeResponse(finish)


ROUTES = [
    Route("POST", "/v1/embeddings", _embed, EmbeddingsBody),
    *(Route("POST", path, _score, ScoreBody) for path in ("/score", "/v1/score")),
    *(Route("POST", path, _rerank, RerankBody) for path in ("/rerank", "/v1/rerank", "/v2/rerank")),
]
