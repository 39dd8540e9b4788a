"""What is installed, and whether the devices can work together."""

import importlib.metadata
import os
import platform
import re
import time

import jax
import numpy as np

from jaxserve.doctor.report import Report, rounded
from jaxserve.errors import one_line
from jaxserve.layers.split import MESH_AXIS
from jaxserve.runner.deadline import within
from jaxserve.runner.device import driver_problem, driver_version
from jaxserve.runner.kernel_check import device_fault
from jaxserve.version import __version__

_PACKAGES = r"jax|jaxlib|jax-triton|jax-cuda\d+-plugin|triton|flax|transformers|nvidia-(cublas|nccl|cuda-nvcc)(-cu\d+)?"
_VARIABLES = ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "XLA_FLAGS", "LD_LIBRARY_PATH", "NCCL_P2P_DISABLE")
_COLLECTIVE_VALUES = 1 << 18
_COLLECTIVE_SECONDS = 120
_COLLECTIVE_REMEDY = (
    "Run again with NCCL_DEBUG=WARN for the cause. NCCL_P2P_DISABLE=1 avoids a broken link between GPUs, "
    "and a container needs --ipc=host or a larger --shm-size."
)


def check_installation(report: Report) -> None:
    installed = {str(each.name).lower().replace("_", "-"): each.version for each in importlib.metadata.distributions()}
    report.sections["versions"] = {
        "jaxserve": __version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "driver": driver_version(),
        **{name: version for name, version in sorted(installed.items()) if re.fullmatch(_PACKAGES, name)},
    }
    report.sections["environment"] = {name: os.environ.get(name) for name in _VARIABLES}
    if problem := driver_problem():
        report.fail("driver", problem)


def check_devices(report: Report, mesh: jax.sharding.Mesh) -> bool:
    """Across every device, unless the options chose several. False if the devices have stopped answering."""
    devices = mesh.local_devices if mesh.size > 1 else jax.local_devices()
    report.sections["devices"] = [
        {"id": each.id, "kind": each.device_kind, "compute_capability": getattr(each, "compute_capability", None)}
        for each in devices
    ]

    try:
        is_right, seconds = within(_COLLECTIVE_SECONDS, lambda: _all_reduce(devices))
    except TimeoutError:  # A broken link more often hangs than raises.
        report.fail("collective", f"An all-reduce did not finish in {_COLLECTIVE_SECONDS} s. {_COLLECTIVE_REMEDY}")
        return False
    except Exception as error:
        report.fail("collective", f"An all-reduce raised {one_line(error)[:400]} {_COLLECTIVE_REMEDY}")
        return True
    report.sections["collective"] = {"devices": len(devices), "ok": is_right, "ms": rounded(seconds * 1e3)}
    if not is_right:
        fault = next(filter(None, map(device_fault, devices)), _COLLECTIVE_REMEDY)
        report.fail("collective", f"An all-reduce gave a wrong sum. {fault}")
    return True


def _all_reduce(devices: list[jax.Device]) -> tuple[bool, float]:
    """Whether each device gets the exact sum of a megabyte from each, and the seconds that it takes."""
    mesh, rows = jax.sharding.Mesh(np.array(devices), (MESH_AXIS,)), jax.P(MESH_AXIS)
    parts = np.random.default_rng(0).integers(1000, size=(len(devices), _COLLECTIVE_VALUES)).astype(np.float32)
    total = jax.jit(jax.shard_map(lambda part: jax.lax.psum(part, MESH_AXIS), mesh=mesh, in_specs=rows, out_specs=rows))
    placed = jax.device_put(parts, jax.NamedSharding(mesh, rows))
    is_right = bool((np.asarray(total(placed)) == parts.sum(0)).all())
    started = time.perf_counter()
    total(placed).block_until_ready()
    return is_right, time.perf_counter() - started
