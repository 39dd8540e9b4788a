"""A kernel is built once for all the starts that share a compile cache."""

import jax
import pytest

from devtools.no_device import build_kernels
from pallas_kernels.backend import Backend
from pallas_kernels.norm import add_norm

pytestmark = pytest.mark.triton


@pytest.fixture
def build(monkeypatch, tmp_path):
    """`build()` gives the kernel, and whether Triton's compiler ran."""
    from pallas_kernels.runtime import triton_cache

    runs, stock = [], triton_cache.compile_ttir_inplace
    monkeypatch.setattr(triton_cache, "compile_ttir_inplace", lambda *given: runs.append(1) or stock(*given))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("JAXSERVE_TRITON_CACHE")

    def build(capability=90, eps=1e-6, folder=tmp_path):
        def norm(x, weight):
            return add_norm(x, None, weight, eps=eps, dtype="bfloat16", backend=Backend("triton", capability))

        runs.clear()
        monkeypatch.setattr(type(jax.config), "jax_compilation_cache_dir", str(folder))
        (kernel,) = build_kernels(norm, *(jax.ShapeDtypeStruct(shape, "float32") for shape in ((4, 256), (256,))))
        return kernel, bool(runs)

    return build


def test_only_the_same_kernel_for_the_same_card_is_read_back(build, monkeypatch):
    kernel, compiled = build()
    assert (compiled, build()) == (True, (kernel, False))
    for other, compiled in (build(capability=80), build(eps=1e-5)):
        assert (compiled, other.ptx != kernel.ptx) == (True, True)
    monkeypatch.setenv("DISABLE_LLVM_OPT", "1")
    assert build()[1]


def test_a_file_that_was_cut_short_is_built_again(build, tmp_path):
    kernel, _ = build()
    (file,) = (tmp_path / "triton").iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert [build(), build()] == [(kernel, True), (kernel, False)]


def test_a_variable_names_another_folder(build, monkeypatch, tmp_path):
    monkeypatch.setenv("JAXSERVE_TRITON_CACHE", str(tmp_path / "named"))
    assert [build(folder=folder)[1] for folder in (tmp_path, "gs://bucket/cache")] == [True, False]
    assert [path.name for path in tmp_path.iterdir()] == ["named"]


@pytest.mark.parametrize("folder", ["/dev/null/cache", "gs://bucket/cache"])
def test_a_folder_that_is_unwritable_or_remote_keeps_nothing(build, tmp_path, folder):
    assert [build(folder=folder)[1] for _ in range(2)] == [True, True]
    assert not any(tmp_path.iterdir())
