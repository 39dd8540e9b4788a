"""The cost model: what the GPU step spends, read from its compiled programs and a recorded run of the scheduler.

    .venv/bin/python -m benchmarks.step MODEL_FOLDER... [--requests 1 64] [--streams 1 8 32 200] [--layers N] [--list]

For each of `--requests`, it reads one decode step. The exit status is 1 if that is over a limit of docs/kernels.md.
For each of `--streams`, the real scheduler serves that many clients. It prints their steps' bytes, arithmetic, launches
and padding, and the ESTIMATED bound that these imply on each card. Give either flag with no number to leave it out.

Only each folder's config.json is read. No GPU is needed and nothing runs on one, so no figure is a measured time.
"""

import argparse
import collections
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import jax

from devtools.gpu_programs import gpu_programs
from devtools.launches import compile_launches
from devtools.no_device import assemble
from devtools.run_costs import LAUNCH_SECONDS, RunCosts, Spent
from devtools.shapes import shortened
from devtools.step_costs import MOST_LAUNCHES, MOST_TRAFFIC, OUTSIDE, Costs, kind_of
from devtools.traffic import chat_lengths, padding, record
from jaxserve.commands.plan import describe_gpu
from jaxserve.config import EngineConfig
from jaxserve.config.gpus import GPUS
from jaxserve.errors import JaxserveError
from jaxserve.runner.shapes import MOST_JOINED_ROWS, Decoding
from jaxserve.weights.loading import weight_bytes

ON_REQUEST = "forbid", "keep_top_k", "keep_top_p", "score"
FEWEST_REQUESTS, REQUESTS_PER_STREAM = 200, 4  # in a run


def report_step(model: Any, capacity: Any, programs: Any, requests: int, given: argparse.Namespace) -> bool:
    """Whether the step is within its limits."""
    card, width = GPUS[given.gpu].multiprocessors, capacity.drafts + 1
    size = Decoding(requests * width, requests, width)
    lowered = {"forward": programs.forward.whole.lower(size)}
    stages = "head", "adjust", "draw", *ON_REQUEST * given.every_stage
    lowered |= {stage: getattr(programs, stage).lower(requests) for stage in stages}
    if capacity.drafts:
        lowered["propose"] = programs.propose.lower(size)
    costs = {stage: Costs(model, compile_launches(program), size.tokens) for stage, program in lowered.items()}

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
        waste += [f"{kind} in {stage}: {finding}" for kind, finding in each.waste(card).items()]
    forward = costs["forward"].traffic()
    for name, traffic in {"forward pass": forward, "pass and the head": forward + costs["head"].traffic()}.items():
        upper = f"at most {traffic.upper_ratio:.3f} with the custom kernels' activations"
        print(f"  traffic of the {name}: {traffic.ratio:.3f} times its weights; {upper}")
        # Beyond that many tokens, the products' own inputs and results count for more.
        waste += [f"traffic of the {name}"] * (traffic.ratio > MOST_TRAFFIC and size.tokens <= MOST_JOINED_ROWS)
    if given.list:
        list_launches(model, costs, card)
    print("\n".join(f"  WASTE: {each}" for each in waste) or "  within the limits", flush=True)
    return not waste


def list_launches(model: Any, costs: dict[str, Costs], card: int) -> None:
    *layers, outside = costs["forward"].by_layer()
    longest = sorted(zip(map(kind_of, model.model.layers), layers, strict=True), key=lambda pair: len(pair[1]))
    groups = [(kind, "forward", launches) for kind, launches in (dict(longest) | {"outside": outside}).items()]
    for title, stage, launches in groups + [(stage, stage, costs[stage].compiled.launches) for stage in costs][1:]:
        print(f"  {title:<48}{f'grid / {card}':>12}{'weights MB':>12}{'registers':>11}")
        for launch, count in collections.Counter(launches).items():
            name, weights = launch.name + f" x {count}" * (count > 1), costs[stage].weight_reads(launch).total()
            registers = assemble(launch.ptx)[0] if launch.programs else ""
            print(f"    {name:<46}{launch.programs or '':>12}{weights / 1e6:>12.2f}{registers:>11}")


