"""A checkpoint's safetensors files, read one tensor at a time."""

from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16, which safetensors asks for)
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxserve.checkpoints.hub import Checkpoint, read_json
from jaxserve.errors import StartupError

_INDEX, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # as safetensors writes it: BF16, F32, ...


class TensorFiles:
    def __init__(self, checkpoint: Checkpoint) -> None:
        names = _file_names(checkpoint)
        checkpoint.fetch(names)
        self._files: dict[str, Any] = {}  # by tensor name
        self.layout: dict[str, TensorInfo] = {}
        for path in (checkpoint.folder / name for name in names):
            file = _open(path)
            for tensor in file.offset_keys():
                if tensor in self.layout:
                    raise StartupError(f"The tensor {tensor} is stored twice: in {path} and in an earlier file.")
                view = file.get_slice(tensor)
                self._files[tensor] = file
                self.layout[tensor] = TensorInfo(tuple(view.get_shape()), view.get_dtype())

    def read(self, name: str) -> np.ndarray:
        return self._files[name].get_tensor(name)


def _file_names(checkpoint: Checkpoint) -> list[str]:
    index = checkpoint.folder / _INDEX
    if not index.exists():
        return [_SINGLE_FILE]
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise StartupError(f"{index} has no weight_map.")
    names = sorted({str(name) for name in weight_map.values()})
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise StartupError(f"{index} names {name}, which is outside its folder.")
    return names


def _open(path: Path) -> Any:
    if not path.exists():
        raise StartupError(f"The weights file {path} is missing. Only safetensors weights can be loaded.")
    try:
        return safe_open(path, "numpy", backend="pread")  # A mapping would keep every page that was read resident.
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error}.") from None
    except SafetensorError as error:
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise StartupError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.") from None
        raise StartupError(f"The weights file {path} is truncated or damaged ({error}). Download it again.") from None
