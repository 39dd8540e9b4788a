"""Faults are planted in the interpreted Triton kernels, at published models' sizes and in bfloat16."""

import dataclasses
import functools
import importlib
import inspect
import itertools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

from devtools.gpu_programs import SETUPS
from devtools.no_device import abstract, gpu_mesh
from devtools.server import SMALL
from jaxserve import LLM, StartupError
from jaxserve.config import EngineConfig
from jaxserve.engine.request import Stats
from jaxserve.server.metrics import Metrics
from jaxserve.startup import device, kernel_check
from jaxserve.startup.kernel_check import (
    check_kernels,
    compare,
    device_program,
    host_program,
    host_seed,
)
from pallas_kernels import pool
from pallas_kernels.backend import OPERATIONS, Backend, Record
from pallas_kernels.call import typical_calls
from pallas_kernels.causal_conv.check import ConvCall
from pallas_kernels.draw.check import DrawCall
from pallas_kernels.gated_delta.check import DeltaCall
from pallas_kernels.kv_write import Heads
from pallas_kernels.kv_write.check import WriteCall
from pallas_kernels.lora.check import LoraCall
from pallas_kernels.matmul.check import BLOCK_FP8, INT4, NVFP4, LinearCall, MoeCall
from pallas_kernels.matmul.tiles import FP8
from pallas_kernels.norm import Branch
from pallas_kernels.norm.check import NormCall
from pallas_kernels.paged_attention.check import AttentionCall, SelfAttentionCall
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.route.check import RouteCall
from pallas_kernels.sample import Step
from tests.support.expected import check_cases, golden_cases

pytestmark = pytest.mark.triton
slow, heavy = pytest.mark.slow, pytest.mark.heavy

BF16, INTERPRET = jnp.dtype("bfloat16"), Backend("interpret")
SLIDING = AttentionCall(BF16, 4, 2, 256, 16, 1024, 1.0, 4096)  # an eighth of Gemma 4 31B; the rest are Qwen3.5-35B's
FULL = AttentionCall(BF16, 16, 2, 256, 16, None, 1 / 16, 8192)
LINEAR = LinearCall(BF16, 1024, 2048, BLOCK_FP8, "rounded", is_large=True)
MIXTURE = MoeCall(BF16, 256, 8, 2048, 128, "silu", BLOCK_FP8, BLOCK_FP8)
DELTA, CONV = DeltaCall(BF16, 2048, 8, 128, 128, drafts=3, eps=1e-6), ConvCall(BF16, 2048, 4, drafts=3)
WRITE, ROUTE = (
    WriteCall(BF16, 2, 256, 16, Heads(16, True, "kv", 1e-6, 1), 64),
    RouteCall(jnp.dtype("float32"), 256, 8, True),
)
SHARED, NORM = LinearCall(BF16, 1024, 2048, BLOCK_FP8, "silu", 257), NormCall(BF16, 2048, 1e-6, 1.0, True, False)
FP8_SLIDING, FP8_WRITE = (dataclasses.replace(call, cache=pool.FP8, scales=2) for call in (SLIDING, WRITE))
DECODING, DRAW = SelfAttentionCall.of(FULL, WRITE), DrawCall(jnp.dtype("float32"), 9000)
ADAPTERS, ADAPTED = LoraCall(BF16, 2048, (256, 128, 128), 16, 4), dataclasses.replace(MIXTURE, adapted=True)
KERNELS = {
    "lora": ("lora.triton", "low_rank"),
    "attention": ("paged_attention.triton", "paged_attention"),
    "draw": ("draw.triton", "draw"),
    "self_attention": ("paged_attention.triton", "self_attention"),
    "kv_write": ("kv_write.triton", "rotate_and_write"),
    "moe": ("matmul.triton", "fused_moe"),
    "linear": ("matmul.triton", "linear"),
    "norm": ("norm.triton", "add_norm"),
    "route_beside": ("route.triton", "route_beside"),
    **{name: (f"{name}.triton", name) for name in ("route", "causal_conv", "gated_delta")},
}


