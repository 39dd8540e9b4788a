"""`quant_method: fp8`. `weight` is multiplied by a scale for each block, as Qwen's is, or by one for the matrix."""

from collections.abc import Mapping
from typing import Any

import msgspec

from jaxserve.weights.formats.common import (
    ACTIVATION_SCALES,
    CACHE_SCALES,
    ListingFormat,
    ModuleTensors,
    Size,
    parse,
    refuse,
)
from jaxserve.weights.packing import FLOATS, Field, Packing
from jaxserve.weights.tensors import FP8


class _Config(msgspec.Struct):
    weight_block_size: tuple[Size, Size] | None = None
    fmt: str = "e4m3"
    weight_scale_semantics: str = ""  # GPTQModel's, whose tensors have these names and shapes but divide
    modules_to_not_convert: list[str] = []
    ignored_layers: list[str] = []


class Fp8(ListingFormat):
    names = ("fp8",)
    unused = (*ACTIVATION_SCALES, *CACHE_SCALES)

    def __init__(self, config: Mapping[str, Any]) -> None:
        settings = parse(config, _Config)
        if settings.fmt != "e4m3":
            refuse(f"fp8 {settings.fmt}")
        if settings.weight_scale_semantics:
            refuse(f"fp8 in GPTQModel's layout (weight_scale_semantics: {settings.weight_scale_semantics})")
        self._block = settings.weight_block_size
        self._left_alone = {"lm_head", *settings.modules_to_not_convert, *settings.ignored_layers}

    def lists(self, module: str) -> bool:
        return module not in self._left_alone

    def quantised(self, module: str, stored: ModuleTensors) -> Packing:
        # Despite its name, this is multiplied too.
        scales = "weight_scale_inv" if self._block or "weight_scale_inv" in stored else "weight_scale"
        return Packing("e4m3", self._block or (0, 0), Field("weight", (FP8,)), Field(scales, FLOATS))


class Undeclared(Fp8):
    """With no `quantization_config`, a tensor is still FP8 if it is stored so."""

    def __init__(self) -> None:
        super().__init__({"weight_block_size": [128, 128]})

    def packing(self, module: str, stored: ModuleTensors | None) -> Packing | None:
        if stored and "weight" in stored and stored["weight"].dtype == FP8:
            return self.quantised(module, stored)
        return None
