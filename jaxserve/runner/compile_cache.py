"""Keeps compiled programs between starts. No trouble with that cache stops one."""

import contextlib
import logging
import math
import os
import tempfile
from pathlib import Path

import jax

logger = logging.getLogger(__name__)

MOST_BYTES = 4 << 30


def keep_compiled_programs() -> None:
    own = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxserve", "xla")  # noqa: PTH111
    folder = jax.config.jax_compilation_cache_dir or str(own)
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # The small programs add up.
    if "://" in folder:
        logger.info("The compile cache %s is remote, so it keeps programs but not what XLA's autotuner finds.", folder)
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # XLA would fail on any but a local path.
    elif problem := _why_unwritable(Path(folder)):
        logger.warning("Compiled programs are not kept: %s. JAX_COMPILATION_CACHE_DIR names another folder.", problem)
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)  # What is there is still read.
        if not os.access(folder, os.R_OK | os.X_OK):
            jax.config.update("jax_enable_compilation_cache", False)
    elif folder == str(own):  # Any other may hold a trainer's programs too.
        _trim(own)


def _why_unwritable(folder: Path) -> OSError | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"0")
    except OSError as error:
        return error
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
