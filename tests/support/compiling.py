"""Makes the tests' compilations cheap. `prepare` must run before JAX is imported, and child processes inherit it."""

import contextlib
import functools
import os
import sysconfig
from pathlib import Path

CACHE = Path(__file__).resolve().parents[2] / ".cache"
_PLAIN_EMITTERS = "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"


def prepare():
    # Whatever folders the user has named stay untouched.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(CACHE / "xla")
    os.environ["JAXSERVE_TRITON_CACHE"] = str(CACHE / "ptx")  # Rehearsals and tests with no compile cache share it too.
    os.environ["JAXSERVE_NATIVE_CACHE"] = str(CACHE / "native")
    # Compiling a program's parts side by side costs a tenth more, and the other cores have tests of their own.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
    # XLA's GPU compiler takes stack traces that nobody sees. With llvm-symbolizer on PATH, each costs half a second.
    os.environ["LLVM_DISABLE_SYMBOLIZATION"] = "1"
    toolkit = Path(sysconfig.get_paths()["purelib"], "nvidia", "cu13")
    if (toolkit / "bin" / "ptxas").exists():
        root = os.environ.setdefault("CUDA_ROOT", str(_with_caching_ptxas(toolkit)))
        os.environ["PATH"] = f"{root}/bin{os.pathsep}{os.environ['PATH']}"  # where a first launch of Triton's PTX looks


def without_caches(env):
    """As on a user's machine, where JAX has to find ptxas among the packages."""
    path = os.pathsep.join(folder for folder in env["PATH"].split(os.pathsep) if not Path(folder, "ptxas").exists())
    return {name: env[name] for name in env.keys() - {"CUDA_ROOT", "JAXSERVE_TRITON_CACHE"}} | {"PATH": path}


def _with_caching_ptxas(toolkit):
    ptxas = toolkit / "bin" / "ptxas"
    root = CACHE / f"cuda-{ptxas.stat().st_ino}-{ptxas.stat().st_mtime_ns}"  # Another ptxas starts afresh.
    for folder in ("bin", "cubins"):
        (root / folder).mkdir(parents=True, exist_ok=True)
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
    """Tiny models spend their time compiling: half in LLVM's optimiser, and half the rest in XLA's MLIR emitters."""
    import jax

    _follow_xla_flags()
    jax.config.update("jax_disable_most_optimizations", not on)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(not on)
    others = [flag for flag in os.environ.get("XLA_FLAGS", "").split() if flag != _PLAIN_EMITTERS]
    os.environ["XLA_FLAGS"] = " ".join(others if on else [*others, _PLAIN_EMITTERS])


@functools.cache
def _follow_xla_flags():
    """XLA reads XLA_FLAGS once, and Python has no setter for this flag. So it is merged into the options' protobuf."""
    from jax._src import compiler

    def field(tag, *parts):
        return tag + bytes([sum(map(len, parts))]) + b"".join(parts)

    # executable_build_options.debug_options.xla_backend_extra_options, and one key of that map with no value
    entry = field(b"\x0a", _PLAIN_EMITTERS.partition("=")[2].encode()), field(b"\x12")
    addition, stock = field(b"\x1a", field(b"\x1a", field(b"\xa2\x1f", *entry))), compiler.get_compile_options

    def get_compile_options(*arguments, **keywords):
        options = stock(*arguments, **keywords)
        if _PLAIN_EMITTERS not in os.environ.get("XLA_FLAGS", ""):
            return options
        return options.ParseFromString(options.SerializeAsString() + addition)

    stock(1, 1)  # That is XLA's one reading, which must not find the flag.
    compiler.get_compile_options = get_compile_options