@pytest.fixture
def plant(monkeypatch):
    """`plant(operation, fault)` calls `fault(kernel, **arguments)` in the Triton kernel's place."""
    monkeypatch.setattr(kernel_check, "_passed", {})

    def put(operation, fault):
        package, name = KERNELS[operation]
        module = importlib.import_module(f"pallas_kernels.{package}")
        kernel = getattr(module, name)
        bind = inspect.signature(kernel).bind
        monkeypatch.setattr(module, name, lambda *args, **how: fault(kernel, **bind(*args, **how).arguments))

    return put


def trace_on_device(call, step, backend, array=jax.ShapeDtypeStruct):
    inputs, _ = host_program(call, step, backend).eval_shape(host_seed())
    return device_program(call, step, backend).trace(jax.tree.map(lambda x: array(x.shape, x.dtype), inputs))


def recorded_calls(setup, shared_models):
    record = Record()
    setup.programs(shared_models, setup.period, record)[2].trace_model()
    return record.calls


def power_of_two(matrix):
    return dataclasses.replace(matrix, scales=jnp.exp2(jnp.round(jnp.log2(matrix.scales))))


def rounded_scales(kernel, matrix, **rest):
    return kernel(matrix=power_of_two(matrix), **rest)


def rounded_expert_scales(kernel, down, **rest):
    return kernel(down=power_of_two(down), **rest)


def wrong_expert(kernel, experts, **rest):
    return kernel(experts=experts.at[7, 0].set(experts[7, 0] ^ 1), **rest)


def window_too_long(kernel, window, **rest):
    return kernel(window=window + 1, **rest)


def window_too_short(kernel, window, **rest):
    return kernel(window=window - 1, **rest)


def dropped_page(kernel, page_table, batch, **rest):
    """Only a long sequence that decodes loses a page, from its middle."""
    row = batch.table_rows[0]
    table = page_table.at[row, 9:-1].set(page_table[row, 10:])
    return kernel(page_table=table, batch=batch._replace(kv_lengths=batch.kv_lengths.at[0].add(-16)), **rest)


def page_read_twice(kernel, page_table, batch, **rest):
    row = batch.table_rows[0]
    return kernel(page_table=page_table.at[row, 40].set(page_table[row, 39]), batch=batch, **rest)


def one_nan(kernel, **arguments):
    out = kernel(**arguments)
    return out.at[(2,) * out.ndim].set(jnp.nan)


def one_nan_in_a_product(kernel, **arguments):
    return [PartialSums.of(kernel(**arguments)[0].total().at[2, 2].set(jnp.nan))]


def drafts_kept(kernel, drafts, **rest):
    return kernel(drafts=drafts._replace(counts=0 * drafts.counts), **rest)


def rejected_draft_applied(kernel, drafts, **rest):
    return kernel(drafts=drafts._replace(accepted=drafts.accepted.at[1].add(1)), **rest)


def state_forgotten(kernel, state, **rest):
    return kernel(state=state.at[1].set(0), **rest)


def states_by_slot(kernel, homes, **rest):
    return kernel(homes=None, **rest)


def pages_of_another_layer(kernel, first_page, **rest):
    return kernel(first_page=None, **rest)


def scales_of_the_first_head(kernel, scales, **rest):
    return kernel(scales=scales._replace(values=scales.values[:1].repeat(2)), **rest)


def write_skipped(kernel, slots, **rest):
    return kernel(slots=slots.at[5].set(-1), **rest)


def turned_backwards(kernel, sin, **rest):
    return kernel(sin=-sin, **rest)


def side_row_lost(kernel, side, **rest):
    return kernel(side=dataclasses.replace(side, values=side.values.at[-1].set(0)), **rest)


def term_lost(kernel, branches, **rest):
    (terms, *_), *others = branches
    return kernel(branches=[Branch(PartialSums.of(terms.array[: terms.shape[0]])), *others], **rest)


def not_renormalised(kernel, renormalize, **rest):
    return kernel(renormalize=False, **rest)


def neighbours_adapter(kernel, groups, **rest):
    return kernel(groups=groups.at[1].set(groups[1] ^ 1), **rest)


def terms_of_other_pairs(kernel, added, **rest):
    return kernel(added=added._replace(gate_up=jnp.roll(added.gate_up, 1, axis=0)), **rest)


def noise_of_the_next_position(kernel, rules, **rest):
    return kernel(rules=rules._replace(position=rules.position + 1), **rest)


