"""Tells whether an answer could end here, so that no stop string leaves one that fails its grammar."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Answer:
    """The matcher is copied and fed only when asked, since most replies never spell a stop string."""

    def __init__(self, shared: "LLMatcher", tokenizer: "LLTokenizer") -> None:
        self._shared, self._tokenizer = shared, tokenizer
        self._own: LLMatcher | None = None
        self._unread: list[str] = []

    def extend(self, text: str) -> None:
        self._unread.append(text)

    def is_whole_after(self, text: str) -> bool:
        matcher = self._own = self._own or self._shared.deep_copy()
        matcher.consume_tokens(self._tokenizer.greedy_tokenize("".join(self._unread)))
        self._unread.clear()
        tokens = self._tokenizer.greedy_tokenize(text)
        consumed = matcher.try_consume_tokens(tokens)
        is_whole = consumed == len(tokens) and matcher.is_accepting()
        matcher.rollback(consumed)
        return is_whole
