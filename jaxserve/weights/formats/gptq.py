"""GPTQ, as AutoGPTQ and GPTQModel write it: transposed, with a word holding several inputs of one output."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from jaxserve.weights.formats.common import ListingFormat, ModuleTensors, parse, pattern, refuse
from jaxserve.weights.packing import Field, Packing, Unused
from pallas_kernels.matmul.matrix import Block, Code

SCALES = Field("scales", ("F16", "BF16", "F32"), transposed=True)


class _Config(msgspec.Struct):
    bits: int
    group_size: int = -1
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: str = ""
    format: str = "gptq"  # GPTQModel's other name for it
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    rotation: str = ""
    adapter: dict = {}  # a low-rank correction, which GPTQModel adds from another file
    lm_head: bool = False
    dynamic: dict[str, dict] = {}
    modules_to_not_convert: list[str] = []
    modules_in_block_to_quantize: list[list[str] | str] = []


def integers(method: str, bits: int, group_size: int) -> tuple[Code, Block]:
    if bits not in (4, 8):
        refuse(f"{method} in {bits} bits")
    if group_size < 1 and group_size != -1:
        refuse(f"{method} with a group_size of {group_size}")
    return "int4" if bits == 4 else "int8", (1, max(group_size, 0))


def gptq_packing(
    code: Code, block: Block, stored: ModuleTensors, *, sym: bool, less_one: bool, ordered: bool
) -> Packing:
    """`less_one` is the older convention, in which each zero point is stored one too low."""
    restore = {"int4": _restore_nibbles, "int8": _restore_bytes}[code] if less_one else None
    return Packing(
        code,
        block,
        Field("qweight", ("I32",), transposed=True, packed="columns"),
        SCALES,
        # A symmetric zero is the middle code. Some releases store it in the newer convention, and declare the older.
        None if sym else Field("qzeros", ("I32",), transposed=True, packed="rows", convert=restore),
        groups=Field("g_idx", ("I32",)) if ordered or "g_idx" in stored else None,
        ordered=ordered,
    )


def _restore_nibbles(words: np.ndarray) -> np.ndarray:
    """The ones were taken from whole words, so a zero point of 0 has borrowed from its neighbour."""
    return words + 0x11111111


def _restore_bytes(words: np.ndarray) -> np.ndarray:
    return words + 0x01010101


def _are_alike(words: np.ndarray) -> bool:
    """A row's last word may be padded."""
    return words.ndim == 2 and bool((words == words[:1]).all() and (words[:1, :-1] == words[:1, :1]).all())


UNUSED = (
    Unused("*.qzeros", "symmetric weights all have the same zero point", _are_alike),
    # AutoGPTQ gives every layer one.
    Unused("*.bias", "the layer has no bias", lambda bias: not bias.any()),
)


class Gptq(ListingFormat):
    names = ("gptq", "gptq_marlin", "auto_gptq", "marlin", "moe_wna16")
    unused = UNUSED

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._settings = _checked(config)
        # The first pattern that matches a layer skips it, or changes its settings.
        self._dynamic = [
            (pattern(key[2:]), None)
            if key.startswith("-:")
            else (pattern(key.removeprefix("+:")), _checked({**config, **own}))
            for key, own in self._settings.dynamic.items()
        ]

    def lists(self, module: str) -> bool:
        settings = self._settings
        if self._own(module) is None or any(part in module for part in settings.modules_to_not_convert):
            return False
        if module == "lm_head":
            return settings.lm_head
        runs = ([each] if isinstance(each, str) else each for each in settings.modules_in_block_to_quantize)
        return module.endswith(tuple(name for names in runs for name in names) or "")

    def quantised(self, module: str, stored: ModuleTensors) -> Packing:
        own = self._own(module) or self._settings
        code, block = integers("gptq", own.bits, own.group_size)
        less_one = (own.checkpoint_format or own.format) == "gptq"
        return gptq_packing(code, block, stored, sym=own.sym, less_one=less_one, ordered=own.desc_act and block[1] > 0)

    def _own(self, module: str) -> _Config | None:
        return next((own for key, own in self._dynamic if key.match(module)), self._settings)


def _checked(config: Mapping[str, Any]) -> _Config:
    settings = parse(config, _Config)
    integers("gptq", settings.bits, settings.group_size)
    format = "marlin" if settings.is_marlin_format else settings.checkpoint_format or settings.format
    if format not in ("gptq", "gptq_v2"):
        refuse(f"gptq in the checkpoint_format {format}")
    if settings.pack_dtype != "int32":
        refuse(f"gptq with a pack_dtype of {settings.pack_dtype}")
    if settings.rotation:
        refuse(f"gptq and a {settings.rotation} rotation")
    if settings.adapter:
        refuse("gptq and an adapter")
    return settings
