import concurrent.futures
import os
import subprocess

import psutil
import pytest

from devtools.seeded.adapters import make_adapter
from devtools.server import JAXSERVE, as_flags, wait_until
from jaxserve import StartupError
from jaxserve.config import ServerConfig
from jaxserve.config.options import build_config
from tests.support.adapters import WITH_SLOTS, adapter_cases, edit_adapter
from tests.support.expected import golden_cases
from tests.support.server import running_server

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
FLAGS = ["--enable-lora", *as_flags({name: value for name, value in WITH_SLOTS.items() if name != "enable_lora"})]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: str(make_adapter("llama", kind, tmp_path_factory.mktemp(kind))) for kind in ("all", "qv")}


@pytest.fixture(scope="module")
def served(seeded, folders):
    modules = f"all={folders['all']}", f'{{"name": "qv", "path": "{folders["qv"]}", "base_model_name": "other"}}'
    env = os.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
    flags = *FLAGS, "--served-model-name=tiny", "--api-key=any", "--lora-modules", *modules
    with running_server(seeded("llama"), *flags, env=env) as server:
        server.http.headers["authorization"] = "Bearer any"
        yield server


def complete(server, model, case, **more):
    body = {"prompt": case["prompt_token_ids"], "max_tokens": 16, "temperature": 0, "ignore_eos": True} | more
    reply = server.post("/v1/completions", model=model, return_token_ids=True, **body)
    assert reply["model"] == model
    return reply["choices"][0]["token_ids"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_an_adapters_name_is_a_model_on_every_route(served, folders):
    cards = [(card["id"], card["root"], card["parent"]) for card in served.http.get("/v1/models").json()["data"]]
    assert cards[1:] == [("all", folders["all"], "tiny"), ("qv", folders["qv"], "other")]
    cases = {"tiny": golden_cases("llama")[2]} | {kind: adapter_cases("llama", kind)[1] for kind in folders}
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda name: complete(served, name, cases[name])[0], cases))
    assert replies == [case["output_token_ids"] for case in cases.values()]

    texts, asked = {}, {"temperature": 0, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}
    for name in ("tiny", "all"):
        chat, message = (served.post(path, model=name, **asked) for path in ("/v1/chat/completions", "/v1/messages"))
        response = served.post("/v1/responses", model=name, input="Hello", temperature=0, max_output_tokens=8)
        assert chat["model"] == message["model"] == response["model"] == name
        texts[name] = chat["choices"][0]["message"]["content"]
        assert message["content"][0]["text"] == response["output"][0]["content"][0]["text"] == texts[name]
    assert texts["tiny"] != texts["all"]
    (info,) = (sample.labels for sample in served.samples() if sample.name == "vllm:lora_requests_info")
    assert (info["max_lora"], info["waiting_lora_adapters"]) == ("3", "")
    assert served.post("/tokenize", model="qv", prompt="a") == served.post("/tokenize", prompt="a")
    assert served.metric("compilations_after_warmup_total") == 0


def test_adapters_come_and_go_while_serving_and_share_no_cache_under_one_name(served, folders):
    first, second = (adapter_cases("llama", kind)[1] for kind in folders)
    loaded = served.http.post(LOAD, json={"lora_name": "new", "lora_path": folders["all"]})
    assert (loaded.status_code, loaded.text) == (200, "Success: LoRA adapter 'new' added successfully.")
    assert [complete(served, "new", first) for _ in range(2)] == [(first["output_token_ids"], hit) for hit in (0, 32)]
    complete(served, "new", second)

    asked = {
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 200,
        "temperature": 0,
        "extra_body": {"ignore_eos": True},
    }
    expected = served.sdk.chat.completions.create(model="all", **asked).choices[0].message.content
    with served.engine_paused():
        running = served.sdk.chat.completions.create(model="new", stream=True, **asked)
    replacing = {"lora_name": "new", "lora_path": folders["qv"], "load_inplace": True}
    assert served.http.post(LOAD, json=replacing).status_code == 200
    assert complete(served, "new", second) == (second["output_token_ids"], 0)
    assert served.http.post(UNLOAD, json={"lora_name": "new"}).status_code == 200
    assert "".join(chunk.choices[0].delta.content or "" for chunk in running) == expected
    refused = served.http.post("/v1/completions", json={"model": "new", "prompt": "a"})
    assert (refused.status_code, refused.json()["error"]["message"][-14:]) == (404, "tiny, all, qv.")
    wait_until(lambda: served.log_file.read_text().count("Freed the adapter 'new'") == 2, 30)
    assert served.metric("compilations_after_warmup_total") == 0


