"""XLA compiles the runner's own programs for GPUs that are not here, at published models' widths."""

import collections
import dataclasses
import functools
import math
import re

import jax
import pytest

from devtools.gpu_programs import A100, H100, SETUPS, FieldSetup, gpu_programs
from devtools.launches import compile_launches
from devtools.no_device import abstract, gpu_mesh
from devtools.run_costs import LAUNCH_SECONDS, RunCosts
from devtools.shapes import LLAMA_8B, published_config
from devtools.step_costs import MOST_LAUNCHES, MOST_PREFILL_TRAFFIC, MOST_TRAFFIC, OUTSIDE, Costs, kind_of
from devtools.traffic import record
from jaxserve.commands.plan import plan_deployment
from jaxserve.config import EngineConfig
from jaxserve.config.gpus import GPUS
from jaxserve.models import build_model
from jaxserve.runner.program import inlined
from jaxserve.runner.sampling import Masks, Stages
from jaxserve.runner.shapes import Decoding
from jaxserve.runner.sharing import CacheView
from jaxserve.startup.memory import state_bytes_per_slot, workspace_bytes
from jaxserve.startup.resolve import describe_model
from jaxserve.weights.loading import weight_bytes
from pallas_kernels.backend import Backend

pytestmark = [pytest.mark.triton, pytest.mark.optimised, pytest.mark.usefixtures("no_compile_cache")]

PERIODS = {"Qwen3.5-2B": 4, "Qwen3.5-35B-A3B-FP8": 4, "gemma-4-31B-it": 6}
OTHER_PERIODS = {"gemma-4-26B-A4B-it": 6, "Qwen3-0.6B": 2, "Qwen3-30B-A3B": 2}
# Decoding requests, with or without three drafts each, and a step of prompts.
STEPS = {
    "1": Decoding(1, 1, 1),
    "1 with drafts": Decoding(4, 1, 4),
    "64": Decoding(64, 64, 1),
    "256": Decoding(256, 256, 1),
    "256 with drafts": Decoding(1024, 256, 4),
    "prefill": 8192,
}
# Between them, these have each mixer and each kind of MLP in a small step and in a large one.
IN_CI = {
    "Qwen3.5-2B": ("1",),
    "Qwen3.5-35B-A3B-FP8": ("1", "256 with drafts", "prefill"),
    "gemma-4-31B-it": ("1", "256"),
}
HEAVY = {
    "Qwen3.5-2B": ("1 with drafts", "64", "256 with drafts", "prefill"),
    "Qwen3.5-35B-A3B-FP8": ("64",),
    "gemma-4-31B-it": ("64", "prefill"),
    "gemma-4-26B-A4B-it": ("1", "256 with drafts"),
    "Qwen3-0.6B": ("1",),
    "Qwen3-30B-A3B": ("1", "256 with drafts"),
}
DRAFTS = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}
PLANNED = SETUPS | {"tight": FieldSetup("gemma-4-31B-it", 6, "h100", "13.0.0", {"max_model_len": "auto"})}
PASS_THROUGH = {"parameter", "custom-call", "get-tuple-element", "bitcast"}
MOST_OUTSIDE = 45  # launches in no layer


@functools.cache
def short_llama():
    return gpu_programs(LLAMA_8B, LLAMA_8B | {"num_hidden_layers": 2})


def makers(hlo, dimensions):
    """The kinds of instruction that give an array whose shape matches."""
    return set(re.findall(rf"= \w+\[{dimensions}\]\S* ([\w-]+)\(", hlo))


def check_decode_step(costs, most_launches):
    launches = costs.launches()
    print(launches, f"traffic {costs.traffic().ratio:.3f}")
    assert launches[OUTSIDE] <= MOST_OUTSIDE
    for layer, group in zip(costs.model.model.layers, costs.by_layer(), strict=False):
        assert len(group) <= most_launches[kind_of(layer).split()[-1]], [launch.name for launch in group]
    assert costs.waste(H100.backend.multiprocessors) == {}
    if costs.tokens <= 64:  # Beyond that, the products' own inputs and results count for more.
        assert 1 <= costs.traffic().ratio <= MOST_TRAFFIC


