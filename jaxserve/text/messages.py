"""Checks a conversation in OpenAI's form and puts it in the form that chat templates expect."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxserve.errors import RequestError, did_you_mean
from jaxserve.text.notes import says_nothing

Message = dict[str, Any]


class ImageSource(NamedTuple):
    param: str  # where the request has it
    given: Any  # a URL; or offline a Pillow image, an array or a file's bytes


_TEXT_PARTS = ("text", "refusal")  # Each has its text under the key of that name.
_KEYS_BY_ROLE = {
    "system": (),
    "developer": (),
    "user": (),
    "assistant": ("tool_calls", "reasoning", "reasoning_content", "refusal"),
    "tool": ("tool_call_id",),
}


def prepare_messages(messages: Any, *, keep_parts: bool, keep_developer: bool) -> list[Message]:
    """The two flags say what the template understands: content as a list of parts, and the `developer` role."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message.", "messages")
    prepared = [_message(message, f"messages[{at}]", keep_parts, keep_developer) for at, message in enumerate(messages)]
    return [prepared[at] for at in _prompt_order(messages)]


def images_in(messages: Sequence[Mapping[str, Any]]) -> tuple[ImageSource, ...]:
    """Of messages that `prepare_messages` has accepted."""
    parts = (
        (f"messages[{number}].content[{at}]", part)
        for number in _prompt_order(messages)
        if isinstance(content := messages[number].get("content"), list | tuple)
        for at, part in enumerate(content)
    )
    return tuple(_image(part, where) for where, part in parts if _part(part, where)["type"] == "image")


def image_source(given: Any, where: str) -> ImageSource:
    import PIL.Image  # Text alone never needs Pillow.

    if not isinstance(given, str | bytes | np.ndarray | PIL.Image.Image):
        raise _invalid(where, f"must be a Pillow image, an array, a file's bytes or a URL, not {given!r:.100}")
    return ImageSource(where, given)


def check_tools(tools: Any) -> None:
    if not isinstance(tools, list | tuple):
        raise RequestError("tools must be a list.", "tools")
    for at, tool in enumerate(tools):
        where = f"tools[{at}]"
        function = _function_of(
            _object(tool, where, ("type", "function")), where, ("description", "parameters", "strict")
        )
        if not isinstance(function.get("parameters", {}), Mapping):
            raise _invalid(f"{where}.function.parameters", "must be a JSON schema object")
        if not isinstance(function.get("strict", False), bool):
            raise _invalid(f"{where}.function.strict", "must be true or false")


def merge_system_messages(messages: list[Message]) -> list[Message]:
    """One leading system message that holds them all, in order."""
    texts = [text_of(message["content"]) for message in messages if message["role"] == "system"]
    return [{"role": "system", "content": "\n\n".join(texts)}, *(m for m in messages if m["role"] != "system")]


def with_text_before_calls(messages: list[Message]) -> list[Message]:
    """The text beside calls that have results becomes a message of its own, ahead of them."""
    last_question = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)
    split = []
    for at, (message, following) in enumerate(itertools.pairwise(messages)):
        has_both = "tool_calls" in message and text_of(message["content"]).strip() and following["role"] == "tool"
        # Gemma's `preserve_thinking` keeps an earlier turn's thought only in a message with calls.
        if has_both and (at > last_question or not message.get("reasoning")):
            said = dict(message)
            calls = {"role": "assistant", "content": "", "tool_calls": said.pop("tool_calls")}
            split += [said, calls]
        else:
            split.append(message)
    return [*split, messages[-1]]


def text_of(content: str | Sequence[Mapping[str, str] | str] | None) -> str:
    if isinstance(content, str):
        return content
    texts = (part if isinstance(part, str) else part.get("text") for part in content or ())
    return "\n".join(text for text in texts if text is not None)


