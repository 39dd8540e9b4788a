"""Bring a virtual environment in line with requirements.lock: `build_venv.py [--check] VENV [SET...]`.

Run by environment.sh before anything is installed, so it uses only the standard library.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
STATE_FILE = "jaxserve-state.json"
CUDA_SETS = {"cuda12", "cuda13"}
OLD_PYTHON_NOTE = (
    "this environment has Python 3.11, so it holds JAX 0.10.2 and runs on CPU only: GPUs, `--kernels interpret` and "
    "the kernel tests need Python 3.12. To get them, install Python 3.12 and delete {venv}."
)


class State(NamedTuple):
    """What an environment holds. The default marks one whose install began and did not finish."""

    location: str = ""  # scripts in an environment hold its absolute path, so a moved one is broken
    project: str = ""
    sets: tuple[str, ...] = ()
    pins: tuple[str, ...] = ()


def say(message: str) -> None:
    print(f"jaxserve: {message}", file=sys.stderr, flush=True)


def output_of(*command: str | Path) -> str:
    """What a command prints, or nothing if it is missing, fails or hangs."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def nvidia_driver(version_file: Path = Path("/proc/driver/nvidia/version")) -> int | None:
    """The driver's major version. nvidia-smi can take seconds, so it is asked only where the file is missing (WSL)."""
    try:
        text = version_file.read_text().partition("\n")[0]
    except OSError:
        text = output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    match = re.search(r"\b(\d{3,})\.\d+", text)
    return int(match[1]) if match else None


def choose_sets(requested: Iterable[str], installed: Iterable[str], driver: int | None) -> set[str]:
    """Sets stay once installed, so that scripts/serve and scripts/test do not undo each other's work."""
    sets = {"serve", *requested, *installed}
    if driver is not None and driver >= 525:
        sets = sets - CUDA_SETS | {"cuda13" if driver >= 580 else "cuda12"}
    if sets & CUDA_SETS:
        sets.discard("compile")  # either CUDA set can compile, and two CUDA plugins clash
    return sets


def locked_pins(sets: set[str]) -> tuple[str, ...]:
    lines = (line.partition("  # ") for line in (ROOT / "requirements.lock").read_text().splitlines())
    return tuple(pin for pin, _, needed_by in lines if sets.intersection(needed_by.split()))


def read_state(venv: Path) -> State | None:
    try:
        fields = json.loads((venv / STATE_FILE).read_text())
        return State(fields["location"], fields["project"], tuple(fields["sets"]), tuple(fields["pins"]))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError):
        return State()


def write_state(venv: Path, state: State) -> None:
    (venv / STATE_FILE).write_text(json.dumps(state._asdict(), indent=1))


def wanted_state(venv: Path, requested: list[str], current: State | None) -> State:
    sets = choose_sets(requested, current.sets if current else (), nvidia_driver())
    metadata = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "jaxserve/version.py"))
    project = hashlib.sha256(bytes(ROOT) + metadata).hexdigest()
    return State(str(venv), project, tuple(sorted(sets)), locked_pins(sets))


def python_version(venv: Path) -> str:
    return output_of(venv / "bin" / "python", "-I", "-c", "import sys; print('%d.%d' % sys.version_info[:2])").strip()


def reason_to_rebuild(venv: Path, current: State | None, wanted: State) -> str | None:
    if current is None:
        # Made by other means, such as `uv sync`: add to it, and delete nothing that is not ours.
        if not (venv / "pyvenv.cfg").exists() or not python_version(venv):
            sys.exit(f"jaxserve: {venv} is not a working virtual environment. Move or delete it, then try again.")
        return None
    if current == State():
        return "its last install did not finish"
    if current.location != wanted.location:
        return "it was moved"
    if not python_version(venv):
        return "its Python is gone"
    if not set(current.pins) <= set(wanted.pins):
        return "the lock file or the NVIDIA driver changed"
    return None


def create(venv: Path) -> None:
    venv.mkdir(exist_ok=True)
    # The state file is written first and never deleted, so an interruption at any point is recognised.
    write_state(venv, State())
    for entry in venv.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        elif entry.name != STATE_FILE:
            entry.unlink()
    subprocess.run([sys.executable, "-I", "-m", "venv", venv], check=True)


