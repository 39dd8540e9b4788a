"""A reply and its events in the words of OpenAI's Responses API."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import msgspec
from starlette.responses import Response

from jaxserve.errors import RequestError
from jaxserve.server.api.responses.body import ResponsesBody
from jaxserve.server.api.responses.tools import FREE_TEXT
from jaxserve.server.api.shared.blocks import Block, BlockWriter, NamedEvents, is_context_full
from jaxserve.server.context import request_context
from jaxserve.server.errors import message_of, status_of
from jaxserve.server.request import GenerationRequest
from jaxserve.server.service import Service
from jaxserve.server.store import StoredResponse
from jaxserve.server.streaming import Batches, Json

# For each type of item: the prefix of its id, the name of its text in events, and the key of that text.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class ResponsesWriter(BlockWriter):
    def __init__(self, service: Service, body: ResponsesBody) -> None:
        super().__init__(service, body)
        self.body = body
        self._created = int(time.time())
        self._numbers = itertools.count()
        self._stores, self._tenant = body.store is not False and service.responses.budget > 0, request_context().tenant
        self._input = body.dump_input() if self._stores else b""

    def respond(self, request: GenerationRequest) -> Response:
        try:
            with self.body.naming_own_fields():
                return super().respond(request)
        except RequestError as error:
            if not (self.body.stream and is_context_full(error)):
                raise
            return NamedEvents(self._refusal(error))  # Codex recognises a full context only in an event.

    def begin(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def open(self, index: int, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind == "call":
            yield self._event("output_item.added", output_index=index, item=item)
        else:
            yield self._event("output_item.added", output_index=index, item=item | {"content": []})
            yield self._event("content_part.added", **self._place(index, block), part=item["content"][0])

    def extend(self, index: int, block: Block, piece: str) -> Iterator[Json]:
        if self._type(block) != "custom_tool_call":  # Its input is known only once the JSON around it is whole.
            yield self._text_event(index, block, "delta", delta=piece)

    def close(self, index: int, block: Block) -> Iterator[Json]:
        item = self._item(block)
        if item["type"] == "custom_tool_call":
            yield self._text_event(index, block, "delta", delta=item["input"])
        if block.kind == "call":
            key = _ITEMS[item["type"]][2]
            yield self._text_event(index, block, "done", name=item["name"], **{key: item[key]})
        else:
            yield self._text_event(index, block, "done", text=block.text)
            yield self._event("content_part.done", **self._place(index, block), part=item["content"][0])
        yield self._event("output_item.done", output_index=index, item=item)

    def end(self) -> Iterator[Json]:
        response = self.whole()
        if self._stores:  # Before the last event, on which a client may send its next turn.
            stored = StoredResponse(msgspec.json.encode(response), self._input)
            response["store"] = self._stores = self._service.responses.put(self._tenant, response["id"], stored)
        yield self._event(response["status"], response=response)

    def fail(self, error: Exception) -> Iterator[Json]:
        if not self.has_begun:
            yield from self.begin()
        code = "invalid_prompt" if status_of(error) < 500 else "server_error"
        failure = {"code": "context_length_exceeded" if is_context_full(error) else code, "message": message_of(error)}
        yield self._event("failed", response=self._response("failed") | {"error": failure})

    def whole(self) -> Json:
        reply, ran_out = self.reply, self.ending.finish_reason == "length"
        usage = {
            "input_tokens": len(reply.request.prompt),
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.length,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": len(reply.request.prompt) + reply.length,
        }
        return self._response("incomplete" if self.is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if ran_out else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": usage,
        }

    async def _refusal(self, error: Exception) -> Batches:
        yield self.fail(error)

    def _response(self, status: str) -> Json:
        echoed = {"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "tool_choice", "top_p"}
        return {
            "id": f"resp_{self.label}",
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": status,
            "output": [],
            "store": self._stores,
            "previous_response_id": self.body.previous_response_id,
            "metadata": self.body.metadata,
            "tools": [tool.model_dump(exclude_unset=True) for tool in self.body.tools],
            **self.body.model_dump(include=echoed),
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def _type(self, block: Block) -> str:
        if block.kind != "call":
            return "reasoning" if block.kind == "thought" else "message"
        offered = self.body.offered.get(block.name or "")
        return "custom_tool_call" if offered and offered.tool.type == "custom" else "function_call"

    def _id(self, block: Block) -> str:
        return f"{_ITEMS[self._type(block)][0]}_{block.label}"

    def _item(self, block: Block) -> Json:
        kind = self._type(block)
        item: Json = {"id": self._id(block), "type": kind, "status": "incomplete" if block.is_cut else "completed"}
        if kind == "reasoning":
            return item | {"summary": [], "content": [{"type": "reasoning_text", "text": block.text}]}
        if kind == "message":
            part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
            return item | {"role": "assistant", "content": [part]}
        item |= {"call_id": block.call_id, "name": block.name}
        if (offered := self.body.offered.get(block.name or "")) and offered.namespace:
            item |= {"namespace": offered.namespace, "name": offered.tool.name}
        if kind == "function_call":
            return item | {"arguments": block.text}
        text = block.arguments.get(FREE_TEXT)
        return item | {"input": text if isinstance(text, str) else block.text}  # The tool then says what is wrong.

    def _place(self, index: int, block: Block) -> Json:
        return {"item_id": self._id(block), "output_index": index} | ({} if block.name else {"content_index": 0})

    def _text_event(self, index: int, block: Block, stage: str, **fields: Any) -> Json:
        fields |= {"logprobs": []} if block.kind == "text" else {}
        return self._event(f"{_ITEMS[self._type(block)][1]}.{stage}", **self._place(index, block), **fields)

    def _event(self, kind: str, /, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
