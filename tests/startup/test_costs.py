"""The estimates by which drafting turns itself down, at published models' shapes."""

import pytest

from devtools.gpu_programs import H100
from devtools.shapes import LLAMA_8B, published_config
from jaxserve.config import EngineConfig
from jaxserve.startup.memory import bytes_per_token, plan_capacity
from jaxserve.startup.resolve import describe_model

BANDWIDTH = 0.85 * 3350e9


def planned(config, **speculation):
    engine = EngineConfig(max_model_len=8192, language_model_only=True, speculative_config=speculation)
    model = describe_model(engine, config)
    return model, plan_capacity(engine, model, H100).step_costs


def test_drafts_cost_a_dense_model_little_until_arithmetic_bounds_its_step():
    model, costs = planned(LLAMA_8B, method="ngram")
    assert costs.weights * BANDWIDTH == pytest.approx(bytes_per_token(model), rel=0.001)
    assert costs.token * 0.5 * 989e12 == pytest.approx(2 * 7.5e9, rel=0.01)  # all but its embedding
    alone, crowded, long = (
        costs.seconds(n, 3, keys) / costs.seconds(n, 0, keys) for n, keys in [(1, 99), (256, 99), (64, 8192)]
    )
    assert (alone < 1.01, crowded > 2.5, long < 1.2, costs.draft) == (True, True, True, 0)
    assert planned(LLAMA_8B, method="ngram", adaptive=False)[1] is None


def test_drafts_reach_more_experts_and_a_draft_model_has_its_own_cost(shared_models):
    config = published_config(shared_models, "Qwen3.5-35B-A3B-FP8")
    costs, plain = planned(config, method="mtp")[1], planned(config)[0]
    one_token = (costs.weights + costs.chosen * costs.experts + costs.state) * BANDWIDTH
    assert one_token == pytest.approx(bytes_per_token(plain), rel=0.01)
    assert 1.3 < costs.seconds(1, 3, 99) / costs.seconds(1, 0, 99) < 1.7
    assert 0.05 < costs.draft < 0.15
