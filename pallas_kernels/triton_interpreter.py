"""Runs a Triton kernel's own source on CPU, inside `jax.jit`, through Triton's interpreter.

The stock interpreter checks no bounds and does bfloat16 arithmetic on the raw bits. This one checks every access,
refuses writes to inputs, and fills outputs and masked lanes with NaN. It replaces private parts of Triton 3.7.

`TRITON_INTERPRET` is not needed: `triton.language` is patched only while a kernel runs. One process can therefore
interpret and compile, though not in two threads at the same moment.
"""

import contextlib
import functools
import itertools
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

_SPAN = 44  # Buffer i lives at the made-up address i << _SPAN, so no overrun reaches a neighbour.
_NUMPY_DTYPES = {"bf16": np.dtype(jnp.bfloat16), "fp8e4nv": np.dtype(jnp.float8_e4m3fn)}  # The rest join on first use.
_POINTEES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float8_e4m3fn": "fp8e4nv"}
_POINTEES |= {"int32": "int32", "int64": "int64", "uint8": "uint8"}

_lock = threading.Lock()  # The interpreter's state is global, and callbacks come from many threads.
_stock_dtype = interpreter._get_np_dtype
_Handle = interpreter.TensorHandle


def interpreted_call(
    kernel: Any,
    buffers: Sequence[jax.Array | jax.Ref],
    out_types: tuple[jax.ShapeDtypeStruct, ...],
    grid: tuple[int, ...],
    constants: Mapping[str, Any],
) -> tuple[jax.Array, ...]:
    refs = {index: buffer for index, buffer in enumerate(buffers) if isinstance(buffer, jax.Ref)}

    def run(*values: jax.Array) -> list[np.ndarray]:
        arrays = [np.array(value) if index in refs else _read_only(value) for index, value in enumerate(values)]
        outputs = [_poison(out.shape, out.dtype) for out in out_types]
        _run_grid(kernel, arrays + outputs, grid, constants)
        return [arrays[index] for index in refs] + outputs

    result_types = [jax.ShapeDtypeStruct(ref.shape, ref.dtype) for ref in refs.values()] + list(out_types)
    results = jax.pure_callback(run, result_types, *(buffer[...] for buffer in buffers))
    for ref, value in zip(refs.values(), results, strict=False):
        ref[...] = value
    return tuple(results[len(refs) :])


def _run_grid(kernel: Any, arrays: list[np.ndarray], grid: tuple[int, ...], constants: Mapping[str, Any]) -> None:
    memory = _Memory()
    pointers = [memory.add(name, array) for name, array in zip(kernel.arg_names, arrays, strict=False)]
    builder, sizes = interpreter.interpreter_builder, (*grid, 1, 1)[:3]
    with _lock, _interpreting(memory), np.errstate(all="ignore"):
        builder.set_grid_dim(*sizes)
        for program in itertools.product(*map(range, sizes)):
            builder.set_grid_idx(*program)
            kernel(*pointers, **constants)


