"""Times compiling every program of a model for an H100 that is not here: cold, then from the cache on disk.

    .venv/bin/python -m benchmarks.compiling CONFIG.json

With no GPU there is no autotuning, which adds to a real cold start. Nor can a cached program be loaded, so the cached
run traces and lowers each program, finds it in the cache and reads it, and stops there.
"""

import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock


class FoundError(Exception):
    """Stops a compilation once its result has been read from the cache."""


def read_all(programs: list[Any]) -> None:
    from jax._src import compilation_cache, compiler

    def read(name: str, key: str, options: Any, backend: Any, *_: Any) -> None:
        if (entry := compilation_cache._get_cache(backend).get(key)) is None:
            sys.exit(f"{name} is not in the cache")
        compilation_cache.decompress_executable(entry)
        raise FoundError

    with mock.patch.object(compiler, "_cache_read", read):
        for program in programs:
            for size in program.sizes:
                with contextlib.suppress(FoundError):
                    program.lower(size).compile()
                    sys.exit("the cache was not consulted")


def compile_once(config: Path, label: str) -> None:
    from devtools.gpu_programs import gpu_programs
    from jaxserve.runner.program import compile_all

    started, cpu = time.perf_counter(), time.process_time()
    *_, programs = gpu_programs(json.loads(config.read_text()))
    (compile_all if label == "cold" else read_all)(programs.all())
    model_programs = programs.forward.whole, *programs.joined.decode.values()
    count, of_model = (sum(len(program.sizes) for program in each) for each in (programs.all(), model_programs))
    seconds = f"{time.perf_counter() - started:.0f} s, {time.process_time() - cpu:.0f} s of CPU"
    ptxas = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    print(f"{label}: {seconds} and {ptxas:.0f} s in ptxas, for {count} programs; {of_model} hold the model", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        compile_once(Path(sys.argv[1]), sys.argv[2])
    elif len(sys.argv) == 2:
        with tempfile.TemporaryDirectory() as cache:
            env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_COMPILATION_CACHE_DIR": cache}
            env |= {"JAXSERVE_TRITON_CACHE": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
            for label in ("cold", "cached"):
                subprocess.run([sys.executable, "-m", __spec__.name, sys.argv[1], label], env=env, check=True)
    else:
        sys.exit(__doc__)