def test_bad_loads_name_the_cause_and_change_nothing(served, folders, tmp_path):
    dora = str(edit_adapter(make_adapter("llama", "qv", tmp_path), use_dora=True))
    for path, body, status, words in [
        (LOAD, {"lora_name": "all", "lora_path": folders["qv"]}, 400, "load_inplace"),
        (LOAD, {"lora_name": "all", "lora_path": dora, "load_inplace": True}, 400, "use_dora"),
        (LOAD, {"lora_name": "tiny", "lora_path": folders["qv"]}, 400, "base model"),
        (LOAD, {"lora_name": "a", "lora_path": str(tmp_path / "absent")}, 400, "is not a folder"),
        (LOAD, {"lora_name": "a"}, 400, "lora_path"),
        (UNLOAD, {"lora_name": "absent"}, 404, "absent"),
    ]:
        response = served.http.post(path, json=body)
        assert (response.status_code, words in response.json()["error"]["message"]) == (status, True), response.text
    for path in (LOAD, UNLOAD):
        assert (
            served.http.post(path, json={"lora_name": "all"}, headers={"authorization": "Bearer no"}).status_code == 401
        )
    case = adapter_cases("llama", "all")[0]
    assert complete(served, "all", case)[0] == case["output_token_ids"]


def test_the_routes_do_not_exist_unless_they_are_switched_on(server):
    assert [server.http.post(path, json={}).status_code for path in (LOAD, UNLOAD)] == [404, 404]
    assert not build_config(ServerConfig, {"model": "m", "enable_lora": True}).allow_runtime_lora_updating


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_modules": ["a=b"], "enable_lora": False}, "needs --enable-lora"),
        ({"lora_modules": ["a"]}, "name=path"),
        ({"lora_modules": [{"name": "a", "path": "b", "rank": 8}]}, "name=path"),
        ({"lora_modules": ["a=b", {"name": "a", "path": "c"}]}, "the name a"),
        ({"lora_modules": ["m=b"]}, "the name m"),
    ],
)
def test_bad_modules_are_refused(options, message):
    with pytest.raises(StartupError, match=message):
        _ = build_config(ServerConfig, {"model": "m", "enable_lora": True} | options).adapters


def test_adapter_flags_without_enable_lora_are_logged_as_idle(log):
    with log.at_level("INFO", "jaxserve"):
        for enabled in (True, False):
            build_config(ServerConfig, {"model": "m", "max_loras": 2, "enable_lora": enabled})
    assert log.messages == ["--max-loras has no effect: it needs --enable-lora."]


def test_an_adapter_that_cannot_be_used_stops_start_up(seeded, tmp_path):
    folder = edit_adapter(make_adapter("llama", "qv", tmp_path), modules_to_save=["lm_head"])
    command = [*JAXSERVE, "serve", seeded("llama"), *FLAGS, "--port=0", "--lora-modules", f"mine={folder}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert (done.returncode > 0, "Traceback" in done.stderr) == (True, False)
    assert "The adapter mine cannot be used. It sets modules_to_save" in done.stderr


@pytest.mark.slow
def test_a_server_whose_replicas_all_die_comes_back_with_its_adapters(seeded, folders):
    flags = (
        *FLAGS,
        "-dp=2",
        "--enforce-eager",
        "--no-check-kernels",  # The fixture has checked them.
        "--allow-runtime-lora-updating",
        "--lora-modules",
        f"all={folders['all']}",
    )
    with running_server(seeded("llama"), *flags) as server:
        assert server.http.post(LOAD, json={"lora_name": "qv", "lora_path": folders["qv"]}).status_code == 200
        for engine in psutil.Process(server.process.pid).children():
            engine.kill()
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert "restarting" in server.http.post("/v1/completions", json={"prompt": "a"}).text
        wait_until(lambda: all(server.metric("engine_up", engine=engine) for engine in "01"))
        for kind in folders:
            case = adapter_cases("llama", kind)[1]
            assert [complete(server, kind, case)[0] for _ in range(2)] == [case["output_token_ids"]] * 2
        assert [server.metric("generation_tokens_total", engine=engine) for engine in "01"] == [32, 32]
