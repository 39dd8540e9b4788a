import pytest

from devtools.shapes import LLAMA_8B, published_config
from jaxserve import StartupError
from jaxserve.config import EngineConfig
from jaxserve.models import build_model
from jaxserve.runner.device import Device
from jaxserve.startup.memory import plan_capacity, pool_bytes, workspace_bytes
from jaxserve.weights.loading import weight_bytes
from pallas_kernels.backend import Backend

GIB, TOKEN_BYTES = 1 << 30, 32 * 2 * 8 * 128 * 2
STATE_BYTES, QWEN_TOKEN_BYTES = 30 * 4 * (32 * 128 * 128 + 3 * 8192), 10 * 2 * 2 * 256 * 2


@pytest.fixture(scope="module")
def model():
    return build_model(LLAMA_8B)


@pytest.fixture(scope="module")
def qwen(shared_models):
    return build_model(published_config(shared_models, "Qwen3.5-35B-A3B-FP8"))


def plan(model, gib=72, is_gpu=True, kernels="xla", **options):
    return plan_capacity(EngineConfig(**options), model, Device("the card", is_gpu, gib * GIB, Backend(kernels)))


def room(model, capacity):
    return 72 * GIB - weight_bytes(model) - workspace_bytes(model, capacity, Device("", True, 0, Backend("xla")))


def tokens(capacity, pool=0):
    return capacity.pools[pool].num_pages * capacity.page_size


def test_the_cache_takes_what_weights_and_workspace_leave(model):
    capacity = plan(model)
    workspace = workspace_bytes(model, capacity, Device("", True, 0, Backend("xla")))
    assert weight_bytes(model) == pytest.approx(16.06e9, rel=1e-3)
    assert 0 <= 72 * GIB - weight_bytes(model) - workspace - tokens(capacity) * TOKEN_BYTES < 16 * TOKEN_BYTES


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_num_seqs": 2, "max_model_len": 1000}, 2016),
        ({"kv_cache_memory_bytes": GIB, "max_model_len": 1000}, 8192),
        ({"num_gpu_blocks_override": 70, "block_size": 32, "max_model_len": 1000}, 2240),
        ({"is_gpu": False, "max_model_len": 1000}, 4096),
        ({"is_gpu": False, "max_model_len": 32768}, 32768),
        ({"is_gpu": False, "kernels": "interpret", "max_model_len": 1000}, 1008),
    ],
)
def test_the_pool_is_no_larger_than_it_needs_or_was_asked_to_be(model, options, expected):
    assert tokens(plan(model, **options)) == expected


def test_auto_is_the_longest_request_that_fits(model):
    capacity = plan(model, gib=24, max_model_len="auto")
    assert 1000 < capacity.max_model_len == tokens(capacity) < 131072
    assert plan(model, max_model_len=-1).max_model_len == 131072


def sliding_llama(full_layers):
    sliding = {"architectures": ["Qwen3ForCausalLM"], "use_sliding_window": True, "sliding_window": 1024}
    return build_model(LLAMA_8B | sliding | {"max_window_layers": full_layers})


@pytest.mark.parametrize(
    "options", [{"is_gpu": False, "kv_cache_memory_bytes": 40 * GIB}, {"num_gpu_blocks_override": 1 << 15}]
)
def test_a_sliding_pool_with_memory_of_its_own_is_sized_by_its_window(options):
    capacity = plan(sliding_llama(4), max_num_seqs=4, max_num_batched_tokens=8192, **options)
    assert ([pool.window for pool in capacity.pools], capacity.pages_per_block) == ([None, 1024], 0)
    assert tokens(capacity, 0) == 4 * 131072
    assert 8192 + 4 * 1024 <= tokens(capacity, 1) < 8192 + 4 * 1100


def test_blocks_are_no_more_than_all_slots_could_fill():
    capacity = plan(sliding_llama(4), max_num_seqs=4)
    assert (capacity.pages_per_block, capacity.pools[1].num_pages) == (7, capacity.blocks)
    assert 8192 + 4 * 1024 <= (tokens(capacity) - 4 * 131072) / 7 < 8192 + 4 * 1100


def test_a_few_sliding_layers_take_no_blocks_which_they_could_not_fill():
    assert plan(sliding_llama(28)).pages_per_block == 0


def test_recurrent_state_is_paid_for_and_bounds_the_default_slots(qwen):
    assert plan(qwen).max_num_seqs == 256
    spare = 46 * GIB - weight_bytes(qwen)
    assert spare // 3 // STATE_BYTES < plan(qwen, gib=46, max_model_len=4096).max_num_seqs <= spare // STATE_BYTES
    apart = plan(qwen, kv_cache_memory_bytes=6 * GIB)
    assert (apart.pages_per_block, apart.max_num_seqs) == (0, (72 * GIB - weight_bytes(qwen)) // 3 // STATE_BYTES)
    for capacity in (plan(qwen), apart):
        states = 0 if capacity.pages_per_block else capacity.max_num_seqs + capacity.snapshots
        assert tokens(capacity) * QWEN_TOKEN_BYTES + states * STATE_BYTES <= sum(pool_bytes(qwen, capacity).values())
        assert sum(pool_bytes(qwen, capacity).values()) <= room(qwen, capacity)


def test_snapshots_take_an_eighth_of_the_room_but_give_way_to_the_pages_that_were_asked_for(qwen):
    cached, plain = plan(qwen), plan(qwen, enable_prefix_caching=False)
    assert plain.snapshots == 0
    assert cached.snapshots == tokens(plain) * QWEN_TOKEN_BYTES // 8 // STATE_BYTES
    assert tokens(cached) > 0.99 * tokens(plain)  # They lie in blocks that no request needs.
    apart = plan(qwen, kv_cache_memory_bytes=6 * GIB)
    assert plan(qwen, kv_cache_memory_bytes=room(qwen, apart) - (apart.max_num_seqs + 3) * STATE_BYTES).snapshots == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gib": 12}, r"does not fit in memory: its bfloat16 weights take 14.96 GiB.* the card has 12.00 GiB"),
        ({"gib": 24}, r"cannot hold a request of 131072 tokens.* Set --max-model-len to \d+"),
        ({"kv_cache_memory_bytes": 70 * GIB}, "Lower --kv-cache-memory-bytes"),
        ({"kv_cache_memory_bytes": 1, "max_model_len": "auto"}, "raise --kv-cache-memory-bytes"),
        ({"kv_cache_memory_bytes": GIB, "num_gpu_blocks_override": 9}, "Give one"),
        ({"max_model_len": 131073}, "more than the 131072 positions"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_flag_to_change(model, options, message):
    with pytest.raises(StartupError, match=message):
        plan(model, **options)