def one_candidate_too_many(kernel, rules, **rest):
    return kernel(rules=rules._replace(top_k=rules.top_k + (rules.top_k == 20)), **rest)


def unchanged(kernel, **arguments):
    return kernel(**arguments)


def raises(kernel, **arguments):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (LINEAR, rounded_scales),
        (SLIDING, window_too_long),
        (FULL, dropped_page),
        (LINEAR, one_nan_in_a_product),
        pytest.param(MIXTURE, rounded_expert_scales, marks=slow),
        pytest.param(MIXTURE, wrong_expert, marks=slow),
        pytest.param(SLIDING, window_too_short, marks=slow),
        pytest.param(SLIDING, page_read_twice, marks=slow),
        pytest.param(DELTA, drafts_kept, marks=slow),
        pytest.param(DELTA, rejected_draft_applied, marks=heavy),
        pytest.param(CONV, rejected_draft_applied, marks=slow),
        pytest.param(CONV, state_forgotten, marks=slow),
        pytest.param(WRITE, write_skipped, marks=slow),
        *(
            pytest.param(dataclasses.replace(call, shares_array=True), pages_of_another_layer, marks=heavy)
            for call in (WRITE, DECODING)
        ),
        pytest.param(dataclasses.replace(DELTA, shares_array=True), states_by_slot, marks=heavy),
        pytest.param(DECODING, turned_backwards, marks=slow),
        pytest.param(DECODING, dropped_page, marks=heavy),
        pytest.param(FP8_SLIDING, scales_of_the_first_head, marks=slow),
        pytest.param(FP8_WRITE, scales_of_the_first_head, marks=slow),
        pytest.param(WRITE, turned_backwards, marks=slow),
        pytest.param(SHARED, rounded_scales, marks=slow),
        pytest.param(SHARED, side_row_lost, marks=slow),
        pytest.param(NORM, term_lost, marks=slow),
        pytest.param(DRAW, noise_of_the_next_position, marks=heavy),
        pytest.param(DRAW, one_candidate_too_many, marks=slow),
        pytest.param(ROUTE, not_renormalised, marks=slow),
        pytest.param(ADAPTERS, neighbours_adapter, marks=slow),
        pytest.param(ADAPTED, terms_of_other_pairs, marks=heavy),
    ],
)
def test_a_planted_fault_is_far_beyond_the_tolerance(plant, call, fault):
    plant("self_attention" if isinstance(call, SelfAttentionCall) else call.operation, fault)
    for outcome in compare([call], INTERPRET, jax.devices()[0]):
        assert (outcome.passed, outcome.raised) == (False, None)
        assert outcome.error > 3 * call.tolerance


@slow
@pytest.mark.parametrize("fault", [unchanged, rounded_scales, not_renormalised])
def test_so_is_one_in_either_half_of_a_shared_launch(plant, fault):
    call = dataclasses.replace(ROUTE, scaled=True, gain=0.02, beside=LinearCall(BF16, 256, 512, BLOCK_FP8, "sums"))
    plant("route_beside", fault)
    (outcome,) = compare([call], INTERPRET, jax.devices()[0])
    assert outcome.error > 3 * call.tolerance if fault is not unchanged else outcome.error <= call.tolerance / 3


@pytest.mark.parametrize(
    "dtype",
    [pytest.param("bfloat16", marks=slow), *(pytest.param(name, marks=heavy) for name in ("float16", "float32"))],
)
def test_honest_rounding_is_far_within_it(dtype):
    calls = SLIDING, LINEAR, MIXTURE, DELTA, CONV, SHARED, WRITE, NORM, FP8_SLIDING, FP8_WRITE
    calls = [dataclasses.replace(call, dtype=jnp.dtype(dtype)) for call in calls]
    calls.append(SelfAttentionCall.of(*(dataclasses.replace(call, dtype=jnp.dtype(dtype)) for call in (FULL, WRITE))))
    for outcome in compare(calls, INTERPRET, jax.devices()[0]):
        assert outcome.error <= outcome.call.tolerance / 3, outcome


