"""Published models in 4 bits, at their real widths: what a decode step moves, and that they fit one RTX 5090."""

import json
import math

import numpy as np
import pytest

from devtools import null_driver
from devtools.gpu_programs import gpu_programs
from devtools.launches import compile_launches
from devtools.server import running_server
from devtools.shapes import LLAMA_8B, published_config, weightless_checkpoint
from devtools.step_costs import Costs
from jaxserve.commands.plan import describe_gpu, plan_deployment
from jaxserve.config import EngineConfig
from jaxserve.config.gpus import GPUS
from jaxserve.weights.matrix import StoredMatrix
from jaxserve.weights.naming import find
from jaxserve.weights.tensors import NUMPY_TYPES
from jaxserve.weights.weight import part_bytes, stored_tensors

slow, heavy = pytest.mark.slow, pytest.mark.heavy
MOST_TRAFFIC = 1.15  # times the bytes that the checkpoint stores

GEMMA, QWEN = "gemma-4-31B-it", "Qwen3.5-35B-A3B"
PERIODS = {GEMMA: 6, QWEN: 4}
# Each with the tiny checkpoint that has the `quantization_config` of one of its releases.
RELEASES = [(GEMMA, "gemma4_ct_w4a16_qat"), (QWEN, "qwen3_5_moe_gptq"), (QWEN, "qwen3_5_moe_ct_nvfp4")]


def quantisation(shared_models, like):
    config = json.loads((shared_models / "quantised" / like / "config.json").read_text())
    return {"quantization_config": config["quantization_config"]}


def checkpoint(shared_models, name, like, folder, layers=None):
    weightless_checkpoint(shared_models, name, folder)
    config = published_config(shared_models, name, layers) | quantisation(shared_models, like)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def growth(matrix, split):
    """Its bytes on the device, over those in the checkpoint."""
    tensors = (each for source in matrix.values.sources for each in stored_tensors(matrix.values, source))
    stored = sum(math.prod(each.shape) * np.dtype(NUMPY_TYPES[each.dtypes[0]]).itemsize for each in tensors)
    return part_bytes(matrix, split) / stored


def check_decode_step(whole, part, tokens):
    model, _, programs = gpu_programs(whole, part, describe_gpu(EngineConfig(), "rtx5090"), language_model_only=True)
    compiled = compile_launches(programs.forward.whole.lower(tokens))
    costs, matrices = Costs(model, compiled, tokens), [matrix for _, matrix in find(model, StoredMatrix)]
    moved = costs.traffic().ratio * max(growth(matrix, model.split) for matrix in matrices)
    print(f"moves {moved:.3f} times the stored bytes; launches {costs.launches()}")
    assert any(matrix.values.packing and matrix.values.packing.layout.bits == 4 for matrix in matrices)
    assert 1 <= moved <= MOST_TRAFFIC
    assert (compiled.thunks, costs.moved_weights(), costs.spills()) == (["CommandBuffer"], [], {})


@pytest.mark.triton
@pytest.mark.optimised
@pytest.mark.usefixtures("no_compile_cache")
@pytest.mark.parametrize(
    "stored_as",
    [
        pytest.param({"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}, marks=slow),
        pytest.param({"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}, marks=heavy),
    ],
    ids=["zero points", "activation order"],
)
def test_a_decode_step_moves_little_more_than_the_stored_bytes(stored_as):
    config = LLAMA_8B | {"quantization_config": stored_as}
    check_decode_step(config, config | {"num_hidden_layers": 2}, 1)


@heavy
@pytest.mark.triton
@pytest.mark.optimised
@pytest.mark.usefixtures("no_compile_cache")
@pytest.mark.parametrize(
    ("name", "like", "tokens"), [(*RELEASES[0], 1), (*RELEASES[0], 64), (*RELEASES[1], 1), (*RELEASES[2], 64)]
)
def test_so_does_a_period_of_a_published_model(shared_models, name, like, tokens):
    configs = (published_config(shared_models, name, depth) for depth in (None, PERIODS[name]))
    check_decode_step(*(config | quantisation(shared_models, like) for config in configs), tokens)


@pytest.mark.parametrize(("name", "like"), RELEASES[:2])
def test_plan_fits_it_on_one_rtx_5090(shared_models, tmp_path, name, like):
    model = checkpoint(shared_models, name, like, tmp_path / "model")
    plan = plan_deployment(EngineConfig(model=model, max_model_len=16384), "rtx5090")
    assert (plan.fits, plan.problem, plan.devices) == (True, None, 1)
    assert (plan.why_no_images is None) == (name == GEMMA)  # Qwen's tower would leave room for a dozen requests.


@heavy
@pytest.mark.triton
@pytest.mark.parametrize("depth", ["period", "full"])
@pytest.mark.parametrize(("name", "like"), RELEASES[:2])
def test_it_starts_on_one_rtx_5090_and_answers(shared_models, tmp_path, name, like, depth):
    model = checkpoint(shared_models, name, like, tmp_path / "model", PERIODS[name] if depth == "period" else None)
    env = null_driver.environment(tmp_path, "rtx5090", busy_us=500) | {"NULL_GPU_REPORT": str(tmp_path / "report")}
    flags = "--max-model-len=16384", "--load-format=dummy", "--no-check-kernels", "--enforce-eager"
    with running_server(model, *flags, env=env, patience=3000) as server:
        for length in (8, 4000):
            reply = server.sdk.completions.create(model=model, prompt=[7] * length, max_tokens=8, temperature=0)
            assert reply.usage.completion_tokens == 8
        allowed = GPUS["rtx5090"].memory * EngineConfig().gpu_memory_utilization
        assert null_driver.counts_in(tmp_path / "report")["peak bytes"] <= allowed
