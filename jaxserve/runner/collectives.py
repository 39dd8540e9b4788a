"""NCCL starts with the first all-reduce. If it cannot, or adds wrongly, that should show before weights are read."""

import logging

import jax
import numpy as np

from jaxserve.errors import StartupError
from jaxserve.layers.split import MESH_AXIS
from jaxserve.runner.deadline import within

logger = logging.getLogger(__name__)

_SECONDS = 300
_ADVICE = "Set NCCL_DEBUG=INFO to see why. NCCL_P2P_DISABLE=1 helps where cards cannot reach one another directly."


def start_collectives(mesh: jax.sharding.Mesh, *, check: bool) -> None:
    """Each card multiplies by a number of its own, so the sum is wrong if any card or any link is."""
    numbers = np.arange(1, 1 << 16, dtype=np.int32)

    def add_up() -> dict[jax.Device, np.ndarray]:
        def total() -> jax.Array:
            return jax.lax.psum(numbers * (1 + jax.lax.axis_index(MESH_AXIS)), MESH_AXIS)

        sums = jax.jit(jax.shard_map(total, mesh=mesh, in_specs=(), out_specs=jax.P()))()
        return {shard.device: np.asarray(shard.data) for shard in sums.addressable_shards}

    logger.info("Starting NCCL.")
    try:
        sums = within(_SECONDS, add_up)
    except TimeoutError:
        raise StartupError(f"The GPUs' first all-reduce did not finish in {_SECONDS} s. {_ADVICE}") from None
    expected = numbers * sum(range(mesh.size + 1))
    if check and (wrong := [str(device.id) for device, got in sums.items() if not np.array_equal(got, expected)]):
        raise StartupError(
            f"The start-up check failed: an all-reduce gave a wrong sum on GPU {', '.join(wrong)}. {_ADVICE}"
        )
