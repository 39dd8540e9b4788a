"""XLA compiles the proposal of three drafts for a GPU that is not here, at published models' widths."""

import jax
import pytest

from devtools.gpu_programs import gpu_programs
from devtools.launches import compile_launches
from devtools.shapes import DRAFT_MODELS, draft_options, published_config
from devtools.step_costs import Costs
from jaxserve.layers.shortlist import plain_weight
from jaxserve.runner.shapes import Decoding
from jaxserve.weights.weight import value

pytestmark = [pytest.mark.triton, pytest.mark.optimised, pytest.mark.usefixtures("no_compile_cache")]
EAGLE3, ASSISTANT = DRAFT_MODELS


@pytest.mark.parametrize(
    ("target", "layers", "draft", "rows"),
    [
        pytest.param("Qwen3.5-2B", 4, None, 8, marks=pytest.mark.slow),
        pytest.param("Llama-3.1-8B-Instruct", 6, EAGLE3, 32, marks=pytest.mark.heavy),
        pytest.param("gemma-4-26B-A4B-it", 6, ASSISTANT, 32, marks=pytest.mark.heavy),
    ],
)
def test_three_drafts_read_under_half_of_three_heads_in_one_graph(shared_models, tmp_path, target, layers, draft, rows):
    mtp = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
    options = (draft_options(draft, tmp_path) if draft else mtp) | {"max_model_len": 8192}
    model, _, programs = gpu_programs(published_config(shared_models, target, layers), **options)
    compiled = compile_launches(programs.propose.lower(Decoding(4 * rows, rows, 4)))
    assert compiled.thunks == ["CommandBuffer"]
    assert compiled.executable.memory_analysis().temp_size_in_bytes < 1 << 28  # So no pool is copied to be read.
    attending = [launch for launch in compiled.launches if launch.name == "attention_kernel"]
    assert len(attending) == 3 * len(model.draft_model.cache_of_layer)  # One for prefills would be a second.

    head, costs = value(plain_weight(model.draft_model.head(model))), Costs(model, compiled, rows)
    own = {id(leaf) for leaf in (head, *jax.tree.leaves(model.draft_model.shortlist))}
    places = [at for at, leaf in enumerate(jax.tree.leaves(model)) if id(leaf) in own]
    read = sum(costs.weight_reads(launch)[at] for launch in compiled.launches for at in places)
    share = read / (3 * head.size * head.dtype.itemsize)
    print(f"{len(compiled.launches)} launches read {share:.1%} of three heads")
    assert 0.25 < share < 0.5
    assert costs.vocabulary_sorts() == []
