"""`LLM.embed` and `LLM.score`, and their results in vLLM's forms."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from tqdm import tqdm

from jaxserve.engine.request import Adapter
from jaxserve.errors import GenerationError, RequestError
from jaxserve.logs import shows_bars
from jaxserve.offline.local_engine import LocalEngine
from jaxserve.offline.prompts import GivenPrompt, for_each_prompt, params_for_each
from jaxserve.text.params import SamplingParams, without_arrays
from jaxserve.text.pooling import PoolingParams
from jaxserve.text.prompts import Prompt
from jaxserve.text.reply import Reply

Output = TypeVar("Output")


@dataclasses.dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclasses.dataclass(frozen=True)
class ScoringOutput:
    score: float


@dataclasses.dataclass(frozen=True)
class PoolingRequestOutput(Generic[Output]):
    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    pass


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    pass


def embed(
    local: LocalEngine,
    prompts: list[Any],
    adapters: list[Adapter | None],
    params: Any,
    truncate: int | None,
    use_tqdm: bool,
) -> list[EmbeddingRequestOutput]:
    pooler = local.frontend.pooler
    each = _params_for_each(params, len(prompts), truncate)

    def read(prompt: Any, params: PoolingParams, adapter: Adapter | None) -> Prompt:
        if (given := GivenPrompt.read(prompt)).images:
            raise RequestError("Only text is embedded, so multi_modal_data is not supported.", "multi_modal_data")
        ids = pooler.to_embed(given.content, params, "prompt")
        return Prompt(ids, cache_salt=given.cache_salt, adapter=adapter, is_pooled=True)

    replies = _run(local, for_each_prompt(read, prompts, each, adapters), use_tqdm)
    return [
        EmbeddingRequestOutput(
            str(reply.request.id),
            EmbeddingOutput(pooler.embedding(reply, params).tolist()),
            reply.request.prompt,
            reply.cached_tokens,
        )
        for reply, params in zip(replies, each, strict=True)
    ]


def score(
    local: LocalEngine,
    sides: tuple[Any, Any],
    adapter: Adapter | None,
    params: Any,
    truncate: int | None,
    template: str | None,
    use_tqdm: bool,
) -> list[ScoringRequestOutput]:
    pooler, (queries, documents) = local.frontend.pooler, map(_texts, sides)
    (params,) = _params_for_each(params, 1, truncate)
    prompts = [
        Prompt(ids, adapter=adapter, is_pooled=True) for ids in pooler.to_score(queries, documents, params, template)
    ]
    replies, outputs = _run(local, prompts, use_tqdm), []
    of_queries, of_documents = replies[: -len(documents)], replies[-len(documents) :]
    for at, value in enumerate(pooler.scores(replies, len(documents), params)):
        parts = [of_queries[at % len(of_queries)], of_documents[at]] if of_queries else [of_documents[at]]
        ids, cached = [token for part in parts for token in part.request.prompt], sum(p.cached_tokens for p in parts)
        outputs.append(ScoringRequestOutput(str(parts[-1].request.id), ScoringOutput(value), ids, cached))
    return outputs


def _params_for_each(given: Any, count: int, truncate: int | None) -> list[PoolingParams]:
    each = params_for_each(given, count, PoolingParams, "pooling_params")
    return each if truncate is None else [dataclasses.replace(one, truncate_prompt_tokens=truncate) for one in each]


def _texts(given: Any) -> Sequence[str]:
    listed = [given] if isinstance(given, str) else without_arrays(given)
    if not isinstance(listed, list | tuple) or not all(isinstance(text, str) for text in listed):
        raise RequestError(f"score takes a string or a list of strings on each side, not {given!r:.100}.", "documents")
    return listed


def _run(local: LocalEngine, prompts: list[Prompt], use_tqdm: bool) -> list[Reply]:
    groups = [local.frontend.start_replies(prompt, SamplingParams()) for prompt in prompts]
    with tqdm(desc="Pooling", total=len(groups), unit="prompt", disable=not (use_tqdm and shows_bars())) as progress:

        def show(*_: object) -> None:
            progress.update()

        local.run(groups, show)
    for at, (reply,) in enumerate(groups):
        if reply.error:
            raise GenerationError(f"Prompt {at}: {reply.error}")
    return [reply for (reply,) in groups]
