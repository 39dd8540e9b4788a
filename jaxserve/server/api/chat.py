"""`POST /v1/chat/completions`."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

import pydantic
from starlette.requests import Request
from starlette.responses import Response

from jaxserve.errors import RequestError
from jaxserve.server.api.body import Strict
from jaxserve.server.api.route import Route
from jaxserve.server.api.shared.choices import LOWEST_LOGPROB, ChoicesWriter
from jaxserve.server.api.shared.conversation import narrowed
from jaxserve.server.api.shared.openai_body import OpenAIBody, ReasoningEffort
from jaxserve.server.request import GenerationRequest
from jaxserve.server.service import Service
from jaxserve.server.streaming import Json
from jaxserve.text.message_types import Tool, Turn
from jaxserve.text.messages import text_of
from jaxserve.text.reply import Delta, Token
from jaxserve.text.reply_fields import tool_calls
from jaxserve.text.template import Chat


class ConversationFields(Strict):
    # The template checks these two against their types, for the library too.
    messages: list[pydantic.SkipValidation[Turn]] | None = None
    tools: list[pydantic.SkipValidation[Tool]] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = pydantic.Field({})
    reasoning_effort: ReasoningEffort | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    verbosity: Literal["low", "medium", "high"] | None = None

    def to_chat(self) -> Chat:
        fields = {field.name: vars(self).get(field.name, field.default) for field in dataclasses.fields(Chat)}
        variables = ({"verbosity": self.verbosity} if self.verbosity else {}) | self.chat_template_kwargs
        return Chat(**fields | {"messages": self.messages or [], "chat_template_kwargs": variables})  # type: ignore[arg-type]


class ChatBody(OpenAIBody, ConversationFields):
    model_config = pydantic.ConfigDict(json_schema_extra={"required": ["messages"]})

    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True
    tool_choice: Literal["auto", "none", "required"] | Json = pydantic.Field(
        "auto", description='"none", "auto", "required" or a named function'
    )
    parallel_tool_calls: bool = True

    def to_chat(self) -> Chat:
        tools, choice = narrowed(self.tools, self.tool_choice)
        chat = super().to_chat()
        return dataclasses.replace(chat, tools=tools, tool_choice=choice, format_description=self.format_description)

    def to_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs: true.", "top_logprobs")
        params = self._params(self.token_limit, logprobs=self.top_logprobs if self.logprobs else None)
        return self._request([self.to_chat()], params, add_special_tokens=bool(self.add_special_tokens))


def _chat(service: Service, request: Request, body: ChatBody) -> Response:
    """OpenAI's chat completions."""
    service.frontend.check_logprobs(body.top_logprobs, "top_logprobs")
    return ChatWriter(service, body).respond(request.headers)


ROUTES = [Route("POST", "/v1/chat/completions", _chat, ChatBody)]


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody) -> None:
        super().__init__(service, body, body.to_request())
        self.body = body
        last = vars(body)["messages"][-1]
        self._echoed = text_of(last.get("content")) if body.echo and last["role"] == "assistant" else ""
        self._owes_prompt_logprobs = body.prompt_logprobs is not None

    def whole_choice(self, index: int, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": self._echoed + delta.content or None} | self._reasoning(delta)
        if delta.calls:
            message["tool_calls"] = tool_calls(delta.calls)
        return {"message": message, "logprobs": self._logprobs(delta)}

    def chunk_choice(self, index: int, delta: Delta) -> Json:
        fields = self._reasoning(delta) if delta.reasoning and self.body.include_reasoning else {}
        if delta.content:
            fields["content"] = delta.content
        if delta.calls:
            calls = zip(delta.calls, tool_calls(delta.calls), strict=True)
            fields["tool_calls"] = [{"index": piece.index, **call} for piece, call in calls]
        return {"delta": fields, "logprobs": self._logprobs(delta)}

    def opening_chunks(self) -> Iterator[Json]:
        deltas = [{"role": "assistant", "content": ""}] + [{"content": self._echoed}] * bool(self._echoed)
        about_prompt = self.top_level()
        for index in range(len(self.replies)):
            for delta in deltas:
                choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
                yield {"choices": [choice]} | about_prompt
                about_prompt = {}

    def top_level(self) -> Json:
        return self.prompt_fields(self.replies[0])

    def first_chunk_fields(self) -> Json:
        if not self._owes_prompt_logprobs or self.replies[0].prompt_scores is None:
            return {}
        self._owes_prompt_logprobs = False
        return {"prompt_logprobs": self.top_level()["prompt_logprobs"]}

    def visible_tokens(self, delta: Delta) -> list[Token]:
        return [token for token in delta.tokens if self.body.include_reasoning or not token.reveals_thought]

    def _reasoning(self, delta: Delta) -> Json:
        """vLLM's clients read one name, and SGLang's the other."""
        shown = delta.reasoning if self.body.include_reasoning else ""
        return dict.fromkeys(("reasoning", "reasoning_content"), shown or None)

    def _logprobs(self, delta: Delta) -> Json | None:
        if not self.body.logprobs:
            return None
        content = []
        for token in self.visible_tokens(delta):
            assert token.score is not None
            alternatives = zip(token.score.top_ids, token.score.top_logprobs, strict=True)
            top = [self._entry(other, logprob, self.tokenizer.token_bytes(other)) for other, logprob in alternatives]
            content.append(self._entry(token.id, token.score.logprob, token.shown) | {"top_logprobs": top})
        return {"content": content}

    def _entry(self, token: int, logprob: float, shown: bytes) -> Json:
        return {"token": self.token_name(token), "logprob": max(logprob, LOWEST_LOGPROB), "bytes": list(shown)}
