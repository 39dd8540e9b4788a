"""What the operations' samples are made of, and how a result is judged."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.batch import DECODE_TOKENS, Drafts, RaggedBatch
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.pool import CacheScales

# Tokens repeat in the large products, so that a CPU computes a few and can still judge every row. No tile is a multiple
# of a prime, so a kernel that takes the wrong one gets other values.
DISTINCT_TOKENS = 61
_MOST_UNSUMMED_TOKENS = 64


class Sample(NamedTuple):
    """The first axis of each result is the row by which an error is judged."""

    draw: Callable[["Noise"], tuple[Any, ...]]  # the arguments of the reference
    kernel: Callable[..., Any]
    reference: Callable[..., Any]  # It may give only the first rows of each result.
    expand: Callable[..., tuple[Any, ...]] = lambda *inputs: inputs  # from those to the kernel's, on the device
    rows: Callable[[Any], Any] = lambda results: results  # from the kernel's results to the reference's: live ones only
    state: int | None = None  # the argument that the kernel updates in place, and gives as its last result


@dataclasses.dataclass(frozen=True)
class Step:
    """So many tokens: decodes, a run of drafts, in a large step prompts as well, and padding."""

    tokens: int
    is_light: bool = False  # For a CPU: a shorter context, and no more experts than it takes to have a choice.
    runs: tuple[tuple[int, int], ...] = ()  # in place of that mix, each sequence's tokens in this step and in all

    @classmethod
    def of(cls, *runs: tuple[int, int]) -> "Step":
        return cls(sum(count for count, _ in runs), runs=runs)

    @property
    def name(self) -> str:
        return "decode" if self.tokens <= DECODE_TOKENS else "prefill"

    @property
    def live(self) -> int:
        """The tokens from here on are padding."""
        return self.tokens if self.runs else self.tokens - 3

    def sequences(self, context: int = 300) -> tuple[np.ndarray, np.ndarray]:
        """The tokens in this step and in all, of those that the reference follows. The second holds drafts."""
        mix = [(1, context), (4, context - 5), (1, 1), (1, 37)]
        if self.tokens > DECODE_TOKENS:
            mix += [(17, 17), (min(self.tokens - 27, 150), context - 9)]  # 150 is several tiles and chunks.
        counts, lengths = np.array(self.runs or mix, np.int32).T
        return counts, lengths

    def batch(self, context: int, longest: int) -> Any:
        """Those sequences, a prompt that fills a large step, and padding. The prompt has the last row of each table.

        Races show only once a kernel has more programs than the card runs at a time. The prompt makes that many. It
        would take a CPU too long, so its results only have to be finite, and the same at each run.
        """
        counts, lengths = self.sequences(context)
        prompt = min(self.live - counts.sum(), longest) if self.tokens > DECODE_TOKENS else 0
        rows = np.r_[len(counts) : 0 : -1, len(counts) + 1, 0]
        fields: Any = np.r_[0, counts, prompt, 0].cumsum(), np.r_[lengths, prompt, 0], rows
        return RaggedBatch(*(field.astype(np.int32) for field in fields))


class Noise:
    """A hash of each element's index. JAX's own generator would take longer to compile than the kernels."""

    def __init__(self, seed: jax.Array) -> None:
        self._seed, self._draws = seed, 0

    def bits(self, *shape: int) -> jax.Array:
        self._draws += 1
        return _hashed(self._seed, np.uint32(self._draws), shape)

    def __call__(self, *shape: int) -> jax.Array:
        """Even, with mean 0 and variance 1."""
        return self.bits(*shape).view(jnp.int32).astype(jnp.float32) * (math.sqrt(3) / 2**31)

    def product(self, tokens: int, width: int, dtype: np.dtype) -> PartialSums:
        """A product's result, which a small step leaves unsummed."""
        if tokens <= _MOST_UNSUMMED_TOKENS:
            return PartialSums.of(self(2 * tokens, width), 2)
        return PartialSums.of(self(tokens, width).astype(dtype))


@functools.partial(jax.jit, static_argnums=2)
def _hashed(seed: jax.Array, draw: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    bits = jax.lax.iota(jnp.uint32, math.prod(shape)) + (seed + draw) * np.uint32(0x9E3779B9)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):  # MurmurHash3's finaliser
        bits = (bits ^ bits >> 15) * np.uint32(multiplier)
    return (bits ^ bits >> 16).reshape(shape)


def recurrent(
    draw: Callable[[Noise, int], tuple[Any, ...]],  # for a count of slots: the arguments before the batch
    held: Callable[[Noise, int], jax.Array],  # likewise, the drafts in them
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    step: Step,
    *,
    state: int,
    most_drafts: int,
) -> Sample:
    """Every slot starts with a state and drafts. A new sequence must ignore both, and others the rejected drafts."""
    batch, counts = step.batch(300, step.tokens), step.sequences()[0]
    live, judged, slots = batch.query_starts[-1], counts.sum(), len(batch.table_rows)
    proposed, accepted = np.zeros((2, slots), np.int32)
    if not step.runs:
        proposed[1], accepted[:2] = min(counts[1] - 1, most_drafts), (most_drafts, most_drafts // 2)

    def run_reference(x: Any, *rest: Any) -> list[jax.Array]:
        *others, batch, drafts = totals(rest)
        batch = batch._replace(query_starts=jnp.minimum(batch.query_starts, judged))
        out, *pools = reference(PartialSums.of(x).total().astype(jnp.float32), *others, batch, drafts=drafts)
        return [out[:judged], *(pool[:-1] for pool in pools)]

    def draw_all(noise: Noise) -> tuple[Any, ...]:
        counts = jnp.asarray(proposed), jnp.asarray(accepted)
        return *draw(noise, slots), batch, Drafts(*counts, held(noise, slots)) if most_drafts else None

    return Sample(
        draw_all,
        lambda *inputs: kernel(*inputs[:-1], drafts=inputs[-1]),
        run_reference,
        rows=lambda results: (results[0][:live], *results[1:]),
        state=state,
    )


def cache_scales(count: int, size: float) -> CacheScales | None:
    """Neighbouring heads' are far apart, and so are a head's two."""
    scales = size * 1.55 ** (jnp.arange(1, 2 * count + 1, dtype=jnp.float32) % 7)
    return CacheScales(scales[::2], scales[1::2]) if count else None


def totals(values: Sequence[Any]) -> list[Any]:
    return [each.total() if isinstance(each, PartialSums) else each for each in values]


def repeated(rows: jax.Array, count: int) -> jax.Array:
    return rows[jnp.arange(count) % len(rows)]


def row_error(results: Any, references: Any) -> float:
    """The largest difference in any row, over that row's largest value. It is infinite unless all are finite."""
    largest = 0.0
    for pair in zip(jax.tree.leaves(results), jax.tree.leaves(references), strict=True):
        got, expected = (np.asarray(rows).reshape(len(rows), -1).astype(np.float32, copy=False) for rows in pair)
        if not (np.isfinite(got).all() and np.isfinite(expected).all()):
            return math.inf
        sizes = np.abs(expected).max(axis=1, initial=1e-30).astype(np.float64)
        largest = max(largest, float((np.abs(got[: len(expected)] - expected).max(axis=1) / sizes).max()))
    return largest
