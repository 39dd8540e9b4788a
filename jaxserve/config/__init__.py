"""The one typed configuration behind flags, YAML keys and `LLM`'s keywords."""

import dataclasses
import functools
import logging
import os
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from jaxserve.config.adapters import AdapterModule, read_module
from jaxserve.config.options import (
    NOT_NEGATIVE,
    POSITIVE,
    Config,
    JsonObject,
    Rule,
    Size,
    as_flag,
    each,
    matching,
    option,
)
from jaxserve.config.speculation import IDLE_KEYS, Speculation, read_speculation
from jaxserve.config.vllm import VLLM_OPTIONS
from jaxserve.errors import StartupError

logger = logging.getLogger(__name__)

_NEED_LORA = {"max_loras", "max_lora_rank", "lora_target_modules", "max_cpu_loras", "allow_runtime_lora_updating"}
POSITIVE_SECONDS: Rule = (lambda value: value >= 0.1, "at least 0.1")
A_FILE: Rule = (bool, "the name of a file")  # An unset shell variable must not turn a protection off.


def _count(limit: Any) -> Any:
    return limit["count"] if isinstance(limit, dict) and limit.keys() == {"count"} else limit


def _are_media_counts(limits: JsonObject) -> bool:
    most = {"image": 2**31, "video": 0, "audio": 0}
    return all(
        type(_count(limit)) is int and 0 <= _count(limit) <= most.get(kind, -1) for kind, limit in limits.items()
    )


