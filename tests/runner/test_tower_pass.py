"""The published towers' programs at their largest image, compiled and not run."""

import dataclasses
import math

import pytest

from devtools.gpu_programs import SETUPS
from jaxserve.config import EngineConfig
from jaxserve.runner.catalog import Catalog
from jaxserve.runner.hosts import Hosts
from jaxserve.startup.device import open_devices
from jaxserve.startup.memory import image_bytes, plan_capacity
from jaxserve.startup.resolve import describe_model
from jaxserve.weights.hub import find_checkpoint


def check_fits(model, capacity, tower):
    """The embeddings, `x` and what the layers share stay in memory beside each program's own."""
    size = tower.ladder.sizes[-1]
    begin, *later = (program[size].memory_analysis() for program in (tower.begin, tower.layer, tower.end))
    at_work = begin.output_size_in_bytes + max(memory.temp_size_in_bytes for memory in (begin, *later))
    embeddings = 4 * math.prod(tower.end.arguments(size)[0].shape)
    assert later[-1].alias_size_in_bytes == embeddings
    assert at_work + embeddings <= image_bytes(model, capacity)


@pytest.mark.heavy
@pytest.mark.triton
@pytest.mark.parametrize("name", SETUPS)
def test_a_setups_tower_compiles_for_its_gpu_within_what_plan_allowed(shared_models, name):
    model, capacity, programs = SETUPS[name].programs(shared_models, SETUPS[name].period)
    check_fits(model, capacity, programs.tower)


@pytest.mark.slow
@pytest.mark.optimised
def test_the_xla_path_holds_no_matrix_of_all_patches_by_all(shared_models):
    """For these 65,536 patches, one head's would take 16 GiB."""
    config = EngineConfig(model=str(shared_models / "published" / "Qwen3.5-2B"), max_model_len=16384, max_num_seqs=1)
    checkpoint = find_checkpoint(config.model)
    model = describe_model(config, checkpoint.model_config({}), checkpoint=checkpoint)
    device, mesh = open_devices(config, Hosts(config))
    capacity = plan_capacity(config, model, device := dataclasses.replace(device, memory=32 << 30))
    tower = Catalog(config, model, capacity, device, mesh).tower
    assert tower.ladder.sizes == (256, 512, 1024, 2048, 4096, 8192, 16384)
    check_fits(model, capacity, tower)
