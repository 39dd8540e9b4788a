"""How each engine is started, and given prompts."""

import argparse
import asyncio
import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.compare import HERE, ROOT, CompareError
from jaxserve.commands.bench import report
from jaxserve.commands.bench.connection import Client
from jaxserve.commands.bench.load import send_all
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.weights.hub import Checkpoint

SECONDS_TO_START = SECONDS_FOR_A_REQUEST = 1800
SERVED_NAME = "compared"
THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()  # XLA takes them all.


class Model(NamedTuple):
    checkpoint: Checkpoint
    dummy_weights: bool


class Answer(NamedTuple):
    figures: dict[str, Any]  # under the keys of `jaxserve bench`
    lengths: list[tuple[int, int]]  # of each prompt and reply, as the engine counted them
    texts: list[str]


class Engine(NamedTuple):
    version: str
    generate: Callable[[list[list[int]], int, int], Answer]  # of prompts, new tokens and streams


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    family: str
    start: Callable[[Model, Path], contextlib.AbstractContextManager[Engine]]  # The path is for its log.
    needs: str | None = None  # what it lacks here


def known_contenders(flags: argparse.Namespace) -> list[Contender]:
    ours = variant("jaxserve:")
    if flags.device == "gpu":
        vllm, sglang = flags.vllm or shutil.which("vllm"), flags.sglang or shutil.which("sglang")
        return [
            ours,
            Contender("vllm", "vllm", functools.partial(_vllm, vllm), None if vllm else "--vllm"),
            Contender("sglang", "sglang", functools.partial(_sglang, sglang), None if sglang else "--sglang"),
        ]
    python = None if flags.torch_python else "--torch-python"
    server = python if flags.llama_server or flags.build_llama else "--llama-server or --build-llama"
    return [
        ours,
        *(
            Contender(f"llama.cpp-{kind}", "llama.cpp", functools.partial(_llama_cpp, flags, kind), server)
            for kind in ("bf16", "f16")
        ),
        *(
            Contender(f"transformers-{kind}", "transformers", functools.partial(_transformers, flags, dtype), python)
            for kind, dtype in (("bf16", "bfloat16"), ("f32", "float32"))
        ),
    ]


def variant(description: str) -> Contender:
    """jaxserve, from "NAME: [VARIABLE=VALUE...] [FLAGS...]"."""
    if not (parts := re.fullmatch(r"([\w.-]+):(.*)", description, re.DOTALL)):
        raise CompareError(f"--variant takes 'NAME: [VARIABLE=VALUE...] [FLAGS...]', not {description!r}.")
    words, variables = shlex.split(parts[2]), {}
    while words and re.match(r"\w+=", words[0]):
        name, _, variables[name] = words.pop(0).partition("=")
    return Contender(parts[1], "jaxserve", functools.partial(_jaxserve, variables, words))


