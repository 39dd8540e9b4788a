"""Keeps Triton's PTX in JAXSERVE_TRITON_CACHE, or else beside JAX's compiled programs.

A program is looked up by its lowered text, which holds the PTX. So without this, even a start that finds every program
would first build every kernel.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

import jax
import jax_triton
import triton
from jax_triton.triton_lib import CompilationResult, compile_ttir_inplace
from triton._C import libtriton

# The size tells a patched build from the release. Triton's own key would read the whole library at each start.
_COMPILER = jax_triton.__version__, triton.__version__, Path(libtriton.__file__).stat().st_size


def compile_or_read(ttir: Any, backend: Any, options: Any, target: Any) -> CompilationResult:
    """In place of jax-triton's `compile_ttir_inplace`."""
    beside_programs = jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir
    folder = os.environ.get("JAXSERVE_TRITON_CACHE") or beside_programs
    if not folder or "://" in folder:
        return compile_ttir_inplace(ttir, backend, options, target)
    settings = sorted(libtriton.get_cache_invalidating_env_vars().items()), triton.knobs.compilation.disable_line_info
    key = repr((_COMPILER, target, options.hash(), settings, str(ttir)))
    path = Path(folder, "triton", f"{hashlib.sha256(key.encode()).hexdigest()}.json")
    with contextlib.suppress(OSError, ValueError):  # It is missing, or was cut short.
        return CompilationResult(**json.loads(path.read_bytes()))
    built = compile_ttir_inplace(ttir, backend, options, target)
    with contextlib.suppress(OSError):  # That costs only time.
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{uuid.uuid4()}")  # Other processes may be reading or writing it.
        partial.write_text(json.dumps(dataclasses.asdict(built) | {"ttgir": "", "llir": ""}))
        partial.replace(path)
    return built
