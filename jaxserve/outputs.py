"""What the offline API returns, under vLLM's names."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxserve.engine.request import TokenScore
from jaxserve.text.reply import Reply
from jaxserve.text.tokenizer import Tokenizer


@dataclasses.dataclass
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclasses.dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    stop_reason: str | int | None
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    content: str | None  # this and the next two are as the chat route gives them
    reasoning: str | None = None
    tool_calls: list[Any] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool = True
    num_cached_tokens: int = 0


def logprobs_by_id(token: int, score: TokenScore, tokenizer: Tokenizer) -> dict[int, Logprob]:
    """The token itself first, then the alternatives by rank."""
    table = {token: Logprob(score.logprob, score.rank, tokenizer.token_text(token))}
    for rank, (other, logprob) in enumerate(zip(score.top_ids, score.top_logprobs, strict=True), start=1):
        table.setdefault(other, Logprob(logprob, rank, tokenizer.token_text(other)))
    return table


def prompt_logprobs(reply: Reply, tokenizer: Tokenizer) -> list[dict[int, Logprob] | None] | None:
    if reply.prompt_scores is None:
        return None
    scored = zip(reply.request.prompt[1:], reply.prompt_scores, strict=True)
    return [None, *(logprobs_by_id(token, score, tokenizer) for token, score in scored)]


def request_output(prompt: str | None, replies: Sequence[Reply], tokenizer: Tokenizer) -> RequestOutput:
    first = replies[0]
    outputs = [_completion_output(index, reply, tokenizer) for index, reply in enumerate(replies)]
    return RequestOutput(
        str(first.request.id), prompt, first.request.prompt, prompt_logprobs(first, tokenizer), outputs
    )


def _completion_output(index: int, reply: Reply, tokenizer: Tokenizer) -> CompletionOutput:
    whole = reply.whole()
    cumulative, logprobs = None, None
    if reply.request.sampling.logprobs is not None:
        cumulative = sum(score.logprob for score in whole.scores)
        logprobs = [logprobs_by_id(*scored, tokenizer) for scored in zip(whole.token_ids, whole.scores, strict=True)]
    return CompletionOutput(
        index,
        whole.text,
        whole.token_ids,
        whole.finish_reason,
        whole.stop_reason,
        cumulative,
        logprobs,
        whole.text or None,
    )
