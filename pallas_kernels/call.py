"""What an operation says about itself. Each has a subclass of `Call` in its folder's `check.py`."""

import dataclasses
import importlib
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from pallas_kernels.backend import OPERATIONS, Backend, Implementation
from pallas_kernels.pool import CacheScales, scales_count, value_dtype
from pallas_kernels.sample import Sample, Step

_FLOAT32_TOLERANCE = 1e-4  # The order of long sums counts for more than one rounding here. TF32 would exceed it.


@dataclasses.dataclass(frozen=True)
class Call:
    """One device's sizes and static options: all that decides a kernel's program, but for the count of tokens."""

    operation: ClassVar[str]  # its key in `OPERATIONS`
    # The tolerance in 16 bits. A rounding moves a value by at most half an epsilon of its size, and this is at least
    # twice what the kernel's roundings add up to.
    epsilons: ClassVar[int]
    xla_is_reference: ClassVar[bool] = False  # Then a CPU would compare it with itself.

    dtype: np.dtype

    @classmethod
    def typical(cls, dtype: np.dtype) -> list["Call"]:
        """For want of a model: a quarter of a layer of Gemma 4 31B or of Qwen3.5-35B-A3B."""
        raise NotImplementedError

    def sample(self, step: Step, backend: Backend) -> Sample:
        """Inputs on which a faulty kernel cannot look right."""
        raise NotImplementedError

    def steps(self, backend: Backend, is_gpu: bool) -> tuple[Step, ...]:
        """Enough to reach each of the kernel's programs. A prefill has decodes in it, so a CPU makes do with that."""
        return (Step(16), Step(2048)) if is_gpu else (Step(64, is_light=True),)

    def why_not_mosaic(self, backend: Backend) -> str | None:
        """Why Triton serves in Mosaic's place."""
        return None

    def why_not_native(self, backend: Backend) -> str | None:
        """Why XLA serves in the native kernel's place."""
        return None

    def kernel(self, backend: Backend) -> Implementation:
        """The one that really runs."""
        wanted = backend.implementation(self.operation)
        if wanted == "native" and self.why_not_native(backend):
            return "xla"
        return "triton" if wanted == "mosaic" and self.why_not_mosaic(backend) else wanted

    def record(self, backend: Backend) -> Implementation:
        """What the entry point must run. While a step is recorded XLA stands in, as a broken kernel might raise."""
        if backend.record is None:
            return self.kernel(backend)
        backend.record.add(self)
        return "xla"

    @property
    def most_tokens(self) -> int | None:
        return None

    @property
    def tolerance(self) -> float:
        """Of `sample.row_error`."""
        return _FLOAT32_TOLERANCE if self.dtype == jnp.float32 else self.epsilons * float(jnp.finfo(self.dtype).eps)

    def __str__(self) -> str:
        names = (field.name for field in dataclasses.fields(self)[1:] if field.repr)
        return " ".join(f"{name}={value}" for name in names if (value := getattr(self, name)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolCall(Call):
    """One that reads or writes a KV pool."""

    cache: np.dtype | None = None  # the pool's type, if it is not the model's
    scales: int = 0
    shares_array: bool = dataclasses.field(default=False, repr=False)  # whether its pages count from a `first_page`

    @staticmethod
    def pool_fields(pool: Any, dtype: np.dtype, scales: CacheScales | None, first_page: Any) -> dict[str, Any]:
        """Those above, from an entry point's arguments."""
        cache = None if value_dtype(pool) == dtype else value_dtype(pool)
        return {"cache": cache, "scales": scales_count(scales, pool.shape[2]), "shares_array": first_page is not None}

    @property
    def first_page(self) -> Any:
        """For a sample."""
        return np.ones(1, np.int32) if self.shares_array else None

    @property
    def cache_dtype(self) -> np.dtype:
        return self.dtype if self.cache is None else self.cache


def typical_calls(dtype: np.dtype) -> list[Call]:
    """Of every operation."""
    calls = []
    for name, operation in OPERATIONS.items():
        described = vars(importlib.import_module(f"pallas_kernels.{operation.folder}.check")).values()
        (kind,) = (each for each in described if isinstance(each, type) and vars(each).get("operation") == name)
        assert issubclass(kind, Call)
        calls += kind.typical(dtype)
    return calls
