"""What the native kernels stand on: their build, the machine's limits, the threads and the FFI."""

import concurrent.futures
import errno
import functools
import os
import subprocess
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

from pallas_kernels.paged_attention import paged_attention
from pallas_kernels.runtime import native
from pallas_kernels.runtime.native import build, machine
from tests.support.kernel_backends import NATIVE, ON_GPU
from tests.support.kernel_cases import attention_inputs, write_inputs
from tests.support.kernel_step import write_unchanged

pytestmark = pytest.mark.skipif(ON_GPU, reason="the native kernels are for the CPU")

SAME_FIELDS = {
    ("Version", "Api_Version"): "major_version minor_version",
    ("Metadata", "Metadata"): "version=api_version traits",
    ("MetadataQuery", "Metadata_Extension"): "base.type=extension_base.type metadata",
    ("NewError", "Error_Create_Args"): "message code=errc",
    ("Api", "Api"): "error=XLA_FFI_Error_Create",
    ("Buffer", "Buffer"): "type=dtype data rank dims",
    ("Buffers", "Args"): "size buffers=args",
    ("Buffers", "Rets"): "size buffers=rets",
    ("Name", "ByteSpan"): "text=ptr size=len",
    ("Scalar", "Scalar"): "type=dtype value",
    ("Attributes", "Attrs"): "size kinds=types names values=attrs",
    ("Frame", "CallFrame"): "extensions=extension_start api inputs=args outputs=rets attributes=attrs",
}
SAME_NUMBERS = {
    "ffi::METADATA": "Extension_Metadata",
    "ffi::SCALAR": "AttrType_SCALAR",
    **{f"ffi::{name}": f"Error_Code_{name}" for name in ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED")},
    **{f"Type::{name.lower()}": f"DataType_{name}" for name in ("U8", "U16", "U32", "F16", "F32", "BF16")},
    **{f"Type::i{bits}": f"DataType_S{bits}" for bits in (8, 16, 32, 64)},
    "Type::boolean": "DataType_PRED",
    "Type::fp8": "DataType_F8E4M3FN",
}


def test_the_ffi_is_declared_as_jaxlib_declares_it():
    lines = ['#include "runtime/native/ffi.h"', '#include "xla/ffi/api/c_api.h"']
    for (ours, theirs), fields in SAME_FIELDS.items():
        for names in (field.split("=") for field in fields.split()):
            offsets = f"offsetof(native::ffi::{ours}, {names[0]}) == offsetof(XLA_FFI_{theirs}, {names[-1]})"
            lines.append(f"static_assert({offsets});")
    lines += [f"static_assert(int(native::{ours}) == XLA_FFI_{theirs});" for ours, theirs in SAME_NUMBERS.items()]
    flags = "-std=c++17", "-fsyntax-only", f"-I{build.ROOT}", f"-I{jax.ffi.include_dir()}", "-xc++", "-"
    subprocess.run([*build.compiler(), *flags], input="\n".join(lines), text=True, check=True)


def test_threads_serve_several_callers_sleep_when_idle_and_outlive_a_fork(tmp_path):
    sources = Path(__file__).parents[1] / "support/thread_pool.cc", build.ROOT / "runtime/native/threads.cc"
    command = *build.compiler(), "-std=c++17", "-pthread", f"-I{build.ROOT}", *sources, "-o", tmp_path / "program"
    subprocess.run(command, check=True)
    said = subprocess.check_output(tmp_path / "program", text=True, timeout=120)
    assert said.split() == ["shared", "rethrows", "sleeps", "wakes", "forks"]


def test_builders_share_their_work_and_an_edit_recompiles_only_what_it_touches(tmp_path, monkeypatch):
    for name, text in {
        "a.cc": '#include "a.h"\n',
        "a.h": "int a;",
        "b.cc": "int b;",
        "cc": f'echo "$*" >>"$0.log"; exec {" ".join(build.compiler())} "$@"',
    }.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("CXX", f"sh {tmp_path / 'cc'}")

    def library(_=None):
        return build.Build(machine.instruction_sets()[-1], root=tmp_path).into(tmp_path)

    def compiled():
        return sorted(Path(word).name for word in (tmp_path / "cc.log").read_text().split() if word.endswith(".cc"))

    with concurrent.futures.ThreadPoolExecutor(3) as builders:
        (first,) = set(builders.map(library, range(3)))
    assert compiled() == ["a.cc", "b.cc"]
    (tmp_path / "a.h").write_text("int c;")
    assert library() != first
    assert compiled() == ["a.cc", "a.cc", "b.cc"]
    (tmp_path / "b.cc").write_text("int b")
    with pytest.raises(native.UnavailableError, match=r"b\.cc.*error"):
        library()


@pytest.fixture
def small_build(tmp_path, monkeypatch):
    """Of one function, with `tmp_path` as the cache."""
    (tmp_path / "a.cc").write_text('extern "C" __attribute__((visibility("default"))) int seven() { return 7; }')
    monkeypatch.setenv("JAXSERVE_NATIVE_CACHE", str(tmp_path))
    return build.Build(machine.instruction_sets()[-1], root=tmp_path)


def test_a_build_needs_no_locks_and_drops_only_old_files_of_its_own(small_build, tmp_path, monkeypatch):
    monkeypatch.setattr(build.fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOLCK, "No locks available")))
    own = [tmp_path / name.format("0a" * 10) for name in ("avx2-{}.so", "{}.o", "{}.1f.part")]
    others = [tmp_path / name for name in ("libother.so", "main.o", "film.part")]
    for path in own + others:
        path.touch()
        os.utime(path, (0, 0))
    assert native._open(small_build).seven() == 7
    assert [path for path in own + others if path.exists()] == others


