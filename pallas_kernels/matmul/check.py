import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import matmul
from pallas_kernels.backend import Backend
from pallas_kernels.call import Call
from pallas_kernels.matmul import fp8_inputs, reference
from pallas_kernels.matmul.matrix import Layout, Matrix
from pallas_kernels.matmul.reference import ACTIVATIONS, Activation, Added, Finish
from pallas_kernels.matmul.tiles import MAX_TOKENS
from pallas_kernels.runtime.hopper import why_not_wgmma
from pallas_kernels.sample import DISTINCT_TOKENS, Noise, Sample, Step, repeated, totals

BLOCK_FP8 = Layout("e4m3", (128, 128))
INT4 = Layout("int4", (1, 32), "bfloat16", has_zeros=True)
NVFP4 = Layout("e2m1", (1, 16), "uint8")
_RMS = {"e4m3": 128, "int8": 64, "int4": 4, "e2m1": 256}  # Of even draws, roughly. e2m1's includes its scales.
_DISTINCT_EXPERTS = 11  # They repeat, as the tokens do.


def draw_matrix(noise: Noise, shape: tuple[int, ...], layout: Layout | None, dtype: np.dtype) -> Matrix:
    """Every finite code. The scales differ from block to block, and all are far from a power of two."""
    if layout is None:
        return Matrix((noise(*shape) / math.sqrt(shape[-1])).astype(dtype))
    size, arrays = 2.0 ** -round(math.log2(_RMS[layout.code] * math.sqrt(shape[-1]))), {}
    for role, wanted in layout.arrays(shape).items():
        bits = noise.bits(*wanted.shape)
        if role == "order":
            drawn = bits.argsort()
        elif role == "zeros":
            drawn = bits % (2 * layout.middle)
        elif wanted.dtype != jnp.uint8:
            drawn = (1.42 + noise(*wanted.shape) / 20) * (1 + (bits & 1)) / 2 * size
        elif role == "scales" or layout.code == "e4m3":
            drawn = jnp.where(bits & 0x7F == 0x7F, bits - 1, bits)
        else:
            drawn = bits
        arrays[role] = drawn.astype(wanted.dtype)
    return Matrix(**arrays, layout=layout, inputs=shape[-1])


@dataclasses.dataclass(frozen=True)
class LinearCall(Call):
    operation = "linear"
    epsilons = 4  # It rounds twice.

    outputs: int
    inputs: int
    layout: Layout | None
    finish: Finish
    side: int = 0  # the rows of a second matrix
    is_large: bool = False  # whether the step has more than MAX_TOKENS
    may_unpack: bool = False

    @property
    def most_tokens(self) -> int | None:
        return None if self.is_large else MAX_TOKENS

    @classmethod
    def typical(cls, dtype: np.dtype) -> list[Call]:
        """A GPU leaves small steps in float32 to XLA."""
        small: list[Call] = [cls(dtype, 5376, 2048, None, "sums"), cls(dtype, 256, 2048, BLOCK_FP8, "silu", side=257)]
        small += [cls(dtype, 5376, 2048, layout, "sums") for layout in (INT4, NVFP4)]
        small += [cls(dtype, 1024, 2048, Layout(code, (1, 0)), "sums") for code in ("e4m3", "int8")]
        large = [cls(dtype, 3072, 2048, each, "rounded", 0, True, True) for each in (BLOCK_FP8, INT4, NVFP4)]
        return [*small * (dtype.itemsize == 2), *large]

    def steps(self, backend: Backend, is_gpu: bool) -> tuple[Step, ...]:
        """One for each tile."""
        if self.kernel(backend) == "native":  # Whole tiles and one token more. Few tokens unpack weights another way.
            return (Step(17, is_light=True), *[Step(5, is_light=True)] * bool(self.layout))
        if self.is_large:
            # The tile is the same from 512 tokens on, and a whole vocabulary's sums for 2,048 would take gigabytes.
            tokens = (512, 2048) if self.may_unpack else (512,) if self.outputs > 1 << 16 else (2048,)
            return tuple(map(Step, tokens)) if is_gpu else (Step(128, is_light=True),)
        # A plain weight meets the large tile only in decoding, where that saves a launch.
        saves_launch = self.layout is None and bool(self.side or self.finish in ACTIVATIONS)
        return (Step(16), Step(MAX_TOKENS), *[Step(256)] * saves_launch) if is_gpu else (Step(16, is_light=True),)

    def sample(self, step: Step, backend: Backend) -> Sample:
        # On a CPU, further rows are only further tasks, and the reference of a whole head would take gigabytes.
        outputs = min(self.outputs, 512 + self.outputs % 256) if self.kernel(backend) == "native" else self.outputs

        def draw(noise: Noise) -> tuple[Any, ...]:
            matrix = draw_matrix(noise, (outputs, self.inputs), self.layout, self.dtype)
            side = draw_matrix(noise, (self.side, self.inputs), None, self.dtype) if self.side else None
            return repeated(noise(DISTINCT_TOKENS, self.inputs).astype(self.dtype), step.tokens), matrix, side

        def run_reference(x: jax.Array, matrix: Matrix, side: Matrix | None) -> list[jax.Array]:
            distinct = x[:DISTINCT_TOKENS]
            rounded = fp8_inputs.as_multiplied(distinct, len(x), self.layout, backend)
            return [repeated(y, len(x)) for y in reference.linear(rounded, matrix, side, distinct, finish=self.finish)]

        kernel = functools.partial(matmul.linear, finish=self.finish, backend=backend, may_unpack=self.may_unpack)
        return Sample(draw, kernel, run_reference, rows=totals)


