"""What the draft models with a checkpoint of their own have in common."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxserve.errors import StartupError
from jaxserve.models.base import CausalLM, DraftModel
from jaxserve.models.hf_config import HFConfig
from jaxserve.weights.packing import INTEGERS, Unused
from jaxserve.weights.split import WHOLE
from jaxserve.weights.tensors import Tensors
from jaxserve.weights.with_draft import DRAFT, apart

_SAMPLES, _SAMPLED_ROWS = 16, 64


class DraftFiles:
    """Says what a config does not. Names are the draft checkpoint's. With no files, the caller's guess stands."""

    def __init__(self, files: Tensors | None) -> None:
        self._files, self.layout = files, apart(files.layout)[1] if files else None

    def has(self, name: str, guess: bool) -> bool:
        return guess if self.layout is None else name in self.layout

    def repeats(self, name: str, targets: str) -> bool:
        """Whether the tensor is a copy of the target's, by a sample of its rows. Training would change nearly all."""
        files, name = self._files, f"{DRAFT}.{name}"
        if files is None or targets not in files.layout or files.layout[name].shape != files.layout[targets].shape:
            return False
        rows = files.layout[name].shape[0]
        bands = ((slice(at, at + _SAMPLED_ROWS),) for at in range(0, rows, -(-rows // _SAMPLES)))
        pairs = ([files.read(each, band).astype(np.float32) for each in (name, targets)] for band in bands)
        return all(np.array_equal(own, other) for own, other in pairs)

    def check_tokens(self, name: str, vocab_size: int, *, are_offsets: bool = False) -> None:
        """One that is missing or of another type is left for loading to name."""
        if self._files and self.layout and name in self.layout and self.layout[name].dtype in INTEGERS:
            ids = self._files.read(f"{DRAFT}.{name}").ravel()
            ids = ids + np.arange(len(ids)) * are_offsets
            if ((ids < 0) | (ids >= vocab_size)).any():
                raise StartupError(f"Its tensor {name} names tokens outside the vocabulary of {vocab_size}.")


class SeparateDraft(DraftModel):
    method: str  # as vLLM calls it
    skipped: tuple[tuple[str, str], ...] = ()  # This and the rest are as in `CausalLM`.
    unused: tuple[Unused, ...] = ()
    split, backbone_name = WHOLE, "model"
    lm_head: Any = None
    tower: Any = None
    draft_model: Any = None

    def __init__(self, config_json: Mapping[str, Any], target: CausalLM, files: DraftFiles) -> None:
        """Raises StartupError unless it suits the target."""
        raise NotImplementedError

    @staticmethod
    def describes(config: HFConfig) -> bool:
        raise NotImplementedError


def check_sizes(target: CausalLM, hidden_size: int, vocab_size: int) -> None:
    sizes = {"hidden size": (hidden_size, target.hidden_size), "vocabulary": (vocab_size, target.vocab_size)}
    for what, (wanted, found) in sizes.items():
        if wanted != found:
            raise StartupError(f"It was made for a model with a {what} of {wanted}, and this one's is {found}.")
