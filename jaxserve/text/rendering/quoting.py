"""Keeps a client's text from being read as control tokens, by the template or by the tokenizer.

`MARK` goes inside each token that the text spells, so that neither knows it. `Tokenizer.encode_marked` takes it out.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from jaxserve.text.messages import Message
from jaxserve.text.parsing.formats import CALL_FORMATS, THOUGHT_FORMATS, ThoughtFormat
from jaxserve.text.tokenizer import MARK, Tokenizer

_MEDIA = re.compile("image|vision|video|audio")
_FENCE = re.compile("```|~~~")
_INDENTED_BLOCK = re.compile(r"(?:\t| {2})[ \t]*+\S[^\n]*+\n\s*+\S")


def control_tokens(tokenizer: Tokenizer, template: str) -> set[str]:
    """Other added tokens are words of the vocabulary, such as runs of spaces or HTML's tags."""
    parsed = {marker for format in CALL_FORMATS.values() for marker in format.markers}
    parsed |= {marker for format in THOUGHT_FORMATS.values() for marker in (format.opener, format.closer)}
    return {
        text
        for token, text in tokenizer.added.items()
        if token in tokenizer.special_ids
        or text in parsed
        or (re.fullmatch(r"[<\[].+[>\]]", text) and (re.search("[|｜]", text) or text.replace("/", "") in template))
    }


class Quoter:
    """System and assistant messages may use the model's markers for calls and thoughts, but not those of turns."""

    def __init__(
        self, controls: Collection[str], turn_markers: Iterable[str], thought: ThoughtFormat | None, *, media: bool
    ) -> None:
        """Without `media`, placeholders for images stay tokens."""
        placeholders = set(filter(_MEDIA.search, controls))
        structure = set(turn_markers) | (placeholders if media else set())
        thinking = {thought.opener, thought.closer} if thought else set()
        self._thought = thought
        self._in_system = _pattern(structure)
        self._in_answers = _pattern(structure | thinking)  # Templates cut an answer at these.
        self._elsewhere = _pattern((set(controls) - placeholders) | structure | thinking)

    def data(self, value: Any) -> Any:
        """Tools, calls and the like."""
        return _marked(value, self._elsewhere)

    def setting(self, value: Any) -> Any:
        return _marked(value, self._in_system)

    def message(self, message: Message, *, opens_thought: bool, is_continued: bool) -> tuple[Message, list[str]]:
        """Also gives the texts that must be in the prompt. `opens_thought` is whether prompts end inside a thought."""
        role, content = message["role"], message["content"]
        own = {"system": self._in_system, "developer": self._in_system, "assistant": self._in_answers}
        pattern = own.get(role, self._elsewhere)
        texts = [content] if isinstance(content, str) else [part["text"] for part in content if "text" in part]
        thought = ""
        if role == "assistant" and texts and not message.get("reasoning"):
            thought, texts[0] = self._split_thought(texts[0], opens_thought, is_continued)
        texts = [_untrimmable(_marked(text, pattern), role) for text in texts]
        shown = iter([thought + texts[0], *texts[1:]] if texts else ())
        quoted = {
            key: _marked(value, pattern if key.startswith("reasoning") else self._elsewhere)
            for key, value in message.items()
            if key != "content"
        }
        if isinstance(content, str):
            return quoted | {"content": next(shown)}, texts
        return quoted | {
            "content": [part | {"text": next(shown)} if "text" in part else part for part in content]
        }, texts

    def _split_thought(self, text: str, opens_thought: bool, is_continued: bool) -> tuple[str, str]:
        """An unparsed reply starts with its thought, which is the template's to show or to drop."""
        if self._thought is None:
            return "", text
        opener, closer = self._thought.opener + self._thought.label, self._thought.closer
        before, closed, answer = text.partition(closer)
        lead, opened, inside = before.partition(opener)
        if opened and not lead.strip() and not inside.startswith(" ") and (closed or is_continued):
            return lead + opener + _marked(inside, self._in_answers) + closed, answer
        is_in_code = len(_FENCE.findall(before)) % 2 and len(_FENCE.findall(answer)) % 2
        if opens_thought and not (opened or is_in_code) and before.endswith("\n") and answer.startswith("\n\n"):
            return _marked(before, self._in_answers) + closer, answer
        return "", text


def _untrimmable(text: str, role: str) -> str:
    """Templates trim a text, which would change a file or move the first line of code. A mark at that end stops it."""
    if role == "tool":  # A template that trims one newline puts its own there.
        first, last = text.removeprefix("\n")[:1], text.removesuffix("\n")[-1:]
        return MARK * first.isspace() + text + MARK * last.isspace()
    return MARK + text if role in ("user", "assistant") and _INDENTED_BLOCK.match(text) else text


def _pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """At the end of a text, the template may supply a token's last character."""
    ordered = sorted((token for token in tokens if len(token) > 1), key=len, reverse=True)
    forms = (rf"{re.escape(token[:-1])}(?:{re.escape(token[-1])}|\Z)" for token in ordered)
    return re.compile("|".join(forms) or "(?!)")


def _marked(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return pattern.sub(lambda found: found[0][0] + MARK + found[0][1:], value)
    if isinstance(value, Mapping):
        return {_marked(key, pattern): _marked(item, pattern) for key, item in value.items()}
    return [_marked(item, pattern) for item in value] if isinstance(value, list | tuple) else value