def _prompt_order(messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """Results go in the order of their calls: templates print no ids, so a model can pair them by nothing else."""
    order: list[int] = []
    for are_results, group in itertools.groupby(range(len(messages)), lambda at: messages[at]["role"] == "tool"):
        run = list(group)
        if are_results and order:
            calls = messages[order[-1]].get("tool_calls") or ()
            ranks = {call.get("id"): rank for rank, call in enumerate(calls)}
            if len(ranks) == len(calls) and all(messages[at].get("tool_call_id") in ranks for at in run):
                run.sort(key={at: ranks[messages[at].get("tool_call_id")] for at in run}.__getitem__)
        order += run
    return order


def _message(given: Any, where: str, keep_parts: bool, keep_developer: bool) -> Message:
    role = _object(given, where).get("role")
    if not isinstance(role, str) or role not in _KEYS_BY_ROLE:
        raise _invalid(f"{where}.role", f"{role!r:.100} is not supported. It may be {', '.join(_KEYS_BY_ROLE)}")
    given = _object(given, where, ("role", "content", "name", *_KEYS_BY_ROLE[role]))
    content = given.get("content", "")
    if content == "":
        content = given.get("refusal", "")
    if isinstance(content, list | tuple):
        content = [_part(part, f"{where}.content[{at}]") for at, part in enumerate(content)]
    elif not isinstance(content, str):
        raise _invalid(f"{where}.content", "must be a string, a list of parts or null")
    message: Message = {
        "role": "system" if role == "developer" and not keep_developer else role,
        "content": content if keep_parts else text_of(content),
    }
    message |= {key: _string(given, key, where) for key in ("name", "tool_call_id") if key in given}
    for key in ("reasoning_content", "reasoning"):
        if key in given:
            message["reasoning"] = message["reasoning_content"] = _string(given, key, where)
    calls = given.get("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise _invalid(f"{where}.tool_calls", "must be a list")
    if calls:
        if isinstance(content, list) and {"type": "image"} in content:  # Gemma's template puts results before content.
            raise _invalid(f"{where}.content", "cannot have an image when the message has tool_calls")
        message["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{at}]") for at, call in enumerate(calls)]
    return message


def _part(given: Any, where: str) -> dict[str, str]:
    if isinstance(given, str):
        return {"type": "text", "text": given}
    if (kind := _object(given, where).get("type")) in ("image_url", "image_pil"):
        _image(given, where)
        return {"type": "image"}
    if kind not in _TEXT_PARTS:
        medium = next((name for name in ("video", "audio") if name in str(kind)), "that")
        raise _invalid(f"{where}.type", f"must be text or image_url, not {kind!r:.100}: {medium} is not supported")
    return {"type": "text", "text": _string(_object(given, where, ("type", kind)), kind, where)}


def _image(given: Mapping[str, Any], where: str) -> ImageSource:
    kind = given["type"]
    image = _object(given, where, ("type", kind)).get(kind)
    if kind == "image_pil":
        return image_source(image, where)
    image = {"url": image} if isinstance(image, str) else image
    link = _object(image, f"{where}.image_url", ("url", "detail", "format"))
    return ImageSource(where, _string(link, "url", f"{where}.image_url"))


def _tool_call(given: Any, where: str) -> dict[str, Any]:
    call = _object(given, where, ("id", "type", "function"))
    function = _function_of(call, where, ("arguments",))
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None  # A call that was cut short must not end the whole conversation.
    identity = {"id": _string(call, "id", where)} if "id" in call else {}
    arguments = arguments if isinstance(arguments, Mapping) else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _function_of(holder: dict[str, Any], where: str, keys: tuple[str, ...]) -> dict[str, Any]:
    if holder.get("type", "function") != "function":
        raise _invalid(f"{where}.type", "must be function")
    function = _object(holder.get("function"), f"{where}.function", ("name", *keys))
    _string(function, "name", f"{where}.function")
    return function


def _object(given: Any, where: str, keys: tuple[str, ...] | None = None) -> dict[str, Any]:
    """The mapping without its nulls. With `keys`, any other key that says something is refused."""
    if not isinstance(given, Mapping):
        raise _invalid(where, "must be an object")
    present = {key: value for key, value in given.items() if value is not None}
    if keys is None:
        return present
    for key, value in present.items():
        if key not in keys and not says_nothing(key, value):
            raise RequestError(f"{where}.{key} is not supported.{did_you_mean(str(key), keys)}", f"{where}.{key}")
    return {key: value for key, value in present.items() if key in keys}


def _string(holder: dict[str, Any], key: str, where: str) -> str:
    if not isinstance(holder.get(key), str):
        raise _invalid(f"{where}.{key}", "must be a string")
    return holder[key]


def _invalid(param: str, problem: str) -> RequestError:
    return RequestError(f"{param} {problem}.", param)
