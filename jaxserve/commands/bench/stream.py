"""One streamed request: when its tokens came, how many there were, and why it failed if it did."""

import array
import asyncio
import dataclasses
import json
import time
from typing import Any, NamedTuple

import aiohttp
import msgspec

from jaxserve.commands.bench.connection import Client
from jaxserve.errors import one_line


class Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: dict[str, Any] | None = None

    @property
    def cached_tokens(self) -> int:
        return (self.prompt_tokens_details or {}).get("cached_tokens") or 0


class _Delta(msgspec.Struct, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[msgspec.Raw] | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


class Failure(NamedTuple):
    cause: str  # one of a few, to count by
    detail: str

    def __str__(self) -> str:
        return f"{self.cause}: {self.detail}"


@dataclasses.dataclass
class Outcome:
    """Times are of `time.perf_counter`. `arrivals` are those of the events with tokens."""

    sent: float
    arrivals: "array.array[float]" = dataclasses.field(default_factory=lambda: array.array("d"))
    finished: float = 0.0
    pieces: list[str] = dataclasses.field(default_factory=list)
    usage: Usage | None = None
    failure: Failure | None = None

    def fail(self, cause: str, detail: str) -> None:
        """The first cause stands."""
        self.failure = self.failure or Failure(cause, one_line(detail)[:300])


async def stream(client: Client, path: str, body: bytes, time_limit: float) -> Outcome:
    outcome = Outcome(time.perf_counter())
    reader = _EventReader(outcome)
    try:
        async with asyncio.timeout(time_limit) as limit, await client.request("POST", path, body) as response:
            if response.status != 200 or response.content_type != "text/event-stream":
                cause = "not a stream" if response.status == 200 else f"HTTP {response.status}"
                outcome.fail(cause, error_message(await response.read()))
            while piece := await response.content.readany():
                reader.read(piece, time.perf_counter())
    except OSError as error:
        if limit.expired():
            outcome.fail("time-out", f"no end after {time_limit:g} s and {len(outcome.arrivals)} events")
        outcome.fail("no response", str(error) or type(error).__name__)
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError):
        if outcome.finished and not reader.is_done:
            outcome.fail("cut stream", "the connection closed before the end of the body")
    if not outcome.finished:
        outcome.fail("cut stream", f"it ended after {len(outcome.arrivals)} events, with no finish_reason")
    elif not outcome.arrivals:  # Its only tokens had no text.
        outcome.arrivals.append(outcome.finished)
    return outcome


def error_message(body: bytes) -> str:
    try:
        found = json.loads(body)
    except ValueError:
        return body.decode(errors="replace")
    for key in ("error", "message"):
        found = found.get(key, found) if isinstance(found, dict) else found
    return str(found)


class _EventReader:
    def __init__(self, outcome: Outcome) -> None:
        self.is_done = False
        self._outcome, self._unread = outcome, b""

    def read(self, data: bytes, now: float) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._read_event(line[5:], now)
            elif line.startswith(b"error:"):  # Older llama.cpp
                self._outcome.fail("error event", error_message(line[6:]))

    def _read_event(self, data: bytes, now: float) -> None:
        outcome = self._outcome
        try:
            event = _decode(data)
        except ValueError as error:
            if data.strip() == b"[DONE]":
                self.is_done = True
            elif data.strip():
                outcome.fail("malformed event", f"{error}, in {data!r}")
            return
        if event.error:
            outcome.fail("error event", error_message(data))
        if event.usage:
            outcome.usage = event.usage
        for choice in event.choices or ():
            text, is_frame = choice.text, bool(choice.finish_reason)
            if delta := choice.delta:
                text = delta.content or delta.reasoning or delta.reasoning_content
                is_frame = (is_frame or bool(delta.role)) and not delta.tool_calls
            if text:
                outcome.pieces.append(text)
            # A token may have no text. But a chat's role can be sent before the prompt has run, and the end by itself.
            if text or not is_frame:
                outcome.arrivals.append(now)
            if choice.finish_reason:
                outcome.finished = now
                if choice.finish_reason in ("abort", "error"):
                    outcome.fail("error event", f"finish_reason is {choice.finish_reason}")
