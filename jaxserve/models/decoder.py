"""The pre-norm decoder that Llama and Qwen3 share."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.errors import StartupError
from jaxserve.layers.attention import Attention
from jaxserve.layers.cache import PagedCache, StepContext
from jaxserve.layers.linear import Embedding
from jaxserve.layers.mlp import GatedMLP
from jaxserve.layers.norm import RMSNorm
from jaxserve.layers.rotary import Rotary, Rotation
from jaxserve.models.base import CausalLM, Settings


@dataclasses.dataclass(frozen=True)
class Variant:
    """Where architectures with this outline differ."""

    head_dim: int
    windows: list[int | None]  # one for each layer
    qk_norm: bool = False
    mlp_bias: bool = False


class DecoderLayer(nnx.Module):
    def __init__(self, settings: Settings, variant: Variant, cache: PagedCache, dtype: jnp.dtype) -> None:
        width, eps = settings.size("hidden_size"), settings.optional("rms_norm_eps", float, 1e-6)
        self.input_layernorm = RMSNorm(width, eps, dtype)
        self.self_attn = Attention(
            width,
            settings.size("num_attention_heads"),
            cache,
            dtype,
            bias=settings.optional("attention_bias", bool, False),
            qk_norm_eps=eps if variant.qk_norm else None,
        )
        self.post_attention_layernorm = RMSNorm(width, eps, dtype)
        self.mlp = GatedMLP(width, settings.size("intermediate_size"), dtype, bias=variant.mlp_bias)

    def __call__(
        self, x: jax.Array, pool: jax.Array, rotation: Rotation, step: StepContext
    ) -> tuple[jax.Array, jax.Array]:
        """The [T, D] residual stream stays in float32."""
        attended, pool = self.self_attn(self.input_layernorm(x), pool, rotation, step)
        x += attended
        return x + self.mlp(self.post_attention_layernorm(x)), pool


class Backbone(nnx.Module):
    def __init__(self, settings: Settings, variant: Variant, caches: tuple[PagedCache, ...], dtype: jnp.dtype) -> None:
        width = settings.size("hidden_size")
        self.embed_tokens = Embedding(settings.size("vocab_size"), width, dtype)
        self.layers = nnx.List([DecoderLayer(settings, variant, cache, dtype) for cache in caches])
        self.norm = RMSNorm(width, settings.optional("rms_norm_eps", float, 1e-6), dtype)


class Decoder(CausalLM):
    def __init__(self, settings: Settings, variant: Variant, dtype: jnp.dtype) -> None:
        settings.expect("hidden_act", "silu")
        heads = settings.size("num_attention_heads")
        kv_heads = settings.size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise StartupError(f"config.json has {heads} attention heads, which {kv_heads} KV heads do not divide.")
        self.dtype = dtype
        self.vocab_size, self.hidden_size = settings.size("vocab_size"), settings.size("hidden_size")
        self.max_positions = settings.size("max_position_embeddings")
        self.activation_width = max(3 * settings.size("intermediate_size"), 4 * heads * variant.head_dim)
        self.caches = tuple(PagedCache(kv_heads, variant.head_dim, window) for window in variant.windows)
        self.rotary = Rotary.from_parameters(settings.rope_parameters(), variant.head_dim)

        tied = settings.optional("tie_word_embeddings", bool, False)
        self.model = Backbone(settings, variant, self.caches, dtype)
        self.lm_head = None if tied else Embedding(self.vocab_size, self.hidden_size, dtype)
        self.skipped = (("*.rotary_emb.inv_freq", "computed from the config"),)
        self.tied = (("lm_head.weight", "model.embed_tokens.weight"),) if tied else ()

    @property
    def layers(self) -> Sequence[nnx.Module]:
        return list(self.model.layers)

    def embed(self, tokens: jax.Array, positions: jax.Array) -> tuple[jax.Array, Rotation]:
        return self.model.embed_tokens.look_up(tokens), self.rotary.at(positions)

    def final_hidden(self, x: jax.Array) -> jax.Array:
        return self.model.norm(x).astype(self.dtype)

    def logits(self, hidden: jax.Array) -> jax.Array:
        return (self.model.embed_tokens if self.lm_head is None else self.lm_head).logits(hidden)
