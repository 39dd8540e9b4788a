"""The two ends of a forward pass: from a step's upload to the first layer, and from the last to each row's state."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxserve.engine.plan import NO_ADAPTER, ON_DEVICE, Capacity
from jaxserve.layers.cache import PageTable, StepContext
from jaxserve.models.base import CausalLM, ImageInputs
from jaxserve.runner.caches import SlotTables
from jaxserve.runner.shapes import row_capacity
from jaxserve.runner.upload import RowTable, UploadLayout
from jaxserve.weights.split import Split
from pallas_kernels.backend import Backend
from pallas_kernels.paged_attention import RaggedBatch


class StaticArgs(NamedTuple):
    """What stays the same from step to step."""

    capacity: Capacity
    backend: Backend
    split: Split


class Placed(NamedTuple):
    """Where a run of tokens lies, in its requests and in the caches."""

    batch: RaggedBatch
    rows: jax.Array  # [T] each token's sequence in the batch
    positions: jax.Array  # [T]
    writes: list[jax.Array]  # for each kind of layer, as in `PageTable`

    @classmethod
    def of(
        cls,
        slots: jax.Array,
        starts: jax.Array,
        counts: jax.Array,
        tokens: int,
        tables: list[jax.Array],
        page_size: int,
        longest: int | None = None,
    ) -> "Placed":
        """For [S] sequences, of which the empty ones come last. No count is over `longest`."""
        query_starts = jnp.concatenate([jnp.zeros(1, jnp.int32), jnp.cumsum(counts)])
        index = jnp.arange(tokens)
        live = index < query_starts[-1]
        row = jnp.where(live, jnp.sum(index[:, None] >= query_starts[1:], axis=1), 0)
        positions = jnp.where(live, starts[row] + index - query_starts[row], 0)
        entries, offsets = jnp.divmod(positions, page_size)
        writes = [jnp.where(live, table[slots[row], entries] * page_size + offsets, -1) for table in tables]
        batch = RaggedBatch(query_starts, jnp.where(counts > 0, starts + counts, 0), slots).at_most(longest)
        return cls(batch, row, positions, writes)

    @property
    def ranks(self) -> jax.Array:
        """[T] each token's index within its sequence's run."""
        return jnp.arange(len(self.rows)) - self.batch.query_starts[self.rows]

    def context(self, tables: list[jax.Array], static: StaticArgs) -> StepContext:
        windows = (pool.window for pool in static.capacity.pools)
        paging = {window: PageTable(*pair) for window, *pair in zip(windows, tables, self.writes, strict=True)}
        return StepContext(self.batch, paging, static.backend, static.split)


class Inputs(NamedTuple):
    tokens: jax.Array  # [T]
    placed: Placed
    rows: RowTable
    image_tokens: jax.Array | None  # [T, 5] as in `Plan`
    adapters: jax.Array | None = None  # [T] as in `StepContext`
    drafts: tuple[jax.Array, jax.Array] | None = None  # likewise

    def context(self, tables: list[jax.Array], static: StaticArgs) -> StepContext:
        capacity, placed = static.capacity, self.placed
        if self.image_tokens is not None and capacity.images and capacity.images.two_way:
            placed = placed._replace(batch=placed.batch._replace(ahead=self.image_tokens[:, 1]))
        return dataclasses.replace(placed.context(tables, static), adapters=self.adapters, drafts=self.drafts)

    def images(self, tables: SlotTables) -> ImageInputs | None:
        if self.image_tokens is None or tables.embeddings is None:
            return None
        return ImageInputs(tables.embeddings, self.image_tokens[:, 0] - 1, self.image_tokens[:, 2:])


class Activations(NamedTuple):
    x: Any  # the stream that enters the next layer
    shared: Any  # what every layer is given, such as rotary angles
    inputs: Inputs


class SamplerInput(NamedTuple):
    """W entries for each row. It is padded to the most rows, so that sampling's programs do not depend on T."""

    hidden: jax.Array  # [rows * W, D]
    rows: RowTable
    positions: jax.Array  # [rows * W] of the token to be sampled


