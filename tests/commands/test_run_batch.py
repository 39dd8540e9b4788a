import codecs
import json
import os
import subprocess

import psutil
import pytest

from devtools.server import JAXSERVE, wait_until
from jaxserve import SamplingParams
from jaxserve.commands.cli import main
from tests.support.expected import golden_cases
from tests.support.server import QUICK_LLAMA

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "ignore_eos": True}


def line(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def command(folder, tmp_path, lines, *flags):
    (tmp_path / "in.jsonl").write_bytes(codecs.BOM_UTF8 + "\r\n\r\n".join(lines).encode())
    files = ["-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl"]
    return [*JAXSERVE, "run-batch", "--model", folder, *files, *QUICK_LLAMA, *flags]


def test_results_are_the_librarys_in_the_files_order_and_a_bad_request_fails_alone(seeded, llm, tmp_path):
    lines = [
        line("slow", prompt=[5, 6], max_tokens=30, return_token_ids=True, **GREEDY),
        line("chat", "/v1/chat/completions", messages=HELLO, max_tokens=3, return_token_ids=True, **GREEDY),
        line("hot", prompt="a", temperature=9),
        line("streams", prompt="a", stream=True),
        line("lost", "/v1/nothing"),
        line("moved", "/v1/completions/", prompt="a"),
        line("fills the queue", prompt="a", n=1030, max_tokens=1),
        *(line(f"after {number}", prompt="a", max_tokens=1) for number in range(40)),
    ]
    (tmp_path / "out.jsonl").write_text("old\n")
    words, env = command(seeded("llama"), tmp_path, lines, "--max-inflight=2"), os.environ | {"VLLM_API_KEY": "unused"}
    done = subprocess.run(words, capture_output=True, text=True, env=env, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    results = list(map(json.loads, (tmp_path / "out.jsonl").read_text().split("\n")[:-1]))
    assert [each["custom_id"] for each in results] == [json.loads(each)["custom_id"] for each in lines]
    assert [each["response"]["status_code"] for each in results] == [200, 200, 400, 400, 404, 307, *[200] * 41]
    assert [each["error"] and each["error"]["param"] for each in results[:4]] == [None, None, "temperature", "stream"]
    expected = [
        *llm.generate({"prompt_token_ids": [5, 6]}, SamplingParams(max_tokens=30, **GREEDY)),
        *llm.chat(HELLO, SamplingParams(max_tokens=3, **GREEDY)),
    ]
    got = [each["response"]["body"]["choices"][0]["token_ids"] for each in results[:2]]
    assert got == [list(each.outputs[0].token_ids) for each in expected]
    assert all(said in done.stderr for said in ("Running the batch: 100%", "4 of 47 requests failed"))


@pytest.mark.slow
def test_a_dead_engine_ends_the_batch_and_keeps_what_was_done(seeded, tmp_path):
    lines = [line(str(at), prompt="a", max_tokens=200 if at else 1, **GREEDY) for at in range(5000)]
    output = tmp_path / "out.jsonl"
    with subprocess.Popen(command(seeded("llama"), tmp_path, lines), stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: process.poll() is not None or (output.exists() and output.read_text()))
            (engine,) = psutil.Process(process.pid).children()
            engine.kill()
            said = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    results = list(map(json.loads, output.read_text().split("\n")[:-1]))
    assert (process.returncode, "Traceback" in said) == (1, False), said
    assert f"The first {len(results)} results are in" in said.splitlines()[-1]
    assert not any(each["error"] for each in results)


@pytest.mark.heavy
def test_two_replicas_embed_a_batch_though_both_die(seeded, tmp_path):
    cases = [case for case in golden_cases("qwen3_embedding") if not case["params"]] * 20
    lines = [line(str(at), "/v1/embeddings", input=case["text"]) for at, case in enumerate(cases)]
    words, output = (
        command(seeded("qwen3_embedding"), tmp_path, lines, "-dp=2", "--max-inflight=4"),
        tmp_path / "out.jsonl",
    )
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: process.poll() is not None or (output.exists() and output.read_text()))
            for engine in psutil.Process(process.pid).children():
                engine.kill()
            said = process.communicate(timeout=200)[1]
        finally:
            process.kill()
    assert (process.returncode, said.count("is down")) == (0, 2), said
    results = list(map(json.loads, output.read_text().split("\n")[:-1]))
    assert sum(bool(each["error"]) for each in results) <= 8  # those that ran on either when it died
    for result, case in zip(results, cases, strict=True):
        if not result["error"]:
            assert result["response"]["body"]["data"][0]["embedding"] == pytest.approx(case["embedding"], abs=1e-4)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (f"{line('a')}\n\n{{", "-o out", "Line 3 of in is not a request"),
        ('{"custom_id": "a", "method": "POST", "body": {}}', "-o out", "missing required field `url`"),
        (f"{line('a')}\n{line('a')}", "-o out", "Line 2 of in repeats the custom_id of line 1"),
        ("\n", "-o out", "has no requests"),
        (line("a"), "-o ./in", "the same file"),
        (line("a"), "-o gone/out", "Cannot write gone/out"),
        (line("a"), "-o http://127.0.0.1/out", "URLs are not supported"),
        (line("a"), "", "required: --output-file"),
        (line("a"), "-o out --port 1", "--port is not supported by run-batch"),
    ],
)
def test_a_bad_file_or_flag_is_refused_before_the_model_is_read(tmp_path, monkeypatch, capsys, content, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").write_text(content)
    assert main(["run-batch", "./no-model", "-i", "in", *flags.split()]) == 1
    assert message in capsys.readouterr().err
    assert (tmp_path / "in").read_text() == content