def check_prefill(costs, lowered):
    """Dense products are XLA's, whatever their weights' format, and are asked for 16-bit results."""
    assert not any(launch.name == "linear_kernel" for launch in costs.compiled.launches)
    results = re.findall(rf"dot_general.*-> tensor<{costs.tokens}x(\d+)x(\w+)>", lowered.as_text())
    assert {dtype for width, dtype in results if int(width) >= 1024} == {"bf16"}
    print(f"traffic {costs.prefill_ratio():.3f}")
    assert 1 <= costs.prefill_ratio() <= MOST_PREFILL_TRAFFIC


def check_forward_pass(model, capacity, programs, size, most_launches=MOST_LAUNCHES):
    compiled = compile_launches(lowered := programs.forward.whole.lower(size))
    hlo, memory = compiled.executable.as_text(), compiled.executable.memory_analysis()
    assert compiled.thunks == ["CommandBuffer"]
    if isinstance(size, Decoding):
        check_decode_step(Costs(model, compiled, size.tokens), most_launches)
    else:
        check_prefill(Costs(model, compiled, size), lowered)

    pools = jax.tree.leaves(programs.forward.cache.pools)
    assert memory.alias_size_in_bytes >= sum(pool.size * pool.dtype.itemsize for pool in pools)
    for shape in {pool.shape for pool in pools}:
        assert {"parameter"} < makers(hlo, ",".join(map(str, shape))) <= PASS_THROUGH
    for _, outputs, inputs in {
        leaf.shape
        for leaf in jax.tree.leaves(model)
        if leaf.ndim == 3 and leaf.shape[1] > 1 and leaf.dtype.itemsize < 4
    }:
        assert makers(hlo, rf"[\d,]+,(?:{outputs},{inputs}|{inputs},{outputs})") == {"parameter"}

    used = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    no_sampling = dataclasses.replace(capacity, max_num_seqs=1)
    assert used < workspace_bytes(model, no_sampling, dataclasses.replace(H100, is_gpu=False))


def case(*values, in_ci):
    return pytest.param(*values, marks=pytest.mark.slow if in_ci else pytest.mark.heavy)


@pytest.mark.parametrize("step", [case(step, in_ci=step == "1") for step in ("1", "256", "prefill")])
def test_llama_is_one_command_buffer_and_wastes_nothing(step):
    check_forward_pass(*short_llama(), STEPS[step])


@pytest.mark.parametrize(
    ("name", "step"),
    [case(name, step, in_ci=table is IN_CI) for table in (IN_CI, HEAVY) for name in table for step in table[name]],
)
def test_a_period_of_layers_is_one_command_buffer_and_wastes_nothing(shared_models, name, step):
    whole, period = (published_config(shared_models, name, depth) for depth in (None, (PERIODS | OTHER_PERIODS)[name]))
    options = DRAFTS if "drafts" in step else {}
    if "256" in step:  # The whole model may leave room for fewer.
        whole, options = period, options | {"max_num_seqs": 256, "max_model_len": 8192}
    if step == "prefill":  # Or a tight card would plan for smaller steps than this one.
        options = {"max_num_batched_tokens": STEPS[step]}
    check_forward_pass(*gpu_programs(whole, period, **options), STEPS[step])


@pytest.mark.parametrize(("tokens", "unpacked"), [(512, 0), (1024, 2 * 14336 * 4096 * 2)])
def test_the_workspace_holds_the_largest_weight_that_a_prefill_unpacks(tokens, unpacked):
    plain = LLAMA_8B | {"num_hidden_layers": 1}
    packed = plain | {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}}
    capacity = dataclasses.replace(short_llama()[1], max_num_batched_tokens=tokens)
    models = (describe_model(EngineConfig(), config) for config in (packed, plain))
    larger, smaller = (workspace_bytes(model, capacity, dataclasses.replace(H100, is_gpu=False)) for model in models)
    assert larger - smaller == unpacked


