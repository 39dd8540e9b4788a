"""Qwen3.5, dense and MoE: Qwen3's outline, in which most layers mix tokens by the gated delta rule.

Its rotary has three axes of position, which are all equal for text, and count rows and columns in an image.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.layers.attention import Attention, AttentionStyle
from jaxserve.layers.cache import PagedCache, StepContext
from jaxserve.layers.gated_delta import DeltaSizes, GatedDelta
from jaxserve.layers.linear import Linear
from jaxserve.layers.mlp import GatedMLP
from jaxserve.layers.moe import Experts, SparseMLP
from jaxserve.layers.norm import NormStyle, ResidualNorm, RMSNorm
from jaxserve.layers.rotary import Rotary
from jaxserve.models.base import CausalLM, DraftModel, DraftStates, ImageInputs
from jaxserve.models.decoder import Decoder, DecoderLayer, FeedForward, Mixer
from jaxserve.models.hf_config import HFConfig
from jaxserve.models.vision.qwen3_5 import Qwen35Tower


class DraftHead(DraftModel):
    """The multi-token-prediction head: one more full-attention layer, between the model's own embedding and head."""

    name = "mtp"

    def __init__(self, config: HFConfig, target: CausalLM) -> None:
        config.expect("mtp_num_hidden_layers", 1)
        config.expect("mtp_use_dedicated_embeddings", False)
        width, style, dtype = config.size("hidden_size"), NormStyle(config.norm_eps, offset=1), target.dtype
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = RMSNorm(width, style), RMSNorm(width, style)
        self.join = Linear({"fc": width}, 2 * width, dtype)
        attention = _mixer(config, "full_attention", style, dtype)
        self.layers = nnx.List([DecoderLayer(width, style, attention, _mlp(config, dtype))])
        self.norm = ResidualNorm(width, style, dtype)
        self.caches, self.cache_of_layer = (attention.cache,), (len(target.caches),)

    def __call__(
        self,
        target: CausalLM,
        tokens: jax.Array,
        hidden: jax.Array,
        positions: jax.Array,
        images: ImageInputs | None,
        pools: list[Any],
        step: StepContext,
    ) -> DraftStates:
        assert isinstance(target, Decoder)
        embedded, rotation = target.embedded(tokens, positions, images, step)
        both = jnp.concatenate([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], axis=1)
        stream = self.layers[0].input_layernorm.read(self.join.unrounded(both, step), step)
        stream, pool = self.layers[0](stream, pools[-1], rotation, step, self.norm)
        return DraftStates(stream.normed, stream.normed, [*pools[:-1], pool])


class Qwen35(Decoder):
    tower_class = Qwen35Tower
    skipped: tuple[tuple[str, str], ...] = (
        ("model.visual.*", "only text is served"),
        ("mtp.*", "the draft head is not used"),
    )

    def add_draft_head(self, config: HFConfig) -> None:
        self.attach(DraftHead(config, self))
        self.skipped = tuple(rule for rule in self.skipped if rule[0] != "mtp.*")


def build(config: HFConfig, dtype: jnp.dtype) -> CausalLM:
    config.expect("attn_output_gate", True)
    config.expect("mlp_only_layers", [])
    period = config.size("full_attention_interval", 4)
    by_period = [
        "linear_attention" if (at + 1) % period else "full_attention" for at in range(config.size("num_hidden_layers"))
    ]
    kinds = config.layer_types(("linear_attention", "full_attention"), by_period)
    norm = NormStyle(config.norm_eps, offset=1)
    blocks = [(_mixer(config, kind, norm, dtype), _mlp(config, dtype)) for kind in kinds]
    return Qwen35(config, blocks, norm, _rotary(config), dtype)


def _rotary(config: HFConfig) -> Rotary:
    """The axes take turns, until each has its share of the pairs. The first takes those that are left."""
    parameters = config.rope_parameters(partial_rotary_factor=0.25)
    rotary, shares = Rotary.from_parameters(parameters, config.size("head_dim")), parameters.get("mrope_section")
    axes = (pair % 3 * (pair < 3 * (shares or (11, 11, 10))[pair % 3]) for pair in range(len(rotary.frequencies)))
    return dataclasses.replace(rotary, axes=tuple(axes))


def _mixer(config: HFConfig, kind: str, norm: NormStyle, dtype: jnp.dtype) -> Mixer:
    width = config.size("hidden_size")
    if kind == "full_attention":
        cache = PagedCache(config.size("num_key_value_heads"), config.size("head_dim"))
        bias = config.optional("attention_bias", bool, False)
        style = AttentionStyle(config.size("num_attention_heads"), cache, bias=bias, qk_norm=norm, gated=True)
        return Attention(width, style, dtype)
    sizes = DeltaSizes(
        key_heads=config.size("linear_num_key_heads"),
        value_heads=config.size("linear_num_value_heads"),
        key_dim=config.size("linear_key_head_dim"),
        value_dim=config.size("linear_value_head_dim"),
        taps=config.size("linear_conv_kernel_dim"),
    )
    return GatedDelta(width, sizes, norm.eps, dtype)


def _mlp(config: HFConfig, dtype: jnp.dtype) -> FeedForward:
    width = config.size("hidden_size")
    if not config.optional("num_experts", int, 0):
        return GatedMLP(width, config.size("intermediate_size"), dtype)
    experts = Experts(config.size("num_experts"), width, config.size("moe_intermediate_size"), dtype)
    shared_hidden = config.size("shared_expert_intermediate_size")
    return SparseMLP(experts, config.size("num_experts_per_tok"), renormalize=True, shared_hidden=shared_hidden)
