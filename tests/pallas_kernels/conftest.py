import importlib
from pathlib import Path

import pytest

from pallas_kernels.runtime import native
from tests.support import neon
from tests.support.emulated_amx import EMULATED_AMX
from tests.support.kernel_backends import ON_CPU, TRITON, XLA


def pytest_addoption(parser):
    parser.addoption("--first-cases", action="store_true", help="run only each test's first case on each backend")
    parser.addoption("--neon", action="store_true", help="run the native kernels' NEON build, under qemu-user")
    parser.addoption("--amx", action="store_true", help="run the native kernels' AMX build, with emulated instructions")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--first-cases", False):
        first = {}
        for item in items:
            backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
            first.setdefault((item.function, backend), item)
        items[:] = first.values()


@pytest.fixture(scope="session", autouse=True)
def emulation_if_asked_for(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("--neon", False):
            patch.setattr("jax.ffi.ffi_call", neon.emulated_ffi_call(tmp_path_factory.mktemp("neon")))
        if request.config.getoption("--amx", False):
            patch.setattr(native, "instruction_sets", lambda: [EMULATED_AMX])
            assert native.instructions() is EMULATED_AMX, "another build was loaded first"
        yield


@pytest.fixture(params=[XLA, *ON_CPU, pytest.param(TRITON, marks=pytest.mark.triton)], ids=lambda backend: backend.name)
def backend(request):
    return request.param


@pytest.fixture
def gpu_check_module(monkeypatch):
    """`gpu_check_module(name)` imports a module of `scripts/gpu_check`."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return lambda name: importlib.import_module(f"gpu_check.{name}")