@pytest.mark.heavy
def test_gemmas_per_layer_inputs_cost_five_more_launches(shared_models):
    config = published_config(shared_models, "gemma-4-E2B-it", 6)
    config["text_config"]["num_kv_shared_layers"] = 1
    check_forward_pass(*gpu_programs(config), STEPS["1"], {"MLP": MOST_LAUNCHES["MLP"] + 5})


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["Llama-3.1-8B-Instruct", *PERIODS])
def test_so_is_the_model_at_full_depth(shared_models, name):
    check_forward_pass(*gpu_programs(published_config(shared_models, name)), STEPS["64"])


@pytest.mark.parametrize(
    ("layers", "tokens"),
    [case(6, 1, in_ci=True), *(case(60, tokens, in_ci=False) for tokens in (64, 8192))],
)
def test_gemma_on_four_a100s_has_two_all_reduces_a_layer_and_a_quarter_of_the_weights(shared_models, layers, tokens):
    whole, part = (published_config(shared_models, "gemma-4-31B-it", depth) for depth in (None, layers))
    _, _, programs = gpu_programs(whole, part, A100, "12.2.0", tensor_parallel_size=4, max_model_len=4096)
    step, head = programs.forward.whole.lower(tokens).compile(), programs.head.lower(4).compile()

    def collectives(compiled):
        kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-[a-z]+"
        return collections.Counter(re.findall(rf" ({kinds})(?<!-done)(?:-start)?\(", compiled.as_text()))

    assert collectives(step) == {"all-reduce": 2 * layers + 1}  # One more joins the embedding's rows.
    assert collectives(head) == {"all-gather": 1}  # of the logits
    assert head.memory_analysis().temp_size_in_bytes < 1 << 26

    memory = step.memory_analysis()
    weights = memory.argument_size_in_bytes - memory.alias_size_in_bytes
    assert weights == pytest.approx(weight_bytes(build_model(part)) / 4, rel=0.01)
    pools = {pool.sharding.shard_shape(pool.shape) for pool in jax.tree.leaves(programs.forward.cache.pools)}
    views = {pool.entry[1] for pool in programs.forward.cache.pools if isinstance(pool, CacheView)}
    assert (views, {shape[2] for shape in pools}) == ({4}, {1})  # of 16 and 4 KV heads
    for shape in pools:
        assert {"parameter"} < makers(step.as_text(), ",".join(map(str, shape))) <= PASS_THROUGH


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["head", "adjust", "keep_top_k", "keep_top_p", "draw", "choose"])
def test_sampling_never_sorts_the_vocabulary_or_waits_for_the_host(stage):
    model, _, programs = short_llama()
    compiled = getattr(programs, stage).lower(256).compile()
    hlo = compiled.as_text()
    assert not re.search(r" (sort|conditional)\(|RadixSort", hlo)
    assert len(re.findall(r" while\(", hlo)) == hlo.count("known_trip_count")
    assert compiled.memory_analysis().temp_size_in_bytes <= 3 * 256 * model.vocab_size * 4


@pytest.mark.slow
def test_the_head_reads_its_weight_once_and_finding_the_best_tokens_needs_no_sort_of_the_vocabulary():
    model, _, programs = short_llama()
    stages = programs.head, programs.score
    head, *others = (Costs(model, compile_launches(each.lower(1)), 1) for each in stages)
    assert head.traffic().weights == 2 * model.vocab_size * model.hidden_size
    assert head.traffic().ratio <= 1.01
    assert f"f32[{model.vocab_size},{model.hidden_size}]" not in programs.head.lower(1).compile().as_text()
    assert [each.waste(H100.backend.multiprocessors) for each in (head, *others)] == [{}] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "adjust"), [(4, True), (256, False)])
