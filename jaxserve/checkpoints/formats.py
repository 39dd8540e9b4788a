"""Opens a checkpoint's tensors, whichever format they are in."""

from jaxserve.checkpoints.hub import Checkpoint
from jaxserve.checkpoints.tensors import TensorFiles, Tensors


def open_tensors(checkpoint: Checkpoint, load_format: str = "auto") -> Tensors:
    return TensorFiles(checkpoint)
