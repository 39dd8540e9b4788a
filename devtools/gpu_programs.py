"""The runner's own programs, for GPUs that are not here."""

import dataclasses
from typing import NamedTuple

from devtools.no_device import gpu_mesh
from devtools.shapes import published_config
from jaxserve.commands.plan import describe_gpu
from jaxserve.config import EngineConfig
from jaxserve.runner.catalog import Catalog
from jaxserve.runner.device import Device
from jaxserve.runner.sharing import Sharing
from jaxserve.startup.memory import plan_capacity
from jaxserve.startup.resolve import describe_model
from jaxserve.weights.hub import find_checkpoint
from pallas_kernels.backend import Backend

H100 = Device("H100", is_gpu=True, memory=73 << 30, backend=Backend("triton", 90))
A100 = Device("A100", is_gpu=True, memory=72 << 30, backend=Backend("triton", 80))


def gpu_programs(config, shortened=None, device=H100, cuda="13.0.0", checkpoint=None, **options):
    """The caches are sized for the model of `config`, even if the programs are for a `shortened` one."""
    device.backend.prepare()
    engine = EngineConfig(**{"max_model_len": "auto"} | options)
    whole = describe_model(engine, config, checkpoint=checkpoint)
    capacity = plan_capacity(engine, whole, device)
    model = describe_model(engine, shortened, checkpoint=checkpoint) if shortened else whole
    if capacity.pages_per_block:  # Fewer layers may make other blocks, or none.
        sharing = Sharing.of(model, capacity.page_size)
        if not sharing or (sharing.pages_per_block, sharing.stride) != (capacity.pages_per_block, capacity.stride):
            capacity = dataclasses.replace(capacity, pages_per_block=0, stride=1)
    mesh = gpu_mesh(device.backend.capability, engine.tensor_parallel_size, cuda=cuda)
    return model, capacity, Catalog(engine, model, capacity, device, mesh)


class FieldSetup(NamedTuple):
    model: str
    period: int  # the layers after which their kinds repeat
    gpu: str
    cuda: str
    options: dict

    def folder(self, shared_models):
        return str(next((shared_models / "published").glob(f"**/{self.model}")))

    def programs(self, shared_models, layers=None, record=None):
        whole, part = (published_config(shared_models, self.model, depth) for depth in (None, layers))
        checkpoint = find_checkpoint(self.folder(shared_models))
        device = dataclasses.replace(self.device, backend=dataclasses.replace(self.device.backend, record=record))
        return gpu_programs(whole, part, device, self.cuda, checkpoint, **self.options)

    @property
    def device(self):
        return describe_gpu(EngineConfig(**self.options), self.gpu)


MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
SETUPS = {
    "A": FieldSetup("Qwen3.5-2B", 4, "rtx5090", "13.0.0", {"max_model_len": 8192, "gpu_memory_utilization": 0.8}),
    "B": FieldSetup(
        "gemma-4-31B-it",
        6,
        "a100",
        "12.2.0",
        {"max_model_len": 4096, "gpu_memory_utilization": 0.9, "tensor_parallel_size": 4},
    ),
    "C": FieldSetup(
        "Qwen3.5-35B-A3B-FP8",
        4,
        "b200",
        "12.8.0",
        {"max_model_len": 262144, "gpu_memory_utilization": 0.45, "max_num_seqs": 128} | MTP,
    ),
}
