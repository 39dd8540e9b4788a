"""The runner's own programs, for an H100 that is not here."""

import jax

from jaxserve.config import EngineConfig
from jaxserve.models import build_model
from jaxserve.runner.device import Device
from jaxserve.runner.program import Placeholders
from jaxserve.runner.programs import Programs
from jaxserve.runner.sizing import plan_capacity
from pallas_kernels.backend import Backend
from tests.support.no_device import gpu_mesh

H100 = Device("H100", is_gpu=True, memory=73 << 30, backend=Backend("triton", 90))


def h100_programs(config, shortened=None):
    """The caches are sized for the model of `config`, even if the programs are for a `shortened` one."""
    H100.backend.prepare()
    whole = build_model(config)
    capacity = plan_capacity(EngineConfig(max_model_len="auto"), whole, H100)
    model = build_model(shortened) if shortened else whole
    return model, capacity, Programs(model, capacity, H100, 20, Placeholders(jax.NamedSharding(gpu_mesh(90), jax.P())))
