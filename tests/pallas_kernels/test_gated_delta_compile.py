"""The gated delta kernels and their convolution compile to machine code that fits each GPU. None of this needs one."""

import functools
import re

import jax
import pytest

from devtools.no_device import abstract, build_kernels, compile_with_dump, gpu_mesh
from pallas_kernels.backend import Backend
from pallas_kernels.batch import Drafts
from pallas_kernels.causal_conv import causal_conv
from pallas_kernels.gated_delta import GatedNorm, gated_delta
from pallas_kernels.gated_delta.tiles import SIXTEEN_BIT
from tests.support.kernel_step import abstract_metadata
from tests.support.targets import assert_suits, every_target, in_ci_only_on

pytestmark = [pytest.mark.triton, pytest.mark.slow]

KERNELS = ["causal_conv_kernel", "delta_decode_kernel", "delta_solve_kernel", "delta_scan_kernel"]


def delta_step(backend, longest=None):
    @jax.jit
    def layer(x, weight, gates, states, batch):
        (recent, memory, *held), (*gates, z, norm_weight), batch = states, gates, batch.at_most(longest)
        first, second = [Drafts(batch.kv_lengths, batch.table_rows, each) for each in held] or (None, None)
        qkv, recent, *inputs = causal_conv(x, weight, recent, batch, backend=backend, drafts=first)
        norm = GatedNorm(z, norm_weight, 1e-6)
        out, memory, *updates = gated_delta(qkv, *gates, memory, batch, backend=backend, norm=norm, drafts=second)
        return out, (recent, memory, *inputs, *updates)

    @functools.partial(jax.jit, donate_argnames="pools")
    def step(x, weight, gates, pools, batch):
        return [layer(x, weight, gates, states, batch) for states in pools]

    return step


def arguments(
    tokens, dtype, *, layers=1, key_heads=16, heads=32, dims=(128, 128), drafts=0, array=jax.ShapeDtypeStruct
):
    channels = 2 * key_heads * dims[0] + heads * dims[1]
    gates = [array(shape, "float32") for shape in [(tokens, heads)] * 2 + [(heads,)] * 2]
    gates += array((tokens, heads * dims[1]), dtype), array(dims[1:], "float32")
    entries = [(3, channels), (heads, *dims), *[(drafts, channels), (drafts, heads, sum(dims) + 1)] * bool(drafts)]
    pools = [tuple(array((4099, *entry), "float32") for entry in entries)] * layers
    batch = abstract_metadata(tokens, array=array)[1]
    return array((tokens, channels), dtype), array((channels, 4), dtype), gates, pools, batch


def check_kernels(capability, tokens, dtype, **shape):
    backend = Backend("triton", capability)
    kernels = build_kernels(delta_step(backend), *arguments(tokens, dtype, **shape))
    assert [kernel.name for kernel in kernels] == KERNELS[: 4 if tokens > 16 else 2]
    for kernel in kernels:
        assert_suits(kernel, capability)
        assert kernel.spilled_bytes == 0 or dtype == "float32", kernel
    instruction = "wgmma.mma_async" if capability == 90 else "mma.sync"  # never tcgen05
    for kernel in kernels[2:]:
        assert kernel.tensor_core == (None if dtype == "float32" else instruction)
    return kernels


@pytest.mark.parametrize(("heads", "tokens"), [pytest.param(16, 512, marks=pytest.mark.heavy), (32, 8192)])
@every_target
def test_qwen_in_bfloat16(capability, heads, tokens):
    scan = check_kernels(capability, tokens, "bfloat16", heads=heads, drafts=8 * (heads == 32))[-1]
    assert re.search(r"cp\.async\.cg.*0x10", scan.ptx), "chunks are fetched ahead, 16 bytes at a time"


@in_ci_only_on(120)  # It has the least shared memory.
def test_qwen_in_float32(capability):
    check_kernels(capability, 2048, "float32")


@in_ci_only_on(80)
def test_one_token(capability):
    check_kernels(capability, 1, "bfloat16", heads=16)


@in_ci_only_on(100)
def test_qwen_in_float16(capability):
    check_kernels(capability, 2048, "float16")


@pytest.mark.parametrize("capability", [86, 89, 103])
def test_qwen_on_the_other_cards(capability):
    check_kernels(capability, 2048, "bfloat16", heads=16)


def test_tiles_that_race_on_blackwell_are_noticed(monkeypatch):
    monkeypatch.setitem(SIXTEEN_BIT, 100, SIXTEEN_BIT[90])
    kernels = build_kernels(delta_step(Backend("triton", 100)), *arguments(2048, "bfloat16"))
    assert [kernel.name for kernel in kernels if kernel.races_in_tensor_memory] == KERNELS[2:]


def test_odd_shapes():
    check_kernels(90, 32, "bfloat16", key_heads=3, heads=9, dims=(96, 48))


@pytest.mark.parametrize(("tokens", "drafts", "longest"), [(1, 0, None), (256, 0, None), (256, 3, 4)])
def test_no_pool_is_copied_and_a_layer_adds_only_its_kernels(tokens, drafts, longest):
    """But for the norm of a prompt's outputs, which is XLA's."""
    array = functools.partial(abstract, gpu_mesh(90))

    def fusions(layers):
        inputs = arguments(tokens, "bfloat16", layers=layers, drafts=drafts, array=array)
        compiled, thunks = compile_with_dump(delta_step(Backend("triton", 90), longest).lower(*inputs))
        assert thunks == ["CommandBuffer"]
        memory = compiled.memory_analysis()
        assert memory.alias_size_in_bytes == sum(4 * pool.size for pool in jax.tree.leaves(inputs[3]))
        assert memory.temp_size_in_bytes < 64 << 20
        return len(re.findall(r" (?:fusion|copy)\(", compiled.as_text().split("ENTRY")[1]))

    assert fusions(4) - fusions(3) == ((longest or tokens) > 16)  # Under five launches, XLA records no graph.
