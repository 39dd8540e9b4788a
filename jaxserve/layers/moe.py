"""Mixtures of experts. E is the number of experts, and k how many of them a token chooses."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.layers.cache import StepContext
from jaxserve.layers.linear import Linear
from jaxserve.layers.matrix import Matrix, Storage, Stored, row_block
from jaxserve.layers.mlp import Activation, GatedMLP
from jaxserve.layers.weight import Source, value
from pallas_kernels import moe


class Experts(Stored):
    """Gated MLPs, stacked. A checkpoint stores them stacked too, or one by one."""

    gate_up: Matrix  # [E, 2F, D]
    down: Matrix  # [E, D, F]

    def __init__(self, count: int, width: int, hidden: int, dtype: DTypeLike, activation: Activation = "silu") -> None:
        self.count, self.width, self.hidden = count, width, hidden
        self.dtype, self.activation = jnp.dtype(dtype), activation

    def adopt(self, storage: Storage) -> None:
        count, width, hidden = self.count, self.width, self.hidden
        if storage.has("gate_up_proj"):
            gate_up = [Source("../gate_up_proj", (count, 2 * hidden, width))]
            down = [Source("../down_proj", (count, width, hidden))]
        else:
            parts = ("gate_proj", "up_proj")
            gate_up = [Source(f"../{at}.{part}.weight", (hidden, width)) for at in range(count) for part in parts]
            down = [Source(f"../{at}.down_proj.weight", (width, hidden)) for at in range(count)]

        def matrix(shape: tuple[int, ...], axes: tuple[str, ...], sources: list[Source]) -> Matrix:
            is_fp8 = storage.is_fp8(sources[0].name.removeprefix("../"))
            blocks = (storage.block, row_block(storage.block, [hidden, hidden])) if is_fp8 else None
            return Matrix(shape, self.dtype, axes, sources, blocks=blocks)

        self.gate_up = matrix((count, 2 * hidden, width), ("experts", "mlp", "embed"), gate_up)
        self.down = matrix((count, width, hidden), ("experts", "embed", "mlp"), down)

    @jax.named_scope("experts")
    def __call__(self, x: jax.Array, chosen: jax.Array, weights: jax.Array, step: StepContext) -> jax.Array:
        """[T, D], with each token's [T, k] experts and their weights, gives [T, D] in float32."""
        gate_up, down = (
            moe.Experts(value(matrix.weight), None if matrix.scales is None else value(matrix.scales))
            for matrix in (self.gate_up, self.down)
        )
        return moe.fused_moe(
            x.astype(self.dtype),
            chosen,
            weights,
            gate_up,
            down,
            step.batch.query_starts[-1],
            activation=self.activation,
            block=self.gate_up.block or self.down.block,
            backend=step.backend,
        )


class SparseMLP(nnx.Module):
    """Qwen's mixture: a router, its experts, and perhaps one gated expert that every token takes."""

    def __init__(self, experts: Experts, top_k: int, *, renormalize: bool, shared_hidden: int = 0) -> None:
        width, dtype = experts.width, experts.dtype
        gates = {"gate": experts.count} | ({"shared_expert_gate": 1} if shared_hidden else {})
        self.router = Linear(gates, width, (None, "embed"), dtype)
        self.experts = experts
        self.shared_expert = GatedMLP(width, shared_hidden, dtype) if shared_hidden else None
        self.top_k, self.renormalize = top_k, renormalize

    @jax.named_scope("moe")
    def __call__(self, x: jax.Array, step: StepContext) -> jax.Array:
        """[T, D] gives [T, D]."""
        logits, shared_gate = jnp.split(self.router.unrounded(x, step), [self.experts.count], axis=1)
        y = self.experts(x, *moe.route(logits, self.top_k, renormalize=self.renormalize, backend=step.backend), step)
        if self.shared_expert is not None:
            y += jax.nn.sigmoid(shared_gate) * self.shared_expert(x, step)
        return y
