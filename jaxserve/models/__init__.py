"""One file for each architecture, and the registry that finds it from a config."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp

from jaxserve.config.pooling import Pooling
from jaxserve.errors import StartupError
from jaxserve.models import gemma4, gemma4_unified, llama, mistral, qwen2, qwen3, qwen3_5
from jaxserve.models.base import CausalLM
from jaxserve.models.drafts import kind_of_draft
from jaxserve.models.hf_config import HFConfig
from jaxserve.models.pooling import add_pooling
from jaxserve.weights.dividing import divide
from jaxserve.weights.formats import choose_format
from jaxserve.weights.loading import check_tower
from jaxserve.weights.naming import adopt_storage
from jaxserve.weights.split import WHOLE, Split
from jaxserve.weights.tensors import TensorInfo

ARCHITECTURES: dict[str, Callable[[HFConfig, jnp.dtype], CausalLM]] = {
    "LlamaForCausalLM": llama.build,
    "MistralForCausalLM": mistral.build,
    "MinistralForCausalLM": mistral.build,
    "Qwen2ForCausalLM": qwen2.build,
    "Qwen3ForCausalLM": qwen3.build,
    "Qwen3MoeForCausalLM": qwen3.build_moe,
    "Qwen3_5ForCausalLM": qwen3_5.build,
    "Qwen3_5MoeForCausalLM": qwen3_5.build,
    "Gemma4ForCausalLM": gemma4.Gemma4,
    "Gemma4UnifiedForCausalLM": gemma4_unified.Gemma4Unified,
}
# transformers' other classes around the same language model.
_OTHER_CLASSES = re.compile(r"(ForConditionalGeneration|ForSequenceClassification|TextModel|Model)$")
_EMBEDDING = "embed_tokens.weight"
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


def build_model(
    config_json: Mapping[str, Any],
    dtype: str = "auto",
    layout: Mapping[str, TensorInfo] | None = None,
    split: Split = WHOLE,
    *,
    with_draft_head: bool = False,
    read_processor: Callable[[], Mapping[str, Any]] | None = None,
    processor_overrides: Mapping[str, Any] | None = None,
    whole_tower: bool = False,
    quantization: str | None = None,
    pooling: Pooling | None = None,
) -> CausalLM:
    """The model that a `config.json` describes, with shapes in place of its weights.

    `layout` says how each tensor is really stored. Without it, the config's word is taken. With `read_processor`,
    which gives the image processor's settings, the model has its vision tower; `whole_tower` copies that to every
    device.
    """
    if kind_of_draft(config_json):
        raise StartupError(
            """This is a draft model. Serve its target, and name this in --speculative-config '{"model": ...}'."""
        )
    config = HFConfig(config_json)
    names = list(map(str, config.optional("architectures", list, [])))
    causal = (_OTHER_CLASSES.sub("ForCausalLM", name) for name in names)
    build = next((ARCHITECTURES[name] for name in causal if name in ARCHITECTURES), None)
    if build is None:
        found = f"The architecture {', '.join(names)} is not supported" if names else "config.json has no architectures"
        raise StartupError(f"{found}. jaxserve runs {', '.join(ARCHITECTURES)}, and their multimodal forms.")
    if dtype == "auto":
        dtype = config.optional("dtype", str, None) or config.optional("torch_dtype", str, "float32")
    dtype = _DTYPE_ALIASES.get(dtype, dtype)
    if dtype not in ("bfloat16", "float16", "float32"):
        raise StartupError(f"The checkpoint's type {dtype} is not supported. Choose one with --dtype.")
    try:
        model = build(config, jnp.dtype(dtype))
        if with_draft_head:
            model.add_draft_head(config)
    except KeyError as error:
        raise StartupError(f"config.json lacks the key {error}.") from None
    model.backbone_name = _backbone_name(config, layout)
    if pooling:
        add_pooling(model, pooling)
    if model.generates and model.tower_class and read_processor and config.optional("vision_config", dict, None):
        _add_tower(model, config, read_processor, processor_overrides or {}, 1 if whole_tower else split.devices)
    adopt_storage(model, choose_format(config.optional("quantization_config", dict, None), quantization), layout)
    if model.tower and layout:
        with _or_only_text(model):
            check_tower(model, layout)
    if processor_overrides and read_processor and not model.tower:
        raise StartupError(f"--mm-processor-kwargs has no effect, since only text is served. {model.why_no_images}")
    divide(model, split)
    if model.draft_model:
        model.draft_model.add_shortlist(model)
    return model


def _backbone_name(config: HFConfig, layout: Mapping[str, TensorInfo] | None) -> str:
    """A save of the text model alone may keep the multimodal names or not, and a save with no head has no prefix."""
    usual = "model.language_model" if config.optional("text_config", dict, None) else "model"
    stored = [name.removesuffix(_EMBEDDING).rstrip(".") for name in layout or () if name.endswith(_EMBEDDING)]
    return stored[0] if len(stored) == 1 else usual


def _add_tower(
    model: CausalLM,
    config: HFConfig,
    read_processor: Callable[[], Mapping[str, Any]],
    overrides: Mapping[str, Any],
    devices: int,
) -> None:
    assert model.tower_class is not None
    with _or_only_text(model):
        processor = HFConfig({**read_processor(), **overrides}, "the image processor's config")
        model.tower = model.tower_class(config, processor, devices, model.dtype)
    if model.tower and (unused := sorted(overrides.keys() - processor.consulted)):
        raise StartupError(f"--mm-processor-kwargs sets {unused[0]}, which this model does not use.")


@contextlib.contextmanager
def _or_only_text(model: CausalLM) -> Iterator[None]:
    """A checkpoint whose tower cannot be used, as many a fine-tune's, still serves text."""
    try:
        yield
    except (StartupError, KeyError) as error:
        cause = f"Its configs lack the key {error}." if isinstance(error, KeyError) else error
        model.why_no_images = f"This checkpoint's vision tower cannot be used. {cause}"
        if model.tower:
            del model.tower
