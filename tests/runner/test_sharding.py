"""One model across several CPU devices."""

import concurrent.futures
import gc
import json
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from devtools.server import SMALL, as_flags
from devtools.shapes import LLAMA_8B, published_config
from jaxserve import LLM, SamplingParams, StartupError
from jaxserve.config import EngineConfig
from jaxserve.models import build_model
from jaxserve.runner.hosts import Hosts
from jaxserve.startup import device
from jaxserve.weights.loading import weight_bytes
from jaxserve.weights.split import Split
from jaxserve.weights.tensors import TensorFiles
from tests.support.expected import check_cases, golden_cases
from tests.support.server import running_server

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "size", "whole_experts", "kernels"),
    [
        ("llama_biased", 4, False, "xla"),  # fault X2: two KV heads
        ("qwen3_5_moe_fp8", 4, False, "native"),  # fault X1: a quarter of an FP8 block
        pytest.param("qwen3_5_moe_fp8", 2, True, "interpret", marks=[slow, pytest.mark.triton]),
        pytest.param("qwen3_moe", 2, True, "native", marks=slow),
        pytest.param("gemma4_moe", 4, True, "xla", marks=slow),
        pytest.param("gemma4_e2b", 2, False, "native", marks=slow),
    ],
)
def test_a_split_model_gives_its_goldens(seeded, log, name, size, whole_experts, kernels):
    llm = LLM(seeded(name), tensor_parallel_size=size, enable_expert_parallel=whole_experts, kernels=kernels, **SMALL)
    assert f"split across {size} devices. They are CPU devices" in log.text
    check_cases(llm, golden_cases(name), ignore_eos=True)
    for program in llm._local.engine.runner._programs.all():
        assert not any("all-to-all" in compiled.as_text() for compiled in program.compiled.values())


def test_each_device_reads_only_its_slice(seeded, monkeypatch):
    read, sizes = TensorFiles.read, {}

    def record(files, name, index=()):
        tensor = read(files, name, index)
        sizes.setdefault(name.split("layers.1.")[-1], []).append(tensor.size / np.prod(files.layout[name].shape))
        return tensor

    monkeypatch.setattr(TensorFiles, "read", record)
    LLM(seeded("llama_biased"), tensor_parallel_size=4, **SMALL)
    for name in ("model.embed_tokens", "self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"):
        assert sizes[f"{name}.weight"] == [1 / 4] * 4
    assert (sizes["self_attn.k_proj.weight"], sizes["input_layernorm.weight"]) == ([1 / 2] * 4, [1])


def test_an_impossible_split_is_refused_before_the_weights_are_opened(edited):
    folder = edited("llama")
    for weights in folder.glob("*.safetensors"):
        weights.unlink()
    with pytest.raises(
        StartupError, match=r"size 4 cannot divide this model's 6 heads. The sizes that work are 1, 2\."
    ):
        LLM(folder, tensor_parallel_size=4)
    with pytest.raises(StartupError, match="--enable-expert-parallel needs a model with experts"):
        LLM(folder, tensor_parallel_size=2, enable_expert_parallel=True)


@pytest.mark.parametrize("whole_experts", [False, True])
def test_the_published_fp8_model_divides_between_eight_devices(shared_models, whole_experts):  # fault X1
    config = published_config(shared_models, "Qwen3.5-35B-A3B-FP8")
    share = weight_bytes(build_model(config, split=Split(8, whole_experts))) / weight_bytes(build_model(config))
    assert 1 / 8 < share < 1.02 / 8


def test_a_vocabulary_that_does_not_divide_stays_whole():
    model = build_model(LLAMA_8B | {"num_hidden_layers": 1, "vocab_size": 32001}, split=Split(4))
    assert model.split.shape(model.lm_head.matrix.values.sources[0].dims) == (32001, 4096)


def test_a_second_engine_may_have_another_size_and_the_first_gives_its_memory_back(seeded):
    def held():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays())

    before, cases = held(), golden_cases("llama_biased")
    llm = LLM(seeded("llama_biased"), **SMALL)
    check_cases(llm, cases, ignore_eos=True)
    assert held() > before + (1 << 20)
    llm = LLM(seeded("llama_biased"), tensor_parallel_size=4, **SMALL)
    check_cases(llm, cases, ignore_eos=True)
    assert held() <= before  # This counts the default client's arrays, and the second engine has a client of its own.


def test_a_setting_that_comes_after_jax_has_started_is_an_error(monkeypatch):
    jax.devices()
    config = EngineConfig(nnodes=2, tensor_parallel_size=2)
    with pytest.raises(StartupError, match="--nnodes cannot apply, because JAX has already started"):
        device.open_devices(config, Hosts(config))

    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    gpu = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 40 << 30, "bytes_in_use": 0})
    assert device._gpu_memory(gpu, EngineConfig(gpu_memory_utilization=0.25)) == 19 << 30  # CUDA has the rest.
    with pytest.raises(StartupError, match=r"gpu_memory_utilization=0.8 cannot apply, because JAX has already started"):
        device._gpu_memory(gpu, EngineConfig(gpu_memory_utilization=0.8))


@slow
def test_nothing_compiles_under_traffic_on_two_devices(seeded):  # fault C2
    features = [
        {"logprobs": 2},
        {"frequency_penalty": 0.5, "temperature": 0.8, "top_k": 5},
        {"structured_outputs": {"regex": "[a-z]+"}},
        {"prompt_logprobs": 1, "top_p": 0.5, "min_tokens": 2},
    ]
    with (
        running_server(seeded("llama"), "-tp", 2, *as_flags(SMALL)) as server,
        concurrent.futures.ThreadPoolExecutor(8) as pool,
    ):
        for batch in range(1, 9):
            bodies = [{"prompt": [at + 3] * (5 * at + 1), **features[(at + batch) % 4]} for at in range(batch)]
            list(pool.map(lambda body: server.post("/v1/completions", **body), bodies))
        assert server.metric("request_success_total", finished_reason="length") > 0
        assert server.metric("compilations_after_warmup_total") == 0


@slow
def test_setup_b_gives_the_scripted_answers_and_the_server_the_same_tokens(shared_models):
    path = str(shared_models / "talking" / "gemma4-31b-like")
    scripts = {case["name"]: case for case in json.loads(Path(path, "expected.json").read_text())}
    cases = [scripts[f"{name}/default"] for name in ("poem", "quantum", "python_rust")]
    prompts = [case["request"]["messages"][0]["content"] for case in cases]
    assert prompts[0] == "Write a short poem about the ocean."

    llm = LLM(
        model=path,
        trust_remote_code=True,
        tensor_parallel_size=4,
        dtype="auto",
        gpu_memory_utilization=0.90,
        max_model_len=4096,
    )
    outputs = llm.generate(prompts, SamplingParams(temperature=0.7, top_p=0.95, max_tokens=512))
    config = Path(__file__).parents[2] / "configs" / "gemma-4-31b.yaml"
    with running_server(path, "--config", config, "--enforce-eager") as server:
        assert "split across 4 devices" in server.log_file.read_text()
        for prompt, case, output in zip(prompts, cases, outputs, strict=True):
            assert (output.prompt, output.outputs[0].text) == (prompt, case["expect"]["content"])
            sampling = {"temperature": 0.7, "top_p": 0.95, "return_token_ids": True}
            (choice,) = server.post("/v1/chat/completions", messages=case["request"]["messages"], **sampling)["choices"]
            assert choice["token_ids"] == output.outputs[0].token_ids == case["output_token_ids"]
