"""With the shipped tiles and real head sizes, every backend matches its reference over 8,192 tokens."""

import functools

import jax
import numpy as np
import pytest

from pallas_kernels.paged_attention import paged_attention, reference
from tests.support.delta_cases import assert_matches_reference, conv_inputs, delta_inputs
from tests.support.kernel_backends import every_backend
from tests.support.kernel_cases import TOLERANCE, attention_inputs

pytestmark = [pytest.mark.slow, pytest.mark.optimised]  # Unoptimised, these take forty times as long.

CONTEXT = 8192


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_causal_conv(backend, dtype):
    assert_matches_reference(conv_inputs([(CONTEXT, CONTEXT)], channels=3 * 128, dtype=dtype), backend)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gated_delta(backend, dtype):
    """The one head has the weakest decay of the usual range, so errors have the longest time to gather."""
    inputs = delta_inputs([(CONTEXT, CONTEXT)], key_heads=1, heads=1, key_dim=128, value_dim=128, dtype=dtype)
    assert_matches_reference(inputs, backend)


@functools.cache
def attention_case(dim, window):
    """A prompt's last chunk and a decode, and the reference's result."""
    inputs = attention_inputs([(32, CONTEXT), (1, CONTEXT)], heads=1, kv_heads=1, dim=dim, window=window)
    return inputs, jax.jit(functools.partial(reference.paged_attention, scale=dim**-0.5, window=window))(*inputs)


@every_backend(pytest.mark.heavy)
@pytest.mark.parametrize(("dim", "window"), [(256, None), (256, 1024), (512, None)])
def test_paged_attention(backend, dim, window):
    inputs, expected = attention_case(dim, window)
    got = jax.jit(functools.partial(paged_attention, scale=dim**-0.5, window=window, backend=backend))(*inputs)
    np.testing.assert_allclose(got, expected, rtol=0, atol=TOLERANCE["float32"], equal_nan=False)
