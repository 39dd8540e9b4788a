"""XLA compiles the runner's own programs for an H100 that is not here, at Llama-3.1-8B's widths."""

import math
import os
import re

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxserve.config import EngineConfig
from jaxserve.models import build_model
from jaxserve.runner.device import Device
from jaxserve.runner.program import Placeholders
from jaxserve.runner.programs import Programs
from jaxserve.runner.sizing import plan_capacity, workspace_bytes
from pallas_kernels.backend import Backend
from tests.support.no_device import compile_with_dump, gpu_mesh
from tests.support.shapes import LLAMA_8B

pytestmark = [pytest.mark.triton, pytest.mark.slow]

H100 = Device("H100", is_gpu=True, memory=72 << 30, backend=Backend("triton", 90))
LAYERS = 32 if os.environ.get("JAXSERVE_FULL_DEPTH") else 2


@pytest.fixture(scope="module")
def h100():
    H100.backend.prepare()
    capacity = plan_capacity(EngineConfig(), build_model(LLAMA_8B), H100)
    model = build_model(LLAMA_8B | {"num_hidden_layers": LAYERS})
    shapes = Placeholders(jax.NamedSharding(gpu_mesh(90), jax.P()))
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program leaves no dump.
    compilation_cache.reset_cache()
    yield model, capacity, Programs(model, capacity, H100, 20, shapes)
    jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.reset_cache()


@pytest.mark.parametrize("tokens", [1, 64, 8192])
def test_the_forward_pass_is_one_command_buffer_and_copies_no_pool(h100, tokens):
    model, capacity, programs = h100
    compiled, launches = compile_with_dump(programs.forward.whole.lower(tokens))
    pool = model.caches[0].shape(capacity.pools[0].num_pages, capacity.page_size)
    hlo, memory = compiled.as_text(), compiled.memory_analysis()
    makers_of_pools = set(re.findall(rf"= bf16\[{','.join(map(str, pool))}\]\S* ([\w-]+)\(", hlo))

    assert launches == ["CommandBuffer"]
    assert "custom-call" in makers_of_pools
    assert makers_of_pools <= {"parameter", "custom-call", "get-tuple-element", "bitcast"}
    assert memory.alias_size_in_bytes >= LAYERS * math.prod(pool) * 2
    cpu_like = Device("no headroom", False, 0, H100.backend)
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes < workspace_bytes(
        model, capacity, cpu_like
    )


@pytest.mark.parametrize("stage", ["head", "adjust", "keep_top_k", "keep_top_p", "add_noise", "choose"])
def test_sampling_never_sorts_the_vocabulary_or_waits_for_the_host(h100, stage):
    model, _, programs = h100
    compiled = getattr(programs, stage).lower(256).compile()
    hlo = compiled.as_text()
    assert not re.search(r" (sort|conditional)\(|RadixSort", hlo)
    assert len(re.findall(r" while\(", hlo)) == hlo.count("known_trip_count")
    assert compiled.memory_analysis().temp_size_in_bytes <= 3 * 256 * model.vocab_size * 4
