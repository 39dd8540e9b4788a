"""A model's tensors and its draft model's as one checkpoint, so that they are loaded, put away and updated alike."""

from collections.abc import Mapping

import numpy as np

from jaxserve.weights.tensors import TensorInfo, Tensors

DRAFT = "draft_model"  # The names of its tensors begin so.


class WithDraft:
    def __init__(self, own: Tensors, draft: Tensors) -> None:
        self._own, self._draft, self.paths = own, draft, [*own.paths, *draft.paths]
        # EAGLE's authors and SpecForge have a name of their own for the first layer.
        self._stored = {f"{DRAFT}.{name}".replace(".midlayer.", ".layers.0."): name for name in draft.layout}
        self.layout = own.layout | {name: draft.layout[stored] for name, stored in self._stored.items()}

    def read(self, name: str, index: tuple[slice, ...] = ()) -> np.ndarray:
        return self._draft.read(self._stored[name], index) if name in self._stored else self._own.read(name, index)


def apart(layout: Mapping[str, TensorInfo]) -> tuple[dict[str, TensorInfo], dict[str, TensorInfo]]:
    """The model's own, and its draft model's without their prefix."""
    own = {name: info for name, info in layout.items() if not name.startswith(f"{DRAFT}.")}
    return own, {name.removeprefix(f"{DRAFT}."): info for name, info in layout.items() if name not in own}
