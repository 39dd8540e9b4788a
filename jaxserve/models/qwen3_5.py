"""Qwen3.5, dense and MoE: Qwen3's outline, in which most layers mix tokens by the gated delta rule.

Its rotary has three axes of position, which are all equal for text, and so it is plain partial rotary here.
"""

import jax.numpy as jnp

from jaxserve.layers.attention import Attention, AttentionStyle
from jaxserve.layers.cache import PagedCache
from jaxserve.layers.gated_delta import DeltaSizes, GatedDelta
from jaxserve.layers.mlp import GatedMLP
from jaxserve.layers.moe import Experts, SparseMLP
from jaxserve.layers.norm import NormStyle
from jaxserve.layers.rotary import Rotary
from jaxserve.models.base import CausalLM
from jaxserve.models.decoder import Decoder, FeedForward, Mixer
from jaxserve.models.settings import Settings


class Qwen35(Decoder):
    backbone_name = "model.language_model"
    skipped = (("model.visual.*", "only text is served"), ("mtp.*", "the draft head is not used"))


def build(settings: Settings, dtype: jnp.dtype) -> CausalLM:
    settings.expect("attn_output_gate", True)
    settings.expect("mlp_only_layers", [])
    period = settings.size("full_attention_interval", 4)
    by_period = [
        "linear_attention" if (at + 1) % period else "full_attention"
        for at in range(settings.size("num_hidden_layers"))
    ]
    kinds = settings.layer_types(("linear_attention", "full_attention"), by_period)
    norm = NormStyle(settings.optional("rms_norm_eps", float, 1e-6), offset=1)
    blocks = [(_mixer(settings, kind, norm, dtype), _mlp(settings, dtype)) for kind in kinds]
    rotary = Rotary.from_parameters(settings.rope_parameters(partial_rotary_factor=0.25), settings.size("head_dim"))
    return Qwen35(settings, blocks, norm, rotary, dtype)


def _mixer(settings: Settings, kind: str, norm: NormStyle, dtype: jnp.dtype) -> Mixer:
    width = settings.size("hidden_size")
    if kind == "full_attention":
        cache = PagedCache(settings.size("num_key_value_heads"), settings.size("head_dim"))
        bias = settings.optional("attention_bias", bool, False)
        style = AttentionStyle(settings.size("num_attention_heads"), cache, bias=bias, qk_norm=norm, gated=True)
        return Attention(width, style, dtype)
    sizes = DeltaSizes(
        key_heads=settings.size("linear_num_key_heads"),
        value_heads=settings.size("linear_num_value_heads"),
        key_dim=settings.size("linear_key_head_dim"),
        value_dim=settings.size("linear_value_head_dim"),
        taps=settings.size("linear_conv_kernel_dim"),
    )
    return GatedDelta(width, sizes, norm.eps, dtype)


def _mlp(settings: Settings, dtype: jnp.dtype) -> FeedForward:
    width = settings.size("hidden_size")
    if not settings.optional("num_experts", int, 0):
        return GatedMLP(width, settings.size("intermediate_size"), dtype)
    experts = Experts(settings.size("num_experts"), width, settings.size("moe_intermediate_size"), dtype)
    shared_hidden = settings.size("shared_expert_intermediate_size")
    return SparseMLP(experts, settings.size("num_experts_per_tok"), renormalize=True, shared_hidden=shared_hidden)
