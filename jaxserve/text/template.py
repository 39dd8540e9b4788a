"""Renders conversations with a chat template, and learns what a template is like by rendering probes."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from jaxserve.errors import RequestError
from jaxserve.text.messages import (
    Message,
    check_tools,
    merge_system_messages,
    prepare_messages,
    with_text_before_calls,
)
from jaxserve.text.notes import tool_without_notes
from jaxserve.text.tokenizer import Tokenizer

_QUESTION, _ANSWER, _RESULT = "probe-question", "probe-answer", "probe-result"


@dataclasses.dataclass(frozen=True)
class Chat:
    """A conversation, and all else that decides its prompt and how its reply is read."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tool_choice: Any = None  # as in OpenAI's API; None is "auto" if the model's calls can be parsed
    parallel_tool_calls: bool = True
    shows_tools: bool = True


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str, default_variables: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self.source = source
        self._default_variables = default_variables
        self.check_variables(default_variables)

    def check_syntax(self) -> None:
        """Any other failure may be the probe's fault, but this one would make a chat model look like a base model."""
        try:
            self._apply([{"role": "user", "content": _QUESTION}], self._default_variables)
        except RequestError as error:
            if isinstance(error.__context__, jinja2.TemplateSyntaxError):
                raise

    def check_variables(self, variables: Mapping[str, Any]) -> None:
        """These names would reach transformers as its own arguments, not the template."""
        reserved = {
            "messages",
            "conversations",
            "self",
            *inspect.signature(self._tokenizer.hf.apply_chat_template).parameters,
        }
        if clashes := sorted(reserved.intersection(variables) - {"kwargs"}):
            raise RequestError(f"chat_template_kwargs cannot set {', '.join(clashes)}.", "chat_template_kwargs")

    def render(self, chat: Chat) -> str:
        if chat.add_generation_prompt and chat.continue_final_message:
            message = "continue_final_message and add_generation_prompt cannot both be true."
            raise RequestError(message, "continue_final_message")
        knows_developer = bool(re.search("""["']developer["']""", self.source))
        messages = prepare_messages(chat.messages, keep_parts=self._takes_parts, keep_developer=knows_developer)
        if any(message["role"] == "tool" for message in messages) and self._puts_text_after_results:
            messages = with_text_before_calls(messages)
        check_tools(chat.tools or [])
        variables = dict(self._default_variables)
        if chat.reasoning_effort:
            variables |= {"reasoning_effort": chat.reasoning_effort, "enable_thinking": chat.reasoning_effort != "none"}
        self.check_variables(chat.chat_template_kwargs or {})
        variables |= {key: value for key, value in (chat.chat_template_kwargs or {}).items() if value is not None}
        variables |= {
            "tools": [*map(tool_without_notes, chat.tools)] if chat.tools and chat.shows_tools else None,
            "add_generation_prompt": chat.add_generation_prompt,
            "continue_final_message": chat.continue_final_message,
        }
        try:
            return self._apply(messages, variables)
        except RequestError:
            if not any(message["role"] == "system" for message in messages[1:]):
                raise
            return self._apply(merge_system_messages(messages), variables)

    @functools.cached_property
    def writes_bos(self) -> bool:
        """A template may start with the BOS token's text for another reason: SmolLM2's BOS opens every turn."""
        bos = self._tokenizer.hf.bos_token
        return bool(bos) and self._exchange.startswith(bos) and self._exchange.count(bos) == 1

    def ends_turns_with(self, token_ids: frozenset[int]) -> bool:
        if not self._exchange:  # It refuses the probe. Using it shows why, and skipping it would show nothing.
            return True
        ending = self._exchange.partition(_ANSWER)[2]
        return not token_ids.isdisjoint(self._tokenizer.encode(ending))

    def has_marker(self, text: str) -> bool:
        """Whether `text` shows signs of having been through this template."""
        return any(marker in text for marker in self._markers)

    @functools.cached_property
    def _markers(self) -> list[str]:
        special = self._tokenizer.special_ids.intersection(self._tokenizer.encode(self._exchange))
        between_turns = self._exchange.partition(_QUESTION)[2].partition(_ANSWER)[0].strip()  # such as [/INST]
        return [self._tokenizer.added[token_id] for token_id in special] + [between_turns] * bool(between_turns)

    @functools.cached_property
    def _exchange(self) -> str:
        return self._probe([{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}])

    @functools.cached_property
    def _takes_parts(self) -> bool:
        as_parts = self._probe([{"role": "user", "content": [{"type": "text", "text": _QUESTION}]}])
        return _QUESTION in as_parts and as_parts == self._probe([{"role": "user", "content": _QUESTION}])

    @functools.cached_property
    def _puts_text_after_results(self) -> bool:
        """Gemma 4's does. It then takes that text for the answer, ends the turn, and opens no other for the model."""
        call = {"id": "probecall", "type": "function", "function": {"name": "probe", "arguments": {}}}
        messages: list[Message] = [
            {"role": "user", "content": _QUESTION},
            {"role": "assistant", "content": _ANSWER, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": _RESULT},
        ]
        return _ANSWER in self._probe(messages).partition(_RESULT)[2]

    def _probe(self, messages: list[Message]) -> str:
        try:
            return self._apply(messages, self._default_variables)
        except RequestError:
            return ""

    def _apply(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        try:
            return self._tokenizer.hf.apply_chat_template(
                messages, chat_template=self.source, tokenize=False, **variables
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestError(f"The chat template failed: {error}", "messages") from None
