"""Loads the C++ kernels for this CPU, and calls them from a traced program through XLA's FFI."""

import atexit
import contextlib
import ctypes
import functools
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pallas_kernels.runtime import user_cache
from pallas_kernels.runtime.native.build import PREBUILT, Build, Instructions, UnavailableError
from pallas_kernels.runtime.native.machine import instruction_sets, thread_count

# What little XLA does between the kernels stays on the caller's thread, since theirs are awake on the other cores.
COMPILER_OPTIONS = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


def call(
    kernel: str,
    results: Sequence[Any],  # each with a shape and a dtype
    *arrays: jax.Array | np.ndarray | None,
    in_place: Mapping[int, int] | None = None,  # from an array's place to that of the result which takes its buffer
    **attributes: float,
) -> list[jax.Array]:
    """Runs `KERNEL(kernel)`. An attribute that is a float is read by `call.real`, and any other by `call.integer`."""
    given = [place for place, array in enumerate(arrays) if array is not None]
    attributes["absent"] = sum(1 << place for place, array in enumerate(arrays) if array is None)
    function = jax.ffi.ffi_call(
        _registered(kernel),
        [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results],
        input_output_aliases={given.index(place): result for place, result in (in_place or {}).items()},
    )
    typed = {
        name: np.float32(value) if isinstance(value, float | np.floating) else np.int64(value)
        for name, value in attributes.items()
    }
    return list(function(*(array for array in arrays if array is not None), **typed))


def library() -> ctypes.CDLL:
    """Built on first use, unless it came with a wheel. Raises UnavailableError."""
    return _loaded()[0]


def is_built() -> bool:
    """Whether `library` would need no compiler."""
    return any(_found(_build(each)) for each in instruction_sets())


def instructions() -> Instructions:
    return _loaded()[1]


def threads() -> int:
    return _loaded()[2]


def cache_folder() -> Path:
    return Path(os.environ.get("JAXSERVE_NATIVE_CACHE") or user_cache() / "native")


@functools.cache
def _registered(kernel: str) -> str:
    name = f"native_{kernel}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library()[f"kernel_{kernel}"]), platform="cpu")
    return name


@functools.cache
def _loaded() -> tuple[ctypes.CDLL, Instructions, int]:
    problems, count = [], thread_count()
    for each in instruction_sets():  # An old compiler lacks the newest.
        try:
            loaded = _open(_build(each))
        except UnavailableError as error:
            problems.append(str(error))
        except OSError as error:  # The folder is at fault, so another build would fare no better.
            raise UnavailableError(f"{error} (JAXSERVE_NATIVE_CACHE names another folder)") from None
        else:
            loaded.start_threads(count)
            return loaded, each, count
    raise UnavailableError(problems[-1])


@functools.cache
def _build(instructions: Instructions) -> Build:
    return Build(instructions, sanitize=bool(os.environ.get("JAXSERVE_SANITIZE")))


def _found(build: Build) -> list[Path]:
    return [path for path in (PREBUILT / build.name, cache_folder() / build.name) if os.access(path, os.R_OK)]


def _open(build: Build) -> ctypes.CDLL:
    for path in (found := _found(build)):
        with contextlib.suppress(OSError):  # A wheel, or a shared home, may hold one for a newer C library.
            return ctypes.CDLL(str(path))
    return ctypes.CDLL(str(build.into(_writable_folder(), afresh=bool(found))))


def _writable_folder() -> Path:
    folder = cache_folder()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK | os.X_OK):
        folder = Path(tempfile.mkdtemp(prefix="jaxserve-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
