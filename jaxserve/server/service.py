"""What the routes share: the model's names, the frontend, and running replies on the engine."""

import asyncio
import contextlib
import contextvars
import dataclasses
import hashlib
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any

from jaxserve.config import ServerConfig
from jaxserve.engine.request import Update
from jaxserve.errors import GenerationError, RequestError
from jaxserve.server import limits
from jaxserve.server.bodies import Body, ConversationFields, GenerationBody
from jaxserve.server.engine_client import EngineClient
from jaxserve.server.errors import UnavailableError, UnknownModelError
from jaxserve.server.meter import Meter
from jaxserve.server.metrics import Metrics
from jaxserve.server.turns import Turns
from jaxserve.text.frontend import Frontend, check_cache_salt
from jaxserve.text.prompts import Prompt
from jaxserve.text.reply import Delta, Reply
from jaxserve.text.salts import salted
from jaxserve.text.template import Chat

_UPDATES_PER_TURN = 64  # A client that has fallen far behind takes turns with the others.


@dataclasses.dataclass
class Visit:
    """One HTTP request."""

    request_id: str = ""
    tenant: tuple[bool, ...] = ()  # which of the server's keys it came with
    arrived: float = dataclasses.field(default_factory=time.monotonic)
    admitted: list[int] = dataclasses.field(default_factory=list)  # its places in the backlog


_visit = contextvars.ContextVar[Visit]("visit")


def current_visit() -> Visit:
    """A route's thread and its response's tasks all see the one that the guard began."""
    return _visit.get(Visit())


class Service:
    def __init__(self, config: ServerConfig, frontend: Frontend, engine: EngineClient) -> None:
        self.config = config
        self.frontend = frontend
        self.engine = engine
        self.metrics = Metrics(config.model_names[0], frontend.limits, lambda: engine.stats)
        self.started = int(time.time())
        self.in_flight = 0  # HTTP requests
        self.is_draining = False
        frontend.prompts.longest_text = limits.TEXT_CHARACTERS
        self.turns = Turns()
        frontend.images.while_loading = self.turns.standing_aside

    @property
    def refusal(self) -> str | None:
        """Why the server takes no more work, if it does not."""
        return "The server is shutting down." if self.is_draining else self.engine.failure

    @contextlib.contextmanager
    def visit(self, request_id: str, tenant: tuple[bool, ...]) -> Iterator[None]:
        if self.in_flight >= self.engine.backlog.most_visits:
            raise UnavailableError(f"The server is full: {self.in_flight} HTTP requests are open. Try again later.")
        token = _visit.set(visit := Visit(request_id, tenant))
        self.in_flight += 1
        try:
            with salted(self.cache_salt(None)):
                yield
        finally:
            self.in_flight -= 1
            _visit.reset(token)
            for admitted in visit.admitted:  # Those that never reached the engine.
                self.engine.backlog.leave(admitted)

    def admit(self, replies: Sequence[Reply]) -> None:
        """Takes places in the backlog, or raises. A request's later prompts do not wait for its own earlier tokens."""
        admitted = current_visit().admitted
        self.engine.backlog.join([reply.request for reply in replies], is_first_prompt=not admitted)
        admitted += [reply.request.id for reply in replies]

    def cache_salt(self, given: str | None) -> str:
        """Whatever salt a client gives, it shares no cache with another key's requests."""
        check_cache_salt(given)
        return hashlib.sha256(ascii((current_visit().tenant, given or None)).encode()).hexdigest()

    def check_model(self, body: Body) -> None:
        if body.model and body.model not in self.config.model_names:
            names = ", ".join(self.config.model_names)
            raise UnknownModelError(f"The model `{body.model}` does not exist. This server has: {names}.", "model")

    def chat_prompt(self, fields: ConversationFields, tool_choice: Any = None, parallel: bool = True) -> Prompt:
        if fields.chat_template and not self.config.trust_request_chat_template:
            message = "A request's own chat_template needs the server's --trust-request-chat-template."
            raise RequestError(message, "chat_template")
        limits.check_count(len(fields.messages or ()), limits.MESSAGES, "messages", "items")
        limits.check_count(len(fields.tools or ()), limits.TOOLS, "tools", "items")
        chat = Chat(
            messages=fields.messages or [],
            tools=fields.tools,
            chat_template=fields.chat_template,
            chat_template_kwargs=fields.chat_template_kwargs,
            reasoning_effort=fields.reasoning_effort,
            add_generation_prompt=fields.add_generation_prompt,
            continue_final_message=fields.continue_final_message,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel,
            shows_tools=not (tool_choice == "none" and self.config.exclude_tools_when_tool_choice_none),
            format_description=fields.format_description if isinstance(fields, GenerationBody) else None,
        )
        return self.frontend.prompts.chat(chat, add_special_tokens=bool(fields.add_special_tokens))

    async def run(self, replies: Sequence[Reply], samples: int) -> AsyncGenerator[Iterator[tuple[int, Delta]], None]:
        """Yields batches of deltas with their reply's index. Closing it early aborts the rest.

        Each prompt has `samples` replies. A batch is all that has come, so a server that has fallen behind catches up
        with fewer, larger writes. Read each batch to its end: a reply advances only as its deltas are taken.
        """
        running = {reply.request.id: index for index, reply in enumerate(replies)}
        meter = Meter(self.metrics, replies, samples, current_visit().arrived)

        def feed(updates: list[tuple[Update, float]]) -> Iterator[tuple[int, Delta]]:
            for update, arrived in updates:
                if (index := running.get(update.request_id)) is None:  # It came after a stop string.
                    continue
                reply = replies[index]
                delta = reply.feed(update)
                meter.record(index, update, delta, arrived)
                if delta.finish_reason:
                    self.engine.abort([update.request_id])
                    del running[update.request_id]
                if reply.error:
                    param = reply.error_param
                    raise RequestError(reply.error, param) if param else GenerationError(reply.error)
                yield index, delta

        inbox = self.engine.add([reply.request for reply in replies], replies[0].steering.guide)
        try:
            while running:
                if inbox.empty():
                    self.engine.resume(inbox)
                updates = [await inbox.get()]
                while len(updates) < _UPDATES_PER_TURN and not inbox.empty():
                    updates.append(inbox.get_nowait())
                yield feed(updates)
                if not inbox.empty():
                    await asyncio.sleep(0)
        finally:
            self.metrics.finished["abort"] += len(running)
            self.engine.abort(list(running))
