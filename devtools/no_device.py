"""Compile-only CUDA devices, and reports on what the compilers produced.

Run with JAX_PLATFORMS=cpu: the CUDA plugin then registers without looking for a driver.
"""

import dataclasses
import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

from devtools.cards import L2_MIB_AND_GIGAHERTZ, shared_memory, threads_per_multiprocessor
from jaxserve.config.gpus import GPUS, gpu_key
from pallas_kernels.backend import Backend

CARDS = {gpu.capability: gpu for gpu in reversed(GPUS.values())}  # the first of each generation


def target_config(capability, cuda="13.0.0"):
    """XLA's GpuTargetConfigProto as text. `cuda` is the CUDA level of driver and runtime."""
    card = CARDS[capability]
    shared, (l2_mib, gigahertz) = shared_memory(capability), L2_MIB_AND_GIGAHERTZ[gpu_key(card.device_kind)]
    features = "feature_extension: ACCELERATED_FEATURES" if capability >= 90 else ""
    return f"""
        platform_name: "CUDA" device_description_str: "{card.device_kind}"
        dnn_version_info {{ major: 9 minor: 12 }}
        gpu_device_info {{
          name: "{card.device_kind}" driver_version: "{cuda}" runtime_version: "{cuda}"
          cuda_compute_capability {{ major: {capability // 10} minor: {capability % 10} {features} }}
          core_count: {card.multiprocessors} fpus_per_core: {64 if capability == 80 else 128}
          clock_rate_ghz: {gigahertz}
          device_memory_size: {card.memory} memory_bandwidth: {card.gigabytes_per_second * 10**9}
          l2_cache_size: {l2_mib << 20} shared_memory_per_core: {shared + 1024}
          shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared}
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          threads_per_warp: 32 threads_per_block_limit: 1024
          threads_per_core_limit: {threads_per_multiprocessor(capability)}
          thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
          block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
        }}"""


def gpu_mesh(capability, devices=1, **config):
    """A mesh with the one axis "tp", of GPUs that can be compiled for but not run on."""
    topology = topologies.get_topology_desc(
        platform="cuda", topology=f"1x1x{devices}", target_config=target_config(capability, **config)
    )
    return jax.sharding.Mesh(np.array(topology.devices), ("tp",))


def abstract(mesh, shape, dtype, *spec):
    """An argument that takes no memory; its sharding tells jit which GPU to compile for."""
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))


def compile_with_dump(lowered, **options):
    """Compile; return the executable and the kinds of its top-level thunks (host launches)."""
    with tempfile.TemporaryDirectory() as folder:
        compiled = lowered.compile({"xla_dump_to": folder, **options})
        dumps = sorted(Path(folder).glob("*thunk_sequence*.txt"))
        if not dumps:
            raise RuntimeError("XLA dumped nothing: turn off the persistent compilation cache for this test")
        return compiled, re.findall(r"^\d+: k(\w+)", dumps[-1].read_text(), re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class BuiltKernel:
    name: str
    ptx: str = dataclasses.field(repr=False)
    shared_bytes: int
    registers: int
    spilled_bytes: int

    @property
    def tensor_core(self):
        """The newest family of tensor-core instructions that it uses, or None."""
        return next((op for op in ("tcgen05.mma", "wgmma.mma_async", "mma.sync") if op in self.ptx), None)

    @property
    def races_in_tensor_memory(self):
        """Whether some path leads from a read of tensor memory to a write of it, with no barrier between.

        One warp may then overwrite what another has yet to read.
        """
        pattern = r"^(\$L__\w+):|(@\S+\s+)?bra(?:\.uni)?\s+(\$L__\w+)|(bar\.sync|ret;|tcgen05\.(?:ld|st|mma))"
        code = re.findall(pattern, self.ptx, re.MULTILINE)
        labels = {label: at for at, (label, *_) in enumerate(code)}
        waiting, seen = [at + 1 for at, (*_, op) in enumerate(code) if op == "tcgen05.ld"], set()
        while waiting:
            if (at := waiting.pop()) in seen:
                continue
            seen.add(at)
            _, condition, target, op = code[at]
            if op in ("tcgen05.st", "tcgen05.mma"):
                return True
            if target:
                waiting.append(labels[target])
            if op not in ("bar.sync", "ret;") and (condition or not target):
                waiting.append(at + 1)
        return False


def build_kernels(function, *args):
    """Machine code for each Triton launch in `function`, in order: the PTX that ships, through the ptxas JAX uses."""
    Backend("triton").prepare()
    from jax_triton import triton_lib

    results, stock = [], triton_lib.compile_ttir_inplace

    def record(*arguments):
        results.append(stock(*arguments))
        return results[-1]

    no_cache = property(lambda self: {})
    with (
        mock.patch.object(triton_lib, "compile_ttir_inplace", record),
        mock.patch.object(triton_lib.TritonFunction, "_kernel_cache", no_cache),
    ):
        jax.jit(lambda *arguments: function(*arguments)).trace(*args).lower(lowering_platforms=("cuda",))
    return [BuiltKernel(r.name, r.binary, r.shared_mem_bytes, *assemble(r.binary)) for r in results]


@functools.cache
def assemble(ptx):
    """Run ptxas for the architecture that the PTX names; return (registers, spilled bytes)."""
    root = jax._src.lib.cuda_path
    ptxas = shutil.which("ptxas", path=f"{root}/bin" if root else None)
    if not ptxas:
        raise FileNotFoundError("no ptxas: install nvidia-cuda-nvcc")
    arch = re.search(r"\.target (sm_\w+)", ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ptx")
        source.write_text(ptx)
        command = [ptxas, "-v", f"-arch={arch}", source, "-o", f"{source}.cubin"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr)
    registers = re.search(r"Used (\d+) registers", done.stderr)[1]
    return int(registers), int(re.search(r"(\d+) bytes spill stores", done.stderr)[1])
