"""Replicas behind one server: real processes, one of which is killed."""

import asyncio
import contextlib
import json
import re

import psutil
import pytest

from devtools.server import wait_until
from jaxserve import LLM, JaxserveError, StartupError
from jaxserve.commands.cli import main
from jaxserve.config import ServerConfig
from jaxserve.engine.request import Limits, Request, Sampling, Stats
from jaxserve.server import engine_client
from jaxserve.server.load_balancer import LoadBalancer
from tests.support.server import QUICK_LLAMA, running_server

COMPLETIONS = "/v1/completions"
PROMPTS = [[5 + at] * (3 + at) for at in range(4)]


@pytest.fixture(scope="module")
def pair(seeded):
    flags = "--enable-sleep-mode", "-dp", 2, "--seed", 1
    with running_server(seeded("llama"), *QUICK_LLAMA, *flags) as server:
        yield server


def each(server, name, **labels):
    return [server.metric(name, engine=engine, **labels) for engine in "01"]


def engines_of(server):
    return {child.environ()["JAXSERVE_REPLICA"]: child for child in psutil.Process(server.process.pid).children()}


def tokens(server, **fields):
    reply = server.post(COMPLETIONS, **{"prompt": PROMPTS, "max_tokens": 8, "return_token_ids": True} | fields)
    return [choice["token_ids"] for choice in reply["choices"]]


def test_two_replicas_give_the_tokens_of_one(pair, server):
    before = each(pair, "generation_tokens_total")
    for fields in ({"temperature": 0}, {"seed": 3}):
        assert tokens(pair, ignore_eos=True, **fields) == tokens(server, ignore_eos=True, **fields)
    assert each(pair, "generation_tokens_total") == [count + 32 for count in before]
    assert pair.http.get("/metrics").text.count("# TYPE vllm:num_requests_running ") == 1


