import collections
import functools
import gc
import importlib.util
import json
import logging
import os
import subprocess
from pathlib import Path

from tests.support import compiling

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads spin, and other tests need the cores.
os.environ["JAXSERVE_LINK_SECRET"] = os.urandom(16).hex()  # Or hosts would make a file in the home folder.
compiling.prepare()

import pytest
from hypothesis import settings

from devtools.seeded import make_checkpoint
from devtools.server import SMALL, SMOLLM2
from jaxserve import LLM, StartupError
from jaxserve.weights.hub import find_checkpoint

RUN_MANY_STEPS = {"llm", "server", "smollm2"}  # fixtures, whose programs are worth optimising

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # Tracing would set off many collections.


def skip_unless_required(variable, reason):
    if os.environ.get(variable):
        pytest.fail(f"{reason}, and {variable} is set")
    pytest.skip(reason)


@pytest.fixture(autouse=True)
def _frozen_heap():
    """Each engine's start collects garbage, and so does tracing. Neither need visit what earlier tests left."""
    gc.collect()
    gc.freeze()


def pytest_terminal_summary(terminalreporter, config):
    """A worker takes whole files, so `--durations` lists those too."""
    if most := config.getoption("durations"):
        seconds = collections.Counter()
        for report in (each for group in terminalreporter.stats.values() for each in group):
            if isinstance(report, pytest.TestReport):
                seconds[report.fspath] += report.duration
        terminalreporter.section(f"slowest files, of {seconds.total():.0f} s in all")
        for file, spent in seconds.most_common(most):
            terminalreporter.line(f"{spent:6.0f} s  {file}")


@pytest.hookimpl(tryfirst=True)  # before fixtures start engines
def pytest_runtest_setup(item):
    marks = {mark.name for mark in item.iter_markers()}
    compiling.set_optimisation(bool(marks & {"optimised", "heavy"} or RUN_MANY_STEPS.intersection(item.fixturenames)))
    if item.get_closest_marker("triton") and not importlib.util.find_spec("jax_triton"):
        skip_unless_required("JAXSERVE_REQUIRE_KERNELS", "Triton is not installed")


@pytest.fixture(scope="session")
def shared_models():
    folder = Path(__file__).resolve().parents[2] / "shared" / "models"
    if not folder.is_dir():
        skip_unless_required("JAXSERVE_REQUIRE_SHARED", "there is no ../shared")
    return folder


@pytest.fixture(scope="session")
def smollm2():
    try:
        find_checkpoint(SMOLLM2).fetch(["model.safetensors"])
    except StartupError as error:
        skip_unless_required("CI", str(error))
    return SMOLLM2


@pytest.fixture(scope="session")
def seeded(tmp_path_factory):
    """`seeded(name)` is the folder of that seeded checkpoint. Tests share it, so they must not change it."""
    return functools.cache(lambda name: make_checkpoint(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def pem(tmp_path_factory):
    """One self-signed certificate, for the server, the client and the authority."""
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test -days 2"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=folder, check=True)
    return str(folder / "cert"), str(folder / "key")


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("jaxserve"), "propagate", True)
    return caplog


@pytest.fixture
def edited(tmp_path):
    """`edited(name, config={...})` is a checkpoint of the test's own, with those keys set in `config.json`."""

    def make(name="llama", **files):
        folder = make_checkpoint(name, tmp_path / name)
        for stem, changes in files.items():
            path = folder / f"{stem}.json"
            path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return folder

    return make


@pytest.fixture(scope="session")
def llm(seeded):
    return LLM(seeded("llama"), **SMALL)
