"""Keeps compiled programs between starts. No trouble with that cache stops one."""

import contextlib
import copy
import logging
import math
import os
import types
import uuid
from pathlib import Path

import jax
from etils import epath  # type: ignore[import-untyped]
from jax._src import compiler, distributed  # No public name lets a host other than 0 write the cache.

from jaxserve.errors import one_line
from pallas_kernels.runtime import user_cache

logger = logging.getLogger(__name__)

MOST_BYTES = 4 << 30


def keep_compiled_programs(host: int = 0) -> None:
    own = user_cache() / "xla"
    folder = jax.config.jax_compilation_cache_dir or str(own)
    is_own = folder == str(own)  # Any other may hold a trainer's programs too.
    if host:
        folder = f"{folder.rstrip('/')}/host-{host}"  # Hosts may share a disk, and JAX's writes are not atomic.
        _write_as_host_0()
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # The small programs add up.
    if problem := _why_unwritable(folder):
        logger.warning("Compiled programs are not kept: %s. JAX_COMPILATION_CACHE_DIR names another folder.", problem)
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)  # What is there is still read.
        if not os.access(folder, os.R_OK | os.X_OK):
            jax.config.update("jax_enable_compilation_cache", False)
    elif "://" in folder:
        logger.info("The compile cache %s is remote, so it keeps programs but not what XLA's autotuner finds.", folder)
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # XLA would fail on any but a local path.
    elif is_own:
        _trim(own)


def _write_as_host_0() -> None:
    """JAX's compiler is shown a lone process."""
    alone = copy.copy(distributed.global_state)
    alone.process_id, alone.client = 0, None
    vars(compiler)["distributed"] = types.SimpleNamespace(global_state=alone)


def _why_unwritable(folder: str) -> str | None:
    try:
        probe = epath.Path(folder, f".{uuid.uuid4()}")  # as JAX opens it
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.write_bytes(b"0")
        probe.unlink()
    except Exception as error:  # Each kind of storage has its own.
        return f"{folder} cannot be written ({type(error).__name__}: {one_line(error)[:200]})"
    return None


def _trim(folder: Path) -> None:
    """Drops the files that were read longest ago. JAX's own limit would scan the folder for each program it adds."""
    total = 0
    with contextlib.suppress(OSError):  # Another start may be trimming too.
        files = {path: path.stat() for path in folder.rglob("*") if path.is_file()}
        for path in sorted(files, key=lambda path: -max(files[path].st_atime, files[path].st_mtime)):
            total += files[path].st_size
            if total > MOST_BYTES:
                path.unlink()
