import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.errors import StartupError
from jaxserve.layers.cache import PagedCache, Pages, StepContext
from jaxserve.layers.linear import Linear
from jaxserve.layers.norm import NormStyle, RMSNorm
from jaxserve.layers.rotary import Rotation
from jaxserve.weights.split import WHOLE, Axis, Dim, Split
from jaxserve.weights.weight import Weight, value
from pallas_kernels.kv_write import Heads
from pallas_kernels.paged_attention import self_attention
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.pool import CacheScales


@dataclasses.dataclass(frozen=True)
class AttentionStyle:
    heads: int
    cache: PagedCache
    bias: bool = False
    qkv_bias: bool = False  # on those three projections alone
    qk_norm: NormStyle | None = None  # over each head, before the rotation
    v_norm_eps: float | None = None  # a norm with no weight
    gated: bool = False  # Each query is followed by a gate on that head's result.
    scale: float | None = None  # head_dim ** -0.5 unless given
    # With "k" the values are projected as the keys are. With "" the layer reads a cache that an earlier one wrote.
    projects: Literal["kv", "k", ""] = "kv"
    two_way: bool = False  # whether a token of an image also sees that image's later tokens


class Attention(nnx.Module):
    """Causal attention with grouped heads, over a paged cache."""

    k_scale: Weight | None = None  # An FP8 cache holds keys and values divided by these, if the checkpoint has them.
    v_scale: Weight | None = None

    def __init__(self, width: int, style: AttentionStyle, dtype: DTypeLike, inputs: int | None = None) -> None:
        heads, kv_heads, head_dim = style.heads, style.cache.kv_heads, style.cache.head_dim
        if heads % kv_heads:
            raise StartupError(f"config.json has {heads} attention heads, which {kv_heads} KV heads do not divide.")
        self.style, self.dtype = style, jnp.dtype(dtype)
        self.cache = dataclasses.replace(style.cache, dtype=self.dtype)
        parts: dict[str, Dim] = {"q_proj": Axis("heads", heads, head_dim * (1 + style.gated))}
        parts |= {f"{letter}_proj": Axis("kv_heads", kv_heads, head_dim) for letter in style.projects}
        self.projected_width = sum(map(WHOLE.width, parts.values()))
        self.qkv = Linear(parts, inputs or width, dtype, bias=style.bias or style.qkv_bias)
        self.out = Linear({"o_proj": width}, Axis("heads", heads, head_dim), dtype, bias=style.bias)
        self.q_norm = RMSNorm(head_dim, style.qk_norm) if style.qk_norm else None
        self.k_norm = RMSNorm(head_dim, style.qk_norm) if style.qk_norm and style.projects else None

    @jax.named_scope("attention")
    def __call__(
        self, x: jax.Array, pages: jax.Array | Pages, rotation: Rotation, step: StepContext
    ) -> tuple[PartialSums, Any]:
        """[T, D] gives [T, D], and the pool with this step's keys and values in it."""
        style, cache = self.style, self.cache
        pool, first_page = pages if isinstance(pages, Pages) else (pages, None)
        table, writes = step.paging[cache.window]
        projected, heads = self.qkv.sums(x, step), self.heads(step.split)
        q_weight, k_weight = (None if norm is None else value(norm.weight) for norm in (self.q_norm, self.k_norm))
        scales = None
        if self.k_scale is not None and self.v_scale is not None:
            scales = CacheScales(value(self.k_scale).ravel(), value(self.v_scale).ravel())
        arrays = rotation.cos, rotation.sin, writes, q_weight, k_weight, scales
        attended, pool = self_attention(
            pool,
            projected,
            *arrays,
            table,
            step.batch if style.two_way else step.batch._replace(ahead=None),
            heads=heads,
            dtype=self.dtype,
            scale=style.scale or cache.head_dim**-0.5,
            window=cache.window,
            first_page=first_page,
            backend=step.backend,
        )
        pages = pool if first_page is None else Pages(pool, first_page)
        return self.out.sums(attended.reshape(len(x), -1), step), pages

    def heads(self, split: Split) -> Heads:
        """One device's."""
        style, norm = self.style, self.style.qk_norm
        eps, offset = (norm.eps, norm.offset) if norm else (None, 0.0)
        count = split.width(Axis("heads", style.heads))
        return Heads(count, style.gated, style.projects, eps, offset, style.v_norm_eps)
