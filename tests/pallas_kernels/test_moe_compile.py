"""The MoE and FP8 kernels compile to machine code that fits each GPU. None of this needs one."""

import functools

import jax
import pytest

from pallas_kernels.backend import Backend
from pallas_kernels.fp8_linear import fp8_linear
from pallas_kernels.moe import Experts, fused_moe, route
from tests.support.moe_cases import PUBLISHED_LINEARS, PUBLISHED_MIXTURES
from tests.support.no_device import abstract, build_kernels, compile_with_dump, gpu_mesh
from tests.support.targets import assert_suits, every_target, wide_tile_instruction

pytestmark = [pytest.mark.triton, pytest.mark.slow]

BLOCK = (128, 128)


def matrices(array, shape, dtype, block):
    if not block:
        return Experts(array(shape, dtype))
    blocks = (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
    return Experts(array(shape, "uint8"), array(blocks, "float32"))


def mixture(capability, model, tokens, block, dtype="bfloat16", array=jax.ShapeDtypeStruct):
    """A layer that routes and mixes, and its arguments as shapes."""
    count, top_k, dim, width, activation = PUBLISHED_MIXTURES[model]
    backend = Backend("triton", capability)

    def layer(x, logits, *rest):
        choices = route(logits, top_k, renormalize=True, backend=backend)
        return fused_moe(x, *choices, *rest, activation=activation, block=block, backend=backend)

    projections = (matrices(array, shape, dtype, block) for shape in [(count, 2 * width, dim), (count, dim, width)])
    return layer, array((tokens, dim), dtype), array((tokens, count), "float32"), *projections, array((), "int32")


def linear(capability, shape, tokens, dtype="bfloat16", array=jax.ShapeDtypeStruct):
    layer = functools.partial(fp8_linear, block=BLOCK, backend=Backend("triton", capability))
    return layer, array((tokens, shape[1]), dtype), *matrices(array, shape, dtype, BLOCK)


def check_kernels(capability, layer, x, *rest):
    kernels = build_kernels(layer, x, *rest)
    for kernel in kernels:
        assert_suits(kernel, capability)
        if x.dtype == "float32":
            assert kernel.tensor_core is None, kernel
            continue
        assert kernel.spilled_bytes == 0, kernel
        if kernel.name in ("experts_kernel", "fp8_linear_kernel"):
            assert kernel.tensor_core in (wide_tile_instruction(capability), len(x) <= 16 and "mma.sync"), kernel
            assert "cp.async" in kernel.ptx, "operands are fetched ahead"
    return [kernel.name for kernel in kernels]


# Together these use every row of the tile tables.
@pytest.mark.parametrize(
    ("model", "tokens", "block"),
    [
        *(("Qwen3.5-35B-A3B", tokens, BLOCK) for tokens in (1, 8192)),
        ("Qwen3.5-35B-A3B", 512, None),
        ("Qwen3-30B-A3B", 512, None),
        *(("Gemma-4-26B-A4B", tokens, None) for tokens in (16, 8192)),
    ],
)
@every_target
def test_published_mixtures(capability, model, tokens, block):
    names = check_kernels(capability, *mixture(capability, model, tokens, block))
    assert names == ["route_kernel", *["sort_kernel"] * (tokens > 16), "experts_kernel", "experts_kernel"]


@pytest.mark.parametrize(("shape", "tokens"), list(zip(PUBLISHED_LINEARS * 2, (8192, 1, 32, 64), strict=False)))
@every_target
def test_published_linears(capability, shape, tokens):
    assert check_kernels(capability, *linear(capability, shape, tokens)) == ["fp8_linear_kernel"]


@pytest.mark.parametrize("capability", [86, 89, 103])
def test_fp8_experts_on_the_other_cards(capability):
    """sm_86 decodes FP8 with shifts, and sm_89 with an instruction."""
    assert "experts_kernel" in check_kernels(capability, *mixture(capability, "Qwen3.5-35B-A3B", 8192, BLOCK))


@every_target
def test_float32_is_exact(capability):
    """FP8 weights are the harder case, as Triton takes their few bits as leave to use TF32."""
    check_kernels(capability, *mixture(capability, "Qwen3.5-35B-A3B", 1, BLOCK, "float32"))
    check_kernels(capability, *linear(capability, PUBLISHED_LINEARS[2], 64, "float32"))


@pytest.mark.parametrize("tokens", [1, 256])
def test_a_layer_is_one_command_buffer_and_copies_no_expert(tokens):
    array = functools.partial(abstract, gpu_mesh(90))
    layer, *arguments = mixture(90, "Qwen3.5-35B-A3B", tokens, BLOCK, array=array)
    project, _, *weight = linear(90, (2048, 2048), tokens, array=array)
    step = jax.jit(lambda weight, x, *rest: layer(project(x, *weight), *rest))
    compiled, thunks = compile_with_dump(step.lower(weight, *arguments))
    assert thunks == ["CommandBuffer"]
    assert compiled.memory_analysis().temp_size_in_bytes < 16 << 20  # The experts have 768 MiB.
