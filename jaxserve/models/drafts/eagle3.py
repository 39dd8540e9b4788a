"""EAGLE-3: a layer or so, with a cache of its own, that reads the target's residual stream at three depths.

It comes in the layout of the speculators library, and in that of its authors and SpecForge. Any target will do.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.errors import StartupError
from jaxserve.layers.attention import Attention, AttentionStyle
from jaxserve.layers.cache import PagedCache, StepContext
from jaxserve.layers.linear import Embedding, Head, Linear
from jaxserve.layers.mlp import GatedMLP
from jaxserve.layers.norm import NormStyle, Residual, ResidualNorm, RMSNorm
from jaxserve.layers.rotary import Rotary, Rotation
from jaxserve.layers.shortlist import Candidates
from jaxserve.models.base import CausalLM, DraftStates, ImageInputs, widest_activation
from jaxserve.models.decoder import DecoderLayer
from jaxserve.models.drafts.base import DraftFiles, SeparateDraft, check_sizes
from jaxserve.models.hf_config import FULL, SLIDING, HFConfig
from jaxserve.weights.naming import embedding_name
from jaxserve.weights.weight import value, vector

_ARCHITECTURES = "LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "Eagle3Qwen3ForCausalLM"
_TAPS, _EMBEDDING = "eagle_aux_hidden_state_layer_ids", "embed_tokens.weight"


class FirstLayer(nnx.Module):
    """Its attention reads the next token's embedding beside the stream."""

    def __init__(self, config: HFConfig, style: AttentionStyle, norm: NormStyle, dtype: jnp.dtype) -> None:
        width = config.size("hidden_size")
        self.input_layernorm, self.hidden_norm = RMSNorm(width, norm), RMSNorm(width, norm)
        self.self_attn = Attention(width, style, dtype, inputs=2 * width)
        self.post_attention_layernorm = ResidualNorm(width, norm, dtype)
        self.mlp = _mlp(config, dtype)
        self.norms_stream = config.optional("norm_before_residual", bool, False)

    def __call__(
        self,
        embedded: jax.Array,
        x: jax.Array,
        pool: jax.Array,
        rotation: Rotation,
        step: StepContext,
        following: ResidualNorm,
    ) -> tuple[Residual, jax.Array]:
        normed = self.hidden_norm(x)
        both = jnp.concatenate([self.input_layernorm(embedded), normed], axis=1).astype(self.self_attn.dtype)
        attended, pool = self.self_attn(both, pool, rotation, step)
        x, normed = self.post_attention_layernorm.read(normed if self.norms_stream else x, step, attended)
        return following.read(x, step, self.mlp(normed, step)), pool


