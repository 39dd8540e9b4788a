"""What the routes share: the model's names, the frontend, and running replies on the engine."""

import asyncio
import contextlib
import dataclasses
import hashlib
import time
from collections.abc import AsyncGenerator, Iterator, Sequence

from jaxserve.config import ServerConfig
from jaxserve.engine.request import Adapter, Update
from jaxserve.errors import GenerationError, RequestError
from jaxserve.server import limits
from jaxserve.server.adapters import ServedAdapters
from jaxserve.server.context import request_context
from jaxserve.server.engine_client import EngineClient
from jaxserve.server.errors import NotFoundError, UnavailableError
from jaxserve.server.latency import LatencyRecorder
from jaxserve.server.metrics import Metrics
from jaxserve.server.request import GenerationRequest
from jaxserve.server.store import ResponseStore
from jaxserve.server.threads import HandlerPool
from jaxserve.text.frontend import Frontend
from jaxserve.text.prompts import Prompt
from jaxserve.text.reply import Delta, Reply
from jaxserve.text.salts import check_cache_salt, salted
from jaxserve.text.template import Chat

_UPDATES_PER_TURN = 64  # A client that has fallen far behind takes turns with the others.


class Service:
    def __init__(self, config: ServerConfig, frontend: Frontend, engine: EngineClient) -> None:
        self.config = config
        self.frontend = frontend
        self.engine = engine
        self.metrics = Metrics(config, config.model_names[0], frontend.limits, engine.replica_stats)
        self.metrics.replicas[0].rejections = engine.backlog.rejections
        self.responses = ResponseStore(config.max_stored_responses_bytes)
        self.adapters = ServedAdapters(config, frontend.limits.adapters, engine)
        self.started = int(time.time())
        self.in_flight = 0  # HTTP requests
        self.is_draining = False
        self.sleep_lock = asyncio.Lock()
        frontend.prompts.longest_text = limits.TEXT_CHARACTERS
        self.handlers = HandlerPool()
        frontend.images.while_loading = self.handlers.loading_images

    @property
    def refusal(self) -> str | None:
        """Why the server takes no more work, if it does not."""
        return "The server is shutting down." if self.is_draining else self.engine.failure

    @contextlib.contextmanager
    def serving(self, tenant: tuple[bool, ...]) -> Iterator[None]:
        if self.in_flight >= self.engine.backlog.most_in_flight:
            raise UnavailableError(f"The server is full: {self.in_flight} HTTP requests are open. Try again later.")
        context = request_context()
        context.tenant = tenant
        self.in_flight += 1
        try:
            with salted(self.cache_salt(None)):
                yield
        finally:
            self.in_flight -= 1
            for admitted in context.admitted:  # Those that never reached the engine.
                self.engine.backlog.leave(admitted)

    def admit(self, replies: Sequence[Reply]) -> None:
        """Takes places in the backlog, or raises. A request's later prompts do not wait for its own earlier tokens."""
        admitted = request_context().admitted
        self.engine.backlog.join([reply.request for reply in replies], is_first_prompt=not admitted)
        admitted += [reply.request.id for reply in replies]

    def cache_salt(self, given: str | None) -> str:
        """Whatever salt a client gives, it shares no cache with another key's requests."""
        check_cache_salt(given)
        return hashlib.sha256(ascii((request_context().tenant, given or None)).encode()).hexdigest()

    def adapter_for(self, model: str | None) -> Adapter | None:
        """None for the base model."""
        if not model or model in self.config.model_names:
            return None
        if model not in (adapters := self.adapters.by_name):
            raise self.no_such_model(model)
        return adapters[model].handle

    def no_such_model(self, model: str) -> NotFoundError:
        names = ", ".join([*self.config.model_names, *self.adapters.by_name])
        message = f"The model `{model}` does not exist. This server has: {names}."
        return NotFoundError(message, "model").logged_as("No such model.")

    def check_model(self, name: str | None) -> None:
        """For a route that applies no adapter."""
        if self.adapter_for(name):
            raise RequestError(f"{name} is an adapter, and this route takes only the base model.", "model")

    def name_in_replies(self, model: str | None) -> str:
        return model if model and model not in self.config.model_names else self.config.model_names[0]

    def prompt(self, given: Chat | str | list[int], *, add_special_tokens: bool = False) -> Prompt:
        if not isinstance(given, Chat):
            return Prompt(given, add_special_tokens)
        if given.chat_template and not self.config.trust_request_chat_template:
            message = "A request's own chat_template needs the server's --trust-request-chat-template."
            raise RequestError(message, "chat_template")
        limits.check_count(len(given.messages), limits.MESSAGES, "messages", "items")
        limits.check_count(len(given.tools or ()), limits.TOOLS, "tools", "items")
        if given.tool_choice == "none" and self.config.exclude_tools_when_tool_choice_none:
            given = dataclasses.replace(given, shows_tools=False)
        return self.frontend.prompts.chat(given, add_special_tokens=add_special_tokens)

    def count_tokens(self, model: str | None, chat: Chat) -> int:
        self.adapter_for(model)
        return self.frontend.count_tokens(self.prompt(chat))

    def start(self, request: GenerationRequest) -> list[Reply]:
        """Checks and admits it, for `run`. The replies are by choice: `n` for the first prompt, and so on."""
        adapter = self.adapter_for(request.model)
        if not request.is_pooled:
            self.frontend.check_generates()  # Before a template for pairs fails on a chat.
        self.engine.backlog.check_room()  # Before the work of rendering and tokenising.
        limits.check_count(len(request.prompts), limits.CHOICES, "prompt", "prompts")
        params, limit = request.params, self.frontend.limits.max_model_len
        if isinstance(params.max_tokens, int) and params.max_tokens > limit:
            message = f"max_tokens ({params.max_tokens}) exceeds this model's maximum context length of {limit} tokens."
            raise RequestError(message, "max_tokens").logged()
        salt, size, replies = self.cache_salt(request.cache_salt), limits.RequestSize(), []
        for given in request.prompts:
            prompt = self.prompt(given, add_special_tokens=request.add_special_tokens)
            prompt = dataclasses.replace(
                prompt, cache_salt=salt, priority=request.priority, adapter=adapter, is_pooled=request.is_pooled
            )
            samples = self.frontend.start_replies(prompt, params, score_only=request.score_only)
            size.add(samples, params)
            self.admit(samples)
            replies += samples
        return replies

    async def run(self, replies: Sequence[Reply], samples: int) -> AsyncGenerator[Iterator[tuple[int, Delta]], None]:
        """Yields batches of deltas with their reply's index. Closing it early aborts the rest.

        Each prompt has `samples` replies. A batch is all that has come, so a server that has fallen behind catches up
        with fewer, larger writes. Read each batch to its end: a reply advances only as its deltas are taken.
        """
        running = {reply.request.id: index for index, reply in enumerate(replies)}
        latencies = LatencyRecorder(self.metrics, replies, samples, request_context().arrived)

        def feed(updates: list[tuple[Update, float]]) -> Iterator[tuple[int, Delta]]:
            for update, arrived in updates:
                if (index := running.get(update.request_id)) is None:  # It came after a stop string.
                    continue
                reply = replies[index]
                delta = reply.feed(update)
                latencies.record(index, update, delta, arrived)
                if delta.finish_reason:
                    self.engine.abort([update.request_id])
                    del running[update.request_id]
                if reply.error:
                    if reply.error_param:
                        raise RequestError(reply.error, reply.error_param)
                    # Only a grammar's errors quote anything.
                    raise GenerationError(reply.error).logged_as(None if reply.spec.guide else reply.error)
                yield index, delta

        inbox = self.engine.add([reply.request for reply in replies], replies[0].spec.guide)
        latencies.replicas = inbox.replicas
        request_context().replicas.update(inbox.replicas.values())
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
            for index in running.values():
                latencies.metrics_of(index).finished["abort"] += 1
            self.engine.abort(list(running))
