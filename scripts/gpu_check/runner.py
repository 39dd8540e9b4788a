"""Runs steps in processes of their own, so that a crash or a hang costs one step, and writes the report."""

import dataclasses
import itertools
import subprocess
import tempfile
import textwrap
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]
    seconds: float
    timed: bool = False  # It measures speed, so nothing runs beside it.
    required: bool = False  # Later steps are pointless if it fails.


@dataclasses.dataclass(frozen=True)
class Result:
    step: Step
    failure: str | None
    seconds: float = 0.0
    output: str = ""

    @property
    def summary(self) -> str:
        verdict, reason = ("FAIL", f": {self.failure}") if self.failure else ("ok  ", "")
        return f"{verdict} {self.seconds:4.0f} s  {self.step.name}{reason}"


def run_steps(
    steps: Sequence[Step],
    report: Path,
    *,
    title: str,
    seconds: float,
    jobs: int = 1,
    env: Mapping[str, str] | None = None,
) -> bool:
    """Returns whether all passed. The report is rewritten after each step, so an interrupted run leaves one too."""
    deadline = time.monotonic() + seconds
    results = {step.name: Result(step, "not run") for step in steps}
    report.parent.mkdir(parents=True, exist_ok=True)
    _write_report(report, title, list(results.values()))
    print(title, flush=True)
    # Most of a step is compiling, so neighbours that are not timed run side by side.
    for _, batch in itertools.groupby(steps, lambda step: step.name if step.timed or step.required else None):
        with ThreadPoolExecutor(jobs) as threads:
            for result in threads.map(lambda step: _run(step, deadline, env), batch):
                results[result.step.name] = result
                _write_report(report, title, list(results.values()))
                print(result.summary, flush=True)
                if result.failure:
                    print(textwrap.indent("\n".join(result.output.splitlines()[-15:]), "    "), flush=True)
        if result.failure and result.step.required:
            break
    passed = sum(not result.failure for result in results.values())
    print(f"{passed} of {len(steps)} steps passed. The report is {report}")
    return passed == len(steps)


def _run(step: Step, deadline: float, env: Mapping[str, str] | None) -> Result:
    started = time.monotonic()
    limit = min(step.seconds, deadline - started)
    if limit <= 0:
        return Result(step, "not run, as the time was up")
    with tempfile.TemporaryFile() as log:  # Not a pipe, which a killed step's children could hold open.
        try:
            done = subprocess.run(
                step.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, timeout=limit, check=False
            )
            failure = f"exit status {done.returncode}" if done.returncode else None
        except subprocess.TimeoutExpired:
            failure = f"stopped at its limit of {limit:.0f} s"
        log.seek(0)
        return Result(step, failure, time.monotonic() - started, log.read().decode(errors="replace"))


def _write_report(path: Path, title: str, results: Sequence[Result]) -> None:
    details = [f"\n== {result.step.name}\n{result.output.rstrip()}" for result in results if result.output]
    path.write_text("\n".join([title, "", *(result.summary for result in results), *details, ""]), encoding="utf-8")
