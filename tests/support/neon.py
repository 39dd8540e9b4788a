"""Runs each native call in the NEON build, under qemu-user. Needs Debian's qemu-user and g++-aarch64-linux-gnu."""

import subprocess
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from pallas_kernels.runtime import native
from pallas_kernels.runtime.native import build

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")
_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32".split()  # noqa: SIM905
TYPES = {name: number for number, name in enumerate(_NAMES, 1)} | {"bfloat16": 16, "float8_e4m3fn": 20}


def numbers(*values):
    return np.array(values, np.int64).tobytes()


def buffer(array, alias=-1):
    header = numbers(TYPES[array.dtype.name], array.ndim, *array.shape, array.nbytes, alias)
    return header + array.tobytes() * (alias < 0)


def emulated_ffi_call(folder):
    """What takes the place of `jax.ffi.ffi_call`."""
    (neon,), program = (each for each in build.INSTRUCTION_SETS if each.name == "neon"), folder / "neon"
    native.cache_folder().mkdir(parents=True, exist_ok=True)
    with mock.patch.dict("os.environ", CXX=COMPILER):
        library = build.Build(neon).into(native.cache_folder())
    source = Path(__file__).with_suffix(".cc")
    subprocess.run([COMPILER, "-std=c++17", f"-I{build.ROOT}", source, "-o", program], check=True)

    def ffi_call(target, results, input_output_aliases):
        aliases = {result: given for given, result in input_output_aliases.items()}

        def run(attributes, *arrays):
            outputs = [np.full(result.shape, 99, result.dtype) for result in results]
            message = [numbers(len(arrays)), *(buffer(np.asarray(array)) for array in arrays), numbers(len(outputs))]
            message += [*(buffer(out, aliases.get(at, -1)) for at, out in enumerate(outputs)), numbers(len(attributes))]
            for name, value in attributes.items():
                message += numbers(len(name)), name.encode(), numbers(TYPES[value.dtype.name]), value.tobytes().ljust(8)
            command = *EMULATOR, program, library, target.replace("native", "kernel", 1)
            done = subprocess.run(command, input=b"".join(message), capture_output=True)
            assert not done.returncode, done.stderr.decode()
            starts = np.cumsum([0, *(out.nbytes for out in outputs)])
            pairs = zip(outputs, starts, strict=False)
            return [np.frombuffer(done.stdout, out.dtype, out.size, at).reshape(out.shape) for out, at in pairs]

        return lambda *arrays, **attributes: jax.pure_callback(lambda *given: run(attributes, *given), results, *arrays)

    return ffi_call
