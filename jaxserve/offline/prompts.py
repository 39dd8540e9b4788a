"""Reads the prompts that the library's callers give, in vLLM's forms."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from jaxserve.errors import RequestError
from jaxserve.text.frontend import Frontend
from jaxserve.text.messages import ImageSource, image_source
from jaxserve.text.params import is_integer, without_arrays
from jaxserve.text.prompts import Prompt
from jaxserve.text.template import Chat

logger = logging.getLogger(__name__)

T = TypeVar("T")
Conversation = Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class GivenPrompt:
    content: str | list[int]
    text: str | None = None  # for `RequestOutput.prompt`
    images: tuple[ImageSource, ...] = ()
    cache_salt: str | None = None

    @classmethod
    def read(cls, prompt: Any) -> "GivenPrompt":
        if isinstance(prompt, str):
            return cls(prompt, prompt)
        if isinstance(ids := without_arrays(prompt), list | tuple):
            return cls(_token_ids(ids))
        if isinstance(prompt, Mapping):
            given = {key: value for key, value in prompt.items() if value is not None}
            for key in given.keys() - {"prompt", "prompt_token_ids", "cache_salt", "multi_modal_data"}:
                raise RequestError(f"The prompt key {key!r} is not supported in this version of jaxserve.", str(key))
            text = given["prompt"] if isinstance(given.get("prompt"), str) else None
            content = _token_ids(given["prompt_token_ids"]) if "prompt_token_ids" in given else text
            if content is not None:
                return cls(content, text, _images(given.get("multi_modal_data", {})), given.get("cache_salt"))
        forms = 'a string, {"prompt": text} or {"prompt_token_ids": ids}'
        raise RequestError(f"A prompt must be {forms}, not {prompt!r:.100}.", "prompts")

    def as_message(self, *, with_images: bool = True) -> Conversation:
        parts = [{"type": "image_pil", "image_pil": image.given} for image in self.images if with_images]
        return [{"role": "user", "content": [*parts, self.content] if parts else self.content}]


class PromptReader:
    """Plain text for a chat model becomes a user's message, with one notice."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._said_templated = False

    def prompt(self, given: GivenPrompt, *, raw: bool, priority: int = 0) -> Prompt:
        made = self._templated(given, raw)
        return dataclasses.replace(made, images=given.images, cache_salt=given.cache_salt, priority=priority)

    def _templated(self, given: GivenPrompt, raw: bool) -> Prompt:
        frontend, builder, content = self._frontend, self._frontend.prompts, given.content
        if raw or not isinstance(content, str) or not builder.is_chat_tuned:
            return Prompt(content, is_parsed=not raw and builder.is_chat_tuned, marks_images=True)
        if builder.is_templated(content):
            return Prompt(content, is_chat=True, is_parsed=True, marks_images=True)
        if not self._said_templated:
            self._said_templated = True
            logger.warning(
                "This is a chat model, so plain text is sent as a user's message. Pass raw=True to send it as it is."
            )
        marks = bool(given.images) and frontend.images.marker_for(given.images, frontend.limits) in content
        return builder.chat(Chat(given.as_message(with_images=not marks), marks_images=marks))


def as_list(prompts: Any) -> list[Any]:
    return [prompts] if isinstance(prompts, str | Mapping) else list(without_arrays(prompts))


def for_each_prompt(function: Callable[..., T], *columns: Sequence[Any]) -> list[T]:
    """`map`, with the prompt's index in any error about one of several."""
    results = []
    for index, row in enumerate(zip(*columns, strict=True)):
        try:
            results.append(function(*row))
        except RequestError as error:
            if len(columns[0]) > 1:
                error.args = (f"Prompt {index}: {error}",)
            raise
    return results


def one_for_each(given: Any, count: int, kind: Any, param: str, described: str) -> list[Any]:
    each = list(given) if isinstance(given, list | tuple) else [given] * count
    if len(each) != count or not all(isinstance(one, kind) for one in each):
        raise RequestError(f"{param} must be one {described}, or one for each of the {count} prompts.", param)
    return each


def params_for_each(given: Any, count: int, kind: type[T], param: str) -> list[T]:
    return one_for_each(kind() if given is None else given, count, kind, param, kind.__name__)


def _token_ids(given: Any) -> list[int]:
    ids = without_arrays(given)
    if isinstance(ids, str) or not hasattr(ids, "__iter__"):
        raise RequestError(f"prompt_token_ids must be a list or an array, not {given!r:.100}.", "prompt_token_ids")
    ids = list(ids)
    for token in ids:
        if not is_integer(token):
            message = f"prompt_token_ids must be a flat list or array of integers, and it holds {token!r:.100}."
            raise RequestError(message, "prompt_token_ids")
    return ids


def _images(data: Any) -> tuple[ImageSource, ...]:
    if not isinstance(data, Mapping):
        raise RequestError('multi_modal_data must be {"image": an image or a list of them}.', "multi_modal_data")
    for kind in data.keys() - {"image"}:
        raise RequestError(f"multi_modal_data has {kind}, which is not supported. Only image is.", "multi_modal_data")
    given = data.get("image")
    each = given if isinstance(given, list | tuple) else [] if given is None else [given]
    return tuple(image_source(image, f"multi_modal_data.image[{at}]") for at, image in enumerate(each))