class Eagle3(SeparateDraft):
    method = "eagle3"
    skipped: tuple[tuple[str, str], ...] = (
        ("t2d", "only training needs the map to the draft's vocabulary"),
        ("verifier_*", "only training needs the target's head"),
        ("*rotary_emb.inv_freq", "computed from the config"),
    )

    @staticmethod
    def describes(config: HFConfig) -> bool:
        if kind := config.optional("speculators_model_type", str, None):
            return kind == "eagle3"
        names = config.optional("architectures", list, [])
        is_the_authors = names == ["LlamaForCausalLM"] and config.optional("draft_vocab_size", int, 0) > 0
        return is_the_authors or any(name in _ARCHITECTURES for name in names)

    def __init__(self, config_json: Mapping[str, Any], target: CausalLM, files: DraftFiles) -> None:
        config = HFConfig({**config_json, **HFConfig(config_json).optional("transformer_layer_config", dict, {})})
        config.expect("hidden_act", "silu")
        config.assume("max_position_embeddings", 2048)
        width, vocab, dtype = config.size("hidden_size"), config.size("vocab_size"), target.dtype
        check_sizes(target, config.size("target_hidden_size", width), vocab)
        self.taps = _taps(config, len(target.model.layers))
        norm, features = NormStyle(config.norm_eps), len(self.taps) * target.hidden_size
        self.input_norm = RMSNorm(features, norm) if config.optional("norm_before_fc", bool, False) else None
        apart = config.optional("fc_norm", bool, False)
        self.fc_norm = nnx.List([RMSNorm(target.hidden_size, norm) for _ in self.taps if apart])
        self.join = Linear({"fc": width}, features, dtype)

        first, *others = styles = _attention_styles(config, files, norm)
        later = (DecoderLayer(width, norm, Attention(width, style, dtype), _mlp(config, dtype)) for style in others)
        self.layers = nnx.List[Any]([FirstLayer(config, first, norm, dtype), *later])
        self.norm, self.carries_normed = ResidualNorm(width, norm, dtype), config.optional("norm_output", bool, False)
        self.rotary = Rotary.from_parameters(config.rope_parameters(), first.cache.head_dim)
        self.caches = tuple(layer.self_attn.cache for layer in self.layers)
        self.cache_of_layer = tuple(range(len(target.caches), len(target.caches) + len(styles)))
        self.activation_width = widest_activation(config, self.layers[0].self_attn.projected_width)

        is_trained = config.optional("embed_requires_grad", bool, False)
        is_own = files.has(_EMBEDDING, is_trained) and not files.repeats(_EMBEDDING, embedding_name(target))
        self.embed_tokens = Embedding(vocab, width, dtype) if is_own or width != target.hidden_size else None
        self.skipped += ((_EMBEDDING, "the draft model shares the target's embedding"),)
        known = config.size("draft_vocab_size", vocab)
        could_share = (known, width) == (vocab, target.hidden_size)
        self.lm_head = Head(known, width, dtype) if files.has("lm_head.weight", True) or not could_share else None
        self.d2t = vector("d2t", known, jnp.int32) if known != vocab or files.has("d2t", False) else None
        files.check_tokens("d2t", vocab, are_offsets=True)

    def enter(self, features: jax.Array, step: StepContext) -> jax.Array:
        if self.input_norm:
            features = self.input_norm(features)
        if self.fc_norm:
            parts = zip(self.fc_norm, jnp.split(features, len(self.taps), axis=1), strict=True)
            features = jnp.concatenate([norm(part) for norm, part in parts], axis=1)
        return self.join.sums(features, step).total().astype(jnp.float32)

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
        """An image is only its placeholder tokens here. The target's states tell what it shows."""
        embedded = (self.embed_tokens or target.model.embed_tokens).look_up(tokens, step.split)
        (first, *others), pools, rotation = self.cache_of_layer, list(pools), self.rotary.at(positions)
        norms = [*(layer.input_layernorm for layer in self.layers[1:]), self.norm]
        stream, pools[first] = self.layers[0](embedded, hidden, pools[first], rotation, step, norms[0])
        for layer, at, following in zip(self.layers[1:], others, norms[1:], strict=True):
            stream, pools[at] = layer(stream, pools[at], rotation, step, following)
        return DraftStates(stream.normed, stream.normed.astype(jnp.float32) if self.carries_normed else stream.x, pools)

    def head(self, target: CausalLM) -> Embedding | Head:
        return self.lm_head or target.head

    def candidates(self, target: CausalLM, final: jax.Array, step: StepContext) -> Candidates:
        logits, own = super().candidates(target, final, step)
        if self.d2t is None:
            return Candidates(logits, own)
        own = jnp.broadcast_to(jnp.arange(logits.shape[1]), logits.shape) if own is None else own
        return Candidates(logits, own + value(self.d2t)[own])


def _taps(config: HFConfig, layers: int) -> tuple[int, ...]:
    """The layers whose inputs it reads."""
    nested = HFConfig(config.optional("eagle_config", dict, {}))
    nested.expect("use_aux_hidden_state", True)
    given = config.optional(_TAPS, list, None)
    taps = given or nested.optional(_TAPS, list, None) or [2, layers // 2, layers - 3]
    if not given and nested.optional(_TAPS, list, [])[:1] == [1]:
        # SpecForge names layers by their outputs. As in SGLang, a list that begins with 1 is taken for one of those.
        taps = [tap + 1 if type(tap) is int else tap for tap in taps]
    if not all(type(tap) is int and 0 <= tap <= layers for tap in taps):
        raise StartupError(f"It reads the states after {taps} layers ({_TAPS}), and this model has {layers}.")
    return tuple(sorted(taps))


def _attention_styles(config: HFConfig, files: DraftFiles, norm: NormStyle) -> list[AttentionStyle]:
    config.expect("model_type", "llama", "qwen2", "qwen3")
    heads, bias = config.size("num_attention_heads"), config.optional("attention_bias", bool, False)
    sizes = config.size("num_key_value_heads", heads), config.size("head_dim", config.size("hidden_size") // heads)
    has_norms = files.has("layers.0.self_attn.q_norm.weight", config.optional("model_type", str, None) == "qwen3")
    kinds = config.layer_types((SLIDING, FULL), [FULL] * config.size("num_hidden_layers"))
    caches = (PagedCache(*sizes, config.size("sliding_window") if kind == SLIDING else None) for kind in kinds)
    return [AttentionStyle(heads, cache, bias, qk_norm=norm if has_norms else None) for cache in caches]


def _mlp(config: HFConfig, dtype: jnp.dtype) -> GatedMLP:
    bias = config.optional("mlp_bias", bool, False)
    return GatedMLP(config.size("hidden_size"), config.size("intermediate_size"), dtype, bias=bias)
