"""Compiles the native kernels into one library for an instruction set. A wheel's build runs this file by itself."""

import concurrent.futures
import contextlib
import fcntl
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PREBUILT = Path(__file__).with_name("prebuilt")  # A wheel has it.
_KEPT_SECONDS = 30 * 24 * 3600
_OWN_NAME = re.compile(r"(\w+-)?[0-9a-f]{20}\.(o|so|\w+\.part)")
_FLAGS = ("-std=c++17", "-O2", "-fPIC", "-pthread", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno")
_SANITIZE = ("-fsanitize=address", "-DSANITIZED", "-g1", "-O1")


class UnavailableError(ImportError):
    """Says why there are no native kernels here."""


class Instructions(NamedTuple):
    name: str
    machines: tuple[str, ...]
    features: tuple[str, ...]  # as /proc/cpuinfo names them
    lanes: int  # of float32
    bf16_dot: bool = False
    amx: bool = False

    @property
    def flags(self) -> list[str]:
        return ["-m" + name.replace("avx512_", "avx512").replace("_", "-") for name in self.features]


_X86, _AVX2 = ("x86_64",), ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
INSTRUCTION_SETS = (  # the best first
    Instructions("amx", _X86, (*_AVX512, "avx512_bf16", "amx_tile", "amx_bf16"), 16, bf16_dot=True, amx=True),
    Instructions("avx512bf16", _X86, (*_AVX512, "avx512_bf16"), 16, bf16_dot=True),
    Instructions("avx512", _X86, _AVX512, 16),
    Instructions("avx2", _X86, _AVX2, 8),
    Instructions("neon", ("aarch64", "arm64"), (), 4),
)


class Build:
    """Each file is named by a digest of all that it is made from, so nothing stale is ever found."""

    def __init__(self, instructions: Instructions, *, sanitize: bool = False, root: Path = ROOT) -> None:
        self._root, self._flags = root, [*_FLAGS, *instructions.flags, *_SANITIZE * sanitize]
        self._objects = {source: f"{self._digest(source)}.o" for source in sorted(root.rglob("*.cc"))}
        self.name = f"{instructions.name}-{_digest(list(self._objects.values()))}.so"

    def into(self, folder: Path, *, afresh: bool = False) -> Path:
        """The library. Of processes that want it at once, one builds and the others wait."""
        library = folder / self.name
        with _locked(folder):
            if library.exists() and not afresh:
                return library
            _trim(folder)
            objects = {source: folder / name for source, name in self._objects.items()}

            def compile_source(source: Path) -> None:
                if afresh or not objects[source].exists():
                    self._make(objects[source], f"-I{self._root}", "-c", source)

            with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as compilers:
                list(compilers.map(compile_source, objects))
            self._make(library, "-shared", *objects.values())
        return library

    def _make(self, target: Path, *arguments: str | Path) -> None:
        unfinished = target.with_suffix(f".{uuid.uuid4().hex}.part")
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        command = [*compiler(), *self._flags, *map(str, arguments), "-o", str(unfinished)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line] or [done.stderr.strip()]
            raise UnavailableError(f"{command[0]} failed: " + "\n".join(errors[:8]))
        with unfinished.open("rb") as written:
            os.fsync(written.fileno())  # Or a power cut could leave a part of it under the finished name.
        unfinished.replace(target)

    def _digest(self, source: Path) -> str:
        files, texts = [source], []
        for file in files:  # It grows by the headers that each includes.
            texts.append(file.read_text(encoding="utf-8"))
            for name in re.findall(r'^#include "(.+)"', texts[-1], re.MULTILINE):
                header = file.parent / name if (file.parent / name).exists() else self._root / name
                files += [header] * (header not in files)
        return _digest([*self._flags, *texts])


def compiler() -> list[str]:
    choices = [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    for command in map(shlex.split, choices):
        if shutil.which(command[0]):
            return command
    raise UnavailableError(f"there is no C++ compiler ({', '.join(choices)})")


def _digest(texts: Sequence[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:20]


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """It only saves work, since each file appears whole. Some network file systems have no locks."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            fcntl.flock(stack.enter_context((folder / "lock").open("a")), fcntl.LOCK_EX)
        yield


def _trim(folder: Path) -> None:
    """The user may have named a folder that holds other libraries too."""
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            if _OWN_NAME.fullmatch(path.name) and path.stat().st_atime < time.time() - _KEPT_SECONDS:
                path.unlink()
