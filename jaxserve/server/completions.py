"""`POST /v1/completions`: no template and no parser."""

import codecs
import dataclasses
from typing import Any

from jaxserve.engine.request import TokenScore
from jaxserve.errors import RequestError
from jaxserve.server import limits
from jaxserve.server.bodies import CompletionBody
from jaxserve.server.generation import LOWEST_LOGPROB, Generation
from jaxserve.server.responses import Json
from jaxserve.server.service import Service
from jaxserve.text.params import Unset
from jaxserve.text.prompts import Prompt
from jaxserve.text.reply import Delta, Reply


@dataclasses.dataclass
class _Cursor:
    """How far a choice's text has come, in characters, for `text_offset`."""

    offset: int = 0
    utf8: codecs.IncrementalDecoder = dataclasses.field(
        default_factory=lambda: codecs.getincrementaldecoder("utf-8")(errors="replace")
    )

    def advance(self, shown: bytes) -> int:
        start = self.offset
        self.offset += len(self.utf8.decode(shown))
        return start


class CompletionGeneration(Generation):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, body: CompletionBody) -> None:
        super().__init__(service, body)
        self.body = body
        service.frontend.check_logprobs(body.logprobs, "logprobs")
        service.frontend.check_logprobs(body.prompt_logprobs, "prompt_logprobs")
        score_only = body.echo and body.token_limit == 0
        replaced: Json = {"max_tokens": Unset.UNSET} if score_only else {}
        if body.echo and body.logprobs is not None:
            replaced["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
        params = body.sampling_params(**replaced)
        self._prompts: list[str | list[int]] = []
        contents = _prompts(body.prompt)
        limits.check_count(len(contents), limits.CHOICES, "prompt", "prompts")
        for content in contents:
            self.start(Prompt(content, body.add_special_tokens), params, score_only=score_only)
            self._prompts += [content] * params.n
        self._cursors: dict[int, _Cursor] = {}  # of the choices that have begun

    def whole_choice(self, index: int, delta: Delta) -> Json:
        reply, is_first = self.replies[index], index not in self._cursors
        cursor = self._cursors.setdefault(index, _Cursor())
        text, scored = delta.content, list[tuple[int, TokenScore | None, int]]()
        if is_first and self.body.echo:
            echoed, offsets = self._echo(reply, self._prompts[index])
            text, cursor.offset = echoed + text, len(echoed)
            scored += zip(reply.request.prompt, [None, *(reply.prompt_scores or ())], offsets, strict=False)
        scored += [(token.id, token.score, cursor.advance(token.shown)) for token in delta.tokens]
        logprobs = None if self.body.logprobs is None else self._logprobs(scored)
        return {"text": text, "logprobs": logprobs} | (self.prompt_fields(reply) if is_first else {})

    chunk_choice = whole_choice

    def _echo(self, reply: Reply, given: str | list[int]) -> tuple[str, list[int]]:
        """The prompt's text, and where each of its tokens starts. A BOS that the caller did not write is not shown."""
        cursor = _Cursor()
        offsets = [cursor.advance(self.tokenizer.token_bytes(token)) for token in reply.request.prompt]
        text = self.tokenizer.decode(reply.request.prompt)
        if isinstance(given, str) and (self.body.truncate_prompt_tokens is None or text.endswith(given)):
            text = given
        hidden = max(cursor.offset - len(text), 0)
        return text, [max(offset - hidden, 0) for offset in offsets]

    def _logprobs(self, scored: list[tuple[int, TokenScore | None, int]]) -> Json:
        return {
            "tokens": [self.token_name(token) for token, _, _ in scored],
            "token_logprobs": [score and max(score.logprob, LOWEST_LOGPROB) for _, score, _ in scored],
            "top_logprobs": [score and self._top(token, score) for token, score, _ in scored],
            "text_offset": [offset for _, _, offset in scored],
        }

    def _top(self, token: int, score: TokenScore) -> dict[str, float]:
        top: dict[str, float] = {}
        alternatives = list(zip(score.top_ids, score.top_logprobs, strict=True))[: self.body.logprobs]
        for other, logprob in [*alternatives, (token, score.logprob)]:
            top.setdefault(self.token_name(other), max(logprob, LOWEST_LOGPROB))  # Parts of characters look alike.
        return top


def _prompts(given: str | list[Any]) -> list[str | list[int]]:
    if isinstance(given, str) or not any(isinstance(item, str | list) for item in given):
        return [given]
    if not all(isinstance(item, str | list) for item in given):
        raise RequestError("prompt must be a string, a list of token ids, or a list of either.", "prompt")
    return given
