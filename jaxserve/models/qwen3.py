"""Qwen3, dense and MoE: Llama's outline, with a norm over each query and key head."""

import jax.numpy as jnp

from jaxserve.layers.attention import Attention, AttentionStyle
from jaxserve.layers.cache import PagedCache
from jaxserve.layers.mlp import GatedMLP
from jaxserve.layers.moe import Experts, SparseMLP
from jaxserve.layers.norm import NormStyle
from jaxserve.layers.rotary import Rotary
from jaxserve.models import qwen2
from jaxserve.models.base import CausalLM
from jaxserve.models.decoder import Decoder, FeedForward
from jaxserve.models.hf_config import HFConfig


def build(config: HFConfig, dtype: jnp.dtype) -> CausalLM:
    mlps = [_dense(config, dtype) for _ in range(config.size("num_hidden_layers"))]
    return _decoder(config, config.size("head_dim", 128), qwen2.windows(config), mlps, dtype)


def build_moe(config: HFConfig, dtype: jnp.dtype) -> CausalLM:
    config.expect("use_sliding_window", False)
    layers, period = config.size("num_hidden_layers"), config.size("decoder_sparse_step", 1)
    dense_layers = config.optional("mlp_only_layers", list, [])
    mlps = [(_dense if at in dense_layers or (at + 1) % period else _sparse)(config, dtype) for at in range(layers)]
    head_dim = config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))
    return _decoder(config, head_dim, [None] * layers, mlps, dtype)


def _dense(config: HFConfig, dtype: jnp.dtype) -> FeedForward:
    return GatedMLP(config.size("hidden_size"), config.size("intermediate_size"), dtype)


def _sparse(config: HFConfig, dtype: jnp.dtype) -> FeedForward:
    count = config.size("num_experts", config.optional("num_local_experts", int, None))
    experts = Experts(count, config.size("hidden_size"), config.size("moe_intermediate_size"), dtype)
    renormalize = config.optional("norm_topk_prob", bool, False)
    return SparseMLP(experts, config.size("num_experts_per_tok"), renormalize=renormalize)


def _decoder(
    config: HFConfig, head_dim: int, windows: list[int | None], mlps: list[FeedForward], dtype: jnp.dtype
) -> CausalLM:
    config.expect("partial_rotary_factor", 1)
    heads, norm = config.size("num_attention_heads"), NormStyle(config.norm_eps)

    def attention(window: int | None) -> Attention:
        cache = PagedCache(config.size("num_key_value_heads", heads), head_dim, window)
        style = AttentionStyle(heads, cache, bias=config.optional("attention_bias", bool, False), qk_norm=norm)
        return Attention(config.size("hidden_size"), style, dtype)

    blocks = list(zip(map(attention, windows), mlps, strict=True))
    return Decoder(config, blocks, norm, Rotary.from_parameters(config.rope_parameters(), head_dim), dtype)
