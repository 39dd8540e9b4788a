"""Dense Qwen3: Llama's outline, with a norm over each query and key head."""

import jax.numpy as jnp

from jaxserve.errors import StartupError
from jaxserve.models.base import CausalLM, Settings
from jaxserve.models.decoder import Decoder, Variant


def build(settings: Settings, dtype: jnp.dtype) -> CausalLM:
    return Decoder(settings, Variant(settings.size("head_dim", 128), _windows(settings), qk_norm=True), dtype)


def _windows(settings: Settings) -> list[int | None]:
    layers = settings.size("num_hidden_layers")
    if not settings.optional("use_sliding_window", bool, False):
        return [None] * layers
    first_sliding = settings.optional("max_window_layers", int, 28)
    by_depth = ["sliding_attention" if layer >= first_sliding else "full_attention" for layer in range(layers)]
    kinds = settings.optional("layer_types", list, by_depth)
    if len(kinds) != layers or not set(kinds) <= {"sliding_attention", "full_attention"}:
        raise StartupError(f"layer_types in config.json must be {layers} of sliding_attention and full_attention.")
    return [settings.size("sliding_window") if kind == "sliding_attention" else None for kind in kinds]
