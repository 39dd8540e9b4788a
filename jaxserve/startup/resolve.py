"""Which model a checkpoint and the options describe."""

import functools
from typing import Any

from jaxserve.config import EngineConfig
from jaxserve.config.pooling import read_pooling
from jaxserve.errors import StartupError
from jaxserve.lora.slots import add_slots
from jaxserve.models import build_model
from jaxserve.models.base import CausalLM
from jaxserve.startup.cache_dtype import set_cache_dtype
from jaxserve.startup.draft_model import add_named_draft, drafts_with_own_head
from jaxserve.startup.override_check import check_overrides
from jaxserve.weights.hub import Checkpoint
from jaxserve.weights.naming import packings_of
from jaxserve.weights.split import Split
from jaxserve.weights.tensors import Tensors
from jaxserve.weights.with_draft import apart


def describe_model(
    config: EngineConfig,
    model_config: dict[str, Any],
    files: Tensors | None = None,
    checkpoint: Checkpoint | None = None,
) -> CausalLM:
    """The model as these options would load it, with shapes in place of its weights. A tower and
    pooling need `checkpoint`.
    """
    split = Split(config.tensor_parallel_size, config.enable_expert_parallel)
    layout = apart(files.layout)[0] if files else None
    model = build_model(
        model_config,
        config.dtype,
        layout,
        split,
        with_draft_head=drafts_with_own_head(config),
        read_processor=checkpoint.image_processor if checkpoint and config.most_images else None,
        processor_overrides=config.mm_processor_kwargs,
        whole_tower=config.mm_encoder_tp_mode == "data",
        quantization=config.quantization,
        pooling=read_pooling(config, checkpoint) if checkpoint else None,
    )
    add_named_draft(config, model, files)
    set_cache_dtype(model, config.kv_cache_dtype, model_config, files)
    if config.enable_lora:
        add_slots(model, config.max_loras, config.max_lora_rank, config.lora_target_modules)
    return model


def resolve_model(config: EngineConfig, checkpoint: Checkpoint) -> CausalLM:
    """The model by its configs alone, which is enough to refuse most options that do not suit it."""
    describe = functools.partial(describe_model, config, checkpoint=checkpoint)
    model = describe(checkpoint.model_config(config.hf_overrides))
    check_overrides(checkpoint.model_config({}), config.hf_overrides, describe)
    if config.fp8_prefill and not any(packing.code == "e4m3" for packing in packings_of(model)):
        raise StartupError("--fp8-prefill needs FP8 weights. For a 16-bit checkpoint, add --quantization fp8.")
    return model
