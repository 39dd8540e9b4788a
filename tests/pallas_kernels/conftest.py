import importlib
from pathlib import Path

import pytest

from tests.support.kernel_backends import ON_CPU, TRITON, XLA


def pytest_addoption(parser):
    parser.addoption("--first-cases", action="store_true", help="run only each test's first case on each backend")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--first-cases", False):
        first = {}
        for item in items:
            backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
            first.setdefault((item.function, backend), item)
        items[:] = first.values()


@pytest.fixture(params=[XLA, *ON_CPU, pytest.param(TRITON, marks=pytest.mark.triton)], ids=lambda backend: backend.name)
def backend(request):
    return request.param


@pytest.fixture
def gpu_check_module(monkeypatch):
    """`gpu_check_module(name)` imports a module of `scripts/gpu_check`."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return lambda name: importlib.import_module(f"gpu_check.{name}")
