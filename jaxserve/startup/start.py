"""From a configuration to a running engine: resolve the model, plan memory, check the kernels, load, warm up."""

import concurrent.futures
import logging
import time
from typing import NoReturn

from jaxserve.config import EngineConfig
from jaxserve.runner.hosts import Hosts
from jaxserve.runner.runner import DeviceRunner
from jaxserve.startup.announce import announce
from jaxserve.startup.collectives import start_collectives
from jaxserve.startup.device import Devices
from jaxserve.startup.kernel_check import check_kernels
from jaxserve.startup.sized import SizedModel, size_model
from jaxserve.startup.worker import Worker
from jaxserve.weights.hub import Checkpoint, find_checkpoint
from jaxserve.weights.loading import load_tower

logger = logging.getLogger(__name__)


def start_engine(config: EngineConfig, checkpoint: Checkpoint, *, warm_up: bool, devices: Devices = ()) -> Worker:
    """Without `warm_up`, each shape is compiled when a step first needs it."""
    hosts = Hosts(config)
    with hosts.naming_a_stopped_host():
        runner, sized = _start_runner(config, checkpoint, hosts, warm_up, devices)
    return Worker(sized, runner, hosts)


def follow(config: EngineConfig) -> NoReturn:
    """Runs this host's part of the steps that host 0 plans."""
    hosts, checkpoint = Hosts(config), find_checkpoint(config.model, config.revision, config.download_dir)
    with hosts.naming_a_stopped_host():
        runner, _ = _start_runner(config, checkpoint, hosts, not config.enforce_eager)
        hosts.follow(runner)


def _start_runner(
    config: EngineConfig, checkpoint: Checkpoint, hosts: Hosts, warm_up: bool, devices: Devices = ()
) -> tuple[DeviceRunner, SizedModel]:
    started = time.monotonic()
    sized = size_model(config, checkpoint, hosts, devices)
    sized = _check(sized, hosts)  # Before the weights arrive, the check has all of the memory.
    announce(sized)
    # A server on CPU answers text while its tower loads. On a GPU, running out of memory must stop start-up.
    tower_is_late = bool(warm_up and sized.model.tower and not sized.device.is_gpu)
    sized.load_weights(with_tower=not tower_is_late)
    runner = sized.start_runner(warm_up=warm_up)
    if tower_is_late and sized.files:
        loader = concurrent.futures.ThreadPoolExecutor(1)
        runner.tower_loading = loader.submit(load_tower, sized.model, sized.files, sized.mesh)
        loader.shutdown(wait=False)
    hosts.gather(None)  # Host 0 must not report ready while another is still loading.
    logger.info("The engine started in %.1f s.", time.monotonic() - started)
    return runner, sized


def _check(sized: SizedModel, hosts: Hosts) -> SizedModel:
    """Proves the kernels and the collectives. Under `--kernels auto`, XLA takes the place of a kernel that fails."""
    config = sized.config
    if not config.check_kernels:
        logger.warning("KERNELS NOT CHECKED. With --no-check-kernels, a faulty kernel gives wrong answers unnoticed.")
    elif sized.is_plain_cpu:
        logger.info("No custom kernel is in use, so none is checked. `jaxserve doctor` checks the CPU's own path.")
    else:
        backend, own_device, may_replace = sized.device.backend, sized.mesh.local_devices[0], config.kernels == "auto"
        calls = [call for call in sized.calls if backend.name != "native" or call.kernel(backend) == "native"]
        with sized.explaining_out_of_memory():
            backend = check_kernels(calls, backend, own_device, may_replace=may_replace, gather=hosts.gather)
        if backend != sized.device.backend:  # Without a kernel, the layers may call others.
            return _check(sized.using(backend), hosts)
    if sized.device.is_gpu and sized.mesh.size > 1:
        start_collectives(sized.mesh, check=config.check_kernels)
    return sized
