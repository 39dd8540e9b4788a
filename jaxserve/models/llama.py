"""Llama 3.x, and models in its format such as SmolLM2."""

import jax.numpy as jnp

from jaxserve.layers.attention import Attention, AttentionStyle
from jaxserve.layers.cache import PagedCache
from jaxserve.layers.mlp import GatedMLP
from jaxserve.layers.norm import NormStyle
from jaxserve.layers.rotary import Rotary
from jaxserve.models.base import CausalLM
from jaxserve.models.decoder import Decoder
from jaxserve.models.settings import Settings


def build(settings: Settings, dtype: jnp.dtype) -> CausalLM:
    settings.expect("partial_rotary_factor", 1)
    width, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    cache = PagedCache(settings.size("num_key_value_heads", heads), settings.size("head_dim", width // heads))
    style = AttentionStyle(heads, cache, bias=settings.optional("attention_bias", bool, False))
    hidden, mlp_bias = settings.size("intermediate_size"), settings.optional("mlp_bias", bool, False)
    blocks = [
        (Attention(width, style, dtype), GatedMLP(width, hidden, dtype, bias=mlp_bias))
        for _ in range(settings.size("num_hidden_layers"))
    ]
    norm = NormStyle(settings.optional("rms_norm_eps", float, 1e-6))
    return Decoder(settings, blocks, norm, Rotary.from_parameters(settings.rope_parameters(), cache.head_dim), dtype)
