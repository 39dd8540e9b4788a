"""Runs each fenced block of the README in order, as a reader would. What differs here is in `COMMANDS` and `swaps`."""

import contextlib
import os
import re
import shlex
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import pytest

from devtools.server import SMOLLM2, wait_until
from jaxserve import StartupError
from jaxserve.weights.hub import find_checkpoint

ROOT = Path(__file__).parents[1]
QUESTION = "What is the capital of France?"
ON_LOOPBACK = "--host 127.0.0.1 --port {port} --enforce-eager --seed 0"
# By how a command starts: the flags that are added to it, and a pattern that its output must hold.
COMMANDS = {
    "scripts/serve": (ON_LOOPBACK, None),
    "jaxserve serve": (ON_LOOPBACK, None),
    "jaxserve chat": ("--seed 0", r"> \S"),
    "jaxserve bench": ("--base-url http://127.0.0.1:{port}", r"Failed requests: +0\n"),
    "scripts/test": ("-n 0 -k test_the_readme_leads_to_every_page", r"\b1 passed"),
    # `scripts/full-check install` also fetches the dependencies.
    "pip install": ("--no-index --no-deps --no-build-isolation --no-compile --target {scratch}", "installed jaxserve"),
}
SERVERS = ("scripts/serve", "jaxserve serve")


def samples(text):
    """Each command's kind and line, and each program as "python" and its source."""
    found = []
    for language, block in re.findall(r"^ *```(.*?)\n(.*?)^ *```$", text, re.MULTILINE | re.DOTALL):
        assert language in ("python", "sh"), f"There is no way to run a block of {language!r}."
        if language == "python":
            found.append(("python", block))
            continue
        for words in filter(None, (shlex.split(line, comments=True) for line in block.replace("\\\n", "").split("\n"))):
            line = shlex.join(words)
            kind = next((start for start in COMMANDS if f"{line} ".startswith(f"{start} ")), None)
            assert kind, f"Add to COMMANDS a way to run `{line}`."
            found.append((kind, line))
    return found


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture
def swaps(seeded, port):
    """Patterns and what replaces them. The hub is off, so a model that is missing here fails its sample."""
    table = {
        r"(localhost|127\.0\.0\.1):8000\b": f"127.0.0.1:{port}",
        r"Qwen/Qwen3\.5-2B\b": str(seeded("qwen3_5")),  # It needs a GPU.
        r"--max-model-len \S+": "--max-model-len 4096",  # A seeded checkpoint has no more.
    }
    try:
        find_checkpoint(SMOLLM2).fetch(["model.safetensors"])
    except StartupError:
        table |= {SMOLLM2: str(seeded("llama")), r"configs/smollm2\.yaml": rf"\g<0> --model {seeded('llama')}"}
    return table


@pytest.fixture
def environment(tmp_path):
    """The scripts take this Python for their finished `.venv`. `scripts/full-check clone` has them build a real one."""
    python = f"exec {shlex.quote(sys.executable)}"
    programs = {
        "python": f'case "$*" in *build_venv.py\\ --check*) exit;; esac\n{python}',
        "jaxserve": f"{python} -m jaxserve",
        "pip": f"CXX=none {python} -m pip",  # Building every instruction set takes minutes, and full-check does.
    }
    (tmp_path / "bin").mkdir()
    for name, start in programs.items():
        (tmp_path / "bin" / name).write_text(f'#!/bin/sh\n{start} "$@"\n')
        (tmp_path / "bin" / name).chmod(0o755)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    path = f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"
    return inherited | {"PATH": path, "JAXSERVE_VENV": str(tmp_path), "HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}


@contextlib.contextmanager
def serving(words, port, log, environment):
    with (
        log.open("w") as output,
        subprocess.Popen(words, cwd=ROOT, env=environment, stdout=output, stderr=output) as server,
    ):
        try:
            wait_until(lambda: server.poll() is not None or f"on http://127.0.0.1:{port}" in log.read_text(), 600)
            assert server.poll() is None, log.read_text()
            assert httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).status_code == 200
            yield
        finally:
            server.terminate()


def test_every_sample_is_of_a_kind_that_can_be_run():
    text = (ROOT / "README.md").read_text()
    assert {kind for kind, _ in samples(text)} == {"python", *COMMANDS}
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.findall(r"\.\[(\w+)\]", text)) <= set(extras)  # pip would only warn.


@pytest.mark.parametrize("block", ["```sh\njaxserve new\n```", "```yaml\na: b\n```", "```\nscripts/test\n```"])
def test_a_sample_of_another_kind_fails(block):
    with pytest.raises(AssertionError, match="way to run"):
        samples(block)


@pytest.mark.slow
@pytest.mark.optimised
def test_every_sample_runs(swaps, port, environment, tmp_path):
    with contextlib.ExitStack() as server:  # Each stays up for the samples that follow it.
        for number, (kind, sample) in enumerate(samples((ROOT / "README.md").read_text())):
            for pattern, replacement in swaps.items():
                sample = re.sub(pattern, replacement, sample)
            if kind == "python":
                words, expected = ["python", "-c", sample], r"\S"
            else:
                added, expected = COMMANDS[kind]
                scratch = tmp_path / str(number)
                words = shlex.split(sample) + [word.format(port=port, scratch=scratch) for word in added.split()]
            if kind in SERVERS:
                server.close()
                server.enter_context(serving(words, port, tmp_path / "server.log", environment))
                continue
            done = subprocess.run(
                words, cwd=ROOT, env=environment, input=QUESTION, capture_output=True, text=True, timeout=600
            )
            assert done.returncode == 0, f"{sample}\n{done.stdout}{done.stderr}"
            assert re.search(expected, done.stdout), f"{sample}\n{done.stdout}"
