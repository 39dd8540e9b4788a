"""`POST /v1/completions`: no template and no parser."""

import codecs
import dataclasses

from starlette.requests import Request
from starlette.responses import Response

from jaxserve.engine.request import TokenScore
from jaxserve.errors import RequestError
from jaxserve.server.api.body import RawPrompts, as_batch
from jaxserve.server.api.route import Route
from jaxserve.server.api.shared.choices import LOWEST_LOGPROB, ChoicesWriter
from jaxserve.server.api.shared.openai_body import OpenAIBody
from jaxserve.server.request import GenerationRequest
from jaxserve.server.service import Service
from jaxserve.server.streaming import Json
from jaxserve.text.reply import Delta, Reply


class CompletionBody(OpenAIBody):
    prompt: RawPrompts
    logprobs: int | None = None
    add_special_tokens: bool = True

    def to_request(self) -> GenerationRequest:
        if self.format_description:
            message = "response_format.json_schema.description has no place in a raw prompt. Write it in the prompt."
            raise RequestError(message, "response_format")
        score_only, scored = self.echo and self.token_limit == 0, self.prompt_logprobs
        if self.echo and self.logprobs is not None:
            scored = max(self.logprobs, scored or 0)
        params = self._params(None if score_only else self.token_limit, prompt_logprobs=scored)
        prompts = as_batch(self.prompt)
        return self._request(prompts, params, add_special_tokens=self.add_special_tokens, score_only=score_only)


def _complete(service: Service, request: Request, body: CompletionBody) -> Response:
    """OpenAI's completions, with no template."""
    service.frontend.check_logprobs(body.logprobs, "logprobs")
    service.frontend.check_logprobs(body.prompt_logprobs, "prompt_logprobs")
    return CompletionWriter(service, body).respond(request.headers)


ROUTES = [Route("POST", "/v1/completions", _complete, CompletionBody)]


@dataclasses.dataclass
class _TextOffset:
    """How far a choice's text has come, in characters, for `text_offset`."""

    offset: int = 0
    utf8: codecs.IncrementalDecoder = dataclasses.field(
        default_factory=lambda: codecs.getincrementaldecoder("utf-8")(errors="replace")
    )

    def advance(self, shown: bytes) -> int:
        start = self.offset
        self.offset += len(self.utf8.decode(shown))
        return start


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, body: CompletionBody) -> None:
        super().__init__(service, body, body.to_request())
        self.body = body
        self._cursors: dict[int, _TextOffset] = {}  # of the choices that have begun

    def whole_choice(self, index: int, delta: Delta) -> Json:
        reply, is_first = self.replies[index], index not in self._cursors
        cursor = self._cursors.setdefault(index, _TextOffset())
        text, scored = delta.content, list[tuple[int, TokenScore | None, int]]()
        if is_first and self.body.echo:
            echoed, offsets = self._echo(reply, self.request.prompts[index // self.request.params.n])
            text, cursor.offset = echoed + text, len(echoed)
            scored += zip(reply.request.prompt, [None, *(reply.prompt_scores or ())], offsets, strict=False)
        scored += [(token.id, token.score, cursor.advance(token.shown)) for token in delta.tokens]
        logprobs = None if self.body.logprobs is None else self._logprobs(scored)
        return {"text": text, "logprobs": logprobs} | (self.prompt_fields(reply) if is_first else {})

    chunk_choice = whole_choice

    def _echo(self, reply: Reply, given: object) -> tuple[str, list[int]]:
        """The prompt's text, and where each of its tokens starts. A BOS that the caller did not write is not shown."""
        cursor = _TextOffset()
        offsets = [cursor.advance(self.tokenizer.token_bytes(token)) for token in reply.request.prompt]
        text = self.tokenizer.decode(reply.request.prompt)
        if isinstance(given, str) and (self.request.params.truncate_prompt_tokens is None or text.endswith(given)):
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
