"""Gemma 4: dense, MoE, and the E models with their per-layer inputs and shared KV.

Shapes beyond those of the layers: L layers, P the width of a per-layer input.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.errors import StartupError
from jaxserve.layers.attention import Attention, AttentionStyle
from jaxserve.layers.cache import PagedCache, StepContext
from jaxserve.layers.linear import Embedding, Linear
from jaxserve.layers.mlp import GatedMLP
from jaxserve.layers.moe import Experts, route_with_mlp
from jaxserve.layers.norm import NormStyle, ResidualNorm, RMSNorm
from jaxserve.layers.rotary import Rotary, Rotation
from jaxserve.models.base import Backbone, CausalLM, ImageInputs, widest_activation
from jaxserve.models.hf_config import FULL, SLIDING, HFConfig
from jaxserve.models.vision.base import Tower
from jaxserve.models.vision.gemma4 import Gemma4Tower
from jaxserve.weights.weight import value, vector
from pallas_kernels.backend import Backend
from pallas_kernels.norm import Branch, Update
from pallas_kernels.norm.reference import joined
from pallas_kernels.partial_sums import PartialSums


class GemmaResidual(NamedTuple):
    x: jax.Array  # [T, D] float32
    normed: jax.Array  # [T, D] in the model's type
    depth: jax.Array  # A value, not an attribute of the layer, so that layers of a kind share one program.


class Shared(NamedTuple):
    rotations: dict[str, Rotation]  # by layer type
    layer_inputs: jax.Array | None  # [T, L, P]


class Router(nnx.Module):
    def __init__(self, config: HFConfig, dtype: jnp.dtype) -> None:
        width, count = config.size("hidden_size"), config.size("num_experts")
        self.scale = vector("scale", width, jnp.float32)
        self.scores = Linear({"proj": count}, width, dtype)
        self.per_expert_scale = vector("per_expert_scale", count, jnp.float32)
        self.top_k = config.size("top_k_experts")

    @property
    def rule(self) -> dict[str, Any]:
        gain = 1 / math.sqrt(len(value(self.scale)))
        return {"top_k": self.top_k, "scales": value(self.per_expert_scale), "renormalize": True, "gain": gain}


class Layer(nnx.Module):
    def __init__(self, config: HFConfig, kind: str, cache: PagedCache, shares_kv: bool, dtype: jnp.dtype) -> None:
        width, style = config.size("hidden_size"), NormStyle(config.norm_eps)
        hidden = config.size("intermediate_size")
        if shares_kv and config.optional("use_double_wide_mlp", bool, False):
            hidden *= 2
        self.kind = kind
        self.input_layernorm = ResidualNorm(width, style, dtype)
        self.self_attn = Attention(width, _attention_style(config, kind, cache, shares_kv), dtype)
        self.post_attention_layernorm = RMSNorm(width, style)
        self.pre_feedforward_layernorm = ResidualNorm(width, style, dtype)
        self.mlp = GatedMLP(width, hidden, dtype, activation="gelu_tanh")
        self.post_feedforward_layernorm = RMSNorm(width, style)
        self.layer_scalar = vector("layer_scalar", 1, jnp.float32)
        self.has_experts = config.optional("enable_moe_block", bool, False)
        if self.has_experts:
            count, expert_hidden = config.size("num_experts"), config.size("moe_intermediate_size")
            self.router = Router(config, dtype)
            self.experts = Experts(count, width, expert_hidden, dtype, "gelu_tanh")
            self.post_feedforward_layernorm_1 = RMSNorm(width, style)
            self.pre_feedforward_layernorm_2 = RMSNorm(width, style)
            self.post_feedforward_layernorm_2 = RMSNorm(width, style)
        if input_width := _layer_input_width(config):
            self.input_gate = Linear({"per_layer_input_gate": input_width}, width, dtype)
            self.input_out = Linear({"per_layer_projection": width}, input_width, dtype)
            self.post_per_layer_input_norm = RMSNorm(width, style)

    def __call__(
        self, stream: GemmaResidual, pool: jax.Array, shared: Shared, step: StepContext, following: ResidualNorm
    ) -> tuple[GemmaResidual, jax.Array]:
        attended, pool = self.self_attn(stream.normed, pool, shared.rotations[self.kind], step)
        others = (value(self.router.scale), value(self.pre_feedforward_layernorm_2.weight)) if self.has_experts else ()
        x, *normed = self.pre_feedforward_layernorm.read_with(
            others, stream.x, step, attended, self.post_attention_layernorm
        )
        update: Update = self._mixture(normed, step) if self.has_experts else self.mlp(normed[0], step)
        update_norm = self.post_feedforward_layernorm
        if shared.layer_inputs is not None:
            x += update_norm(joined(update, update_norm.style.eps))
            (gate,) = self.input_gate.finished(x, "sums", step)
            gated = jax.nn.gelu(gate.total()) * shared.layer_inputs[:, stream.depth]
            update, update_norm = self.input_out.sums(gated, step), self.post_per_layer_input_norm
        residual = following.read(x, step, update, update_norm, value(self.layer_scalar))
        return GemmaResidual(*residual, stream.depth + 1), pool

    def _mixture(self, normed: list[jax.Array], step: StepContext) -> tuple[Branch, ...]:
        """The dense MLP, the router and the experts each read a norm of their own."""
        for_dense, for_router, for_experts = normed
        router = self.router
        chosen, weights, fed, _ = route_with_mlp(router.scores, for_router, self.mlp, for_dense, step, **router.rule)
        routed = self.experts.partial(for_experts, chosen, weights, step)
        if step.split.devices > 1:  # One all-reduce takes both.
            both = jnp.stack([fed.total(), routed.total()]).astype(self.experts.dtype)
            fed, routed = map(PartialSums.of, step.split.sum(both))
        first, second = self.post_feedforward_layernorm_1, self.post_feedforward_layernorm_2
        return Branch(fed, value(first.weight)), Branch(routed, value(second.weight))


class GemmaBackbone(Backbone):
    def __init__(self, config: HFConfig, layers: list[Layer], dtype: jnp.dtype) -> None:
        vocab, width, style = config.size("vocab_size"), config.size("hidden_size"), NormStyle(config.norm_eps)
        super().__init__(Embedding(vocab, width, dtype), layers, ResidualNorm(width, style, dtype))
        self.input_width = _layer_input_width(config)
        if self.input_width:
            config.expect("vocab_size_per_layer_input", vocab)
            all_inputs = len(layers) * self.input_width
            self.embed_tokens_per_layer = Embedding(vocab, all_inputs, dtype)
            self.to_inputs = Linear({"per_layer_model_projection": all_inputs}, width, dtype)
            self.per_layer_projection_norm = RMSNorm(self.input_width, style)

    def layer_inputs(self, tokens: jax.Array, x: jax.Array, step: StepContext) -> jax.Array:
        shape = (len(tokens), -1, self.input_width)
        looked_up = self.embed_tokens_per_layer.look_up(tokens, step.split).reshape(shape) * math.sqrt(self.input_width)
        projected = self.to_inputs.finished(x, "sums", step)[0].total().reshape(shape) / math.sqrt(x.shape[1])
        return (looked_up + self.per_layer_projection_norm(projected)) / math.sqrt(2)


class Gemma4(CausalLM):
    model: GemmaBackbone
    tower_class: type[Tower] = Gemma4Tower

    def __init__(self, config: HFConfig, dtype: jnp.dtype) -> None:
        config.expect("hidden_activation", "gelu_pytorch_tanh")
        config.expect("use_bidirectional_attention", "vision")
        kinds = config.layer_types((SLIDING, FULL))
        writers = len(kinds) - config.optional("num_kv_shared_layers", int, 0)
        # A later layer reads the cache of the last layer of its own type that writes one.
        last_writer = {kind: at for at, kind in enumerate(kinds[: max(writers, 0)])}
        if set(kinds) - last_writer.keys():
            raise StartupError("num_kv_shared_layers in config.json leaves a type of layer with no cache to share.")
        caches = caches_by_kind(config, kinds)
        layers = [Layer(config, kind, caches[kind], at >= writers, dtype) for at, kind in enumerate(kinds)]
        super().__init__(config, GemmaBackbone(config, layers, dtype), dtype, tied_by_default=True)

        self.caches = tuple(layer.self_attn.cache for layer in layers[:writers])
        self.cache_of_layer = tuple(at if at < writers else last_writer[kind] for at, kind in enumerate(kinds))
        self.rotaries = rotaries(config, caches)
        self.soft_cap = config.optional("final_logit_softcapping", float, None)
        self.pad_token = config.optional("pad_token_id", int, 0)
        self.max_positions = config.size("max_position_embeddings")
        attention_width = max(layer.self_attn.projected_width for layer in layers)
        widest = widest_activation(config, attention_width, config.optional("top_k_experts", int, 0))
        self.activation_width = widest + 3 * len(layers) * self.model.input_width
        self.skipped = (
            *((f"model.{part}.*", "only text is served") for part in ("vision_tower", "embed_vision")),
            *((f"model.{part}.*", "audio is not served") for part in ("audio_tower", "embed_audio")),
            *((f"*.layers.{at}.self_attn.[kv]_*", "their layers share a cache") for at in range(writers, len(layers))),
        )

    def embed(
        self, tokens: jax.Array, positions: jax.Array, images: ImageInputs | None, step: StepContext
    ) -> tuple[GemmaResidual, Shared]:
        x = self.model.embed_tokens.look_up(tokens, step.split) * math.sqrt(self.hidden_size)
        if images is not None:
            x, tokens = images.replace_in(x), jnp.where(images.rows < 0, tokens, self.pad_token)
        layer_inputs = self.model.layer_inputs(tokens, x, step) if self.model.input_width else None
        rotations = {kind: rotary.at(positions) for kind, rotary in self.rotaries}
        return GemmaResidual(*self.model.norms[0].read(x, step), jnp.int32(0)), Shared(rotations, layer_inputs)

    def logits(self, hidden: jax.Array, backend: Backend) -> jax.Array:
        logits = super().logits(hidden, backend)
        if self.soft_cap is None:
            return logits
        # An overflow must stay visible: the cap would turn infinity into a confident logit.
        return jnp.where(jnp.isfinite(logits), self.soft_cap * jnp.tanh(logits / self.soft_cap), logits)


def caches_by_kind(config: HFConfig, kinds: list[str]) -> dict[str, PagedCache]:
    """Published configs give the full layers keys of their own; transformers saves a list of layers."""
    heads = config.per_layer("num_key_value_heads", "head_dim")
    if heads is None:
        kv_heads = full_kv_heads = config.size("num_key_value_heads")
        if config.optional("attention_k_eq_v", bool, False):
            full_kv_heads = config.size("num_global_key_value_heads", kv_heads)
        sliding, full = (kv_heads, config.size("head_dim")), (full_kv_heads, config.size("global_head_dim"))
        heads = [sliding if kind == SLIDING else full for kind in kinds]
    by_kind = dict(zip(kinds, heads, strict=True))
    if heads != [by_kind[kind] for kind in kinds]:
        raise StartupError("per_layer_config in config.json gives different heads to layers of one type.")
    return {
        kind: PagedCache(kv_heads, head_dim, config.size("sliding_window") if kind == SLIDING else None)
        for kind, (kv_heads, head_dim) in by_kind.items()
    }


def rotaries(config: HFConfig, caches: dict[str, PagedCache]) -> tuple[tuple[str, Rotary], ...]:
    return tuple(
        (kind, Rotary.from_parameters(config.rope_parameters(kind), cache.head_dim)) for kind, cache in caches.items()
    )


def _attention_style(config: HFConfig, kind: str, cache: PagedCache, shares_kv: bool) -> AttentionStyle:
    keys_are_values = kind == FULL and config.optional("attention_k_eq_v", bool, False)
    return AttentionStyle(
        config.size("num_attention_heads"),
        cache,
        bias=config.optional("attention_bias", bool, False),
        qk_norm=NormStyle(config.norm_eps),
        v_norm_eps=config.norm_eps,
        scale=1.0,
        projects="" if shares_kv else "k" if keys_are_values else "kv",
        two_way=kind == SLIDING and config.optional("use_bidirectional_attention", str, None) == "vision",
    )


def _layer_input_width(config: HFConfig) -> int:
    return config.optional("hidden_size_per_layer_input", int, 0)
