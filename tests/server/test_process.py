"""Starting, stopping and failing: real processes, killed, frozen and signalled."""

import concurrent.futures
import os
import signal
import subprocess

import psutil
import pytest

from devtools.server import JAXSERVE, spawned, wait_until
from jaxserve.config import ServerConfig
from tests.support.damage import with_nan_token
from tests.support.server import QUICK_LLAMA, running_server

COMPLETIONS = "/v1/completions"
LONG = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "n": 16}
# Python runs this as the engine's process starts. Faults that no request can cause are tied to a request's seed.
SABOTAGE = """
import sys, time
if "jaxserve.engine_process.main" in sys.orig_argv:
    from jaxserve.engine.engine import Engine
    add = Engine.add

    def sabotaged(self, request, guide=None):
        import jax
        if request.sampling.seed == 1:
            jax.jit(lambda x: time.sleep(5) or x)(0)
        elif request.sampling.seed == 2:
            time.sleep(600)
        elif request.sampling.seed == 4:
            while True:
                pass
        elif request.sampling.seed == 3:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")
        add(self, request, guide)

    Engine.add = sabotaged

    from jaxserve.text.grammar import guide
    compile_grammar = guide.compile_grammar
    guide.compile_grammar = lambda *given: time.sleep(5) or compile_grammar(*given)
"""


def quick_server(seeded, *flags, env=None):
    return running_server(seeded("llama"), *QUICK_LLAMA, *flags, env=env)


@pytest.fixture
def sabotaged(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def waiters_see(server, fault):
    """The error that a stream in progress and a whole request both get, once `fault` has been called."""
    with (
        concurrent.futures.ThreadPoolExecutor() as pool,
        server.http.stream("POST", COMPLETIONS, json=LONG | {"stream": True}) as response,
    ):
        events = filter(None, response.iter_lines())
        next(events)
        whole = pool.submit(server.http.post, COMPLETIONS, json=LONG)
        wait_until(lambda: server.metric("num_requests_running") + server.metric("num_requests_waiting") == 32)
        fault()
        *_, error, done = events
    assert (whole.result().status_code, error, done) == (500, f"data: {whole.result().text}", "data: [DONE]")
    return whole.result().json()["error"]["message"]


def check_failed(server, engine, cause):
    assert [server.http.get(path).status_code for path in ("/health", "/ping", "/health_generate")] == [503] * 3
    assert server.http.post(COMPLETIONS, json={"prompt": "a", "stream": True}).status_code == 503
    assert server.process.wait(60) == 1
    assert has_ended(engine)
    assert cause in server.log_file.read_text().splitlines()[-1]
    assert "Traceback" not in server.log_file.read_text()


def test_a_killed_engine_fails_every_waiter_and_the_probes_and_the_server_exits(seeded):
    with quick_server(seeded) as server:
        engine = server.engine
        assert waiters_see(server, engine.kill) == "The engine has stopped."
        check_failed(server, engine, "The engine process was killed")


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 4], ids=["waits", "spins"])
def test_so_does_a_stuck_engine_but_not_one_that_compiles_or_idles(seeded, sabotaged, seed):
    with quick_server(seeded, "--engine-stall-timeout", 3, env=sabotaged) as server:
        engine = server.engine
        assert server.post(COMPLETIONS, prompt="a", seed=1)["choices"]
        assert server.post(COMPLETIONS, prompt="a", guided_choice=["tea"])["choices"]
        server.wait_until_idle()
        with server.engine_paused(), pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(7)
        assert server.http.get("/health_generate").status_code == 200
        message = waiters_see(server, lambda: server.http.post(COMPLETIONS, json={"prompt": "a", "seed": seed}))
        assert "stuck" in message
        check_failed(server, engine, "--engine-stall-timeout")


@pytest.mark.slow
def test_a_frozen_engine_is_noticed_though_its_only_client_has_left(seeded):
    with quick_server(seeded, "--engine-stall-timeout", 2) as server, server.engine_paused():
        engine = server.engine
        with server.send(COMPLETIONS, prompt="a"):
            wait_until(server.load)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        check_failed(server, engine, "stuck")


@pytest.mark.slow
def test_running_out_of_memory_names_the_flags_to_change(seeded, sabotaged):
    with quick_server(seeded, env=sabotaged) as server:
        engine = server.engine
        assert "--max-num-batched-tokens" in server.http.post(COMPLETIONS, json={"prompt": "a", "seed": 3}).text
        check_failed(server, engine, "--gpu-memory-utilization")


def test_sigterm_lets_a_stream_finish_and_refuses_new_work(seeded):
    assert ServerConfig().shutdown_timeout == 25  # It drains by default. A busy machine needs longer for this stream.
    # Not a fork, which would skip what Python does at exit.
    with running_server(seeded("llama"), *QUICK_LLAMA, "--shutdown-timeout", 600, start=spawned) as server:
        engine, ask = server.engine, LONG | {"n": 1, "max_tokens": 1000, "stream": True}
        with server.http.stream("POST", COMPLETIONS, json=ask) as response:
            events = filter(None, response.iter_lines())
            next(events)
            with server.engine_paused():
                server.process.terminate()
                engine.terminate()  # as systemd does
                wait_until(lambda: server.http.get("/health").status_code == 503)
                refused = server.http.post(COMPLETIONS, json={"prompt": "a"})
                assert (refused.status_code, "shutting down" in refused.text, server.load()) == (503, True, 1)
            *chunks, done = events
        assert (len(chunks), '"finish_reason":"length"' in chunks[-1], done) == (999, True, "data: [DONE]")
        assert server.process.wait(60) == 0
        assert has_ended(engine)
        assert "Traceback" not in server.log_file.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("timeout", "signals"), [(0, [signal.SIGINT]), (1, [signal.SIGTERM]), (600, [signal.SIGTERM, signal.SIGINT])]
)
def test_the_timeout_or_a_second_signal_ends_the_drain_and_nothing_is_left(seeded, timeout, signals):
    with quick_server(seeded, "--shutdown-timeout", timeout) as server:
        engine = server.engine
        message = waiters_see(server, lambda: (engine.suspend(), *map(server.process.send_signal, signals)))
        assert (message, server.process.wait(60)) == ("The server is shutting down.", 0)
        assert has_ended(engine)
        assert "Traceback" not in server.log_file.read_text()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_during_start_up_leaves_nothing_behind(seeded, number, status):
    command = [*JAXSERVE, "serve", seeded("llama"), "--host", "127.0.0.1", "--port", "0"]
    allow_ctrl_c = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  A background job has it ignored.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=allow_ctrl_c) as process:
        (engine,) = wait_until(psutil.Process(process.pid).children)
        process.send_signal(number)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == status
    wait_until(lambda: has_ended(engine))


def test_non_finite_logits_get_a_500_and_the_server_goes_on(edited):
    with running_server(with_nan_token(edited("llama")), *QUICK_LLAMA) as server:
        failed = server.http.post(COMPLETIONS, json={"prompt": [0]})
        assert (failed.status_code, "non-finite" in failed.json()["error"]["message"]) == (500, True)
        assert server.post(COMPLETIONS, prompt=[5, 6, 7], temperature=0, max_tokens=2)["choices"]
        assert server.metric("corrupted_requests_total") == 1


def test_the_engine_does_not_outlive_a_server_that_is_killed(seeded):
    with quick_server(seeded) as server:
        engine = server.engine
        server.process.kill()
        wait_until(lambda: has_ended(engine))
