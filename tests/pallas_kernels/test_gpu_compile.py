"""The Triton kernels compile to machine code that fits each GPU. None of this needs one."""

import functools
import re

import jax
import numpy as np
import pytest

from devtools.no_device import abstract, build_kernels, compile_with_dump, gpu_mesh
from pallas_kernels.backend import Backend
from pallas_kernels.kv_write import Heads
from pallas_kernels.paged_attention import self_attention
from pallas_kernels.paged_attention.tiles import FLOAT32, SIXTEEN_BIT, tile_sizes
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.pool import CacheScales
from tests.support.kernel_step import abstract_metadata, attention_step
from tests.support.targets import TARGETS, assert_suits, in_ci_only_on

pytestmark = pytest.mark.triton


def check_kernels(capability, dim, dtype, *, heads=32, kv_heads=8, page_size=16, window=1024, two_way=False, fp8=False):
    backend = Backend("triton", capability)
    q = jax.ShapeDtypeStruct((128, heads, dim), dtype)
    pool = jax.ShapeDtypeStruct((999, 2, kv_heads, page_size, dim), "uint8" if fp8 else dtype)
    step = attention_step(backend, window, CacheScales(*np.ones((2, kv_heads), np.float32)) if fp8 else None)
    kernels = build_kernels(step, q, [pool], *abstract_metadata(128, two_way=two_way))
    names = [kernel.name.removesuffix("_kernel") for kernel in kernels]
    assert names == ["rotary", "plan", "plan", "attention", "attention", "merge"]
    for kernel in kernels:
        assert_suits(kernel, capability)
        assert kernel.spilled_bytes <= 8 * fp8 or dtype == "float32", kernel  # ptxas may trade two for occupancy.
    for kernel, size in zip(kernels[3:5], tile_sizes(backend, q.dtype.itemsize, dim, converts=fp8), strict=True):
        if dtype == "float32":
            assert kernel.tensor_core is None
        else:
            assert kernel.tensor_core == ("wgmma.mma_async" if capability == 90 and size.rows >= 64 else "mma.sync")
            assert re.search(r"cp\.async\.cg.*0x10", kernel.ptx), (
                "keys and values are fetched ahead, 16 bytes at a time"
            )
        if kernel.tensor_core == "mma.sync" and size.rows >= 64 and dim == 512:
            needed = 2 * 2 * size.rows * size.keys * dim // (16 * 8 * 16)  # in two loops of two products
            assert kernel.ptx.count("mma.sync") * size.warps == needed, "no two warps compute the same scores"


