"""The real hub client, against a mirror on loopback."""

import contextlib
import hashlib
import json
import os
import subprocess

import pytest
from huggingface_hub import constants

from devtools.server import JAXSERVE
from jaxserve import StartupError
from jaxserve.commands.cli import main
from jaxserve.lora.peft import find_adapter
from jaxserve.weights.hub import find_checkpoint
from tests.support.file_server import serving

NAME, HELD = "someone/model", "a" * 40
FILES = {"config.json": b"{}", "generation_config.json": b'{"eos_token_id": 7}', "model.safetensors": b"weights"}


def etag(name):
    return hashlib.sha1(FILES[name]).hexdigest()


@pytest.fixture
def mirror(monkeypatch):
    def start(listing_status=200):
        def answer(handler):
            path = handler.path.split("?")[0]
            name = path.rpartition("/")[2]
            if path in (f"/api/models/{NAME}", f"/api/models/{NAME}/revision/main"):
                handler.reply(json.dumps({"id": NAME, "sha": HELD}).encode())
            elif path == f"/api/models/{NAME}/tree/{HELD}" and listing_status != 200:
                handler.reply(status=listing_status)
            elif path == f"/api/models/{NAME}/tree/{HELD}":
                listed = [{"type": "file", "path": file, "oid": etag(file), "size": len(FILES[file])} for file in FILES]
                handler.reply(json.dumps(listed).encode())
            elif name in FILES and path in (f"/{NAME}/resolve/{revision}/{name}" for revision in ("main", HELD)):
                content = FILES[name] if handler.command == "GET" else b""
                handler.reply(content, etag=etag(name), x_repo_commit=HELD, content_length=len(FILES[name]))
            else:
                handler.reply(status=404)

        url = f"http://127.0.0.1:{stack.enter_context(serving(answer))[0]}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    with contextlib.ExitStack() as stack:
        yield start


def test_a_mirror_gives_one_commit_whole_and_it_then_opens_offline(mirror, tmp_path, monkeypatch):
    mirror()
    checkpoint = find_checkpoint(NAME, download_dir=str(tmp_path))
    assert sorted(path.name for path in checkpoint.folder.iterdir()) == ["config.json", "generation_config.json"]
    checkpoint.fetch(["model.safetensors"])
    assert checkpoint.folder.name == HELD
    assert {path.name: path.read_bytes() for path in checkpoint.folder.iterdir()} == FILES

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_checkpoint(NAME, download_dir=str(tmp_path)).folder == checkpoint.folder


def test_an_adapter_comes_from_the_hub_though_it_has_none_of_a_models_files(mirror, tmp_path, monkeypatch):
    files = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"factors"}
    monkeypatch.setitem(globals(), "FILES", files)
    mirror()
    folder = find_adapter(NAME, str(tmp_path))
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == files
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_adapter(NAME, str(tmp_path)) == folder


@pytest.mark.parametrize("status", [403, 404])
def test_a_mirror_that_lists_nothing_is_reported_with_its_status(mirror, status, tmp_path):
    mirror(status)
    with pytest.raises(StartupError, match=f"Cannot get the model {NAME}: .*HTTP {status}"):
        find_checkpoint(NAME, download_dir=str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--quantization=awq", "--tool-call-parser=mine"])
def test_a_server_that_cannot_start_asks_for_no_weights(seeded, tmp_path, flag):  # fault W3
    files = {path.name: path.read_bytes() for path in seeded("llama").iterdir()}
    tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}

    def answer(handler):
        path = handler.path.split("?")[0]
        if (name := path.rpartition("/")[2]) in files:
            content = files[name] if handler.command == "GET" else b""
            handler.reply(content, etag=tags[name], x_repo_commit=HELD, content_length=len(files[name]))
        else:
            listed = [{"type": "file", "path": name, "oid": tags[name], "size": len(files[name])} for name in files]
            handler.reply(json.dumps(listed if "/tree/" in path else {"id": NAME, "sha": HELD}).encode())

    with serving(answer) as (port, paths):
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HUB_OFFLINE": "0"}
        command = [*JAXSERVE, "serve", NAME, flag, "--port=0", f"--download-dir={tmp_path}"]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | hub, timeout=120, check=False)
    assert flag.partition("=")[0] in done.stderr.splitlines()[-1]
    assert any(path.endswith("/config.json") for path in paths)
    assert not any(path.endswith(".safetensors") for path in paths)


def test_the_token_flag_reaches_the_hub(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "other")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    seen = []

    def answer(handler):
        seen.append(handler.headers["authorization"])
        handler.reply(status=403)

    with serving(answer) as (port, _):
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")
        assert main(["plan", NAME, "--gpu=h100", "--hf-token=sesame", f"--download-dir={tmp_path}"]) == 1
    assert "Bearer sesame" in seen
