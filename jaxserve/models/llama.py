"""Llama 3.x, and models in its format such as SmolLM2."""

import jax.numpy as jnp

from jaxserve.models.base import CausalLM, Settings
from jaxserve.models.decoder import Decoder, Variant


def build(settings: Settings, dtype: jnp.dtype) -> CausalLM:
    variant = Variant(
        head_dim=settings.size("head_dim", settings.size("hidden_size") // settings.size("num_attention_heads")),
        windows=[None] * settings.size("num_hidden_layers"),
        mlp_bias=settings.optional("mlp_bias", bool, False),
    )
    return Decoder(settings, variant, dtype)