def test_sampling_with_a_top_k_reads_the_logits_once(rows, adjust):
    """As a small step joins it, and as a large one that has no penalty launches it."""
    model, _, programs = short_llama()
    (raw, table, _), reads = programs.adjust.arguments(rows)[:3], []

    def sample(state, raw, table, positions):
        def link(program, size):
            return (lambda *_: (raw, table, positions)) if program is programs.head else inlined(program, size)

        return programs.sample(link, rows, Stages(adjust=adjust, draw=True), Masks(), state, None, None)

    arguments = programs.state.sampler, raw, table, programs.draw.arguments(rows)[-1]
    compiled = compile_launches(jax.jit(sample, donate_argnums=0).lower(*arguments))
    for launch in compiled.launches:
        for operand, size in zip(launch.instruction.operands, launch.instruction.reads(), strict=True):
            is_logits = math.prod(operand.results[0].dims) == raw.size and not operand.argument.startswith("state")
            reads += [(launch.name, size)] * (is_logits or operand.argument == "raw")
    # The kernel is given them all, but gathers only the groups that the first pass points to.
    assert [(name == "draw_kernel", size) for name, size in reads] == [(False, 4 * raw.size), (True, 4 * raw.size)]
    assert compiled.thunks == ["CommandBuffer"]
    assert len(compiled.launches) <= 12
    assert Costs(model, compiled, rows).spills() == {}


def test_layers_with_caches_in_different_places_are_traced_once(shared_models):
    _, capacity, programs = gpu_programs(published_config(shared_models, "gemma-4-31B-it"))
    assert capacity.pages_per_block
    assert len({program for program, *_ in programs.forward._layers}) <= 3  # sliding, full, and the last


@pytest.mark.slow
def test_a_run_costs_what_the_models_shapes_say():
    model, capacity, programs = short_llama()
    steps = record(capacity, programs.sizes, 1, 1, [(1000, 3)])[1:]  # without the prompt's
    costs, card = RunCosts(model, capacity, programs), GPUS["h100"]
    weights = weight_bytes(model) - 2 * model.vocab_size * model.hidden_size  # Only a row of the embedding is read.
    for length, step in zip((1001, 1002), steps, strict=True):
        spent = costs.of(step)
        assert 2 * 7 < spent.launches <= 2 * MOST_LAUNCHES["MLP"] + MOST_OUTSIDE
        assert weights < spent.weights < 1.02 * weights
        assert spent.caches == (length + 1) * 2 * 2 * 8 * 128 * 2  # layers, keys and values, heads, bytes
        assert spent.operations == pytest.approx(weights + length * 2 * 4 * 32 * 128, rel=1e-4)
        assert spent.seconds(card) == pytest.approx(weights / 3350e9 + spent.launches * LAUNCH_SECONDS, rel=0.03)


