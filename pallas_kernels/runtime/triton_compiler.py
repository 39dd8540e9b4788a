"""Calls a Triton kernel on a GPU, through jax-triton."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax_triton
import triton
from jaxlib import gpu_triton

from pallas_kernels.runtime.triton_cache import compile_or_read


def _without_ir(*fields: Any, stock: Any = gpu_triton.TritonKernel) -> Any:
    """A kernel as jax-triton makes it, less Triton's own IR, which nothing reads."""
    name, warps, ctas, shared_bytes, ptx, _, *rest = fields
    return stock(name, warps, ctas, shared_bytes, ptx, "", *rest)


# XLA parses, hashes and stores a copy of a kernel for each of its launches, so what only debuggers want is left out.
gpu_triton.TritonKernel = _without_ir
if "TRITON_DISABLE_LINE_INFO" not in os.environ:
    triton.knobs.compilation.disable_line_info = True
jax_triton.triton_lib.compile_ttir_inplace = compile_or_read


def compiled_call(
    kernel: Any,
    buffers: Sequence[jax.Array | jax.Ref],
    out_types: tuple[jax.ShapeDtypeStruct, ...],
    grid: tuple[int, ...],
    constants: Mapping[str, Any],
    warps: int,
    stages: int,
    capability: int,
) -> tuple[jax.Array, ...]:
    # Triton labels PTX for the ptxas in its own wheel, but JAX assembles it with another. PTX 8.7 is accepted from
    # CUDA 12.8 on, so one value serves the cuda12 and cuda13 builds. sm_103 and sm_121 came with 8.8, in 12.9.
    ptx_version = 88 if capability in (103, 121) else 87
    # XLA would fold a contiguous slice, such as one token's values, into the call, and a call so fused is left out of
    # the command buffer.
    operands = [buffer if isinstance(buffer, jax.Ref) else jax.lax.optimization_barrier(buffer) for buffer in buffers]
    return jax_triton.triton_call(
        *operands,
        kernel=kernel,
        name=kernel.__name__,
        out_type=out_types,
        grid=grid,
        num_warps=warps,
        num_stages=stages,
        compute_capability=capability,
        backend_options={"ptx_version": ptx_version},
        **constants,
    )
