// Arithmetic on one row of floats, in an order that depends only on its length.
#pragma once

#include "runtime/native/simd.h"

namespace native {

// The RMS norm, times `weight + offset` if there is a weight. `out` may be `x`.
template <class T> void rms_norm(const float* x, const float* weight, float offset, float eps, int64_t size, T* out) {
  Floats squares{};
  for (int64_t i = 0; i < size; i += LANES) {
    Floats part = load(x + i, size - i);
    squares = fma(part, part, squares);
  }
  float factor = 1 / __builtin_sqrtf(sum(squares) / size + eps);
  for (int64_t i = 0; i < size; i += LANES) {
    Floats normed = load(x + i, size - i) * factor;
    store(out + i, weight ? normed * (load(weight + i, size - i) + offset) : normed, size - i);
  }
}

}  // namespace native
