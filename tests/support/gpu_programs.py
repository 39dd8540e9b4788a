"""The runner's own programs, for GPUs that are not here."""

from jaxserve.config import EngineConfig
from jaxserve.runner.device import Device
from jaxserve.runner.programs import Programs
from jaxserve.runner.sizing import plan_capacity
from jaxserve.runner.startup import describe_model
from pallas_kernels.backend import Backend
from tests.support.no_device import gpu_mesh

H100 = Device("H100", is_gpu=True, memory=73 << 30, backend=Backend("triton", 90))
A100 = Device("A100", is_gpu=True, memory=72 << 30, backend=Backend("triton", 80))


def gpu_programs(config, shortened=None, device=H100, cuda="13.0.0", **options):
    """The caches are sized for the model of `config`, even if the programs are for a `shortened` one."""
    device.backend.prepare()
    engine = EngineConfig(**{"max_model_len": "auto"} | options)
    whole = describe_model(engine, config)
    capacity = plan_capacity(engine, whole, device)
    model = describe_model(engine, shortened) if shortened else whole
    mesh = gpu_mesh(device.backend.capability, engine.tensor_parallel_size, cuda=cuda)
    return model, capacity, Programs(engine, model, capacity, device, mesh)
