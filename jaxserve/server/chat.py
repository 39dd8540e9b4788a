"""`POST /v1/chat/completions`."""

import functools
import logging
from collections.abc import Iterator

from jaxserve.errors import RequestError
from jaxserve.server.bodies import ChatBody
from jaxserve.server.generation import LOWEST_LOGPROB, Generation
from jaxserve.server.responses import Json
from jaxserve.server.service import Service
from jaxserve.text.messages import text_of
from jaxserve.text.reply import Delta

logger = logging.getLogger(__name__)


class ChatGeneration(Generation):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody) -> None:
        super().__init__(service, body)
        self.body = body
        _check_tool_choice(body)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs: true.", "top_logprobs")
        if body.stream and body.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed.", "prompt_logprobs")
        alternatives = service.frontend.check_logprobs(body.top_logprobs, "top_logprobs")
        params = body.sampling_params(logprobs=alternatives if body.logprobs else None)
        leave_tools_out = body.tool_choice == "none" and service.config.exclude_tools_when_tool_choice_none
        self.replies = service.frontend.start_replies(service.chat_prompt(body, with_tools=not leave_tools_out), params)
        last = (body.messages or [])[-1]
        self._echoed = text_of(last.get("content")) if body.echo and last["role"] == "assistant" else ""

    def whole_choice(self, index: int, delta: Delta) -> Json:
        content = self._echoed + delta.text or None
        message = {"role": "assistant", "content": content, "reasoning": None, "reasoning_content": None}
        return {"message": message, "logprobs": self._logprobs(delta)}

    def chunk_choice(self, index: int, delta: Delta) -> Json:
        return {"delta": {"content": delta.text} if delta.text else {}, "logprobs": self._logprobs(delta)}

    def opening_chunks(self) -> Iterator[Json]:
        deltas = [{"role": "assistant", "content": ""}] + [{"content": self._echoed}] * bool(self._echoed)
        about_prompt = self.top_level()
        for index in range(len(self.replies)):
            for delta in deltas:
                yield {
                    "choices": [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}]
                } | about_prompt
                about_prompt = {}

    def top_level(self) -> Json:
        return self.prompt_fields(self.replies[0])

    def _logprobs(self, delta: Delta) -> Json | None:
        if not self.body.logprobs:
            return None
        content = []
        for token, shown, score in zip(delta.token_ids, delta.token_bytes, delta.scores, strict=True):
            alternatives = zip(score.top_ids, score.top_logprobs, strict=True)
            top = [self._entry(other, logprob, self.tokenizer.token_bytes(other)) for other, logprob in alternatives]
            content.append(self._entry(token, score.logprob, shown) | {"top_logprobs": top})
        return {"content": content}

    def _entry(self, token: int, logprob: float, shown: bytes) -> Json:
        return {"token": self.token_name(token), "logprob": max(logprob, LOWEST_LOGPROB), "bytes": list(shown)}


def _check_tool_choice(body: ChatBody) -> None:
    if body.tool_choice not in (None, "auto", "none"):
        message = 'This version of jaxserve cannot force a call: tool_choice must be "auto" or "none".'
        raise RequestError(message, "tool_choice")
    if body.tools and body.tool_choice != "none":
        if not body.parallel_tool_calls:
            message = "parallel_tool_calls: false is not supported in this version of jaxserve."
            raise RequestError(message, "parallel_tool_calls")
        _warn_that_calls_are_unparsed()


@functools.cache
def _warn_that_calls_are_unparsed() -> None:
    logger.warning("Tools are shown to the model, but this version does not parse its calls: they stay in `content`.")
