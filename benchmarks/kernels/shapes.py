"""The calls that are timed, and the steps that each is timed in."""

import dataclasses

import jax.numpy as jnp

from benchmarks.kernels.checker import Checker
from pallas_kernels.call import Call, typical_calls
from pallas_kernels.causal_conv.check import ConvCall
from pallas_kernels.gated_delta.check import DeltaCall
from pallas_kernels.kv_write.check import WriteCall
from pallas_kernels.kv_write.heads import Heads
from pallas_kernels.matmul.check import BLOCK_FP8, LinearCall, MoeCall
from pallas_kernels.norm.check import NormCall
from pallas_kernels.paged_attention.check import AttentionCall
from pallas_kernels.pool import FP8
from pallas_kernels.route.check import RouteCall
from pallas_kernels.sample import Step

BF16 = jnp.dtype("bfloat16")

# (heads, KV heads, head size, window) of SmolLM2-135M, Llama 3.1 8B, Qwen3.5-35B-A3B, and both kinds in Gemma 4 31B
_ATTENTION = [(9, 3, 64, None), (32, 8, 128, None), (16, 2, 256, None), (32, 16, 256, 1024), (32, 4, 512, None)]
# (outputs, inputs) of gate and up, and then down, of Qwen3.5-2B and of Gemma 4 31B
_DENSE_LINEARS = [(12288, 2048), (2048, 6144), (43008, 5376), (5376, 21504)]
_FP8_LINEARS = [(12288, 2048), (2048, 4096), (1024, 2048)]  # of Qwen3.5-35B-A3B

_PUBLISHED: list[Call] = [
    *(AttentionCall(BF16, *heads, size, 16, window, size**-0.5, 16384) for *heads, size, window in _ATTENTION),
    AttentionCall(BF16, 32, 8, 128, 16, None, 128**-0.5, 16384, cache=FP8, scales=1),
    WriteCall(BF16, 8, 128, 16, Heads(32), 128, cache=FP8, scales=1),
    *(WriteCall(BF16, kv_heads, size, 16, Heads(heads, eps=1e-6), size) for heads, kv_heads, size, _ in _ATTENTION),
    MoeCall(BF16, 256, 8, 2048, 512, "silu", BLOCK_FP8, BLOCK_FP8),  # Qwen3.5-35B-A3B
    MoeCall(BF16, 256, 8, 2048, 512, "silu", None, None),
    MoeCall(BF16, 128, 8, 2048, 768, "silu", None, None),  # Qwen3-30B-A3B
    MoeCall(BF16, 128, 8, 2816, 704, "gelu_tanh", None, None),  # Gemma 4 26B
    *(RouteCall(jnp.dtype("float32"), experts, 8, renormalize=True) for experts in (256, 128)),
    *(DeltaCall(BF16, (32 + heads) * 128, heads, 128, 128, eps=1e-6) for heads in (32, 16)),  # Qwen3.5-35B-A3B, and 2B
    *(ConvCall(BF16, (32 + heads) * 128, 4) for heads in (32, 16)),
    *(LinearCall(BF16, *shape, BLOCK_FP8, "rounded", is_large=True) for shape in _FP8_LINEARS),
    *(LinearCall(BF16, *shape, None, "sums") for shape in _DENSE_LINEARS),
    *(LinearCall(BF16, *shape, BLOCK_FP8, "sums") for shape in _FP8_LINEARS),
    *(NormCall(BF16, width, 1e-6, 0.0, adds=True, norms_update=False) for width in (2048, 5376)),
]
_REHEARSED: list[Call] = [
    AttentionCall(BF16, 2, 1, 64, 16, None, 1 / 8, 256),
    *(MoeCall(BF16, 4, 2, 128, 128, "silu", layout, layout) for layout in (BLOCK_FP8, None)),
    DeltaCall(BF16, 384, 1, 128, 128),
    LinearCall(BF16, 160, 256, BLOCK_FP8, "rounded", is_large=True),
    *(LinearCall(BF16, 160, 256, layout, "sums") for layout in (None, BLOCK_FP8)),
]

# Each sequence's tokens in the step and in all: on a GPU, and in a rehearsal.
WORKLOADS = {
    "one long decode": ([(1, 16384)], [(1, 140)]),
    "64 decodes": ([(1, 512 + 16 * index) for index in range(64)], [(1, 9), (1, 20)]),
    "prefill": ([(4096, 4096)], [(17, 17)]),
    "mixed": ([(1, 16384), (480, 2048), *[(1, 512)] * 31], [(1, 9), (17, 20)]),
}


def published(checker: Checker) -> list[Call]:
    """An operation that is not listed here has its own typical calls."""
    listed = _REHEARSED if checker.rehearsal else _PUBLISHED
    operations = {call.operation for call in listed}
    return [*listed, *(call for call in typical_calls(BF16) if call.operation not in operations)]


def recorded(checker: Checker, model: str) -> list[Call]:
    """It needs only the model's configs."""
    from jaxserve.config import EngineConfig
    from jaxserve.runner.hosts import Hosts
    from jaxserve.startup.sized import size_model
    from jaxserve.weights.hub import find_checkpoint

    config = EngineConfig(model=model, load_format="dummy", max_model_len="auto", kernels=checker.backend.name)
    return size_model(config, find_checkpoint(model), Hosts(config)).calls


def step_of(checker: Checker, workload: str) -> Step:
    return dataclasses.replace(Step.of(*WORKLOADS[workload][checker.rehearsal]), is_light=checker.rehearsal)


def steps_for(checker: Checker, call: Call) -> dict[str, Step]:
    """By workload. The interpreters are slow, so a rehearsal has all of them for attention alone."""
    names = ["mixed"] if checker.rehearsal and call.operation != "attention" else WORKLOADS
    steps = {name: step_of(checker, name) for name in names}
    return {name: step for name, step in steps.items() if step.tokens <= (call.most_tokens or step.tokens)}
