"""What the formats share: reading a config, and deciding which layers are quantised."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, NoReturn, TypeVar

import msgspec

from jaxserve.errors import StartupError
from jaxserve.weights.packing import FLOATS, Format, Packing, Unused
from jaxserve.weights.tensors import TensorInfo

Settings = TypeVar("Settings")
ModuleTensors = Mapping[str, TensorInfo]  # by suffix
Size = Annotated[int, msgspec.Meta(gt=0)]

ACTIVATION_SCALES = tuple(
    Unused(f"*.{suffix}", "activations are not quantised")
    for suffix in ("input_scale", "input_global_scale", "input_zero_point", "activation_scale", "output_scale")
)
CACHE_SCALES = tuple(
    Unused(f"*.{name}_scale", "they serve only an FP8 cache or FP8 attention") for name in ("q", "k", "v", "kv", "prob")
)
_ROUTER = re.compile(r".*\.(gate|shared_expert_gate|router\.proj)")  # Quantisers leave them, often without saying so.


class ListingFormat(Format):
    """A layer is quantised if it is stored so. The config's lists stand in for the files until those are here."""

    def packing(self, module: str, stored: ModuleTensors | None) -> Packing | None:
        if stored:
            is_quantised = "weight" not in stored or stored["weight"].dtype not in FLOATS
        else:
            is_quantised = self.lists(module) and not _ROUTER.fullmatch(module)
        return self.quantised(module, stored or {}) if is_quantised else None

    def lists(self, module: str) -> bool:
        """Whether the config says that this linear layer is quantised."""
        raise NotImplementedError

    def quantised(self, module: str, stored: ModuleTensors) -> Packing:
        """What the config calls for. `stored` settles only what it leaves open, and may be empty."""
        raise NotImplementedError


def parse(config: Mapping[str, Any], kind: type[Settings]) -> Settings:
    """A null counts as absent."""
    try:
        return msgspec.convert({key: found for key, found in config.items() if found is not None}, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"The checkpoint's quantization_config is invalid: {error}.") from None


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise StartupError(f"{text!r} in quantization_config is not a regular expression: {error}.") from None


def unwrapped(name: str) -> str:
    """A list may spell a layer as the multimodal model does, and the tensors as the text model does, or the reverse."""
    return re.sub(r"^(model\.language_model|language_model\.model)\b", "model", name)


def refuse(what: str) -> NoReturn:
    raise StartupError(f"This checkpoint is quantised with {what}, which is not supported.")
