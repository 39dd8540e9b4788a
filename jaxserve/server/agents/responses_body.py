"""A request to OpenAI's Responses API, and the chat request that it means."""

import functools
from typing import Annotated, Any, ClassVar, Literal

import pydantic

from jaxserve.errors import RequestError
from jaxserve.server.agents.body import BY_TYPE, AgentBody, History, Items, Parts
from jaxserve.server.agents.conversation import Conversation, image_part, named_choice, text_part
from jaxserve.server.agents.responses_tools import FREE_TEXT, AnyTool, Offered, offered_tools, shown_name
from jaxserve.server.bodies import Strict
from jaxserve.server.responses import Json


class TextPart(History):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str

    def as_part(self) -> Json:
        return text_part(self.text)


class ImagePart(History):
    type: Literal["input_image"]
    image_url: str

    def as_part(self) -> Json:
        return image_part(self.image_url)


class MessageItem(History):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts[TextPart | ImagePart]

    def add_to(self, conversation: Conversation) -> None:
        conversation.say(self.role, [part.as_part() for part in self.content])


class ReasoningItem(History):
    type: Literal["reasoning"]
    content: Items[TextPart] | None = None
    summary: Items[TextPart] | None = None

    def add_to(self, conversation: Conversation) -> None:
        for part in self.content or self.summary or ():
            conversation.think(part.text)


class FunctionCallItem(History):
    type: Literal["function_call"]
    call_id: str
    namespace: str | None = None
    name: str
    arguments: str

    def add_to(self, conversation: Conversation) -> None:
        conversation.call(self.call_id, shown_name(self.namespace, self.name), self.arguments)


class CustomCallItem(History):
    type: Literal["custom_tool_call"]
    call_id: str
    namespace: str | None = None
    name: str
    input: str

    def add_to(self, conversation: Conversation) -> None:
        conversation.call(self.call_id, shown_name(self.namespace, self.name), {FREE_TEXT: self.input})


class CallOutputItem(History):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Parts[TextPart | ImagePart]

    def add_to(self, conversation: Conversation) -> None:
        conversation.answer_call(self.call_id, [part.as_part() for part in self.output])


AnyItem = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem


class Reasoning(Strict):
    effort: str | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None  # The whole thought is given instead.


class TextFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = pydantic.Field(None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool = True  # It is always strict.

    def as_chat(self) -> Json:
        return {"type": self.type, "json_schema": None if self.json_schema is None else {"schema": self.json_schema}}


class TextOptions(Strict):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ResponsesBody(AgentBody):
    tolerated: ClassVar[dict[str, Any]] = AgentBody.tolerated | {
        "background": False,
        "truncation": "disabled",
        "top_logprobs": 0,
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "context_management")),
    }
    own_names: ClassVar[dict[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
        "response_format": "text.format",
    }

    input: Items[Annotated[AnyItem, BY_TYPE]]
    instructions: str | None = None
    tools: Items[Annotated[AnyTool, BY_TYPE]] = pydantic.Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    max_output_tokens: int | None = None
    # What these ask for belongs to encrypted thoughts, hosted tools and OpenAI's own records. Replies have none.
    include: Items[str] = pydantic.Field([])
    max_tool_calls: int | None = None
    stream_options: dict[Literal["include_obfuscation"], bool] = pydantic.Field({})
    client_metadata: Any = None

    @pydantic.field_validator("input", mode="before", json_schema_input_type=str | list[AnyItem])
    @classmethod
    def _spell_out_messages(cls, given: Any) -> Any:
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if not isinstance(items, list):
            return given
        return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]

    @functools.cached_property
    def offered(self) -> dict[str, Offered]:
        return offered_tools(self.tools)

    def chat_fields(self) -> Json:
        if "message.output_text.logprobs" in self.include:
            raise RequestError("include cannot ask for logprobs here. /v1/chat/completions gives them.", "include")
        conversation = Conversation()
        if self.instructions:
            conversation.say("system", [text_part(self.instructions)])
        for item in self.input:
            item.add_to(conversation)
        return {
            "messages": conversation.messages(),
            "tools": [offered.tool.as_function(name) for name, offered in self.offered.items()],
            "tool_choice": self._tool_choice(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
            "chat_template_kwargs": {"verbosity": self.text.verbosity} | self.chat_template_kwargs,
            "response_format": self.text.format and self.text.format.as_chat(),
        }

    def _tool_choice(self) -> Any:
        match self.tool_choice:
            case str():
                return self.tool_choice
            case {"type": "function" | "custom", "name": str(name)}:
                return named_choice(shown_name(self.tool_choice.get("namespace"), name))
        message = 'tool_choice must be "none", "auto", "required", or the type and name of a function or custom tool.'
        raise RequestError(f"{message} A hosted tool cannot be forced.", "tool_choice")
