"""Check and time the kernels and seeded models on this machine's GPU, in under ten minutes and with no network."""

import argparse
import dataclasses
import math
import os
import sys
import tempfile
from pathlib import Path

from gpu_check import ROOT, wheels
from gpu_check.runner import run_steps
from gpu_check.steps import list_steps

TOTAL_SECONDS = 580
REHEARSAL_PATIENCE = 3  # A rehearsal's limits are this much longer, so that a busy CI machine does not fail it.


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run the same steps on CPU, interpreted and small")
    parser.add_argument("--tune", action="store_true", help="instead, search for tile sizes and report the new tables")
    parser.add_argument(
        "--seconds", type=float, help=f"for the whole run; default: {TOTAL_SECONDS}, or any with --tune"
    )
    parser.add_argument("--only", metavar="TEXT", default="", help="run only the steps whose names contain TEXT")
    parser.add_argument(
        "--report", type=Path, default=ROOT / "build/gpu-check.txt", help="default: build/gpu-check.txt"
    )
    parser.add_argument(
        "--wheels", type=Path, default=ROOT / "build/wheels", help="wheels for missing packages; default: build/wheels"
    )
    parser.add_argument("--download-wheels", action="store_true", help="fill that folder, to carry it along, and stop")
    options = parser.parse_args()
    if options.download_wheels:
        return wheels.download(options.wheels)

    steps = list_steps(options.rehearse, options.tune)
    chosen = [step for step in steps if step.required or options.only in step.name]
    if not any(options.only in step.name for step in steps):
        parser.error(f"no step's name contains {options.only!r}: {', '.join(step.name for step in steps)}")
    seconds = (math.inf if options.tune else TOTAL_SECONDS) * (REHEARSAL_PATIENCE if options.rehearse else 1)
    seconds = seconds if options.seconds is None else options.seconds
    if options.rehearse:
        chosen = [dataclasses.replace(step, seconds=step.seconds * REHEARSAL_PATIENCE, timed=False) for step in chosen]
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        site = Path(scratch, "site")
        wheels.unpack_missing(options.wheels, site)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([os.environ.get("PYTHONPATH", ""), str(site)]),
            # The kernels' tests choose their backend by this too.
            "JAX_PLATFORMS": "cpu" if options.rehearse else os.environ.get("JAX_PLATFORMS") or "cuda",
            "HF_HUB_OFFLINE": "1",
            "JAX_COMPILATION_CACHE_DIR": str(Path(scratch, "xla")),  # Every run compiles afresh.
            "JAXSERVE_TRITON_CACHE": str(Path(scratch, "xla")),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Steps share the GPU.
        }
        title = (
            "Rehearsal on CPU: nothing ran on a GPU, and its times mean nothing" if options.rehearse else "GPU check"
        )
        jobs = min(os.cpu_count() or 1, 6)
        passed = run_steps(chosen, options.report, title=title, seconds=seconds, jobs=jobs, env=environment)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
