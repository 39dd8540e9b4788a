"""What the routes share: the model's names, the frontend, and running replies on the engine."""

import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from jaxserve.config import ServerConfig
from jaxserve.errors import GenerationError, RequestError
from jaxserve.server.bodies import Body, ConversationFields
from jaxserve.server.engine_client import EngineClient
from jaxserve.server.errors import UnknownModelError
from jaxserve.server.meter import Meter
from jaxserve.server.metrics import Metrics
from jaxserve.text.frontend import Frontend
from jaxserve.text.prompts import Prompt
from jaxserve.text.reply import Delta, Reply
from jaxserve.text.template import Chat


class Service:
    def __init__(self, config: ServerConfig, frontend: Frontend, engine: EngineClient) -> None:
        self.config = config
        self.frontend = frontend
        self.engine = engine
        self.metrics = Metrics(config.model_names[0], frontend.limits, lambda: engine.stats)
        self.started = int(time.time())

    def check_model(self, body: Body) -> None:
        if body.model and body.model not in self.config.model_names:
            names = ", ".join(self.config.model_names)
            raise UnknownModelError(f"The model `{body.model}` does not exist. This server has: {names}.", "model")

    def chat_prompt(self, fields: ConversationFields, tool_choice: Any = None, parallel: bool = True) -> Prompt:
        if fields.chat_template and not self.config.trust_request_chat_template:
            message = "A request's own chat_template needs the server's --trust-request-chat-template."
            raise RequestError(message, "chat_template")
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
        )
        return self.frontend.prompts.chat(chat, add_special_tokens=bool(fields.add_special_tokens))

    async def run(self, replies: Sequence[Reply], samples: int) -> AsyncGenerator[tuple[int, Delta], None]:
        """Yields deltas with their reply's index. Closing it early aborts the rest. Each prompt has `samples`."""
        running = {reply.request.id: index for index, reply in enumerate(replies)}
        meter = Meter(self.metrics, replies, samples, time.monotonic())
        inbox = self.engine.add([reply.request for reply in replies], replies[0].steering.guide)
        try:
            while running:
                update = await inbox.get()
                if (index := running.get(update.request_id)) is None:  # It came after a stop string.
                    continue
                reply = replies[index]
                delta = reply.feed(update)
                meter.record(index, update, delta, time.monotonic())
                if delta.finish_reason:
                    self.engine.abort([update.request_id])
                    del running[update.request_id]
                if reply.error:
                    raise (
                        RequestError(reply.error, reply.error_param)
                        if reply.error_param
                        else GenerationError(reply.error)
                    )
                yield index, delta
        finally:
            self.metrics.finished["abort"] += len(running)
            self.engine.abort(list(running))
