"""Starts JAX on the right devices, or says why it cannot."""

import dataclasses
import functools
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import psutil
from jax._src import xla_bridge  # Nothing public says whether JAX has started, without starting it.
from jaxlib import xla_client

from jaxserve.config import EngineConfig
from jaxserve.errors import StartupError, one_line
from jaxserve.runner.device import Device
from jaxserve.runner.hosts import Hosts
from jaxserve.startup.compile_cache import keep_compiled_programs
from jaxserve.startup.nvidia import driver_series, first_card, gpu_remedy, has_nvidia_device
from jaxserve.weights.split import MESH_AXIS
from pallas_kernels.backend import Backend, Name
from pallas_kernels.runtime import native

logger = logging.getLogger(__name__)

Devices = Sequence[jax.Device]
_CGROUP = Path("/sys/fs/cgroup")
_MEMORY_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
# What a GPU holds outside JAX's allocator. These are estimates, since the allocator's share is fixed before any exists.
_CONTEXT_BYTES = 1 << 30  # the CUDA context, modules and graphs
_NCCL_BYTES = 1 << 30


def open_devices(config: EngineConfig, hosts: Hosts, chosen: Devices = ()) -> tuple[Device, jax.sharding.Mesh]:
    """The mesh, and a description that holds for each device in it. With none `chosen`, it takes JAX's first."""
    per_host = config.tensor_parallel_size // hosts.count
    if hosts.count > 1:
        if xla_bridge.backends_are_initialized():
            raise StartupError("--nnodes cannot apply, because JAX has already started in this process.")
        hosts.meet(per_host)
    card = None if jax.config.jax_platforms == "cpu" else first_card()
    if card and not xla_bridge.backends_are_initialized():  # JAX takes its share of a GPU once, as it starts.
        os.environ.pop("XLA_CLIENT_MEM_FRACTION", None)
        os.environ[_MEMORY_FRACTION] = str(_allocator_share(config, card.memory))
    if chosen and (len(set(chosen)) != per_host or not all(isinstance(each, jax.Device) for each in chosen)):
        raise StartupError(
            f"devices must hold {per_host} of JAX's devices, as tensor_parallel_size does, not {chosen}."
        )
    device = chosen[0] if chosen else _start_jax()
    is_gpu = device.platform == "gpu"
    devices = list(chosen) or _take_devices(config.tensor_parallel_size, is_gpu, hosts.count)
    mesh = jax.sharding.Mesh(devices, (MESH_AXIS,))
    if is_gpu:
        memory = min(_gpu_memory(each, config) for each in mesh.local_devices)
        if 0 < driver_series() < 545:
            logger.warning("With a driver before 545, XLA launches a step in many pieces, not as one CUDA graph.")
    else:
        memory = host_memory() // per_host
    keep_compiled_programs(hosts.rank)
    backend = with_fp8_prefill(config, _backend(config.kernels, device))
    bandwidth = card.bandwidth if card and is_gpu else None
    return Device(device.device_kind, is_gpu, min(hosts.gather(memory)), backend, bandwidth), mesh


def outside_allocator(config: EngineConfig) -> int:
    """These bytes count inside `--gpu-memory-utilization` too, so that two servers at 0.5 share a card."""
    return _CONTEXT_BYTES + _NCCL_BYTES * (config.tensor_parallel_size > 1)


def _allocator_share(config: EngineConfig, memory: float) -> float:
    share = config.gpu_memory_utilization - outside_allocator(config) / memory
    if share <= 0:
        raise StartupError(
            f"--gpu-memory-utilization {config.gpu_memory_utilization:g} leaves nothing for the model: "
            f"CUDA itself takes about {outside_allocator(config) >> 30} GiB."
        )
    return share


def _take_devices(count: int, is_gpu: bool, hosts: int) -> list[jax.Device]:
    devices = jax.devices()
    if len(devices) < count and not is_gpu and hosts == 1:
        return cpu_devices(count)
    if len(devices) < count:
        raise StartupError(
            f"--tensor-parallel-size {count} needs {count} GPUs, but JAX sees {len(devices)}. "
            "Check CUDA_VISIBLE_DEVICES, or add hosts with --nnodes."
        )
    if len(kinds := {device.device_kind for device in devices[:count]}) > 1:
        raise StartupError(
            f"The GPUs must be of one kind, not {' and '.join(sorted(kinds))}. Choose them with CUDA_VISIBLE_DEVICES."
        )
    return devices[:count]


@functools.cache
def cpu_devices(count: int) -> list[jax.Device]:
    """From a client of their own: JAX fixes its count of CPU devices as it starts, and spare ones cost speed."""
    client: Any = xla_client.make_cpu_client(num_devices=count)
    return client.devices()


