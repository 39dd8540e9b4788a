"""What a decode step costs on a device, from the model's shapes. Every rate here is an estimate."""

import dataclasses
import math
from typing import Any

from flax import nnx

from jaxserve.config.gpus import GPUS, gpu_key
from jaxserve.engine.costs import StepCosts
from jaxserve.layers.linear import Linear
from jaxserve.layers.moe import Experts
from jaxserve.models.base import CausalLM
from jaxserve.runner.device import Device
from jaxserve.weights.matrix import StoredMatrix
from jaxserve.weights.walking import nodes_in
from jaxserve.weights.weight import dims_of, part_bytes
from pallas_kernels.runtime import native

_GPU_LAYER_SECONDS = 9 * 2.3e-6  # its launches
_CPU_STEP_SECONDS = 1e-3
_CPU_BANDWIDTH = 30e9  # bytes a second


def step_costs(model: CausalLM, device: Device, state_bytes: int, key_bytes: dict[int | None, int]) -> StepCosts:
    """`key_bytes` has what one token takes in each kind of cache, by window."""
    (bandwidth, flops), split = _rates(device), model.split

    def of_pass(body: nnx.Module, head_bytes: int, layers: int) -> StepCosts:
        stacks = nodes_in(body, Experts)
        chosen = chosen_share(body)
        (all_bytes, weights), (expert_bytes, expert_weights) = sizes([body]), sizes(stacks)
        used = weights - (1 - chosen) * expert_weights + split.width(model.head.vocab) * model.hidden_size
        launches, dense = layers * _GPU_LAYER_SECONDS * device.is_gpu, all_bytes - expert_bytes + head_bytes
        return StepCosts(launches, dense / bandwidth, 2 * used / flops, expert_bytes / bandwidth, chosen)

    def sizes(modules: list[Any]) -> tuple[int, int]:
        """The bytes and the weights of their matrices, but for a head's."""
        owners = [owner for module in modules for owner in nodes_in(module, Linear | Experts)]
        matrices = [matrix for owner in owners for matrix in nodes_in(owner, StoredMatrix)]
        weights = sum(math.prod(split.shape(dims_of(matrix.values))) for matrix in matrices)
        return sum(part_bytes(matrix, split) for matrix in matrices), weights

    costs = of_pass(model.model, part_bytes(model.head, split), len(model.model.layers))
    costs = dataclasses.replace(
        costs,
        overhead=costs.overhead if device.is_gpu else _CPU_STEP_SECONDS,
        state=2 * state_bytes / bandwidth,
        keys=tuple((window, size / bandwidth) for window, size in key_bytes.items()),
        shares_caches=device.is_gpu,  # A CPU's attention and delta rule are bound by arithmetic.
    )
    if (draft := model.draft_model) is None:
        return costs
    layers = len(draft.cache_of_layer) + 2  # Its two ends launch as much as a layer each.
    one = of_pass(draft, draft.head_bytes(model), layers)
    return dataclasses.replace(costs, draft=one.seconds(1, 0, 0) / costs.seconds(1, 0, 0))


def chosen_share(body: nnx.Module) -> float:
    """Of its experts, those that one token uses. It is 0 if there are none."""
    modules = nodes_in(body, nnx.Module)
    stacks = [module for module in modules if isinstance(module, Experts)]
    routers = (module for module in modules if hasattr(module, "top_k"))
    return min(router.top_k for router in routers) / stacks[0].stack.count if stacks else 0


def _rates(device: Device) -> tuple[float, float]:
    """The bytes and the operations in a second that the products reach."""
    if device.is_gpu:
        card = GPUS.get(gpu_key(device.name), GPUS["h100"])
        return 0.85e9 * card.gigabytes_per_second, 0.5e12 * card.teraflops
    if not device.is_native:
        return _CPU_BANDWIDTH, 3 * _CPU_BANDWIDTH
    cpu = native.instructions()
    return _CPU_BANDWIDTH, _CPU_BANDWIDTH * 0.6 * cpu.lanes * (4 if cpu.amx else 2 if cpu.bf16_dot else 1)
