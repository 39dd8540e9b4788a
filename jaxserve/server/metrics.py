"""Prometheus series, under the names that vLLM's dashboards and routers read."""

import collections
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jaxserve.engine.request import Limits, Stats


class Metrics(Collector):
    def __init__(self, model_name: str, limits: Limits, engine_stats: Callable[[], Stats]) -> None:
        self.prompt_tokens = 0
        self.generation_tokens = 0
        self.finished = collections.Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))
        self._labels = {"model_name": model_name, "engine": "0"}
        self._limits = limits
        self._engine_stats = engine_stats
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats, gauge, counter = self._engine_stats(), GaugeMetricFamily, CounterMetricFamily
        cache = {"block_size": str(self._limits.page_size), "num_gpu_blocks": str(self._limits.num_pages)}
        yield self._series(gauge, "cache_config_info", "The KV cache's size, in its labels.", 1, cache)
        for kind, name, description, value in (
            (gauge, "num_requests_running", "Requests that hold a slot.", stats.running),
            (gauge, "num_requests_waiting", "Requests in the queue.", stats.waiting),
            (gauge, "kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1.", stats.cache_usage),
            (counter, "prompt_tokens", "Prompt tokens processed.", self.prompt_tokens),
            (counter, "generation_tokens", "Tokens generated.", self.generation_tokens),
            (counter, "num_preemptions", "Requests put back in the queue for lack of pages.", stats.preemptions),
            (counter, "corrupted_requests", "Requests that failed on non-finite logits.", stats.corrupted),
            (counter, "compilations_after_warmup", "Programs compiled while serving.", stats.compilations),
            # Nothing is cached across requests and nothing is drafted, but alerts expect these to exist.
            (counter, "prefix_cache_queries", "Tokens looked up in the prefix cache.", 0),
            (counter, "prefix_cache_hits", "Tokens found in the prefix cache.", 0),
            (counter, "spec_decode_num_drafts", "Drafts verified.", 0),
            (counter, "spec_decode_num_draft_tokens", "Draft tokens verified.", 0),
            (counter, "spec_decode_num_accepted_tokens", "Draft tokens accepted.", 0),
        ):
            yield self._series(kind, name, description, value)
        by_position = "spec_decode_num_accepted_tokens_per_pos"
        yield self._series(counter, by_position, "Draft tokens accepted, by position.", 0, {"position": "0"})
        finished = counter("vllm:request_success", "Finished requests.", labels=[*self._labels, "finished_reason"])
        for reason, count in self.finished.items():
            finished.add_metric([*self._labels.values(), reason], count)
        yield finished

    def _series(
        self,
        kind: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        description: str,
        value: float,
        more_labels: dict[str, str] | None = None,
    ) -> Metric:
        labels = self._labels | (more_labels or {})
        family = kind(f"vllm:{name}", description, labels=list(labels))
        family.add_metric(list(labels.values()), value)
        return family
