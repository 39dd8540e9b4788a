"""What an architecture gives the runner."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.engine.request import ONLY_TEXT
from jaxserve.errors import StartupError
from jaxserve.layers.cache import Cache, StepContext
from jaxserve.layers.linear import Embedding, Head
from jaxserve.layers.norm import ResidualNorm
from jaxserve.layers.shortlist import Candidates, Shortlist
from jaxserve.models.hf_config import HFConfig
from jaxserve.models.vision.base import Tower
from jaxserve.weights.packing import Unused
from jaxserve.weights.split import WHOLE
from jaxserve.weights.weight import Weight, part_bytes
from jaxserve.weights.with_draft import DRAFT
from pallas_kernels.backend import Backend


class ImageInputs(NamedTuple):
    """What images change about a run of tokens."""

    embeddings: jax.Array  # [any, D]
    rows: jax.Array  # [T] each token's row of those, or -1 for text
    shifts: jax.Array  # [T, 3] its rotary position on each axis, less its index in the cache

    def replace_in(self, x: jax.Array) -> jax.Array:
        return jnp.where(self.rows[:, None] < 0, x, self.embeddings[jnp.maximum(self.rows, 0)])


class Backbone(nnx.Module):
    def __init__(self, embed_tokens: Embedding, layers: Sequence[Any], norm: ResidualNorm) -> None:
        self.embed_tokens, self.layers, self.norm = embed_tokens, nnx.List(layers), norm

    @property
    def norms(self) -> list[ResidualNorm]:
        """The one before each layer, and then the final one."""
        return [*(layer.input_layernorm for layer in self.layers), self.norm]


class CausalLM(nnx.Module):
    """A module's path, with a weight's `Source`, gives the tensor's name in the checkpoint.

    Each layer is called as `stream, cache = layer(stream, cache, shared, step, following)`. It ends with the norm that
    follows it, which adds its last result in the same launch. Layers that are alike share a program.
    """

    max_positions: int
    activation_width: int  # the values that one token holds at once in the widest layer, to size the workspace
    caches: tuple[Cache, ...]
    cache_of_layer: tuple[int, ...]  # an index into `caches`
    draft_model: "DraftModel | None" = None
    is_made_for_fp8_cache = False
    generates = True  # This and the next three are set by `add_pooling`.
    pools = False
    score_tokens: tuple[int, ...] = ()
    score: Weight | None = None
    tower_class: type[Tower] | None = None
    tower: Tower | None = None
    why_no_images = ONLY_TEXT
    backbone_name = "model"  # what the checkpoint calls `self.model`
    skipped: tuple[tuple[str, str], ...] = ()  # globs of tensors that have no place here, each with its reason
    unused: tuple[Unused, ...] = ()  # the same, from the checkpoint's format

    def __init__(self, config: HFConfig, model: Backbone, dtype: jnp.dtype, *, tied_by_default: bool = False) -> None:
        config.expect("is_causal", True)
        self.dtype, self.split = dtype, WHOLE
        self.vocab_size, self.hidden_size = config.size("vocab_size"), config.size("hidden_size")
        self.model = model
        tied = config.optional("tie_word_embeddings", bool, tied_by_default)
        self.lm_head = None if tied else Head(self.vocab_size, self.hidden_size, dtype)

    def without_tower(self) -> Self:
        """Shares this model's weights. A step's programs take these alone, since each argument slows a launch."""
        if self.tower is None:
            return self
        language = copy.copy(self)
        del language.tower
        return language

    def embed(
        self, tokens: jax.Array, positions: jax.Array, images: ImageInputs | None, step: StepContext
    ) -> tuple[Any, Any]:
        """[T] ids give the first layer's stream, and what all layers share."""
        raise NotImplementedError

    @property
    def head(self) -> Embedding | Head:
        return self.model.embed_tokens if self.lm_head is None else self.lm_head

    @property
    def taps(self) -> tuple[int, ...]:
        return self.draft_model.taps if self.draft_model else ()

    def final_hidden(self, stream: Any) -> jax.Array:
        """The last layer's stream gives the [T, D] states that the head reads."""
        return stream.normed

    def logits(self, hidden: jax.Array, backend: Backend) -> jax.Array:
        """[S, D] gives [S, V] in float32."""
        return self.head.logits(hidden, self.split, backend)

    def add_draft_head(self, config: HFConfig) -> None:
        """Attaches the checkpoint's own."""
        raise StartupError("This model has no MTP head. The method ngram in --speculative-config works for any model.")

    def attach(self, draft: "DraftModel") -> None:
        self.draft_model = draft
        self.caches += draft.caches
        # Each tap is kept through the later layers, and then joined to the others.
        tapped = 2 * len(draft.taps) * self.hidden_size
        self.activation_width = max(self.activation_width, draft.activation_width) + tapped


class DraftStates(NamedTuple):
    final: jax.Array  # [T, any] what the draft model's head reads
    carried: jax.Array  # [T, any] the state that it takes with the token that this gives
    pools: list[Any]


class DraftModel(nnx.Module):
    """Guesses the token after next, from a state of the target and the next token."""

    name = DRAFT  # what the checkpoint calls it
    taps: tuple[int, ...] = ()  # the target's layers whose inputs it reads; with none, it reads the final states
    caches: tuple[Cache, ...] = ()  # its own, which come last in the target's
    cache_of_layer: tuple[int, ...]  # an index into the target's `caches`
    activation_width = 0
    shortlist: Shortlist | None = None

    def enter(self, features: jax.Array, step: StepContext) -> jax.Array:
        """The target's [T, taps * D] or final [T, D] states give those that it takes."""
        return features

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
        """For [T] states at these positions, and the token after each."""
        raise NotImplementedError

    def head(self, target: CausalLM) -> Embedding | Head:
        return target.head

    def head_bytes(self, target: CausalLM) -> int:
        """What a device reads to choose one draft."""
        return part_bytes(self.shortlist or self.head(target), target.split)

    def add_shortlist(self, target: CausalLM) -> None:
        """Once it is known how the head is stored and divided."""
        if Shortlist.suits(head := self.head(target)):
            self.shortlist = Shortlist(head, target.split)

    def candidates(self, target: CausalLM, final: jax.Array, step: StepContext) -> Candidates:
        if self.shortlist:
            return self.shortlist(self.head(target), final, step.split, step.backend)
        return Candidates(self.head(target).logits(final, step.split, step.backend))


def widest_activation(config: HFConfig, attention_width: int, experts_per_token: int = 0) -> int:
    expert = config.optional("hidden_size", int, 0) + 3 * config.optional("moe_intermediate_size", int, 0)
    return max(4 * attention_width, 3 * config.optional("intermediate_size", int, 0) + experts_per_token * expert)
