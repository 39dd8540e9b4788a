"""A request to Anthropic's Messages API, and what it means."""

import base64
import hashlib
import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import pydantic

from jaxserve.errors import RequestError
from jaxserve.server.api.body import ANY, Strict
from jaxserve.server.api.messages.content import Content, TextBlock, ToolReference, parts_of
from jaxserve.server.api.shared.agent_body import BY_TYPE, AgentBody, Callers, History, Items, Parts
from jaxserve.server.api.shared.conversation import ConversationBuilder, function_tool, named_choice
from jaxserve.server.request import GenerationRequest
from jaxserve.server.streaming import Json
from jaxserve.text.grammar.structured import StructuredOutputsParams
from jaxserve.text.messages import text_part
from jaxserve.text.template import Chat

_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header.*\n?")  # It varies, and would defeat the prefix cache.
_HOLDS_THOUGHT = "jaxserve:"


def signature_of(thought: str, *, holds_it: bool) -> str:
    """A thought that is not shown travels in its signature, so that the next turn has it."""
    if holds_it:
        return _HOLDS_THOUGHT + base64.b64encode(thought.encode()).decode()
    return hashlib.sha256(thought.encode()).hexdigest()


class ThinkingBlock(History):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""

    @property
    def thought(self) -> str:
        if self.thinking or not self.signature.startswith(_HOLDS_THOUGHT):
            return self.thinking
        try:
            return base64.b64decode(self.signature.removeprefix(_HOLDS_THOUGHT), validate=True).decode()
        except ValueError:
            raise RequestError("The signature of a thinking block has been altered.", "messages") from None


class ToolUseBlock(History):
    tolerated: ClassVar[dict[str, Any]] = {"toolset_name": None}

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(History):
    tolerated: ClassVar[dict[str, Any]] = ToolUseBlock.tolerated

    type: Literal["tool_result"]
    tool_use_id: str
    content: Parts[Content | ToolReference] = pydantic.Field([])
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def as_parts(self) -> list[Json]:
        parts = parts_of(self.content)
        return [text_part("Error:"), *parts] if self.is_error or self.status == "failed" else parts


class ToolChangeBlock(History):
    type: Literal["tool_addition", "tool_removal"]
    tool: ToolReference


Effort = Literal["low", "medium", "high", "xhigh", "max"]


class EffortChange(Strict):
    effort: Effort | None = None


class SystemMessage(History):
    role: Literal["system"]
    content: Parts[TextBlock | ToolChangeBlock] = pydantic.Field([])
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: EffortChange = EffortChange()

    def add_to(self, conversation: ConversationBuilder) -> None:
        texts = (_BILLING_LINE.sub("", block.text) for block in self.content if isinstance(block, TextBlock))
        conversation.say("system", [text_part(text) for text in texts if text])


class UserMessage(History):
    role: Literal["user"]
    content: Parts[Content | ToolResultBlock]

    def add_to(self, conversation: ConversationBuilder) -> None:
        """Results of tools come first, since templates want them right after their calls."""
        for block in self.content:
            if isinstance(block, ToolResultBlock):
                conversation.answer_call(block.tool_use_id, block.as_parts())
        conversation.say("user", parts_of(block for block in self.content if not isinstance(block, ToolResultBlock)))


class AssistantMessage(History):
    role: Literal["assistant"]
    content: Parts[TextBlock | ThinkingBlock | ToolUseBlock]

    def add_to(self, conversation: ConversationBuilder) -> None:
        for block in self.content:
            if isinstance(block, ThinkingBlock):
                conversation.think(block.thought)
            elif isinstance(block, ToolUseBlock):
                conversation.call(block.id, block.name, block.input)
            else:
                conversation.say("assistant", block.as_parts())


Message = Annotated[UserMessage | AssistantMessage | SystemMessage, pydantic.Discriminator("role")]


def _still_shown(messages: list[Message]) -> Iterator[Message]:
    last_question = max((at for at, message in enumerate(messages) if message.role == "user"), default=0)
    for at, message in enumerate(messages):
        if not (message.role == "system" and message.clear_at == "next_user_message" and at < last_question):
            yield message


def _tool_changes(messages: list[Message]) -> Iterator[tuple[str, bool]]:
    """Each tool that the conversation offers to the model, or withdraws."""
    for block in (block for message in messages for block in message.content):
        if isinstance(block, ToolChangeBlock):
            yield block.tool.name, block.type == "tool_addition"
        elif isinstance(block, ToolResultBlock):
            yield from ((found.name, True) for found in block.content if isinstance(found, ToolReference))


