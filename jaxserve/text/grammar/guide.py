"""Steers one reply inside the engine: leaves its thought free, holds it to a budget, then applies its grammar."""

import collections
import contextlib
import copy
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np

from jaxserve.engine.guide import Constraint
from jaxserve.engine.request import Request
from jaxserve.errors import RequestError
from jaxserve.text.grammar.distinct import Distinct, Spellings
from jaxserve.text.grammar.lark import compile_grammar
from jaxserve.text.parsing.thought import Thinking, ThoughtSplitter
from jaxserve.text.salts import salted, salted_cache

if TYPE_CHECKING:  # Only a grammar needs it, so a machine that merely checks its GPU can do without.
    from llguidance import LLMatcher, LLTokenizer

_compilations_lock = threading.Lock()
_NEWLINES_AFTER_THOUGHT = 2  # Templates put them there, so a model expects to write them before any grammar's start.


@dataclasses.dataclass(frozen=True)
class GuideSpec:
    """Plain data, since the guide is built in the engine's process."""

    grammar: str | None = None
    thinking: Thinking | None = None
    opener_id: int | None = None  # given if the model may open a thought before the grammar's first token
    budget: int | None = None
    closer_ids: tuple[int, ...] = ()
    distinct: bool = False  # whether the grammar has lists whose items must differ
    quote: str = ""  # of the strings in a call, unless they are JSON's


@dataclasses.dataclass(frozen=True, eq=False)
class Vocabulary:
    tokenizer_json: str
    size: int
    eos_id: int

    @functools.cached_property
    def tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        try:
            return LLTokenizer(self.tokenizer_json, n_vocab=self.size, eos_token=self.eos_id)
        except ValueError as error:
            raise RequestError(f"Grammars and thinking budgets cannot use this model's tokenizer: {error}") from None

    def prepare(self) -> None:
        """Builds the tokenizer now. That holds the GIL for up to a second, which no running request should see."""
        with contextlib.suppress(RequestError):  # Then only grammars are refused.
            _ = self.tokenizer

    @functools.cached_property
    def spellings(self) -> Spellings:
        return Spellings(self.tokenizer)

    def matcher(self, grammar: str) -> "LLMatcher":
        """Compiling can take a second, and releases the GIL. Recent grammars are shared: copy one to advance it."""
        with _compilations_lock:
            compilation = self._compilations(grammar)
        return compilation.matcher()

    @functools.cached_property
    def _compilations(self) -> Callable[[str], "_Compilation"]:
        return salted_cache(16)(functools.partial(_Compilation, self.tokenizer))


class _Compilation:
    """Those who want a grammar while it is being compiled wait for that, and nobody else does."""

    def __init__(self, tokenizer: "LLTokenizer", grammar: str) -> None:
        self._compile = functools.cache(functools.partial(compile_grammar, tokenizer, grammar))
        self._lock = threading.Lock()

    def matcher(self) -> "LLMatcher":
        with self._lock:
            return self._compile()