def test_a_library_that_does_not_load_here_is_built_again(small_build, tmp_path, monkeypatch):
    monkeypatch.setattr(native, "PREBUILT", wheel := tmp_path / "prebuilt")
    wheel.mkdir()
    for path in (small_build.into(tmp_path), *tmp_path.glob("*.o"), wheel / small_build.name):
        path.write_bytes(b"")
    assert native._open(small_build).seven() == 7
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert native._open(small_build).seven() == 7


@pytest.fixture
def described(tmp_path, monkeypatch):
    """`described(files)` makes those the machine's description, with 16 CPUs."""
    for name in ("_PROC", "_CGROUP", "_CPUS"):
        monkeypatch.setattr(machine, name, tmp_path)
    for name in ("JAXSERVE_CPU_THREADS", "JAXSERVE_INSTRUCTIONS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(machine.platform, "machine", lambda: "x86_64")

    def describe(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return describe


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({"self/cgroup": "0::/", "cpu.max": "max 100000"}, 16),
        ({f"cpu{cpu}/topology/thread_siblings_list": str(cpu % 8) for cpu in range(16)}, 8),
        ({"self/cgroup": "0::/pod/own", "pod/cpu.max": "350000 100000", "pod/own/cpu.max": "600000 100000"}, 3),
        ({"self/cgroup": "0::/", "cpu.max": "50000 100000"}, 1),
        ({"self/cgroup": "3:cpu,acct:/host", "cpu,acct/cpu.cfs_quota_us": "40", "cpu,acct/cpu.cfs_period_us": "10"}, 4),
        ({"self/cgroup": "3:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10"}, 16),
    ],
)
def test_there_is_a_thread_for_each_core_within_a_containers_limit(described, files, count, monkeypatch):
    described(files)
    assert machine.thread_count() == count
    monkeypatch.setenv("JAXSERVE_CPU_THREADS", "5")
    assert machine.thread_count() == 5


def test_only_instructions_that_the_cpu_has_are_chosen(described, monkeypatch):
    described({"cpuinfo": "flags\t: sse2 avx2 fma f16c avx512f avx512bw avx512dq avx512vl"})
    assert [each.name for each in machine.instruction_sets()] == ["avx512", "avx2"]
    monkeypatch.setenv("JAXSERVE_INSTRUCTIONS", "amx")
    with pytest.raises(ValueError, match="runs only avx512, avx2"):
        machine.instruction_sets()
    described({"cpuinfo": "flags\t: sse2 avx"})
    with pytest.raises(native.UnavailableError, match="neither AVX2 nor NEON"):
        machine.instruction_sets()


def test_indices_outside_an_array_are_refused_and_not_followed():
    inputs = attention_inputs([(2, 40)])
    attend = jax.jit(functools.partial(paged_attention, scale=1.0, window=None, backend=NATIVE))
    for change, message in [
        ({"page_table": inputs.page_table + len(inputs.pool)}, "page lies outside"),
        ({"batch": inputs.batch._replace(table_rows=inputs.batch.table_rows + 99)}, "row lies outside"),
        ({"batch": inputs.batch._replace(query_starts=inputs.batch.query_starts + 99)}, "query starts"),
    ]:
        with pytest.raises(Exception, match=message):
            jax.block_until_ready(attend(*inputs._replace(**change)))
    pool, keys, values, slots = write_inputs(tokens=4, kv_heads=2, dim=16)
    with pytest.raises(Exception, match="slot lies outside"):
        jax.block_until_ready(write_unchanged(pool, keys, keys, values, slots + pool.size, backend=NATIVE))
    x, how = np.zeros((2, 8), np.float32), {"terms": 0, "start": 0, "eps": 1.0, "offset": 0.0}
    with pytest.raises(Exception, match="add_norm: the arrays' shapes do not fit"):
        jax.block_until_ready(native.call("add_norm", [x], x, None, x[0, :4], None, None, **how))
