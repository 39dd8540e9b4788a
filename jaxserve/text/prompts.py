"""Builds prompts: the one path from text or a conversation to token ids."""

import dataclasses
import functools
import logging
import math
from pathlib import Path

from jaxserve.config import EngineConfig
from jaxserve.engine.request import Adapter
from jaxserve.errors import RequestError, StartupError
from jaxserve.text.damage import is_jinja
from jaxserve.text.messages import ImageSource
from jaxserve.text.parsing.formats import CALL_FORMATS, ThoughtFormat
from jaxserve.text.template import Chat, ChatTemplate
from jaxserve.text.tokenizer import MARK, Tokenizer
from jaxserve.weights.hub import read_text

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Prompt:
    """Text is tokenised late, so that one that cannot possibly fit is refused without the work."""

    content: str | list[int]
    add_special_tokens: bool = True
    is_chat: bool = False  # whether it has been through the template, here or before
    chat: Chat | None = None  # what it was rendered from
    is_parsed: bool = False  # whether a thought is looked for in the reply
    cache_salt: str | None = None
    priority: int = 0
    images: tuple[ImageSource, ...] = ()
    marks_images: bool = False  # whether the caller wrote their placeholders, and not the template
    marked: str | None = None  # the content with its `MARK`s, if it has any
    adapter: Adapter | None = None
    is_pooled: bool = False  # whether it is for a vector or a score


class PromptBuilder:
    longest_text: float = math.inf  # in characters; a server sets it

    def __init__(self, config: EngineConfig, tokenizer: Tokenizer, end_ids: frozenset[int], model_type: str) -> None:
        self._tokenizer = tokenizer
        self._end_ids = end_ids
        # Every Gemma needs a BOS, and one with no template has no file that says so.
        self._is_gemma = model_type.startswith("gemma")
        self._joins_parts = config.chat_template_content_format == "string"
        self._variables = config.default_chat_template_kwargs
        self._call_format = CALL_FORMATS.get(config.tool_call_parser or "", CALL_FORMATS["hermes"])
        sources = _read_template(config.chat_template) if config.chat_template else tokenizer.hf.chat_template
        if not isinstance(sources, dict):
            sources = {"default": sources} if sources else {}
        try:
            self._templates = {name: self._new_template(text) for name, text in sources.items()}
            for template in self._templates.values():
                template.check_defaults()
        except RequestError as error:
            raise StartupError(f"The chat template or --default-chat-template-kwargs is invalid. {error}") from None
        for name in set(self._variables).difference(*(each.variables.read for each in self._templates.values())):
            logger.info("--default-chat-template-kwargs has %s, which this chat template has no use for.", name)
        self.source = "".join(sources.values())
        self.default_source: str | None = sources.get("default")
        self._template = self._templates.get("default")

    def chat(self, chat: Chat, *, add_special_tokens: bool = False) -> Prompt:
        try:
            marked, images = self._template_for(chat).render(chat)
        except RecursionError:
            raise RequestError("The conversation holds a value that is nested too deeply.", "messages") from None
        return Prompt(
            marked.replace(MARK, ""),
            add_special_tokens,
            is_chat=True,
            chat=chat,
            is_parsed=True,
            images=images,
            marks_images=chat.marks_images,
            marked=marked if MARK in marked else None,
        )

    def invites_thought(self, prompt: Prompt, format: ThoughtFormat) -> bool:
        """Whether a model may think after a prompt that neither opens nor closes a thought."""
        if prompt.chat is None:
            return format.is_in(self.source)
        template = self._template_for(prompt.chat)
        if "enable_thinking" not in template.source:
            return format.is_in(template.source)
        switched_off = {**(prompt.chat.chat_template_kwargs or {}), "enable_thinking": False}
        without = template.render(dataclasses.replace(prompt.chat, chat_template_kwargs=switched_off))
        return without.marked != (prompt.marked or prompt.content)

    @functools.cached_property
    def is_chat_tuned(self) -> bool:
        """A base model may ship a template too, but it has not learnt to stop at the end of a turn."""
        return self._template is not None and self._template.ends_turns_with(self._end_ids)

    def is_templated(self, text: str) -> bool:
        return self._template is not None and self._template.has_marker(text)

    def token_ids(self, prompt: Prompt) -> list[int]:
        if not isinstance(prompt.content, str):
            return prompt.content
        text = prompt.marked or prompt.content
        if len(text) > self.longest_text:
            limit = f"at most {self.longest_text} characters, not {len(text)}"
            message = f"Whatever the maximum context length, the text of a prompt may have {limit}."
            raise RequestError(message, "messages" if prompt.is_chat else "prompt")
        encode = self._tokenizer.encode_marked if prompt.marked else self._tokenizer.encode
        ids = encode(text, add_special_tokens=prompt.add_special_tokens)
        if not prompt.add_special_tokens or self._bos is None:
            return ids
        start = next((at for at, token in enumerate(ids) if token != self._bos), len(ids))
        return [self._bos, *ids[start:]]

    def _new_template(self, source: str) -> ChatTemplate:
        return ChatTemplate(
            self._tokenizer, source, self._variables, self._end_ids, self._call_format, self._joins_parts
        )

    def _template_for(self, chat: Chat) -> ChatTemplate:
        template = self._templates.get("tool_use", self._template) if chat.tools else self._template
        if chat.chat_template:
            if not is_jinja(chat.chat_template):
                raise RequestError("chat_template must be the template's own text, not a file's name.", "chat_template")
            template = self._new_template(chat.chat_template)
        if template is None:
            message = "This model has no chat template. Give it one with --chat-template, or send a plain prompt."
            raise RequestError(message, "messages")
        return template

    @functools.cached_property
    def _bos(self) -> int | None:
        """The BOS, if the model needs one. Many name one that they never use; some leave it to the template."""
        bos = self._tokenizer.bos_id
        tokenizer_adds = self._tokenizer.encode("a", add_special_tokens=True)[:1] == [bos]
        template_adds = self._template is not None and self._template.writes_bos
        return bos if tokenizer_adds or template_adds or self._is_gemma else None


def _read_template(given: str) -> str:
    if is_jinja(given):
        return given
    try:
        return read_text(Path(given).expanduser())
    except ValueError as error:
        raise StartupError(f"--chat-template is neither a template nor a file that can be read: {error}") from None
