"""What is installed, and whether the devices can work together."""

import importlib.metadata
import os
import platform
import re

import jax
import numpy as np

from jaxserve.commands.doctor.report import Report, rounded
from jaxserve.errors import one_line
from jaxserve.startup.collectives import REMEDY, all_reduce, wrong_sum
from jaxserve.startup.deadline import within
from jaxserve.startup.nvidia import driver_problem, driver_version
from jaxserve.version import __version__
from jaxserve.weights.split import MESH_AXIS

_PACKAGES = r"jax|jaxlib|jax-triton|jax-cuda\d+-plugin|triton|flax|transformers|nvidia-(cublas|nccl|cuda-nvcc)(-cu\d+)?"
_VARIABLES = ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "XLA_FLAGS", "LD_LIBRARY_PATH", "NCCL_P2P_DISABLE")
_COLLECTIVE_SECONDS = 120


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
    mesh = jax.sharding.Mesh(np.array(devices), (MESH_AXIS,))
    try:
        is_right, seconds = within(_COLLECTIVE_SECONDS, lambda: all_reduce(mesh))
    except TimeoutError:  # A broken link more often hangs than raises.
        report.fail("collective", f"An all-reduce did not finish in {_COLLECTIVE_SECONDS} s. {REMEDY}")
        return False
    except Exception as error:
        report.fail("collective", f"An all-reduce raised {one_line(error)[:400]} {REMEDY}")
        return True
    report.sections["collective"] = {"devices": len(devices), "ok": is_right, "ms": rounded(seconds * 1e3)}
    if not is_right:
        report.fail("collective", wrong_sum(mesh))
    return True
