"""A CUDA driver that accepts every call and computes nothing, so that XLA's real GPU runtime runs with no GPU.

It shows faults of start-up, launches and memory, and counts what the host asks of a driver. Every download reads as
zeros, so it shows nothing about values, nor about the time that a device or a real driver takes.
"""

import collections
import ctypes
import json
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

from devtools.cards import L2_MIB_AND_GIGAHERTZ, NVLINKS, shared_memory, threads_per_multiprocessor
from jaxserve.config.gpus import GPUS

HERE = Path(__file__).parent
PACKAGES = Path(sysconfig.get_paths()["purelib"])
LIBRARIES = "cuda.so.1", "cudart.so.13", "cublas.so.13", "cublasLt.so.13", "cudnn.so.9", "nccl.so.2", "nvidia-ml.so.1"


def environment(folder, gpu="h100", count=1, *, cuda=13000, busy_us=0, gib=None):
    """For a process that is to see `count` such cards. The driver is built in `folder`, which keeps the compile cache.

    `cuda` is the driver's CUDA level. With `busy_us` each graph lasts that long, so the host runs ahead as on a card.
    `gib` replaces the card's memory. XLA's allocator fills a table of a thirty-second of that, which takes seconds.
    """
    folder, card, (l2_mib, gigahertz) = Path(folder), GPUS[gpu], L2_MIB_AND_GIGAHERTZ[gpu]
    if not (folder / "sitecustomize.py").exists():
        _build(folder)
    facts = {
        "COUNT": count,
        "NAME": card.device_kind,
        "CAPABILITY": card.capability,
        "BYTES": gib << 30 if gib else card.memory,
        "CORES": card.multiprocessors,
        "THREADS": threads_per_multiprocessor(card.capability),
        "SHARED_BYTES": shared_memory(card.capability),
        "L2_BYTES": l2_mib << 20,
        "KHZ": round(gigahertz * 1e6),
        "GB_PER_SECOND": card.gigabytes_per_second,
        "NVLINKS": NVLINKS.get(card.capability, 0),
        "CUDA": cuda,
        "BUSY_US": busy_us,
    }
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    return inherited | {
        **{f"NULL_GPU_{name}": str(fact) for name, fact in facts.items()},
        "PYTHONPATH": os.pathsep.join([str(folder), str(HERE.parents[1])]),
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        # Autotuning would time kernels that never run, and its choices must not reach a real compile cache.
        "XLA_FLAGS": "--xla_gpu_autotune_level=0",
        "XDG_CACHE_HOME": str(folder / "cache"),
    }


def counts():
    """Inside such a process: the calls so far by name, with totals such as `bytes up` and `peak bytes`."""
    report = ctypes.CDLL("libcuda.so.1").null_report
    report.restype = ctypes.c_char_p
    return collections.Counter(json.loads(report()))


def counts_in(report):
    """From outside: the same, as of the last download by a process whose NULL_GPU_REPORT names that file."""
    return collections.Counter(json.loads(Path(report).read_text()))


def _build(folder):
    folder.mkdir(parents=True, exist_ok=True)
    # XLA looks its calls up by name, so the plugin's strings list them all. driver.cc overrides those that need a body.
    plugin = (PACKAGES / "jax_plugins/xla_cuda13/xla_cuda_plugin.so").read_bytes()
    names = set(re.findall(rb"\0((?:cu|cuda|cublas|cudnn|nccl|nvml)[A-Z]\w+|__cuda\w+)(?=\0)", plugin))
    stubs = (b'__attribute__((weak)) int %s() { null_count("%s"); return 0; }' % (name, name) for name in names)
    (folder / "stubs.c").write_bytes(b"\n".join([b"void null_count(const char *);", *stubs]))

    def run(*command):
        subprocess.run(command, cwd=folder, check=True)

    run("gcc", "-fPIC", "-c", "stubs.c")
    sources = f"-I{PACKAGES}/nvidia/cu13/include", HERE / "driver.cc", "stubs.o"
    run("g++", "-std=c++17", "-O1", "-fPIC", "-shared", "-pthread", "-Wl,-Bsymbolic", *sources, "-o", "libnull.so")
    for name in LIBRARIES:
        link = f"-Wl,-soname,lib{name},--no-as-needed,-rpath,$ORIGIN"
        run("gcc", "-shared", "-x", "c", os.devnull, link, "-L.", "-lnull", "-o", f"lib{name}")
    shutil.copy(HERE / "sitecustomize.py", folder)
