"""What NVIDIA's driver says before JAX starts, and the advice for a GPU that JAX cannot use."""

import ctypes
import importlib.metadata
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

_DEVICE_FILES = Path("/dev")
_DRIVER_VERSION_FILE = Path("/proc/driver/nvidia/version")
_MEMORY_KHZ, _BUS_BITS = 36, 37  # of CUdevice_attribute


class Card(NamedTuple):
    memory: int
    bandwidth: float


def first_card() -> Card | None:
    """From the driver, since JAX can say nothing before it has taken its share. Where that fails, JAX says why."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    memory, khz, bits = ctypes.c_size_t(), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceTotalMem_v2(ctypes.byref(memory), 0):
        return None
    driver.cuDeviceGetAttribute(ctypes.byref(khz), _MEMORY_KHZ, 0)
    driver.cuDeviceGetAttribute(ctypes.byref(bits), _BUS_BITS, 0)
    return Card(memory.value, 2 * 1e3 * khz.value * bits.value / 8)


def has_nvidia_device() -> bool:
    return any(_DEVICE_FILES.glob("nvidia[0-9]*")) or (
        (_DEVICE_FILES / "dxg").exists() and Path("/usr/lib/wsl/lib/libcuda.so.1").exists()
    )


def driver_version() -> str | None:
    found = _DRIVER_VERSION_FILE.exists() and re.search(r"\s(\d{3}(?:\.\d+)+)", _DRIVER_VERSION_FILE.read_text())
    return found[1] if found else None


def driver_problem() -> str | None:
    """What to do, if NVIDIA's driver is too old for the CUDA build that is installed."""
    driver = driver_series()
    if driver and driver < 525:
        return f"NVIDIA's driver, {driver}, is too old: install 525 or later."
    if driver and driver < 580 and _installed("jax-cuda13-plugin"):
        uninstall = "pip uninstall jax-cuda13-plugin jax-cuda13-pjrt"
        return f"Driver {driver} is too old for CUDA 13, which needs 580. Run `{uninstall}`, then, {_how_to_install()}"
    return None


def driver_series() -> int:
    """0 where there is no driver."""
    return int((driver_version() or "0").partition(".")[0])


def _how_to_install() -> str:
    return f'in the jaxserve checkout, run `pip install ".[{"cuda13" if driver_series() >= 580 else "cuda12"}]"`.'


def gpu_remedy() -> str:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU: unset it."
    if problem := driver_problem():
        return problem
    if sys.version_info < (3, 12):
        return f"GPU support needs Python 3.12 or later. With that Python, {_how_to_install()}"
    has_plugin = _installed("jax-cuda12-plugin", "jax-cuda13-plugin")
    if not (has_plugin and _installed("nvidia-cublas", "nvidia-cublas-cu12")):
        return f"The CUDA build of JAX is not installed: {_how_to_install()}"
    if os.environ.get("LD_LIBRARY_PATH"):
        return "LD_LIBRARY_PATH may be hiding the CUDA libraries that came with JAX: run `unset LD_LIBRARY_PATH`."
    return "Check that `nvidia-smi` works here."


def _installed(*packages: str) -> bool:
    return any(any(importlib.metadata.distributions(name=package)) for package in packages)
