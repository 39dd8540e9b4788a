"""The one way to call a Triton kernel, compiled or interpreted."""

from typing import Any

import jax

from pallas_kernels.backend import Backend


def launch(
    kernel: Any,
    *buffers: jax.Array | jax.Ref,
    out_types: tuple[jax.ShapeDtypeStruct, ...] = (),
    grid: tuple[int, ...],
    warps: int,
    stages: int = 1,
    backend: Backend,
    **constants: Any,
) -> tuple[jax.Array, ...]:
    """The kernel's parameters are `buffers`, one pointer for each of `out_types`, and then `constants`.

    One of those that the kernel does not declare a `tl.constexpr` is an integer that is passed with the launch. Counts
    that change with the size of a step are best so: Triton builds a kernel again for each value of a constant.

    Arrays are read-only; pass a `jax.Ref` for a buffer that the kernel updates in place.
    """
    if backend.interpreted:
        from pallas_kernels.runtime.triton_interpreter import interpreted_call

        return interpreted_call(kernel, buffers, out_types, grid, constants)
    from pallas_kernels.runtime.triton_compiler import compiled_call

    return compiled_call(kernel, buffers, out_types, grid, constants, warps, stages, backend.capability)


def next_power_of_two(size: int) -> int:
    """Triton's blocks have such sizes, so other sizes are padded and masked."""
    return 1 << (size - 1).bit_length()
