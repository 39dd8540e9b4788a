"""The products in Triton: the launches. The kernels are in `triton_kernels.py`."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from triton import cdiv

from pallas_kernels.backend import Backend
from pallas_kernels.matmul import fp8_inputs
from pallas_kernels.matmul.matrix import ARRAYS, Matrix
from pallas_kernels.matmul.reference import ACTIVATIONS, Activation, Added, Finish
from pallas_kernels.matmul.tiles import MAX_TOKENS, Tile, choose_tile, enough_programs
from pallas_kernels.matmul.triton_kernels import experts_kernel, linear_kernel, sort_kernel
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.runtime.launch import launch, next_power_of_two

GROUP = 8  # This many tiles of tokens pass over the weight together, so that they share it in the L2 cache.
FEW_TOKENS = 16
MAX_TERMS = 8  # Whatever reads the result loads each of them.
UNSORTED_TOKENS = 16  # Up to this many tokens fit one tile, whichever experts they choose, so they need no sort.
LISTED_TOKENS = 64  # The largest tile of a listed plan. Past this, listing in each program costs more than a sort.
SCAN_TOKENS = 256  # per turn of that listing
SORT_ELEMENTS = 4096  # pairs per turn of the sort's loops
SIDE_OUTPUTS = 64  # in a tile, at most

# How a program of the experts finds its pairs.
#   by expert  One tile for each expert, with a row for every token.
#   by pair    The same, but one for each pair, which is fewer. An expert's first pair serves the others too.
#   listed     Each expert's programs list its pairs, and take them a tile at a time.
#   sorted     A launch before them sorts the pairs, and cuts them into tiles.
Plan = Literal["by expert", "by pair", "listed", "sorted"]


class Dense(NamedTuple):
    """The part of a launch that is a `dense_job`. The launch may put other jobs before those of each tile of tokens."""

    operands: list[Array]
    out_type: jax.ShapeDtypeStruct
    tile: Tile
    splits: int
    jobs: int
    options: dict[str, Any]

    @classmethod
    def of(cls, x: Array, matrix: Matrix, finish: Finish, backend: Backend) -> "Dense":
        tokens, outputs = len(x), matrix.shape[0]
        tile, splits = _cut(x, matrix, finish == "sums", backend)
        shape = splits * tokens, outputs // 2 if finish in ACTIVATIONS else outputs
        group = min(GROUP, cdiv(tokens, tile.tokens))
        return cls(
            _operands(x, matrix, fp8_inputs.applies(tokens, matrix.layout, backend), unread=x),
            jax.ShapeDtypeStruct(shape, jnp.float32 if finish == "sums" else x.dtype),
            tile,
            splits,
            cdiv(outputs, tile.outputs) * splits,
            {"T": tokens, "GROUP": group, "SPLITS": splits} | _options(matrix, tile, backend),
        )

    def grid(self, other_jobs: int) -> tuple[int, int, int]:
        group = self.options["GROUP"]
        return group, other_jobs + self.jobs, cdiv(self.options["T"], group * self.tile.tokens)


def linear(
    x: Array, matrix: Matrix, side: Matrix | None, side_x: Array, *, finish: Finish, backend: Backend
) -> list[PartialSums]:
    dense, side_outputs = Dense.of(x, matrix, finish, backend), side.shape[0] if side else 0
    # A side tile has no more bytes than one of the weight, so it takes no longer.
    side_tile = min(dense.tile.outputs // 2 if matrix.layout else dense.tile.outputs, SIDE_OUTPUTS)
    out, side_out = launch(
        linear_kernel,
        *dense.operands,
        side_x,
        side.values if side else x,
        out_types=(dense.out_type, jax.ShapeDtypeStruct((len(x), side_outputs or 1), jnp.float32)),
        grid=dense.grid(cdiv(side_outputs, side_tile)),
        GATED=finish in ACTIVATIONS,
        GELU=finish == "gelu_tanh",
        SIDE_OUTPUTS=side_outputs,
        SIDE_TILE=side_tile,
        **dense.options,
    )
    return [PartialSums.of(out, dense.splits), *([PartialSums.of(side_out)] if side else [])]


def _cut(x: Array, matrix: Matrix, may_split: bool, backend: Backend) -> tuple[Tile, int]:
    """The table's tile, or a smaller one if that makes too few programs, and the parts that the inputs are split in."""
    few, card, outputs = len(x) <= FEW_TOKENS, enough_programs(backend), matrix.shape[0]
    tile = choose_tile(backend, x, FEW_TOKENS if few else max(len(x), MAX_TOKENS), matrix.layout)
    if len(x) > MAX_TOKENS:
        smallest = choose_tile(backend, x, MAX_TOKENS, matrix.layout)
        narrower = [tile._replace(outputs=min(tile.outputs, most)) for most in (256, 128, 64)]
        filling = (each for each in narrower if 3 * cdiv(len(x), each.tokens) * cdiv(outputs, each.outputs) >= 2 * card)
        return next(filling, smallest._replace(outputs=min(smallest.outputs, 64))), 1
    # With many tokens finer work costs more, as each program reads them all and each term holds them all.
    wanted, least, cheap_terms = (card, card, MAX_TERMS) if few else (card * 7 // 8, card // 2, 2)
    if tile.outputs > 32 and cdiv(outputs, tile.outputs) * (cheap_terms if may_split else 1) < least:
        tile = tile._replace(outputs=tile.outputs // 2)
    bands, turns = cdiv(outputs, tile.outputs), cdiv(matrix.values.shape[1], tile.depth)
    # Each part keeps two turns, which can overlap. Equal parts need no masks, so they come first if they fill the card.
    counts = range(1, min(max(turns // 2, 1), MAX_TERMS) + 1) if may_split else range(1, 2)
    equal = [count for count in counts if turns % count == 0]
    choices = equal if equal[-1] * bands >= least else counts
    return tile, next((count for count in choices if count * bands >= wanted), choices[-1])


def fused_moe(
    x: Array,
    experts: Array,
    weights: Array,
    gate_up: Matrix,
    down: Matrix,
    live: Array,
    *,
    activation: Activation,
    backend: Backend,
    partial: bool,
    added: Added | None,
    decoding: bool,
) -> PartialSums:
    """A tile is some pairs of one expert.

    One launch takes each tile through gate, up, the activation and the router's weight, and a second through down.
    Both keep a row for each pair, so no sorted copy is made. Down's rows are a term of the result for each choice.
    """
    (tokens, top_k), pairs, count = experts.shape, experts.size, down.shape[0]
    per_expert = min(cdiv(2 * pairs, count), tokens)  # Twice the mean: most experts need one tile.
    plan: Plan = "listed" if decoding or per_expert <= LISTED_TOKENS else "sorted"
    if tokens <= UNSORTED_TOKENS:
        plan, per_expert = "by pair" if pairs < count else "by expert", tokens
    wanted = per_expert if plan == "sorted" else min(per_expert, LISTED_TOKENS)
    tile_tokens, live = choose_tile(backend, x, wanted, gate_up.layout).tokens, live.reshape(1)
    choices, extents = sort_pairs(experts, live, count, tile_tokens, backend) if plan == "sorted" else (experts, live)
    tiles = {"sorted": len(extents), "by pair": pairs}.get(plan, count)

    def project(inputs: Array, matrix: Matrix, choices: Array, gated: bool) -> tuple[Array, ...]:
        outputs, tile = matrix.shape[1], choose_tile(backend, inputs, tile_tokens, matrix.layout)
        tile, lists = _narrowed(tile, outputs, min(tiles, pairs), backend), gated and plan == "listed"
        return launch(
            experts_kernel,
            *_operands(inputs, matrix, gated and fp8_inputs.applies(tokens, matrix.layout, backend), unread=weights),
            weights,
            choices,
            extents,
            added.gate_up if added and gated else weights,  # or unread
            out_types=(
                jax.ShapeDtypeStruct((pairs, outputs // 2 if gated else outputs), x.dtype),
                jax.ShapeDtypeStruct((count, 1 + tokens) if lists else (1,), jnp.int32),
            ),
            grid=(tiles * cdiv(outputs, tile.outputs),),
            T=tokens,
            K=top_k,
            PADDED_K=next_power_of_two(top_k),
            PLAN=plan,
            SCAN=min(next_power_of_two(tokens), SCAN_TOKENS) if lists else 0,
            ELSEWHERE=count if partial and plan == "by pair" else 0,
            GATED=gated,
            GELU=gated and activation == "gelu_tanh",
            ADDS=gated and added is not None,
            **_options(matrix, tile, backend),
        )

    hidden, lists = project(x, gate_up, choices, gated=True)
    results, _ = project(hidden, down, lists if plan == "listed" else choices, gated=False)
    if not (added or partial):
        return PartialSums.of(results, top_k)
    terms = results.reshape(top_k, tokens, -1).swapaxes(0, 1).astype(jnp.float32)
    terms += added.down(hidden).reshape(terms.shape) if added else 0
    return PartialSums.of(jnp.where(experts[:, :, None] < count, terms, 0).sum(1))  # No tile wrote the other rows.


def sort_pairs(experts: Array, live: Array, count: int, tile_tokens: int, backend: Backend) -> tuple[Array, ...]:
    """The live pairs in order of expert [P], and each tile's expert, first place in that order and end [tiles, 3]."""
    pairs = experts.size
    tiles = pairs // tile_tokens + count
    elements = min(SORT_ELEMENTS, next_power_of_two(pairs))
    return launch(
        sort_kernel,
        experts,
        live,
        out_types=(jax.ShapeDtypeStruct((pairs,), jnp.int32), jax.ShapeDtypeStruct((tiles, 3), jnp.int32)),
        grid=(count,),
        warps=8 if elements > 1024 else 4,
        backend=backend,
        E=count,
        K=experts.shape[1],
        TILES=tiles,
        TILE_TOKENS=tile_tokens,
        ELEMENTS=elements,
    )


def _narrowed(tile: Tile, outputs: int, tiles: int, backend: Backend) -> Tile:
    """Halve the tile while half of it would be spare, or the programs would leave multiprocessors idle."""
    while tile.outputs > 32 and (
        tile.outputs >= 2 * outputs or tiles * cdiv(outputs, tile.outputs) < enough_programs(backend)
    ):
        tile = tile._replace(outputs=tile.outputs // 2)
    return tile._replace(warps=min(tile.warps, tile.tokens * tile.outputs // 256))  # A warp needs 16 x 16 results.


def _operands(x: Array, matrix: Matrix, in_fp8: bool, unread: Array) -> list[Array]:
    """A kernel has a pointer for each array that any layout has, and one for the scales of FP8 inputs."""
    x, x_scales = fp8_inputs.quantize(x) if in_fp8 else (x, None)
    return [unread if array is None else array for array in (x, *(getattr(matrix, role) for role in ARRAYS), x_scales)]


def _options(matrix: Matrix, tile: Tile, backend: Backend) -> dict[str, Any]:
    """The arguments of `launch` that every kernel built on `product` takes."""
    return {
        "backend": backend,
        "warps": tile.warps,
        "stages": tile.stages,
        "OUTPUTS": matrix.shape[-2],
        "INPUTS": matrix.shape[-1],
        "TILE_TOKENS": tile.tokens,
        "TILE_OUTPUTS": tile.outputs,
        "DEPTH": tile.depth,
        "LAYOUT": matrix.layout,
        "HAS_E4M3": backend.has_fp8,
    }
