"""The short depthwise convolution before the gated delta rule, for prefills and decodes mixed in one flat batch.

Axes: C channels, W taps, R state slots.
"""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.backend import Backend
from pallas_kernels.batch import Drafts, RaggedBatch
from pallas_kernels.causal_conv import native, xla
from pallas_kernels.causal_conv.check import ConvCall
from pallas_kernels.partial_sums import PartialSums


def causal_conv(
    x: Array | PartialSums,  # [T, C]
    weight: Array,  # [C, W] in x's dtype, with the last tap on the current token
    state: Array,  # [R, W - 1, C] float32: each slot's last inputs, oldest first
    batch: RaggedBatch,
    *,
    backend: Backend,
    drafts: Drafts | None = None,  # It holds their inputs, [R, most drafts, C].
) -> tuple[Array, ...]:  # silu(conv) [T, C] in x's dtype, the state, and with drafts what is now held
    """Slots and padding are as for `gated_delta`."""
    _check(x, weight, state)
    channels, taps = weight.shape
    if drafts is not None:
        drafts.check(batch, (channels,))
    kernel = ConvCall(x.dtype, channels, taps, 0 if drafts is None else drafts.held.shape[1]).record(backend)
    if kernel == "native":
        return native.causal_conv(PartialSums.of(x), weight, state, batch, drafts)
    if kernel == "xla":
        return xla.causal_conv(PartialSums.of(x).total(), weight, state, batch, drafts)
    from pallas_kernels.causal_conv import triton  # Triton is optional, so it is imported on first use.

    return triton.causal_conv(PartialSums.of(x).summed(), weight, state, batch, drafts, backend=backend)


def _check(x: Array | PartialSums, weight: Array, state: Array) -> None:
    channels, taps = weight.shape
    if x.shape[1:] != (channels,) or state.shape[1:] != (taps - 1, channels):
        raise ValueError(f"inputs {x.shape} and a state {state.shape} do not fit a weight of shape {weight.shape}")
    if taps < 2:
        raise ValueError(f"the convolution needs at least 2 taps, not {taps}")
    if weight.dtype != x.dtype:
        raise ValueError(f"inputs are {x.dtype} but the weight is {weight.dtype}")
    if state.dtype != jnp.float32:
        raise ValueError(f"the state must be float32, not {state.dtype}")
