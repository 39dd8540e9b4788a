"""Prometheus series, under the names that vLLM's dashboards and routers read."""

import bisect
import collections
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from jaxserve.config import EngineConfig
from jaxserve.engine.request import STEP_SIZES, Limits, Stats

# vLLM's bounds, in seconds, so that the two can share a dashboard.
_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160)
_FIRST_TOKEN_TAIL = (640, 2560)
_PER_TOKEN = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_PER_REQUEST = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_SLEEP_STATES = ("awake", "weights_offloaded", "discard_all")  # by level

_Kind = type[GaugeMetricFamily | CounterMetricFamily]


class Histogram:
    """Only the event loop observes and collects, so this needs none of the library's locks."""

    def __init__(self, name: str, description: str, bounds: Sequence[float]) -> None:
        self._name, self._description, self._bounds = name, description, [*bounds, math.inf]
        self._counts, self._sum = [0] * len(self._bounds), 0.0

    @classmethod
    def of_steps(cls, stats: Stats) -> "Histogram":
        """The engine counts these itself."""
        histogram = cls("iteration_tokens_total", "Tokens in a step.", STEP_SIZES)
        histogram._counts, histogram._sum = list(stats.steps_by_size) or histogram._counts, stats.step_tokens
        return histogram

    def observe(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def family(self, labels: Mapping[str, str]) -> Metric:
        family = HistogramMetricFamily(f"vllm:{self._name}", self._description, labels=list(labels))
        buckets = zip(map(floatToGoString, self._bounds), itertools.accumulate(self._counts), strict=True)
        family.add_metric(list(labels.values()), list(buckets), self._sum)
        return family


class Metrics(Collector):
    def __init__(self, config: EngineConfig, name: str, limits: Limits, stats_of: Callable[[int], Stats]) -> None:
        """`stats_of` takes a replica's number."""
        self.replicas = [
            ReplicaMetrics(config, {"model_name": name, "engine": str(index)}, limits)
            for index in range(config.data_parallel_size)
        ]
        self._stats_of = stats_of
        self.registry = CollectorRegistry()
        self.registry.register(self)

    def render(self) -> bytes:
        return generate_latest(self.registry)

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for index, replica in enumerate(self.replicas):
            for family in replica.families(self._stats_of(index)):
                if (first := families.setdefault(family.name, family)) is not family:
                    first.samples += family.samples
        yield from families.values()


class ReplicaMetrics:
    def __init__(self, config: EngineConfig, labels: dict[str, str], limits: Limits) -> None:
        self._config, self._labels, self._limits = config, labels, limits
        self.prompt_tokens = 0
        self.cached_tokens = 0  # of those
        self.generation_tokens = 0
        self.rejections: Mapping[str, int] = {}  # by the flag that set the limit
        self.finished = collections.Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))
        self.first_token = Histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", _FIRST_TOKEN + _FIRST_TOKEN_TAIL
        )
        self.between_tokens = Histogram("inter_token_latency_seconds", "Between a request's steps.", _PER_TOKEN)
        self.per_token = Histogram(
            "request_time_per_output_token_seconds", "A request's mean time for each token after its first.", _PER_TOKEN
        )
        self.whole = Histogram("e2e_request_latency_seconds", "From arrival to the last token.", _PER_REQUEST)
        self.queued = Histogram("request_queue_time_seconds", "Waiting for a slot.", _PER_REQUEST)
        self.prefill = Histogram("request_prefill_time_seconds", "From a slot to the first token.", _PER_REQUEST)
        self.decode = Histogram("request_decode_time_seconds", "From the first token to the last.", _PER_REQUEST)
        lengths = [n for power in range(10) for digit in (1, 2, 5) if (n := digit * 10**power) <= limits.max_model_len]
        self.prompt_length = Histogram("request_prompt_tokens", "Tokens in a prompt.", lengths)
        self.reply_length = Histogram("request_generation_tokens", "Tokens in a reply.", lengths)
        self.longest_reply = Histogram(
            "request_max_num_generation_tokens", "Tokens in the longest of a prompt's n replies.", lengths
        )
        self.inference = Histogram("request_inference_time_seconds", "From a slot to the last token.", _PER_REQUEST)
        self.computed_length = Histogram("request_prefill_kv_computed_tokens", "A prompt's uncached tokens.", lengths)
        self.asked_length = Histogram("request_params_max_tokens", "A request's max_tokens.", lengths)
        self.samples = Histogram("request_params_n", "A request's n.", (1, 2, 5, 10, 20))
        self.preemptions = Histogram("request_num_preemptions", "A request's preemptions.", (1, 2, 3, 4, 5, 10, 20))

    def families(self, stats: Stats) -> Iterator[Metric]:
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        cache = {
            "block_size": str(self._limits.page_size),
            "num_gpu_blocks": str(self._limits.num_pages),
            "cache_dtype": self._config.kv_cache_dtype,
            "enable_prefix_caching": str(self._config.enable_prefix_caching),
            "gpu_memory_utilization": str(self._config.gpu_memory_utilization),
        }
        yield self._series(gauge, "cache_config_info", "The KV cache's size and flags, in its labels.", 1, **cache)
        replaced = len(self._limits.replaced_kernels)
        yield self._series(gauge, "replaced_kernels", "Kernels that failed the start-up check.", replaced)
        if adapters := self._limits.adapters:  # llm-d routes by its labels, and takes the series with the latest time.
            in_use = {
                "max_lora": str(adapters.slots),
                "running_lora_adapters": ",".join(stats.running_adapters),
                "waiting_lora_adapters": ",".join(stats.waiting_adapters),
            }
            yield self._series(gauge, "lora_requests_info", "The adapters in use, as labels.", time.time(), **in_use)
        accepted = stats.accepted_by_position
        for kind, name, description, value in (
            (gauge, "engine_up", "0 while this replica of the engine restarts.", stats.up),
            (gauge, "num_requests_running", "Requests that hold a slot.", stats.running),
            (gauge, "num_requests_waiting", "Requests in the queue.", stats.waiting),
            (gauge, "kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1.", stats.cache_usage),
            (counter, "prompt_tokens", "Prompt tokens processed.", self.prompt_tokens),
            (counter, "generation_tokens", "Tokens generated.", self.generation_tokens),
            (counter, "num_preemptions", "Requests put back in the queue for lack of pages.", stats.preemptions),
            (counter, "corrupted_requests", "Requests that failed on non-finite logits.", stats.corrupted),
            (counter, "compilations_after_warmup", "Programs compiled while serving.", stats.compilations),
            (counter, "prefix_cache_queries", "Tokens looked up in the prefix cache.", stats.prefix_queries),
            (counter, "prefix_cache_hits", "Tokens found in the prefix cache.", stats.prefix_hits),
            (counter, "spec_decode_num_drafts", "Drafts verified.", stats.drafts),
            (counter, "spec_decode_num_draft_tokens", "Draft tokens verified.", stats.draft_tokens),
            (counter, "spec_decode_num_accepted_tokens", "Draft tokens accepted.", sum(accepted)),
            (counter, "prompt_tokens_cached", "Prompt tokens that came from the cache.", self.cached_tokens),
            (counter, "mm_cache_queries", "Images looked up among the encoded ones.", stats.image_queries),
            (counter, "mm_cache_hits", "Images found among the encoded ones.", stats.image_hits),
            (counter, "external_prefix_cache_queries", "Always 0: there is no cache outside the device.", 0),
            (counter, "external_prefix_cache_hits", "Always 0: there is no cache outside the device.", 0),
            (gauge, "engine_resident_memory_bytes", "The engine process's memory.", stats.memory.resident_bytes),
            # production-stack's router still reads these.
            (gauge, "gpu_cache_usage_perc", "The old name of kv_cache_usage_perc.", stats.cache_usage),
            (counter, "gpu_prefix_cache_queries", "The old name of prefix_cache_queries.", stats.prefix_queries),
            (counter, "gpu_prefix_cache_hits", "The old name of prefix_cache_hits.", stats.prefix_hits),
        ):
            yield self._series(kind, name, description, value)
        by_position = {str(position): count for position, count in enumerate(accepted or [0])}
        sources = {"local_compute": self.prompt_tokens - self.cached_tokens, "local_cache_hit": self.cached_tokens}
        sleep = {state: int(level == stats.sleep_level) for level, state in enumerate(_SLEEP_STATES)}
        devices, queue = stats.memory.devices, {"capacity": stats.waiting, "deferred": 0}
        for kind, name, description, label, values in (
            (counter, "spec_decode_num_accepted_tokens_per_pos", "Draft tokens accepted.", "position", by_position),
            (counter, "request_success", "Finished requests.", "finished_reason", self.finished),
            (counter, "admission_rejections", "Requests refused by a queue's limit.", "reason", self.rejections),
            (counter, "prompt_tokens_by_source", "Prompt tokens.", "source", sources | {"external_kv_transfer": 0}),
            (counter, "prompt_tokens_cached_by_source", "Cached ones.", "source", {"device": self.cached_tokens}),
            (gauge, "engine_sleep_state", "1 for the state that the engine is in.", "sleep_state", sleep),
            (gauge, "num_requests_waiting_by_reason", "The queue.", "reason", queue),
            (gauge, "device_memory_used_bytes", "In use.", "device", {name: used for name, used, _ in devices}),
            (gauge, "device_memory_limit_bytes", "Usable.", "device", {name: most for name, _, most in devices}),
        ):
            family = kind(f"vllm:{name}", description, labels=[*self._labels, label])
            for key, count in values.items():
                family.add_metric([*self._labels.values(), key], count)
            yield family
        yield Histogram.of_steps(stats).family(self._labels)
        yield from (each.family(self._labels) for each in vars(self).values() if isinstance(each, Histogram))

    def _series(self, kind: _Kind, name: str, description: str, value: float, **more_labels: str) -> Metric:
        labels = self._labels | more_labels
        family = kind(f"vllm:{name}", description, labels=list(labels))
        family.add_metric(list(labels.values()), value)
        return family
