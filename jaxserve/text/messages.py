"""Checks a conversation in OpenAI's form and puts it in the form that chat templates expect."""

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


# The key that holds the text, by the part's type. Clients carry histories over from the Responses and Messages APIs.
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_THOUGHT_PARTS = ("thinking", "reasoning")  # Each has its text under the key of that name.
_KEYS_BY_ROLE = {
    "system": (),
    "developer": (),
    "user": (),
    "assistant": ("tool_calls", "reasoning", "reasoning_content", "refusal"),
    "tool": ("tool_call_id",),
}


def read_messages(messages: Any, *, keep_developer: bool) -> list[Message]:
    """Each message also has `param`, its place in the request, and each image its `source`."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message.", "messages")
    return [_message(message, f"messages[{at}]", keep_developer) for at, message in enumerate(messages)]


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


def merged(messages: Sequence[Message]) -> Message:
    """One message in the role of the first, with the content, thoughts and calls of all."""
    if len(messages) == 1:
        return messages[0]
    whole = dict(messages[0])
    parts = [part for message in messages for part in parts_of(message["content"])]
    texts = filter(None, (text_of(message["content"]) for message in messages))
    whole["content"] = "\n\n".join(texts) if all(part["type"] == "text" for part in parts) else parts
    if thoughts := [message["reasoning"] for message in messages if message.get("reasoning")]:
        whole["reasoning"] = whole["reasoning_content"] = "\n\n".join(thoughts)
    if calls := [call for message in messages for call in message.get("tool_calls", ())]:
        whole["tool_calls"] = calls
    return whole


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def parts_of(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [text_part(content)] if isinstance(content, str) else content


def text_of(content: str | Sequence[Mapping[str, str] | str] | None) -> str:
    if isinstance(content, str):
        return content
    texts = (part if isinstance(part, str) else part.get("text") for part in content or ())
    return "\n".join(text for text in texts if text is not None)


def _message(given: Any, where: str, keep_developer: bool) -> Message:
    role = _object(given, where).get("role")
    if not isinstance(role, str) or role not in _KEYS_BY_ROLE:
        raise _invalid(f"{where}.role", f"{role!r:.100} is not supported. It may be {', '.join(_KEYS_BY_ROLE)}")
    given = _object(given, where, ("role", "content", "name", *_KEYS_BY_ROLE[role]))
    content = given.get("content", "")
    if content == "":
        content = given.get("refusal", "")
    thoughts = []
    if isinstance(content, list | tuple):
        parts = [_part(part, f"{where}.content[{at}]", role) for at, part in enumerate(content)]
        content = [part for part in parts if part["type"] != "thought"]
        thoughts = [part["text"] for part in parts if part["type"] == "thought"]
    elif not isinstance(content, str):
        raise _invalid(f"{where}.content", "must be a string, a list of parts or null")
    message: Message = {
        "role": "system" if role == "developer" and not keep_developer else role,
        "content": content,
        "param": where,
    }
    message |= {key: _string(given, key, where) for key in ("name", "tool_call_id") if key in given}
    for key in ("reasoning_content", "reasoning"):
        if key in given:
            message["reasoning"] = message["reasoning_content"] = _string(given, key, where)
    if any(thoughts) and message.get("reasoning") not in (*thoughts, "".join(thoughts)):  # Some send it both ways.
        thoughts.insert(0, message.get("reasoning"))
    if any(thoughts):
        message["reasoning"] = message["reasoning_content"] = "\n".join(filter(None, thoughts))
    calls = given.get("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise _invalid(f"{where}.tool_calls", "must be a list")
    if calls:
        message["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{at}]") for at, call in enumerate(calls)]
    return message


def _part(given: Any, where: str, role: str) -> dict[str, Any]:
    if isinstance(given, str):
        return text_part(given)
    if (kind := _object(given, where).get("type")) in ("image_url", "image_pil"):
        return {"type": "image", "source": _image(given, where)}
    if kind in _THOUGHT_PARTS and role == "assistant":
        return {"type": "thought", "text": _string(_object(given, where, ("type", kind, "signature")), kind, where)}
    if not isinstance(kind, str) or not (key := _TEXT_PARTS.get(kind)):
        medium = next((name for name in ("video", "audio") if name in str(kind)), "that")
        raise _invalid(f"{where}.type", f"must be text or image_url, not {kind!r:.100}: {medium} is not supported")
    return text_part(_string(_object(given, where, ("type", key)), key, where))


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
    identity = {"id": _string(call, "id", where)} if "id" in call else {}
    arguments = _arguments(function.get("arguments", {}))
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _arguments(given: Any) -> Mapping[str, Any] | str:
    """An object, or else the text that was sent: a call that was cut short must not end the whole conversation."""
    if not isinstance(given, str):
        return given if isinstance(given, Mapping) else json.dumps(given, ensure_ascii=False, default=str)
    try:
        arguments = json.loads(given.strip() or "{}", object_pairs_hook=_without_loss)
        json.dumps(arguments, ensure_ascii=False).encode()  # An escape may stand for half of a character.
    except (ValueError, RecursionError):
        return given
    return arguments if isinstance(arguments, dict) else given


def _without_loss(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return members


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
