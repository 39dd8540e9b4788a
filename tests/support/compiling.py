"""Makes the tests' compilations cheap. `prepare` must run before JAX is imported, and child processes inherit it."""

import contextlib
import os
import sysconfig
from pathlib import Path

CACHE = Path(__file__).resolve().parents[2] / ".cache"


def prepare():
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(CACHE / "xla"))
    # Also for children with a home of their own. Checkouts share it, since its files are named by their content.
    own_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("JAXSERVE_NATIVE_CACHE", str(own_cache / "jaxserve" / "native"))
    # XLA's GPU compiler takes stack traces that nobody sees. With llvm-symbolizer on PATH, each costs half a second.
    os.environ["LLVM_DISABLE_SYMBOLIZATION"] = "1"
    toolkit = Path(sysconfig.get_paths()["purelib"], "nvidia", "cu13")
    if (toolkit / "bin" / "ptxas").exists():
        os.environ.setdefault("CUDA_ROOT", str(_with_caching_ptxas(toolkit)))


def _with_caching_ptxas(toolkit):
    ptxas = toolkit / "bin" / "ptxas"
    root = CACHE / f"cuda-{ptxas.stat().st_ino}-{ptxas.stat().st_mtime_ns}"  # Another ptxas starts afresh.
    (root / "bin").mkdir(parents=True, exist_ok=True)
    for name, target in {
        "bin/ptxas": Path(__file__).with_name("caching_ptxas.sh"),
        "bin/nvlink": toolkit / "bin" / "nvlink",
        "nvvm": toolkit / "nvvm",
        "real-ptxas": ptxas,
    }.items():
        with contextlib.suppress(FileExistsError):
            (root / name).symlink_to(os.path.relpath(target.resolve(), (root / name).parent))
    return root


def set_optimisation(on):
    """Tiny models spend their time compiling, and LLVM's optimiser is half of that."""
    import jax

    jax.config.update("jax_disable_most_optimizations", not on)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(not on)
