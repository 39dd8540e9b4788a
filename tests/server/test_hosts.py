"""Two real processes on loopback, as two hosts."""

import contextlib
import json
import os
import re
import socket
import ssl
import subprocess
import sys
import time

import jax
import psutil
import pytest

from devtools import null_driver
from devtools.seeded.adapters import make_adapter
from devtools.server import JAXSERVE, SMALL, as_flags, wait_until
from jaxserve import LLM, StartupError
from jaxserve.config import EngineConfig
from jaxserve.engine.plan import Capacity
from jaxserve.runner.device import Device
from jaxserve.runner.hosts import listening_address
from jaxserve.startup.sized import _identity
from pallas_kernels.backend import Backend
from tests.support.adapters import adapter_cases
from tests.support.expected import TOLERANCE, golden_cases
from tests.support.images import check_chat_route, image_cases
from tests.support.server import running_server

slow = pytest.mark.slow
NAME = "qwen3_5"
LATE_NEWS = """
import logging, time
logging.getLogger("jaxserve.runner.hosts").addFilter(lambda record: time.sleep(record.levelname == "ERROR") or True)
"""
ONE_START = """
import collections, json, sys
import jax, numpy as np
from jaxserve.config import EngineConfig
from jaxserve.runner.hosts import Hosts
from jaxserve.runner.placement import placed_on
from jaxserve.startup.device import open_devices
events = collections.Counter()
jax.monitoring.register_event_listener(lambda event, **_: events.update([event.split("/")[-1]]))
config = EngineConfig(nnodes=2, tensor_parallel_size=2, master_addr="127.0.0.1", **json.loads(sys.argv[1]))
_, mesh = open_devices(config, hosts := Hosts(config))
x = placed_on(jax.NamedSharding(mesh, jax.P(*mesh.axis_names)), np.full((256, 128), 2, np.float32))
total = jax.jit(lambda x: x.T @ x, out_shardings=jax.NamedSharding(mesh, jax.P()))(x).addressable_data(0)
print(json.dumps([events["cache_misses"], events["cache_hits"], float(np.asarray(total)[0, 0])]), flush=True)
hosts.gather(None)
"""


def host_flags():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"master_addr": "127.0.0.1", "master_port": probe.getsockname()[1]}
    return [*as_flags(SMALL | meeting | {"nnodes": 2, "tensor_parallel_size": 2}), "--enforce-eager"]


@contextlib.contextmanager
def second_host(folder, flags, log_file):
    command = [*JAXSERVE, "serve", folder, *flags, "--node-rank", "1", "--headless"]
    with log_file.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            yield process
        finally:
            process.kill()


@slow
@pytest.mark.parametrize("victim", [0, 1])
def test_two_hosts_give_one_hosts_tokens_and_stop_together(seeded, tmp_path, monkeypatch, victim):
    (tmp_path / "sitecustomize.py").write_text(LATE_NEWS)  # So a collective fails before the connection's end is told.
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    flags = host_flags()
    with second_host(seeded(NAME), flags, tmp_path / "log") as follower, running_server(seeded(NAME), *flags) as server:
        for case in golden_cases(NAME):
            asked = {"max_tokens": len(case["output_token_ids"]), "ignore_eos": True, "return_token_ids": True}
            reply = server.post("/v1/completions", prompt=case["prompt_token_ids"], temperature=0, logprobs=0, **asked)
            (choice,) = reply["choices"]
            assert choice["token_ids"] == case["output_token_ids"]
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(case["output_logprobs"], abs=TOLERANCE)
        guided = server.post("/v1/completions", prompt="a", structured_outputs={"choice": ["tea"]}, presence_penalty=1)
        assert guided["choices"][0]["text"] == "tea"

        processes = server.process, follower
        endless = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=endless) as response:
            lines = response.iter_lines()
            next(lines)
            processes[victim].kill()
            deadline = time.monotonic() + 60
            if victim:
                assert any('"error"' in line and "Host 1 has stopped" in line for line in lines)
        assert all(process.wait(deadline - time.monotonic()) != 0 for process in processes)
        if victim:
            assert "Host 1 has stopped" in server.log_file.read_text()
            assert "Traceback" not in server.log_file.read_text()
        else:  # JAX's coordinator lives on host 0, and its client ends the process itself if it notices first.
            assert re.search("Host 0 has stopped|the leader task was preempted/died", (tmp_path / "log").read_text())


@slow
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the coordinator has no TLS")
def test_only_hosts_with_the_secret_get_in_and_sigterm_to_all_lets_a_stream_finish(seeded, tmp_path, pem):
    flags, folder = host_flags(), seeded("llama")
    with second_host(folder, flags, tmp_path / "log") as follower, running_server(folder, *flags) as server:
        # Of host 0's ports, the coordinator's is the one with a connection from host 0 itself.
        connections = server.engine.net_connections()
        ports = {each.laddr.port for each in connections if each.status == "LISTEN"}
        (port,) = ports & {each.raddr.port for each in connections if each.raddr}
        for certificate in ((), pem):
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            context.set_alpn_protocols(["h2"])
            if certificate:
                context.load_cert_chain(*certificate)
            stranger = context.wrap_socket(socket.create_connection(("127.0.0.1", port), 60))
            with stranger, contextlib.suppress(ssl.SSLError, ConnectionError):
                assert stranger.recv(1) == b""  # An admitted client would get HTTP/2's settings.

        ask = {"prompt": "a", "max_tokens": 100, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=ask) as response:
            events = filter(None, response.iter_lines())
            next(events)
            with server.engine_paused():
                follower.terminate()
                server.process.terminate()
                wait_until(lambda: server.http.get("/health").status_code == 503)
            assert '"finish_reason":"length"' in list(events)[-2]
        assert server.process.wait(60) == 0
        follower.wait(60)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["qwen3_5_images", "gemma4_moe_images"])
