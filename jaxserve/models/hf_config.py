"""Typed access to a `config.json`. A null counts as absent, and a missing key raises KeyError."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from jaxserve.errors import StartupError

T = TypeVar("T")
Default = TypeVar("Default")
SLIDING, FULL = "sliding_attention", "full_attention"
_ROTARY_NUMBERS = ("rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings")


class HFConfig:
    def __init__(self, config: Mapping[str, Any], file: str = "config.json") -> None:
        """A multimodal config nests the language model's settings, but keeps some outside."""
        nested = config.get("text_config")
        inner = nested.items() if isinstance(nested, Mapping) else ()
        self._config = {
            **config,
            **{key: found for key, found in inner if found is not None and key != "architectures"},
        }
        self._named = {*config, *dict(inner)}
        self.file = file
        self.consulted: set[str] = set()

    def optional(self, key: str, kind: type[T], default: Default) -> T | Default:
        self.consulted.add(key)
        found = self._config.get(key)
        if found is None:
            return default
        if kind is float and isinstance(found, int):
            found = float(found)
        if not isinstance(found, kind):
            raise StartupError(f"{key} in {self.file} must be of type {kind.__name__}, not {found!r}.")
        return found

    def assume(self, key: str, default: Any) -> None:
        """For a key whose absence means something other than a null does."""
        if key not in self._named:
            self._config[key] = default

    def size(self, key: str, default: int | None = None) -> int:
        found = self.optional(key, int, default)
        if found is None:
            raise KeyError(key)
        if found < 1:
            raise StartupError(f"{key} in {self.file} must be at least 1, not {found}.")
        return found

    def expect(self, key: str, *supported: Any) -> None:
        """Refuses a setting that would change the model's mathematics in a way that is not built."""
        if self.optional(key, object, None) not in (None, *supported):
            raise StartupError(f"{key}={self._config[key]!r} in {self.file} is not supported; {supported[0]!r} is.")

    def layer_types(self, kinds: tuple[str, ...], default: list[str] | None = None) -> list[str]:
        layers, found = self.size("num_hidden_layers"), self.optional("layer_types", list, default)
        if found is None or len(found) != layers or not all(kind in kinds for kind in found):
            raise StartupError(f"layer_types in config.json must list {layers} layers, each {' or '.join(kinds)}.")
        return found

    def windows(self, first_sliding: int) -> list[int | None]:
        """Each layer's sliding window. As in transformers, a null means none, and a missing key means 4,096."""
        layers = self.size("num_hidden_layers")
        if self._config.get("sliding_window", True) is None:
            return [None] * layers
        kinds = self.layer_types((SLIDING, FULL), [SLIDING if at >= first_sliding else FULL for at in range(layers)])
        return [self.size("sliding_window", 4096) if kind == SLIDING else None for kind in kinds]

    def per_layer(self, *keys: str) -> list[tuple[int, ...]] | None:
        """Each layer's values of these sizes by `per_layer_config`, which may vary nothing else. None without it."""
        if (entries := self.optional("per_layer_config", dict, None)) is None:
            return None
        layers = [self] * self.size("num_hidden_layers")
        for index, own in entries.items():
            if not (str(index).isdecimal() and int(index) < len(layers) and isinstance(own, dict)):
                raise StartupError(f"per_layer_config in {self.file} has {index!r}, which is not a layer's entry.")
            for key in own.keys() - keys:
                if own[key] != self._config.get(key):
                    raise StartupError(f"per_layer_config in {self.file} varies {key}, which is not supported.")
            layers[int(index)] = HFConfig(self._config | own | {"text_config": None}, "per_layer_config")
        return [tuple(map(layer.size, keys)) for layer in layers]

    @property
    def norm_eps(self) -> float:
        return self.optional("rms_norm_eps", float, 1e-6)

    def rope_parameters(self, layer_type: str | None = None, **defaults: float) -> dict[str, Any]:
        """transformers 5 writes `rope_parameters`; earlier versions write `rope_theta` and `rope_scaling`."""
        new, old = self.optional("rope_parameters", dict, {}), self.optional("rope_scaling", dict, {})
        if layer_type:
            if stray := [key for key, found in (new | old).items() if not isinstance(found, dict)]:
                raise StartupError(f"This model sets rotary by layer type, so {stray[0]} belongs under {layer_type}.")
            new, old = new[layer_type], old.get(layer_type, {})
        kinds = {given.get(key) for given in (new, old) for key in ("rope_type", "type")} - {None, "default"}
        if len(kinds) > 1:
            raise StartupError(
                f"The config names two kinds of rotary scaling: {' and '.join(sorted(map(str, kinds)))}."
            )
        outside = {key: self.optional(key, float, None) for key in ("rope_theta", "partial_rotary_factor")}
        parameters = {"rope_theta": 10_000.0, "original_max_position_embeddings": self.size("max_position_embeddings")}
        for given in (defaults, outside, new, old):
            parameters |= {key: found for key, found in given.items() if found is not None}
        for key in _ROTARY_NUMBERS:
            if type(found := parameters.get(key, 1)) not in (int, float) or not 0 < found < math.inf:
                raise StartupError(f"{key} in {self.file} must be a positive number, not {found!r}.")
        return parameters | {"rope_type": kinds.pop() if kinds else "default"}
