"""The choices that scripts/serve and scripts/test make while building their environment. Nothing is installed."""

import os
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from scripts.lib import build_venv
from scripts.lib.build_venv import ROOT, State

BASH = shutil.which("bash")


def write_program(path: Path, body: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def home(tmp_path):
    """A home folder whose bin/ is the whole of PATH."""
    home = tmp_path / "my home"
    (home / "bin").mkdir(parents=True)
    (home / "bin" / "dirname").symlink_to(shutil.which("dirname"))
    return home


def add_python(path: Path, version: str) -> None:
    write_program(path, f'echo "{version} $0"')


def find_python(home: Path, **variables: str) -> subprocess.CompletedProcess:
    script = "set -euo pipefail; source scripts/lib/environment.sh; find_python"
    environment = {"HOME": str(home), "PATH": str(home / "bin"), **variables}
    return subprocess.run([BASH, "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("pythons", "expected"),
    [
        ({"bin/python3": "3.13", "bin/python3.12": "3.12"}, "3.13"),
        ({"bin/python3": "3.11", "bin/python3.12": "3.12"}, "3.12"),
        ({"bin/python3": "3.11", ".pyenv/versions/3.12.1/bin/python3": "3.12"}, "3.12"),
        ({"bin/python3": "3.11", ".local/share/uv/python/cpython-3.13.1-linux/bin/python3": "3.13"}, "3.13"),
        ({"bin/python3": "3.10", "bin/python3.11": "3.11"}, "3.11"),
        ({"bin/python3": "3.15", "bin/python3.14": "3.14"}, "3.14"),
        ({"bin/python3": "3.15"}, "3.15"),
    ],
)
def test_finds_the_best_python(home, pythons, expected):
    for path, version in pythons.items():
        add_python(home / path, version)
    assert pythons[str(Path(find_python(home).stdout.strip()).relative_to(home))] == expected


def test_skips_a_shim_that_fails(home):
    write_program(home / "bin/python3.12", "echo 'pyenv: python3.12: command not found' >&2; exit 127")
    add_python(home / "bin/python3.11", "3.11")
    result = find_python(home)
    assert (result.stdout, result.stderr) == (f"{home}/bin/python3.11\n", "")


def test_says_what_to_install_when_no_python_fits(home):
    add_python(home / "bin/python3", "3.9")
    result = find_python(home)
    assert result.returncode == 1
    assert "Install Python 3.12" in result.stderr


def test_a_named_python_wins_and_is_traced_out_of_its_virtual_environment(home):
    add_python(home / "bin/python3", "3.12")
    assert find_python(home, JAXSERVE_PYTHON=sys.executable).stdout.strip() == os.path.realpath(sys._base_executable)


@pytest.mark.parametrize(
    ("driver", "expected"),
    [(None, "compile"), (470, "compile"), (535, "cuda12"), (570, "cuda12"), (580, "cuda13"), (595, "cuda13")],
)
def test_one_cuda_plugin_is_chosen_by_driver(driver, expected):
    assert build_venv.choose_sets(["test", "compile"], [], driver) == {"serve", "test", expected}


def test_installed_sets_stay_until_another_driver_appears():
    assert build_venv.choose_sets([], ["test", "cuda12"], None) == {"serve", "test", "cuda12"}
    assert build_venv.choose_sets([], ["test", "cuda12"], 580) == {"serve", "test", "cuda13"}


@pytest.mark.parametrize(
    ("module", "expected"),
    [("UNIX x86_64 Kernel Module  535.183.01", 535), ("UNIX Open Kernel Module for x86_64  580.65.06", 580)],
)
def test_reads_the_driver_version(tmp_path, module, expected):
    file = tmp_path / "version"
    file.write_text(f"NVRM version: NVIDIA {module}  Sun May 12 19:39:15 UTC 2024\nGCC version:  gcc version 12.2.0\n")
    assert build_venv.nvidia_driver(file) == expected


@pytest.mark.parametrize(("body", "expected"), [("echo 570.86.15; echo 570.86.15", 570), ("echo 570.86; exit 9", None)])
def test_falls_back_to_nvidia_smi(home, monkeypatch, body, expected):
    monkeypatch.setenv("PATH", str(home / "bin"))
    assert build_venv.nvidia_driver(home / "missing") is None
    write_program(home / "bin/nvidia-smi", body)
    assert build_venv.nvidia_driver(home / "missing") == expected


def test_uv_follows_pip_or_is_not_used(monkeypatch):
    monkeypatch.delenv("PIP_INDEX_URL", raising=False)
    assert "UV_DEFAULT_INDEX" not in build_venv.uv_environment("")
    assert build_venv.uv_environment("global.index-url='file:///mirror'\n")["UV_DEFAULT_INDEX"] == "file:///mirror"
    assert build_venv.uv_environment(":env:.no-index='1'\n") is None


def test_rebuilds_only_what_cannot_be_added_to(tmp_path):
    venv.create(tmp_path, symlinks=True)
    wanted = State(str(tmp_path), "project", ("serve",), ("a==1", "b==1"))

    def reason(current):
        return build_venv.reason_to_rebuild(tmp_path, current, wanted)

    assert reason(None) is None
    assert reason(wanted._replace(project="older", pins=("a==1",))) is None
    assert "did not finish" in reason(State())
    assert "moved" in reason(wanted._replace(location="/elsewhere"))
    assert "lock file" in reason(wanted._replace(pins=("a==0",)))
    (tmp_path / "bin/python").unlink()
    assert "Python is gone" in reason(wanted)


def test_never_deletes_a_folder_that_it_did_not_make(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(SystemExit, match="not a working virtual environment"):
        build_venv.update(tmp_path, [])
    assert [entry.name for entry in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("python", "name"),
    [("3.11", name) for name in ("serve", "test", "lint")]
    + [("3.12", name) for name in ("serve", "test", "lint", "compile", "cuda12", "cuda13")],
)
def test_the_lock_satisfies_pyproject(python, name):
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]
    declared = {"serve": project["dependencies"], **project["optional-dependencies"], **settings["dependency-groups"]}
    machine = {"python_version": python, "python_full_version": f"{python}.0", "sys_platform": "linux"}

    def applicable(lines):
        return [each for each in map(Requirement, lines) if not each.marker or each.marker.evaluate(machine)]

    pins = applicable(build_venv.locked_pins({"serve", name}))
    versions = {pin.name: str(pin.specifier).removeprefix("==") for pin in pins}
    for requirement in applicable(declared[name]):
        package = canonicalize_name(requirement.name)
        assert package in versions, "run scripts/lock"
        assert versions[package] in requirement.specifier, "run scripts/lock"
    assert "torch" not in versions


@pytest.mark.parametrize("arguments", [[], ["--port", "8000"], ["missing.yaml"]])
def test_serve_explains_its_usage_before_installing(tmp_path, arguments):
    environment = os.environ | {"JAXSERVE_VENV": str(tmp_path / "venv")}
    command = [ROOT / "scripts/serve", *arguments]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 2
    assert "usage: scripts/serve CONFIG" in result.stderr
    assert not any(tmp_path.iterdir())
