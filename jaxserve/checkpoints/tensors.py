"""A checkpoint's safetensors files, read one tensor at a time.

The library checks each file. Reading is done here, since it gives NumPy no FP8 and no place in the file.
"""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxserve.checkpoints.hub import Checkpoint, read_json
from jaxserve.errors import StartupError

FP8 = "F8_E4M3"
_NUMPY_TYPES: dict[str, Any] = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, FP8: np.uint8}
_INDEX, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # as safetensors writes it: BF16, F32, ...


class TensorFiles:
    def __init__(self, checkpoint: Checkpoint) -> None:
        names = _file_names(checkpoint)
        checkpoint.fetch(names)
        self._places: dict[str, tuple[Path, int]] = {}
        self.layout: dict[str, TensorInfo] = {}
        for path in (checkpoint.folder / name for name in names):
            header, start = _read_header(path)
            for tensor, entry in header.items():
                if tensor in self.layout:
                    raise StartupError(f"The tensor {tensor} is stored twice: in {path} and in an earlier file.")
                self._places[tensor] = path, start + entry["data_offsets"][0]
                self.layout[tensor] = TensorInfo(tuple(entry["shape"]), entry["dtype"])

    def read(self, name: str) -> np.ndarray:
        """FP8 comes as its bits. Nothing is mapped: a mapping would keep every page that was read resident."""
        (path, offset), (shape, dtype) = self._places[name], self.layout[name]
        return np.fromfile(path, _NUMPY_TYPES[dtype], math.prod(shape), offset=offset).reshape(shape)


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


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Each tensor's entry, and where the data starts."""
    if not path.exists():
        raise StartupError(f"The weights file {path} is missing. Only safetensors weights can be loaded.")
    try:
        with path.open("rb") as file:
            start = file.read(8)
            if start == b"version ":
                raise StartupError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
            with safe_open(path, "numpy"):
                header = json.loads(file.read(int.from_bytes(start, "little")))
            header.pop("__metadata__", None)
            return header, file.tell()
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error}.") from None
    except SafetensorError as error:
        raise StartupError(f"The weights file {path} is truncated or damaged ({error}). Download it again.") from None
