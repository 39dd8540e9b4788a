"""`jaxserve plan`: how the server would divide a GPU's memory, from a checkpoint's configs alone."""

import contextlib
import dataclasses

from jaxserve.config import EngineConfig
from jaxserve.config.gpus import GPUS, Gpu
from jaxserve.engine.pages import pages_while_decoding
from jaxserve.engine.plan import Capacity
from jaxserve.engine.request import ONLY_TEXT
from jaxserve.errors import StartupError
from jaxserve.runner.device import Device
from jaxserve.runner.hosts import Hosts
from jaxserve.startup.device import choose_backend, outside_allocator, rounded_budget, with_fp8_prefill
from jaxserve.startup.memory import (
    DISPLACED,
    DoesNotFitError,
    bytes_per_token,
    fit_model,
    gib,
    image_bytes,
    pool_bytes,
    tokens_displaced,
    workspace_bytes,
)
from jaxserve.startup.resolve import describe_model, resolve_model
from jaxserve.weights.hub import Checkpoint, find_checkpoint
from jaxserve.weights.loading import weight_bytes

_POOL_LABELS = {
    "full_attention": "full-attention pages",
    "sliding_attention": "sliding-window pages",
    "recurrent_state": "recurrent state",
    "snapshots": "recurrent snapshots",
}
_SHARED_LABELS = {
    "full_attention": "cache, for every layer",
    "recurrent_state": "rest of slots' state",
    "snapshots": "rest of snapshots",
}


@dataclasses.dataclass(frozen=True)
class Deployment:
    """The fields are the keys of `--json`. Bytes are for each device. Those with a default are None unless it fits."""

    gpu: str
    gpu_memory_gib: float
    devices: int
    fits: bool
    problem: str | None
    decode_tokens_per_second_bound: int | None  # None for a model that generates nothing
    budget_bytes: int
    weight_bytes: int
    workspace_bytes: int | None = None
    pool_bytes: dict[str, int] | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    cache_tokens: int | None = None
    displaced_tokens: int | None = None  # of those, by each request's sliding window or recurrent state
    full_length_requests: int | None = None
    vision_bytes: int | None = None  # of the weights and the workspace
    why_no_images: str | None = None  # if the model has a tower, and it cannot be served
    replicas: int = 1  # Each has that many devices, and that cache.

    def as_text(self) -> str:
        sizes = {"budget": self.budget_bytes, "weights": self.weight_bytes, "workspace": self.workspace_bytes}
        labels = _POOL_LABELS | (_SHARED_LABELS if self.displaced_tokens else {})
        sizes |= {labels[name]: size for name, size in (self.pool_bytes or {}).items()}
        card = _card(self.gpu, self.gpu_memory_gib)
        lines = [f"{'Fits' if self.fits else 'Does not fit'} on {self.devices} x {card.name}. On each:"]
        lines += [f"  {label:22}{gib(size):>11}" for label, size in sizes.items() if size is not None]
        if self.fits:
            lines += [
                f"The KV cache holds {self.cache_tokens:,} tokens.",
                *[f"{DISPLACED} {self.displaced_tokens:,} of those."] * bool(self.displaced_tokens),
                f"Requests at once: up to {self.max_num_seqs:,}, or {self.full_length_requests:,} at the full length "
                f"of {self.max_model_len:,} tokens.",
            ]
        if self.fits and self.decode_tokens_per_second_bound is not None:
            lines += [
                f"One request decodes at most {self.decode_tokens_per_second_bound:,} tokens/s without drafts. That is "
                "a bound from memory bandwidth, not a measurement."
            ]
        if self.replicas > 1:
            lines += [f"That is for each of {self.replicas} replicas, which need {self.replicas * self.devices} GPUs."]
        if self.vision_bytes:
            lines += [f"Images take {gib(self.vision_bytes)} of weights and workspace; --language-model-only frees it."]
        if self.why_no_images:
            lines += [f"Only text is served. {self.why_no_images}"]
        return "\n".join(lines)


def plan_deployment(config: EngineConfig, gpu: str, memory_gib: float | None = None) -> Deployment:
    """`memory_gib` takes the place of that GPU's own memory."""
    Hosts(config)  # It refuses a split that the hosts cannot share, and connects to nothing.
    checkpoint = find_checkpoint(config.model, config.revision, config.download_dir)
    model_config = checkpoint.model_config(config.hf_overrides)
    model, card = resolve_model(config, checkpoint), _card(gpu, memory_gib)
    device = describe_gpu(config, gpu, memory_gib)
    without_drafts = describe_model(dataclasses.replace(config, speculative_config={}), model_config)
    bound = round(card.gigabytes_per_second * 1e9 / bytes_per_token(without_drafts)) if model.generates else None
    fitting = Deployment(gpu, card.gib, model.split.devices, True, None, bound, device.memory, weight_bytes(model))
    fitting = dataclasses.replace(fitting, replicas=config.data_parallel_size)
    try:
        model, capacity = fit_model(config, model, device)
    except DoesNotFitError as error:
        return dataclasses.replace(fitting, fits=False, problem=f"{error}{_wider_split(config, checkpoint, device)}")
    return dataclasses.replace(
        fitting,
        weight_bytes=weight_bytes(model),
        workspace_bytes=workspace_bytes(model, capacity, device),
        pool_bytes=pool_bytes(model, capacity),
        max_model_len=capacity.max_model_len,
        max_num_seqs=capacity.max_num_seqs,
        cache_tokens=capacity.pools[0].num_pages * capacity.page_size,
        displaced_tokens=tokens_displaced(capacity),
        full_length_requests=_full_length_requests(capacity),
        vision_bytes=weight_bytes(model) - weight_bytes(model.without_tower()) + image_bytes(model, capacity),
        why_no_images=None if model.tower or model.why_no_images == ONLY_TEXT else model.why_no_images,
    )


def describe_gpu(config: EngineConfig, gpu: str, memory_gib: float | None = None) -> Device:
    """As `open_devices` would find it, with nothing else running there."""
    card = _card(gpu, memory_gib)
    memory = rounded_budget(card.memory * config.gpu_memory_utilization - outside_allocator(config))
    backend = with_fp8_prefill(config, choose_backend(config.kernels, card.name, card.capability))
    return Device(f"the {card.name}", True, memory, backend, card.gigabytes_per_second * 1e9)


def _card(gpu: str, memory_gib: float | None) -> Gpu:
    card = GPUS[gpu]
    if memory_gib is None or memory_gib == card.gib:
        return card
    return card._replace(name=f"{card.name.removesuffix(' 80GB')} with {memory_gib:.4g} GiB", gib=memory_gib)


def _wider_split(config: EngineConfig, checkpoint: Checkpoint, device: Device) -> str:
    """A sentence to append, if more of these GPUs would do."""
    for size in (size for size in (2, 4, 8) if size > config.tensor_parallel_size):
        with contextlib.suppress(StartupError):
            wider = dataclasses.replace(config, tensor_parallel_size=size)
            model = describe_model(wider, checkpoint.model_config(config.hf_overrides), checkpoint=checkpoint)
            fit_model(wider, model, device)
            return f" It fits with --tensor-parallel-size {size}."
    return ""


def _full_length_requests(capacity: Capacity) -> int:
    """While they decode, when a sliding layer needs only its window."""
    pages = [pages_while_decoding(capacity, pool.window) for pool in capacity.pools]
    if capacity.pages_per_block:
        pages = [pages[0] + tokens_displaced(capacity) // capacity.page_size]
    fitting = (pool.num_pages // count for pool, count in zip(capacity.pools, pages, strict=False))
    return min(capacity.max_num_seqs, *fitting)
