"""Times one HTTP request's replies and counts their tokens, for the metrics and its line in the log."""

import time
from collections.abc import Mapping, Sequence

from jaxserve.engine.request import Update
from jaxserve.server.context import request_context
from jaxserve.server.metrics import Metrics, ReplicaMetrics
from jaxserve.text.reply import Delta, Reply


class LatencyRecorder:
    def __init__(self, metrics: Metrics, replies: Sequence[Reply], samples: int, arrived: float) -> None:
        self._metrics, self._replies, self._samples = metrics, replies, samples
        self.replicas: Mapping[int, int] = {}  # by request id; the first, for one that is not here
        self._arrived, self._sent = arrived, time.monotonic()
        self._first: dict[int, float] = {}  # this and the next: when a reply's updates came, by its index
        self._latest: dict[int, float] = {}
        self._unfinished = [samples] * (len(replies) // samples)  # by prompt
        self._context, sampling = request_context(), replies[0].request.sampling
        self._context.sampling = {name: getattr(sampling, name) for name in ("max_tokens", "temperature", "top_p")}
        self._context.sampling["n"] = samples
        self._prefill: dict[int, float] = {}

    def metrics_of(self, index: int) -> ReplicaMetrics:
        return self._metrics.replicas[self.replicas.get(self._replies[index].request.id, 0)]

    def record(self, index: int, update: Update, delta: Delta, now: float) -> None:
        metrics = self.metrics_of(index)
        metrics.generation_tokens += len(delta.tokens)
        self._context.completion_tokens += len(delta.tokens)
        if index in self._first:
            metrics.between_tokens.observe(now - self._latest[index])
        elif not update.error:
            self._begin(index, update.queued_seconds or 0, update.cached_tokens or 0, now)
        self._latest[index] = now
        if reason := delta.finish_reason:
            self._context.finish_reasons.add(reason)
            metrics.finished["stop" if reason == "tool_calls" else reason] += 1
            if reason != "error":
                self._finish(index, now)
                metrics.preemptions.observe(update.preemptions)

    def _begin(self, index: int, queued: float, cached: int, now: float) -> None:
        metrics, context, length = self.metrics_of(index), self._context, len(self._replies[index].request.prompt)
        self._first[index], self._prefill[index] = now, max(now - self._sent - queued, 0)
        if index % self._samples == 0:
            metrics.prompt_tokens += length
            metrics.cached_tokens += cached
            context.prompt_tokens += length
            context.cached_tokens += cached
        if context.first_token_seconds is None:
            context.first_token_seconds = max(now - context.arrived, 0)
            context.queued_seconds, context.prefill_seconds = queued, self._prefill[index]
        metrics.first_token.observe(now - self._arrived)
        metrics.queued.observe(queued)
        metrics.prefill.observe(self._prefill[index])
        metrics.computed_length.observe(length - cached)

    def _finish(self, index: int, now: float) -> None:
        metrics, reply, decoding = self.metrics_of(index), self._replies[index], now - self._first[index]
        metrics.whole.observe(now - self._arrived)
        metrics.decode.observe(decoding)
        metrics.inference.observe(self._prefill[index] + decoding)
        metrics.asked_length.observe(reply.request.sampling.max_tokens)
        if reply.length > 1:
            metrics.per_token.observe(decoding / (reply.length - 1))
        metrics.prompt_length.observe(len(reply.request.prompt))
        metrics.reply_length.observe(reply.length)
        prompt = index // self._samples
        self._unfinished[prompt] -= 1
        if not self._unfinished[prompt]:
            metrics.samples.observe(self._samples)
            siblings = self._replies[prompt * self._samples : (prompt + 1) * self._samples]
            metrics.longest_reply.observe(max(sibling.length for sibling in siblings))
