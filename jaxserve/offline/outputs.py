"""What the offline API returns, under vLLM's names."""

import dataclasses
from collections.abc import Sequence

from jaxserve.text.reply import Delta, Reply
from jaxserve.text.reply_fields import AttributeDict, Logprob, logprobs_by_id, prompt_logprobs, tool_calls
from jaxserve.text.tokenizer import Tokenizer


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
    reasoning: str | None
    tool_calls: list[AttributeDict]

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclasses.dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool = True
    num_cached_tokens: int = 0


def request_output(prompt: str | None, replies: Sequence[Reply], tokenizer: Tokenizer) -> RequestOutput:
    first = replies[0]
    outputs = [
        completion_output(index, reply, reply.whole(), reply.text, tokenizer) for index, reply in enumerate(replies)
    ]
    scores = prompt_logprobs(first, tokenizer)
    return RequestOutput(
        str(first.request.id), prompt, first.request.prompt, scores, outputs, num_cached_tokens=first.cached_tokens
    )


def completion_output(index: int, reply: Reply, part: Delta, text: str, tokenizer: Tokenizer) -> CompletionOutput:
    """For a `part` of the reply, or all of it, and that part's unparsed text."""
    wants_logprobs = reply.request.sampling.logprobs is not None
    scored = [(token.id, token.score) for token in part.tokens if token.score]
    return CompletionOutput(
        index=index,
        text=text,
        token_ids=[token.id for token in part.tokens],
        finish_reason="stop" if part.finish_reason == "tool_calls" else part.finish_reason,  # as in vLLM
        stop_reason=part.stop_reason,
        cumulative_logprob=sum(score.logprob for _, score in scored) if wants_logprobs else None,
        logprobs=[logprobs_by_id(token, score, tokenizer) for token, score in scored] if wants_logprobs else None,
        content=part.content or None,
        reasoning=part.reasoning or None,
        tool_calls=tool_calls(part.calls),
    )