def test_two_hosts_serve_images(seeded, tmp_path, name):
    flags = host_flags()
    with second_host(seeded(name), flags, tmp_path / "log"), running_server(seeded(name), *flags) as server:
        for case in image_cases(name):
            check_chat_route(server, case)


@pytest.mark.heavy
@pytest.mark.parametrize("victim", [0, 1])
def test_a_host_that_goes_silent_ends_the_other(seeded, tmp_path, victim):
    flags = host_flags()
    with second_host(seeded(NAME), flags, tmp_path / "log") as follower, running_server(seeded(NAME), *flags) as server:
        server.post("/v1/completions", prompt="a", max_tokens=2)
        frozen = psutil.Process(follower.pid) if victim else psutil.Process(server.process.pid).children()[0]
        frozen.suspend()
        try:
            assert (server.process if victim else follower).wait(60) != 0
        finally:
            frozen.kill()


@pytest.mark.parametrize(
    "on_gpus", [pytest.param(False, marks=slow), pytest.param(True, marks=[pytest.mark.heavy, pytest.mark.triton])]
)
def test_each_host_keeps_what_it_compiled_and_waits_for_no_other(tmp_path, on_gpus):
    env = null_driver.environment(tmp_path) | {"XLA_FLAGS": ""} if on_gpus else os.environ

    def start(*caches):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        with contextlib.ExitStack() as stack:
            hosts = []
            for rank, cache in enumerate(caches):
                command = [sys.executable, "-c", ONE_START, json.dumps({"node_rank": rank, "master_port": port})]
                own = env | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / cache), "JAX_ENABLE_COMPILATION_CACHE": "1"}
                hosts.append(stack.enter_context(subprocess.Popen(command, env=own, stdout=subprocess.PIPE)))
                stack.callback(hosts[-1].kill)
            printed = [json.loads(host.communicate(timeout=300)[0].splitlines()[-1]) for host in hosts]
        assert on_gpus or [total for *_, total in printed] == [1024, 1024]
        return [(misses, hits) for misses, hits, _ in printed]

    compiled, found = (1, 0), (0, 1)
    assert start("first", "second") == [compiled, compiled]
    assert start("emptied", "second") == [compiled, found]
    if on_gpus:
        assert start("first", "emptied") == [found, compiled]


def test_host_0_listens_beyond_loopback_only_when_it_is_named_so():
    masters = ["127.0.0.1", "localhost", "::1", "10.0.0.1", "node-0.svc", "fd00::1"]
    assert list(map(listening_address, masters)) == [*masters[:3], "0.0.0.0", "0.0.0.0", "::"]


@slow
def test_hosts_with_different_models_refuse_to_start(seeded, edited, tmp_path):
    flags, other = host_flags(), edited("llama", config={"rms_norm_eps": 0.1})
    with second_host(other, flags, tmp_path / "log") as follower:
        command = [*JAXSERVE, "serve", seeded("llama"), *flags, "--host", "127.0.0.1", "--port", "0"]
        leader = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
        assert (leader.returncode, follower.wait(60)) == (1, 1)
    for log in (leader.stderr, (tmp_path / "log").read_text()):
        assert "The hosts disagree on config.json" in log


@pytest.mark.parametrize(
    "option", [{"quantization": "fp8"}, {"convert": "embed"}, {"pooler_config": {"pooling_type": "MEAN"}}], ids=str
)
def test_hosts_compare_an_option_that_changes_the_model_and_not_its_sizes(option):
    device, capacity = Device("cpu", False, 0, Backend("xla")), Capacity(64, 1, 16, 16, ())
    plain, other = (_identity(EngineConfig(**each), {}, None, device, capacity) for each in ({}, option))
    assert [name for name in plain if plain[name] != other[name]] == [f"--{name.replace('_', '-')}" for name in option]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"nnodes": 2, "tensor_parallel_size": 2}, "`jaxserve serve`"), ({"node_rank": 1}, "must be below --nnodes")],
)
def test_several_hosts_are_for_the_server(seeded, options, message):
    with pytest.raises(StartupError, match=message):
        LLM(seeded("llama"), **options)


@pytest.mark.heavy
def test_host_0_sends_an_adapter_to_the_other_host(seeded, tmp_path):
    flags, case = [*host_flags(), "--enable-lora"], adapter_cases("llama", "all")[1]
    modules = "--lora-modules", f"mine={make_adapter('llama', 'all', tmp_path / 'adapter')}"
    with (
        second_host(seeded("llama"), flags, tmp_path / "log"),
        running_server(seeded("llama"), *flags, *modules) as server,
    ):
        asked = {"max_tokens": 16, "ignore_eos": True, "temperature": 0, "logprobs": 0}
        (choice,) = server.post("/v1/completions", model="mine", prompt=case["prompt_token_ids"], **asked)["choices"]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(case["output_logprobs"], abs=TOLERANCE)
