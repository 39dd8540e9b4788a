"""A request to OpenAI's Responses API, and what it means."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import pydantic
import pydantic_core

from jaxserve.errors import RequestError
from jaxserve.server.api.body import ANY, Strict
from jaxserve.server.api.responses.tools import FREE_TEXT, AnyTool, HostedTool, Offered, offered_tools, shown_name
from jaxserve.server.api.shared.agent_body import BY_TYPE, AgentBody, History, Items, Parts
from jaxserve.server.api.shared.conversation import ConversationBuilder, image_part, named_choice, narrowed
from jaxserve.server.api.shared.openai_body import ReasoningEffort
from jaxserve.server.request import GenerationRequest
from jaxserve.server.store import StoredResponse
from jaxserve.server.streaming import Json
from jaxserve.text.grammar.structured import StructuredOutputsParams
from jaxserve.text.messages import text_part
from jaxserve.text.template import Chat


class TextPart(History):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str

    def as_part(self) -> Json:
        return text_part(self.text)


class RefusalPart(History):
    type: Literal["refusal"]
    refusal: str

    def as_part(self) -> Json:
        return text_part(self.refusal)


class ImagePart(History):
    tolerated: ClassVar[dict[str, Any]] = {"file_id": ""}

    type: Literal["input_image"]
    image_url: str

    def as_part(self) -> Json:
        return image_part(self.image_url)


class MessageItem(History):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts[TextPart | RefusalPart | ImagePart]

    def add_to(self, conversation: ConversationBuilder) -> None:
        conversation.say(self.role, [part.as_part() for part in self.content])


class ReasoningItem(History):
    type: Literal["reasoning"]
    content: Items[TextPart] | None = None
    summary: Items[TextPart] | None = None

    def add_to(self, conversation: ConversationBuilder) -> None:
        for part in self.content or self.summary or ():
            conversation.think(part.text)


class CallItem(History):
    tolerated: ClassVar[dict[str, Any]] = {"async": False}

    call_id: str
    namespace: str | None = None
    name: str


class FunctionCallItem(CallItem):
    type: Literal["function_call"]
    arguments: str

    def add_to(self, conversation: ConversationBuilder) -> None:
        conversation.call(self.call_id, shown_name(self.namespace, self.name), self.arguments)


class CustomCallItem(CallItem):
    type: Literal["custom_tool_call"]
    input: str

    def add_to(self, conversation: ConversationBuilder) -> None:
        conversation.call(self.call_id, shown_name(self.namespace, self.name), {FREE_TEXT: self.input})


class CallOutputItem(History):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Parts[TextPart | ImagePart]

    def add_to(self, conversation: ConversationBuilder) -> None:
        conversation.answer_call(self.call_id, [part.as_part() for part in self.output])


class ToolsItem(History):
    type: Literal["additional_tools"]
    tools: Items[Annotated[AnyTool, BY_TYPE]]

    def add_to(self, conversation: ConversationBuilder) -> None:
        """Templates have one place for all tools."""


AnyItem = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem | ToolsItem
_ITEMS = pydantic.TypeAdapter[list[AnyItem]](list[Annotated[AnyItem, BY_TYPE]])


def last_question(items: Sequence[AnyItem]) -> int:
    """The place of the user's last message, or -1."""
    asked = (at for at, item in enumerate(items) if isinstance(item, MessageItem) and item.role == "user")
    return max(asked, default=-1)


class Reasoning(Strict):
    # The whole thought is given in place of a summary.
    tolerated: ClassVar[dict[str, Any]] = {"generate_summary": ANY, "mode": "standard", "experimental": {}}

    effort: ReasoningEffort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class CacheOptions(Strict):
    tolerated: ClassVar[dict[str, Any]] = {"mode": ANY, "ttl": ANY, "comparison_response_id": ANY, "prewarm": False}


class ImageOptions(Strict):
    context_compression: Literal["auto", "disabled"] = "auto"


class TextFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = pydantic.Field(default=None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool = True  # It is always strict.

    def constraint(self) -> StructuredOutputsParams | None:
        if (self.type == "json_schema") == (self.json_schema is None):
            raise RequestError("text.format needs a schema if, and only if, its type is json_schema.", "text.format")
        if self.type == "text":
            return None
        return StructuredOutputsParams(json=self.json_schema, json_object=self.type == "json_object")


class TextOptions(Strict):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["low", "medium", "high"] | None = None


class ResponsesBody(AgentBody):
    model_config = pydantic.ConfigDict(
        json_schema_extra={"anyOf": [{"required": ["input"]}, {"required": ["instructions"]}]}
    )
    tolerated: ClassVar[dict[str, Any]] = AgentBody.tolerated | {
        "background": False,
        "top_logprobs": 0,
        "context_management": [],
        **dict.fromkeys(("conversation", "prompt", "moderation", "background_options")),
        **dict.fromkeys(("client_metadata", "access_programs", "storage_routing", "stream_options"), ANY),
    }
    own_names: ClassVar[dict[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
        "structured_outputs": "text.format",
        "response_format": "text.format",
    }

    input: Items[Annotated[AnyItem, BY_TYPE]] = pydantic.Field([])
    previous_response_id: str | None = None
    store: bool | None = None  # By default it is stored, as at OpenAI.
    metadata: dict[str, Any] = pydantic.Field({})  # It is only given back.
    instructions: str | None = None
    tools: Items[Annotated[AnyTool, BY_TYPE]] = pydantic.Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    max_output_tokens: int | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    prompt_cache_options: CacheOptions | None = None
    image: ImageOptions | None = None
    # What these ask for belongs to encrypted thoughts, hosted tools and OpenAI's own records. Replies have none.
    include: Items[str] = pydantic.Field([])
    max_tool_calls: int | None = None

    @pydantic.field_validator("input", mode="before", json_schema_input_type=str | list[AnyItem])
    @classmethod
    def _spell_out_messages(cls, given: Any) -> Any:
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if not isinstance(items, list):
            return given
        return [_spelt_out(item) if isinstance(item, dict) else item for item in items]

    def after(self, earlier: StoredResponse) -> "ResponsesBody":
        """With that response's input and output ahead of its own input. Instructions and tools do not carry over."""
        items = pydantic_core.from_json(earlier.input) + pydantic_core.from_json(earlier.response)["output"]
        return self.model_copy(update={"input": _ITEMS.validate_python(items) + self.input})

    def dump_input(self) -> bytes:
        return _ITEMS.dump_json(self.input, by_alias=True, exclude_unset=True)

    @functools.cached_property
    def offered(self) -> dict[str, Offered]:
        """A later definition replaces an earlier one."""
        lists = [self.tools, *(item.tools for item in self.input if isinstance(item, ToolsItem))]
        return {name: offered for tools in lists for name, offered in offered_tools(tools).items()}

    def to_request(self) -> GenerationRequest:
        if "message.output_text.logprobs" in self.include:
            raise RequestError("In include: logprobs are not supported here, only on /v1/chat/completions.", "include")
        params = self._params(self.max_output_tokens, structured_outputs=self.text.format.constraint())
        return self._request([self.to_chat()], params)

    def to_chat(self) -> Chat:
        conversation = ConversationBuilder()
        if self.instructions:
            conversation.say("system", [text_part(self.instructions)])
        thoughts_from = last_question(self.input) if self.reasoning.context == "current_turn" else 0
        for at, item in enumerate(self.input):
            if at >= thoughts_from or not isinstance(item, ReasoningItem):
                item.add_to(conversation)
        variables: Json = {"verbosity": self.text.verbosity} if self.text.verbosity else {}
        if self.reasoning.context == "all_turns":
            variables["preserve_thinking"] = True
        functions = [offered.tool.as_function(name) for name, offered in self.offered.items()]
        tools, choice = narrowed(functions, self._tool_choice())
        return Chat(
            conversation.messages(),
            tools,
            chat_template_kwargs=variables | self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            format_description=None if self.text.format.json_schema is None else self.text.format.description,
        )

    def _tool_choice(self) -> Any:
        """A hosted tool is left out where the model has others. A request that depends on one is refused."""
        match self.tool_choice:
            case "none":
                return "none"
            case str(mode):
                if not self.offered and (hosted := [tool for tool in self.tools if isinstance(tool, HostedTool)]):
                    raise _needs_hosted(hosted[0].type, "tools")
                return mode
            case {"type": "allowed_tools", "tools": [*tools]}:
                own = [choice for choice in map(_named, tools) if choice]
                if tools and not own:
                    raise _needs_hosted(tools[0]["type"], "tool_choice")
                allowed = {"mode": self.tool_choice.get("mode"), "tools": own}
                return {"type": "allowed_tools", "allowed_tools": allowed}
        if choice := _named(self.tool_choice):
            return choice
        raise _needs_hosted(self.tool_choice["type"], "tool_choice")


def _spelt_out(item: Json) -> Json:
    """The SDKs let a message, and a reference to a stored item, go without their type."""
    kind = item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message")
    is_empty = kind == "message" and item.get("content", "") is None
    return item | {"type": kind} | ({"content": []} if is_empty else {})


def _named(choice: Any) -> Json | None:
    """As the chat route names a tool, or None for a hosted one."""
    match choice:
        case {"type": "function" | "custom", "name": str(name)}:
            return named_choice(shown_name(choice.get("namespace"), name))
        case {"type": str(kind)} if kind not in ("function", "custom", "allowed_tools"):
            return None
    message = 'tool_choice must be "none", "auto", "required", allowed_tools, or the type and name of a tool.'
    raise RequestError(message, "tool_choice")


def _needs_hosted(kind: str, param: str) -> RequestError:
    problem = f"In {param}: {kind:.100} is not supported, and this request depends on it."
    return RequestError(f"{problem} jaxserve has no hosted or built-in tools: offer a function of your own.", param)
