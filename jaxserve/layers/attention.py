import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.layers.cache import PagedCache, StepContext
from jaxserve.layers.linear import Linear
from jaxserve.layers.norm import RMSNorm
from jaxserve.layers.rotary import Rotation
from pallas_kernels.kv_write import write_kv
from pallas_kernels.paged_attention import paged_attention


class Attention(nnx.Module):
    """Causal attention with grouped heads, over a paged cache. `qk_norm_eps` turns on a norm over each head."""

    def __init__(
        self,
        width: int,
        heads: int,
        cache: PagedCache,
        dtype: DTypeLike,
        *,
        bias: bool = False,
        qk_norm_eps: float | None = None,
    ) -> None:
        kv_heads, head_dim = cache.kv_heads, cache.head_dim
        self.cache = cache
        # Each KV head sits beside the queries that read it, so that splitting one axis shards all three.
        self.qkv = Linear(
            {"q_proj": heads * head_dim, "k_proj": kv_heads * head_dim, "v_proj": kv_heads * head_dim},
            width,
            ("kv_heads", "embed"),
            dtype,
            bias=bias,
            groups=kv_heads,
        )
        self.out = Linear({"o_proj": width}, heads * head_dim, ("embed", "heads"), dtype, bias=bias)
        self.q_norm = None if qk_norm_eps is None else RMSNorm(head_dim, qk_norm_eps, dtype)
        self.k_norm = None if qk_norm_eps is None else RMSNorm(head_dim, qk_norm_eps, dtype)

    @jax.named_scope("attention")
    def __call__(
        self, x: jax.Array, pool: jax.Array, rotation: Rotation, step: StepContext
    ) -> tuple[jax.Array, jax.Array]:
        """[T, D] gives [T, D], and the pool with this step's keys and values in it."""
        tokens, head_dim = len(x), self.cache.head_dim
        qkv = self.qkv(x).reshape(tokens, self.cache.kv_heads, -1, head_dim)  # [T, G, H/G + 2, K]
        q, k, v = qkv[:, :, :-2].reshape(tokens, -1, head_dim), qkv[:, :, -2], qkv[:, :, -1]
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = rotation.apply(q).astype(v.dtype), rotation.apply(k).astype(v.dtype)

        table, writes = step.paging_of(self.cache)
        pool = write_kv(pool, k, v, writes, backend=step.backend)
        attended = paged_attention(
            q, pool, table, step.batch, scale=head_dim**-0.5, window=self.cache.window, backend=step.backend
        )
        return self.out(jnp.reshape(attended, (tokens, -1))), pool
