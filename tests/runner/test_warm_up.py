"""A GPU's warm-up, on programs that are traced and give zeros."""

import functools

import jax
import pytest

from devtools.shapes import LLAMA_8B
from jaxserve.config import EngineConfig
from jaxserve.runner.catalog import Catalog
from jaxserve.runner.device import Device
from jaxserve.runner.placement import small_zeros
from jaxserve.runner.program import Program
from jaxserve.runner.runner import DeviceRunner
from jaxserve.runner.shapes import MOST_JOINED_ROWS
from jaxserve.startup.memory import plan_capacity
from jaxserve.startup.resolve import describe_model
from jaxserve.weights.split import MESH_AXIS
from pallas_kernels.backend import Backend

TINY = LLAMA_8B | {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 256}


@pytest.mark.slow
def test_it_launches_every_program_at_every_size(monkeypatch):
    rows, drafts = MOST_JOINED_ROWS + 1, {"method": "ngram", "num_speculative_tokens": 1}
    config = EngineConfig(max_model_len=64, max_num_seqs=rows, max_num_batched_tokens=rows, speculative_config=drafts)
    device, launched = Device("H100", is_gpu=True, memory=8 << 30, backend=Backend("xla")), set()
    model = describe_model(config, TINY | {"num_attention_heads": 2, "num_key_value_heads": 1})
    capacity = plan_capacity(config, model, device)
    programs = Catalog(config, model, capacity, device, jax.sharding.Mesh(jax.devices()[:1], (MESH_AXIS,)))

    @functools.cache
    def stand_in(program, size):
        launched.add((program, size))
        results = small_zeros(programs.shapes.copied(program.trace(size).out_info))
        return lambda *_: results

    monkeypatch.setattr(Program, "__getitem__", stand_in)
    DeviceRunner(model, capacity, programs).warm_up()
    assert launched == {(program, size) for program in programs.all() for size in program.sizes}
