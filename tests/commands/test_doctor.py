import json
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from jaxserve.commands.cli import main
from jaxserve.commands.doctor import kernels, logits, machine
from jaxserve.commands.doctor.prompt import check_prompt
from jaxserve.commands.doctor.report import Report
from jaxserve.config import EngineConfig
from jaxserve.runner.hosts import Hosts
from jaxserve.startup import kernel_check, nvidia
from jaxserve.startup import sized as startup
from jaxserve.weights.hub import find_checkpoint
from pallas_kernels.matmul.check import BLOCK_FP8, LinearCall
from pallas_kernels.paged_attention import native


@pytest.fixture
def doctor(capsys, monkeypatch):
    monkeypatch.setattr(kernel_check, "_passed", {})

    def run(*flags):
        code = main(["doctor", *map(str, flags), "--json"])
        return code, json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def one_small_kernel(monkeypatch):
    call = LinearCall(jnp.dtype("float32"), 32, 32, BLOCK_FP8, "sums")
    monkeypatch.setattr(kernels, "typical_calls", lambda _: [call])


@pytest.mark.slow
def test_a_sound_model_passes_on_one_copy_of_its_weights(doctor, seeded, monkeypatch):
    monkeypatch.setattr(startup, "load_weights", load := mock.Mock(wraps=startup.load_weights))
    code, report = doctor(seeded("llama"), "--dtype", "float32", "-tp", 2)
    assert (code, report["ok"], report["failures"], load.call_count) == (0, True, [], 1)
    assert (report["versions"]["jax"], report["collective"]["devices"]) == (jax.__version__, 2)
    attention, *others = report["kernels"]
    assert {each["operation"] for each in others} == {"kv_write", "linear", "norm"}
    assert "heads=3 kv_heads=1" in attention["sizes"]
    assert (attention["error"] < attention["tolerance"], attention["ms"] > 0) == (True, True)
    assert 0 < report["logits"]["decode_error"] < report["logits"]["tolerance"] / 10


@pytest.mark.slow
def test_a_fault_that_only_decoding_has_shows_in_the_logits(doctor, seeded, monkeypatch):
    def forgets_when_decoding(q, *rest, window, attend=native.paged_attention, **how):
        return attend(q, *rest, window=8 if len(q) <= 16 else window, **how)

    monkeypatch.setattr(native, "paged_attention", forgets_when_decoding)
    code, report = doctor(seeded("llama"), "--dtype", "bfloat16")
    assert (code, [failure["check"] for failure in report["failures"]]) == (1, ["logits"])
    assert report["logits"]["prefill_error"] < report["logits"]["tolerance"] < report["logits"]["decode_error"]
    assert "--kernels xla" in report["failures"][0]["message"]


@pytest.mark.heavy
def test_without_a_model_it_checks_typical_sizes(doctor):
    code, report = doctor("--kernels", "xla")
    operations = {"attention", "moe", "gated_delta", "linear", "causal_conv", "lora"}
    assert (code, {row["operation"] for row in report["kernels"]}) == (0, operations)


@pytest.mark.usefixtures("one_small_kernel")
def test_each_failure_says_what_to_do_and_the_rest_is_still_checked(doctor, monkeypatch, tmp_path):
    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.86.15  Sat Aug 19")
    monkeypatch.setattr(nvidia, "_DRIVER_VERSION_FILE", tmp_path / "version")
    monkeypatch.setattr(nvidia, "_installed", lambda *names: "jax-cuda13-plugin" in names)
    monkeypatch.setattr(jax.lax, "psum", lambda part, _: part + 1)
    monkeypatch.setattr("pallas_kernels.matmul.xla._by_bands", lambda x, *_: x * jnp.nan)
    code, report = doctor(tmp_path / "absent", "--kernels", "xla")
    said = {failure["check"]: failure["message"] for failure in report["failures"]}
    assert (code, report["ok"], report["versions"]["driver"]) == (1, False, "570.86.15")
    assert "too old for CUDA 13" in said["driver"]
    assert 'pip install ".[cuda12]"' in said["driver"]
    assert "does not exist" in said["prompt"]
    assert "NCCL_DEBUG" in said["collective"]
    assert "--dtype" in said["kernels"]
    assert (report["kernels"][0]["ok"], report["kernels"][0]["error"]) == (False, None)


def test_a_collective_that_hangs_ends_the_report(doctor, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(machine, "_COLLECTIVE_SECONDS", 0.01)
    monkeypatch.setattr(machine, "all_reduce", lambda _: (released.wait(30), 0))
    code, report = doctor()
    released.set()
    assert (code, "did not finish" in report["failures"][0]["message"], "kernels" in report) == (1, True, False)


def test_a_kernel_that_hangs_ends_the_report(doctor, monkeypatch, seeded):
    monkeypatch.setattr(kernels, "compare", mock.Mock(side_effect=kernel_check.DeviceLostError("A kernel hung.")))
    code, report = doctor(seeded("llama"))
    assert (code, report["failures"], "logits" in report) == (
        1,
        [{"check": "kernels", "message": "A kernel hung."}],
        False,
    )


def test_the_reference_logits_need_a_host_that_can_hold_the_model(monkeypatch, seeded):
    config, checkpoint = (
        logits.for_one_request(EngineConfig(model=str(seeded("llama"))), 30),
        find_checkpoint(str(seeded("llama"))),
    )
    setup = startup.size_model(config, checkpoint, Hosts(config))
    assert logits._on_host(setup, checkpoint).model is not setup.model
    monkeypatch.setattr(logits, "host_memory", lambda: 1000)
    assert logits._on_host(setup, checkpoint) is None


@pytest.mark.usefixtures("one_small_kernel")
def test_the_report_for_a_person(capsys):
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert ("\nKernels\n  operation " in out, out.endswith("All checks passed.\n")) == (True, True)


@pytest.mark.parametrize(
    ("name", "variables", "thinks", "bos", "parsers"),
    [
        ("qwen3_5-2b-like", {}, False, None, ("qwen3", "qwen3_coder")),
        ("qwen3_5-2b-like", {"enable_thinking": True}, True, None, ("qwen3", "qwen3_coder")),
        ("qwen3_5-35b-fp8-like", {}, True, None, ("qwen3", "qwen3_coder")),
        ("gemma4-31b-like", {}, False, "<bos>", ("gemma4", "gemma4")),
        ("gemma4-31b-like", {"enable_thinking": True}, True, "<bos>", ("gemma4", "gemma4")),
    ],
)
def test_it_shows_what_the_model_is_given(shared_models, name, variables, thinks, bos, parsers):
    report, folder = Report(), str(shared_models / "talking" / name)
    check_prompt(report, EngineConfig(model=folder, default_chat_template_kwargs=variables), find_checkpoint(folder))
    found = report.sections["prompt"]
    assert (found["thinks_by_default"], found["bos"], found["chat_tuned"]) == (thinks, bos, True)
    assert (found["reasoning_parser"], found["tool_call_parser"]) == parsers
    assert any(f"out.{stop}" in found["rendered"] for stop in found["stop_tokens"])
