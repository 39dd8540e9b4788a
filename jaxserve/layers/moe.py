"""Mixtures of experts. E is the number of experts, and k how many of them a token chooses."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.layers.cache import StepContext
from jaxserve.layers.linear import Linear
from jaxserve.layers.lora import LowRank
from jaxserve.layers.mlp import GatedMLP
from jaxserve.weights.matrix import Storage, StorageAware, StoredMatrix
from jaxserve.weights.split import Axis, Dim
from jaxserve.weights.weight import EACH_EXPERT, Source
from pallas_kernels.matmul import Activation, Added, fused_moe, is_small
from pallas_kernels.norm import Branch, Update
from pallas_kernels.norm.reference import joined
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.route import route, route_beside


class Experts(StorageAware):
    """Gated MLPs, stacked. A checkpoint stores them stacked too, or one by one."""

    gate_up: StoredMatrix  # [E, 2F, D]
    down: StoredMatrix  # [E, D, F]
    gate_up_lora: LowRank | None = None
    down_lora: LowRank | None = None

    def __init__(self, count: int, width: int, hidden: int, dtype: DTypeLike, activation: Activation = "silu") -> None:
        self.stack, self.width, self.hidden = Axis("experts", count), width, Axis("expert_mlp", hidden)
        self.dtype, self.activation = jnp.dtype(dtype), activation

    def adopt(self, storage: Storage) -> None:
        stack, width, hidden = self.stack, self.width, self.hidden
        if storage.has("gate_up_proj"):
            gate_up = [Source("../gate_up_proj", (stack, (hidden, hidden), width))]
            down = [Source("../down_proj", (stack, width, hidden))]
        else:
            gate_up = [
                Source(f"../{EACH_EXPERT}.{part}_proj.weight", (stack, hidden, width)) for part in ("gate", "up")
            ]
            down = [Source(f"../{EACH_EXPERT}.down_proj.weight", (stack, width, hidden))]
        self.gate_up, self.down = (
            StoredMatrix(self.dtype, sources, storage.packing(sources[0].name.format(0).removeprefix("../")))
            for sources in (gate_up, down)
        )

    @jax.named_scope("experts")
    def partial(self, x: jax.Array, chosen: jax.Array, weights: jax.Array, step: StepContext) -> PartialSums:
        """[T, D], with each token's [T, k] experts and their weights, gives this device's [T, D] term."""
        split = step.split
        if split.cuts(self.stack):
            held, own = split.width(self.stack), chosen - split.first(self.stack)
            chosen = jnp.where((own >= 0) & (own < held), own, held)
        added = None
        if self.gate_up_lora is not None and self.down_lora is not None:
            added = Added(
                self.gate_up_lora(x, step, chosen), functools.partial(self.down_lora, step=step, chosen=chosen)
            )
        return fused_moe(
            x.astype(self.dtype),
            chosen,
            weights,
            self.gate_up.part(split),
            self.down.part(split),
            step.batch.query_starts[-1],
            added=added,
            activation=self.activation,
            partial=split.cuts(self.stack),
            decoding=not step.batch.has_prefills(len(x)),
            backend=step.backend,
        )


class Routed(NamedTuple):
    chosen: jax.Array  # [T, k]
    weights: jax.Array  # [T, k]
    dense: PartialSums  # [T, D]: this device's term of the dense MLP
    gates: list[PartialSums]  # the router's parts after the first


def route_with_mlp(
    router: Linear, router_x: jax.Array, mlp: GatedMLP, x: jax.Array, step: StepContext, **rule: Any
) -> Routed:
    """Routes by the `rule` that `route` takes. The dense MLP that stands beside the experts shares both launches."""
    hidden, scores = mlp.gate_up.finished(x, mlp.activation, step, router, router_x)
    (logits, *gates), y = router.apart(scores, step), hidden.total()
    launches_count = is_small(len(x), x.dtype, step.backend) or not step.batch.has_prefills(len(x))
    if launches_count and (down := mlp.down.for_kernel(y, step, saves_launch=True)):
        return Routed(*route_beside(y.astype(mlp.down.dtype), down, logits, **rule, backend=step.backend), gates)
    return Routed(*route(logits, **rule, backend=step.backend), mlp.down.partial(y, step), gates)


class SparseMLP(nnx.Module):
    """Qwen's mixture: a router, its experts, and perhaps one gated expert that every token takes."""

    def __init__(self, experts: Experts, top_k: int, *, renormalize: bool, shared_hidden: int = 0) -> None:
        width, dtype = experts.width, experts.dtype
        gates: dict[str, Dim] = {"gate": experts.stack.count}
        if shared_hidden:
            gates["shared_expert_gate"] = 1
        self.router = Linear(gates, width, dtype)
        self.experts = experts
        self.shared_expert = GatedMLP(width, shared_hidden, dtype) if shared_hidden else None
        self.top_k, self.renormalize = top_k, renormalize

    @jax.named_scope("moe")
    def __call__(self, x: jax.Array, step: StepContext) -> Update:
        """[T, D] gives [T, D]."""
        rule: dict[str, Any] = {"top_k": self.top_k, "renormalize": self.renormalize}
        if self.shared_expert is None:
            chosen, weights = route(self.router.finished(x, "sums", step)[0], **rule, backend=step.backend)
            y: Update = self.experts.partial(x, chosen, weights, step)
        else:
            chosen, weights, shared, (gate,) = route_with_mlp(self.router, x, self.shared_expert, x, step, **rule)
            y = Branch(self.experts.partial(x, chosen, weights, step)), Branch(shared, gate=gate)
        return y if step.split.devices == 1 else step.split.sum(joined(y).astype(self.experts.dtype))
