import pytest
from flax import nnx

from devtools.seeded import ARCHITECTURES, WITH_TOWERS
from jaxserve.config import EngineConfig
from jaxserve.startup.resolve import resolve_model
from jaxserve.weights.hub import find_checkpoint
from jaxserve.weights.walking import walk


@pytest.mark.parametrize("name", [*ARCHITECTURES, *WITH_TOWERS])
def test_a_walk_finds_what_flax_does_in_the_same_order(seeded, name):
    model = resolve_model(EngineConfig(enable_lora=True), find_checkpoint(str(seeded(name))))
    kind = nnx.Module | nnx.Variable
    expected = [(tuple(map(str, path)), id(node)) for path, node in nnx.iter_graph(model) if isinstance(node, kind)]
    assert [(path, id(node)) for path, node in walk(model, kind)] == expected
    assert len(expected) > 30