class _Memory:
    """A kernel's buffers, and its loads and stores."""

    def __init__(self) -> None:
        self._buffers: dict[int, tuple[str, np.ndarray]] = {}

    def add(self, name: str, array: np.ndarray) -> Any:
        """Returns the pointer that the kernel receives."""
        number = len(self._buffers) + 1
        self._buffers[number] = name, array.reshape(-1)
        dtype = tl.pointer_type(tl.dtype(_POINTEES[array.dtype.name]))
        return tl.tensor(_Handle(np.array([number << _SPAN], np.uint64), dtype), dtype)

    def load(self, pointers: Any, mask: Any, other: Any, *_: Any) -> Any:
        dtype, shape = pointers.get_element_ty(), pointers.data.shape
        data, live = _poison(shape, _numpy_dtype(dtype)), np.broadcast_to(mask.data != 0, shape)
        if other is not None:  # Without `other`, masked lanes are undefined on a GPU.
            data[...] = other.data
        if live.any():
            flat, index = self._locate(pointers, live)[1:]
            data[live] = flat[index]
        return _Handle(data, dtype)

    def store(self, pointers: Any, value: Any, mask: Any, *_: Any) -> None:
        live = np.broadcast_to(mask.data != 0, pointers.data.shape)
        if live.any():
            name, flat, index = self._locate(pointers, live)
            if not flat.flags.writeable:
                raise ValueError(f"the kernel writes to its input `{name}`: pass a jax.Ref")
            flat[index] = np.broadcast_to(value.data, live.shape)[live]

    def _locate(self, pointers: Any, live: np.ndarray) -> tuple[str, np.ndarray, np.ndarray]:
        address = pointers.data[live].view(np.int64)
        number = (int(address[0]) + (1 << _SPAN - 1)) >> _SPAN
        if number not in self._buffers:
            raise IndexError("the kernel reaches outside all of its buffers")
        name, flat = self._buffers[number]
        offset = address - (number << _SPAN)
        if offset.min() < 0 or offset.max() >= flat.nbytes:
            raise IndexError(f"the kernel reaches bytes {offset.min()}..{offset.max()} of `{name}`, of {flat.nbytes}")
        flat = flat.view(_numpy_dtype(pointers.get_element_ty()))
        return name, flat, offset // flat.itemsize


@contextlib.contextmanager
def _interpreting(memory: _Memory) -> Iterator[None]:
    builder = interpreter.interpreter_builder
    # Triton patches the language modules that a function's globals name; kernels use `tl`, and `tl.sum` uses `core`.
    scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    try:
        scope.set_attr(triton.JITFunction, "__call__", lambda self, *args, **kw: _rewritten(self.fn)(*args, **kw))
        scope.set_attr(interpreter, "_get_np_dtype", _numpy_dtype)
        for name, replacement in {
            "options": interpreter.InterpreterOptions(sanitize_overflow=False),
            "create_masked_load": memory.load,
            "create_masked_store": memory.store,
            "create_dot": _dot,
            "cast_impl": _cast,
            "create_fp_to_fp": _cast,
            "get_bf16": lambda value: _Handle(np.array([value], jnp.bfloat16), tl.bfloat16),
            "create_atomic_rmw": _refuse_atomics,
            "create_atomic_cas": _refuse_atomics,
        }.items():
            scope.set_attr(builder, name, replacement)
        yield
    finally:
        scope.restore()


@functools.cache
def _rewritten(function: types.FunctionType) -> Callable[..., Any]:
    """The function with every assigned number made a tensor, as the compiler does."""
    # The rewriter adds names to a function's globals, so it gets a copy of them.
    copy = types.FunctionType(function.__code__, dict(function.__globals__), argdefs=function.__defaults__)
    copy.__annotations__ = function.__annotations__
    return interpreter.FunctionRewriter(copy).rewrite_ast()


def _numpy_dtype(dtype: Any) -> np.dtype:
    name = dtype.scalar.name
    if name not in _NUMPY_DTYPES:
        _NUMPY_DTYPES[name] = _stock_dtype(dtype)
    return _NUMPY_DTYPES[name]


def _cast(source: Any, dtype: Any, rounding: Any = None) -> Any:
    if rounding == interpreter._ir.ROUNDING_MODE.RTZ:
        raise NotImplementedError("only round-to-nearest-even is interpreted")
    data = source.data
    if dtype.scalar == tl.float8e4nv:  # A GPU saturates where NumPy gives NaN.
        data = np.clip(data.astype(np.float32), -448, 448)
    return _Handle(data.astype(_numpy_dtype(dtype)), dtype.scalar)


def _dot(a: Any, b: Any, acc: Any, *_: Any) -> Any:
    wide = acc.data.dtype
    return _Handle(a.data.astype(wide) @ b.data.astype(wide) + acc.data, acc.dtype.scalar)


def _refuse_atomics(*_: Any) -> None:
    raise NotImplementedError("atomics are not interpreted")


def _poison(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.full(shape, np.nan if jax.dtypes.issubdtype(dtype, np.floating) else 113, dtype)


def _read_only(value: jax.Array) -> np.ndarray:
    view = np.ascontiguousarray(value).view()
    view.flags.writeable = False
    return view