@slow
@pytest.mark.parametrize(
    ("layout", "role"), [(INT4, "zeros"), (NVFP4, "factors"), (dataclasses.replace(INT4, orders=1), "order")], ids=str
)
def test_a_packed_product_passes_unless_it_misreads_an_array(plant, layout, role):
    def misreads(kernel, matrix, **rest):
        array = getattr(matrix, role)
        return kernel(matrix=dataclasses.replace(matrix, **{role: jnp.roll(array, 1, int(role != "factors"))}), **rest)

    call = LinearCall(jnp.dtype("float16"), 128, 512, layout, "silu")
    (sound,) = compare([call], INTERPRET, jax.devices()[0])
    kernel_check._passed.clear()
    plant("linear", misreads)
    (faulty,) = compare([call], INTERPRET, jax.devices()[0])
    assert 3 * sound.error <= call.tolerance < faulty.error / 3


@heavy
@pytest.mark.parametrize("backend", [Backend("xla"), INTERPRET], ids=["xla", "interpret"])
def test_sound_adapter_kernels_pass_the_steps_that_a_gpu_gets(monkeypatch, backend):
    experts = LoraCall(BF16, 256, (32, 32), 8, 128, repeats=8)
    steps = LoraCall.steps
    monkeypatch.setattr(LoraCall, "steps", lambda call, *_: steps(call, backend, is_gpu=True))
    calls = [dataclasses.replace(ADAPTERS, inputs=512), LoraCall(BF16, 64, (1,), 1, 1), experts, ADAPTED]
    outcomes = compare(calls, backend, jax.devices()[0])
    assert {(each.call, each.step.tokens > 256) for each in outcomes} >= {(call, call != ADAPTED) for call in calls}
    assert [each for each in outcomes if not (each.passed and each.error <= each.call.tolerance / 2)] == []


def test_each_operations_sample_records_the_call_that_it_was_made_from():
    calls, record = typical_calls(BF16), Record()
    for call in calls:
        trace_on_device(call, call.steps(INTERPRET, is_gpu=True)[0], Backend("triton", record=record))
    assert (record.calls, {call.operation for call in calls}) == (calls, set(OPERATIONS))


def test_a_named_kernel_that_fails_stops_start_up(plant, seeded):
    plant("attention", raises)
    with pytest.raises(StartupError, match=r"triton kernel for attention raised .*no kernel image.* Use --kernels xla"):
        LLM(seeded("llama"), kernels="interpret", **SMALL)


def test_the_check_can_be_left_out_with_a_warning(plant, seeded, log):
    plant("attention", raises)
    LLM(seeded("llama"), kernels="interpret", check_kernels=False, **SMALL)
    assert "KERNELS NOT CHECKED" in log.text


def test_a_crash_blames_its_own_kernel_and_replaces_nothing(plant):
    def crashes(kernel, **arguments):
        raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access was encountered")

    plant("route", crashes)
    with pytest.raises(StartupError, match=r"crashed the GPU. The triton kernel for route .* Use --kernels xla"):
        check_kernels([ROUTE], INTERPRET, jax.devices()[0], may_replace=True)


def test_a_kernel_that_hangs_ends_the_check_and_is_named(plant, monkeypatch):
    released = threading.Event()

    def hangs(kernel, **arguments):
        io_callback(lambda: released.wait(60) and None, None)
        return kernel(**arguments)

    plant("route", hangs)
    monkeypatch.setattr(kernel_check, "_CPU_RUN_SECONDS", 0.05)
    try:
        with pytest.raises(StartupError, match=r"hung. The triton kernel for route did not finish .* --kernels xla"):
            check_kernels([ROUTE], INTERPRET, jax.devices()[0], may_replace=True)
    finally:
        released.set()


@pytest.mark.parametrize("racing", [pytest.param(False, marks=slow), True])
def test_a_long_prefill_must_give_the_same_bits_at_each_run(plant, monkeypatch, racing):
    """One bit of one late token differs, in the second run. No reference follows that token."""
    runs = itertools.count()

    def races(kernel, **arguments):
        out, state = kernel(**arguments)
        flip = io_callback(lambda: np.uint16(racing and next(runs) == 1), jax.ShapeDtypeStruct((), np.uint16))
        return out.at[250, 0, 0].set((out[250, 0, 0].view(np.uint16) ^ flip).view(BF16)), state

    plant("gated_delta", races)
    monkeypatch.setattr(DeltaCall, "steps", lambda *_: [Step(256)])
    (outcome,) = compare([DeltaCall(BF16, 96, 1, 32, 32)], INTERPRET, jax.devices()[0])
    assert (outcome.error < outcome.call.tolerance, outcome.passed) == (True, not racing)
    assert ("other results each time" in outcome.problem) == racing