class ReplyGuide:
    def __init__(self, spec: GuideSpec, vocabulary: Vocabulary, request: Request) -> None:
        self._spec, self._vocabulary, self._end_ids = spec, vocabulary, request.sampling.end_ids
        with salted(request.cache_salt):
            self._shared = vocabulary.matcher(spec.grammar) if spec.grammar else None
        self._own: LLMatcher | None = None
        self._distinct = Distinct(vocabulary.spellings, spec.quote) if spec.distinct else None
        self._last_fork: ReplyGuide | None = None
        self._since_fork: list[int] = []  # what the matcher has consumed
        self._splitter = ThoughtSplitter(spec.thinking) if spec.thinking else None  # until the answer begins
        self._may_open = spec.opener_id is not None
        self._newlines = 0  # that may still come before the answer
        self._thought_tokens = 0
        self._recent: collections.deque[int] = collections.deque(maxlen=32)
        self._forced = list(reversed(spec.closer_ids))

    @property
    def _matcher(self) -> "LLMatcher":
        """Copied on first use, so that a request that waits or thinks holds no copy."""
        assert self._shared is not None
        self._own = self._own or self._shared.deep_copy()
        return self._own

    def constraint(self) -> Constraint:
        if self._splitter and self._splitter.in_thought:
            if self._is_over_budget():
                return Constraint(forced=self._forced[-1])
            return Constraint(banned=tuple(self._end_ids) if self._shared else ())
        if self._shared is None:
            return Constraint()
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8).copy()
        if self._matcher.is_error():
            return Constraint(
                error=f"The grammar is too complex to follow this reply: {self._matcher.get_error().splitlines()[0]}"
            )
        if self._distinct:
            _set(allowed, self._distinct.banned(self._matcher), False)
            if self._distinct.place is None or not (allowed.any() or self._matcher.is_accepting()):
                return Constraint(error="The reply could not go on without repeating an item that must be unique.")
        eos = self._vocabulary.eos_id
        _set(allowed, [eos, *self._end_ids], False)
        is_complete, can_go_on = self._matcher.is_accepting(), bool(allowed.any())
        _set(allowed, self._end_ids or [eos] * (not can_go_on), is_complete)  # With ignore_eos, EOS is the filler.
        if self._splitter:
            _set(allowed, self._tokens_before_answer(), True)
        return Constraint(allowed=allowed, must_end=is_complete and not can_go_on)

    def advance(self, token: int) -> None:
        splitter, tokenizer = self._splitter, self._vocabulary.tokenizer
        if splitter is None:
            self._consume([token])
            return
        was_thinking, text = splitter.in_thought, tokenizer.decode_bytes([token])
        if self._shared and not was_thinking and token not in self._tokens_before_answer():
            self._splitter = None
            self._consume([token])
            return
        was_reasoning = splitter.is_reasoning
        if self._is_over_budget():
            self._forced = self._forced[:-1] or list(reversed(self._spec.closer_ids))
        self._recent.append(token)
        _, answer = splitter.feed(text.decode("latin-1"))  # Markers are ASCII, so bytes will do.
        self._thought_tokens += was_reasoning and splitter.is_reasoning
        self._may_open = False
        self._newlines = _NEWLINES_AFTER_THOUGHT if was_thinking else self._newlines - len(text)
        if answer:  # A call's beginning ended the thought, or the closer's last token ran on.
            self._splitter = None
            self._consume(self._tokens_of(answer.encode("latin-1")))

    def fork(self) -> "ReplyGuide":
        forked = copy.copy(self)
        forked._own, forked._last_fork, forked._since_fork = self._own and self._spare_matcher(), None, []
        self._last_fork, self._since_fork = forked, []
        forked._splitter, forked._recent = self._splitter and self._splitter.fork(), self._recent.copy()
        forked._distinct = copy.copy(self._distinct)
        return forked

    def _spare_matcher(self) -> "LLMatcher":
        """The last fork's, brought into line if it can be: a copy takes milliseconds once the reply is long."""
        last = self._last_fork
        if (
            last
            and last._own
            and last._own.rollback(len(last._since_fork))
            and last._own.consume_tokens(self._since_fork)
        ):
            return last._own
        return self._matcher.deep_copy()

    def _tokens_of(self, ending: bytes) -> list[int]:
        """The recent tokens that spell `ending`. If it starts inside one, that part is tokenised anew."""
        tokenizer, tokens = self._vocabulary.tokenizer, list[int]()
        while self._recent and ending.endswith(text := tokenizer.decode_bytes([self._recent[-1]])) and ending:
            tokens.insert(0, self._recent.pop())
            ending = ending.removesuffix(text)
        return (tokenizer.tokenize_bytes(ending) if ending else []) + tokens

    def _is_over_budget(self) -> bool:
        budget, splitter = self._spec.budget, self._splitter
        return budget is not None and splitter is not None and splitter.is_reasoning and self._thought_tokens >= budget

    def _tokens_before_answer(self) -> list[int]:
        runs = (self._vocabulary.tokenizer.greedy_tokenize("\n" * count) for count in range(1, self._newlines + 1))
        opener = [self._spec.opener_id] if self._may_open and self._spec.opener_id is not None else []
        return opener + [run[0] for run in runs]

    def _consume(self, tokens: list[int]) -> None:
        if self._shared and not self._matcher.is_stopped():
            for token in tokens:
                if self._distinct:
                    self._distinct.advance(self._matcher, token)
                self._matcher.consume_token(token)
            self._since_fork += tokens


def _set(bits: np.ndarray, tokens: Iterable[int], value: bool) -> None:
    ids = np.fromiter(tokens, np.int64)  # A list of unique items bans thousands at a time.
    masks = (1 << (ids & 7)).astype(np.uint8)
    if value:
        np.bitwise_or.at(bits, ids >> 3, masks)
    else:
        np.bitwise_and.at(bits, ids >> 3, ~masks)
