"""compressed-tensors, which llm-compressor writes. Each group of layers has a scheme of its own."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from jaxserve.weights.formats.common import (
    ACTIVATION_SCALES,
    CACHE_SCALES,
    ListingFormat,
    ModuleTensors,
    Size,
    parse,
    pattern,
    refuse,
)
from jaxserve.weights.packing import FLOATS, Field, Packing, Unused
from jaxserve.weights.tensors import FP8
from pallas_kernels.matmul.matrix import Block, Code

_NAME = "compressed-tensors"
_CODES: dict[tuple[str, int], Code] = {
    ("float", 8): "e4m3",
    ("float", 4): "e2m1",
    ("int", 8): "int8",
    ("int", 4): "int4",
}
_PACKED, _NVFP4, _MIXED = "pack-quantized", "nvfp4-pack-quantized", "mixed-precision"
_FORMATS = {
    "e4m3": ("float-quantized", "naive-quantized"),
    "e2m1": (_NVFP4,),
    "int8": (_PACKED, "int-quantized", "naive-quantized"),
    "int4": (_PACKED,),
}


class _Weights(msgspec.Struct):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: str | bool | None = None


class _Group(msgspec.Struct):
    targets: list[str]
    weights: _Weights | None = None
    input_activations: dict | None = None
    format: str | None = None


class _Config(msgspec.Struct):
    config_groups: dict[str, _Group] = {}
    format: str = _MIXED
    ignore: list[str] = []
    sparsity_config: dict = {}
    transform_config: dict = {}


class _Scheme:
    def __init__(self, group: _Group, weights: _Weights, overall_format: str) -> None:
        kind = f"{_NAME} {weights.type}{weights.num_bits}"
        self.code = _CODES.get((weights.type.lower(), weights.num_bits)) or refuse(kind)
        format = group.format or overall_format
        if format not in (_MIXED, *_FORMATS[self.code]):
            refuse(f"{kind} in the format {format}")
        if any(target == "Embedding" or "embed_tokens" in target for target in group.targets):
            refuse(f"{_NAME} on the embeddings")
        self.block = _block(weights)
        if self.code == "e2m1" and self.block != (1, 16):
            refuse(f"{kind} with a group_size of {weights.group_size}")
        if self.code in ("e4m3", "e2m1") and not weights.symmetric:
            refuse(f"{kind} that is not symmetric")
        # Where a mixed checkpoint does not say, the library packs INT8 unless activations are quantised too.
        self.has_words = format == _PACKED or (
            format == _MIXED and (self.code == "int4" or not group.input_activations)
        )
        self.symmetric = weights.symmetric
        self.ordered = weights.actorder in (True, "group", "dynamic") and self.block[1] > 0

    def packing(self, stored: ModuleTensors) -> Packing:
        scales = Field("weight_scale", FLOATS)
        if self.code == "e4m3":
            return Packing("e4m3", self.block, Field("weight", (FP8,)), scales)
        if self.code == "e2m1":
            values, factor = Field("weight_packed", ("U8",), packed="columns"), Field("weight_global_scale", ("F32",))
            return Packing(
                "e2m1", self.block, values, Field("weight_scale", (FP8,)), factor=factor._replace(convert=np.reciprocal)
            )
        values = Field("weight_packed", ("I32",), packed="columns") if self.has_words else Field("weight", ("I8",))
        groups = Field("weight_g_idx", ("I32",)) if self.ordered or "weight_g_idx" in stored else None
        return Packing(self.code, self.block, values, scales, self._zeros(stored), groups=groups, ordered=self.ordered)

    def _zeros(self, stored: ModuleTensors) -> Field | None:
        # Early releases left zero points unpacked, and stored them for symmetric weights too.
        if (found := stored.get("weight_zero_point")) and found.dtype == "I8":
            return Field("weight_zero_point", ("I8",))
        if self.symmetric:
            return None
        if self.has_words and self.block[0] == 1:
            return Field("weight_zero_point", ("I32",), packed="rows")
        return Field("weight_zero_point", ("I8",))


class CompressedTensors(ListingFormat):
    unused = (
        *(Unused(glob, "config.json gives the shapes") for glob in ("*.weight_shape", "*.experts.*_proj_shape")),
        *ACTIVATION_SCALES,
        *CACHE_SCALES,
    )

    def __init__(self, config: Mapping[str, Any]) -> None:
        settings = parse(config, _Config)
        if (sparsity := settings.sparsity_config.get("format", "dense")) != "dense":
            refuse(f"{_NAME} and the sparsity format {sparsity}")
        if settings.transform_config:
            refuse(f"{_NAME} and the rotations of a transform_config")
        schemes = {
            target: _Scheme(group, group.weights, settings.format)
            for group in settings.config_groups.values()
            if group.weights
            for target in group.targets
        }
        # As in the library, a layer's name comes before a pattern, and a pattern before its class.
        targets = sorted(schemes, key=lambda target: (target == "Linear", target.startswith("re:"), target))
        self._targets = [(_matcher(target), schemes[target]) for target in targets]
        self._ignored = list(map(_matcher, settings.ignore))
        is_fp8 = {scheme.code for scheme in schemes.values()} == {"e4m3"}
        self.names = (_NAME, "compressed_tensors", *(["fp8"] if is_fp8 else []))

    def lists(self, module: str) -> bool:
        is_ignored = any(each.match(module) for each in self._ignored)
        return not is_ignored and any(target.match(module) for target, _ in self._targets)

    def quantised(self, module: str, stored: ModuleTensors) -> Packing:
        if scheme := next((scheme for target, scheme in self._targets if target.match(module)), None):
            return scheme.packing(stored)
        # Targets may name a class, or spell layers as another wrapper of the model does.
        if len(packings := {scheme.packing(stored) for _, scheme in self._targets}) != 1:
            refuse(f"{_NAME}, but no entry of its config_groups has {module} as a target")
        return packings.pop()


def _block(weights: _Weights) -> Block:
    size = weights.group_size
    match strategy := weights.strategy or ("tensor" if size is None else "group" if size > 0 else "channel"):
        case "tensor":
            return 0, 0
        case "channel":
            return 1, 0
        case "group" | "tensor_group" if size and size > 0:
            return 1, size
        case "block" if weights.block_structure:
            return weights.block_structure
    return refuse(f"{_NAME} by {strategy}, with group_size {size} and block_structure {weights.block_structure}")


def _matcher(target: str) -> re.Pattern[str]:
    """A target is a layer's name, a pattern after `re:`, or a class."""
    if target.startswith("re:"):
        return pattern(target.removeprefix("re:"))
    return re.compile("" if target == "Linear" else f"{re.escape(target)}$")