def _start_jax() -> jax.Device:
    expects_gpu = jax.config.jax_platforms != "cpu" and has_nvidia_device()
    jax_logger = logging.getLogger(xla_bridge.__name__)
    complaints: list[str] = []

    def hold_back(record: logging.LogRecord) -> bool:
        """JAX logs a plugin's failure with a traceback. It belongs in the one message below."""
        if record.levelno >= logging.WARNING:
            complaints.append(str(record.exc_info[1]) if record.exc_info else record.getMessage())
        return record.levelno < logging.WARNING

    jax_logger.addFilter(hold_back)
    try:
        device = jax.local_devices()[0]
    except (RuntimeError, AssertionError) as error:
        complaints.append(str(error))
        device = None
    finally:
        jax_logger.removeFilter(hold_back)
    if device is not None and (device.platform == "gpu" or not expects_gpu):
        return device
    problem = "This machine has an NVIDIA GPU that JAX cannot use." if expects_gpu else "JAX cannot start."
    said = one_line(complaints[0])[:400] if complaints else ""
    raise StartupError(
        f"{problem} {gpu_remedy()} To run on the CPU instead, set JAX_PLATFORMS=cpu."
        + (f" (JAX said: {said})" if said else "")
    )


def _gpu_memory(device: jax.Device, config: EngineConfig) -> int:
    stats, utilization = device.memory_stats() or {}, config.gpu_memory_utilization
    if "bytes_limit" not in stats:
        raise StartupError("JAX does not report this GPU's memory. Unset XLA_PYTHON_CLIENT_ALLOCATOR.")
    limit = stats["bytes_limit"]
    share = float(os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get(_MEMORY_FRACTION, 0.75))
    wanted = _allocator_share(config, limit / share)
    if wanted > share + 1e-3:  # The limit is rounded.
        problem = f"JAX has already started with {share:.2g} of the GPU's memory"
        if utilization != EngineConfig.gpu_memory_utilization:
            raise StartupError(
                f"gpu_memory_utilization={utilization:g} cannot apply, because {problem}. "
                f"Lower it, or set {_MEMORY_FRACTION}={utilization:g} before JAX starts."
            )
        logger.warning("%s, so the engine keeps within that.", problem)
    return rounded_budget(min(limit * wanted / share, limit - stats["bytes_in_use"]))


def rounded_budget(size: float) -> int:
    """Rounding keeps the pools' shapes, and so the cached programs, the same from one start to the next."""
    return int(size) >> 26 << 26


def host_memory() -> int:
    available = psutil.virtual_memory().available
    try:
        return min(available, int((_CGROUP / "memory.max").read_text()))
    except (OSError, ValueError):  # There is no container, or it has no limit.
        return available


def choose_backend(kernels: Name | Literal["auto"], gpu: str | None = None, capability: int = 90) -> Backend:
    """What `--kernels` means on the GPU of that name, or with none on the CPU."""
    if gpu is None:
        if stand_in := {"triton": "interpret", "mosaic": "interpret-mosaic"}.get(kernels):
            raise StartupError(
                f"--kernels {kernels} needs an NVIDIA GPU. --kernels {stand_in} runs the same source on the CPU."
            )
        return Backend("native" if kernels == "auto" else kernels)
    backend = Backend("triton" if kernels == "auto" else kernels, capability)
    if backend.interpreted or kernels == "native":
        raise StartupError(f"--kernels {kernels} runs on the CPU. Set JAX_PLATFORMS=cpu.")
    if kernels == "mosaic" and capability != 90:
        raise StartupError(f"--kernels mosaic needs a Hopper GPU (H100, H200), not a {gpu}. Use --kernels auto.")
    if kernels != "xla" and capability < 80:
        raise StartupError(f"The Triton kernels need an A100 or later, not a {gpu}. Use --kernels xla.")
    return backend


def with_fp8_prefill(config: EngineConfig, backend: Backend) -> Backend:
    """A CPU rounds the same activations, so that the effect on results can be tried there."""
    if config.fp8_prefill and not backend.has_fp8:
        raise StartupError(f"--fp8-prefill needs the FP8 tensor cores of sm_89 or later, not sm_{backend.capability}.")
    return dataclasses.replace(backend, fp8_prefill=config.fp8_prefill)


def _backend(kernels: Name | Literal["auto"], device: jax.Device) -> Backend:
    if device.platform == "gpu":
        backend = choose_backend(kernels, device.device_kind, int(device.compute_capability.replace(".", "")))
    else:
        backend = choose_backend(kernels)
    try:
        if backend.name == "native" and not native.is_built():
            logger.info("Building the native CPU kernels. Later starts find them in %s.", native.cache_folder())
        backend.prepare()
    except native.UnavailableError as error:
        problem = f"The native CPU kernels are not available, because {error}."
        if kernels != "auto":
            raise StartupError(f"{problem} Use --kernels xla.") from None
        logger.warning("%s XLA's operations serve in their place, more slowly.", problem)
        return Backend("xla")
    except ValueError as error:  # of a variable that the native kernels read
        raise StartupError(f"{error}.") from None
    except ImportError as error:
        raise StartupError(
            f"The {backend.name} kernels need Triton and jax-triton, on Linux with Python 3.12 or later ({error}). "
            'In the jaxserve checkout, run `pip install ".[interpret]"`, or use --kernels xla.'
        ) from None
    return backend
