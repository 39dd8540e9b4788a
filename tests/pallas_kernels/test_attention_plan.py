"""The plan's static bounds hold every batch, and its parts cover each tile's keys exactly once."""

import collections
import functools
from unittest import mock

import jax
import numpy as np
import pytest

from pallas_kernels.backend import Backend
from pallas_kernels.paged_attention.plan import TilePlan, list_tiles
from pallas_kernels.paged_attention.tiles import SIXTEEN_BIT
from tests.support.kernel_cases import ragged_batch

pytestmark = pytest.mark.triton

TOKENS, SEQUENCES, GROUP, ROWS, SHARES = 96, 40, 3, 16, 35  # The kernel takes 32 of anything at a time.
Merges = collections.namedtuple("Merges", "first_row end_row first_slot parts rows")


def interpreted_plan(batch, **sizes):
    from pallas_kernels.paged_attention.triton_plan import plan_work

    return plan_work(batch, **sizes | {"backend": Backend("interpret")})


@functools.partial(jax.jit, static_argnames="window")
def plan(batch, window=None):
    tiles, count = list_tiles(batch, tokens=TOKENS, shortest=1, longest=16, rows=ROWS, group=GROUP, window=window)
    sizes = {"tokens": TOKENS, "group": GROUP, "rows": ROWS, "keys": 64, "shares": SHARES}
    parts, merges, _ = interpreted_plan(batch, decodes=True, window=window, **sizes)
    return tiles, count, TilePlan(*parts.T[:7]), parts[:, 7], Merges(*merges.T)


def planned(sequences, **options):
    return jax.tree.map(np.asarray, plan(ragged_batch(sequences, range(len(sequences)), SEQUENCES), **options))


def part_lengths(sequences):
    parts = planned(sequences)[2]
    lengths = parts.key_end - parts.key_begin
    return lengths[lengths > 0]


def test_every_row_and_key_is_covered_once():
    rng = np.random.default_rng(0)
    for _ in range(200):
        queries = rng.choice(rng.choice([1, 1, 2, 6, 11, 16], 2), rng.integers(1, SEQUENCES + 1))
        queries = queries[np.cumsum(queries) <= TOKENS]
        sequences = [(n, n + int(2 ** rng.uniform(0, rng.choice([8, 17])))) for n in queries]
        tiles, count, parts, slot, merges = planned(sequences, window=1000 if rng.random() < 0.3 else None)

        rows = np.concatenate([np.arange(tiles.first_row[i], tiles.end_row[i]) for i in range(count)])
        assert rows.tolist() == list(range(queries.sum() * GROUP))
        live = parts.key_end > parts.key_begin
        assert (live[:-1] >= live[1:]).all()
        slots = slot[live & (slot >= 0)]
        assert len(set(slots)) == len(slots) == merges.parts[merges.end_row > merges.first_row].sum()
        assert (slots < SHARES).all()
        for i in range(count):
            own = live & (parts.first_row == tiles.first_row[i])
            for field in ("end_row", "shift", "table_row", "first_token"):
                assert set(getattr(parts, field)[own]) == {getattr(tiles, field)[i]}
            assert [tiles.key_begin[i], *parts.key_end[own]] == [*parts.key_begin[own], tiles.key_end[i]]
            merge = (merges.first_row == tiles.first_row[i]) & (merges.end_row == tiles.end_row[i])
            if own.sum() == 1:
                assert (slot[own].item(), merge.any()) == (-1, False)
            else:
                assert slot[own].tolist() == (merges.first_slot[merge] + np.arange(merges.parts[merge].item())).tolist()


def test_a_long_decode_is_spread_out_alone_and_among_short_ones():
    assert len(part_lengths([(1, 65536)])) >= SHARES - 1
    assert part_lengths([(1, 100)] * 31 + [(1, 65536)]).max() < 65536 / (SHARES / 2)


def test_short_contexts_are_not_split():
    assert part_lengths([(1, 128), (1, 5)]).tolist() == [128, 5]


def programs_of(sequences, capability, heads, kv_heads, dim):
    """The prefill launch's tile, and the keys of each of its busy programs in the order in which they start."""
    from pallas_kernels.paged_attention.triton import plan_launches

    result, backend = (
        jax.ShapeDtypeStruct((sum(n for n, _ in sequences), heads, dim), "bfloat16"),
        Backend("triton", capability),
    )
    launches = []

    def prefill_parts(batch):
        with mock.patch("pallas_kernels.paged_attention.triton.plan_work", interpreted_plan):
            launches.extend(plan_launches(batch, result, kv_heads, None, backend))
        return launches[1][2].parts

    parts = np.asarray(jax.jit(prefill_parts)(ragged_batch(sequences, range(len(sequences)), len(sequences))))
    (size, copies, _), keys = launches[1], parts[:, 4] - parts[:, 3]
    return size, keys[keys > 0].repeat(copies)


@pytest.mark.parametrize("capability", SIXTEEN_BIT)
@pytest.mark.parametrize("shape", [(16, 2, 256), (32, 4, 512)], ids=["Qwen3.5-35B", "Gemma 4 31B"])
def test_64_new_tokens_on_100_000_fill_the_card(capability, shape):
    _, keys = programs_of([(64, 100_064)], capability, *shape)
    assert 1 <= len(keys) / Backend("triton", capability).multiprocessors <= 2
    assert keys.max() / keys.mean() < 1.02


def test_the_longest_programs_start_first_whatever_the_order_of_the_sequences():
    size, keys = programs_of([(900, 900), (64, 100_064), (2000, 3000), (30, 30)], 90, 16, 2, 256)
    assert (keys[1:] <= np.minimum.accumulate(keys)[:-1] + 2 * size.keys).all()
    assert keys.max() <= keys.sum() / Backend("triton", 90).multiprocessors


@pytest.mark.parametrize(("capability", "most"), [(80, 0.51), (90, 0.38), (100, 0.51), (120, 0.51)])
def test_heads_of_512_load_fewer_keys_than_tiles_of_32_rows_would(capability, most):
    tokens, heads, dim = 8192, 32, 512
    size, keys = programs_of([(tokens, tokens)], capability, heads, 4, dim)
    assert keys.sum() * (dim + size.columns(dim)) <= most * (heads * tokens**2 / 2) / 32 * 2 * dim