@pytest.mark.slow
def test_waste_is_noticed():
    model, mesh = short_llama()[0], gpu_mesh(90)
    weights = [abstract(mesh, leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(model)]
    at = next(at for at, leaf in enumerate(weights) if leaf.shape == (4096, 4096))

    def wasteful(*arguments):
        logits, weights = arguments
        return logits.sort(), weights[at].T

    lowered = jax.jit(wasteful).lower(abstract(mesh, (model.vocab_size,), "float32"), weights)
    costs = Costs(model, compile_launches(lowered), 1)
    assert len(costs.moved_weights()) == len(costs.vocabulary_sorts()) == len(costs.narrow_streams(10**6)) == 1
    assert len(costs.waste(10**6)) >= 3
    assert costs.traffic().ratio > 2


def own_bytes(tree):
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize(
    ("name", "depth"),
    [case(name, "period", in_ci=True) for name in ("A", "C", "tight")]  # CI starts B in test_rehearsal.py.
    + [case(name, "full", in_ci=False) for name in PLANNED],
)
def test_a_setups_whole_step_compiles_for_its_gpu_within_what_plan_allowed(shared_models, name, depth):
    setup = PLANNED[name]
    plan = plan_deployment(EngineConfig(model=setup.folder(shared_models), **setup.options), setup.gpu)
    model, capacity, programs = setup.programs(shared_models, setup.period if depth == "period" else None)
    pools, forward = programs.forward.cache.pools, programs.forward.whole
    wanted = programs.all() if depth == "full" else [forward, programs.head, programs.copy_state, programs.propose]
    compiled = {program: program[program.sizes[-1]] for program in wanted if program.sizes}
    assert (programs.propose in compiled, programs.copy_state in compiled) == (name == "C", name in ("A", "C"))

    shapes = {",".join(map(str, pool.sharding.shard_shape(pool.shape))) for pool in jax.tree.leaves(pools)}
    for program in {forward, programs.propose, programs.copy_state} & set(compiled):
        assert compiled[program].memory_analysis().alias_size_in_bytes >= own_bytes(pools)
        assert not any("copy" in makers(compiled[program].as_text(), shape) for shape in shapes)
    if programs.copy_state in compiled:
        assert compiled[programs.copy_state].memory_analysis().temp_size_in_bytes <= 2 * state_bytes_per_slot(model)

    def needs(program):
        memory = compiled[program].memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes

    # The host runs ahead, so a forward pass may hold its memory beside the largest of the programs that follow one,
    # and beside the three sets of logits that sampling keeps: raw, reported and adjusted.
    logits = compiled[programs.head].memory_analysis().output_size_in_bytes
    in_flight = needs(forward) + max(needs(program) for program in compiled if program is not forward) + 3 * logits
    tables = own_bytes(programs.state) - own_bytes(pools)
    without_headroom = workspace_bytes(model, capacity, dataclasses.replace(setup.device, is_gpu=False))
    assert in_flight + tables <= without_headroom < plan.workspace_bytes
    if depth == "full":
        planned = plan.weight_bytes + sum(plan.pool_bytes.values())
        held = own_bytes((pools, forward.arguments(1)[1], programs.tower.begin.arguments(1)[0]))
        assert held == planned
        assert compiled[forward].memory_analysis().argument_size_in_bytes <= planned + tables
        assert held + tables + in_flight <= plan.budget_bytes


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "kernels"), [("Qwen3.5-2B", "triton"), ("Qwen3.5-2B", "xla"), ("gemma-4-31B-it", "xla")]
)
def test_no_view_copies_its_base_in_a_burst_or_in_xlas_own_operations(shared_models, name, kernels):
    whole, period = (published_config(shared_models, name, depth) for depth in (None, PERIODS[name]))
    device = dataclasses.replace(H100, memory=170 << 30, backend=Backend(kernels, 90), bandwidth=3e12)
    _, capacity, programs = gpu_programs(whole, period, device, language_model_only=True)
    if kernels == "xla":
        compiled = programs.forward.whole[64]
    else:
        burst = next(program for (_, repeats), program in programs.joined.decode.items() if repeats > 1)
        compiled = burst[burst.sizes[0]]
    base = max(map(own_bytes, jax.tree.leaves(programs.forward.cache.pools)))
    assert capacity.pages_per_block
    assert compiled.memory_analysis().alias_size_in_bytes >= own_bytes(programs.forward.cache.pools)
    assert compiled.memory_analysis().temp_size_in_bytes < base / 4


@pytest.mark.heavy
def test_a_step_on_the_mosaic_kernels_stays_within_the_workspace_too(shared_models):
    whole, period = (published_config(shared_models, "Qwen3.5-35B-A3B-FP8", depth) for depth in (None, 4))
    device = dataclasses.replace(H100, backend=Backend("mosaic", 90))
    model, capacity, programs = gpu_programs(whole, period, device)
    compiled = programs.forward.whole[8192]
    memory = compiled.memory_analysis()
    assert "mosaic_gpu" in compiled.as_text()
    assert memory.alias_size_in_bytes >= own_bytes(programs.forward.cache.pools)
    used = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    no_sampling = dataclasses.replace(capacity, max_num_seqs=1)
    assert used < workspace_bytes(model, no_sampling, dataclasses.replace(device, is_gpu=False))
