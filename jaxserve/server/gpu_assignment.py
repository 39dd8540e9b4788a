"""Which GPUs each replica gets."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from jaxserve.errors import StartupError


def visible_gpus() -> list[str]:
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return []
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in named.replace(" ", "").split(",") if gpu not in ("", "-1")]
    if shutil.which("nvidia-smi"):  # By UUID, because CUDA and nvidia-smi may number the GPUs differently.
        command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        words = subprocess.run(command, capture_output=True, text=True).stdout.split()
        if found := [word for word in words if word.startswith("GPU-")]:
            return found
    return [str(index) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]


def assign_gpus(gpus: Sequence[str], each: int, count: int) -> list[dict[str, str]]:
    """The variables of each replica."""
    if not gpus:
        return [{}] * count
    if count * each > len(gpus):
        raise StartupError(
            f"{count} replicas x --tensor-parallel-size {each} needs {count * each} GPUs, not {len(gpus)}. "
            "Check CUDA_VISIBLE_DEVICES."
        )
    return [{"CUDA_VISIBLE_DEVICES": ",".join(gpus[start : start + each])} for start in range(0, count * each, each)]
