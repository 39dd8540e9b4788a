"""Starting on CPU where the native kernels are missing or wrong."""

import functools

import pytest

from devtools.server import SMALL
from jaxserve import LLM, StartupError
from jaxserve.startup import kernel_check
from pallas_kernels.kv_write import native as write
from pallas_kernels.runtime import native
from tests.support.expected import check_cases, golden_cases


@pytest.fixture
def unloaded(monkeypatch):
    monkeypatch.setattr(native, "_loaded", functools.cache(native._loaded.__wrapped__))


def test_with_no_compiler_xla_serves_and_the_log_says_so(seeded, log, unloaded, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("JAXSERVE_NATIVE_CACHE", str(tmp_path))
    check_cases(LLM(seeded("llama"), **SMALL), golden_cases("llama")[:1], ignore_eos=True)
    assert "there is no C++ compiler (no-such-compiler). XLA's operations serve in their place" in log.text
    with pytest.raises(StartupError, match=r"no C\+\+ compiler .* Use --kernels xla"):
        LLM(seeded("llama"), kernels="native", **SMALL)


@pytest.mark.parametrize("variable", ["JAXSERVE_CPU_THREADS", "JAXSERVE_INSTRUCTIONS"])
def test_a_bad_variable_is_named(seeded, unloaded, monkeypatch, variable):
    monkeypatch.setenv(variable, "0")
    with pytest.raises(StartupError, match=f"{variable} .*'0'"):
        LLM(seeded("llama"), **SMALL)


def test_a_wrong_kernel_is_replaced_loudly_unless_it_was_asked_for(seeded, log, monkeypatch):
    def turns_backwards(pool, projected, cos, sin, *rest, right=write.rotate_and_write, **how):
        return right(pool, projected, cos, -sin, *rest, **how)

    LLM(seeded("llama"), **SMALL)
    others = {key: outcome for key, outcome in kernel_check._passed.items() if key[0].operation != "kv_write"}
    monkeypatch.setattr(kernel_check, "_passed", others)
    monkeypatch.setattr(write, "rotate_and_write", turns_backwards)
    with pytest.raises(StartupError, match="The native kernel for kv_write differs"):
        LLM(seeded("llama"), kernels="native", **SMALL)
    with log.at_level("INFO", "jaxserve"):
        check_cases(LLM(seeded("llama"), **SMALL), golden_cases("llama")[:1], ignore_eos=True)
    assert all(text in log.text for text in ("KERNEL REPLACED", "attention=native kv_write=xla"))
