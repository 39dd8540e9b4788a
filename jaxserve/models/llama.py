"""Llama 3.x, and models in its format such as SmolLM2."""

import jax.numpy as jnp

from jaxserve.layers.attention import Attention, AttentionStyle
from jaxserve.layers.cache import PagedCache
from jaxserve.layers.mlp import GatedMLP
from jaxserve.layers.norm import NormStyle
from jaxserve.layers.rotary import Rotary
from jaxserve.models.base import CausalLM
from jaxserve.models.decoder import Decoder
from jaxserve.models.hf_config import HFConfig


def build(config: HFConfig, dtype: jnp.dtype) -> CausalLM:
    bias, mlp_bias = (config.optional(key, bool, False) for key in ("attention_bias", "mlp_bias"))
    return build_variant(config, dtype, [None] * config.size("num_hidden_layers"), bias=bias, mlp_bias=mlp_bias)


def build_variant(
    config: HFConfig,
    dtype: jnp.dtype,
    windows: list[int | None],
    *,
    bias: bool = False,
    qkv_bias: bool = False,
    mlp_bias: bool = False,
) -> CausalLM:
    """Llama with these biases, and with this sliding window in each layer."""
    config.expect("partial_rotary_factor", 1)
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads, head_dim = config.size("num_key_value_heads", heads), config.size("head_dim", width // heads)
    styles = (AttentionStyle(heads, PagedCache(kv_heads, head_dim, window), bias, qkv_bias) for window in windows)
    hidden = config.size("intermediate_size")
    blocks = [(Attention(width, style, dtype), GatedMLP(width, hidden, dtype, bias=mlp_bias)) for style in styles]
    norm = NormStyle(config.norm_eps)
    return Decoder(config, blocks, norm, Rotary.from_parameters(config.rope_parameters(), head_dim), dtype)
