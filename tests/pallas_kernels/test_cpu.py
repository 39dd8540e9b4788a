import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import cpu

pytestmark = pytest.mark.optimised
STATUS = Path("/proc/self/status")


def compiled_product(x, matrix):
    options = cpu.compiler_options(matrix.dtype)
    return jax.jit(lambda *operands: cpu.product(*operands), compiler_options=options).lower(x, matrix).compile()


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize(
    ("dtype", "has_instructions"), [("bfloat16", True), ("bfloat16", False), ("float16", True), ("float32", False)]
)
def test_every_form_of_a_product_sums_in_float32(rows, dtype, has_instructions, monkeypatch):
    monkeypatch.setattr(cpu, "has_bfloat16_products", lambda: has_instructions)
    random = np.random.default_rng(0)
    x, matrix = (random.normal(size=(count, 200)).astype(jnp.dtype(dtype)) for count in (rows, 96))
    expected = x.astype(np.float64) @ matrix.astype(np.float64).T
    np.testing.assert_allclose(compiled_product(x, matrix)(x, matrix), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_bands_cover_a_weight_that_they_do_not_divide(dtype):
    random = np.random.default_rng(0)
    x, matrix = (random.normal(size=(count, 200)).astype(dtype) for count in (40, 25000))
    expected = x.astype(np.float64) @ matrix.astype(np.float64).T
    np.testing.assert_allclose(compiled_product(x, matrix)(x, matrix), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 16])
def test_a_dot_does_not_widen_bfloat16_where_the_cpu_can_multiply_it(rows, monkeypatch):
    monkeypatch.setattr(cpu, "has_bfloat16_products", lambda: True)
    x, matrix = (jax.ShapeDtypeStruct((count, 576), jnp.bfloat16) for count in (rows, 960))
    assert "f32[960,576]" not in compiled_product(x, matrix).as_text()


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize(("dtype", "has_instructions"), [("bfloat16", True), ("bfloat16", False), ("float16", True)])
def test_a_large_head_is_never_copied(rows, dtype, has_instructions, monkeypatch):
    monkeypatch.setattr(cpu, "has_bfloat16_products", lambda: has_instructions)
    x, head = (jax.ShapeDtypeStruct((count, 2048), dtype) for count in (rows, 248320))
    assert compiled_product(x, head).memory_analysis().temp_size_in_bytes < head.size // 8


@pytest.mark.skipif(not STATUS.exists(), reason="only Linux lets a process reset its peak memory")
@pytest.mark.parametrize("rows", [1, 16])
def test_nor_is_it_copied_inside_xlas_library(rows, monkeypatch):
    def peak_bytes():
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", STATUS.read_text())[1])

    monkeypatch.setattr(cpu, "has_bfloat16_products", lambda: False)
    x, head = jax.block_until_ready([jnp.ones((count, 576), jnp.bfloat16) for count in (rows, 49152)])
    product = compiled_product(x, head)
    STATUS.with_name("clear_refs").write_text("5")
    before = peak_bytes()
    product(x, head).block_until_ready()
    assert peak_bytes() - before < head.nbytes


def test_row_max_orders_signs_and_infinities():
    x = np.array([[-3, -0.5, -np.inf], [-np.inf] * 3, [1e-30, -1e30, 0], [2, np.inf, -7]], np.float32)
    np.testing.assert_array_equal(cpu.row_max(x), x.max(axis=1))


@pytest.mark.parametrize("width", [1, 300, 512])
def test_row_argmax_takes_the_first_of_equals(width):
    x = np.random.default_rng(0).integers(-200, 0, (32, width)).astype(np.float32)
    x[0], x[1, -1], x[2, -1] = -np.inf, 1, np.nan
    np.testing.assert_array_equal(cpu.row_argmax(jnp.asarray(x)), x.argmax(axis=1))