def generate_over_http(url: str, prompts: list[list[int]], new_tokens: int, streams: int) -> Answer:
    fields = {"model": SERVED_NAME, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    bodies = [
        json.dumps(fields | {"prompt": ids, "stream_options": {"include_usage": True}}).encode() for ids in prompts
    ]
    sending = send_all(Client(url), "/v1/completions", bodies, time_limit=SECONDS_FOR_A_REQUEST, concurrency=streams)
    run = asyncio.run(sending)
    if failure := next((outcome.failure for outcome in run.outcomes if outcome.failure), None):
        raise CompareError(f"A request failed ({failure}).")
    each = report.details(run)
    lengths = list(zip(each["input_lens"], each["output_lens"], strict=True))
    return Answer(report.summarise(run), lengths, each["generated_texts"])


def _jaxserve(
    variables: Mapping[str, str], words: Sequence[str], model: Model, log: Path
) -> contextlib.AbstractContextManager[Engine]:
    env = os.environ | variables
    folders = variables.get("PYTHONPATH"), str(ROOT), os.environ.get("PYTHONPATH")
    env["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    where = "import importlib.metadata as m, jaxserve as j; print(j.__version__, m.version('jax'), j.__path__[0])"
    version, jax, folder = _output([sys.executable, "-P", "-c", where], env).splitlines()[-1].split(maxsplit=2)
    with contextlib.suppress(CompareError):
        version += " at " + _output(["git", "-C", folder, "describe", "--always", "--dirty"])
    changes = shlex.join([*(f"{name}={value}" for name, value in variables.items()), *words])
    command = [sys.executable, "-P", "-m", "jaxserve", "serve", model.checkpoint.name, *_like_vllm(model), *words]
    return _server(command, f"jaxserve {version}, jax {jax} {changes}".strip(), log, env)


def _vllm(program: str, model: Model, log: Path) -> contextlib.AbstractContextManager[Engine]:
    version = _output([program, "--version"]).splitlines()[-1]
    return _server([program, "serve", model.checkpoint.name, *_like_vllm(model)], f"vLLM {version}", log)


def _sglang(program: str, model: Model, log: Path) -> contextlib.AbstractContextManager[Engine]:
    version = next((line for line in _output([program, "version"]).splitlines() if "version" in line), "SGLang")
    return _server([program, "serve", "--model-path", model.checkpoint.name, *_like_vllm(model)], version, log)


def _like_vllm(model: Model) -> list[str]:
    return ["--served-model-name", SERVED_NAME, *(["--load-format", "dummy"] if model.dummy_weights else [])]


def _llama_cpp(
    flags: argparse.Namespace, precision: str, model: Model, log: Path
) -> contextlib.AbstractContextManager[Engine]:
    program = flags.llama_server or flags.work_dir / "llama.cpp/bin/llama-server"
    if flags.build_llama and not program.exists():
        print(f"Building {program}, which takes some minutes", flush=True)
        _output([HERE / "build_llama_server", flags.work_dir / "llama.cpp"])
    weights = _weights(model)
    source = hashlib.sha256(f"{weights.resolve()} {weights.stat().st_mtime_ns}".encode()).hexdigest()[:12]
    gguf = flags.work_dir / f"{source}-{precision}.gguf"
    if not gguf.exists():
        _output([flags.torch_python, "-I", HERE / "to_gguf.py", weights.parent, gguf.with_suffix(".part"), precision])
        gguf.with_suffix(".part").rename(gguf)
    version = next((line for line in _output([program, "--version"]).splitlines() if "version" in line), "")
    slots = max(16, *(each.streams for each in flags.workloads))
    context = slots * max(1280, *(each.prompt_tokens + each.new_tokens + 1 for each in flags.workloads))
    options = ["-np", slots, "-c", context, "-t", THREADS, "--cache-ram", 0]
    return _server([program, "-m", gguf, *options], f"llama.cpp {version} {' '.join(map(str, options))}", log)


@contextlib.contextmanager
def _transformers(flags: argparse.Namespace, dtype: str, model: Model, log: Path) -> Iterator[Engine]:
    command = [flags.torch_python, "-I", HERE / "transformers_worker.py", _weights(model).parent, dtype, THREADS]
    tokenizer = Tokenizer(model.checkpoint)
    with _process(command, log, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

        def read() -> Any:
            if not (line := worker.stdout.readline()):
                raise CompareError("It stopped.")
            return json.loads(line)

        def generate(prompts: list[list[int]], new_tokens: int, streams: int) -> Answer:
            seconds, replies = 0.0, []
            for first in range(0, len(prompts), streams):
                print(json.dumps([prompts[first : first + streams], new_tokens]), file=worker.stdin, flush=True)
                spent, batch = read()
                seconds, replies = seconds + spent, replies + batch
            lengths = [(len(prompt), len(reply)) for prompt, reply in zip(prompts, replies, strict=True)]
            return Answer({"duration": seconds}, lengths, list(map(tokenizer.decode, replies)))

        yield Engine(read(), generate)


def _weights(model: Model) -> Path:
    model.checkpoint.fetch(["model.safetensors"])
    if not (file := model.checkpoint.folder / "model.safetensors").exists():
        raise CompareError(f"It needs the weights in one file, and there is no {file}.")
    return file


@contextlib.contextmanager
def _server(command: Sequence[Any], version: str, log: Path, env: Mapping[str, str] | None = None) -> Iterator[Engine]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + SECONDS_TO_START
    with _process([*command, "--host", "127.0.0.1", "--port", port], log, env=env) as process:
        while not asyncio.run(_is_healthy(url)):
            if process.poll() is not None or time.monotonic() > deadline:
                raise CompareError("It did not start.")
            time.sleep(0.2)
        yield Engine(version, functools.partial(generate_over_http, url))


async def _is_healthy(url: str) -> bool:
    with contextlib.suppress(OSError):
        async with Client(url) as client:
            return (await asyncio.wait_for(client.request("GET", "/health"), 30)).status == 200
    return False


@contextlib.contextmanager
def _process(command: Sequence[Any], log: Path, **how: Any) -> Iterator[subprocess.Popen]:
    """It has a process group of its own, so that its children end with it."""
    with log.open("w") as file:
        how = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file} | how
        with subprocess.Popen(list(map(str, command)), process_group=0, **how) as process:
            try:
                yield process
            finally:
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(20)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def _output(command: Sequence[Any], env: Mapping[str, str] | None = None) -> str:
    how = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": env}
    try:
        return subprocess.run(command, check=True, **how).stdout.strip()
    except subprocess.CalledProcessError as error:
        raise CompareError(f"{shlex.join(map(str, command))} failed:\n{error.stdout[-2000:]}") from None
    except OSError as error:
        raise CompareError(f"Cannot run {command[0]}: {error.strerror}.") from None