class ForwardOutput(NamedTuple):
    hidden: jax.Array  # [T, D]
    to_sample: SamplerInput
    inputs: Inputs | None  # if there is drafting to do
    features: jax.Array | None = None  # [T, taps * D] the residual stream at the draft model's taps


def begin(
    model: CausalLM,
    tables: SlotTables,
    upcoming: jax.Array,
    packed: jax.Array,
    layout: UploadLayout,
    static: StaticArgs,
    longest: int | None = None,
) -> tuple[SlotTables, Activations]:
    """`upcoming` is [R, W]: each slot's last sampled token, then its drafts. No row has over `longest` tokens."""
    tokens, rows, new_pages, image_tokens = layout.unpack(packed)
    slots, counts, nowhere = rows.column("slot"), rows.column("count"), len(tables.lengths)
    starts = jnp.where(rows.column("start") == ON_DEVICE, tables.lengths[slots], rows.column("start"))
    live_slots, settled, drafts = jnp.where(counts > 0, slots, nowhere), tables.settled, None
    lengths = tables.lengths.at[live_slots].set(starts + counts, mode="drop")
    if settled is not None:  # A row that is given its start has just taken the slot, and owes its last holder nothing.
        drafts = rows.column("drafts"), jnp.where(rows.column("start") == ON_DEVICE, starts - settled[slots], 0)
        settled = settled.at[live_slots].set(starts + counts - rows.column("drafts"), mode="drop")
    pool_of, slot_of, entry_of, page_of = new_pages.T
    pages = [
        table.at[jnp.where(pool_of == number, slot_of, nowhere), entry_of].set(page_of * stride, mode="drop")
        for number, (table, stride) in enumerate(zip(tables.pages, static.capacity.strides, strict=True))
    ]

    placed = Placed.of(slots, starts, counts, layout.tokens, pages, static.capacity.page_size, longest)
    on_device = jnp.maximum(upcoming[slots[placed.rows], placed.ranks], 0)  # Any token will do in place of no draft.
    if (adapters := layout.adapter_slots(packed)) is not None:
        adapters = jnp.where(placed.writes[0] < 0, NO_ADAPTER, adapters[placed.rows])
    inputs = Inputs(jnp.where(tokens == ON_DEVICE, on_device, tokens), placed, rows, image_tokens, adapters, drafts)
    x, shared = model.embed(inputs.tokens, placed.positions, inputs.images(tables), inputs.context(pages, static))
    return tables._replace(pages=pages, lengths=lengths, settled=settled), Activations(x, shared, inputs)


def end(model: CausalLM, activations: Activations, tapped: list[Any], capacity: Capacity) -> ForwardOutput:
    """`tapped` has the stream that entered each of `model.taps`."""

    def padded(array: jax.Array) -> jax.Array:
        spare = row_capacity(capacity.max_num_seqs) * width - len(array)
        return jnp.pad(array, [(0, spare)] + [(0, 0)] * (array.ndim - 1))

    (_, placed, rows, *_), hidden, width = activations.inputs, model.final_hidden(activations.x), capacity.drafts + 1
    before_end = jnp.maximum(rows.column("drafts")[:, None] - jnp.arange(width), 0)  # [S, W]
    picked = jnp.maximum(placed.batch.query_starts[1:, None] - 1 - before_end, 0).reshape(-1)
    positions = (placed.batch.kv_lengths[:, None] - before_end).reshape(-1)
    to_sample = SamplerInput(hidden[picked], RowTable(rows.table.repeat(width, axis=0)), positions)
    features = jnp.hstack([stream.x for stream in tapped]).astype(model.dtype) if tapped else None
    inputs = activations.inputs if capacity.drafts else None
    return ForwardOutput(hidden, jax.tree.map(padded, to_sample), inputs, features)
