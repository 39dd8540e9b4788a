"""From a configuration to a running engine. Whatever can be refused is refused before weights are fetched."""

import logging
import time

import jax

from jaxserve.checkpoints.formats import open_tensors
from jaxserve.checkpoints.hub import Checkpoint
from jaxserve.config import EngineConfig
from jaxserve.engine.engine import Engine
from jaxserve.errors import StartupError
from jaxserve.models import build_model
from jaxserve.models.loading import load_weights, randomise_weights
from jaxserve.models.storage import operations_of
from jaxserve.runner.device import open_device
from jaxserve.runner.program import Placeholders, compile_all
from jaxserve.runner.programs import Programs
from jaxserve.runner.runner import DeviceRunner
from jaxserve.runner.sizing import plan_capacity

logger = logging.getLogger(__name__)


def start_engine(config: EngineConfig, checkpoint: Checkpoint, *, warm_up: bool) -> Engine:
    """Without `warm_up`, each shape is compiled when a step first needs it."""
    started = time.monotonic()
    model_config = checkpoint.model_config(config.hf_overrides)
    model = build_model(model_config, config.dtype, overrides=config.hf_overrides)
    device = open_device(config.kernels, config.gpu_memory_utilization)
    capacity = plan_capacity(config, model, device)
    files = None if config.load_format == "dummy" else open_tensors(checkpoint, config.load_format)
    if files:
        model = build_model(model_config, config.dtype, files.layout)
        capacity = plan_capacity(config, model, device)
    operations = operations_of(model)
    if config.quantization and "fp8" not in operations:
        raise StartupError(
            "--quantization fp8 needs a checkpoint that is stored in FP8. Weights are never requantised."
        )
    kernels = " ".join(f"{operation}={device.backend.name}" for operation in operations)
    logger.info("device=%s dtype=%s %s", device.name, model.dtype, kernels)
    logger.info(
        "The KV cache holds %d tokens. max_model_len=%d max_num_seqs=%d max_num_batched_tokens=%d",
        capacity.pools[0].num_pages * capacity.page_size,
        capacity.max_model_len,
        capacity.max_num_seqs,
        capacity.max_num_batched_tokens,
    )
    try:
        if files is None:
            logger.warning("--load-format dummy: the weights are random, and replies mean nothing.")
            randomise_weights(model)
        else:
            load_weights(model, files, config.ignore_weights)
        programs = Programs(model, capacity, device, config.max_logprobs, Placeholders())
        if warm_up:
            compile_all(programs.all())  # Before the pools exist, while XLA's autotuner has memory to work in.
        elif device.is_gpu:  # The pools will leave it no room for a copy of the head, the largest weight.
            compile_all([programs.head])
        runner = DeviceRunner(model, capacity, device.backend, programs)
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise StartupError(
            f"{device.name} ran out of memory while starting. Another program may hold some of it. "
            "Stop that program, or lower --gpu-memory-utilization or --max-model-len."
        ) from None
    logger.info("The engine started in %.1f s.", time.monotonic() - started)
    return Engine(runner, capacity, model.vocab_size, config.seed)


def follow(config: EngineConfig) -> None:
    raise StartupError("--node-rank is not supported in this version of jaxserve.")
