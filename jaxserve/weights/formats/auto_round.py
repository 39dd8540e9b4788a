"""Intel's AutoRound: GPTQ's layout or AWQ's, with settings that may differ from layer to layer."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from jaxserve.weights.formats.awq import Awq, awq_packing
from jaxserve.weights.formats.common import (
    ACTIVATION_SCALES,
    CACHE_SCALES,
    ListingFormat,
    ModuleTensors,
    parse,
    pattern,
    refuse,
    unwrapped,
)
from jaxserve.weights.formats.gptq import UNUSED, Gptq, gptq_packing, integers
from jaxserve.weights.packing import Packing

_NAME = "auto-round"
_GPTQ, _AWQ = "auto_round:auto_gptq", "auto_round:auto_awq"
_GPTQ_V2 = ("auto_round", "auto_round:gptqmodel")
_PLAIN_BITS = 16


class _Config(msgspec.Struct):
    bits: int
    group_size: int
    sym: bool = True
    data_type: str = "int"
    packing_format: str = ""
    backend: str = _GPTQ  # its name in early releases
    rotation_config: dict = {}
    spinquant_config: dict = {}
    block_name_to_quantize: str | list[str] = ""
    extra_config: dict[str, dict] = {}


class AutoRound(ListingFormat):
    unused = (*UNUSED, *ACTIVATION_SCALES, *CACHE_SCALES)

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._settings = settings = _checked(config)
        self._layout = settings.packing_format or settings.backend
        if self._layout not in (_GPTQ, _AWQ, *_GPTQ_V2):
            refuse(f"{_NAME} in the packing_format {self._layout}")
        blocks = settings.block_name_to_quantize
        self._blocks = tuple(map(unwrapped, blocks.split(",") if isinstance(blocks, str) else blocks)) or ("",)
        # A key is a layer's name, or a pattern for part of it.
        shared = {**config, "extra_config": None}
        extra = {key: _checked(shared | own) for key, own in settings.extra_config.items()}
        self._named = {unwrapped(key): own for key, own in extra.items()}
        self._patterns = [(pattern(key), own) for key, own in extra.items() if re.search(r"[*^$|(\[?+]", key)]
        self.names = (_NAME, "auto_round", "inc", *(Awq if self._layout == _AWQ else Gptq).names)

    def lists(self, module: str) -> bool:
        if own := self._own(module):
            return own.bits < _PLAIN_BITS
        return module != "lm_head" and unwrapped(module).startswith(self._blocks)

    def quantised(self, module: str, stored: ModuleTensors) -> Packing:
        own = self._own(module)
        if own is None or own.bits >= _PLAIN_BITS:
            own = self._settings
        code, block = integers(_NAME, own.bits, own.group_size)
        if self._layout == _AWQ:
            return awq_packing(code, block)
        return gptq_packing(code, block, stored, sym=own.sym, less_one=self._layout == _GPTQ, ordered=False)

    def _own(self, module: str) -> _Config | None:
        named = self._named.get(unwrapped(module))
        return named or next((own for key, own in self._patterns if key.search(module)), None)


def _checked(config: Mapping[str, Any]) -> _Config:
    settings = parse(config, _Config)
    if settings.bits < _PLAIN_BITS:
        if settings.data_type not in ("int", "int_sym", "int_asym"):
            refuse(f"{_NAME} in the data_type {settings.data_type}")
        integers(_NAME, settings.bits, settings.group_size)
    for key in ("rotation_config", "spinquant_config"):
        if getattr(settings, key):
            refuse(f"{_NAME} and a {key}")
    return settings
