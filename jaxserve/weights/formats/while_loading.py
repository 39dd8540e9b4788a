"""`--quantization fp8` on a 16-bit checkpoint: each row is rounded to FP8 as it is read, with a scale of its own."""

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jaxserve.weights.formats.common import ModuleTensors
from jaxserve.weights.formats.fp8 import Undeclared
from jaxserve.weights.packing import FLOATS, Field, Packing
from jaxserve.weights.split import MESH_AXIS

Derive = Callable[[np.ndarray], np.ndarray]

_LARGEST = np.float32(448)
_RUN = 1 << 18  # weights that are rounded at a time
# Routers, gates, heads and towers stay as they are: they are small, or rounding them changes decisions.
_PROJECTION = re.compile(r"(.*\.)?layers\.\d+\..*_proj(_qkv|_z)?")


def _in_runs(function: Derive) -> Derive:
    """A stack of experts would take gigabytes in float32."""

    def derive(tensor: np.ndarray) -> np.ndarray:
        runs = np.array_split(tensor.reshape(-1, tensor.shape[-1]), tensor.size // _RUN + 1)
        return np.concatenate([function(run.astype(np.float32)) for run in runs]).reshape(*tensor.shape[:-1], -1)

    return derive


def _scales(rows: np.ndarray) -> np.ndarray:
    """From whole rows, so that the number of devices cannot change the result."""
    scales = np.abs(rows).max(axis=1, keepdims=True) / _LARGEST
    return np.where(scales == 0, np.float32(1), scales)


def _codes(rows: np.ndarray) -> np.ndarray:
    return (rows / _scales(rows)).clip(-_LARGEST, _LARGEST).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)


def _on_device(rows: jax.Array, are_cut: bool) -> dict[str, jax.Array]:
    """The same codes and scales, for weights that a trainer sends."""
    rows = rows.astype(jnp.float32)
    top = jnp.abs(rows).max(axis=-1, keepdims=True)
    if are_cut:
        top = jnp.maximum(top, jax.lax.pmax(top, MESH_AXIS))  # A collective may drop a NaN.
    scales = _divided(top, _LARGEST)
    scales = jnp.where(scales == 0, 1, scales)
    codes = _divided(rows, scales).clip(-_LARGEST, _LARGEST).astype(jnp.float8_e4m3fn)
    return {"values": codes.view(jnp.uint8), "scales": scales}


def _divided(x: jax.Array, by: Any) -> jax.Array:
    """XLA would multiply by the reciprocal of a divisor that it sees broadcast, which rounds otherwise."""
    return x / jax.lax.optimization_barrier(jnp.broadcast_to(by, x.shape))


_CODES, _SCALES = (Field("weight", FLOATS, derive=_in_runs(each)) for each in (_codes, _scales))
_PACKING = Packing("e4m3", (1, 0), _CODES, _SCALES, quantise=_on_device)


class Fp8WhileLoading(Undeclared):
    def packing(self, module: str, stored: ModuleTensors | None) -> Packing | None:
        return super().packing(module, stored) or (_PACKING if _PROJECTION.fullmatch(module) else None)
