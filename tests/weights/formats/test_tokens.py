"""Each format gives what transformers gives for the weights as their publisher's library unpacks them."""

import json
import os
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from devtools.seeded import make_checkpoint
from devtools.server import SMALL
from jaxserve import LLM, SamplingParams
from tests.support.expected import TOLERANCE, check_cases, own_logprobs
from tests.support.images import QUICK, image_cases
from tests.support.quantised import QUANTISED, read_arrays, record

ONE_SIZE = SMALL | {"max_num_batched_tokens": 16}  # Compiling is most of the cost.
WAYS = {name: {"kernels": name} for name in ("native", "xla", "interpret")} | {"split": {"tensor_parallel_size": 2}}
IN_CI = {("gptq_4", "xla"), ("modelopt_nvfp4", "native"), ("gptq_4_act_order", "split")}
PUBLISHED = [
    "gemma4_ct_fp8_block",
    "gemma4_ct_w4a16_qat",
    "gemma4_moe_ct_fp8_dynamic",
    "gemma4_moe_modelopt_nvfp4",
    "llama_awq",
    "llama_ct_w4a16",
    "llama_ct_w8a8",
    "llama_gptq_act_order",
    "llama_modelopt_fp8_kv",
    "qwen3_5_auto_round",
    "qwen3_5_ct_w4a16_asym",
    "qwen3_5_moe_ct_nvfp4",
    "qwen3_5_moe_ct_w4a16",
    "qwen3_5_moe_gptq",
    "qwen3_5_moe_modelopt_mixed",
    "qwen3_moe_ct_w4a16",
]


def each_way(names):
    return [
        pytest.param(
            name,
            WAYS[way],
            id=f"{name}-{way}",
            marks=[pytest.mark.heavy] * ((name, way) not in IN_CI) + [pytest.mark.triton] * (way == "interpret"),
        )
        for name in names
        for way in WAYS
    ]


@pytest.mark.parametrize(("name", "options"), each_way(QUANTISED))
def test_seeded_checkpoints_give_their_goldens(quantised, name, options):
    recorded = record(name)
    llm = LLM(quantised(name), quantization=recorded["quantization"], **ONE_SIZE, **options)
    check_cases(llm, recorded["cases"], ignore_eos=True)


@pytest.mark.parametrize(("name", "options"), each_way(PUBLISHED))
def test_so_do_whole_exports_modelled_on_published_checkpoints(shared_models, name, options):
    """JAXSERVE_QUANTISED names another set of them."""
    folder = Path(os.environ.get("JAXSERVE_QUANTISED", shared_models / "quantised")) / name
    cases = json.loads((folder / "expected.json").read_text())["completions"]
    if options.get("kernels") == "interpret":  # Longer prompts would add only minutes of attention.
        cases = [case for case in cases if len(case["prompt_token_ids"]) < 48]
    check_cases(LLM(folder, **ONE_SIZE, **options), cases)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["ct_w4a16_asym", "fp8_while_loading"])
def test_so_do_whole_experts_with_a_quantised_draft_head(quantised, name):
    recorded, drafts = record(name), {"method": "mtp", "num_speculative_tokens": 1, "adaptive": False}
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "speculative_config": drafts}
    llm = LLM(quantised(name), quantization=recorded["quantization"], **ONE_SIZE, **options)
    check_cases(llm, recorded["cases"], ignore_eos=True)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["qwen3_5_images", "gemma4_moe_images"])
def test_a_quantised_vision_tower_sees_what_its_unpacked_twin_does(edited, tmp_path, name):
    folder = edited(name, config={"quantization_config": record("ct_fp8_channel")["quantization_config"]})
    twin = make_checkpoint(name, tmp_path / "twin")
    packed = read_arrays(*folder.glob("*.safetensors"))
    plain = dict(packed)
    for key in filter(re.compile(r".*(visual\.blocks.*(qkv|proj|fc\d)|_proj\.linear)\.weight").fullmatch, list(plain)):
        scales = np.abs(plain[key].astype(np.float32)).max(1, keepdims=True) / 448
        packed[key] = (plain[key].astype(np.float32) / scales).astype(ml_dtypes.float8_e4m3fn)
        packed |= {f"{key}_scale": scales, key.replace(".weight", ".input_scale"): np.ones(1, np.float32)}
        plain[key] = packed[key].astype(np.float32) * scales
    assert len(packed) > len(plain)
    replies = []
    for place, tensors in ((folder, packed), (twin, plain)):
        for path in place.glob("*safetensors*"):
            path.unlink()
        save_file(tensors, place / "model.safetensors")
        params = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
        (result,) = LLM(place, **QUICK).chat(image_cases(name)[0]["messages"], params, use_tqdm=False)
        replies.append(own_logprobs(result.outputs[0].token_ids, result.outputs[0].logprobs))
    assert replies[0] == pytest.approx(replies[1], abs=TOLERANCE)


@pytest.mark.heavy
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("name", "recorded", "flag"),
    [
        *((name, name, None) for name in ("bfloat16", "ct_w4a16", "auto_round", "ct_nvfp4", "ct_fp8_dynamic")),
        ("bfloat16", "ct_fp8_dynamic", "fp8"),
    ],
)
def test_quantised_smollm2_has_transformers_perplexity(name, recorded, flag):
    if not (folder := os.environ.get("JAXSERVE_QUANTISED_SMOLLM2")):
        pytest.skip("scripts/full-check perplexity makes these checkpoints")
    expected = json.loads(Path(folder, "perplexity.json").read_text())
    tokens, theirs = expected["tokens"], expected["figures"][recorded]["transformers"]
    sizes = {"max_model_len": len(tokens) + 1, "max_num_seqs": 1, "max_num_batched_tokens": 256}
    llm = LLM(Path(folder, name), dtype="float32", quantization=flag, **sizes)
    (result,) = llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1, prompt_logprobs=0))
    ours = np.exp(-np.mean(own_logprobs(tokens, result.prompt_logprobs)[1:]))
    print(f"{name}{f' -q {flag}' if flag else ''}: {ours:.4f}, and transformers {theirs:.4f}")
    assert ours == pytest.approx(theirs, rel=0.01)
