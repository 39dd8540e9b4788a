"""The pre-norm outline that Llama and the Qwens share: `x += mix(norm(x))`, then `x += mlp(norm(x))`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.layers.attention import Attention
from jaxserve.layers.cache import StepContext
from jaxserve.layers.gated_delta import GatedDelta
from jaxserve.layers.linear import Embedding
from jaxserve.layers.mlp import GatedMLP
from jaxserve.layers.moe import SparseMLP
from jaxserve.layers.norm import NormStyle, Residual, ResidualNorm
from jaxserve.layers.rotary import Rotary, Rotation
from jaxserve.models.base import Backbone, CausalLM, ImageInputs, widest_activation
from jaxserve.models.hf_config import HFConfig

Mixer = Attention | GatedDelta
FeedForward = GatedMLP | SparseMLP


class DecoderLayer(nnx.Module):
    def __init__(self, width: int, norm: NormStyle, mixer: Mixer, mlp: FeedForward) -> None:
        self.input_layernorm = ResidualNorm(width, norm, mixer.out.dtype)
        if isinstance(mixer, Attention):
            self.self_attn = mixer
        else:
            self.linear_attn = mixer
        self.post_attention_layernorm = ResidualNorm(width, norm, mixer.out.dtype)
        self.mlp = mlp

    def __call__(
        self, stream: Residual, cache: Any, rotation: Rotation, step: StepContext, following: ResidualNorm
    ) -> tuple[Residual, Any]:
        if hasattr(self, "self_attn"):
            mixed, cache = self.self_attn(stream.normed, cache, rotation, step)
        else:
            mixed, cache = self.linear_attn(stream.normed, cache, step)
        x, normed = self.post_attention_layernorm.read(stream.x, step, mixed)
        return following.read(x, step, self.mlp(normed, step)), cache


class Decoder(CausalLM):
    skipped: tuple[tuple[str, str], ...] = (("*.rotary_emb.inv_freq", "computed from the config"),)

    def __init__(
        self,
        config: HFConfig,
        blocks: Sequence[tuple[Mixer, FeedForward]],
        norm: NormStyle,
        rotary: Rotary,
        dtype: jnp.dtype,
    ) -> None:
        config.expect("hidden_act", "silu")
        config.expect("per_layer_config", {})
        config.expect("use_bidirectional_attention", False)
        width = config.size("hidden_size")
        layers = [DecoderLayer(width, norm, mixer, mlp) for mixer, mlp in blocks]
        embedding = Embedding(config.size("vocab_size"), width, dtype)
        super().__init__(config, Backbone(embedding, layers, ResidualNorm(width, norm, dtype)), dtype)
        self.rotary = rotary
        self.max_positions = max(config.size("max_position_embeddings"), rotary.reach)
        self.caches = tuple(mixer.cache for mixer, _ in blocks)
        self.cache_of_layer = tuple(range(len(layers)))
        mixer_width = max(mixer.projected_width for mixer, _ in blocks)
        self.activation_width = widest_activation(config, mixer_width, config.optional("num_experts_per_tok", int, 0))

    def embed(
        self, tokens: jax.Array, positions: jax.Array, images: ImageInputs | None, step: StepContext
    ) -> tuple[Residual, Rotation]:
        x, rotation = self.embedded(tokens, positions, images, step)
        return self.model.norms[0].read(x, step), rotation

    def embedded(
        self, tokens: jax.Array, positions: jax.Array, images: ImageInputs | None, step: StepContext
    ) -> tuple[jax.Array, Rotation]:
        """The [T, D] embeddings in float32, and the angles of their positions."""
        x = self.model.embed_tokens.look_up(tokens, step.split)
        if images is None:
            return x, self.rotary.at(positions)
        return images.replace_in(x), self.rotary.at(positions[:, None] + images.shifts)
