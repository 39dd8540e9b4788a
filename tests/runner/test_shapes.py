"""The sizes that a GPU runs the real scheduler's steps at."""

import numpy as np
import pytest

from devtools.traffic import chat_lengths, may_prefill, padding, record
from jaxserve.engine.plan import Capacity, PoolLayout
from jaxserve.runner.shapes import MOST_JOINED_ROWS, Ladder, SizeChooser, gpu_rungs, tokens_in

RUNGS = gpu_rungs(8192)


def recorded(streams, requests, lengths, drafts=0, rungs=RUNGS):
    capacity = Capacity(8192, 256, 8192, 16, (PoolLayout(1 << 14),), True, drafts=drafts, rungs=rungs)
    sizes = SizeChooser(capacity, Ladder(RUNGS), joins_programs=True, always_proposes=not drafts)
    steps = record(capacity, sizes, streams, requests, lengths)
    compiled = {*sizes.forward, *(size for by_requests in sizes.joined.values() for size in by_requests)}
    assert all(step.size in compiled and step.counts.sum() <= tokens_in(step.size) for step in steps)
    return steps


def lone_prompts():
    """One stream's decode steps are too small to count, so its replies may as well be short."""
    return ((prompt, 2) for prompt, _ in chat_lengths())


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize(("streams", "requests"), [(1, 400), (8, 120), (32, 200), (200, 700)])
def test_chat_traffic_is_hardly_padded_and_decodes_without_prefill_kernels(streams, requests, drafts):
    steps = recorded(streams, requests, lone_prompts() if streams == 1 else chat_lengths(), drafts)
    assert padding(steps) < 0.12
    decodes = [step for step in steps if step.only_decodes]
    assert decodes
    assert not any(map(may_prefill, decodes))
    full = [step for step in decodes if step.counts.min() > drafts]
    assert all(step.is_joined for step in full if len(step.counts) <= MOST_JOINED_ROWS)


def test_the_rungs_alone_would_not_do():
    assert padding(recorded(1, 400, lone_prompts(), rungs=())) > 0.15


@pytest.mark.parametrize(
    ("prompt", "chunks"), [(70, [70]), (300, [256, 44]), (900, [900]), (1100, [1024, 76]), (8000, [8000])]
)
def test_a_prompt_is_cut_only_where_that_saves_much(prompt, chunks):
    assert np.concatenate([step.counts for step in recorded(1, 1, [(prompt, 1)])]).tolist() == chunks


@pytest.mark.parametrize(
    ("streams", "drafts", "prompt", "chunks"),
    [(63, 3, 64, [64]), (255, 0, 64, [64]), (255, 3, 700, [700]), (60, 3, 64, [16] * 4)],
)
def test_streams_that_nearly_fill_a_rung_do_not_starve_a_prompt(streams, drafts, prompt, chunks):
    lengths = [(1, 1), *[(1, 1000)] * streams, (prompt, 1)]  # The last is sent when the first has ended.
    steps = recorded(streams + 1, len(lengths), lengths, drafts)
    assert [step.prompt_tokens for step in steps[1:] if step.prompt_tokens] == chunks