def test_llama_on_an_h100():
    check_kernels(90, 128, "bfloat16", window=None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dim"),
    [
        pytest.param(gpu, dim, marks=[pytest.mark.heavy] * (dim != 256 and gpu not in (100, 120)))
        for gpu in TARGETS
        for dim in Backend("triton", gpu).row_of(SIXTEEN_BIT)
    ],
)
def test_every_16_bit_tile(capability, dim):
    """CI takes every size where tiles can race (sm_100) and where shared memory is least (sm_120)."""
    check_kernels(capability, dim, "bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize("dim", FLOAT32)
@in_ci_only_on(120)  # It has the least shared memory.
def test_every_float32_tile(capability, dim):
    check_kernels(capability, dim, "float32")


FP8_CASES = [(gpu, dim, "bfloat16") for gpu in TARGETS for dim in (64, 128, 256, 512)]
FP8_CASES += [(80, 128, "float16"), (80, 64, "float32"), (90, 64, "float32"), (100, 64, "float32")]
FP8_IN_CI = (80, 128, "bfloat16"), (120, 256, "bfloat16"), (100, 64, "float32")


@pytest.mark.parametrize(
    ("capability", "dim", "dtype"),
    [pytest.param(*case, marks=pytest.mark.slow if case in FP8_IN_CI else pytest.mark.heavy) for case in FP8_CASES],
)
def test_an_fp8_cache(capability, dim, dtype):
    check_kernels(capability, dim, dtype, fp8=True)


@pytest.mark.slow
@in_ci_only_on(100)
@pytest.mark.parametrize(("dim", "heads", "kv_heads", "page_size"), [(16, 9, 3, 16), (80, 28, 4, 256)])
def test_odd_shapes_in_float16(capability, dim, heads, kv_heads, page_size):
    check_kernels(capability, dim, "float16", heads=heads, kv_heads=kv_heads, page_size=page_size, window=None)


@pytest.mark.parametrize(
    "capability", [pytest.param(gpu, marks=pytest.mark.slow if gpu == 90 else pytest.mark.heavy) for gpu in TARGETS]
)
@pytest.mark.parametrize(("dim", "heads", "window"), [(256, 32, 1024), (72, 16, None)], ids=["Gemma", "tower"])
def test_two_way_attention(capability, dim, heads, window):
    check_kernels(capability, dim, "bfloat16", heads=heads, kv_heads=16, window=window, two_way=True)


# heads, KV heads, head size, rotated channels, window
LAYERS = {
    "Qwen3.5": (Heads(16, gated=True, eps=1e-6, offset=1), 2, 256, 64, None),
    "Gemma, sliding": (Heads(32, eps=1e-6, value_eps=1e-6), 16, 256, 256, 1024),
    "Gemma, full": (Heads(32, projects="k", eps=1e-6, value_eps=1e-6), 4, 512, 512, None),
    "Llama": (Heads(32), 8, 128, 128, None),
}


def decode_step(layer, capability, requests, *, drafts=0, terms=1, held="bfloat16"):
    """A function and its arguments."""
    (heads, kv_heads, dim, rotated, window), tokens = LAYERS[layer], requests * (drafts + 1)
    array, (table, batch, slots) = jax.ShapeDtypeStruct, abstract_metadata(tokens, sequences=256)
    width, turn = sum(heads.widths(kv_heads, dim)), array((tokens, 1, rotated // 2), "float32")
    projected = PartialSums.of(array((terms * tokens, width), "float32" if tokens <= 64 else "bfloat16"), terms)
    weight = None if heads.eps is None else array((dim,), "float32")
    scales = CacheScales(*[array((1,), "float32")] * 2) if held == "uint8" else None
    how = {
        "heads": heads,
        "dtype": "bfloat16",
        "scale": 1.0,
        "window": window,
        "backend": Backend("triton", capability),
    }
    arguments = projected, turn, turn, slots, weight, weight, scales, table, batch.at_most(drafts + 1)
    return functools.partial(self_attention, **how), array((999, 2, kv_heads, 16, dim), held), *arguments


DECODES = [(gpu, layer, 4, "bfloat16") for gpu in SIXTEEN_BIT for layer in LAYERS]
DECODES += [(90, "Qwen3.5", 8, "bfloat16"), (80, "Llama", 1, "uint8"), (100, "Gemma, full", 1, "uint8")]
DECODES_IN_CI = (90, "Qwen3.5", 8, "bfloat16"), (120, "Gemma, full", 4, "bfloat16")


@pytest.mark.parametrize(
    ("capability", "layer", "terms", "held"),
    [pytest.param(*case, marks=pytest.mark.slow if case in DECODES_IN_CI else pytest.mark.heavy) for case in DECODES],
)
def test_a_decode_that_rotates_writes_and_gates(capability, layer, terms, held):
    _, kernel, _ = build_kernels(*decode_step(layer, capability, 1, terms=terms, held=held))
    assert_suits(kernel, capability)
    assert kernel.spilled_bytes <= 8 * (held == "uint8"), kernel
    before_fetching = re.findall(r"st\.global|bar\.sync", kernel.ptx[: kernel.ptx.index("cp.async.cg")])
    assert ("st.global" in before_fetching, before_fetching[-1]) == (True, "bar.sync")


@pytest.mark.parametrize(("layer", "merges_up_to"), [("Qwen3.5", 256), ("Gemma, sliding", 8)])
def test_a_decode_step_is_one_launch_and_a_merge_where_keys_are_split(monkeypatch, layer, merges_up_to):
    from pallas_kernels.paged_attention import triton

    def note(kernel, *_, out_types=(), grid, **constants):
        launched.append(kernel.__name__)
        variants.add(repr(constants))
        return tuple(jax.numpy.zeros(each.shape, each.dtype) for each in out_types)

    monkeypatch.setattr(triton, "launch", note)
    variants = set()
    for requests, drafts in [(1, 0), (8, 3), (24, 0), (256, 8)]:
        launched = []
        jax.eval_shape(*decode_step(layer, 90, requests, drafts=drafts))
        assert launched == ["attention_kernel", "merge_kernel"][: 1 + (requests <= merges_up_to)]
    assert len(variants) == 2  # Neither is compiled again for another size of step.


@pytest.mark.slow
def test_a_tile_that_races_on_blackwell_is_noticed(monkeypatch):
    monkeypatch.setitem(SIXTEEN_BIT[100], 256, SIXTEEN_BIT[90][256])
    with pytest.raises(AssertionError, match=r"attention_kernel.* races"):
        check_kernels(100, 256, "bfloat16")


@pytest.mark.slow
def test_an_oversized_tile_is_noticed(monkeypatch):
    """Triton, ptxas and XLA all accept one in silence."""
    monkeypatch.setitem(SIXTEEN_BIT[120], 512, SIXTEEN_BIT[90][512])
    with pytest.raises(AssertionError, match="attention_kernel"):
        check_kernels(120, 512, "bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "held"), [(1, "bfloat16"), (256, "bfloat16"), (1, "uint8")])
def test_layers_share_one_plan_and_one_command_buffer(tokens, held):
    array = functools.partial(abstract, gpu_mesh(90))
    pool = array((70001, 2, 8, 16, 128), held)  # over 2**31 elements

    def fusions(layers):
        arguments = array((tokens, 32, 128), "bfloat16"), [pool] * layers, *abstract_metadata(tokens, array=array)
        compiled, thunks = compile_with_dump(attention_step(Backend("triton", 90)).lower(*arguments))
        assert thunks == ["CommandBuffer"]
        memory = compiled.memory_analysis()
        assert memory.alias_size_in_bytes == layers * pool.size * pool.dtype.itemsize
        assert memory.temp_size_in_bytes < 64 << 20
        return len(re.findall(r" (?:fusion|copy)\(", compiled.as_text().split("ENTRY")[1]))

    assert fusions(3) - fusions(2) == 1  # A layer adds only the joining of its projection.
