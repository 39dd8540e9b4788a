"""Gemma 4's assistants: a few narrow layers with no keys or values of their own, which attend to the target's."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.errors import StartupError
from jaxserve.layers.cache import PagedCache, StepContext
from jaxserve.layers.linear import Embedding, Head, Linear
from jaxserve.layers.shortlist import Candidates, logits_of_rows
from jaxserve.models import gemma4
from jaxserve.models.base import CausalLM, DraftStates, ImageInputs
from jaxserve.models.drafts.base import DraftFiles, SeparateDraft, check_sizes
from jaxserve.models.hf_config import FULL, SLIDING, HFConfig
from jaxserve.weights.weight import value, vector

_ARCHITECTURES = "Gemma4AssistantForCausalLM", "Gemma4UnifiedAssistantForCausalLM"


class Clusters(nnx.Module):
    """The small models' head: it scores clusters of tokens, and then the tokens of the best few."""

    def __init__(self, config: HFConfig, dtype: jnp.dtype) -> None:
        vocab, self.count = config.size("vocab_size"), config.size("num_centroids", 2048)
        self.kept = config.size("centroid_intermediate_top_k", 32)
        if vocab % self.count or self.kept > self.count:
            raise StartupError("num_centroids must divide the vocabulary, and be centroid_intermediate_top_k or more.")
        self.scores = Linear({"centroids": self.count}, config.size("hidden_size"), dtype)
        self.token_ordering = vector("token_ordering", vocab, jnp.int32)

    def __call__(self, head: Embedding, final: jax.Array, step: StepContext) -> Candidates:
        _, best = jax.lax.top_k(self.scores.unrounded(final, step), self.kept)
        tokens = value(self.token_ordering).reshape(self.count, -1)[best].reshape(len(final), -1)
        if tokens.size > head.vocab.count:  # For many requests, it is less to read the whole table once.
            return Candidates(jnp.take_along_axis(head.logits(final, step.split, step.backend), tokens, 1), tokens)
        table, rows = value(head.weight), tokens - step.split.first(head.vocab)
        logits = logits_of_rows(table, rows, final)
        if step.split.cuts(head.vocab):
            logits = step.split.sum(jnp.where((rows >= 0) & (rows < len(table)), logits, 0))
        return Candidates(logits, tokens)


class Assistant(SeparateDraft):
    method = "mtp"
    skipped: tuple[tuple[str, str], ...] = (("lm_head.weight", "the draft model's head is tied"),)

    @staticmethod
    def describes(config: HFConfig) -> bool:
        return any(name in _ARCHITECTURES for name in config.optional("architectures", list, []))

    def __init__(self, config_json: Mapping[str, Any], target: CausalLM, files: DraftFiles) -> None:
        config, dtype = HFConfig(config_json), target.dtype
        if not isinstance(target, gemma4.Gemma4):
            raise StartupError("It is an assistant of Gemma 4, and this model is not a Gemma 4.")
        check_sizes(target, config.size("backbone_hidden_size"), config.size("vocab_size"))
        config.expect("hidden_activation", "gelu_pytorch_tanh")
        config.expect("tie_word_embeddings", True)
        config.expect("enable_moe_block", False)
        config.expect("hidden_size_per_layer_input", 0)
        config.expect("num_kv_shared_layers", config.size("num_hidden_layers"), 0)
        kinds, width = config.layer_types((SLIDING, FULL)), config.size("hidden_size")
        caches = gemma4.caches_by_kind(config, kinds)
        last = {layer.kind: at for layer, at in zip(target.model.layers, target.cache_of_layer, strict=True)}
        for kind, cache in caches.items():
            if (found := _described(target.caches[last[kind]]) if kind in last else "none") != _described(cache):
                raise StartupError(f"It reads {kind} with {_described(cache)}, and this model has {found}.")
        self.cache_of_layer = tuple(last[kind] for kind in kinds)
        layers = [gemma4.Layer(config, kind, caches[kind], True, dtype) for kind in kinds]
        self.model, self.rotaries = gemma4.GemmaBackbone(config, layers, dtype), gemma4.rotaries(config, caches)
        self.narrowing = Linear({"pre_projection": width}, 2 * target.hidden_size, dtype)
        self.widening = Linear({"post_projection": target.hidden_size}, width, dtype)
        is_clustered = config.optional("use_ordered_embeddings", bool, False)
        self.masked_embedding = Clusters(config, dtype) if is_clustered else None
        files.check_tokens("masked_embedding.token_ordering", target.vocab_size)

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
        """`positions` are of the last cached tokens. As in transformers, every draft is made from the one after."""
        embedded = target.model.embed_tokens.look_up(tokens, step.split) * math.sqrt(target.hidden_size)
        x = self.narrowing.sums(jnp.concatenate([embedded, hidden], axis=1), step).total().astype(jnp.float32)
        shared = gemma4.Shared({kind: rotary.at(positions + 1) for kind, rotary in self.rotaries}, None)
        stream, pools = gemma4.GemmaResidual(*self.model.norms[0].read(x, step), jnp.int32(0)), list(pools)
        for layer, at, following in zip(self.model.layers, self.cache_of_layer, self.model.norms[1:], strict=True):
            stream, pools[at] = layer(stream, pools[at], shared, step, following)
        return DraftStates(stream.normed, self.widening.sums(stream.normed, step).total(), pools)

    def head(self, target: CausalLM) -> Embedding | Head:
        return self.model.embed_tokens

    def head_bytes(self, target: CausalLM) -> int:
        whole, clusters = super().head_bytes(target), self.masked_embedding
        return whole * clusters.kept // clusters.count if clusters else whole

    def add_shortlist(self, target: CausalLM) -> None:
        if self.masked_embedding is None:
            super().add_shortlist(target)

    def candidates(self, target: CausalLM, final: jax.Array, step: StepContext) -> Candidates:
        if self.masked_embedding is None:
            return super().candidates(target, final, step)
        return self.masked_embedding(self.model.embed_tokens, final, step)


def _described(cache: object) -> str:
    assert isinstance(cache, PagedCache)
    return f"{cache.kv_heads} KV heads of {cache.head_dim}" + f" and a window of {cache.window}" * bool(cache.window)
