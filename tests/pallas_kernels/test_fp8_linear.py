"""One suite for every backend of the FP8 linear layer."""

import functools

import jax
import numpy as np
import pytest

from pallas_kernels.backend import Backend
from pallas_kernels.fp8_linear import fp8_linear, reference, xla
from tests.support.moe_cases import LINEAR_CASES, TOLERANCE, dequantized, fp8_weight, linear_inputs, relative_error

XLA = Backend("xla")
CASES = [pytest.param(name, marks=[pytest.mark.slow] * (name == "prompt")) for name in LINEAR_CASES]


def run(backend, arrays, options):
    return jax.jit(fp8_linear, static_argnames=("block", "backend"))(*arrays, **options, backend=backend)


def test_the_reference_matches_numpy():
    (x, codes, scales), options = linear_inputs(tokens=3, outputs=40, inputs=70, block=(16, 32))
    got = jax.jit(functools.partial(reference.fp8_linear, **options))(x, codes, scales)
    assert relative_error(got, np.asarray(x) @ dequantized(codes, scales, (16, 32)).T) <= TOLERANCE["float32"]


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(backend, name):
    arrays, options = linear_inputs(**LINEAR_CASES[name])
    got, expected = run(backend, arrays, options), jax.jit(functools.partial(reference.fp8_linear, **options))(*arrays)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert relative_error(got, expected) <= TOLERANCE[got.dtype.name]


def test_scales_are_used_as_stored(backend):
    """Kernels that round scales up to powers of two cost Qwen3.5 about 12 points of GSM8K."""
    rng, block = np.random.default_rng(0), (128, 128)
    codes, scales = fp8_weight(rng, (256, 256), block)[0], np.float32([[0.3, 0.7], [1.1, 1.9]])
    got = run(backend, (np.eye(256, dtype=np.float32), codes, scales), {"block": block})
    np.testing.assert_array_equal(got, dequantized(codes, scales, block).T.astype(np.float32))


@pytest.mark.parametrize("capability", [80, 90])
def test_every_finite_code_is_exact(backend, capability):
    """sm_80 has no e4m3 type, and decodes with shifts."""
    codes, scales = np.arange(256, dtype=np.uint8).reshape(8, 32), np.ones((1, 1), np.float32)
    codes[codes & 0x7F == 0x7F] = 0
    x = np.eye(32).astype("bfloat16")
    got = run(Backend(backend.name, capability), (x, codes, scales), {"block": (128, 128)})
    np.testing.assert_array_equal(np.asarray(got, np.float64), dequantized(codes, scales, (128, 128)).T)


def test_a_nan_stays_in_its_token(backend):
    (x, *rest), options = linear_inputs(**LINEAR_CASES["ragged blocks"])
    x = np.array(x)
    x[1, 0] = np.nan
    np.testing.assert_array_equal(np.isnan(run(backend, (x, *rest), options)).mean(1), [0, 1, 0, 0])


@pytest.mark.parametrize("outputs", [160, 150])
def test_xla_in_bands(monkeypatch, outputs):
    monkeypatch.setattr(xla, "BAND_ELEMENTS", 48 * 70)
    (x, codes, scales), options = linear_inputs(tokens=2, outputs=outputs, inputs=70, block=(16, 32))
    expected = np.asarray(x) @ dequantized(codes, scales, (16, 32)).T
    assert relative_error(run(XLA, (x, codes, scales), options), expected) <= TOLERANCE["float32"]


@pytest.mark.slow
def test_xla_never_widens_a_whole_weight():
    shapes = [((1, 2048), "bfloat16"), ((12288, 2048), "uint8"), ((96, 16), "float32")]
    layer = jax.jit(functools.partial(fp8_linear, block=(128, 128), backend=XLA))
    compiled = layer.lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 << 20  # The codes alone have 24 MiB.


def test_misfits_are_refused():
    (x, codes, scales), _ = linear_inputs(**LINEAR_CASES["ragged blocks"])
    for arrays, block, message in [
        ((x, codes.T, scales), (128, 128), "do not fit"),
        ((x, codes, scales), (64, 128), r"needs scales \(3, 4\)"),
        ((x, codes, scales), (128, 96), "an FP8 block"),
        ((x, codes, np.asarray(scales, np.float16)), (128, 128), "float32 scales"),
    ]:
        with pytest.raises(ValueError, match=message):
            fp8_linear(*arrays, block=block, backend=XLA)