@slow
@pytest.mark.parametrize(
    ("backend", "tokens"), [(Backend("xla"), 256), pytest.param(Backend("interpret", 100), 2048, marks=heavy)]
)
def test_sound_kernels_pass_a_step_as_a_gpu_gets_it(monkeypatch, backend, tokens):
    """Its tokens and experts repeat, and a prompt fills it."""
    tower = AttentionCall(BF16, 2, 2, 72, 16, None, 72**-0.5, 256, two_way=True)
    share = dataclasses.replace(MIXTURE, experts=32, dim=256, partial=True)
    calls = [SLIDING, tower, LINEAR, share, DELTA, CONV, WRITE, NORM, ROUTE]
    for kind in set(map(type, calls)):
        monkeypatch.setattr(kind, "steps", lambda *_: [Step(tokens)])
        monkeypatch.setattr(kind, "xla_is_reference", False)
    outcomes = compare(calls, backend, jax.devices()[0])
    assert [each for each in outcomes if not (each.passed and each.error <= each.call.tolerance / 2)] == []
    assert len(outcomes) == 9


@pytest.mark.parametrize(
    ("calls", "sizes"),
    [
        ([SHARED, LINEAR], (16, 64, 128)),
        *(([dataclasses.replace(MIXTURE, experts=count)], (16, 32, 64, 128)) for count in (128, 256)),
    ],
)
def test_a_gpu_checks_every_tile_of_the_products(monkeypatch, calls, sizes):
    module = importlib.import_module("pallas_kernels.matmul.triton")
    tiles, choose = [], module.choose_tile

    def stop_at_the_choice(*arguments):
        tiles.append(choose(*arguments))
        raise LookupError

    monkeypatch.setattr(module, "choose_tile", stop_at_the_choice)
    for call in calls:
        for step in call.steps(INTERPRET, is_gpu=True):
            with pytest.raises(LookupError):
                trace_on_device(call, step, INTERPRET)
    assert set(tiles) == {tile for tile in FP8[INTERPRET.capability] if tile.tokens in sizes}


@pytest.mark.parametrize(
    ("call", "module", "constant", "expected"),
    [
        (dataclasses.replace(MIXTURE, experts=128), "matmul", "PLAN", {"by pair", "by expert", "listed", "sorted"}),
        (CONV, "causal_conv", "TILED", {False, True}),
        (WRITE, "kv_write", "P", {1, 6}),
    ],
    ids=["experts", "convolution", "terms"],
)
def test_a_gpu_checks_every_form_of_a_kernel(monkeypatch, call, module, constant, expected):
    module, forms = importlib.import_module(f"pallas_kernels.{module}.triton"), set()

    def record(*_, out_types, **constants):
        if constant in constants:
            forms.add(getattr(constants[constant], "terms", constants[constant]))
        return [jnp.zeros(each.shape, each.dtype) for each in out_types]

    monkeypatch.setattr(module, "launch", record)
    for step in call.steps(INTERPRET, is_gpu=True):
        trace_on_device(call, step, INTERPRET)
    assert forms == expected


@heavy
def test_sound_kernels_pass_the_smallest_steps_that_a_gpu_gets(monkeypatch):
    mixture = dataclasses.replace(MIXTURE, experts=32, dim=256)
    calls = [mixture, dataclasses.replace(mixture, experts=16, partial=True), dataclasses.replace(CONV, channels=256)]
    smallest = {call: [each for each in call.steps(INTERPRET, is_gpu=True) if each.tokens < 16] for call in calls}
    for kind in (MoeCall, ConvCall):
        monkeypatch.setattr(kind, "steps", lambda call, *_: smallest[call])
    outcomes = compare(calls, INTERPRET, jax.devices()[0])
    assert [each.passed and each.error <= each.call.tolerance / 2 for each in outcomes] == [True] * len(calls)


