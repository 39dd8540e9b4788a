"""Writes llguidance's dialect of Lark, and compiles it."""

import concurrent.futures
import contextlib
import functools
import itertools
import json
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:  # Only a grammar needs it, so a machine that merely checks its GPU can do without.
    from llguidance import LLMatcher, LLTokenizer

ANY_TEXT = "/(?s:.*)/"
NOTHING = "/[a&&b]/"
ANY_BYTES = f"(~{NOTHING})"  # llguidance sees at once that its complement is empty, and would search that of ANY_TEXT.
# llguidance recurses along a chain of rules or references, and overflowing its stack would end the process.
LONGEST_SOURCE, LONGEST_GRAMMAR, _STACK_BYTES = 1 << 20, 1 << 22, 1 << 30
_stack_size_lock = threading.Lock()


class UnenforceableError(Exception):
    """Names what a schema, a pattern or a grammar has that a reply cannot be held to."""


class LimitError(UnenforceableError):
    """It is past a stated limit."""


def refuse(what: str) -> NoReturn:
    raise UnenforceableError(what)


class Rules:
    """A grammar in the making. A terminal is matched as one regex, and may use `&` and `~`; a rule may recurse."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}

    def reserve(self, prefix: str = "r") -> str:
        self.lines.append("")
        return f"{prefix}_{len(self.lines) - 1}"

    def define(self, name: str, body: str, attributes: str = "") -> str:
        self.lines[int(name.rpartition("_")[2])] = f"{name}{attributes}: {body}"
        return name

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def either(self, options: list[str]) -> str:
        """A terminal, unless an option has a token, which none can hold."""
        body = " | ".join(options)
        return self.rule(body) if "<[" in body else self.terminal(body)

    @contextlib.contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        lines, names = len(self.lines), len(self._names)
        try:
            yield
        except Exception:
            self.lines, self._names = self.lines[:lines], dict(itertools.islice(self._names.items(), names))
            raise

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self.lines])

    def _named(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.define(self.reserve(prefix), body)
        return self._names[prefix, body]


def lark_text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def lark_regex(pattern: str) -> str:
    """Slashes and line breaks would end Lark's literal. Escapes that are there already are left alone."""
    escaped, characters = [], iter(pattern)
    for character in characters:
        if character == "\\":
            character = next(characters, "")
            escaped.append(r"\n" if character == "\n" else "\\" + character)
        else:
            escaped.append({"/": r"\/", "\n": r"\n", "\r": r"\r"}.get(character, character))
    return f"/{''.join(escaped)}/" if escaped else '""'


def text_without(marker: str) -> str:
    return f"({ANY_TEXT} & ~({ANY_BYTES} {lark_text(marker)} {ANY_BYTES}))"


def compile_grammar(tokenizer: "LLTokenizer", grammar: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    # The defaults would end a reply in the middle of an object with some hundreds of optional properties.
    limits = LLParserLimits(
        max_items_in_row=100_000,
        step_max_items=1_000_000,
        initial_lexer_fuel=10_000_000,
        step_lexer_fuel=5_000_000,
        verbose_errors=False,
    )

    def work() -> LLMatcher:
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Some faults show only now, and the first mask is the slowest.
        return matcher

    with concurrent.futures.ThreadPoolExecutor(1) as deep_thread:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)  # Only the pages that are touched take memory.
            try:
                compiling = deep_thread.submit(work)
            finally:
                threading.stack_size(usual)
        return compiling.result()


class Language:
    """The texts that a terminal matches. Unlike Python's `re`, it tests one in linear time."""

    def __init__(self, rules: Rules, terminal: str) -> None:
        # With a first character that is always there, only a fault can make the first mask fail.
        start = rules.terminal(f'"!" | ">" {terminal}')
        self._matcher = compile_grammar(_byte_tokenizer(), rules.grammar(start))
        if self._matcher.is_error():
            raise UnenforceableError("a pattern that is malformed or too complex")
        self.is_empty = not self._matcher.deep_copy().try_consume_tokens([ord(">")])

    def __contains__(self, text: str) -> bool:
        matcher, tokens = self._matcher.deep_copy(), list(f">{text}".encode(errors="replace"))
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@functools.cache
def _byte_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
