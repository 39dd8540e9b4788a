"""A model that is known to suit its options and its devices, and the stages that bring it to life."""

import contextlib
import dataclasses
import functools
import gc
import hashlib
import json
import logging
from typing import Any

import jax

from jaxserve.config import EngineConfig
from jaxserve.engine.plan import Capacity
from jaxserve.errors import StartupError, explaining_out_of_memory
from jaxserve.models.base import CausalLM
from jaxserve.runner.catalog import Catalog
from jaxserve.runner.device import Device
from jaxserve.runner.hosts import Hosts
from jaxserve.runner.program import compile_all
from jaxserve.runner.runner import DeviceRunner
from jaxserve.startup.device import Devices, open_devices
from jaxserve.startup.draft_model import with_draft_tensors
from jaxserve.startup.memory import WITHOUT_TOWER, fit_model
from jaxserve.startup.resolve import describe_model, resolve_model
from jaxserve.version import __version__
from jaxserve.weights.files import open_tensors
from jaxserve.weights.hub import Checkpoint
from jaxserve.weights.loading import fill_weights, load_weights
from jaxserve.weights.naming import weights_of
from jaxserve.weights.tensors import Tensors
from pallas_kernels.backend import Backend, Record
from pallas_kernels.call import Call
from pallas_kernels.runtime import native

logger = logging.getLogger(__name__)

# What hosts must agree on, beyond what shows in the capacity and the kernels.
_SHARED_OPTIONS = (
    *("dtype", "quantization", "kv_cache_dtype", "enable_expert_parallel", "mm_encoder_tp_mode"),
    *("runner", "convert", "task", "pooler_config", "override_pooler_config", "speculative_config"),
    *("max_logprobs", "logprobs_mode", "max_lora_rank", "lora_target_modules", "enforce_eager", "check_kernels"),
)


@dataclasses.dataclass(frozen=True)
class SizedModel:
    """Nothing is allocated yet."""

    config: EngineConfig
    model: CausalLM
    files: Tensors | None
    device: Device
    mesh: jax.sharding.Mesh
    capacity: Capacity

    @functools.cached_property
    def calls(self) -> list[Call]:
        """Of kernels, in any step."""
        record = Record()
        device = dataclasses.replace(self.device, backend=dataclasses.replace(self.device.backend, record=record))
        Catalog(self.config, self.model, self.capacity, device, self.mesh).trace_model()
        return record.calls

    @property
    def is_plain_cpu(self) -> bool:
        """No custom kernel is in use, and checking XLA would cost more than compiling the model."""
        return self.device.backend.name == "xla" and not self.device.is_gpu

    def using(self, backend: Backend) -> "SizedModel":
        """The two share one model, and so one copy of the weights."""
        return dataclasses.replace(self, device=dataclasses.replace(self.device, backend=backend))

    def load_weights(self, *, with_tower: bool = True) -> None:
        with self.explaining_out_of_memory():
            if self.files is None:
                logger.warning("--load-format dummy: the weights are random, and replies mean nothing.")
                fill_weights(list(weights_of(self.model)), self.model, None, self.mesh)
            else:
                load_weights(self.model, self.files, self.mesh, self.config.ignore_weights, with_tower=with_tower)
            if (draft := self.model.draft_model) and draft.shortlist:
                draft.shortlist.refresh(draft.head(self.model))

    def start_runner(self, *, warm_up: bool) -> DeviceRunner:
        with self.explaining_out_of_memory():
            programs = Catalog(self.config, self.model, self.capacity, self.device, self.mesh)
            if warm_up:
                compile_all(programs.all())  # Before the pools exist, while XLA's autotuner has memory to work in.
            runner = DeviceRunner(self.model, self.capacity, programs)
            if warm_up and self.device.is_gpu:  # On CPU a first launch is like any other, and a large step is slow.
                runner.warm_up()
            return runner

    def explaining_out_of_memory(self) -> contextlib.AbstractContextManager[None]:
        remedy = "Stop that program, or lower --gpu-memory-utilization or --max-model-len."
        remedy += f" {WITHOUT_TOWER}" if self.model.tower else ""
        problem = f"{self.device.name} ran out of memory while starting. Another program may hold some of it."
        return explaining_out_of_memory(StartupError(f"{problem} {remedy}"))


def size_model(config: EngineConfig, checkpoint: Checkpoint, hosts: Hosts, devices: Devices = ()) -> SizedModel:
    """Whatever the configs are enough to refuse is refused before weights are fetched."""
    model_config = checkpoint.model_config(config.hf_overrides)
    model = resolve_model(config, checkpoint)
    gc.collect()  # An earlier engine that nothing refers to must give its memory back before this one is sized.
    device, mesh = open_devices(config, hosts, devices)
    fit_model(config, model, device)  # Fails before any weights are downloaded.
    files = None if config.load_format == "dummy" else open_tensors(checkpoint, config.load_format)
    files = files and with_draft_tensors(config, files)
    # Only the files say which tensors are FP8, and whether a tower is among them.
    model = describe_model(config, model_config, files, checkpoint)
    model, capacity = fit_model(config, model, device)
    if hosts.count > 1:
        hosts.agree(_identity(config, model_config, files, device, capacity))
    return SizedModel(config, model, files, device, mesh, capacity)


def _identity(
    config: EngineConfig, model_config: dict[str, Any], files: Tensors | None, device: Device, capacity: Capacity
) -> dict[str, Any]:
    """All that decides a host's programs, and enough of the weights to tell a model from its fine-tune."""
    weights = hashlib.sha256()
    if files:
        names = sorted(name for name, (shape, stored) in files.layout.items() if shape and stored[0] in "BF")
        for name in names[:: len(names) // 64 + 1]:
            weights.update(files.read(name, (slice(0, 1),)).tobytes())
    return {
        "the versions of jaxserve and JAX": (__version__, jax.__version__),
        **{"--" + name.replace("_", "-"): getattr(config, name) for name in _SHARED_OPTIONS},
        "config.json": hashlib.sha256(json.dumps(model_config, sort_keys=True).encode()).hexdigest()[:12],
        "the weights": weights.hexdigest()[:12],
        "the kernels": device.backend,
        "the CPU's instructions (JAXSERVE_INSTRUCTIONS)": device.is_native and native.instructions().name,
        **dataclasses.asdict(capacity),
    }
