"""What a storage format says about a checkpoint. It only describes tensors: `unpacking.py` reads them."""

import dataclasses
import fnmatch
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxserve.weights.tensors import FP8, NUMPY_TYPES, TensorInfo
from pallas_kernels.matmul.matrix import ARRAYS, Block, Code, Layout, blocks_in

FLOATS = ("BF16", "F16", "F32")
INTEGERS = ("I64", "I32")


class Field(NamedTuple):
    """One of the tensors that hold a matrix."""

    suffix: str  # its name within the module
    dtypes: tuple[str, ...]
    transposed: bool = False  # whether it is stored as [inputs, outputs]
    # The axis along which codes share a word, lowest bits first. The rows are the outputs, however they are stored.
    packed: Literal["rows", "columns"] | None = None
    interleave: tuple[int, ...] = ()  # the code that each place in a word holds, unless they are in order
    convert: Callable[[np.ndarray], np.ndarray] | None = None  # of each stored element, before words are unpacked
    derive: Callable[[np.ndarray], np.ndarray] | None = None  # computes the field from whole rows of the tensor

    def per_word(self, bits: int) -> int:
        return 8 * np.dtype(NUMPY_TYPES[self.dtypes[0]]).itemsize // bits if self.packed else 1

    def stored_shape(self, shape: tuple[int, ...], bits: int) -> tuple[int, ...]:
        per_word = self.per_word(bits)
        *stack, rows, columns = blocks_in(shape, (per_word, 1) if self.packed == "rows" else (1, per_word))
        return (*stack, columns, rows) if self.transposed else (*stack, rows, columns)

    def name(self, weight: str) -> str:
        """Beside the plain tensor of that name. Stacked experts are not a module: `down_proj`, `down_proj_scale`."""
        if weight.endswith(".weight"):
            return weight.removesuffix("weight") + self.suffix
        return weight + self.suffix.removeprefix("weight")


class Expected(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtypes: tuple[str, ...]
    is_loose: bool = False  # whether axes of size 1 may be added or left out, as publishers differ in that

    def fits(self, shape: tuple[int, ...]) -> bool:
        stored, wanted = ([size for size in each if size != 1 or not self.is_loose] for each in (shape, self.shape))
        return stored == wanted


@dataclasses.dataclass(frozen=True)
class Packing:
    """How a quantised matrix is stored. Projections with equal packings become one matrix on the device."""

    code: Code
    block: Block
    values: Field
    scales: Field
    zeros: Field | None = None
    factor: Field | None = None  # one number for the whole matrix
    groups: Field | None = None  # the group of each input
    ordered: bool = False  # whether those may be in any order
    # What the fields' `derive` does, on the device, by role. It is told whether other devices have parts of the rows.
    quantise: Callable[[Any, bool], Mapping[str, Any]] | None = None

    @property
    def layout(self) -> Layout:
        """On a device that has it all. Scales of groups are many, so they keep their type."""
        scales, (rows, columns) = self.scales.dtypes[0], self.block
        dtype = "uint8" if scales == FP8 else NUMPY_TYPES[scales] if rows == 1 and columns else "float32"
        return Layout(self.code, (rows or 1, columns), np.dtype(dtype).name, self.zeros is not None, int(self.ordered))

    def as_stored(self, stored: Mapping[str, TensorInfo]) -> "Packing":
        """With just the type that this module's scales have, where that decides the layout."""
        found = stored.get(self.scales.suffix)
        if not (found and found.dtype in self.scales.dtypes):
            return self
        exact = dataclasses.replace(self, scales=self.scales._replace(dtypes=(found.dtype,)))
        return exact if self.block[0] == 1 and self.block[1] else self

    def fields(self) -> dict[str, tuple[Field, Block]]:
        """By the array of a `Matrix` that it fills, each with the rows and columns that share one of its numbers."""
        fields = self.values, self.scales, self.zeros, self.factor, self.groups
        blocks = (1, 1), self.block, self.block, (0, 0), (0, 1)
        return {role: (field, block) for role, field, block in zip(ARRAYS, fields, blocks, strict=True) if field}

    def tensors(self, weight: str, shape: tuple[int, ...]) -> Iterator[Expected]:
        """What stands in place of the plain tensor of that name and shape."""
        for role, (field, block) in self.fields().items():
            own = shape if field.derive else field.stored_shape(blocks_in(shape, block), self.layout.bits)
            yield Expected(field.name(weight), own, field.dtypes, is_loose=role != "values" and not field.derive)


class Unused(NamedTuple):
    """Tensors that have no use here."""

    glob: str
    reason: str
    holds: Callable[[np.ndarray], bool] | None = None  # whether the reason is true of a tensor, where it may not be

    def matches(self, name: str) -> bool:
        return fnmatch.fnmatchcase(name, self.glob)


class Format:
    """One `quant_method`."""

    names: tuple[str, ...] = ()  # the values of --quantization that agree with it
    unused: tuple[Unused, ...] = ()

    def __init__(self, config: Mapping[str, Any]) -> None:
        """Reads a `quantization_config`, and raises StartupError for anything in it that cannot be honoured."""

    def packing(self, module: str, stored: Mapping[str, TensorInfo] | None) -> Packing | None:
        """Of the linear layer of that name, or None if it is not quantised.

        `stored` has the module's tensors by suffix, and decides. Until the files are here, the config's lists do.
        """
        raise NotImplementedError
