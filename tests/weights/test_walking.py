import pytest
from flax import nnx

from devtools.seeded import ARCHITECTURES, WITH_TOWERS
from devtools.seeded.drafts import SPECS as DRAFTS
from devtools.seeded.drafts import make_draft
from jaxserve.config import EngineConfig
from jaxserve.startup.resolve import resolve_model
from jaxserve.weights.hub import find_checkpoint
from jaxserve.weights.walking import walk


@pytest.mark.parametrize("name", [*ARCHITECTURES, *WITH_TOWERS, *DRAFTS, "mtp"])
def test_a_walk_finds_what_flax_does_in_the_same_order(seeded, tmp_path, name):
    options = {"enable_lora": True}
    if name == "mtp":
        name, options = "qwen3_5_moe", {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
    elif name in DRAFTS:
        name, options = DRAFTS[name].target, {"speculative_config": {"model": str(make_draft(name, tmp_path))}}
    model = resolve_model(EngineConfig(**options), find_checkpoint(str(seeded(name))))
    kind = nnx.Module | nnx.Variable
    expected = [(tuple(map(str, path)), id(node)) for path, node in nnx.iter_graph(model) if isinstance(node, kind)]
    assert [(path, id(node)) for path, node in walk(model, kind)] == expected
    assert len(expected) > 30
