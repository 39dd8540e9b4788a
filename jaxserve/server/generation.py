"""What the chat and completions routes have in common: the envelope, usage, and whole against streamed."""

import abc
import contextlib
import dataclasses
import time
import uuid
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import ClassVar

from starlette.responses import Response

from jaxserve.outputs import prompt_logprobs
from jaxserve.server.bodies import GenerationBody, StreamOptions
from jaxserve.server.responses import EventStream, Json, WholeResponse
from jaxserve.server.service import Service
from jaxserve.text.reply import Delta, Reply
from jaxserve.version import __version__

LOWEST_LOGPROB = -9999.0


class Generation(abc.ABC):
    """One HTTP request. A subclass checks it and makes `replies` as it is built, before any status is sent."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    replies: list[Reply]  # by choice: `n` for the first prompt, then `n` for the second...

    def __init__(self, service: Service, body: GenerationBody) -> None:
        service.check_model(body)
        self.service = service
        self.tokenizer = service.frontend.tokenizer
        self._body = body
        self._completion_tokens = 0

    @abc.abstractmethod
    def whole_choice(self, index: int, delta: Delta) -> Json:
        """The route's own fields of a choice."""

    @abc.abstractmethod
    def chunk_choice(self, index: int, delta: Delta) -> Json: ...

    def opening_chunks(self) -> Iterator[Json]:
        return iter(())

    def top_level(self) -> Json:
        return {}

    def respond(self, headers: Mapping[str, str]) -> Response:
        label = self._body.request_id or headers.get("x-request-id") or uuid.uuid4().hex
        self._envelope = {
            "id": f"{self.id_prefix}-{label}",
            "object": self.chunk_object if self._body.stream else self.whole_object,
            "created": int(time.time()),
            "model": self.service.config.model_names[0],
            "system_fingerprint": f"jaxserve-{__version__}",
        }
        self._samples = self._body.n or 1
        self._prompt_tokens = sum(len(reply.request.prompt) for reply in self.replies[:: self._samples])
        return EventStream(self._chunks()) if self._body.stream else WholeResponse(self._whole)

    def token_name(self, token: int) -> str:
        return f"token_id:{token}" if self._body.return_tokens_as_token_ids else self.tokenizer.token_text(token)

    def prompt_fields(self, reply: Reply) -> Json:
        fields: Json = {"prompt_token_ids": reply.request.prompt} if self._body.return_token_ids else {}
        if self._body.prompt_logprobs is not None and (tables := prompt_logprobs(reply, self.tokenizer)):
            fields["prompt_logprobs"] = [
                table
                and {
                    str(token): dataclasses.replace(entry, logprob=max(entry.logprob, LOWEST_LOGPROB))
                    for token, entry in table.items()
                }
                for table in tables
            ]
        return fields

    async def _whole(self) -> Json:
        async with contextlib.aclosing(self.service.run(self.replies, self._samples)) as deltas:
            async for _, delta in deltas:
                self._completion_tokens += len(delta.token_ids)
        wholes = enumerate(reply.whole() for reply in self.replies)
        choices = [self._choice(index, whole, self.whole_choice(index, whole)) for index, whole in wholes]
        return self._envelope | {"choices": choices, "usage": self._usage()} | self.top_level()

    async def _chunks(self) -> AsyncGenerator[Json, None]:
        options = self._body.stream_options or StreamOptions()

        def chunk(fields: Json) -> Json:
            running = options.include_usage and options.continuous_usage_stats
            return self._envelope | fields | ({"usage": self._usage()} if running else {})

        for fields in self.opening_chunks():
            yield chunk(fields)
        async with contextlib.aclosing(self.service.run(self.replies, self._samples)) as deltas:
            async for index, delta in deltas:
                self._completion_tokens += len(delta.token_ids)
                yield chunk({"choices": [self._choice(index, delta, self.chunk_choice(index, delta))]})
        if options.include_usage:
            yield self._envelope | {"choices": [], "usage": self._usage()}

    def _choice(self, index: int, delta: Delta, fields: Json) -> Json:
        choice = {"index": index, **fields, "finish_reason": delta.finish_reason, "stop_reason": delta.stop_reason}
        return choice | {"token_ids": delta.token_ids} if self._body.return_token_ids else choice

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": 0},
            "completion_tokens_details": {"reasoning_tokens": 0},
        }