def _are_image_sizes(sizes: JsonObject) -> bool:
    names = ("min_pixels", "max_pixels", "max_soft_tokens")
    return all(name in names and type(size) is int and size > 0 for name, size in sizes.items())


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckpointOptions:
    """Checkpoint"""

    model: str = option("", "a Hugging Face id or a folder")
    revision: str | None = option(None, "the branch, tag or commit of a hub model")
    download_dir: str | None = option(None, "where hub files are kept", shown_default="the Hugging Face cache")
    ignore_weights: list[str] = option([], "globs of checkpoint tensors to skip that the model has no place for")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Model"""

    tokenizer: str | None = option(None, "take the tokenizer from another id or folder")
    tokenizer_revision: str | None = option(None, "its branch, tag or commit", shown_default="the model's --revision")
    load_format: Literal["auto", "safetensors", "dummy"] = option(
        "auto",
        "dummy makes random weights, to benchmark",
        idle=("hf", "fastsafetensors", "instanttensor", "runai_streamer", "mistral"),
        why_idle="one loader reads safetensors files",
    )
    hf_overrides: JsonObject = option({}, "keys that are merged into config.json")
    dtype: Literal["auto", "bfloat16", "float16", "float32", "half", "float"] = option(
        "auto", "the type of weights and activations; auto is the checkpoint's"
    )
    quantization: str | None = option(
        None, "fp8 quantises a 16-bit checkpoint as it loads; any other method must be the checkpoint's", short="-q"
    )
    kernels: Literal["auto", "xla", "native", "triton", "mosaic", "interpret", "interpret-mosaic"] = option(
        "auto", "auto is triton on a GPU and native on CPU; mosaic is for Hopper; the last two run on CPU, slowly"
    )
    fp8_prefill: bool = option(
        False, "multiply FP8 weights by FP8 activations in steps of over 64 tokens: sm_89 on; changes results"
    )
    check_kernels: bool = option(True, "compare each kernel with its reference at start-up")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParallelOptions:
    """Parallelism"""

    tensor_parallel_size: int = option(
        1, "the devices that the model is split across, over all hosts", POSITIVE, short="-tp"
    )
    data_parallel_size: int = option(
        1,
        "replicas of the engine behind the one server; with --enable-expert-parallel, one engine on all their devices",
        POSITIVE,
        short="-dp",
    )
    enable_expert_parallel: bool = option(
        False, "give each device whole experts, not a slice of every expert", short="-ep"
    )
    nnodes: int = option(1, "the hosts that serve the model together", POSITIVE, short="-n")
    node_rank: int = option(0, "this host's number; host 0 takes the requests", NOT_NEGATIVE, short="-r")
    master_addr: str = option("127.0.0.1", "host 0's address")
    master_port: int = option(29501, "where the hosts meet", (lambda value: 0 < value < 65536, "from 1 to 65535"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SchedulingOptions:
    """Memory and scheduling"""

    max_model_len: Size | Literal["auto"] | None = option(
        None,
        "the most tokens in a prompt and its reply; auto or -1 is the most that fits",
        (lambda value: value in ("auto", -1) or value > 1, "at least 2, -1 or auto"),
        shown_default="the model's",
    )
    max_num_seqs: int | None = option(
        None, "requests that run at once", POSITIVE, shown_default="256 on a GPU, 32 on CPU; fewer if memory is short"
    )
    max_num_batched_tokens: Size | None = option(
        None,
        "tokens in one step",
        POSITIVE,
        shown_default="8192 on a GPU, or 2048 if it has little memory to spare; 512 on CPU",
    )
    gpu_memory_utilization: float = option(
        0.92,
        "the share of a GPU's memory for weights, workspace, caches and CUDA itself",
        (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3", "bfloat16", "float16"] = option(
        "auto", "the type of the KV cache: fp8 holds twice the tokens, a little less exactly; auto is the model's"
    )
    kv_cache_memory_bytes: Size | None = option(None, "the size of the KV cache in bytes", POSITIVE)
    num_gpu_blocks_override: int | None = option(None, "the size of the KV cache in pages", POSITIVE)
    block_size: int = option(16, "tokens in a page of the KV cache: a power of two from 16", POSITIVE)
    enable_prefix_caching: bool = option(True, "reuse what earlier requests computed for the same first tokens")
    speculative_config: JsonObject = option(
        {},
        "method (mtp, eagle3 or ngram), model (a draft model) and num_speculative_tokens",
        short="-sc",
        idle=IDLE_KEYS,
        why_idle="it tunes how vLLM drafts",
    )
    scheduling_policy: Literal["fcfs", "priority"] = option("fcfs", "under priority, a lower number runs first")
    enable_sleep_mode: bool = option(False, "serve /sleep, /wake_up and /reset_prefix_cache; LLM always has them")
    enforce_eager: bool = option(False, "start quickly: compile each shape on first use")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageOptions:
    """Images"""

    language_model_only: bool = option(False, "serve only text, and leave the vision tower's memory to the cache")
    limit_mm_per_prompt: JsonObject = option(
        {},
        'the most images in a prompt, as {"image": 4}; 0 leaves the vision tower out',
        (_are_media_counts, 'a count of images, such as {"image": 4}; video and audio are not supported, except at 0'),
        shown_default="999",
    )
    mm_processor_kwargs: JsonObject = option(
        {},
        'the size that images are scaled to, as {"max_pixels": 1048576}',
        (_are_image_sizes, "positive integers for min_pixels and max_pixels (Qwen3.5), or max_soft_tokens (Gemma 4)"),
        shown_default="the checkpoint's",
    )
    mm_encoder_tp_mode: Literal["weights", "data"] = option(
        "weights", "weights splits the vision tower between the devices, and data copies it to each"
    )
    allowed_local_media_path: str = option("", "the folder that file: URLs of images may name", shown_default="none")
    allowed_media_domains: list[str] = option(
        [],
        "the only hosts that images are fetched from, which may be private ones",
        each(
            matching(
                r"[\w.-]+|\[?(\w*:){2,}[\w.]*\]?",
                "separate hosts such as images.example.com, with no scheme, port or wildcard",
            )
        ),
        shown_default="any public host",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdapterOptions:
    """LoRA adapters"""

    enable_lora: bool = option(False, "set memory aside for adapters, which the next four options size")
    max_loras: int = option(1, "the different adapters in one batch; requests for others wait", POSITIVE)
    max_lora_rank: int = option(16, "the highest rank in an adapter; every slot has room for it", POSITIVE)
    lora_target_modules: list[str] = option(
        [], "the only modules that adapters may change, such as q_proj, self_attn or experts", shown_default="all"
    )
    max_cpu_loras: int | None = option(
        None,
        "the adapters that the library keeps in host memory; a server keeps all that are loaded",
        POSITIVE,
        shown_default="8, or --max-loras if that is more",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    """Sampling, templates and parsers"""

    seed: int | None = option(
        None,
        "makes requests that have no seed of their own repeatable",
        (lambda value: -(2**63) <= value < 2**63, "a signed 64-bit integer"),
    )
    max_logprobs: int = option(20, "the most alternatives per token", NOT_NEGATIVE)
    logprobs_mode: Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"] = option(
        "raw_logprobs", "raw is the model's own; processed is what was sampled from, after penalties and truncation"
    )
    generation_config: str = option("auto", "where sampling defaults come from: auto, vllm (none) or a folder")
    override_generation_config: JsonObject = option({}, "sampling defaults that beat generation_config.json")
    chat_template: str | None = option(None, "a Jinja chat template, or the file that holds one")
    chat_template_content_format: Literal["auto", "string"] = option(
        "auto",
        "string joins a message's text parts with newlines, even for a template that reads parts",
        idle=("openai",),
        why_idle="a template that reads parts gets them",
    )
    default_chat_template_kwargs: JsonObject = option({}, "variables for the chat template; a request's own win")
    reasoning_parser: str | None = option(None, "qwen3, gemma4, deepseek_r1 or none", shown_default="the template's")
    tool_call_parser: str | None = option(
        None, "qwen3_coder, qwen3_xml, gemma4, hermes, llama3_json, mistral or none", shown_default="the template's"
    )
    enable_auto_tool_choice: bool = option(True, 'allow tool_choice "auto"')


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolingOptions:
    """Embeddings and reranking"""

    runner: Literal["auto", "generate", "pooling"] = option(
        "auto", "pooling gives vectors or scores, and no text; auto follows the checkpoint"
    )
    convert: Literal["auto", "none", "embed", "classify"] = option(
        "auto", "embed gives any model's final state as a vector; classify is for a reranker"
    )
    task: Literal["auto", "generate", "embed", "embedding", "classify", "score"] = option(
        "auto", "vLLM's older form of --runner and --convert"
    )
    pooler_config: JsonObject = option(
        {}, "pooling_type (LAST or MEAN), use_activation and dimensions", shown_default="the checkpoint's"
    )
    override_pooler_config: JsonObject = option({}, "vLLM's older name for --pooler-config")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineConfig(
    CheckpointOptions,
    ModelOptions,
    ParallelOptions,
    SchedulingOptions,
    ImageOptions,
    AdapterOptions,
    GenerationOptions,
    PoolingOptions,
    Config,
):
    """What the server and the offline API share. `None` leaves a value to the checkpoint or the device."""

    positional = ("model",)
    required: ClassVar[tuple[str, ...]] = ("model",)
    foreign = VLLM_OPTIONS

    def __post_init__(self) -> None:
        if self.data_parallel_size > 1 and self.enable_expert_parallel:
            devices = self.data_parallel_size * self.tensor_parallel_size
            logger.info(
                "With --enable-expert-parallel, --data-parallel-size %d is one engine whose experts are spread over "
                "all %d devices, as with --tensor-parallel-size %d. --max-num-seqs is for the whole of it.",
                *(self.data_parallel_size, devices, devices),
            )
            object.__setattr__(self, "tensor_parallel_size", devices)
            object.__setattr__(self, "data_parallel_size", 1)
        if self.data_parallel_size > 1 and self.nnodes > 1:
            raise StartupError(
                "--data-parallel-size with --nnodes is not supported, except with --enable-expert-parallel. "
                "Start a server on each host, behind a load balancer."
            )

    @classmethod
    def check_given(cls, given: Mapping[str, Any]) -> None:
        read_speculation(given.get("speculative_config", {}))
        for name in () if given.get("enable_lora") else sorted(given.keys() & _NEED_LORA):
            logger.info("%s has no effect: it needs --enable-lora.", as_flag(name))

    @functools.cached_property
    def speculation(self) -> Speculation | None:
        return read_speculation(self.speculative_config)

    @property
    def most_images(self) -> int:
        return 0 if self.language_model_only else _count(self.limit_mm_per_prompt.get("image", 999))


@dataclasses.dataclass(frozen=True, kw_only=True)
class AccessOptions:
    """Address and access"""

    host: str = option(
        lambda: os.environ.get("JAXSERVE_HOST") or "127.0.0.1",
        "the address to listen on; 0.0.0.0 lets other machines in",
        (bool, "an address, such as 127.0.0.1 or 0.0.0.0"),
        shown_default="$JAXSERVE_HOST, or 127.0.0.1",
    )
    port: int = option(8000, "the port to listen on", (lambda value: 0 <= value < 65536, "from 0 to 65535"))
    served_model_name: list[str] = option(
        [], "the names that requests may use; the first labels replies and metrics", shown_default="MODEL"
    )
    api_key: list[str] = option(
        [],
        "keys that clients must present",
        each((str.strip, "text that is not empty")),
        shown_default="$VLLM_API_KEY, or none",
        is_secret=True,
    )
    hf_token: str | None = option(None, "the token for the hub", shown_default="$HF_TOKEN", is_secret=True)
    root_path: str = option(
        "",
        "the prefix under which a proxy publishes the server",
        (lambda value: value[:1] in "/", "a path such as /llm"),
    )
    ssl_certfile: str | None = option(None, "serve HTTPS with this PEM certificate", A_FILE)
    ssl_keyfile: str | None = option(None, "its key, unless that is in the same file")
    ssl_ca_certs: str | None = option(
        None, "require of each client a certificate from one of these authorities", A_FILE
    )
    ssl_cert_reqs: int | None = option(
        None,
        "a client's certificate is 0 ignored, 1 optional or 2 required",
        (lambda value: 0 <= value <= 2, "0, 1 or 2"),
        shown_default="2 with --ssl-ca-certs, else 0",
    )
    ssl_ciphers: str | None = option(None, "an OpenSSL cipher list, for TLS 1.2")
    allowed_hosts: list[str] = option(
        [],
        "the domain names by which clients reach the server, as through a proxy; addresses need no listing",
        each(matching(r"\*|[\w.-]+", "* or names such as llm.example.com, with no scheme or port")),
    )
    allowed_origins: list[str] = option(
        [],
        "the web origins whose pages may call the server",
        each(matching(r"\*|null|[\w+.-]+://[^/*\s]+", "* or origins such as https://example.com, with no path")),
        shown_default="none",
    )
    allowed_methods: list[str] = option(["*"], "the methods that those pages may use")
    allowed_headers: list[str] = option(["*"], "the headers that those pages may send")
    allow_credentials: bool = option(False, "let those pages send cookies")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServiceOptions:
    """Load, stopping and requests"""

    max_num_queued_reqs: int | None = option(
        None,
        "answer 503 beyond this many unfinished requests",
        NOT_NEGATIVE,
        shown_default="1024, or 4 times --max-num-seqs, for each replica",
    )
    max_num_queued_tokens: Size = option(1 << 23, "answer 503 while this many prompt tokens wait", NOT_NEGATIVE)
    # Kubernetes kills a pod 30 s after its SIGTERM, unless it is told otherwise.
    shutdown_timeout: float = option(25, "seconds for which SIGTERM lets running requests finish", NOT_NEGATIVE)
    engine_stall_timeout: float | None = option(
        None,
        "seconds without a sign of work after which the engine counts as stuck; inf is never",
        POSITIVE_SECONDS,
        shown_default="300",
    )
    max_stored_responses_bytes: Size = option(
        1 << 28,
        "the memory for responses that /v1/responses keeps; 0 keeps none",
        NOT_NEGATIVE,
        shown_default="256M",
    )
    trust_request_chat_template: bool = option(False, "let requests bring their own chat_template")
    exclude_tools_when_tool_choice_none: bool = option(False, 'leave tools out of the prompt under "none"')
    disable_fastapi_docs: bool = option(False, "serve no /docs, /redoc or /openapi.json")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServedAdapterOptions:
    """Serving adapters"""

    lora_modules: list[str | JsonObject] = option([], "adapters to serve as models, each as name=path or as JSON")
    allow_runtime_lora_updating: bool = option(
        lambda: os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true"),
        "with --enable-lora, serve /v1/load_lora_adapter and /v1/unload_lora_adapter",
        shown_default="$VLLM_ALLOW_RUNTIME_LORA_UPDATING, or off",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class MonitoringOptions:
    """Logs and traces"""

    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"] = option("INFO", "how much jaxserve logs")
    uvicorn_log_level: Literal["critical", "error", "warning", "info", "debug", "trace"] = option(
        "info", "how much the HTTP server logs; above info, no request is logged"
    )
    disable_uvicorn_access_log: bool = option(False, "do not log each HTTP request")
    disable_access_log_for_endpoints: str = option("", "paths that are not logged, with commas; probes never are")
    disable_log_stats: bool = option(False, "do not log the periodic status line")
    log_stats_interval: float = option(10, "seconds between status lines", POSITIVE_SECONDS)
    otlp_traces_endpoint: str | None = option(
        None,
        "the OpenTelemetry collector that gets a span for each request",
        matching(r"((grpc|https?)://)?[^\s/:][^\s/]*(/\S*)?", "like grpc://HOST:4317 or http://HOST:4318/v1/traces"),
        is_secret=True,  # A URL may hold a password.
    )
    profile_dir: str | None = option(None, "serve /start_profile and /stop_profile, which write JAX traces here")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerConfig(EngineConfig, AccessOptions, ServiceOptions, ServedAdapterOptions, MonitoringOptions):
    @property
    def api_keys(self) -> list[str]:
        variable = os.environ.get("VLLM_API_KEY", "")
        if not self.api_key and variable.isspace():
            raise StartupError("VLLM_API_KEY is blank. Set it to a key, or unset it to serve without one.")
        return [key.strip() for key in self.api_key or [variable] if key]  # No header can start or end with a space.

    @property
    def logs_requests(self) -> bool:
        return not self.disable_uvicorn_access_log and self.uvicorn_log_level in ("info", "debug", "trace")

    @property
    def adapters(self) -> list[AdapterModule]:
        modules, names = list(map(read_module, self.lora_modules)), list(self.model_names)
        if modules and not self.enable_lora:
            raise StartupError("--lora-modules needs --enable-lora.")
        for module in modules:
            if module.name in names:
                raise StartupError(f"--lora-modules has the name {module.name}, which another model or adapter has.")
            names.append(module.name)
        return modules

    @property
    def model_names(self) -> list[str]:
        return self.served_model_name or [self.model]