def report_runs(model: Any, capacity: Any, programs: Any, given: argparse.Namespace) -> None:
    costs, bounds = RunCosts(model, capacity, programs), {}
    cards = {key: card for key, card in GPUS.items() if weight_bytes(model) < 0.9 * card.memory}
    titles = "streams", "requests", "tokens", "sampled", "padding", "launches", "weights GB", "caches GB", "TFLOP"
    print("  The mean step\n" + "".join(f"{title:>12}" for title in titles))
    for streams in given.streams:
        lengths = itertools.repeat(given.lengths) if given.lengths else chat_lengths()
        requests = max(REQUESTS_PER_STREAM * streams, 0 if given.lengths else FEWEST_REQUESTS)
        steps = record(capacity, programs.sizes, streams, requests, lengths)
        spent, count = list(map(costs.of, steps)), len(steps)
        mean = Spent(*(total / count for total in sum(spent, Spent())))
        rows, tokens = sum(len(step.counts) for step in steps), sum(int(step.counts.sum()) for step in steps)
        sampled, prompts = sum(step.sampled for step in steps), sum(step.prompt_tokens for step in steps)
        figures = [f"{total / count:.1f}" for total in (rows, tokens, sampled)]
        figures += [f"{padding(steps):.1%}", f"{mean.launches:.0f}", f"{mean.weights / 1e9:.2f}"]
        figures += [f"{mean.caches / 1e9:.2f}", f"{mean.operations / 1e12:.3f}"]
        print("".join(f"{figure:>12}" for figure in (streams, *figures)), flush=True)
        for key, card in cards.items():
            seconds = [each.seconds(card) for each in spent]
            waited = sum(time * step.streams for time, step in zip(seconds, steps, strict=True))
            bounds[key, streams] = f"{1e3 * waited / sampled:.2f} / {(prompts + sampled) / sum(seconds):,.0f}"
    print("  ESTIMATED bounds, as ms between a stream's tokens / tokens in and out a second. They assume peak rates,")
    print(f"  {LAUNCH_SECONDS * 1e6:g} us a launch, no wait for the host, and the {given.gpu}'s programs and pools.")
    print(f"{'streams':>12}" + "".join(f"{streams:>20}" for streams in given.streams))
    for key in cards:
        print(f"{key:>12}" + "".join(f"{bounds[key, streams]:>20}" for streams in given.streams), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, metavar="MODEL_FOLDER")
    parser.add_argument("--requests", nargs="*", type=int, default=[1, 64], help="that decode together in one step")
    parser.add_argument("--streams", nargs="*", type=int, default=[1, 8, 32, 200], help="clients in a run")
    parser.add_argument("--lengths", nargs=2, type=int, metavar=("IN", "OUT"), help="in place of ShareGPT-like ones")
    parser.add_argument("--gpu", choices=GPUS, default="h100", help="to compile and to size the pools for")
    parser.add_argument("--speculative-config", type=json.loads, default={}, help="as for `jaxserve serve`")
    parser.add_argument("--layers", type=int, help="keep only the first ones, which is quicker")
    parser.add_argument("--every-stage", action="store_true", help="also the sampling stages that few requests need")
    parser.add_argument("--list", action="store_true", help="each launch, with its grid and registers")
    given = parser.parse_args()
    if min([1, *given.requests, *given.streams, *(given.lengths or ())]) < 1:
        parser.error("--requests, --streams and --lengths take positive numbers")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program leaves no dump.
    verdicts = []
    for folder in given.folders:
        if not (folder / "config.json").is_file():
            parser.error(f"{folder} has no config.json")
        config = json.loads((folder / "config.json").read_text())
        part, device = given.layers and shortened(config, given.layers), describe_gpu(EngineConfig(), given.gpu)
        options = {"max_model_len": max(sum(given.lengths or ()), 2048), "speculative_config": given.speculative_config}
        try:
            model, capacity, programs = gpu_programs(config, part, device, **options)
        except JaxserveError as error:
            sys.exit(f"{folder.name}: {error}")
        title = f"{folder.name}, {len(model.model.layers)} layers"
        for requests in given.requests:
            if requests > capacity.max_num_seqs:
                parser.error(f"{device.name} serves up to {capacity.max_num_seqs} requests of {folder.name}")
            print(f"{title}, {requests} decoding")
            verdicts.append(report_step(model, capacity, programs, requests, given))
        if given.streams:
            print(f"{title}, " + ("{} in and {} out".format(*given.lengths) if given.lengths else "chat lengths"))
            report_runs(model, capacity, programs, given)
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
