"""Builds the messages, tools and tool choice of a `Chat`."""

import itertools
from typing import Any

from jaxserve.errors import RequestError
from jaxserve.server.streaming import Json
from jaxserve.text.messages import merged, text_part


class ConversationBuilder:
    """Adjacent thoughts, texts and calls of the assistant form one turn."""

    def __init__(self) -> None:
        self._messages: list[Json] = []

    def say(self, role: str, parts: list[Json]) -> None:
        if role == "assistant" and parts:
            self._turn()["content"] += parts
        elif parts:
            self._messages.append({"role": "system" if role == "developer" else role, "content": parts})

    def think(self, thought: str) -> None:
        if thought:
            turn = self._turn()
            turn["reasoning"] = f"{turn['reasoning']}\n{thought}" if "reasoning" in turn else thought

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn().setdefault("tool_calls", []).append(call)

    def answer_call(self, call_id: str, parts: list[Json]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": parts or [text_part("")]})

    def messages(self) -> list[Json]:
        """The instructions at the start become one message. Later ones stay, so that earlier prompts stay cached."""
        leading = list(itertools.takewhile(lambda message: message["role"] == "system", self._messages))
        if not leading:
            return self._messages
        return [merged([*leading, {"content": ""}]), *self._messages[len(leading) :]]

    def _turn(self) -> Json:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": []})
        return self._messages[-1]


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def function_tool(name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool) -> Json:
    """Templates print a tool as it is, so what the client left out stays out."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def narrowed(tools: list[Any] | None, choice: Any) -> tuple[list[Any] | None, Any]:
    """A choice of `allowed_tools`, as fewer tools and a plain choice. Any other passes as it is."""
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
            names, offered = set(map(_name, allowed)), set(map(_name, tools or ()))
            if None not in names and names <= offered:
                # A tool with no name stays, to be refused as such.
                return [tool for tool in tools or () if _name(tool) in names or _name(tool) is None], mode
            raise RequestError("tool_choice allows a tool that is not a function among the tools.", "tool_choice")
        case {"type": "allowed_tools"}:
            message = 'In tool_choice, allowed_tools needs a list of tools and a mode, "auto" or "required".'
            raise RequestError(message, "tool_choice")
        case {"type": "custom"}:
            raise RequestError("In tool_choice: custom is not supported here, only on /v1/responses.", "tool_choice")
    return tools, choice


def _name(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None
