"""A GPU that JAX cannot use. The device file and the driver's version are made up; JAX really has only the CPU."""

import os
import re
import subprocess
import sys

import pytest

from jaxserve import LLM, StartupError
from jaxserve.startup import device, nvidia
from pallas_kernels.backend import Backend

WITH_A_GPU = """
import pathlib, sys
from jaxserve.commands import cli
from jaxserve.startup import nvidia
nvidia._DEVICE_FILES = pathlib.Path(sys.argv[1])
sys.exit(cli.main(["chat", sys.argv[2], "--enforce-eager"]))
"""


def run_chat(devices, model, **env):
    inherited = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    command = [sys.executable, "-c", WITH_A_GPU, devices, model]
    env = inherited | {"CUDA_VISIBLE_DEVICES": ""} | env  # in case this machine has a real one
    return subprocess.run(command, env=env, input="", capture_output=True, text=True, check=False)


def test_an_unusable_gpu_stops_start_up_unless_the_cpu_is_asked_for(seeded, tmp_path):
    without = run_chat(tmp_path, seeded("llama"))
    assert (without.returncode, "Traceback" in without.stderr) == (0, False)

    (tmp_path / "nvidia0").touch()
    stopped = run_chat(tmp_path, seeded("llama"))
    assert (stopped.returncode, "Traceback" in stopped.stderr) == (1, False)
    assert "NVIDIA GPU that JAX cannot use" in stopped.stderr.splitlines()[-1]
    assert "JAX_PLATFORMS=cpu" in stopped.stderr.splitlines()[-1]

    assert run_chat(tmp_path, seeded("llama"), JAX_PLATFORMS="cpu").returncode == 0


@pytest.mark.parametrize(
    ("python", "driver", "installed", "env", "remedy"),
    [
        ((3, 12), "470.82.01", [], {}, "driver, 470, is too old"),
        ((3, 11), "580.65.06", [], {}, "needs Python 3.12"),
        ((3, 12), "535.104.05", [], {}, 'pip install ".[cuda12]"'),
        ((3, 12), "580.65.06", ["jax-cuda13-plugin"], {}, 'pip install ".[cuda13]"'),
        ((3, 12), "570.86.15", ["jax-cuda13-plugin", "nvidia-cublas"], {}, "too old for CUDA 13"),
        ((3, 12), "580.65.06", ["jax-cuda13-plugin", "nvidia-cublas"], {"LD_LIBRARY_PATH": "/x"}, "unset LD_LIBRARY"),
        ((3, 12), "580.65.06", [], {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_the_message_has_the_line_that_fixes_it(monkeypatch, tmp_path, python, driver, installed, env, remedy):
    (tmp_path / "version").write_text(f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Sat Aug 19")
    monkeypatch.setattr(nvidia, "_DRIVER_VERSION_FILE", tmp_path / "version")
    monkeypatch.setattr(nvidia, "_installed", lambda *names: any(name in installed for name in names))
    monkeypatch.setattr(os, "environ", env)
    monkeypatch.setattr(sys, "version_info", python)
    assert remedy in nvidia.gpu_remedy()


@pytest.mark.parametrize("kernels", ["triton", "mosaic"])
def test_gpu_kernels_are_refused_on_the_cpu(seeded, kernels):
    with pytest.raises(StartupError, match=f"--kernels {kernels} needs an NVIDIA GPU"):
        LLM(seeded("llama"), kernels=kernels)


def test_mosaic_is_for_hopper_and_only_when_named():
    assert device.choose_backend("auto", "H100", 90) == Backend("triton", 90)
    assert device.choose_backend("mosaic", "H100", 90) == Backend("mosaic", 90)
    with pytest.raises(StartupError, match=r"needs a Hopper GPU .* not a B200"):
        device.choose_backend("mosaic", "B200", 100)
    with pytest.raises(StartupError, match="runs on the CPU"):
        device.choose_backend("interpret-mosaic", "H100", 90)


@pytest.mark.slow
@pytest.mark.triton
def test_the_log_names_the_kernel_that_really_serves_and_says_why(seeded, log):
    with log.at_level("INFO", "jaxserve"):
        LLM(seeded("llama"), kernels="interpret-mosaic", max_model_len=64)
    assert "attention=triton kv_write=triton linear=triton norm=triton draw=triton (interpreted)" in log.text
    assert re.search(r"Triton serves attention \(.*head_size=\d+.*\) in Mosaic's place: \w", log.text)
