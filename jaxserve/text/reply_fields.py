"""A reply's logprobs and tool calls, in the form that the routes and the library both give."""

import dataclasses
from typing import Any

from jaxserve.engine.request import TokenScore
from jaxserve.text.parsing.calls import CallPiece
from jaxserve.text.reply import Reply
from jaxserve.text.tokenizer import Tokenizer


class AttributeDict(dict[str, Any]):
    """A dict, so that it can go back into `messages`, whose keys also read as attributes, as in OpenAI's SDK."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


@dataclasses.dataclass
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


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


def tool_calls(pieces: list[CallPiece]) -> list[AttributeDict]:
    """In OpenAI's form. A piece that only continues a call has neither id, type nor name."""
    return [
        AttributeDict(id=piece.id, type="function", function=AttributeDict(name=piece.name, arguments=piece.arguments))
        if piece.id
        else AttributeDict(function=AttributeDict(arguments=piece.arguments))
        for piece in pieces
    ]
