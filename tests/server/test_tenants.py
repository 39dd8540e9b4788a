"""What one key has had compiled or encoded saves another key no time. test_images.py shows the same of prefixes."""

import os

import pytest

from devtools.seeded import picture
from devtools.server import as_flags
from tests.support.images import QUICK, asking, saved
from tests.support.server import running_server

# Python runs this as the server's process starts, and the engine's.
COUNTING = """
from jaxserve.text.grammar import guide
compile_grammar = guide.compile_grammar
guide.compile_grammar = lambda *given: print("COMPILING", flush=True) or compile_grammar(*given)
from jaxserve.engine import images
Encoding = images.Encoding
images.Encoding = lambda *given: print("ENCODING", flush=True) or Encoding(*given)
"""


pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def counts(seeded, tmp_path_factory):
    """How often the log has a word, after each of two requests under one key and two under another."""
    folder = tmp_path_factory.mktemp("counting")
    (folder / "sitecustomize.py").write_text(COUNTING)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}
    flags = *as_flags(QUICK), "--enforce-eager", "--no-enable-prefix-caching", "--api-key", "a", "b"

    def count(word, **body):
        for key in "aabb":
            server.http.headers["x-api-key"] = key
            server.post("/v1/chat/completions", max_tokens=1, **body)
            yield server.log_file.read_text().count(word)

    with running_server(seeded("qwen3_5_images"), *flags, env=env) as server:
        yield count


def test_both_processes_compile_a_schema_once_for_each_key(counts):
    assert list(counts("COMPILING", messages=asking("a"), guided_json={"type": "boolean"})) == [2, 2, 4, 4]


def test_an_image_is_encoded_once_for_each_key(counts):
    assert list(counts("ENCODING", messages=asking(saved(picture("a", 16, 16))))) == [1, 1, 2, 2]
