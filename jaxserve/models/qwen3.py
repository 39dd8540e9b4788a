"""Qwen3, dense and MoE: Llama's outline, with a norm over each query and key head."""

import jax.numpy as jnp

from jaxserve.layers.attention import Attention, AttentionStyle
from jaxserve.layers.cache import PagedCache
from jaxserve.layers.mlp import GatedMLP
from jaxserve.layers.moe import Experts, SparseMLP
from jaxserve.layers.norm import NormStyle
from jaxserve.layers.rotary import Rotary
from jaxserve.models.base import CausalLM
from jaxserve.models.decoder import Decoder, FeedForward
from jaxserve.models.settings import Settings


def build(settings: Settings, dtype: jnp.dtype) -> CausalLM:
    layers, first_sliding = settings.size("num_hidden_layers"), settings.optional("max_window_layers", int, 28)
    windows: list[int | None] = [None] * layers
    if settings.optional("use_sliding_window", bool, False):
        by_depth = ["sliding_attention" if at >= first_sliding else "full_attention" for at in range(layers)]
        kinds = settings.layer_types(("sliding_attention", "full_attention"), by_depth)
        windows = [settings.size("sliding_window") if kind == "sliding_attention" else None for kind in kinds]
    mlps = [_dense(settings, dtype) for _ in range(layers)]
    return _decoder(settings, settings.size("head_dim", 128), windows, mlps, dtype)


def build_moe(settings: Settings, dtype: jnp.dtype) -> CausalLM:
    settings.expect("use_sliding_window", False)
    layers, period = settings.size("num_hidden_layers"), settings.size("decoder_sparse_step", 1)
    dense_layers = settings.optional("mlp_only_layers", list, [])
    mlps = [(_dense if at in dense_layers or (at + 1) % period else _sparse)(settings, dtype) for at in range(layers)]
    head_dim = settings.size("head_dim", settings.size("hidden_size") // settings.size("num_attention_heads"))
    return _decoder(settings, head_dim, [None] * layers, mlps, dtype)


def _dense(settings: Settings, dtype: jnp.dtype) -> FeedForward:
    return GatedMLP(settings.size("hidden_size"), settings.size("intermediate_size"), dtype)


def _sparse(settings: Settings, dtype: jnp.dtype) -> FeedForward:
    count = settings.size("num_experts", settings.optional("num_local_experts", int, None))
    experts = Experts(count, settings.size("hidden_size"), settings.size("moe_intermediate_size"), dtype)
    renormalize = settings.optional("norm_topk_prob", bool, False)
    return SparseMLP(experts, settings.size("num_experts_per_tok"), renormalize=renormalize)


def _decoder(
    settings: Settings, head_dim: int, windows: list[int | None], mlps: list[FeedForward], dtype: jnp.dtype
) -> CausalLM:
    settings.expect("partial_rotary_factor", 1)
    heads, norm = settings.size("num_attention_heads"), NormStyle(settings.optional("rms_norm_eps", float, 1e-6))

    def attention(window: int | None) -> Attention:
        cache = PagedCache(settings.size("num_key_value_heads", heads), head_dim, window)
        style = AttentionStyle(heads, cache, bias=settings.optional("attention_bias", bool, False), qk_norm=norm)
        return Attention(settings.size("hidden_size"), style, dtype)

    blocks = list(zip(map(attention, windows), mlps, strict=True))
    return Decoder(settings, blocks, norm, Rotary.from_parameters(settings.rope_parameters(), head_dim), dtype)
