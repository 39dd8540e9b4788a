"""NVIDIA's ModelOpt: FP8 with a scale for each matrix, row or block, NVFP4, or each in some of the layers."""

import dataclasses
import fnmatch
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from jaxserve.weights.formats.common import (
    ACTIVATION_SCALES,
    CACHE_SCALES,
    ListingFormat,
    ModuleTensors,
    parse,
    refuse,
    unwrapped,
)
from jaxserve.weights.packing import FLOATS, Field, Packing
from jaxserve.weights.tensors import FP8

_FP8 = Packing("e4m3", (0, 0), Field("weight", (FP8,)), Field("weight_scale", FLOATS))
_NVFP4 = Packing(
    "e2m1",
    (1, 16),
    Field("weight", ("U8",), packed="columns"),
    Field("weight_scale", (FP8,)),
    factor=Field("weight_scale_2", FLOATS),
)
_FP8_ROWS = dataclasses.replace(_FP8, block=(1, 0))
_PACKINGS = {"FP8": _FP8, "FP8_PER_CHANNEL_PER_TOKEN": _FP8_ROWS, "NVFP4": _NVFP4, "W4A16_NVFP4": _NVFP4}
_MIXED = "MIXED_PRECISION"
_ONE_EXPERT = re.compile(r"(?<=\.experts)\..*")


class _Layer(msgspec.Struct):
    quant_algo: str
    group_size: int | None = None


class _Config(_Layer):
    quant_algo: str = _MIXED  # With none, only the KV cache was calibrated.
    quantized_layers: dict[str, _Layer] = {}
    exclude_modules: list[str] = []
    ignore: list[str] = []  # its name in config.json


class ModelOpt(ListingFormat):
    unused = (*ACTIVATION_SCALES, *CACHE_SCALES)

    def __init__(self, config: Mapping[str, Any]) -> None:
        nested = config.get("quantization")  # as in hf_quant_config.json
        settings = parse({**config, **(nested if isinstance(nested, dict) else {})}, _Config)
        self._everywhere = None if settings.quant_algo == _MIXED else _packing(settings)
        self._layers = {unwrapped(name): _packing(layer) for name, layer in settings.quantized_layers.items()}
        self._excluded = re.compile(
            "|".join(map(fnmatch.translate, settings.exclude_modules + settings.ignore)) or "(?!)"
        )
        used = {self._everywhere} if self._everywhere else set(self._layers.values())
        self.names = (
            "modelopt",
            *(["modelopt_fp4"] if _NVFP4 in used else ["fp8"]),
            *([] if self._everywhere else ["modelopt_mixed"]),
        )

    def lists(self, module: str) -> bool:
        is_excluded = self._excluded.match(module) or self._excluded.match(_ONE_EXPERT.sub("", module))
        return self._declared(module) is not None and not is_excluded

    def quantised(self, module: str, stored: ModuleTensors) -> Packing:
        return self._declared(module) or (_NVFP4 if "weight_scale_2" in stored else _FP8)

    def _declared(self, module: str) -> Packing | None:
        """One entry covers all of a layer's experts."""
        name = unwrapped(module)
        return self._everywhere or self._layers.get(name) or self._layers.get(_ONE_EXPERT.sub("", name))


def _packing(layer: _Layer) -> Packing:
    if layer.quant_algo.upper() == "FP8_PB_WO":
        side = layer.group_size or 128
        if side < 0:
            refuse(f"modelopt {layer.quant_algo} with a group_size of {side}")
        return dataclasses.replace(_FP8, block=(side, side))
    packing = _PACKINGS.get(layer.quant_algo.upper()) or refuse(f"modelopt {layer.quant_algo}")
    if packing is _NVFP4 and layer.group_size not in (None, 16):
        refuse(f"modelopt {layer.quant_algo} with a group_size of {layer.group_size}")
    return packing
