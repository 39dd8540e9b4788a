"""The GPU path from start to finish, on XLA's real runtime and a driver that computes nothing."""

import copy
import json
import os
import shlex
import subprocess
import sys

import pytest

from devtools import null_driver
from devtools.gpu_programs import MTP, SETUPS
from devtools.null_driver.steps import GREEDY, SAMPLED, count_steps
from devtools.seeded.adapters import make_adapter
from devtools.seeded.drafts import SPECS as DRAFTS
from devtools.server import running_server
from devtools.shapes import weightless_checkpoint
from jaxserve.config.gpus import GPUS
from tests.support import compiling
from tests.support.images import image_cases

pytestmark = pytest.mark.triton
slow, heavy = pytest.mark.slow, pytest.mark.heavy
DEPTHS = [pytest.param("period", marks=slow), pytest.param("full", marks=heavy)]

COMMANDS = {
    "A": """{} --tensor-parallel-size 1 --max-model-len 8192 --gpu-memory-utilization 0.8 --reasoning-parser qwen3
        --enable-auto-tool-choice --tool-call-parser qwen3_coder --enable-prefix-caching --enforce-eager""",
    "C": """--model {} --served-model-name Qwen3.5-35B-A3B --max-num-seqs 128 --max-model-len 262144
        --gpu-memory-utilization 0.45 --mm-encoder-tp-mode data --mm-processor-cache-type shm --reasoning-parser qwen3
        --tensor-parallel-size 1 --disable-fastapi-docs --enable-auto-tool-choice --tool-call-parser qwen3_coder
        --speculative-config '{{"method": "mtp", "num_speculative_tokens": 1}}'""",
}
SMALL_CARD, PERIOD_CARD = 6, 20  # GiB, for the seeded models and for one period of layers
NOTHING_COMPUTES = "--load-format", "dummy", "--no-check-kernels"
SETUP_B = """
import json, sys
from jaxserve import LLM, SamplingParams
from devtools.null_driver import counts
llm = LLM(model=sys.argv[1], trust_remote_code=True, tensor_parallel_size=4, dtype="auto", gpu_memory_utilization=0.90,
          max_model_len=4096, load_format="dummy", check_kernels=False)
communicators = counts()["ncclCommInitRankConfig"]
sampling = SamplingParams(temperature=0.7, top_p=0.95, max_tokens=512)
(output,) = llm.generate(["Write a short poem about the ocean."], sampling)
print(json.dumps([len(output.outputs[0].token_ids), communicators, counts()]))
"""
CROWDED = """
import json, sys
from jaxserve import LLM
from jaxserve.engine.request import Request, Sampling
from devtools.null_driver import counts
options = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 16, "tensor_parallel_size": 2}
engine = LLM(sys.argv[1], dtype="bfloat16", check_kernels=False, **options)._local.engine
for turn in range(3):  # The first two compile and record, which lets the cards catch up.
    prompt = list(range(turn + 1, turn + 81))
    engine.add(Request(4 * turn, prompt, Sampling(3)))
    for _ in range(4):
        engine.step()
    for at in (1, 2, 3):
        engine.add(Request(4 * turn + at, prompt[: 16 * at] + [at], Sampling(3, logit_bias={at: 5.0})))
    while engine.busy:
        engine.step()
print(json.dumps([engine.stats().prefix_hits, counts()]))
"""
TWO_ENGINES = """
import json, sys
from jaxserve import LLM, SamplingParams
from devtools.null_driver import counts
for _ in range(2):
    llm = LLM(sys.argv[1], dtype="bfloat16", check_kernels=False, **json.loads(sys.argv[2]))
    (output,) = llm.generate({"prompt_token_ids": [1, 2]}, SamplingParams(max_tokens=1, ignore_eos=True))
    print(len(output.outputs[0].token_ids))
print(counts()["peak bytes"])
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return tmp_path_factory.mktemp("driver")


def prepare(driver, shared_models, folder, name, depth):
    setup = SETUPS[name]
    major, minor, _ = map(int, setup.cuda.split("."))
    cards = setup.options.get("tensor_parallel_size", 1)
    gib = PERIOD_CARD if (name, depth) == ("B", "period") else None
    env = null_driver.environment(driver, setup.gpu, cards, cuda=1000 * major + 10 * minor, busy_us=500, gib=gib)
    model = weightless_checkpoint(shared_models, setup.model, folder, setup.period if depth == "period" else None)
    return model, env, int(env["NULL_GPU_BYTES"]) * setup.options["gpu_memory_utilization"]


def run_python(program, *arguments, env):
    done = subprocess.run([sys.executable, "-c", program, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def ask(server, **way):
    served, question = server.sdk.models.list().data[0].id, [{"role": "user", "content": "Tell me the result. 7+2"}]
    reply = server.sdk.chat.completions.create(model=served, messages=question, max_tokens=24, **way)
    assert reply.usage.completion_tokens == 24 * way.get("n", 1)


def check_nothing_is_left_to_do(server, report, images=()):
    ready = null_driver.counts_in(report)
    for case in images:
        server.post("/v1/chat/completions", messages=case["messages"], max_tokens=2)
    ask(server, temperature=1.0, top_p=0.95)
    ask(server, temperature=0)
    ask(server, extra_body={"top_k": 20}, n=5)
    ask(server, presence_penalty=1, logprobs=True, n=70)
    ask(server, extra_body={"min_tokens": 24})
    after, firsts = null_driver.counts_in(report), ("cuModuleLoadData", "cuGraphInstantiateWithFlags")
    assert server.metric("compilations_after_warmup_total") == 0
    assert after["cuGraphLaunch"] > ready["cuGraphLaunch"]
    assert [after[call] for call in firsts] == [ready[call] for call in firsts]


@pytest.mark.parametrize(
    ("name", "depth"),
    [pytest.param("C", "period", marks=heavy), *(pytest.param(name, "full", marks=heavy) for name in COMMANDS)],
)
def test_a_setup_starts_from_its_command_answers_and_stops(driver, shared_models, tmp_path, name, depth):
    model, env, allowed = prepare(driver, shared_models, tmp_path / "model", name, depth)
    env["NULL_GPU_REPORT"] = str(report := tmp_path / "report")
    flags = [*shlex.split(COMMANDS[name].format(model)), *NOTHING_COMPUTES]
    if (name, depth) == ("C", "period"):  # Even at this depth, its 74 programs would take a sixth of CI's time.
        flags.append("--enforce-eager")
    with running_server(*flags, env=env, patience=3000) as server:
        assert server.http.get("/health").status_code == 200
        if "--enforce-eager" in flags:
            ask(server, temperature=1.0, top_p=0.95)
        else:
            check_nothing_is_left_to_do(server, report)
        after = null_driver.counts_in(report)
        assert 0.9 * allowed < after["peak bytes"] <= allowed
        assert after["uploads overwritten"] == 0
        engine = server.engine
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert not engine.is_running()
        assert "Traceback" not in server.log_file.read_text()


@heavy
@pytest.mark.parametrize("name", ["llama", "gemma4_moe_images"])
def test_a_server_that_is_ready_has_run_every_program(driver, seeded, tmp_path, name):
    env = null_driver.environment(driver, busy_us=500) | {"NULL_GPU_REPORT": str(tmp_path / "report")}
    flags = "--dtype=bfloat16", "--max-num-batched-tokens=4", "--max-model-len=256", "--no-check-kernels"
    with running_server(seeded(name), *flags, env=env) as server:
        check_nothing_is_left_to_do(server, tmp_path / "report", image_cases(name)[:1] if "images" in name else ())


@heavy
def test_loading_an_adapter_into_a_ready_server_compiles_and_records_nothing(driver, seeded, tmp_path):
    env = null_driver.environment(driver, busy_us=500) | {"NULL_GPU_REPORT": str(tmp_path / "report")}
    flags = "--dtype=bfloat16", "--max-num-batched-tokens=4", "--max-model-len=256", "--no-check-kernels"
    modules = [f"{kind}={make_adapter('llama', kind, tmp_path / kind)}" for kind in ("all", "qv")]
    with running_server(seeded("llama"), *flags, "--enable-lora", "--lora-modules", *modules, env=env) as server:
        ready = null_driver.counts_in(tmp_path / "report")
        for model in ("all", "qv", "all"):
            server.post("/v1/completions", model=model, prompt="a", max_tokens=24, ignore_eos=True)
        after, firsts = null_driver.counts_in(tmp_path / "report"), ("cuModuleLoadData", "cuGraphInstantiateWithFlags")
        assert [after[call] for call in firsts] == [ready[call] for call in firsts]
        assert after["uploads overwritten"] == server.metric("compilations_after_warmup_total") == 0


@pytest.mark.parametrize("depth", DEPTHS)
def test_setup_b_starts_nccl_on_four_cards_and_answers(driver, shared_models, tmp_path, depth):
    model, env, allowed = prepare(driver, shared_models, tmp_path / "model", "B", depth)
    tokens, communicators, calls = json.loads(run_python(SETUP_B, model, env=env).stdout.splitlines()[-1])
    assert tokens == 512
    assert communicators == calls["ncclCommInitRankConfig"] == 4
    assert 0.9 * allowed < calls["peak bytes"] <= allowed


EVERY_CASE = [(1, SAMPLED), (64, GREEDY), (1, GREEDY), (64, SAMPLED)]  # Each compiles the whole step again.


@pytest.mark.parametrize(
    ("layers", "cards", "options", "cases"),
    [
        pytest.param(4, 1, MTP, [(1, SAMPLED)], id="drafts-period", marks=slow),
        pytest.param(4, 2, {}, [(64, GREEDY)], id="two cards-period", marks=slow),
        pytest.param(24, 1, {}, EVERY_CASE, id="plain-full", marks=heavy),
        pytest.param(24, 1, MTP, EVERY_CASE, id="drafts-full", marks=heavy),
        pytest.param(24, 2, {}, EVERY_CASE, id="two cards-full", marks=heavy),
    ],
)
def test_a_steady_step_is_one_replay(driver, shared_models, tmp_path, layers, cards, options, cases):
    model = weightless_checkpoint(shared_models, "Qwen3.5-2B", tmp_path / "model", layers)
    env = null_driver.environment(driver, "h100", cards, busy_us=500, gib=PERIOD_CARD if layers == 4 else None)
    # XLA captures each collective anew for every launch, whatever the addresses, lest only some of the ranks do.
    collectives = 0 if cards == 1 else 2 * layers + 2
    for step in count_steps(model, env, options | {"tensor_parallel_size": cards}, cases):
        launches = step["downloads"]  # by the host, to all cards
        assert 0 < launches == step["uploads"] <= cards
        assert (step["node updates"], step["graphs recorded"]) == (collectives * launches, 0)
        assert step["graph launches"] == cards
        assert step["loose kernels"] <= 4 * launches


@pytest.mark.parametrize(
    ("name", "cards"),
    [
        pytest.param("llama", 1, marks=slow),
        pytest.param("qwen3_5_moe_fp8", 1, marks=heavy),
        pytest.param("llama", 2, marks=heavy),
    ],
)
def test_a_steady_step_with_adapters_is_one_replay(driver, seeded, tmp_path, name, cards):
    folders = [None, *(str(make_adapter(name, kind, tmp_path / kind)) for kind in ("all", "qv"))]
    options = {
        "enable_lora": True,
        "max_loras": 2,
        "max_model_len": 256,
        "dtype": "bfloat16",
        "tensor_parallel_size": cards,
    }
    env = null_driver.environment(driver, "h100", cards, busy_us=500, gib=SMALL_CARD)
    (step,) = count_steps(seeded(name), env, options, [(3, GREEDY | {"adapters": folders})])
    launches, collectives = step["downloads"], 0 if cards == 1 else 2 * 2 + 2  # as many as without adapters
    assert 0 < launches == step["uploads"] <= cards
    assert (step["node updates"], step["graphs recorded"], step["graph launches"]) == (collectives * launches, 0, cards)
    assert step["loose kernels"] <= 4 * launches


@heavy
@pytest.mark.parametrize("name", ["gemma4_e2b_assistant", "gemma4_e2b_eagle3"])
def test_a_steady_step_with_a_draft_model_is_one_replay(driver, edited, tmp_path, name):
    """The vocabulary and the clusters have their real sizes, at which XLA might search them in another way."""
    model, vocab = edited("gemma4_e2b"), {"vocab_size": 262144}
    target, draft = json.loads((model / "config.json").read_text()), copy.deepcopy(DRAFTS[name].config)
    target["text_config"] |= vocab | {"vocab_size_per_layer_input": 262144}
    draft.get("text_config", draft).update(vocab)
    draft |= {"draft_vocab_size": 32000, "num_centroids": 2048, "centroid_intermediate_top_k": 32}
    for folder, config in ((model, target), (tmp_path, draft)):
        (folder / "config.json").write_text(json.dumps(config))
    options = {
        "speculative_config": {"model": str(tmp_path), "adaptive": False},
        "max_model_len": 256,
        "max_num_seqs": 4,
    }
    (step,) = count_steps(model, null_driver.environment(driver, "h100", 1, busy_us=500), options, [(2, GREEDY)])
    assert (step["node updates"], step["graphs recorded"], step["graph launches"]) == (0, 0, 1)
    assert step["loose kernels"] <= 4 * step["downloads"]


@slow
def test_no_upload_is_overwritten_while_it_waits_in_a_cards_queue(driver, seeded):
    env = null_driver.environment(driver, count=2, busy_us=50_000, gib=SMALL_CARD)
    hits, calls = json.loads(run_python(CROWDED, seeded("llama"), env=env).stdout)
    assert hits >= 3 * (16 + 32 + 48)
    assert (calls["uploads overwritten"], calls["late uploads"] > 50) == (0, True)


@slow
def test_a_wrong_sum_between_cards_stops_start_up(driver, tmp_path):
    program = "import jax\nfrom jaxserve.startup.collectives import *\n"
    program += "start_collectives(jax.sharding.Mesh(jax.devices(), (MESH_AXIS,)), check=True)"
    on_cpu = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    run_python(program, env=on_cpu)
    env = null_driver.environment(driver, count=2, gib=SMALL_CARD) | {"NULL_GPU_REPORT": str(tmp_path / "report")}
    with pytest.raises(AssertionError, match=r"wrong sum\. The NVIDIA H100 .* does not compute"):
        run_python(program, env=env)
    assert null_driver.counts_in(tmp_path / "report")["ncclAllReduce"] >= 2  # and not XLA's own kernel


@pytest.mark.parametrize(
    "cache", [pytest.param("/dev/null/cache", marks=slow), pytest.param("nowhere://cache", marks=heavy)]
)
def test_engines_keep_to_their_share_of_a_card_and_an_odd_cache_costs_a_line(driver, seeded, cache):
    env = null_driver.environment(driver) | {"JAX_COMPILATION_CACHE_DIR": cache}
    env["XLA_FLAGS"] = ""  # It is the autotuner that fails on such a cache.
    env = compiling.without_caches(env)
    done = run_python(TWO_ENGINES, seeded("llama"), '{"gpu_memory_utilization": 0.5}', env=env)
    *tokens, peak = map(int, done.stdout.split())
    assert tokens == [1, 1]
    assert 0.48 < peak / GPUS["h100"].memory <= 0.5
    assert "Compiled programs are not kept" in done.stderr
    assert "Warning" not in done.stderr


@heavy
@pytest.mark.parametrize("name", ["qwen3_embedding", "qwen3_reranker"])
def test_pooling_compiles_nothing_after_warming_up(driver, seeded, name):
    flags = "--max-model-len=256", "--max-num-seqs=2", "--max-num-batched-tokens=16", *NOTHING_COMPUTES
    with running_server(seeded(name), *flags, env=null_driver.environment(driver, "h100", 1)) as server:
        assert len(server.post("/v1/rerank", query="why", documents=["a", "the sky " * 20, "b"])["results"]) == 3
        assert server.metric("compilations_after_warmup_total") == 0
