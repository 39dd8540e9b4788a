"""Turns one request's tokens into a message. A whole reply is its deltas joined, so the two cannot differ.

Text passes the thought splitter, the call parser and then the stop strings, which thus match in no thought or call.
"""

import codecs
import dataclasses
import functools
import logging

from jaxserve.engine.request import Request, TokenScore, Update
from jaxserve.text.output_spec import OutputSpec
from jaxserve.text.params import SamplingParams
from jaxserve.text.parsing.calls import CallParser, CallPiece, join_pieces
from jaxserve.text.parsing.thought import ThoughtSplitter
from jaxserve.text.stops import StopMatcher
from jaxserve.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclasses.dataclass(slots=True)
class Token:
    id: int
    shown: bytes  # empty for a token that the text leaves out
    score: TokenScore | None
    reveals_thought: bool


@dataclasses.dataclass(slots=True)
class Delta:
    content: str = ""
    reasoning: str = ""
    calls: list[CallPiece] = dataclasses.field(default_factory=list)
    tokens: list[Token] = dataclasses.field(default_factory=list)
    reasoning_tokens: int = 0
    cached_tokens: int = 0  # of the prompt; in the first delta only
    finish_reason: str | None = None  # the engine's, or tool_calls
    stop_reason: str | int | None = None


class Reply:
    def __init__(self, request: Request, params: SamplingParams, spec: OutputSpec, tokenizer: Tokenizer) -> None:
        self.request = request
        self.spec = spec
        self.prompt_scores: list[TokenScore] | None = None
        self.pooled = b""
        self.error: str | None = None
        self.error_param: str | None = None
        self.length = self.reasoning_tokens = self.cached_tokens = 0
        self._params = params
        self._tokenizer = tokenizer
        self._last = Delta()
        # The deltas' parts, without the deltas, which would give the garbage collector four objects for each token.
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._call_pieces: list[CallPiece] = []
        self._tokens: list[Token] = []
        self._unparsed: list[str] = []
        self._answer_length = 0  # The answer is the end of the unparsed text.
        # It keeps the first bytes of a character until the rest come. If the reply ends first, they are dropped.
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._thought = ThoughtSplitter(spec.thinking) if spec.thinking else None
        answer = spec.new_answer and spec.new_answer()
        self._stops = StopMatcher(params.stop_strings, params.include_stop_str_in_output, answer)
        self._calls: CallParser | None = None
        if tools := spec.tools:
            self._calls = CallParser(
                tools.format,
                tools.schemas,
                self._stops,
                parallel=tools.parallel,
                is_guided=bool(spec.guide and spec.guide.grammar),
                calls_lead=tools.required or params.structured_outputs is not None,
                fault_in=tools.fault_in,
            )

    @property
    def finished(self) -> bool:
        return self._last.finish_reason is not None

    @property
    def text(self) -> str:
        """The whole reply, unparsed."""
        text = "".join(self._unparsed)
        return text if self._stops.found is None else text[: len(text) - self._answer_length + self._stops.shown_until]

    @property
    def settled_text(self) -> str:
        """A start of `text` that no stop string can take back."""
        if self.finished or self._is_reasoning or not self._params.stop_strings:
            return self.text
        unsettled = self._answer_length - self._stops.shown_until
        return self.text[: -unsettled or None] if self._answer_length else ""

    def feed(self, update: Update) -> Delta:
        """A stop string or a faulty call finishes the reply before the engine knows: the caller must then abort it."""
        delta = Delta(cached_tokens=update.cached_tokens or 0, finish_reason=update.finish_reason)
        self.cached_tokens += delta.cached_tokens
        self._last = delta
        if update.prompt_scores is not None:
            self.prompt_scores = update.prompt_scores
        if update.pooled is not None:
            self.pooled = update.pooled
        stop = None
        for at, token in enumerate(update.token_ids):
            self.length += 1
            is_end = update.finish_reason == "stop" and at == len(update.token_ids) - 1
            shown, was_thinking, was_reasoning = self._shown_bytes(token, is_end), self._in_thought, self._is_reasoning
            stop = self._read(self._utf8.decode(shown), delta)
            delta.reasoning_tokens += was_reasoning and self._is_reasoning and not is_end
            score = update.scores[at] if update.scores else None
            delta.tokens.append(Token(token, shown, score, was_thinking or self._in_thought))
            if stop is not None:
                break
            if is_end and token != self._tokenizer.eos_id:
                delta.stop_reason = token
        self.reasoning_tokens += delta.reasoning_tokens
        if stop is None and delta.finish_reason:  # After a stop string, the engine's own ending came too late to count.
            self.error, self.error_param = update.error, update.error_param
            stop = self._read("", delta, last=True)
        if stop is not None:
            delta.finish_reason, delta.stop_reason = "stop", stop
        if self._calls and self._calls.fault and not self.error:
            delta.finish_reason, self.error, self.error_param = "error", self._calls.fault, "tools"
        if delta.calls:
            delta.calls = join_pieces(delta.calls)
            self._call_pieces += delta.calls
        self._content.append(delta.content)
        self._reasoning.append(delta.reasoning)
        self._tokens += delta.tokens
        if delta.finish_reason:
            self._finish(delta)
        return delta

    def whole(self) -> Delta:
        return dataclasses.replace(
            self._last,
            content="".join(self._content),
            reasoning="".join(self._reasoning),
            calls=join_pieces(self._call_pieces),
            reasoning_tokens=self.reasoning_tokens,
            cached_tokens=self.cached_tokens,
            tokens=list(self._tokens),
        )

    @property
    def _in_thought(self) -> bool:
        return self._thought is not None and self._thought.in_thought

    @property
    def _is_reasoning(self) -> bool:
        return self._thought is not None and self._thought.is_reasoning

    def _read(self, text: str, delta: Delta, *, last: bool = False) -> str | None:
        """Gives the stop string that the text completed, if any."""
        self._unparsed.append(text)
        if self._thought:
            reasoning, text = self._thought.feed(text, last=last)
            delta.reasoning += reasoning
        self._answer_length += len(text)
        self._stops.may_stop = self.length > self._params.min_tokens
        if self._calls:
            content, pieces = self._calls.feed(text, last=last, is_cut=last and delta.finish_reason != "stop")
            delta.calls += pieces
        else:
            content = self._stops.feed(text, self._answer_length, last=last)
        delta.content += content
        return self._stops.found

    def _finish(self, delta: Delta) -> None:
        tools = self.spec.tools
        if delta.finish_reason == "stop" and tools and not tools.named and self._calls and self._calls.made_whole_calls:
            delta.finish_reason = "tool_calls"
        if self.reasoning_tokens and not (any(self._content) or self._call_pieces):
            _explain_missing_answer(delta.finish_reason)

    def _shown_bytes(self, token: int, is_end: bool) -> bytes:
        params = self._params
        is_skipped = params.skip_special_tokens and token in self._tokenizer.special_ids
        hidden = (
            not params.detokenize
            or (is_end and not params.include_stop_str_in_output)
            or (is_skipped and token not in self.spec.markers)
        )
        return b"" if hidden else self._tokenizer.token_bytes(token)


@functools.cache  # Once for each cause is enough.
def _explain_missing_answer(finish_reason: str) -> None:
    turn_off = 'turn thinking off with chat_template_kwargs {"enable_thinking": false}'
    if finish_reason == "length":
        logger.warning(
            "A reply ran out of tokens before its answer began, so its content is null (finish_reason: length). "
            "Raise max_tokens, set thinking_token_budget, or %s.",
            turn_off,
        )
    elif finish_reason == "stop":
        logger.warning(
            "A reply ended with a thought and no answer, so its content is null (finish_reason: stop). "
            "Read its reasoning, check the request's stops, or %s.",
            turn_off,
        )
