"""Turns one request's tokens into text. A whole reply is its deltas joined, so the two cannot differ."""

import codecs
import dataclasses

from jaxserve.engine.request import FinishReason, Request, TokenScore, Update
from jaxserve.text.params import SamplingParams
from jaxserve.text.stops import StopMatcher
from jaxserve.text.tokenizer import Tokenizer


@dataclasses.dataclass(slots=True)
class Delta:
    text: str = ""
    token_ids: list[int] = dataclasses.field(default_factory=list)
    token_bytes: list[bytes] = dataclasses.field(default_factory=list)  # empty for a token that is not shown
    scores: list[TokenScore] = dataclasses.field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None


class Reply:
    def __init__(self, request: Request, params: SamplingParams, tokenizer: Tokenizer) -> None:
        self.request = request
        self.prompt_scores: list[TokenScore] | None = None
        self.error: str | None = None
        self.length = 0
        self._params = params
        self._tokenizer = tokenizer
        self._deltas: list[Delta] = []
        # It keeps the first bytes of a character until the rest come. If the reply ends first, they are dropped.
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = StopMatcher(params.stop_strings, params.include_stop_str_in_output)

    @property
    def finished(self) -> bool:
        return bool(self._deltas) and self._deltas[-1].finish_reason is not None

    def feed(self, update: Update) -> Delta:
        """A stop string finishes the reply before the engine knows: the caller must then abort the request."""
        delta = Delta(finish_reason=update.finish_reason)
        self.error = update.error
        if update.prompt_scores is not None:
            self.prompt_scores = update.prompt_scores
        for at, token in enumerate(update.token_ids):
            self.length += 1
            is_end = update.finish_reason == "stop" and at == len(update.token_ids) - 1
            shown = self._shown_bytes(token, is_end)
            may_stop = self.length > self._params.min_tokens
            text, stop = self._stops.feed(self._utf8.decode(shown), may_stop=may_stop)
            delta.text += text
            delta.token_ids.append(token)
            delta.token_bytes.append(shown)
            if update.scores:
                delta.scores.append(update.scores[at])
            if stop is not None:
                delta.finish_reason, delta.stop_reason = "stop", stop
                break
            if is_end and token != self._tokenizer.eos_id:
                delta.stop_reason = token
        if delta.finish_reason:
            delta.text += self._stops.held
        self._deltas.append(delta)
        return delta

    def whole(self) -> Delta:
        deltas = self._deltas
        return dataclasses.replace(
            deltas[-1],
            text="".join(delta.text for delta in deltas),
            token_ids=[token for delta in deltas for token in delta.token_ids],
            token_bytes=[shown for delta in deltas for shown in delta.token_bytes],
            scores=[score for delta in deltas for score in delta.scores],
        )

    def _shown_bytes(self, token: int, is_end: bool) -> bytes:
        params = self._params
        hidden = (
            not params.detokenize
            or (is_end and not params.include_stop_str_in_output)
            or (params.skip_special_tokens and token in self._tokenizer.special_ids)
        )
        return b"" if hidden else self._tokenizer.token_bytes(token)
