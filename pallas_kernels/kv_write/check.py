import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import kv_write
from pallas_kernels.backend import Backend
from pallas_kernels.call import Call, PoolCall
from pallas_kernels.kv_write import reference
from pallas_kernels.kv_write.heads import Heads
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.pool import FP8, encode, pool_dtype, value_dtype
from pallas_kernels.sample import Noise, Sample, Step, cache_scales, totals


@dataclasses.dataclass(frozen=True)
class WriteCall(PoolCall):
    operation = "kv_write"
    epsilons = 2  # It rounds once, as its reference does.
    xla_is_reference = True

    kv_heads: int
    head_size: int
    page_size: int
    heads: Heads = dataclasses.field(repr=False)
    rotated: int  # of a head's channels

    @classmethod
    def typical(cls, dtype: np.dtype) -> list[Call]:
        plain = cls(dtype, 4, 256, 16, Heads(8, eps=1e-6, value_eps=1e-6), rotated=256, shares_array=True)
        return [plain, dataclasses.replace(plain, cache=FP8, scales=1)]

    def sample(self, step: Step, backend: Backend) -> Sample:
        heads, size, pages = self.heads, self.head_size, step.tokens // self.page_size + 2
        slots = np.random.default_rng(0).permutation((pages - 1) * self.page_size)[: step.tokens].astype(np.int32)
        slots[step.live :] = -1
        held, how = self.cache_dtype, dict[str, Any](heads=heads, dtype=self.dtype)

        def draw(noise: Noise) -> tuple[Any, ...]:
            pool = encode(noise(pages, 2, self.kv_heads, self.page_size, size), held, self.dtype)
            projected, cos, sin, q_weight, k_weight = self.draw_projection(noise, step.tokens)
            scales = cache_scales(self.scales, 1 / 250)  # Some saturate.
            return pool, projected, cos, sin, slots, q_weight, k_weight, scales

        def by_head(results: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            queries, pool = (each.view(value_dtype(each)).reshape(-1, size) for each in results)
            return queries, pool if self.cache is None else self._within_a_code(pool)

        def run_reference(*inputs: Any) -> tuple[jax.Array, jax.Array]:
            pool, projected, cos, sin, slots, *rest = totals(inputs)
            slots = jnp.where(slots < 0, -1, slots + self.shares_array * self.page_size)
            return by_head(reference.rotate_and_write(pool, projected, cos, sin, slots, *rest, **how))

        return Sample(
            draw,
            functools.partial(kv_write.rotate_and_write, **how, first_page=self.first_page, backend=backend),
            run_reference,
            lambda pool, *rest: (pool.view(pool_dtype(held, backend)), *rest),
            by_head,
            state=0,
        )

    def draw_projection(self, noise: Noise, tokens: int) -> tuple[Any, ...]:
        """With the cosines, the sines, and the weights of the queries' norm and the keys'."""
        heads, size = self.heads, self.head_size
        projected = noise.product(tokens, sum(heads.widths(self.kv_heads, size)), self.dtype)
        if projected.count > 1:  # More than four terms are summed in a loop, so the same total is cut finer.
            shares = [projected.array * share for share in (1 / 2, 1 / 8, 3 / 8)]
            projected = PartialSums.of(jnp.vstack(shares), len(shares) * projected.count)
        q_weight, k_weight = (None, None) if heads.eps is None else 1 + noise(2, size) / 2
        return projected, *noise(2, tokens, 1, self.rotated // 2), q_weight, k_weight if heads.projects else None

    def _within_a_code(self, rows: jax.Array) -> jax.Array:
        """A value near a tie may round either way, and one step of a coarse type is far more than the tolerance.

        So each row gets a column of such a size that one step passes. FP8 is judged by its codes, in order of value.
        """
        step = float(jnp.finfo(rows.dtype).eps) * 8  # No value is larger than 8.
        if rows.dtype == FP8:
            codes = rows.view(jnp.uint8).astype(jnp.float32)
            rows, step = jnp.where(jnp.isnan(rows), jnp.nan, jnp.where(codes < 128, codes, 128 - codes)), 1.5
        return jnp.pad(rows.astype(jnp.float32), [(0, 0), (0, 1)], constant_values=step / self.tolerance)
