"""AWQ's GEMM layout: transposed, with a word holding several outputs of one input, the even ones first."""

from collections.abc import Mapping
from typing import Any

import msgspec

from jaxserve.weights.formats.common import ListingFormat, ModuleTensors, parse, refuse
from jaxserve.weights.formats.gptq import SCALES, integers
from jaxserve.weights.packing import Field, Packing
from pallas_kernels.matmul.matrix import Block, Code

_INTERLEAVE = {"int4": (0, 2, 4, 6, 1, 3, 5, 7), "int8": (0, 2, 1, 3)}
_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


class _Config(msgspec.Struct):
    bits: int
    group_size: int
    version: str = "gemm"
    format: str = "gemm"  # This and the next are other writers' names for the version.
    checkpoint_format: str = "gemm"
    backend: str = ""
    lm_head: bool = False
    modules_to_not_convert: list[str] = []
    meta: dict = {}


def awq_packing(code: Code, block: Block, *, interleaved: bool = True) -> Packing:
    words = Field(
        "qweight", ("I32",), transposed=True, packed="rows", interleave=_INTERLEAVE[code] if interleaved else ()
    )
    return Packing(code, block, words, SCALES, words._replace(suffix="qzeros"))


class Awq(ListingFormat):
    names = ("awq", "awq_marlin", "auto_awq", "marlin", "moe_wna16")

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._settings = settings = parse({_OLD_KEYS.get(key, key): found for key, found in config.items()}, _Config)
        for version in (settings.version, settings.format, settings.checkpoint_format):
            if version.lower() != "gemm":
                refuse(f"awq in the version {version}")
        if settings.backend == "llm-awq":
            refuse("awq for the backend llm-awq")
        code, block = integers("awq", settings.bits, settings.group_size)
        # GPTQModel, which signs its work, writes bytes in plain order. vLLM's are interleaved, as nibbles always are.
        is_plain = code == "int8" and "gptqmodel" in str(settings.meta.get("quantizer"))
        self._packing = awq_packing(code, block, interleaved=not is_plain)

    def lists(self, module: str) -> bool:
        if module == "lm_head":
            return self._settings.lm_head
        return not any(part in module for part in self._settings.modules_to_not_convert)

    def quantised(self, module: str, stored: ModuleTensors) -> Packing:
        return self._packing
