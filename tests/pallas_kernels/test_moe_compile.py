"""The products and routing compile to machine code that fits each GPU. None of this needs one."""

import functools
import re

import jax
import pytest

from devtools.no_device import abstract, build_kernels, compile_with_dump, gpu_mesh
from pallas_kernels.backend import Backend
from pallas_kernels.matmul import fused_moe, matmul
from pallas_kernels.matmul.check import BLOCK_FP8, INT4, NVFP4
from pallas_kernels.matmul.matrix import Layout
from pallas_kernels.route import route
from tests.support.moe_cases import PUBLISHED_LINEARS, PUBLISHED_MIXTURES, shaped
from tests.support.targets import assert_suits, every_target, in_ci_only_on, wide_tile_instruction

pytestmark = [pytest.mark.triton, pytest.mark.slow]


def mixture(capability, model, tokens, layout, dtype="bfloat16", array=jax.ShapeDtypeStruct):
    """A layer that routes and mixes, and its arguments as shapes."""
    count, top_k, dim, width, activation = PUBLISHED_MIXTURES[model]
    backend = Backend("triton", capability)

    def layer(x, logits, *rest):
        choices = route(logits, top_k, renormalize=True, backend=backend)
        return fused_moe(x, *choices, *rest, activation=activation, backend=backend)

    projections = (shaped(shape, layout, dtype, array) for shape in [(count, 2 * width, dim), (count, dim, width)])
    return layer, array((tokens, dim), dtype), array((tokens, count), "float32"), *projections, array((), "int32")


def linear(capability, shape, tokens, dtype="bfloat16", array=jax.ShapeDtypeStruct, layout=BLOCK_FP8):
    layer = functools.partial(matmul, dtype=dtype, backend=Backend("triton", capability))
    return layer, array((tokens, shape[1]), dtype), shaped(shape, layout, dtype, array)


def check_kernels(capability, layer, x, *rest):
    kernels = build_kernels(layer, x, *rest)
    for kernel in kernels:
        assert_suits(kernel, capability)
        if x.dtype == "float32":
            assert kernel.tensor_core is None, kernel
            continue
        assert kernel.spilled_bytes == 0, kernel
        if kernel.name in ("experts_kernel", "linear_kernel"):
            assert kernel.tensor_core in (wide_tile_instruction(capability), len(x) <= 16 and "mma.sync"), kernel
            assert "cp.async" in kernel.ptx, "operands are fetched ahead"
    return [kernel.name for kernel in kernels]


# Together these use every row of the tile tables.
@pytest.mark.parametrize(
    ("model", "tokens", "layout"),
    [
        *(("Qwen3.5-35B-A3B", tokens, BLOCK_FP8) for tokens in (1, 8192)),
        ("Qwen3.5-35B-A3B", 512, None),
        ("Qwen3-30B-A3B", 512, None),
        *(("Gemma-4-26B-A4B", tokens, None) for tokens in (16, 8192)),
    ],
)
@every_target
def test_published_mixtures(capability, model, tokens, layout):
    names = check_kernels(capability, *mixture(capability, model, tokens, layout))
    assert names == ["route_kernel", *["sort_kernel"] * (tokens > 1024), "experts_kernel", "experts_kernel"]


@pytest.mark.parametrize(("shape", "tokens"), list(zip(PUBLISHED_LINEARS * 2, (8192, 1, 32, 64), strict=False)))
@every_target
def test_published_linears(capability, shape, tokens):
    assert check_kernels(capability, *linear(capability, shape, tokens)) == ["linear_kernel"]


GPTQ = Layout("int4", (1, 128), "float16")
heavy = functools.partial(pytest.param, marks=pytest.mark.heavy)


@pytest.mark.parametrize(
    ("layout", "tokens", "dtype"),
    [
        (INT4, 1, "bfloat16"),
        (NVFP4, 8192, "bfloat16"),
        heavy(INT4, 64, "bfloat16"),
        heavy(INT4, 8192, "bfloat16"),
        heavy(NVFP4, 1, "bfloat16"),
        heavy(NVFP4, 64, "bfloat16"),
        heavy(GPTQ, 64, "float16"),
        heavy(Layout("int8", (1, 0)), 8192, "bfloat16"),
        heavy(INT4, 64, "float32"),
    ],
    ids=str,
)
@every_target
def test_packed_linears(capability, layout, tokens, dtype):
    """Gemma 4 31B's down projection."""
    assert check_kernels(capability, *linear(capability, (5376, 21504), tokens, dtype, layout=layout)) == [
        "linear_kernel"
    ]


@pytest.mark.parametrize(
    ("model", "tokens", "layout"),
    [heavy("Gemma-4-26B-A4B", 256, NVFP4), heavy("Qwen3.5-35B-A3B", 8192, GPTQ)],
    ids=str,
)
@every_target
def test_packed_mixtures(capability, model, tokens, layout):
    assert "experts_kernel" in check_kernels(capability, *mixture(capability, model, tokens, layout))


@pytest.mark.parametrize("capability", [90, 120, heavy(89), heavy(100), heavy(103)])
def test_fp8_prefill_multiplies_e4m3_operands(capability):
    backend = Backend("triton", capability, fp8_prefill=True)
    _, *dense = linear(capability, PUBLISHED_LINEARS[0], 8192, layout=Layout("e4m3", (1, 0)))
    _, x, _, *rest = mixture(capability, "Qwen3.5-35B-A3B", 512, BLOCK_FP8)
    choices = (jax.ShapeDtypeStruct((512, 8), dtype) for dtype in ("int32", "float32"))
    (product,) = build_kernels(functools.partial(matmul, backend=backend), *dense)
    gate_up, _ = build_kernels(functools.partial(fused_moe, activation="silu", backend=backend), x, *choices, *rest)
    for kernel in (product, gate_up):
        assert_suits(kernel, capability)
        assert kernel.spilled_bytes == 0, kernel
        assert re.search(r"mma\S*(e4m3\.e4m3|f8f6f4)", kernel.ptx), kernel


@pytest.mark.parametrize("capability", [86, 89, 103])
def test_fp8_experts_on_the_other_cards(capability):
    """sm_86 decodes FP8 with shifts, and sm_89 with an instruction."""
    assert "experts_kernel" in check_kernels(capability, *mixture(capability, "Qwen3.5-35B-A3B", 8192, BLOCK_FP8))


@in_ci_only_on(120)  # It has the least shared memory.
def test_float32_is_exact(capability):
    """FP8 weights are the harder case, as Triton takes their few bits as leave to use TF32."""
    check_kernels(capability, *mixture(capability, "Qwen3.5-35B-A3B", 1, BLOCK_FP8, "float32"))
    check_kernels(capability, *linear(capability, PUBLISHED_LINEARS[2], 64, "float32"))


@pytest.mark.parametrize("tokens", [1, 256])
def test_a_layer_is_one_command_buffer_and_copies_no_expert(tokens):
    array = functools.partial(abstract, gpu_mesh(90))
    layer, *arguments = mixture(90, "Qwen3.5-35B-A3B", tokens, BLOCK_FP8, array=array)
    project, _, *weight = linear(90, (2048, 2048), tokens, array=array)
    step = jax.jit(lambda weight, x, *rest: layer(project(x, *weight), *rest))
    compiled, thunks = compile_with_dump(step.lower(weight, *arguments))
    assert thunks == ["CommandBuffer"]
    assert compiled.memory_analysis().temp_size_in_bytes < 16 << 20  # The experts have 768 MiB.