@slow
def test_auto_replaces_it_loudly_and_gives_the_right_tokens(plant, seeded, log, monkeypatch):
    plant("attention", one_nan)
    monkeypatch.setattr(device, "choose_backend", lambda kernels: INTERPRET)  # as auto chooses Triton on a GPU
    with log.at_level("INFO", "jaxserve"):
        llm = LLM(seeded("llama"), **SMALL)
    assert any("attention gives NaN" in record.message for record in log.records if record.levelname == "WARNING")
    assert "attention=xla kv_write=triton" in log.text
    check_cases(llm, golden_cases("llama")[:1], ignore_eos=True)
    metrics = Metrics(EngineConfig(), "llama", llm._local.engine.limits, lambda _: Stats()).render().decode()
    assert 'vllm:replaced_kernels{engine="0",model_name="llama"} 1.0' in metrics


def test_a_kernel_that_fails_on_another_host_is_replaced_here_too(log):
    rounds = iter([{"route": "It is wrong."}, {}])
    backend = check_kernels(
        [ROUTE], INTERPRET, jax.devices()[0], may_replace=True, gather=lambda own: [own, next(rounds)]
    )
    assert backend == INTERPRET.replacing("route", "xla")
    assert "On host 1: It is wrong." in log.text


def test_start_up_stops_when_no_kernel_is_left(plant, monkeypatch):
    plant("linear", raises)
    monkeypatch.setattr("pallas_kernels.matmul.xla.matmul", lambda x, weight, *_: jnp.zeros((len(x), 1024)))
    with pytest.raises(StartupError, match=r"xla kernel for linear differs .* No other kernel"):
        check_kernels([LINEAR], INTERPRET, jax.devices()[0], may_replace=True)


@slow
@pytest.mark.parametrize(
    ("name", "split"),
    [("B", {}), ("C", {"tensor_parallel_size": 8}), ("C", {"tensor_parallel_size": 4, "enable_expert_parallel": True})],
)
def test_the_check_calls_each_kernel_as_the_model_does(plant, monkeypatch, shared_models, name, split):
    """All agree but the counts of tokens, pages and sequences, and how a product's partial sums are laid out."""
    setup, seen = SETUPS[name]._replace(options=SETUPS[name].options | split), set()

    def record(kernel, batch=None, **arguments):
        def essence(name, leaf):
            if not isinstance(leaf, jax.Array | np.ndarray | PartialSums):
                return leaf
            if isinstance(leaf, PartialSums):
                return leaf.shape[1:]
            by_token = (
                "x",
                "side_x",
                "q",
                "qkv",
                "experts",
                "weights",
                "cos",
                "sin",
                "slots",
                "logits",
                "peaks",
                "rules",
            )
            return leaf.shape[name in ("pool", "page_table", "state", "drafts", "homes", *by_token) :], leaf.dtype

        described = {
            name: jax.tree.map(
                lambda leaf, name=name: essence(name, leaf), x, is_leaf=lambda x: isinstance(x, PartialSums)
            )
            for name, x in arguments.items()
            if name != "decoding"
        }
        seen.add((kernel.__name__, repr(described)))
        return kernel(**arguments, **{"batch": batch} if batch else {})

    for operation in KERNELS:
        plant(operation, record)
    programs = setup.programs(shared_models, setup.period)[2]
    for tokens in (16, 128):  # The products of larger steps have other kernels.
        programs.forward.whole.trace(tokens)
        if programs.propose.sizes:
            programs.propose.trace(tokens)
    if programs.tower:
        programs.tower.layer.trace(programs.tower.ladder.sizes[0])
        programs.tower.begin.trace(programs.tower.ladder.sizes[0])
    programs.draw.trace(1)
    served, seen = seen, set()
    for call in recorded_calls(setup, shared_models):
        trace_on_device(call, Step(16), setup.device.backend)
    assert served == seen
    assert len(served) >= 4


@heavy
@pytest.mark.parametrize("name", SETUPS)
def test_the_check_compiles_for_each_setups_gpu_and_needs_little_memory(shared_models, name):
    setup = SETUPS[name]
    backend = setup.device.backend
    array = functools.partial(abstract, gpu_mesh(backend.capability, cuda=setup.cuda))
    for call in recorded_calls(setup, shared_models):
        for step in call.steps(backend, is_gpu=True):
            memory = trace_on_device(call, step, backend, array).lower().compile().memory_analysis()
            assert memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes < 3 << 29
