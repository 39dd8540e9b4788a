import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import paged_attention
from pallas_kernels.backend import Backend
from pallas_kernels.batch import DECODE_TOKENS
from pallas_kernels.call import Call, PoolCall
from pallas_kernels.kv_write.check import WriteCall
from pallas_kernels.kv_write.reference import rotate_and_write
from pallas_kernels.paged_attention import reference
from pallas_kernels.paged_attention.tiles import MOSAIC
from pallas_kernels.pool import FP8, encode, pool_dtype, value_dtype
from pallas_kernels.runtime.hopper import why_not_wgmma
from pallas_kernels.sample import Noise, Sample, Step, cache_scales


@dataclasses.dataclass(frozen=True)
class AttentionCall(PoolCall):
    operation = "attention"
    epsilons = 4  # It rounds the softmax's weights, and the result.

    heads: int
    kv_heads: int
    head_size: int
    page_size: int
    window: int | None
    scale: float = dataclasses.field(repr=False)
    max_length: int = dataclasses.field(repr=False)  # what a row of the page table holds
    two_way: bool = False

    @classmethod
    def typical(cls, dtype: np.dtype) -> list[Call]:
        plain = cls(dtype, 8, 4, 256, 16, window=1024, scale=1.0, max_length=8192, shares_array=True)
        write = WriteCall.typical(dtype)[0]
        assert isinstance(write, WriteCall)
        return [plain, dataclasses.replace(plain, cache=FP8, scales=1), SelfAttentionCall.of(plain, write)]

    def why_not_mosaic(self, backend: Backend) -> str | None:
        if self.cache is not None or self.scales:
            return "the Mosaic kernel takes only a cache of the model's own type"
        if self.head_size not in MOSAIC:
            return f"the Mosaic kernel takes head sizes {', '.join(map(str, MOSAIC))}, not {self.head_size}"
        if self.heads > 64 * self.kv_heads:
            return f"the Mosaic kernel takes up to 64 query heads per KV head, not {self.heads // self.kv_heads}"
        if self.page_size < 16:
            return f"the Mosaic kernel takes pages of 16 tokens or more, not {self.page_size}"
        return why_not_wgmma(self.dtype, backend)

    def sample(self, step: Step, backend: Backend) -> Sample:
        """With random inputs, one key in a thousand moves the result by less than rounding does.

        So half of the queries point at the keys on both sides of each edge of what they may see. The others spread
        their weight, and each page marks a channel of its own in its values, which goes dark if the page is dropped.
        """
        size, page, held = self.head_size, self.page_size, self.cache_dtype
        window = self.window if self.window and self.window < self.max_length else 0
        # Decodes split their keys from 256 on.
        counts, lengths = step.sequences(max(window + 3 * page, 290 if step.is_light else 700))
        context, judged = int(lengths.max()), counts.sum()
        longest = -(-context // page)
        batch, table, pages, row, position = self._place(step, context, shares_pages=not step.runs)
        last = position if batch.ahead is None else position + batch.ahead[:judged, None]
        edges = np.hstack([position - (window or context) + [0, 1], last + np.arange(2)])  # [judged, 4]
        edges = edges.clip(0, lengths.repeat(counts)[:, None] - 1)
        is_new = np.diff(edges, prepend=-1) > 0
        aims = ((np.arange(judged)[:, None] + np.arange(self.heads)) % 2 == 0)[:, :, None]
        marks = np.zeros((pages + 1, 2, 1, 1, size), np.float32)
        marks[np.arange(pages), 1, 0, 0, np.arange(pages) % size], marks[pages] = 4, np.nan
        how: dict[str, Any] = {"scale": self.scale, "window": self.window}

        def draw(noise: Noise) -> tuple[Any, ...]:
            scales = cache_scales(self.scales, 1 / 50)
            factors = jnp.stack(scales)[:, :, None, None] if scales else jnp.ones((2, 1, 1, 1))
            pool = encode((noise(pages + 1, 2, self.kv_heads, page, size) + marks) / factors, held, self.dtype)
            keys = pool[table[row, edges // page], 0, :, edges % page]  # [T, 4, N, K]
            keys = keys.astype(jnp.float32) * factors[0, :, 0]
            aimed = (keys * is_new[:, :, None, None]).sum(1).repeat(self.heads // self.kv_heads, axis=1)
            q = noise(step.tokens, self.heads, size) / math.sqrt(size)
            # A key that is aimed at weighs about as much as all the others together.
            q = q.at[:judged].set(jnp.where(aims, aimed * ((math.log(context) + 1) / size), q[:judged]))
            return (q / self.scale).astype(self.dtype), pool, table, batch, scales

        def run_reference(q: jax.Array, pool: jax.Array, table: jax.Array, *rest: Any) -> jax.Array:
            q = q[:judged].astype(jnp.float32)
            return reference.paged_attention(q, pool, table[:, :longest], *rest, **how).reshape(-1, size)

        return Sample(
            draw,
            functools.partial(paged_attention.paged_attention, **how, first_page=self.first_page, backend=backend),
            run_reference,
            lambda q, pool, table, *rest: (q, pool.view(pool_dtype(held, backend)), table - self.shares_array, *rest),
            lambda out: out[: batch.query_starts[-1]].reshape(-1, size),
        )

    def _place(self, step: Step, context: int, *, shares_pages: bool) -> tuple[Any, np.ndarray, int, Any, Any]:
        """The batch, its table and the count of pages; then each judged token's row and position, as [judged, 1]."""
        (counts, lengths), longest = step.sequences(context), -(-context // self.page_size)
        width = max(-(-self.max_length // self.page_size), longest)  # of the table, which is compiled into a kernel
        batch = step.batch(context, width * self.page_size)
        if self.two_way:  # Each half of a run is an image.
            ahead = np.concatenate([np.arange(half)[::-1] for count in counts for half in (count // 2, -(-count // 2))])
            batch = batch._replace(ahead=np.pad(np.int32(ahead), (0, step.tokens - len(ahead))))
        row = batch.table_rows[: len(counts)].repeat(counts)
        position = np.arange(counts.sum()) + (lengths - counts.cumsum()).repeat(counts)
        table, pages = self._page_table(batch, width, longest, shares_pages=shares_pages)
        return batch, table, pages, row[:, None], position[:, None]

    def _page_table(self, batch: Any, width: int, longest: int, *, shares_pages: bool) -> tuple[np.ndarray, int]:
        """With the count of pages. Entries past a sequence's end name one more, which holds NaN."""
        rng, is_used = np.random.default_rng(0), np.arange(width) * self.page_size < batch.kv_lengths[:, None]
        pages = longest if shares_pages else int(is_used.sum())
        table = np.full(is_used.shape, pages, np.int32)
        if shares_pages:  # in different orders, so that a CPU draws few
            orders = rng.permuted(np.tile(np.arange(pages), (len(table), 1)), axis=1)
            table[is_used] = orders[batch.table_rows][:, np.arange(width) % pages][is_used]
        else:
            table[is_used] = rng.permutation(pages)
        return table[batch.table_rows.argsort()], pages


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelfAttentionCall(AttentionCall):
    """In a step that only decodes, attention that does the `write` too, and the gate."""

    epsilons = 8  # It rounds queries, keys and values as well.

    write: WriteCall = dataclasses.field(repr=False)

    @classmethod
    def of(cls, attention: AttentionCall, write: WriteCall) -> "SelfAttentionCall":
        return cls(**vars(attention), write=write)

    def __str__(self) -> str:
        return f"{super().__str__()}, with the write"

    @property
    def most_tokens(self) -> int:
        return DECODE_TOKENS

    @property
    def tolerance(self) -> float:
        """A new key or value near a tie may round either way, which in a coarser cache outweighs the rest."""
        return max(super().tolerance, 1.5 * float(jnp.finfo(self.cache_dtype).eps))

    def steps(self, backend: Backend, is_gpu: bool) -> tuple[Step, ...]:
        return (Step(DECODE_TOKENS, is_light=not is_gpu),)

    def sample(self, step: Step, backend: Backend) -> Sample:
        """The new tokens' slots start as NaN, so a read that comes too soon shows. Plain attention checks the edges."""
        size, page, heads = self.head_size, self.page_size, self.write.heads
        counts, lengths = step.sequences(263)  # The drafts then lie on both sides of a block's end.
        context, live = int(lengths.max()), counts.sum()
        batch, table, pages, row, position = self._place(step, context, shares_pages=False)
        table, pages = table + self.shares_array, pages + self.shares_array  # The first page is then another layer's.
        own_pages, offsets = table[row, position // page][:, 0], position[:, 0] % page
        slots = np.pad(np.int32(own_pages * page + offsets), (0, step.tokens - live), constant_values=-1)
        attending: dict[str, Any] = {"scale": self.scale, "window": self.window}
        writing: dict[str, Any] = {"heads": heads, "dtype": self.dtype}

        def draw(noise: Noise) -> tuple[Any, ...]:
            scales, old = cache_scales(self.scales, 1 / 50), noise(pages + 1, 2, self.kv_heads, page, size)
            old = old.at[pages].set(np.nan) / (jnp.stack(scales)[:, :, None, None] if scales else 1)
            if heads.projects:
                old = old.at[own_pages, :, :, offsets].set(np.nan)
            projected, cos, sin, q_weight, k_weight = self.write.draw_projection(noise, step.tokens)
            if q_weight is not None:  # The scores keep a size at which many keys count.
                q_weight = q_weight / (self.scale * math.sqrt(size)) - heads.offset
            pool = encode(old, self.cache_dtype, self.dtype)
            return pool, projected, cos, sin, slots, q_weight, k_weight, scales, table, batch.at_most(int(counts.max()))

        def rows(results: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            out, pool = results
            written = pool[own_pages, :, :, offsets].view(value_dtype(pool))
            return out[:live].reshape(-1, size), written.reshape(-1, size)

        def run_reference(pool: jax.Array, projected: Any, *rest: Any) -> tuple[jax.Array, jax.Array]:
            *written, table, batch = rest
            q, pool = rotate_and_write(pool, projected.total(), *written, **writing)
            q, table = q.astype(jnp.float32), table[:, : -(-context // page)]
            out = reference.paged_attention(q, pool, table, batch, written[-1], **attending)
            return rows((reference.gated(out, projected) if heads.gated else out, pool))

        def for_kernel(pool: jax.Array, projected: Any, cos: Any, sin: Any, slots: Any, *rest: Any) -> tuple[Any, ...]:
            *others, table, batch = rest
            slots, table = jnp.where(slots < 0, -1, slots - self.shares_array * page), table - self.shares_array
            return pool.view(pool_dtype(self.cache_dtype, backend)), projected, cos, sin, slots, *others, table, batch

        how: dict[str, Any] = writing | attending | {"first_page": self.first_page, "backend": backend}
        kernel = functools.partial(paged_attention.self_attention, **how)
        return Sample(draw, kernel, run_reference, for_kernel, rows, state=0)
