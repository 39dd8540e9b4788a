"""Reads a decode step that was compiled for an H100, which need not be here, and reports what it spends.

    .venv/bin/python -m benchmarks.step MODEL_FOLDER... [--requests 1 64] [--layers N] [--list]

Only each folder's config.json is read. Nothing runs, so there are no times. With no GPU there is no autotuning either:
the grids of XLA's own matrix products are its defaults. The exit status is 1 if a step is over a limit: see
docs/kernels.md.
"""

import argparse
import collections
import json
import sys
from pathlib import Path
from typing import Any

import jax

from devtools.gpu_programs import H100, gpu_programs
from devtools.launches import compile_launches
from devtools.no_device import assemble
from devtools.shapes import shortened
from devtools.step_costs import MOST_LAUNCHES, MOST_TRAFFIC, OUTSIDE, Costs, kind_of
from jaxserve.errors import StartupError

GREEDY = "forward", "head", "choose"
ON_REQUEST = "forbid", "adjust", "survey", "keep_top_k", "keep_top_p", "draw", "score"
CARD = H100.backend.multiprocessors


def report(model: Any, programs: Any, requests: int, given: argparse.Namespace) -> bool:
    """Whether the step is within its limits."""
    stages = GREEDY if given.greedy else GREEDY + ON_REQUEST
    tokens, rows = programs.token_ladder.fit(requests), programs.row_ladder.fit(requests)
    lowered = {"forward": programs.forward.whole.lower(tokens)}
    lowered |= {stage: getattr(programs, stage).lower(rows) for stage in stages[1:]}
    costs = {stage: Costs(model, compile_launches(program), tokens) for stage, program in lowered.items()}

    launches = costs["forward"].launches()
    print("  launches: " + "; ".join(f"{kind} {count}" for kind, count in launches.items()))
    waste = [
        f"launches in {kind}"
        for kind, count in launches.items()
        if kind != OUTSIDE and count > MOST_LAUNCHES[kind.split()[-1]]
    ]
    print(f"  {'program':<12}{'launches':>9}{'weights MB':>12}{'by kernels':>12}{'XLA moves':>12}")
    for stage, each in costs.items():
        sizes = "".join(f"{size / 1e6:>12.1f}" for size in each.traffic()[:3])
        print(f"  {stage:<12}{len(each.compiled.launches):>9}{sizes}")
        waste += [f"{kind} in {stage}: {finding}" for kind, finding in each.waste(CARD).items()]
    forward, head, choose = (costs[stage].traffic() for stage in GREEDY)
    totals = {"forward pass": forward}
    if not given.layers:  # Beside a few layers, the logits would count for too much.
        totals["greedy step"] = forward + head + choose
    for name, traffic in totals.items():
        upper = f"at most {traffic.upper_ratio:.3f} with the custom kernels' activations"
        print(f"  traffic of the {name}: {traffic.ratio:.3f} times its weights; {upper}")
        waste += [f"traffic of the {name}"] * (traffic.ratio > MOST_TRAFFIC)
    if given.list:
        list_launches(model, costs)
    print("\n".join(f"  WASTE: {each}" for each in waste) or "  within the limits", flush=True)
    return not waste


def list_launches(model: Any, costs: dict[str, Costs]) -> None:
    *layers, outside = costs["forward"].by_layer()
    longest = sorted(zip(map(kind_of, model.model.layers), layers, strict=True), key=lambda pair: len(pair[1]))
    groups = [(kind, "forward", launches) for kind, launches in (dict(longest) | {"outside": outside}).items()]
    for title, stage, launches in groups + [(stage, stage, costs[stage].compiled.launches) for stage in GREEDY[1:]]:
        print(f"  {title:<48}{f'grid / {CARD}':>12}{'weights MB':>12}{'registers':>11}")
        for launch, count in collections.Counter(launches).items():
            name, weights = launch.name + f" x {count}" * (count > 1), costs[stage].weight_reads(launch).total()
            registers = assemble(launch.ptx)[0] if launch.programs else ""
            print(f"    {name:<46}{launch.programs or '':>12}{weights / 1e6:>12.2f}{registers:>11}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, metavar="MODEL_FOLDER")
    parser.add_argument("--requests", nargs="+", type=int, default=[1, 64], help="that decode together")
    parser.add_argument("--layers", type=int, help="compile only the first ones, which is much quicker")
    parser.add_argument("--greedy", action="store_true", help="leave out the sampling stages that run on request")
    parser.add_argument("--list", action="store_true", help="each launch, with its grid and registers")
    given = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program leaves no dump.
    verdicts = []
    for folder in given.folders:
        if not (folder / "config.json").is_file():
            parser.error(f"{folder} has no config.json")
        config = json.loads((folder / "config.json").read_text())
        try:
            model, capacity, programs = gpu_programs(config, given.layers and shortened(config, given.layers))
        except StartupError as error:
            sys.exit(f"{folder.name}: {error}")
        for requests in given.requests:
            if not 1 <= requests <= capacity.max_num_seqs:
                parser.error(f"an H100 serves 1 to {capacity.max_num_seqs} requests of {folder.name}, not {requests}")
            print(f"{folder.name}, {len(model.model.layers)} layers, {requests} decoding")
            verdicts.append(report(model, programs, requests, given))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
