"""One projection of every expert."""

from typing import Literal, NamedTuple

from jax import Array

Activation = Literal["silu", "gelu_tanh"]


class Experts(NamedTuple):
    weight: Array  # [E, O, I] in the activations' dtype, or uint8: finite e4m3fn codes
    scales: Array | None = None  # [E, ceil(O / block[0]), ceil(I / block[1])] float32, with FP8