class ClientTool(Strict):
    tolerated: ClassVar[dict[str, Any]] = {"type": "custom"}

    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: Items[dict[str, Any]] = pydantic.Field([])
    allowed_callers: Callers | None = None
    strict: bool = False
    defer_loading: bool = False
    eager_input_streaming: bool = True  # Arguments always stream.
    cache_control: Any = None  # Every prefix is cached.

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_anthropics_own(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type") not in (None, "custom"):
            raise RequestError(f"{given['type']} is not supported: it is a tool of Anthropic's servers.", "type")
        return given

    def as_function(self) -> Json:
        """Every template shows a description, and few would show examples anywhere else."""
        examples = (f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples)
        description = "\n".join(filter(None, [self.description, *examples])) or self.description
        return function_tool(self.name, description, self.input_schema, self.strict)


class FreeChoice(Strict):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False

    def as_openai(self) -> str:
        return "required" if self.type == "any" else self.type


class OneTool(Strict):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = False

    def as_openai(self) -> Json:
        return named_choice(self.name)


class Thinking(Strict):
    tolerated: ClassVar[dict[str, Any]] = {"block_binding": ANY}  # Thoughts are bound to no conversation.

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: Literal["summarized", "updates", "titles", "omitted"] = "summarized"  # It is shown whole, or not at all.


class OutputFormat(Strict):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = pydantic.Field(alias="schema")


class OutputConfig(EffortChange):
    tolerated: ClassVar[dict[str, Any]] = {"task_budget": None}

    format: OutputFormat | None = None


class KeepThinking(Strict):
    """The one edit that changes nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Any = pydantic.Field(None, validate_default=True)

    @pydantic.field_validator("keep")
    @classmethod
    def _keeps_all(cls, keep: Any) -> Any:
        if keep not in ("all", {"type": "all"}):
            raise ValueError('an edit that removes thoughts is not supported, only keep: "all"')
        return keep


class ContextManagement(Strict):
    edits: Items[Annotated[KeepThinking, BY_TYPE]] = pydantic.Field([])


class CountTokensBody(AgentBody):
    tolerated: ClassVar[dict[str, Any]] = AgentBody.tolerated | {
        "mcp_servers": [],
        "resumption": {"type": "disabled"},
        **dict.fromkeys(("container", "compaction", "thread")),
        # Where and how fast Anthropic would run it, who pays, and what answers if its model declines.
        **dict.fromkeys(("inference_geo", "speed", "server_timeout_minutes", "billing_policy", "diagnostics"), ANY),
        **dict.fromkeys(("fallbacks", "fallback_credit_token"), ANY),
        # Headers, which gateways copy into the body.
        **dict.fromkeys(("anthropic_version", "anthropic_beta", "betas", "user_profile_id", "workspace_id"), ANY),
    }
    own_names: ClassVar[dict[str, str]] = {
        "stop": "stop_sequences",
        "structured_outputs": "output_config.format",
        "thinking_token_budget": "thinking.budget_tokens",
    }

    messages: Items[Message] = pydantic.Field(min_length=1)
    system: Parts[TextBlock] = pydantic.Field([])
    max_tokens: int | None = None
    tools: Items[ClientTool] = pydantic.Field([])
    tool_choice: Annotated[FreeChoice | OneTool, BY_TYPE] = FreeChoice(type="auto")
    stop_sequences: Items[str] = pydantic.Field([])
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier name of `output_config.format`
    context_management: ContextManagement | None = None

    def chat_to_count(self) -> Chat:
        self._params(None)  # Sampling cannot change the count, but a bad value is refused as on /v1/messages.
        return self.to_chat()

    def to_chat(self) -> Chat:
        conversation = ConversationBuilder()
        for message in (SystemMessage(role="system", content=[*self.system]), *_still_shown(self.messages)):
            message.add_to(conversation)
        messages = conversation.messages()
        ends_in_text = bool(messages) and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        continues = ends_in_text and self.messages[-1].role == "assistant"  # not one that was merged or left out
        offered = dict(_tool_changes(self.messages))
        tools = [tool for tool in self.tools if offered.get(tool.name, not tool.defer_loading)]
        configs = [
            self.output_config,
            *(message.output_config for message in self.messages if message.role == "system"),
        ]
        # As variables, because `Chat.reasoning_effort` would also switch thinking on.
        variables = {
            "enable_thinking": self.thinking and self.thinking.type != "disabled",
            "reasoning_effort": next((config.effort for config in reversed(configs) if config.effort), None),
        }
        return Chat(
            messages,
            [tool.as_function() for tool in tools],
            chat_template_kwargs=variables | self.chat_template_kwargs,
            add_generation_prompt=not continues,
            continue_final_message=continues,
            tool_choice=self.tool_choice.as_openai(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
        )


class MessagesBody(CountTokensBody):
    max_tokens: int

    def to_request(self) -> GenerationRequest:
        format = self.output_config.format or self.output_format
        if self.output_format and self.output_format != format:
            raise RequestError("output_format and output_config.format differ. Give one.", "output_format")
        params = self._params(
            self.max_tokens,
            stop=self.stop_sequences,
            thinking_token_budget=self.thinking and self.thinking.budget_tokens,
            structured_outputs=format and StructuredOutputsParams(json=format.json_schema),
        )
        return self._request([self.to_chat()], params)