@dataclasses.dataclass(frozen=True)
class MoeCall(Call):
    operation = "moe"
    epsilons = 4  # It rounds twice.

    experts: int
    top_k: int
    dim: int
    width: int
    activation: Activation
    gate_up: Layout | None
    down: Layout | None
    partial: bool = False  # whether other devices have experts too
    adapted: bool = False  # whether it takes an `Added`

    @classmethod
    def typical(cls, dtype: np.dtype) -> list[Call]:
        return [cls(dtype, 256, 8, 2048, 128, "silu", layout, layout) for layout in (None, BLOCK_FP8, INT4, NVFP4)]

    def why_not_mosaic(self, backend: Backend) -> str | None:
        if self.adapted:
            return "the Mosaic kernel takes no adapters"
        layouts = {self.gate_up, self.down} - {None}
        if others := layouts - {BLOCK_FP8}:
            return f"the Mosaic kernel takes FP8 in blocks of 128 x 128, not {min(map(str, others))}"
        if layouts and backend.fp8_prefill:
            return "the Mosaic kernel takes no FP8 activations"
        if self.dim % 128:
            return f"the Mosaic kernel takes a model whose width is a multiple of 128, not {self.dim}"
        if self.width % (step := 128 if layouts else 64):
            return f"the Mosaic kernel takes experts whose width is a multiple of {step}, not {self.width}"
        return why_not_wgmma(self.dtype, backend)

    def steps(self, backend: Backend, is_gpu: bool) -> tuple[Step, ...]:
        """A tile is chosen by twice the tokens that an expert gets."""
        spread = max(self.experts // (2 * self.top_k), 1)
        if is_gpu:
            sizes = sorted({16, 16 * spread, 32 * spread, 64 * spread, max(2048, 128 * spread)})
            few = (self.experts - 1) // self.top_k  # Up to this many tokens, a tile is a pair's and not an expert's.
            return (*map(Step, sizes), *[Step.of((few, few))] * (0 < few < 16))
        prefill = Step(128 if backend.fp8_prefill else 64, is_light=True)
        return (prefill,) if self.kernel(backend) == "xla" else (Step(16, is_light=True), prefill)

    def sample(self, step: Step, backend: Backend) -> Sample:
        held = min(self.experts, self.top_k + 4) if step.is_light else self.experts
        liking = np.random.default_rng(0).random((step.tokens, held + self.partial * max(held, self.top_k)))
        if not step.runs:
            liking[::2, held - 1] = -1  # One expert is popular, and so needs several tiles.
        chosen = np.minimum(liking.argsort(axis=1)[:, : self.top_k], held).astype(np.int32)

        def draw(noise: Noise) -> tuple[Any, ...]:
            x = repeated(noise(DISTINCT_TOKENS, self.dim).astype(self.dtype), step.tokens)
            weights = 0.5 + noise(*chosen.shape) / 5
            gate_up = draw_matrix(noise, (_DISTINCT_EXPERTS, 2 * self.width, self.dim), self.gate_up, self.dtype)
            down = draw_matrix(noise, (_DISTINCT_EXPERTS, self.dim, self.width), self.down, self.dtype)
            return x, chosen, weights, gate_up, down, np.int32(step.live)

        def expand(*inputs: Any) -> tuple[Any, ...]:
            return *inputs[:3], *jax.tree.map(lambda few: repeated(few, held), inputs[3:5]), inputs[5]

        def addition(x: jax.Array, expert: jax.Array) -> Added | None:
            """For rows of inputs and their experts. It only picks values, so no rounding tells the two sides apart."""
            if not self.adapted:
                return None
            columns = (jnp.arange(2 * self.width) + expert.reshape(-1, 1) % _DISTINCT_EXPERTS) % self.dim
            return Added(jnp.take_along_axis(x, columns, 1), lambda hidden: hidden[:, np.arange(self.dim) % self.width])

        def kernel(x: jax.Array, chosen: jax.Array, *rest: Any) -> jax.Array:
            added = addition(x.repeat(self.top_k, axis=0), chosen)
            return matmul.fused_moe(
                x, chosen, *rest, activation=self.activation, partial=self.partial, added=added, backend=backend
            ).total()

        def run_reference(x: jax.Array, chosen: jax.Array, weights: jax.Array, *rest: Any) -> jax.Array:
            x = x[:DISTINCT_TOKENS]

            def alone(expert: Any) -> jax.Array:
                added = addition(x, expert[2])
                y = reference.matmul(fp8_inputs.as_multiplied(x, step.tokens, self.gate_up, backend), expert[0])
                hidden = reference.gated(y + added.gate_up if added else y, self.activation)
                return reference.matmul(hidden, expert[1]) + (added.down(hidden) if added else 0)

            each = jax.lax.map(alone, (*rest[:2], jnp.arange(_DISTINCT_EXPERTS)))
            each = each[chosen % _DISTINCT_EXPERTS, jnp.arange(step.tokens)[:, None] % len(x)]
            return (jnp.where(chosen < held, weights, 0)[:, :, None] * each).sum(1)[: step.live]

        return Sample(draw, kernel, run_reference, expand, rows=lambda out: out[: step.live])
