"""The Mosaic GPU source of ragged paged attention.

TMA brings a tile's keys and values, page by page, into a ring of stages, ahead of the wgmmas that read them. In a
prefill, two warpgroups share each stage and a third only fetches. In a decode one warpgroup does both, so that several
programs fit on a multiprocessor. Scores are kept in base 2: the scale includes log2(e).
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backend import Backend
from pallas_kernels.paged_attention.plan import TilePlan
from pallas_kernels.runtime.mosaic import ROWS, add_product, product


@dataclasses.dataclass(frozen=True)
class Shape:
    kv_heads: int
    group: int
    page_size: int
    window: int | None
    scale: float
    keys: int  # in a stage
    stages: int
    readers: int  # warpgroups that attend, each with rows of its own

    @property
    def rows(self) -> int:
        """Those of a reader's 64 that it uses: whole tokens."""
        return ROWS // self.group * self.group

    @property
    def piece(self) -> int:
        """Keys in one copy."""
        return min(self.page_size, self.keys)


def attention_kernel(
    q: Any,  # [N, T * G + spare rows, K]
    pool: Any,  # [pages * 2 * N * pieces in a page, piece, K]
    page_table: Any,  # [rows, max_pages]
    tiles: Any,  # [parts, 9], as in triton_plan.Work
    ahead: Any,  # [T * G + spare rows] `RaggedBatch.ahead`, counted in rows; or None
    out: Any,  # [T * H, K]
    *partials: Any,  # in a decode: sums [slots * N * 64, K] and stats [slots, N, 2, 64]
    shape: Shape,
    backend: Backend,
) -> None:
    """One program attends one tile, for one KV head. With a slot, it leaves a partial result for the merge."""
    index, head = lax.div(lax.axis_index("program"), shape.kv_heads), lax.rem(lax.axis_index("program"), shape.kv_heads)
    begin, end, dim = tiles[index, 3], tiles[index, 4], q.shape[2]

    def run(memory: Any, filled: Any, *barriers: Any) -> None:
        (queries, keys, values), (staged_out, *staged_sums) = memory
        tile = TilePlan(tiles[index, 0], tiles[index, 1], tiles[index, 2], begin, end, tiles[index, 5], tiles[index, 6])
        ring = _Ring(shape, tile, keys, values, filled, *barriers)
        fetch = functools.partial(ring.fetch, pool, page_table, head)

        def read(reader: Array | int) -> None:
            first_row = tile.first_row + reader * shape.rows
            first_token = lax.div(first_row, shape.group)
            tokens = lax.div(jnp.minimum(tile.end_row - first_row, shape.rows), shape.group)
            own = q.at[head, pl.ds(first_row, ROWS)]
            queries[reader] = plgpu.load(own, layout=plgpu.Layout.WGMMA, optimized=False)
            plgpu.commit_smem()
            own_ahead = None if ahead is None else ahead.at[pl.ds(first_row, ROWS)]
            peak, total, acc = _attend(queries.at[reader], first_token + tile.shift, own_ahead, ring, fetch, backend)
            ring.meet()  # Results are staged where the stages were.

            def finish() -> None:
                staged_out[reader] = (acc * _spread(1 / total, dim)).astype(out.dtype)
                first = (first_token * shape.kv_heads + head) * shape.group
                _store(staged_out.at[reader], out, first, shape.kv_heads * shape.group, tokens, shape.group)

            def leave_part(slot: Array) -> None:
                sums, stats = partials
                stats[slot, head, 0], stats[slot, head, 1], staged_sums[0][...] = peak, total, acc
                _store(staged_sums[0], sums, (slot * shape.kv_heads + head) * ROWS, shape.group, tokens, shape.group)

            if partials:
                slot = tiles[index, 7]
                lax.cond(slot < 0, finish, lambda: leave_part(slot))
            else:
                finish()

        if shape.readers == 1:
            pl.loop(0, jnp.minimum(ring.steps, shape.stages))(fetch)
            read(0)
            return
        warpgroup = lax.axis_index("warpgroup")

        @pl.when(warpgroup < shape.readers)
        def _() -> None:
            plgpu.set_max_registers(232, action="increase")
            read(warpgroup)

        @pl.when(warpgroup == shape.readers)
        def _() -> None:
            plgpu.set_max_registers(40, action="decrease")
            pl.loop(0, ring.steps)(fetch)

    stages = plgpu.SMEM((shape.stages, shape.keys, dim), q.dtype)
    rows = plgpu.SMEM((shape.readers, ROWS, dim), q.dtype)
    results = [rows, *[plgpu.SMEM((ROWS, dim), jnp.float32)] * bool(partials)]
    scratch = [
        plgpu.RefUnion([rows, stages, stages], results),
        plgpu.Barrier(num_arrivals=2 * shape.keys // shape.piece, num_barriers=shape.stages),
    ]
    if shape.readers > 1:
        scratch += [plgpu.Barrier(num_arrivals=shape.readers, num_barriers=count) for count in (shape.stages, 1)]
    pl.when(begin < end)(lambda: pl.run_scoped(run, *scratch, collective_axes="warpgroup" if shape.readers > 1 else ()))


@dataclasses.dataclass(frozen=True)
class _Ring:
    """The stages in shared memory. Step s holds the tile's s-th block of keys, in stage `s % stages`."""

    shape: Shape
    tile: TilePlan
    keys: Any  # [stages, keys, K]
    values: Any
    filled: Any  # barriers [stages]
    emptied: Any = None  # barriers [stages], with several readers
    met: Any = None  # a barrier, with several readers

    @property
    def steps(self) -> Array:
        return lax.div(self.tile.key_end - 1 - self.first_key(0), self.shape.keys) + 1

    def first_key(self, step: Array | int) -> Array:
        return (lax.div(self.tile.key_begin, self.shape.keys) + step) * self.shape.keys

    def fetch(self, pool: Any, page_table: Any, head: Array, step: Array) -> None:
        shape, tile, stage = self.shape, self.tile, lax.rem(step, self.shape.stages)
        per_page, pieces = shape.page_size // shape.piece, []
        for offset in range(0, shape.keys, shape.piece):
            # The table may end within a block, so a piece with none of the tile's keys repeats one that has some.
            key = jnp.minimum(jnp.maximum(self.first_key(step) + offset, tile.key_begin), tile.key_end - 1)
            page = page_table[tile.table_row, lax.div(key, shape.page_size)]
            pieces.append((page * 2 * shape.kv_heads + head) * per_page + lax.rem(lax.div(key, shape.piece), per_page))
        if shape.readers > 1:
            pl.when(step >= shape.stages)(lambda: plgpu.barrier_wait(self.emptied.at[stage]))
        for number, piece in enumerate(pieces):
            for plane, target in enumerate((self.keys, self.values)):
                source = pool.at[piece + plane * shape.kv_heads * per_page]
                place = pl.ds(number * shape.piece, shape.piece)
                plgpu.copy_gmem_to_smem(source, target.at[stage, place], self.filled.at[stage])

    def wait(self, step: Array) -> tuple[Any, Any]:
        """The step's keys and values. Values that the tile does not own are zeroed: no weight would hide a NaN."""
        stage, first = lax.rem(step, self.shape.stages), self.first_key(step)
        plgpu.barrier_wait(self.filled.at[stage])

        @pl.when((first < self.tile.key_begin) | (first + self.shape.keys > self.tile.key_end))
        def _() -> None:
            @pl.when(self.shape.readers == 1 or lax.axis_index("warpgroup") == 0)
            def _() -> None:
                key = first + _iota((self.shape.keys, 64), 0)
                owned = (key >= self.tile.key_begin) & (key < self.tile.key_end)
                for column in range(0, self.values.shape[2], 64):  # Few registers are free.
                    part = self.values.at[stage, :, pl.ds(column, 64)]
                    part[...] = jnp.where(owned, part[...], 0)
                plgpu.commit_smem()

            self.meet()

        return self.keys.at[stage], self.values.at[stage]

    def release(self, step: Array, fetch: Any) -> None:
        @pl.when(step + self.shape.stages < self.steps)
        def _() -> None:
            if self.shape.readers > 1:
                plgpu.barrier_arrive(self.emptied.at[lax.rem(step, self.shape.stages)])
            else:
                fetch(step + self.shape.stages)

    def meet(self) -> None:
        """Wait until every reader is here."""
        if self.shape.readers > 1:
            plgpu.barrier_arrive(self.met)
            plgpu.barrier_wait(self.met)


def _attend(
    queries: Any, position: Array, ahead: Any, ring: _Ring, fetch: Any, backend: Backend
) -> tuple[Array, Array, Array]:
    """The online softmax of 64 rows, the first at `position`: peaks [64], total weights [64] and sums [64, K]."""
    shape, dim = ring.shape, queries.shape[1]

    def turn(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (peak, total, acc), (keys, values) = state, ring.wait(step)
        lead = ring.first_key(step) - position

        def mask(scores: Array) -> Array:
            # Row r is token r // G. Multiplying the key by G saves that division.
            age = _iota(scores.shape, 0) - (lead + _iota(scores.shape, 1)) * shape.group
            if ahead is None:
                visible = age >= 0
            else:  # Loaded here, as no register is free to keep it in.
                per_row = plgpu.load(ahead, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
                visible = age + _spread(per_row, shape.keys) >= 0
            if shape.window:
                visible &= age < shape.window * shape.group
            return jnp.where(visible, scores, -jnp.inf)

        at_edge = lead + shape.keys > 1
        if shape.window:
            at_edge |= lead + shape.window < shape.rows // shape.group
        scores = lax.cond(at_edge, mask, lambda scores: scores, product(queries, keys.transpose((1, 0))))
        new_peak = jnp.maximum(peak, scores.max(1) * shape.scale)
        weights, decay = jnp.exp2(scores * shape.scale - _spread(new_peak, shape.keys)), jnp.exp2(peak - new_peak)
        total = total * decay + weights.sum(1)
        acc = add_product(acc * _spread(decay, dim), weights.astype(values.dtype), values, backend)
        ring.release(step, fetch)
        return new_peak, total, acc

    zeros = plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), plgpu.Layout.WGMMA.reduce(1))
    acc = plgpu.layout_cast(jnp.zeros((ROWS, dim), jnp.float32), plgpu.Layout.WGMMA)
    # The peak is finite, as a row may see nothing in a block or in a whole part.
    return lax.fori_loop(0, ring.steps, turn, (zeros - 1e30, zeros, acc))


def _store(staged: Any, target: Any, first: Array, stride: int, tokens: Array, group: int) -> None:
    """Copy each live token's rows by themselves, since the rows after them are another tile's."""
    plgpu.commit_smem()

    @pl.loop(0, tokens)
    def _(token: Array) -> None:
        plgpu.copy_smem_to_gmem(staged.at[pl.ds(token * group, group)], target.at[pl.ds(first + token * stride, group)])

    plgpu.wait_smem_to_gmem(0)


def _iota(size: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, size, axis, layout=plgpu.Layout.WGMMA)


def _spread(per_row: Array, columns: int) -> Array:
    return lax.broadcast_in_dim(per_row, (ROWS, columns), [0])