def uv_environment(pip_config: str) -> dict[str, str] | None:
    """Variables that send uv where `pip config list` says that pip goes, or None if uv cannot follow."""
    settings = dict(re.findall(r"^(?:global|install|:env:)\.([\w-]+)='(.*)'$", pip_config, re.MULTILINE))
    if "no-index" in settings or "proxy" in settings:
        return None
    environment = {"UV_NO_CONFIG": "1", "UV_SYSTEM_CERTS": "1"}
    if index := os.environ.get("PIP_INDEX_URL") or settings.get("index-url"):
        environment["UV_DEFAULT_INDEX"] = index
    return environment


def install(venv: Path, pins: list[str]) -> None:
    """Install `pins`, then the project. pip fetches uv, which is several times quicker, and takes over if uv fails."""
    python = venv / "bin" / "python"
    pip = [python, "-I", "-m", "pip", "--disable-pip-version-check"]
    pip_install = [*pip, "install", "--quiet", "--no-compile"]
    requirements = venv / "jaxserve-requirements.txt"
    requirements.write_text("\n".join(pins))
    # The lock lists every dependency, so nothing is resolved. Relative paths, since installers split some at spaces.
    steps = [
        (venv, ["--no-deps", "--requirement", requirements.name]),
        (ROOT, ["--no-deps", "--no-build-isolation", "--editable", "."]),
    ]
    if not (venv / "bin" / "pip3").exists():
        subprocess.run([python, "-I", "-m", "ensurepip"], check=True, stdout=subprocess.DEVNULL)
    if variables := uv_environment(output_of(*pip, "config", "list")):
        uv_install = [venv / "bin" / "uv", "pip", "install", "--quiet", "--python", python]
        try:
            subprocess.run([*pip_install, *locked_pins({"installer"})], check=True, capture_output=True)
            for directory, arguments in steps:
                subprocess.run([*uv_install, *arguments], check=True, cwd=directory, env=os.environ | variables)
            return
        except (OSError, subprocess.CalledProcessError):
            say("uv could not be used; installing with pip")
    for directory, arguments in steps:
        subprocess.run([*pip_install, *arguments], check=True, cwd=directory)


def update(venv: Path, requested: list[str]) -> None:
    current = read_state(venv)
    wanted = wanted_state(venv, requested, current)
    if current is None and (not venv.exists() or (venv.is_dir() and not any(venv.iterdir()))):
        say(f"creating {venv} with {sys.executable}")
        create(venv)
    elif reason := reason_to_rebuild(venv, current, wanted):
        say(f"rebuilding {venv} with {sys.executable}, because {reason}")
        create(venv)
        current = None
    elif current == wanted:
        return  # another process did the work while this one waited
    elif current:
        write_state(venv, State())

    old_python = python_version(venv) == "3.11"
    if old_python:
        say(OLD_PYTHON_NOTE.format(venv=venv))
    elif (driver := nvidia_driver()) and not CUDA_SETS.intersection(wanted.sets):
        say(f"NVIDIA driver {driver} is too old for JAX, which needs 525 or later; installing for CPU")
    large = " (CUDA is several gigabytes)" if CUDA_SETS.intersection(wanted.sets) and not old_python else ""
    say(f"installing from requirements.lock: {', '.join(wanted.sets)}{large}")
    install(venv, [pin for pin in wanted.pins if not current or pin not in current.pins])
    write_state(venv, wanted)


def main(arguments: list[str]) -> None:
    check = arguments[0] == "--check"
    directory, *requested = arguments[check:]
    venv = Path(directory).resolve()
    if check:
        current = read_state(venv)
        sys.exit(current != wanted_state(venv, requested, current))
    venv.parent.mkdir(parents=True, exist_ok=True)
    # The kernel drops this lock when its holder dies, so it never goes stale.
    with venv.with_name(f"{venv.name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"waiting for another install into {venv}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        update(venv, requested)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except subprocess.CalledProcessError:
        sys.exit("jaxserve: the install failed, for the reason above. Run the same command to try again.")
    except OSError as error:
        sys.exit(f"jaxserve: cannot build the environment: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
