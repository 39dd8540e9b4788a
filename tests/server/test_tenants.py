"""What one key has had compiled saves another key no time. test_images.py shows the same of prefixes."""

import os

import pytest

from tests.support.server import SMALL, as_flags, running_server

# Python runs this as the server's process starts, and the engine's.
COUNTING = """
from jaxserve.text.grammar import guide
compile_grammar = guide.compile_grammar
guide.compile_grammar = lambda *given: print("COMPILING", flush=True) or compile_grammar(*given)
"""


@pytest.mark.slow
def test_both_processes_compile_a_schema_once_for_each_key(seeded, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(COUNTING)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    with running_server(seeded("llama"), *as_flags(SMALL), "--enforce-eager", "--api-key", "a", "b", env=env) as server:
        compiled = []
        for key in "aabb":
            server.http.headers["x-api-key"] = key
            server.post("/v1/completions", prompt="a", guided_json={"type": "boolean"})
            compiled.append(server.log_file.read_text().count("COMPILING"))
    assert compiled == [2, 2, 4, 4]