def test_a_conversation_returns_to_the_replica_that_has_its_prefix(pair):
    def cached(prompt):
        return pair.post(COMPLETIONS, prompt=prompt, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"]

    first, second = [7] * 65, [8] * 65
    before = each(pair, "prefix_cache_hits_total")
    assert [cached(prompt) for prompt in (first, second, second, first, first, second)] == [0, 0, 64, 64, 64, 64]
    wait_until(lambda: each(pair, "prefix_cache_hits_total") == [count + 128 for count in before])


def test_a_killed_replica_fails_only_its_own_requests_and_comes_back(pair, server):
    ask = {"max_tokens": 40, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    engines = engines_of(pair)
    with contextlib.ExitStack() as stack:
        for engine in engines.values():  # Or the requests could end before the kill.
            engine.suspend()
        try:
            bodies = [ask | {"prompt": prompt, "stream": True} for prompt in PROMPTS * 2]
            streams = [stack.enter_context(pair.http.stream("POST", COMPLETIONS, json=body)) for body in bodies]
            assert pair.load() == 8
        finally:
            engines["0"].resume()
            engines["1"].kill()
        replies = [[json.loads(line[6:]) for line in stream.iter_lines() if "{" in line] for stream in streams]
    expected = tokens(server, **ask)
    assert [events[-1]["error"]["code"] for events in replies if "error" in events[-1]] == [500] * 4
    for events, alone in zip(replies, expected * 2, strict=True):
        if "error" not in events[-1]:
            assert [token for event in events for token in event["choices"][0]["token_ids"]] == alone

    assert each(pair, "engine_up") == [1, 0]
    assert [pair.http.get(path).status_code for path in ("/health", "/health_generate")] == [200, 200]
    assert tokens(pair, **ask) == expected

    wait_until(lambda: each(pair, "engine_up") == [1, 1])
    before = each(pair, "generation_tokens_total")
    assert tokens(pair, **ask) == expected
    assert each(pair, "generation_tokens_total") == [count + 80 for count in before]
    assert "Traceback" not in pair.log_file.read_text()


def test_the_log_says_which_replica_spoke_and_which_ran_a_request(pair):
    pair.http.post(COMPLETIONS, json={"prompt": PROMPTS, "max_tokens": 1}, headers={"x-request-id": "both"})
    wait_until(lambda: re.search(r" id=both .* replica=0,1 ", pair.log_file.read_text()))
    assert set(re.findall(r"INFO (.*)The engine started", pair.log_file.read_text())) == {
        "[replica 0] ",
        "[replica 1] ",
    }


def test_both_sleep_and_one_that_restarts_meanwhile_sleeps_too(pair):
    expected = tokens(pair, temperature=0)
    assert pair.post("/sleep") == {"is_sleeping": True}
    wait_until(lambda: each(pair, "engine_sleep_state", sleep_state="weights_offloaded") == [1, 1])
    assert pair.post("/wake_up?tags=weights") == {"is_sleeping": True}
    engines_of(pair)["0"].kill()
    wait_until(lambda: each(pair, "engine_up") == [0, 1])
    wait_until(lambda: each(pair, "engine_up") == [1, 1])
    assert pair.post("/wake_up?tags=weights") == {"is_sleeping": True}
    wait_until(lambda: each(pair, "engine_sleep_state", sleep_state="awake") == [0, 0])
    assert pair.post("/wake_up?tags=kv_cache") == {"is_sleeping": False}
    assert tokens(pair, temperature=0) == expected


def test_load_outweighs_a_prefix_and_tenants_share_none():
    def request(length, salt=None):
        return Request(0, [1] * length, Sampling(1), cache_salt=salt)

    def second_choice(first, second, lead):
        balancer = LoadBalancer(2, 1 << 20)
        assert balancer.choose(first, {0: 0, 1: 0}) == 0
        return balancer.choose(second, {0: lead, 1: 0})

    assert [second_choice(request(1024), request(1024), lead) for lead in (3, 5)] == [0, 1]
    assert [second_choice(request(65536), request(65536), lead) for lead in (7, 9)] == [0, 1]
    assert second_choice(request(1024), request(1024, "other"), 0) == 1


def test_a_prefix_is_forgotten_as_the_cache_would_lose_it():
    balancer = LoadBalancer(2, 128)
    for token, replica in ((2, 1), (1, 0), (3, 0)):
        balancer.choose(Request(0, [token] * 128, Sampling(1)), {replica: 0})
    assert balancer.choose(Request(0, [1] * 128, Sampling(1)), {0: 0, 1: 0}) == 1


class PlayedReplica:
    """Takes the place of a process. A method is refused while it is in `refused`."""

    def __init__(self, config, environment, backlog):
        self.config, self.environment, self.calls, self.refused = config, environment, [], set()
        self.failure, self.stats, self.limits = "Starting.", Stats(), Limits(9, 9, 16, 9)
        self.start = self.use_vocabulary = self.close = self.disconnect = lambda *_: None
        self.stopped = asyncio.Event()
        self.kill = self.stopped.set

    async def ready(self):
        pass

    async def relay(self):
        await self.stopped.wait()
        self.fail_all("Stopped.")
        return "Stopped."

    def fail_all(self, message):
        self.failure = message

    def call(self, method, arguments):
        self.calls.append((method, *arguments))
        return asyncio.ensure_future(asyncio.sleep(0, JaxserveError("No.") if method in self.refused else method))


def play(monkeypatch, scenario, **options):
    async def run():
        engine = engine_client.EngineClient(ServerConfig(data_parallel_size=2, **options))
        engine.start(None)
        engine.use_vocabulary(None)
        await engine.ready()
        async with asyncio.timeout(60):
            await scenario(engine, asyncio.create_task(engine.relay()))

    monkeypatch.setattr(engine_client, "Replica", PlayedReplica)
    asyncio.run(run())


async def successor(engine, index, old):
    while engine.serving.get(index, old) is old:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return engine.serving[index]


def test_a_restarted_replica_is_brought_to_the_state_of_the_others(monkeypatch):
    async def scenario(engine, relay):
        first, second = engine.serving.values()
        for name in "abc":
            assert await engine.call("load", name, remember=name) == "load"
        await engine.call("unload", "b", forget="b")
        second.refused = {"reset", "load"}
        with pytest.raises(JaxserveError, match="No"):
            await engine.call("reset")
        assert (first.calls, len(engine.serving)) == (second.calls, 2)
        await engine.call("load", "d", remember="d")  # The second now differs, so it must not go on serving.
        assert list(engine.serving) == [0]
        assert (await successor(engine, 1, second)).calls == [("load", "a"), ("load", "c"), ("load", "d")]

    play(monkeypatch, scenario)


def test_replicas_have_their_own_gpus_and_seeds_and_the_server_ends_when_none_can_start(monkeypatch):
    async def scenario(engine, relay):
        first, second = engine.serving.values()
        second.kill()
        replicas = first, second, await successor(engine, 1, second)
        assert [replica.environment["CUDA_VISIBLE_DEVICES"] for replica in replicas] == ["4,5", "6,7", "6,7"]
        assert (first.config.seed, len({replica.config.seed for replica in replicas})) == (5, 3)

        async def refuse(self):
            raise StartupError("No GPU.")

        monkeypatch.setattr(PlayedReplica, "ready", refuse)
        for replica in engine.serving.values():
            replica.kill()
        assert await relay == engine.failure == "No replica of the engine can be started. No GPU."

    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    play(monkeypatch, scenario, tensor_parallel_size=2, seed=5)
    with pytest.raises(StartupError, match="needs 6 GPUs, not 4"):
        play(monkeypatch, scenario, tensor_parallel_size=3)


def test_a_restart_that_hangs_is_ended_and_tried_again(monkeypatch, log):
    async def scenario(engine, relay):
        hung = []

        async def hang_once(self):
            if not hung:
                hung.append(self)
                self.close = self.kill
                await asyncio.Future()

        monkeypatch.setattr(PlayedReplica, "ready", hang_once)
        (old := engine.serving[1]).kill()
        assert await successor(engine, 1, old) is not hung[0]
        assert hung[0].stopped.is_set()
        assert "restarts in 1 s. The engine was not ready after" in log.text

    monkeypatch.setattr(engine_client, "_RESTART_GRACE_SECONDS", 0.5)
    play(monkeypatch, scenario)


def test_what_cannot_have_replicas_says_so(seeded):
    with pytest.raises(StartupError, match="data_parallel_size is for the server only"):
        LLM(seeded("llama"), data_parallel_size=2)
    with pytest.raises(StartupError, match="--data-parallel-size with --nnodes"):
        ServerConfig(data_parallel_size=2, nnodes=2)


def test_with_expert_parallel_a_model_of_397b_fits_eight_cards(shared_models, seeded, tmp_path, capsys, log):
    config = json.loads((shared_models / "published/reconstructed/Qwen3.5-35B-A3B-FP8/config.json").read_text())
    text = config["text_config"]
    text |= {"hidden_size": 4096, "num_hidden_layers": 60, "layer_types": text["layer_types"][:4] * 15}
    text |= {"num_attention_heads": 32, "linear_num_value_heads": 64, "num_experts": 512, "num_experts_per_tok": 10}
    text |= {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def plan(model, *flags):
        main(["plan", str(model), "--gpu", "h200", "-dp", "8", "--language-model-only", "--json", *flags])
        report = json.loads(capsys.readouterr().out)
        return (report["fits"], report["devices"], report["replicas"], report["max_model_len"]), report["weight_bytes"]

    layout, weight_bytes = plan(tmp_path, "--enable-expert-parallel")
    assert (layout, 8 * weight_bytes) == ((True, 8, 1, 262144), pytest.approx(397e9, rel=0.03))
    assert plan(seeded("llama"))[0] == (True, 1, 8, 4096)
    assert "is one engine whose experts are spread over all 8 devices" in log.text
