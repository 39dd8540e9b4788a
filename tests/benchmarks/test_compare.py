import contextlib
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks.compare import __main__ as program
from benchmarks.compare import contenders, rounds
from devtools.server import SMALL, as_flags

PEERS = ["--torch-python=unused", "--llama-server=unused"]


@pytest.fixture
def compare(monkeypatch, seeded, tmp_path):
    """Runs the program on engines that claim `seconds[name]` for their turns. Gives its status, and what they saw."""
    monkeypatch.setattr(rounds, "SETTLING_SECONDS", 0)
    monkeypatch.setattr(rounds, "find_checkpoint", lambda name, find=rounds.find_checkpoint: find(str(seeded("llama"))))

    def run(*flags, seconds=None, missing_tokens=0, cached=0, other_weights=None):
        turns, running = [], set()

        def stand_in(name):
            @contextlib.contextmanager
            def start(model, log):
                def generate(prompts, new_tokens, streams):
                    spent = 1.0
                    if new_tokens != rounds.WARM_UP_TOKENS:
                        turns.append((name, json.dumps(prompts), len(running)))
                        spent = seconds[name].pop(0) if seconds else 1.0
                    figures = {"duration": spent, "median_e2el_ms": spent, "total_cached_tokens": cached}
                    figures["median_tpot_ms"] = spent
                    lengths = [(len(prompt), new_tokens - missing_tokens) for prompt in prompts]
                    return contenders.Answer(
                        figures, lengths, ["other" if name == other_weights else "alike"] * len(prompts)
                    )

                running.add(name)
                yield contenders.Engine("version", generate)
                running.remove(name)

            return start

        def known(flags):
            real = contenders.known_contenders(flags)
            return [contenders.Contender(each.name, each.family, stand_in(each.name), each.needs) for each in real]

        monkeypatch.setattr(program, "known_contenders", known)
        return program.main([f"--work-dir={tmp_path}", *flags]), turns

    return run


def test_ratios_are_of_medians_and_against_the_fastest_of_a_family(compare, tmp_path, capsys):
    seconds = {"jaxserve": [2, 100, 1], "llama.cpp-bf16": [4, 1, 4], "llama.cpp-f16": [2.5, 2.5, 9]}
    seconds |= {"transformers-bf16": [3] * 3, "transformers-f32": [8] * 3}
    assert compare(*PEERS, "--workloads", "prefill", seconds=seconds)[0] == 0
    found = json.loads((tmp_path / "results.json").read_text())["ratios"]
    assert [(each["against"], each["ratio"], each["target"], each["met"]) for each in found] == [
        ("llama.cpp-f16", pytest.approx(1.25), 1.8, False),
        ("transformers-bf16", pytest.approx(1.5), 1.0, True),
    ]
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("1024.0", "1.8 MISSED", "1.0 met"))


def test_a_long_context_is_judged_by_its_decoding_alone(compare, tmp_path):
    seconds = {"jaxserve": [10], "llama.cpp-bf16": [20], "llama.cpp-f16": [25]}
    compare(*PEERS, "--workloads", "long-context", "--rounds", "1", seconds=seconds)
    rounds = json.loads((tmp_path / "results.json").read_text())["rounds"]["long-context"]
    assert [entry["tokens_per_second"] for (entry,) in rounds.values()] == [100, 50, 40]


def test_no_target_is_met_against_part_of_a_family(compare, tmp_path):
    compare(*PEERS, "--contenders", "jaxserve", "llama.cpp-f16", "transformers", "--workloads", "prefill")
    assert [each["target"] for each in json.loads((tmp_path / "results.json").read_text())["ratios"]] == [None, 1.0]


def test_a_contender_with_other_weights_stands_out(compare, capsys):
    compare(*PEERS, "--contenders", "jaxserve", "llama.cpp", "--workloads", "2x9+3", other_weights="llama.cpp-f16")
    shares = capsys.readouterr().out.partition("Replies that start as jaxserve's do")[2].split()
    assert shares[:4] == ["llama.cpp-bf16", "100%", "llama.cpp-f16", "0%"]


@pytest.mark.parametrize(("flags", "at_once"), [([], 3), (["--one-at-a-time"], 1)])
def test_contenders_take_turns_on_prompts_that_are_new_in_each_round(compare, flags, at_once):
    _, turns = compare(*PEERS, "--contenders", "jaxserve", "llama.cpp", "--workloads", "2x9+3", *flags)
    rounds = [turns[first : first + 3] for first in (0, 3, 6)]
    assert len({each[0][0] for each in rounds}) == len({prompts for _, prompts, _ in turns}) == 3
    assert all(len({name for name, _, _ in each}) == 3 and len({turn[1] for turn in each}) == 1 for each in rounds)
    assert {running for _, _, running in turns} == {at_once}


def test_the_plot_has_each_server_at_each_number_of_streams(compare, tmp_path):
    compare(*PEERS, "--rounds=1", f"--plot={tmp_path / 'plot.svg'}")
    lines = ElementTree.parse(tmp_path / "plot.svg").findall("{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [5] * 3


def test_a_gpu_has_its_own_peers_and_goals(compare, monkeypatch, capsys):
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(program.results, "gpus", lambda: "H100")
    status, turns = compare("--vllm=unused", "--workloads", "35b-one-stream", "--rounds=1")
    assert (status, [(name, running) for name, _, running in turns]) == (0, [("jaxserve", 1), ("vllm", 1)])
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("sglang is left out", "1024.0", "333.3"))


@pytest.mark.parametrize(
    ("flags", "fault", "message"),
    [
        ([], {"missing_tokens": 1}, "jaxserve: It counted [(128, 127)] tokens"),
        ([], {"cached": 16}, "16 prompt tokens in a cache"),
        (["--contenders", "llama.cpp"], {}, "needs --llama-server"),
        (["--contenders", "vllm"], {}, "not vllm"),
        (["--workloads", "0x1+1"], {}, "no workload 0x1+1"),
        (["--variant", "jaxserve: --dtype float32"], {}, "a name of its own"),
    ],
)
def test_what_would_spoil_the_figures_stops_the_run(compare, capsys, flags, fault, message):
    assert compare(*flags, **fault)[0] == 1
    assert message in capsys.readouterr().err


@pytest.mark.heavy
def test_a_real_server_is_measured(seeded, tmp_path):
    flags = ["--contenders", "--variant", f"small: TZ=UTC {' '.join(as_flags(SMALL))}", "--workloads", "3x40+5"]
    command = [
        sys.executable,
        "-m",
        "benchmarks.compare",
        *flags,
        f"--model={seeded('llama')}",
        f"--work-dir={tmp_path}",
    ]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rounds = json.loads((tmp_path / "results.json").read_text())["rounds"]["3x40+5"]["small"]
    assert [(each["total_input_tokens"], each["total_output_tokens"]) for each in rounds] == [(120, 15)] * 3
    assert all(each["tokens_per_second"] == 15 / each["duration"] for each in rounds)
    assert "float32" in (tmp_path / "small.log").read_text()
