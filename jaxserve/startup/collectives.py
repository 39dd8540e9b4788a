"""NCCL starts with the first all-reduce. If it cannot, or adds wrongly, that should show before weights are read."""

import logging
import time

import jax
import numpy as np

from jaxserve.errors import StartupError
from jaxserve.runner.program import gpu_options
from jaxserve.startup.deadline import within
from jaxserve.startup.kernel_check import device_fault
from jaxserve.weights.split import MESH_AXIS

logger = logging.getLogger(__name__)

_VALUES = 1 << 18
_SECONDS = 300
REMEDY = (
    "Run again with NCCL_DEBUG=WARN for the cause. NCCL_P2P_DISABLE=1 avoids a broken link between GPUs, "
    "and a container needs --ipc=host or a larger --shm-size."
)


def start_collectives(mesh: jax.sharding.Mesh, *, check: bool) -> None:
    logger.info("Starting NCCL.")
    try:
        is_right, _ = within(_SECONDS, lambda: all_reduce(mesh))
    except TimeoutError:
        raise StartupError(f"An all-reduce did not finish in {_SECONDS} s. {REMEDY}") from None
    if check and not is_right:
        raise StartupError(f"The start-up check failed. {wrong_sum(mesh)}")


def all_reduce(mesh: jax.sharding.Mesh) -> tuple[bool, float]:
    """Whether each local device gets the exact sum of a megabyte from every device, and the seconds that it takes."""
    rows = jax.P(MESH_AXIS)
    parts = np.random.default_rng(0).integers(1000, size=(mesh.size, _VALUES)).astype(np.float32)
    summed = jax.shard_map(lambda part: jax.lax.psum(part, MESH_AXIS), mesh=mesh, in_specs=rows, out_specs=rows)
    total = jax.jit(summed, compiler_options=gpu_options(mesh))  # They choose the all-reduce, which must be a step's.
    placed = jax.make_array_from_callback(parts.shape, jax.NamedSharding(mesh, rows), parts.__getitem__)
    is_right = all((np.asarray(shard.data) == parts.sum(0)).all() for shard in total(placed).addressable_shards)
    started = time.perf_counter()
    total(placed).block_until_ready()
    return is_right, time.perf_counter() - started


def wrong_sum(mesh: jax.sharding.Mesh) -> str:
    """Blames a card that fails by itself, or else the links."""
    return f"An all-reduce gave a wrong sum. {next(filter(None, map(device_fault, mesh.local_devices)), REMEDY)}"
