"""Runs a request, and cuts its reply into blocks: a thought, a text or a call, one after another."""

import abc
import contextlib
import dataclasses
import uuid
from collections.abc import Iterator
from typing import Literal

import pydantic_core
from starlette.responses import Response

from jaxserve.errors import RequestError
from jaxserve.server.api.shared.agent_body import AgentBody
from jaxserve.server.request import GenerationRequest
from jaxserve.server.service import Service
from jaxserve.server.streaming import Batches, EventStream, Json, WholeResponse
from jaxserve.text.reply import Delta, Reply


@dataclasses.dataclass
class Block:
    kind: Literal["thought", "text", "call"]
    call_id: str | None = None
    name: str | None = None
    pieces: list[str] = dataclasses.field(default_factory=list)
    label: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    is_cut: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json:
        """Of a call that is not whole, those before the one at which it broke."""
        if (whole := self._parsed(allow_partial=False)) is not None:
            return whole
        return dict(list((self._parsed(allow_partial="trailing-strings") or {}).items())[:-1])

    @property
    def is_broken_call(self) -> bool:
        """The parser leaves the arguments of a call that is cut or garbled unclosed."""
        return self.kind == "call" and self._parsed(allow_partial=False) is None

    def _parsed(self, *, allow_partial: Literal[False, "trailing-strings"]) -> Json | None:
        with contextlib.suppress(ValueError):
            found = pydantic_core.from_json(self.text, allow_inf_nan=False, allow_partial=allow_partial)
            return found if isinstance(found, dict) else None
        return None


class BlockWriter(abc.ABC):
    """A subclass words the events. A whole reply is what the last of them would leave, so the two cannot differ."""

    reply: Reply
    ending: Delta

    def __init__(self, service: Service, body: AgentBody) -> None:
        self.model, self.label = service.name_in_replies(body.model), uuid.uuid4().hex
        self.blocks: list[Block] = []
        self.has_begun = self._wrote_call_last = False
        self._service, self._body = service, body

    @abc.abstractmethod
    def begin(self) -> Iterator[Json]:
        """Comes with the first token, when it is known how much of the prompt was cached."""

    @abc.abstractmethod
    def open(self, index: int, block: Block) -> Iterator[Json]: ...

    @abc.abstractmethod
    def extend(self, index: int, block: Block, piece: str) -> Iterator[Json]: ...

    @abc.abstractmethod
    def close(self, index: int, block: Block) -> Iterator[Json]: ...

    @abc.abstractmethod
    def end(self) -> Iterator[Json]: ...

    @abc.abstractmethod
    def fail(self, error: Exception) -> Iterator[Json]: ...

    @abc.abstractmethod
    def whole(self) -> Json: ...

    @property
    def is_cut(self) -> bool:
        finish, tools = self.ending.finish_reason, self.reply.spec.tools
        # After calls that it read whole, the chat route says "tool_calls", unless they were forced by name.
        if finish == "stop" and not (tools and tools.named) and any(block.kind == "call" for block in self.blocks):
            return True
        return finish == "length" or any(block.is_cut for block in self.blocks)

    def respond(self, request: GenerationRequest) -> Response:
        (self.reply,) = self._service.start(request)
        return NamedEvents(self._events(), self.fail) if self._body.stream else WholeResponse(self._whole)

    async def _whole(self) -> Json:
        async with contextlib.aclosing(self._events()) as batches:
            async for events in batches:
                list(events)
        return self.whole()

    async def _events(self) -> Batches:
        late_text: list[str] = []
        async with contextlib.aclosing(self._service.run([self.reply], 1)) as batches:
            async for deltas in batches:
                yield (event for _, delta in deltas for event in self._write(delta, late_text))

    def _write(self, delta: Delta, late_text: list[str]) -> Iterator[Json]:
        if not self.has_begun:
            self.has_begun = True
            yield from self.begin()
        yield from self._add("thought", delta.reasoning)
        if self.blocks and self.blocks[-1].kind == "call":  # The call may go on, and a closed block cannot.
            late_text.append(delta.content)
        else:
            yield from self._add("text", delta.content)
        for piece in delta.calls:
            if piece.id:
                yield from self._start(Block("call", piece.id, piece.name))
            yield from self._add("call", piece.arguments)
        if delta.calls or delta.content:
            self._wrote_call_last = not delta.content
        if delta.finish_reason:
            self.ending = delta
            ends_in_call = self._wrote_call_last and self.blocks[-1].is_broken_call
            yield from self._add("text", "".join(late_text))
            yield from self._close_last(is_cut=delta.finish_reason == "length" and not ends_in_call)
            yield from self.end()

    def _add(self, kind: Literal["thought", "text", "call"], piece: str) -> Iterator[Json]:
        if piece:
            if not self.blocks or self.blocks[-1].kind != kind:
                yield from self._start(Block(kind))
            self.blocks[-1].pieces.append(piece)
            yield from self.extend(len(self.blocks) - 1, self.blocks[-1], piece)

    def _start(self, block: Block) -> Iterator[Json]:
        yield from self._close_last()
        self.blocks.append(block)
        yield from self.open(len(self.blocks) - 1, block)

    def _close_last(self, *, is_cut: bool = False) -> Iterator[Json]:
        if self.blocks:
            self.blocks[-1].is_cut = is_cut or self.blocks[-1].is_broken_call
            yield from self.close(len(self.blocks) - 1, self.blocks[-1])


class NamedEvents(EventStream):
    """Each event is named by its type, and there is no `[DONE]`."""

    ending = b""

    @staticmethod
    def frame(event: Json) -> bytes:
        return b"event: %b\n%b" % (event["type"].encode(), EventStream.frame(event))


def is_context_full(error: Exception) -> bool:
    """Agents shorten their history when told so in the words that they know."""
    is_prompt = isinstance(error, RequestError) and error.param in ("messages", "input")
    return is_prompt and "maximum context length" in str(error)
