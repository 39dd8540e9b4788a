"""Calls a recurrent kernel, which reads its batch through `runs.h`."""

import jax
from jax import Array

from pallas_kernels.batch import Drafts, RaggedBatch
from pallas_kernels.runtime import native


def call_recurrent(
    kernel: str,
    out: jax.ShapeDtypeStruct,
    batch: RaggedBatch,
    drafts: Drafts | None,
    state: Array,
    *arrays: Array | None,
    **attributes: float,
) -> tuple[Array, ...]:
    """Gives the output, then the state and any held drafts, both updated in place."""
    shared = batch.query_starts, batch.kv_lengths, batch.table_rows, *(drafts or [None] * 3), state
    pools, in_place = ([state], {6: 1}) if drafts is None else ([state, drafts.held], {6: 1, 5: 2})
    return tuple(native.call(kernel, [out, *pools], *shared, *arrays, in_place=in_place, **attributes))
